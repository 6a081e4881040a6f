"""RGTR. docs/data.md explains the data, and docs/configuration.md every field.

    python train.py --config=configs/rgtr.py[:variant]

qvhighlights (default), charades, tacos   the paper's settings
small    the paper's layers and losses, narrower, for a few thousand sentences of your own
custom   a shallow model for such data, with additions that are not in the paper
large_batch   `custom` at batch 256, with Muon
demo, demo_paper   `custom` and `small` on generated features, with no downloads
"""

from ml_collections import ConfigDict

from omnistvg_jax.settings import auto, choose_variant

DECODER = {
    "layers": 3,
    "count": 20,
    "anchors": "kmeans",
    "static_anchors": True,
    "iou_head": True,
    "content": "zero",
    "offsets": "direct",
}
DECODER_LOSS = {
    "l1_weight": 10.0,
    "giou_weight": 1.0,
    "class_weight": 4.0,
    "iou_weight": 1.0,
    "iou_loss": "l2",
    "iou_queries": "all",
    "normalize_by": "moments",
}


def get_config(variant: str = "qvhighlights") -> ConfigDict:
    variants = qvhighlights, charades, tacos, small, custom, large_batch, demo, demo_paper
    return choose_variant({f.__name__: f for f in variants}, variant)


def qvhighlights() -> ConfigDict:
    return ConfigDict(
        {
            "task": "moments",
            "seed": 0,
            "init_from": "",
            "matcher": "host",
            "parallel": {"mode": "jit", "fsdp": auto(), "memory_gib": 0.0},
            "data": {
                "builder": "qvhighlights",
                "source": "qvhighlights",
                "features": "",
                "resplit": "",
                "generated_videos": 0,
                "prepared_dir": "",
                "val_fraction": 0.0,
                "max_skipped": 0.2,
                "video_features": ("slowfast_features", "clip_features"),
                "video_widths": (2304, 512),
                "extractor": "",
                "clip_seconds": 2.0,
                "max_frames": 75,
                "sentence_features": "clip_text_features",
                "sentence_encoder": "openai/clip-vit-base-patch32",
                "sentence_width": 512,
                "buckets": 1,
                "fill_buckets": False,
            },
            "augment": {"temporal_crop": 0.0},
            "model": {
                "dtype": "auto",
                "fused_attention": True,
                "remat": auto(),
                "standardize": False,
                "span_evidence": False,
                "width": 256,
                "heads": 8,
                "feedforward": 1024,
                "dropout": 0.1,
                "input_dropout": 0.5,
                "drop_hidden": True,
                "cross_layers": 3,
                "encoder_layers": 3,
                "regions": DECODER,
            },
            "loss": {
                "regions": DECODER_LOSS,
                "saliency_weight": 1.0,
                "align_weight": 0.3,
                "local_weight": 0.5,
                "rank_form": "paper",
                "align_form": "paper",
            },
            "optimizer": {
                "name": "adamw",
                "scaling": "none",
                "base_batch_size": 32,
                "learning_rate": 1e-4,
                # At the full rate, one step moves the rank loss's logits by several units.
                "part_rates": {"saliency": 3e-6, "gru": 3e-6},
                "rate_factor": 1.0,
                "frozen": (),
                "beta1": 0.9,
                "beta2": 0.999,
                "scaled_betas": "none",
                "weight_decay": 1e-4,
                "clip_norm": 0.1,
                "schedule": "by_part",
                "linear_parts": (),
                "warmup": 0.01,
                "warmup_examples": 0,
                "warmup_scaling": "none",
                "cooldown": 0.0,
                "drop_after": 1.0,
                "ema_decay": 0.999,
            },
            "train": {
                "batch_size": 32,
                "double_batch_at": (),
                "group_size": 32,
                "accumulate": auto(),
                "epochs": 200,
                "steps": 0,
                "log_every": 50,
                "statistics_every": 100,
                "checkpoint_every": 0,
                "checkpoint_examples": 32_000,
                "checkpoint_minutes": 15.0,
                "keep_checkpoints": 2,
                "eval_every": 0,
                "eval_examples": 32_000,
                "best_by": "mAP",
                "max_skipped": 10,
                "then_evaluate": False,
            },
            "inference": {
                "videos_per_device": 32,
                "use_ema": False,
                "scoring": "product",
                "nms": 0.8,
                "round_to_clips": True,
            },
        }
    )


def charades() -> ConfigDict:
    config = qvhighlights()
    config.data.update(builder="charades_sta", source="charades", clip_seconds=1.0)
    config.data.update(max_frames=200, buckets=4)
    config.model.regions.count = 10
    config.loss.saliency_weight = 4.0
    return config


def tacos() -> ConfigDict:
    config = charades()
    config.data.update(builder="tacos", source="tacos", clip_seconds=2.0, max_frames=720)
    return config


def small() -> ConfigDict:
    config = _own_data()
    config.model.update(width=32, feedforward=64, drop_hidden=False)
    config.model.regions.count = 20
    config.optimizer.part_rates.update(saliency=6e-5, gru=6e-5)
    config.optimizer.weight_decay = 1.0
    config.train.update(epochs=10, eval_examples=3200)
    return config


def custom() -> ConfigDict:
    config = _own_data()
    config.model.update(width=64, feedforward=128)
    config.model.update(cross_layers=1, encoder_layers=1, span_evidence=True)
    config.model.regions.update(layers=1, count=20, content="anchor", offsets="logit")
    config.loss.regions.update(iou_weight=20.0, normalize_by="queries")
    config.loss.update(saliency_weight=0.2, rank_form="tr_detr", align_form="tr_detr")
    del config.optimizer.part_rates.saliency, config.optimizer.part_rates.gru
    config.optimizer.weight_decay = 0.2
    config.train.update(epochs=20, eval_examples=6400)
    return config


def large_batch() -> ConfigDict:
    """docs/critical_batch.md compares this optimiser with AdamW."""
    config = custom()
    config.optimizer.update(name="muon", scaled_betas="beta2", warmup_scaling="sqrt")
    config.optimizer.rate_factor = 4.0
    config.train.batch_size = 256
    return config


def demo() -> ConfigDict:
    return _on_generated_features(custom())


def demo_paper() -> ConfigDict:
    return _on_generated_features(small())


def _on_generated_features(config: ConfigDict) -> ConfigDict:
    config.data.update(source="", generated_videos=1000, video_widths=(32,), buckets=1)
    config.data.update(sentence_encoder="", sentence_width=32)
    config.model.update(dropout=0.0, input_dropout=0.1)
    config.train.steps = 600
    return config


def _own_data() -> ConfigDict:
    """A folder of CLIP features, and an optimiser for runs of about a thousand steps."""
    config = charades()
    config.data.update(builder="moments", source="moments", max_frames=1024, buckets=2)
    config.data.update(video_features=("clip_features",), video_widths=(512,))
    config.data.update(sentence_encoder="FacebookAI/roberta-base", sentence_width=768)
    config.data.sentence_features = "sentence_features"
    config.model.update(standardize=True, heads=4)
    config.optimizer.update(learning_rate=2e-3, linear_parts=("*",), warmup=0.05, clip_norm=1.0)
    config.optimizer.ema_decay = 0.99
    config.train.update(best_by="mIoU", then_evaluate=True)
    config.inference.update(use_ema=True, round_to_clips=False)
    return config
