"""TubeDETR (Yang et al., CVPR 2022), adapted to several objects. See docs/models.md.

    python train.py --config=configs/tubedetr.py[:variant]

bostvg (default)           several objects, with OmniTube's anchors, word head and linking
vidstg, hcstvg1, hcstvg2   one query, as its authors have it
published                  for their trained checkpoints, with their resizing
demo                       a tiny model on generated shapes, with no downloads
"""

import dataclasses
import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from omnistvg_jax.networks.omnitube.config import TubeSizes
from omnistvg_jax.settings import choose_variant, load_config


def get_config(variant: str = "bostvg") -> ConfigDict:
    variants: dict[str, Callable[[], ConfigDict]]
    variants = {"bostvg": _recipe, "published": _published, "demo": _demo}
    for name, epochs in {"vidstg": 10, "hcstvg1": 40, "hcstvg2": 20}.items():
        variants[name] = functools.partial(_one_object, name, epochs)
    return choose_variant(variants, variant)


def from_omnitube(model_name: str, variant: str, *, motion: bool = False) -> ConfigDict:
    """Starts from the data and the layer sizes of one of OmniTube's variants."""
    fields = ["motion"] if motion else []
    config = load_config(f"omnitube:{variant}").unlock()
    config.model_name, config.train.paper_row = model_name, ""
    sizes = {*fields, *(field.name for field in dataclasses.fields(TubeSizes))}
    config.model = {name: value for name, value in config.model.items() if name in sizes}
    config.model.resolution = 0
    config.weights = {name: config.weights[name] for name in ("pretrained", "mdetr", *fields)}
    config.weights[model_name] = ""
    del config.defaults_version, config.loss.regions
    if not motion:
        del config.optimizer.part_rates.motion
    return config


def _tubedetr(variant: str) -> ConfigDict:
    config = from_omnitube("tubedetr", variant)
    config.model.update(stride=5, fast=True, head_dropout=0.5)
    config.loss.attention_weight = 1.0
    return config


def _recipe(variant: str = "paper") -> ConfigDict:
    config = _tubedetr(variant)
    config.loss.update(l1_weight=5.0, giou_weight=2.0, smooth_l1_beta=0.0, inside_weight=0.0)
    config.loss.update(boundary_weight=10.0, boundary_sigma=1.0, boundary_kl="reverse")
    config.optimizer.update(learning_rate=5e-5, weight_decay=1e-4, linear_parts=("text",))
    config.optimizer.frozen = ("appearance/stem/*", "appearance/stage1_*")
    config.optimizer.part_rates.text = 5e-5
    return config


def _one_object(variant: str, epochs: int) -> ConfigDict:
    config = _recipe(variant)
    config.model.num_queries, config.data.canvas = 1, (224, 373)
    config.loss.update(class_weight=0.0, class_loss="softmax")
    config.train.update(
        epochs=epochs, batch_size=16, eval_examples=40_000, checkpoint_examples=8000
    )
    config.optimizer.update(base_batch_size=16, drop_after=10 / epochs)
    if epochs > 20:  # The authors' rate drops every ten epochs.
        config.optimizer.drops = (epochs - 1) // 10
    return config


def _published() -> ConfigDict:
    config = _one_object("vidstg", 10)
    config.model.update(stride=4, resolution=352)
    config.data.canvas = (587, 587)  # No frame is resized to more.
    config.weights.update(mdetr="", tubedetr="pretrained/tubedetr.pth")
    return config


def _demo() -> ConfigDict:
    config = _tubedetr("demo")
    config.model.stride = 2
    return config
