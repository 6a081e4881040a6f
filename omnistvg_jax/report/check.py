"""Every problem of every split of a data set."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.media.images import files_of
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.checks.findings import Inspection, Problem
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
) -> tuple[dict[str, Any], list[tuple[pathlib.Path, Grounding]]]:
    """Returns what `check --json` prints, and the usable records of tubes with their videos."""
    builder, drawn = sources.builder_type(data := task.data()), []
    report: dict[str, Any] = {"errors": [], "warnings": [], "statistics": {}}
    first_split: dict[str, str] = {}
    for split in builder.split_names(data) or ["train"]:
        path = builder.locate(data, split)
        try:
            found = _inspect(task, split, path, decode)
        except UserError as error:
            found = Inspection(problems=[("", "", Problem(str(error)))])
        if found.statistics.get("records") == 0:
            found.add("", [Problem("The file holds no record. Fill it, or remove it.")])
        for video, record in {video: record for record, video in found.videos.items()}.items():
            if (other := first_split.setdefault(video, split)) != split:
                message = f"The video is in both splits, {other} and {split}. Keep it in one."
                found.add(record, [Problem(message, "shared" if builder.SHARES_VIDEOS else "")])
        for video, record, problem in found.problems:
            entry = {"video": video, "record": record, "message": problem.message}
            report["warnings" if problem.mended else "errors"].append({"file": str(path), **entry})
        report["statistics"][split] = found.statistics
        drawn += [(found.folder / found.videos[key], truth) for key, truth in found.usable.items()]
    return report, drawn


def _inspect(task: Task, split: str, path: pathlib.Path, decode: bool) -> Inspection:
    unclear = []
    try:
        data = sources.with_position_base(task.data(), split)
    except UserError as error:  # The other faults, and the words, are still worth listing.
        data, unclear = sources.alternatives(task.data())[0], [Problem(str(error))]
    found = sources.builder_type(data).inspect(data, path, decode, task.model.problems)
    found.add("", unclear)
    return found


def inputs(task: Task) -> Iterator[pathlib.Path]:
    builder = sources.builder_type(data := task.data())
    for split in builder.split_names(data):
        yield (path := builder.locate(data, split))
        with contextlib.suppress(UserError):  # It is reported with the others.
            found = _inspect(task, split, path, False)
            videos = filter(storage.exists, {found.folder / name for name in found.videos.values()})
            yield from (file for video in videos for file in files_of(video))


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
