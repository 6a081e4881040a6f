"""OmniTube. docs/configuration.md explains every field, and docs/results.md has the results.

    python train.py --config=configs/omnitube.py[:variant]

paper (default)  the paper's recipe on BOSTVG
release          the recipe of the authors' released code
baseline         the paper's "Baseline", without query generation and attention blocks
region           the paper's recipe with RGTR's region-guided decoder for the span
demo             a tiny model on generated shapes, with no downloads
demo_paper       the demo with the paper recipe's anchors, loss weights and inference
demo_region      the demo with the region-guided decoder
open             for your own videos: it starts as the zero-shot engine, and learns to correct it
small            the paper's model with a frozen ResNet-50 and RoBERTa, at low resolution
small_dinov2     small, with a frozen DINOv2 ViT-S/14 in place of the ResNet
vidstg, hcstvg1, hcstvg2   the paper's model on those benchmarks, which have one object a sentence
"""

from ml_collections import ConfigDict
from omnistvg_jax.configs.rgtr import DECODER, DECODER_LOSS

from omnistvg_jax.settings import auto, choose_variant


def get_config(variant: str = "paper") -> ConfigDict:
    variants = {
        f.__name__: f
        for f in (
            paper,
            release,
            baseline,
            region,
            demo,
            demo_paper,
            demo_region,
            small,
            small_dinov2,
            vidstg,
            hcstvg1,
            hcstvg2,
        )
    }
    return choose_variant(variants | {"open": from_detector}, variant)


def paper() -> ConfigDict:
    return ConfigDict(
        {
            "task": "tubes",
            "defaults_version": 2,
            "seed": 0,
            "init_from": "",
            "matcher": "host",
            "parallel": {"mode": "jit", "fsdp": auto(), "memory_gib": 0.0},
            "data": {
                "builder": "bostvg",
                "source": "BOSTVG",
                "generated_videos": 0,
                "prepared_dir": "",
                "val_fraction": 0.0,
                "max_skipped": 0.2,
                "fps": 2.0,
                "max_frames": 200,
                "canvas": (320, 448),
                "position_base": auto(),
                "buckets": 6,
                "fill_buckets": True,
            },
            "augment": {"flip": 0.5, "min_crop": 0.7, "temporal_crop": 0.5},
            "model": {
                "dtype": "auto",
                "fused_attention": True,
                "remat": auto(),
                "appearance": {"depths": (3, 4, 23, 3), "width": 64},
                "use_motion": True,
                "motion": {
                    "width": 96,
                    "depths": (2, 2, 6, 2),
                    "heads": (3, 6, 12, 24),
                    "window": (8, 7, 7),
                    "patch": 4,
                },
                "tokenizer": "FacebookAI/roberta-base",
                "text": {"vocabulary": 50265, "width": 768, "layers": 12, "heads": 12},
                "max_words": 100,
                "width": 256,
                "heads": 8,
                "feedforward": 2048,
                "dropout": 0.1,
                "head_dropout": 0.3,
                "encoder_layers": 6,
                "decoder_layers": 6,
                "num_queries": 10,
                "anchors": "learned",
                "pointing": True,
                "classes": "position",
                "word_head": "match",
                "top_m": 5,
                "spatial_query_generation": True,
                "spatial_attention": True,
                "spatial_temporal_attention": True,
                "temporal_query_generation": True,
                "temporal_attention": True,
                "temporal_decoder": "boundaries",
                "regions": {**DECODER, "count": 10},
            },
            "weights": {
                "pretrained": True,
                "mdetr": "pretrained/pretrained_resnet101_checkpoint.pth",
                "mdetr_decoder": False,
                "appearance": "",
                "motion": "pretrained/swin_tiny_patch244_window877_kinetics400_1k.pth",
                "text": "",
            },
            "loss": {
                "giou_weight": 6.0,
                "l1_weight": 10.0,
                "class_weight": 2.0,
                "boundary_weight": 1.0,
                "inside_weight": 2.0,
                "cell_weight": 2.0,
                "smooth_l1_beta": 0.1,
                "class_loss": "sigmoid",
                "no_object_weight": 0.1,
                "boundary_sigma": 2.0,
                "boundary_kl": "forward",
                "outside_weight": 0.3,
                "matching": "frame",
                "giou_cost": 3.0,
                "l1_cost": 5.0,
                "class_cost": 1.0,
                "regions": DECODER_LOSS,
            },
            "optimizer": {
                "name": "adamw",
                "scaling": "none",
                "base_batch_size": 32,
                "learning_rate": 1e-4,
                "part_rates": {"appearance": 1e-5, "motion": 1e-5, "text": 1e-5},
                "rate_factor": 1.0,
                "frozen": ("appearance/stem/*", "appearance/stage1_*", "motion/*"),
                "beta1": 0.9,
                "beta2": 0.999,
                "scaled_betas": "none",
                "weight_decay": 0.0,
                "clip_norm": 0.1,
                "schedule": "by_part",
                "linear_parts": ("text", "temporal_decoder"),
                "warmup": 0.01,
                "warmup_examples": 0,
                "warmup_scaling": "none",
                "cooldown": 0.0,
                "drop_after": 50 / 90,
                "ema_decay": 0.9998,
            },
            "train": {
                "batch_size": 32,
                "double_batch_at": (),
                "group_size": 32,
                "accumulate": auto(),
                "epochs": 90,
                "steps": 0,
                "log_every": 10,
                "statistics_every": 100,
                "checkpoint_every": 0,
                "checkpoint_examples": 16_000,
                "checkpoint_minutes": 15.0,
                "keep_checkpoints": 2,
                "eval_every": 0,
                "eval_examples": 16_000,
                "best_by": "m_vIoU",
                "max_skipped": 10,
                "then_evaluate": True,
                "paper_row": "OmniTube",
            },
            "inference": {
                "videos_per_device": 1,
                "use_ema": True,
                "keep_threshold": auto(),
                "max_tubes": 0,
                "inside_weight": 0.0,
                "scoring": "product",
                "occurrence_ratio": 0.25,
            },
        }
    )


