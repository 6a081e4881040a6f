"""Opens a config's splits."""

import collections
import dataclasses
import importlib
import logging
import pkgutil

from omnistvg_jax import datasets
from omnistvg_jax.core import errors, hosts, limits, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import CandidateDataConfig, DataConfig, TubeDataConfig
from omnistvg_jax.pipelines import holdout, multihost
from omnistvg_jax.pipelines.builder import SplitBuilder, prepared_dir
from omnistvg_jax.pipelines.checks.tubes import NOTHING_FOUND
from omnistvg_jax.pipelines.holdout import SeenVideos
from omnistvg_jax.pipelines.splits import Split

_log = logging.getLogger(__name__)
_MOST_LISTED = 20
_HOW_TO_PREPARE = (
    "Put the source there, or run `omnistvg prepare` on a machine that has it, with the same "
    "--config and data fields and a data.prepared_dir that this one can read."
)


def builder_class(data: DataConfig) -> type[SplitBuilder]:
    """`data/some_name.py` holds the builder `SomeName`."""
    shipped = [m.name for m in pkgutil.iter_modules(datasets.__path__) if m.name[0] != "_"]
    if data.builder not in shipped:
        raise errors.unknown_name_error("data builder", data.builder, shipped)
    module = importlib.import_module(f"{datasets.__name__}.{data.builder}")
    plain = getattr(module, data.builder.title().replace("_", ""))
    if isinstance(data, CandidateDataConfig):
        return importlib.import_module(f"{datasets.__name__}._candidates").of(plain)
    return plain


def split_names(data: DataConfig) -> list[str]:
    """Returns the splits of the source or, if no host has that, those prepared from it."""
    return _in_the_source(data) or _prepared(data)


def _in_the_source(data: DataConfig) -> list[str]:
    return sorted(set().union(*hosts.gather(builder_class(data).split_names(data))))


def _prepared(data: DataConfig) -> list[str]:
    own = [
        name
        for d in position_base_variants(data)
        for name in builder_class(d).index(d).split_names()
    ]
    return sorted(set().union(*hosts.gather(own)))


def position_base_variants(data: DataConfig) -> list[DataConfig]:
    """Returns the settings with each `position_base` that they allow."""
    if isinstance(data, TubeDataConfig) and data.position_base == "auto":
        return [
            dataclasses.replace(data, position_base=0),
            dataclasses.replace(data, position_base=1),
        ]
    return [data]


def resolve_position_base(data: DataConfig, name: str) -> DataConfig:
    """Replaces "auto" by what that split's labels show, or else by what it was prepared with."""
    if len(each := position_base_variants(data)) == 1:
        return data
    builder = builder_class(data)
    with hosts.synchronized():
        own = [builder.position_base(data, name)] if name in builder.split_names(data) else []
        bases = set().union(*hosts.gather(own))
    bases = bases or {base for base, one in enumerate(each) if name in _prepared(one)}
    if len(bases) > 1:
        raise UserError(
            f"The split {name!r} is here with words counted from 0 and from 1. Choose with "
            "--config.data.position_base."
        )
    return each[min(bases, default=0)]


def _is_to_be_downloaded(data: DataConfig) -> bool:
    return not split_names(data) and all(hosts.gather(builder_class(data).can_download(data)))


def download(data: DataConfig) -> None:
    """Gets a source that is neither there nor prepared, if its builder can."""
    if _is_to_be_downloaded(data):
        builder_class(data).download(data)


def check_present(data: DataConfig, name: str) -> None:
    """Refuses, without downloading or decoding anything, a split that cannot be opened."""
    builder = builder_class(data)
    with hosts.synchronized():
        if _is_to_be_downloaded(data):
            builder.check_download(data)
        elif name in split_names(data):
            return
        elif _in_the_source(data) or not _prepared(data):
            builder.locate(data, name)
        else:
            raise UserError(
                f"{prepared_dir(data)} has no prepared {name!r} split of "
                f"{data.source or 'the data'}. {_HOW_TO_PREPARE}"
            )


