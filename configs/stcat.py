"""STCAT (Jin et al., NeurIPS 2022), adapted to several objects. See docs/models.md.

    python train.py --config=configs/stcat.py[:variant]

bostvg (default)           several objects, with OmniTube's anchors, word head and linking
vidstg, hcstvg1, hcstvg2   one query, as its authors have it
published                  for their trained checkpoints, with their resizing
demo                       a tiny model on generated shapes, with no downloads
"""

import functools
from collections.abc import Callable

from ml_collections import ConfigDict
from omnistvg_jax.configs.tubedetr import from_omnitube

from omnistvg_jax.settings import choose_variant

BENCHMARKS = "vidstg", "hcstvg1", "hcstvg2"


def get_config(variant: str = "bostvg") -> ConfigDict:
    variants: dict[str, Callable[[], ConfigDict]]
    variants = {"bostvg": _bostvg, "published": _published, "demo": lambda: _stcat("demo")}
    variants |= {name: functools.partial(_one_object, name) for name in BENCHMARKS}
    return choose_variant(variants, variant)


def set_recipe(config: ConfigDict) -> None:
    """Sets the losses and the optimiser of the authors' code on HC-STVG. CG-STVG keeps most."""
    config.loss.update(l1_weight=5.0, giou_weight=4.0, smooth_l1_beta=0.0)
    config.loss.update(boundary_weight=10.0, boundary_sigma=2.0, boundary_kl="reverse")
    config.loss.update(inside_weight=2.0, outside_weight=0.3)
    config.optimizer.update(learning_rate=1e-4, weight_decay=1e-4, drop_after=50 / 90)
    config.optimizer.linear_parts = "text*", "temporal_decoder"
    config.optimizer.part_rates.update(appearance=2e-5, temporal_decoder=1e-4)
    config.optimizer.part_rates.update(text=5e-5, text_projection=5e-5, text_norm=5e-5)
    config.train.epochs = 90


def set_benchmark(config: ConfigDict, batch_size: int) -> None:
    """Sets the recipe for one object on the benchmark in `data.builder`."""
    set_recipe(config)
    config.model.num_queries = 1
    config.loss.update(class_weight=0.0, class_loss="softmax")
    config.train.batch_size = config.optimizer.base_batch_size = batch_size
    config.train.update(eval_examples=2500 * batch_size, checkpoint_examples=500 * batch_size)
    if config.data.builder == "vidstg":
        config.data.max_frames, config.train.epochs, config.loss.giou_weight = 64, 10, 3.0
        config.optimizer.update(linear_parts=(), drop_after=8 / 10)
        config.optimizer.part_rates.appearance = 1e-5
    else:
        config.data.fps = 3.2


def _stcat(variant: str) -> ConfigDict:
    config = from_omnitube("stcat", variant)
    config.loss.attention_weight = 1.0
    config.optimizer.frozen = tuple(p for p in config.optimizer.frozen if p != "motion/*")
    return config


def _bostvg() -> ConfigDict:
    set_recipe(config := _stcat("paper"))
    return config


def _one_object(benchmark: str) -> ConfigDict:
    set_benchmark(config := _stcat(benchmark), batch_size=8)
    config.data.canvas = (405, 720)  # The size to which the authors resize a 16:9 video.
    return config


def _published() -> ConfigDict:
    config = _one_object("vidstg")
    config.model.resolution, config.data.canvas = 448, (720, 720)  # No frame is resized to more.
    config.weights.update(mdetr="", stcat="pretrained/stcat.pth")
    return config
