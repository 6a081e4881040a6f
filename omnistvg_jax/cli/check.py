"""`omnistvg check`."""

import argparse
import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import outputs, settings, storage, tasks
from omnistvg_jax.checks import sheet
from omnistvg_jax.checks.findings import Inspection, Problem
from omnistvg_jax.errors import UserError
from omnistvg_jax.media.images import files_of
from omnistvg_jax.pipelines import sources

_LAYOUTS = {
    "annos/[!.]*.json*": "omnitube",
    "highlight_*.jsonl*": "rgtr:qvhighlights",
    "charades*": "rgtr:charades",
    "tacos_*.jsonl*": "rgtr:tacos",
    "[!.]*.jsonl*": "rgtr:custom",
    "annotations/*_annotations.json*": "omnitube:vidstg",
    "*v2.json*": "omnitube:hcstvg2",
}


def run(args: argparse.Namespace) -> None:
    config = settings.load(args.config or _config_for(args.folder))
    config.data.source = str(args.folder)
    tasks.for_config(settings.override(config, args.overrides))
    builder = sources.builder_type(config.data)
    if args.sheet and args.sheet.exists():
        outputs.check([args.sheet], _inputs(config))
    report: dict[str, Any] = {"errors": [], "warnings": [], "statistics": {}}
    first_split: dict[str, str] = {}
    drawn = []
    for split in builder.split_names(config.data) or ["train"]:
        path = builder.locate(config.data, split)
        try:
            found = builder.inspect(config, path, decode=not args.no_decode)
        except UserError as error:
            found = Inspection(problems=[("", "", Problem(str(error)))])
        if found.statistics.get("records") == 0:
            found.add("", [Problem("The file holds no record. Fill it, or remove it.")])
        for video, record in {video: record for record, video in found.videos.items()}.items():
            if (other := first_split.setdefault(video, split)) != split:
                message = f"The video is in both splits, {other} and {split}. Keep it in one."
                found.add(record, [Problem(message, "shared" if builder.SHARES_VIDEOS else "")])
        for video, record, problem in found.problems:
            entry = {
                "file": str(path),
                "video": video,
                "record": record,
                "message": problem.message,
            }
            report["warnings" if problem.mended else "errors"].append(entry)
        report["statistics"][split] = found.statistics
        if args.sheet:
            drawn += [
                (found.folder / found.videos[key], truth) for key, truth in found.usable.items()
            ]
    print(json.dumps(report, indent=2) if args.json else _text(report))
    if args.sheet:
        sheet.write(args.sheet, drawn, config.data.get("position_base", 0))
    if report["errors"]:
        raise UserError(f"{args.folder} has {len(report['errors'])} errors.")


def _inputs(config: ConfigDict) -> Iterator[pathlib.Path]:
    builder = sources.builder_type(config.data)
    for split in builder.split_names(config.data):
        yield (path := builder.locate(config.data, split))
        with contextlib.suppress(UserError):  # It is reported with the others.
            found = builder.inspect(config, path, decode=False)
            videos = filter(storage.exists, {found.folder / name for name in found.videos.values()})
            yield from (file for video in videos for file in files_of(video))


def _config_for(folder: pathlib.Path) -> str:
    for pattern, config in _LAYOUTS.items():
        if any(path.is_file() for path in folder.glob(pattern)):
            return config
    raise UserError(
        f"{folder} holds neither annos/train.json nor train.jsonl. For another layout, name its "
        "config, as in --config=omnitube:hcstvg1."
    )


def _text(report: dict[str, Any]) -> str:
    lines = []
    for split, statistics in report["statistics"].items():
        lines += [split, *(f"  {name}: {value}" for name, value in statistics.items())]
    for kind in ("warning", "error"):
        for entry in report[f"{kind}s"]:
            place = ", ".join(
                dict.fromkeys(filter(None, map(entry.get, ("file", "video", "record"))))
            )
            lines.append(f"{kind}: {place}: {entry['message']}")
    return "\n".join(
        [*lines, f"{len(report['errors'])} errors, {len(report['warnings'])} warnings."]
    )
