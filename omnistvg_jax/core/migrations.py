"""Opens what earlier releases stored.

`config.defaults_version` is 1 in an OmniTube run that the first release (commit 892275e) began, and
2 in later ones. The second release is commit 858d059. Both call themselves 0.1.0.

Three migrations have to read videos or prepared data, and so live in the layers that can:
`SplitBuilder.find_prepared` reuses prepared data 1.0.0, `pipelines/features.py` reuses features
that have no fingerprint, and `provenance.read_record` rebuilds a missing `run.json`.
"""

import logging
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax.core import storage

_log = logging.getLogger(__name__)
# Fields of `config.model` that version 1 lacks, with the values that do what it did.
_ADDED_SINCE_VERSION_1 = {"pointing": False, "word_head": "query"}
# The defaults of version 1, and those that have replaced them in some variant.
_CHANGED_SINCE_VERSION_1: dict[str, tuple[Any, Any]] = {
    "model.pointing": (False, True),
    "model.word_head": ("query", "match"),
    "loss.inside_weight": (0.0, 2.0),
}
# A config without `model.regions.offsets` is from 858d059 or earlier. It lacks all these fields,
# and their `Record` defaults do what it did.
_ADDED_WITH_OFFSETS = (
    *("model.regions.offsets", "model.drop_hidden", "loss.regions.normalize_by"),
    *("optimizer.part_rates.saliency", "optimizer.part_rates.gru", "model.layers_before_regions"),
)
# The defaults of such a config, and those that have replaced them.
_CHANGED_WITH_OFFSETS = {
    "loss.regions.iou_queries": ("matched", "all"),
    "loss.rank_form": ("tr_detr", "paper"),
    "loss.align_form": ("tr_detr", "paper"),
    "loss.boundary_sigma": (2.0, 0.5),  # `demo_paper`
    "model.pointing": (True, False),  # `baseline`
}
# The defaults that OmniTube's region variants have had since, whatever they had before.
_NEW_IN_REGION_VARIANTS = {
    **{"loss.inside_weight": 8.0, "loss.cell_weight": 3.0, "inference.inside_weight": 0.0},
    **{"loss.giou_weight": 6.0, "loss.l1_weight": 10.0, "loss.class_weight": 2.0},
    **{"loss.regions.l1_weight": 30.0, "loss.regions.giou_weight": 3.0},
    "loss.regions.class_weight": 2.0,
}
# Fields of `config.optimizer` that 858d059 lacks. Their defaults do what it did.
_ADDED_TO_OPTIMIZER = {
    **{"rate_factor": 1.0, "schedule": "by_part", "warmup_examples": 0, "cooldown": 0.0},
    **{"beta1": 0.9, "beta2": 0.999, "scaled_betas": "none", "warmup_scaling": "none"},
}
_GROUP_SIZE = 32  # The shipped `train.group_size`. Without that field, a batch was one group.
_TUBEDETR_AS_CODE = "omnistvg_jax.configs.tubedetr:TubeDetrModel"  # How 858d059 named it.


def upgrade_config(stored: ConfigDict, version: int) -> ConfigDict:
    """Brings a stored config to today's format, in place, without changing what it does."""
    if version == 1 and stored.get("task") == "tubes":
        stored.defaults_version = 1
        for name, value in _ADDED_SINCE_VERSION_1.items():
            stored.model[name] = stored.model.get(name, value)
    if stored.get("code", {}).get("model") == _TUBEDETR_AS_CODE:
        stored.model_name = "tubedetr"
        del stored.code.model
    return stored