def release() -> ConfigDict:
    config = paper()
    config.augment.min_crop = 1.0
    config.weights.mdetr_decoder = True
    config.loss.update(
        giou_weight=4.0,
        l1_weight=5.0,
        class_weight=1.0,
        boundary_weight=10.0,
        smooth_l1_beta=0.0,
        class_loss="softmax",
        boundary_kl="reverse",
        giou_cost=1.0,
        l1_cost=1.0,
    )
    config.optimizer.weight_decay = 1e-4
    config.optimizer.part_rates.update(appearance=2e-5, text=5e-5)
    return config


def baseline() -> ConfigDict:
    config = paper()
    config.model.update(
        pointing=False,  # Choosing cells by the text is query generation too.
        spatial_query_generation=False,
        spatial_attention=False,
        spatial_temporal_attention=False,
        temporal_query_generation=False,
        temporal_attention=False,
    )
    config.train.paper_row = "Baseline"
    return config


def region() -> ConfigDict:
    config = _with_regions(paper())
    config.optimizer.linear_parts += ("regions",)
    return config


def vidstg() -> ConfigDict:
    config = paper()
    config.data.update(builder="vidstg", source="VidSTG", fps=5.0)
    config.train.update(epochs=10, eval_examples=80_000, paper_row="")
    config.inference.update(keep_threshold=1.0, max_tubes=1)
    return config


def hcstvg1() -> ConfigDict:
    config = vidstg()
    config.data.update(builder="hcstvg1", source="HC-STVG", buckets=3)
    config.train.epochs = 40
    return config


def hcstvg2() -> ConfigDict:
    config = hcstvg1()
    config.data.builder = "hcstvg2"
    return config


def demo() -> ConfigDict:
    config = _short_run()
    config.data.update(source="", generated_videos=1500, canvas=(48, 48), buckets=1)
    config.augment.update(min_crop=1.0, temporal_crop=0.0)
    config.model.update(
        width=64, heads=2, feedforward=128, num_queries=6, tokenizer="words", max_words=16
    )
    config.model.appearance.update(depths=(1, 1), width=16)
    config.model.motion.update(width=16, depths=(1,), heads=(1,), window=(2, 2, 2), patch=24)
    config.model.text.update(vocabulary=64, width=64, layers=1, heads=4)
    config.optimizer.update(learning_rate=1e-3, base_batch_size=8, frozen=("appearance/stem/*",))
    config.optimizer.part_rates.update(appearance=1e-3, motion=1e-3, text=1e-3)
    config.train.update(batch_size=8, steps=1200, eval_examples=4000, checkpoint_examples=4000)
    config.inference.videos_per_device = 8
    return config


