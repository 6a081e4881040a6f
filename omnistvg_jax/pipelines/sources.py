"""Opens a config's splits."""

import dataclasses
import importlib
import logging
import pkgutil

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import datasets, errors
from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines.builder import SplitBuilder, digest
from omnistvg_jax.splits import Split

_log = logging.getLogger(__name__)
_MOST_LISTED = 20


def builder_type(data: ConfigDict) -> type[SplitBuilder]:
    """`data/some_name.py` holds the builder `SomeName`."""
    shipped = [module.name for module in pkgutil.iter_modules(datasets.__path__)]
    if data.builder not in shipped:
        raise errors.unknown("data builder", data.builder, shipped)
    module = importlib.import_module(f"{datasets.__name__}.{data.builder}")
    return getattr(module, data.builder.title().replace("_", ""))


def open_split(data: ConfigDict, name: str) -> Split:
    """With `data.val_fraction`, "val" is held out of "train"."""
    if data.val_fraction and name in ("train", "val"):
        return open_training(data)[name]
    builder = builder_type(data)(data, name)
    split = builder.open()
    _log.info("%s: %d videos, prepared in %s", name, len(split.summaries), builder.data_dir)
    if split.skipped:
        listed = [f"\n  {key}: {reason}" for key, reason in split.skipped.items()][:_MOST_LISTED]
        _log.warning(
            "Skipped %d of %d records; metadata.json in that folder lists them all.%s",
            len(split.skipped),
            len(split.keys),
            "".join(listed),
        )
    return split


def open_training(data: ConfigDict) -> dict[str, Split]:
    """Returns "train" and, with `data.val_fraction`, "val"."""
    whole = open_split(ConfigDict({**data.to_dict(), "val_fraction": 0.0}), "train")
    if not data.val_fraction:
        return {"train": whole}
    count = max(round(data.val_fraction * len(whole.summaries)), 1)
    if count == len(whole.summaries):
        raise UserError(f"data.val_fraction={data.val_fraction} leaves no video to train on.")
    # By name, so that the choice depends on neither the seed nor the file's order.
    order = np.argsort([digest(summary["key"]) for summary in whole.summaries])
    val, train = ([whole.summaries[i] for i in sorted(part)] for part in np.split(order, [count]))
    return {
        "train": dataclasses.replace(whole, summaries=train),
        "val": dataclasses.replace(whole, name="val", summaries=val, skipped={}),
    }
