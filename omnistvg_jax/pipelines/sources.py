"""Opens the splits of a config's data set, downloading and preparing them first if necessary.

Every host must make the same calls, because most of them gather what the other hosts have.
"""

import collections
import dataclasses
import importlib
import logging
import pkgutil

from omnistvg_jax import datasets
from omnistvg_jax.core import errors, hosts, limits, user_code
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import CandidateDataConfig, DataConfig, TubeDataConfig
from omnistvg_jax.pipelines import holdout, multihost
from omnistvg_jax.pipelines.builder import SplitBuilder, prepared_dir
from omnistvg_jax.pipelines.checks.tubes import NO_SPAN
from omnistvg_jax.pipelines.holdout import SeenVideos
from omnistvg_jax.pipelines.prepared import annotation_digest
from omnistvg_jax.pipelines.records import TubeSummary
from omnistvg_jax.pipelines.splits import Split

_log = logging.getLogger(__name__)
_MAX_SKIPPED_LOGGED = 20
_HOW_TO_PREPARE = (
    "Put the source there, or run `omnistvg prepare` on a machine that has it, with the same "
    "--config and data fields and a data.prepared_dir that this one can read."
)


def builder_class(data: DataConfig) -> type[SplitBuilder]:
    """Imports the config's builder. The file `data/some_name.py` holds the class `SomeName`."""
    names = [m.name for m in pkgutil.iter_modules(datasets.__path__) if m.name[0] != "_"]
    if data.builder_code:
        builder = _users_builder(data)
    elif data.builder in names:
        module = importlib.import_module(f"{datasets.__name__}.{data.builder}")
        builder = getattr(module, data.builder.title().replace("_", ""))
    else:
        raise errors.unknown_name_error("data builder", data.builder, names)
    if isinstance(data, CandidateDataConfig):
        return importlib.import_module(f"{datasets.__name__}._candidates").with_candidates(builder)
    return builder


def _users_builder(data: DataConfig) -> type[SplitBuilder]:
    builder = user_code.load("builder", name := data.builder_code)
    if not (isinstance(builder, type) and issubclass(builder, SplitBuilder)):
        raise UserError(f"config.code.builder must name a subclass of TubeBuilder, not {name}.")
    if issubclass(builder.SUMMARY, TubeSummary) != isinstance(data, TubeDataConfig):
        raise UserError(f"{name} builds data for another task than the config's.")
    if missing := sorted(builder.__abstractmethods__):
        raise UserError(f"{name} needs the class method `{missing[0]}`.")
    return builder


def split_names(data: DataConfig) -> list[str]:
    """Returns the splits of the source or, if no host has it, the splits prepared from it."""
    return _source_splits(data) or _prepared_splits(data)


def _source_splits(data: DataConfig) -> list[str]:
    return sorted(set().union(*hosts.gather(builder_class(data).split_names(data))))


def _prepared_splits(data: DataConfig) -> list[str]:
    indexes = map(builder_class(data).index, position_base_variants(data))
    names = [name for index in indexes for name in index.split_names()]
    return sorted(set().union(*hosts.gather(names)))


def position_base_variants(data: DataConfig) -> list[DataConfig]:
    """Expands `position_base="auto"` into one config for 0 and one for 1."""
    if isinstance(data, TubeDataConfig) and data.position_base == "auto":
        return [dataclasses.replace(data, position_base=base) for base in (0, 1)]  # type: ignore[arg-type]
    return [data]


def resolve_position_base(data: DataConfig, name: str) -> DataConfig:
    """Replaces "auto" by the base that the split's labels show, or that it was prepared with."""
    if len(variants := position_base_variants(data)) == 1:
        return data
    builder = builder_class(data)
    with hosts.synchronized():
        local = [builder.position_base(data, name)] if name in builder.split_names(data) else []
        bases = set().union(*hosts.gather(local))
    bases = bases or {base for base in (0, 1) if name in _prepared_splits(variants[base])}
    if len(bases) > 1:
        raise UserError(
            f"The split {name!r} is here with words counted from 0 and from 1. Choose with "
            "--config.data.position_base."
        )
    return variants[min(bases, default=0)]


def download(data: DataConfig, *, dry_run: bool = False) -> bool:
    """Downloads a source that is neither present nor prepared, if it can. Returns True if so."""
    builder = builder_class(data)
    if is_needed := not split_names(data) and all(hosts.gather(builder.can_download(data))):
        builder.download(data, dry_run=dry_run)
    return is_needed