def holdout_fraction(data: DataConfig) -> float:
    """Returns the share of the training videos that is the split "val"."""
    return data.val_fraction or (data.held_out and data.held_out * ("val" not in split_names(data)))


def open_split(data: DataConfig, name: str, sides: SeenVideos | None = None) -> Split:
    """`sides` are those of the run that it is opened for."""
    if name in ("train", "val") and holdout_fraction(data):
        return open_train_and_val(data, sides)[name]
    download(data)
    check_present(data, name)
    data = resolve_position_base(data, name)
    multihost.prepare(builder_class(data), data, name)
    split = builder_class(data).index(data).open(name, builder_class(data).SUMMARY)
    if not split.source.is_file():
        _log.info("There is no %s here; using the data that was prepared from it.", split.source)
    elif storage.sha256(split.source) != storage.sha256(split.annotation_path):
        raise UserError(
            f"{split.source} differs from the file that was prepared. Give each host the same one."
        )
    folder = split.annotation_path.parent.parent
    _log.info("%s: %d records, prepared in %s", name, len(split.summaries), folder)
    mended = collections.Counter(fault for s in split.summaries for fault in s.mended)
    for fault, count in mended.items():
        _log.warning("In %d records %s.", count, fault)
    if split.skipped:
        listed = [f"\n  {key}: {reason}" for key, reason in split.skipped.items()][:_MOST_LISTED]
        where = "metadata.json in that folder lists them all." + "".join(listed)
        _log.warning("Skipped %d of %d records; %s", len(split.skipped), len(split.keys), where)
        unusable = sum(reason != NOTHING_FOUND for reason in split.skipped.values())
        if unusable > data.max_skipped * len(split.keys):
            raise UserError(
                f"{unusable} of the {len(split.keys)} records in {split.source} are unusable, more "
                f"than the share data.max_skipped={data.max_skipped}. `omnistvg check` lists what "
                "to correct."
            )
    return dataclasses.replace(split, position_base=getattr(data, "position_base", 0))


def open_with_all_frames(data: DataConfig, name: str, sides: SeenVideos | None = None) -> Split:
    """Opens it with all the samples of its long videos, which are to be seen in windows."""
    whole = dataclasses.replace(data, max_frames=limits.FRAMES)
    stored = "train" if name == "val" and holdout_fraction(data) else name
    if not isinstance(
        data, TubeDataConfig
    ):  # Features are never thinned, but too many are refused.
        is_ready = stored in _prepared(data) and (stored == "train" or not _in_the_source(data))
        return open_split(data if is_ready else whole, name, sides)
    if stored in split_names(data) or stored not in split_names(whole):
        split = open_split(data, name, sides)
        if all(summary.length < data.max_frames for summary in split.summaries):
            return split
        if stored not in split_names(whole):
            raise UserError(
                f"The long videos of {name!r} were prepared thinned, and the source is not here. "
                f"{_HOW_TO_PREPARE} Or pass --long-videos=thin to `omnistvg eval`."
            )
    return open_split(whole, name, sides)


def open_train_and_val(data: DataConfig, sides: SeenVideos | None = None) -> dict[str, Split]:
    """Returns "train" and, if the source or `held_share` gives one, "val"."""
    whole = open_train_before_holdout(data)
    if not (share := holdout_fraction(data)):
        own = {"val": open_split(data, "val")} if "val" in split_names(data) else {}
        return {"train": whole, **own}
    splits = holdout.split_train_val(whole, share, sides or SeenVideos())
    if not splits["train"].summaries:
        field = "val_fraction" if data.val_fraction else "held_out"
        raise UserError(f"data.{field}={share} leaves no video to train on.")
    return splits


def open_train_before_holdout(data: DataConfig) -> Split:
    """Returns the source's training split, with the videos that a run may hold out."""
    return open_split(dataclasses.replace(data, val_fraction=0.0, held_out=0.0), "train")
