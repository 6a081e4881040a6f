"""Finds every problem in every split of a data set, for `omnistvg check`."""

import pathlib
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media.images import files_of
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, Problem
from omnistvg_jax.tasks.base import Task

_CONFIG_BY_LAYOUT = {
    "annos/[!.]*.json*": "omnitube",
    "highlight_*.jsonl*": "rgtr:qvhighlights",
    "charades*": "rgtr:charades",
    "tacos_*.jsonl*": "rgtr:tacos",
    "[!.]*.jsonl*": "rgtr:custom",
    "annotations/*_annotations.json*": "omnitube:vidstg",
    "*v2.json*": "omnitube:hcstvg2",
}


class CheckedSplit(NamedTuple):
    name: str
    path: pathlib.Path  # The annotation file.
    result: AnnotationCheck


def config_for(folder: pathlib.Path) -> str:
    """Returns the name of the config that reads this folder's layout."""
    for pattern, config in _CONFIG_BY_LAYOUT.items():
        if any(path.is_file() for path in folder.glob(pattern)):
            return config
    raise UserError(
        f"{folder} holds neither annos/train.json nor train.jsonl. For another layout, name its "
        "config, as in --config=omnitube:hcstvg1."
    )


def check_splits(task: Task, *, decode: bool) -> list[CheckedSplit]:
    builder, splits = sources.builder_class(data := task.data()), []
    last_seen: dict[str, tuple[str, str]] = {}  # The split and the name of each distinct video.
    for split in builder.split_names(data) or ["train"]:
        result = _check_split(task, split, path := builder.locate(data, split), decode)
        for video, record in {video: record for record, video in result.videos.items()}.items():
            video_id = _video_id(result.folder, video)
            other, other_name = last_seen.setdefault(video_id, (split, video))
            if other != split:
                last_seen[video_id] = split, video  # Reports the video only once for this split.
                other += f" (as {other_name})" if other_name != video else ""
                message = f"The video is in both splits, {other} and {split}. Keep it in one."
                result.add(record, [Problem(message, "shared" if builder.SHARES_VIDEOS else "")])
        splits.append(CheckedSplit(split, path, result))
    return splits


def _check_split(task: Task, split: str, path: pathlib.Path, decode: bool) -> AnnotationCheck:
    problems = []
    try:
        data = sources.resolve_position_base(task.data(), split)
    except UserError as error:  # The other problems are still worth listing.
        data = sources.position_base_variants(task.data())[0]
        problems.append(Problem(str(error)))
    try:
        result = sources.builder_class(data).inspect(data, path, decode, task.model.problems)
    except UserError as error:
        result, problems = AnnotationCheck(), [Problem(str(error))]
    if result.statistics.get("records") == 0:
        problems.append(Problem("The file holds no record. Fill it, or remove it."))
    result.add("", problems)
    return result


def _video_id(folder: pathlib.Path, video: str) -> str:
    """Identifies a video by its content if possible, so that a renamed copy is recognized."""
    if folder.parts and storage.exists(path := folder / video) and path.stat().st_size:
        return storage.fingerprint_files(files_of(path), dated=False, named=False)
    return posixpath.normpath(video)


def summarize(splits: Sequence[CheckedSplit]) -> dict[str, Any]:
    """Returns what `check --json` prints."""
    summary: dict[str, Any] = {"errors": [], "warnings": []}
    for path, message in _misnamed_files({split.name: split.path for split in splits}):
        summary["errors"].append({"file": str(path), "video": "", "record": "", "message": message})
    for _, path, result in splits:
        for video, key, problem in result.problems:
            entry = {"file": str(path), "video": video, "record": key, "message": problem.message}
            summary["warnings" if problem.warning_kind else "errors"].append(entry)
    return summary | {"statistics": {split.name: split.result.statistics for split in splits}}


def _misnamed_files(paths: dict[str, pathlib.Path]) -> Iterator[tuple[pathlib.Path, str]]:
    """Yields the files that look like splits but are not read, and a misnamed training split."""
    first = next(iter(paths.values()))
    missing_splits = {"train", "val", "test"} - paths.keys()
    for path in sorted(set(first.parent.glob("[!.]*")) - set(paths.values())):
        name, _, suffix = path.name.lower().partition(".")
        looks_like_split = first.parent.name == "annos" or name in missing_splits
        if looks_like_split and "json" in suffix and not suffix.endswith(".bak"):
            expected = f"{name}.jsonl" if ".jsonl" in first.name else f"{name}.json"
            fix = f"Name it {expected}, or move it away" if path.exists() else "Its link is broken"
            yield path, f"This file is not read as a split. {fix}."
    for name, path in paths.items():
        if "train" in name.lower() and "train" not in paths:
            yield path, f"There is no split 'train'; is it {path.name}?"


def format_summary(summary: dict[str, Any]) -> str:
    lines = []
    for split, statistics in summary["statistics"].items():
        lines += [split, *(f"  {name}: {value}" for name, value in statistics.items())]
    for severity in ("warning", "error"):
        for entry in summary[f"{severity}s"]:
            location = dict.fromkeys(filter(None, map(entry.get, ("file", "video", "record"))))
            lines.append(f"{severity}: {', '.join(location)}: {entry['message']}")
    lines.append(f"{len(summary['errors'])} errors, {len(summary['warnings'])} warnings.")
    return "\n".join(lines)