def keep_stored_defaults(config: ConfigDict, stored: ConfigDict) -> None:
    """Lets the command that began a run continue it, although defaults have changed since.

    The values that the run began with replace the newer defaults in `config`, in place.
    """
    kept = {}
    if stored.get("defaults_version") == 1:
        changed = _CHANGED_SINCE_VERSION_1.items()
        kept = {name: pair[0] for name, pair in changed if (stored[name], config[name]) == pair}
    for group, field in (("data", "position_base"), ("inference", "keep_threshold")):
        if config[group].get(field) == "auto" != stored[group].get(field, "auto"):
            kept[f"{group}.{field}"] = stored[group][field]
    with config.unlocked(), config.ignore_type():
        if "regions" in stored.model and "offsets" not in stored.model.regions:
            kept |= _undo_region_defaults(config, stored)
        config.update_from_flattened_dict(kept)
        if "defaults_version" in stored:
            config.defaults_version = stored.defaults_version
        if "verifier" in config.data and "verifier" not in stored.data:
            del config.data.verifier
            kept["data.verifier"] = "none"
        if "drops" in config.optimizer and "drops" not in stored.optimizer:
            del config.optimizer.drops
            kept["optimizer.drops"] = 1
        kept |= _undo_batch_defaults(config.train, stored.train)
    if kept:
        fields = ", ".join(f"{name}={value}" for name, value in kept.items())
        _log.info("Keeping the values that the run began with: %s", fields)


def _undo_batch_defaults(train: ConfigDict, stored: ConfigDict) -> dict[str, Any]:
    """Keeps batches of one length and intervals in steps, and returns the values that matter."""
    kept: dict[str, Any] = {}
    if train.get("group_size") == _GROUP_SIZE and "group_size" not in stored:
        del train.group_size
        kept |= {"train.group_size": 0} if train.batch_size > _GROUP_SIZE else {}
    for name in ("eval", "checkpoint"):
        if f"{name}_examples" in train and f"{name}_examples" not in stored:
            del train[f"{name}_examples"]
            if not train[steps := f"{name}_every"]:
                train[steps] = kept[f"train.{steps}"] = stored[steps]
    return kept


def _undo_region_defaults(config: ConfigDict, stored: ConfigDict) -> dict[str, Any]:
    """Removes the fields that the stored config lacks, and returns the values to restore."""

    def find(fields: Any, name: str) -> Any:
        for key in name.split("."):
            fields = fields.get(key) if isinstance(fields, ConfigDict) else None
        return fields

    for name in _ADDED_WITH_OFFSETS:
        if find(stored, name) is None and find(config, name) is not None:
            del config[name]
    changed = _CHANGED_WITH_OFFSETS.items()
    kept = {n: pair[0] for n, pair in changed if (find(stored, n), find(config, n)) == pair}
    if stored.model.get("temporal_decoder") == "regions":
        new = _NEW_IN_REGION_VARIANTS.items()
        kept |= {
            n: find(stored, n) for n, value in new if find(config, n) == value != find(stored, n)
        }
    return kept


def upgrade_compared_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Spells a run's config so that runs of different releases are equal if they trained alike."""
    upgraded: dict[str, Any] = {f"optimizer.{n}": x for n, x in _ADDED_TO_OPTIMIZER.items()}
    upgraded |= fields
    if batch_size := upgraded.get("train.batch_size"):
        upgraded.setdefault("train.double_batch_at", ())
        upgraded.setdefault("train.group_size", _GROUP_SIZE if batch_size <= _GROUP_SIZE else 0)
        if steps := upgraded.pop("train.eval_every", 0):
            upgraded["train.eval_examples"] = steps * batch_size
    return upgraded


def upgrade_metrics(stored: dict[str, Any]) -> dict[str, Any]:
    """Completes a `metrics.json` from before long videos could be evaluated in windows."""
    return {"long_videos": "thin"} | stored


def training_summary(log: Sequence[Mapping[str, Any]], evaluated_step: int) -> dict[str, Any]:
    """Reconstructs the "trained" of a `metrics.json` that lacks it, from the training log."""
    was_validated = any(name.startswith("val/") for row in log for name in row)
    steps = log[-1]["step"] if was_validated else evaluated_step
    skipped = [row.get("skipped_steps", 0) for row in log if row["step"] <= steps]
    return {"steps": steps, "skipped_steps": max(skipped, default=0)}


def search_index_key(name: str, files: list[pathlib.Path]) -> str:
    """Returns the key of a video in an index of 858d059, which depended on the video's path."""
    return storage.digest([name, storage.fingerprint_files(files)])