def demo_paper() -> ConfigDict:
    config, recipe = demo(), paper()
    config.model.anchors = recipe.model.anchors
    # The recipe's two frames would blur the boundaries over the whole of a video of nine frames.
    recipe.loss.boundary_sigma = config.loss.boundary_sigma
    config.update(loss=recipe.loss, inference=recipe.inference.to_dict())
    return config


def demo_region() -> ConfigDict:
    config = _with_regions(demo())
    config.model.regions.layers = 2
    config.inference.inside_weight = 0.0
    return config


def small() -> ConfigDict:
    config = _short_run()
    config.data.update(canvas=(128, 224), max_frames=32, buckets=3)
    config.model.update(width=128, feedforward=256, use_motion=False)
    config.model.appearance.depths = (3, 4, 6)
    config.weights.update(appearance="facebook/detr-resnet-50", text="FacebookAI/roberta-base")
    config.optimizer.update(learning_rate=5e-4, frozen=("appearance/*", "motion/*", "text/*"))
    config.optimizer.base_batch_size = 2
    config.train.update(batch_size=2, steps=2000, eval_examples=1000, checkpoint_examples=1000)
    return config


def small_dinov2() -> ConfigDict:
    config = small()
    config.code = {"appearance": "omnistvg_jax.parts:DinoV2"}
    config.options = {"appearance": {"stride": 16}}  # The ResNet's grid of cells.
    config.weights.appearance = "facebook/dinov2-small"
    return config


def from_detector() -> ConfigDict:
    """The variant `open`. docs/configuration.md explains its own fields."""
    config = paper()
    del config.defaults_version, config.weights, config.data.canvas
    config.task = "open"
    config.data.update(
        source="",
        detector="google/owlvit-base-patch32",
        scorer="google/siglip2-base-patch16-224",
        verifier="HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
        candidates=16,
        labelled="auto",
        held_out=0.2,
        buckets=2,
    )
    config.augment = {"temporal_crop": 0.5}
    config.model = {
        "dtype": "float32",
        "fused_attention": False,
        "remat": auto(),
        "width": 64,
        "heads": 4,
        "feedforward": 128,
        "dropout": 0.1,
        "feature_dropout": 0.3,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config.loss = {
        "presence_weight": 1.0,
        "choice_weight": 1.0,
        "giou_weight": 4.0,
        "inside_weight": 2.0,
    }
    # The corrector's terms for the action, the noun, appearance, layout and competing tubes.
    config.optimizer.part_rates = {"actions": 1e-3, "nouns": 1e-4, "looks": 3e-3, "places": 7e-3}
    config.optimizer.part_rates.update(rivals=7e-3, rivals_head=7e-3)
    config.optimizer.update(learning_rate=3e-4, base_batch_size=16, frozen=(), clip_norm=1.0)
    config.optimizer.update(linear_parts=("*",), warmup=0.05, weight_decay=1.0, ema_decay=0.96)
    config.train.update(batch_size=16, epochs=8, min_steps=400, paper_row="")
    config.train.update(eval_examples=800, checkpoint_examples=8000)
    config.inference = {"videos_per_device": 8, "use_ema": True}
    return config


def _with_regions(config: ConfigDict) -> ConfigDict:
    config.model.update(
        temporal_decoder="regions", layers_before_regions=config.model.decoder_layers
    )
    # The decoder moves its anchors only once the frames' features show the event, which the
    # "inside the span" term teaches. The boxes' weights keep pace, as they share the encoder.
    config.loss.update(inside_weight=8.0, cell_weight=3.0)
    config.loss.update(giou_weight=6.0, l1_weight=10.0, class_weight=2.0)
    config.loss.regions.update(l1_weight=30.0, giou_weight=3.0, class_weight=2.0)
    return config


def _short_run() -> ConfigDict:
    """What lets new transformer layers learn to follow the sentence in a few thousand steps."""
    config = paper()
    config.model.update(anchors="text", heads=4, encoder_layers=2, decoder_layers=2, dropout=0.0)
    config.data.fill_buckets = False
    config.weights.update(mdetr="", motion="")
    config.loss.update(
        giou_weight=2.0,
        l1_weight=5.0,
        class_weight=1.0,
        smooth_l1_beta=0.0,
        class_loss="softmax",
        no_object_weight=1.0,
        boundary_sigma=0.5,
        outside_weight=1.0,
    )
    config.optimizer.update(linear_parts=("*",), warmup=0.05, clip_norm=1.0, ema_decay=0.9)
    config.train.paper_row = ""
    config.inference.inside_weight = 1.0
    return config
