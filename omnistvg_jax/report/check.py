"""Every problem of every split of a data set."""

import contextlib
import pathlib
import posixpath
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.media.images import files_of
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, Problem
from omnistvg_jax.tasks.base import Task

_LAYOUTS = {
    "annos/[!.]*.json*": "omnitube",
    "highlight_*.jsonl*": "rgtr:qvhighlights",
    "charades*": "rgtr:charades",
    "tacos_*.jsonl*": "rgtr:tacos",
    "[!.]*.jsonl*": "rgtr:custom",
    "annotations/*_annotations.json*": "omnitube:vidstg",
    "*v2.json*": "omnitube:hcstvg2",
}


def check(
    task: Task, *, decode: bool
) -> tuple[dict[str, Any], list[tuple[pathlib.Path, Annotation]]]:
    """Returns what `check --json` prints, and the usable records of tubes with their videos."""
    builder, drawn = sources.builder_class(data := task.data()), []
    report: dict[str, Any] = {"errors": [], "warnings": [], "statistics": {}}
    first_split: dict[str, tuple[str, str]] = {}
    paths = {name: builder.locate(data, name) for name in builder.split_names(data) or ["train"]}
    for path, message in _unread(paths):
        report["errors"].append({"file": str(path), "video": "", "record": "", "message": message})
    for split, path in paths.items():
        try:
            found = _inspect(task, split, path, decode)
        except UserError as error:
            found = AnnotationCheck(problems=[("", "", Problem(str(error)))])
        if found.statistics.get("records") == 0:
            found.add("", [Problem("The file holds no record. Fill it, or remove it.")])
        for video, record in {video: record for record, video in found.videos.items()}.items():
            identity = _identity(found.folder, video)
            other, name = first_split.setdefault(identity, (split, video))
            if other != split:
                first_split[identity] = split, video  # Its copies in this split are no news.
                alias = f" (as {name})" * (name != video)
                message = (
                    f"The video is in both splits, {other}{alias} and {split}. Keep it in one."
                )
                found.add(record, [Problem(message, "shared" if builder.SHARES_VIDEOS else "")])
        for video, record, problem in found.problems:
            entry = {"video": video, "record": record, "message": problem.message}
            report["warnings" if problem.warning_kind else "errors"].append(
                {"file": str(path), **entry}
            )
        report["statistics"][split] = found.statistics
        drawn += [(found.folder / found.videos[key], truth) for key, truth in found.usable.items()]
    return report, drawn


def _identity(folder: pathlib.Path, video: str) -> str:
    """A copy under another name is the same video."""
    if folder.parts and storage.exists(path := folder / video) and path.stat().st_size:
        return storage.fingerprint_files(files_of(path), dated=False, named=False)
    return posixpath.normpath(video)


def _unread(paths: dict[str, pathlib.Path]) -> Iterator[tuple[pathlib.Path, str]]:
    """Names the files that look like splits but are not read, and a misnamed training split."""
    first = next(iter(paths.values()))
    for path in sorted(set(first.parent.glob("[!.]*")) - set(paths.values())):
        name, _, ending = path.name.lower().partition(".")
        is_meant = first.parent.name == "annos" or name in {"train", "val", "test"} - paths.keys()
        if is_meant and "json" in ending and not ending.endswith(".bak"):
            kind = "jsonl" if ".jsonl" in first.name else "json"
            advice = (
                f"Name it {name}.{kind}, or move it away."
                if path.exists()
                else "Its link is broken."
            )
            yield path, f"This file is not read as a split. {advice}"
    for name, path in paths.items():
        if "train" in name.lower() and "train" not in paths:
            yield path, f"There is no split 'train'; is it {path.name}?"


def _inspect(task: Task, split: str, path: pathlib.Path, decode: bool) -> AnnotationCheck:
    unclear = []
    try:
        data = sources.resolve_position_base(task.data(), split)
    except UserError as error:  # The other faults, and the words, are still worth listing.
        data, unclear = sources.position_base_variants(task.data())[0], [Problem(str(error))]
    found = sources.builder_class(data).inspect(data, path, decode, task.model.problems)
    found.add("", unclear)
    return found


def inputs(task: Task) -> Iterator[pathlib.Path]:
    builder = sources.builder_class(data := task.data())
    for split in builder.split_names(data):
        yield (path := builder.locate(data, split))
        with contextlib.suppress(UserError):  # It is reported with the others.
            found = _inspect(task, split, path, False)
            yield from {found.folder / name for name in found.videos.values()}


def config_for(folder: pathlib.Path) -> str:
    for pattern, config in _LAYOUTS.items():
        if any(path.is_file() for path in folder.glob(pattern)):
            return config
    raise UserError(
        f"{folder} holds neither annos/train.json nor train.jsonl. For another layout, name its "
        "config, as in --config=omnitube:hcstvg1."
    )


def text(report: dict[str, Any]) -> str:
    lines = []
    for split, statistics in report["statistics"].items():
        lines += [split, *(f"  {name}: {value}" for name, value in statistics.items())]
    for kind in ("warning", "error"):
        for entry in report[f"{kind}s"]:
            names = filter(None, map(entry.get, ("file", "video", "record")))
            place = ", ".join(dict.fromkeys(names))
            lines.append(f"{kind}: {place}: {entry['message']}")
    lines.append(f"{len(report['errors'])} errors, {len(report['warnings'])} warnings.")
    return "\n".join(lines)