def check_present(data: DataConfig, name: str) -> None:
    """Raises an error if the split cannot be opened, without downloading or decoding anything."""
    with hosts.synchronized():
        if download(data, dry_run=True) or name in split_names(data):
            return
        if not _source_splits(data) and _prepared_splits(data):
            raise UserError(
                f"{prepared_dir(data)} has no prepared {name!r} split of "
                f"{data.source or 'the data'}. {_HOW_TO_PREPARE}"
            )
        builder_class(data).locate(data, name)


def holdout_fraction(data: DataConfig) -> float:
    """Returns the fraction of the training videos that is held out as the split "val".

    `val_fraction` always applies. `held_out` is its fallback for a source with no such split.
    """
    if data.val_fraction or not data.held_out or "val" in split_names(data):
        return data.val_fraction
    return data.held_out


def open_split(data: DataConfig, name: str, seen: SeenVideos | None = None) -> Split:
    """Opens one split. Videos that a run has already `seen` stay in their "train" or "val"."""
    if name in ("train", "val") and holdout_fraction(data):
        return open_train_and_val(data, seen)[name]
    return _open_source_split(data, name)


def open_train_and_val(data: DataConfig, seen: SeenVideos | None = None) -> dict[str, Split]:
    """Opens "train" and, if the source has one or some videos are held out, "val"."""
    splits = {"train": open_train_before_holdout(data)}
    if fraction := holdout_fraction(data):
        splits = holdout.split_train_val(splits["train"], fraction, seen or SeenVideos())
        if not splits["train"].summaries:
            field = "val_fraction" if data.val_fraction else "held_out"
            raise UserError(f"data.{field}={fraction} leaves no video to train on.")
    elif "val" in split_names(data):
        splits["val"] = _open_source_split(data, "val")
    if "val" in splits and _has_absent(splits["train"]) and not _has_absent(splits["val"]):
        _log.warning(
            "No validation record marks its sentence as absent, so the choice of the checkpoint "
            "cannot see false alarms. Hold out more videos, or put such records in annos/val.json."
        )
    return splits


def _has_absent(split: Split) -> bool:
    return any(isinstance(s, TubeSummary) and s.is_absent for s in split.summaries)


def open_train_before_holdout(data: DataConfig) -> Split:
    return _open_source_split(data, "train")


def open_with_all_frames(data: DataConfig, name: str, seen: SeenVideos | None = None) -> Split:
    """Opens a split without subsampling its long videos to `data.max_frames`."""
    unlimited = dataclasses.replace(data, max_frames=limits.FRAMES)
    stored = "train" if name == "val" and holdout_fraction(data) else name
    if not isinstance(
        data, TubeDataConfig
    ):  # Features are never subsampled, so any build is complete.
        reuse = stored in _prepared_splits(data) and (stored == "train" or not _source_splits(data))
        return open_split(data if reuse else unlimited, name, seen)
    if stored in split_names(data) or stored not in split_names(unlimited):
        split = open_split(data, name, seen)
        if all(summary.length < data.max_frames for summary in split.summaries):
            return split
        if stored not in split_names(unlimited):
            raise UserError(
                f"The long videos of {name!r} were subsampled when they were prepared, and the "
                f"source is not here. {_HOW_TO_PREPARE} Or pass --long-videos=thin to "
                "`omnistvg eval`."
            )
    return open_split(unlimited, name, seen)


def _open_source_split(data: DataConfig, name: str) -> Split:
    download(data)
    check_present(data, name)
    data, builder = resolve_position_base(data, name), builder_class(data)
    multihost.prepare(builder, data, name)
    split = builder.index(data).open(name, builder.SUMMARY)
    if not split.source.is_file():
        _log.info("There is no %s here; using the data that was prepared from it.", split.source)
    elif annotation_digest(split.source) != annotation_digest(split.annotation_path):
        raise UserError(
            f"{split.source} differs from the file that was prepared. Give each host the same one."
        )
    folder, total = split.annotation_path.parent.parent, len(split.keys)
    _log.info("%s: %d records, prepared in %s", name, len(split.summaries), folder)
    for kind, count in collections.Counter(k for s in split.summaries for k in s.mended).items():
        _log.warning("In %d records %s.", count, kind)
    if skipped := [f"\n  {key}: {reason}" for key, reason in split.skipped.items()]:
        details = "metadata.json in that folder lists them all.", *skipped[:_MAX_SKIPPED_LOGGED]
        _log.warning("Skipped %d of %d records; %s", len(skipped), total, "".join(details))
    unusable = sum(not reason.startswith(NO_SPAN) for reason in split.skipped.values())
    if unusable > data.max_skipped * total:
        raise UserError(
            f"{unusable} of the {total} records in {split.source} are unusable, more than the "
            f"share data.max_skipped={data.max_skipped}. `omnistvg check` lists what to correct."
        )
    return dataclasses.replace(split, position_base=getattr(data, "position_base", 0))
