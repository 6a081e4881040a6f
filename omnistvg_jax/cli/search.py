"""`omnistvg search`."""

import argparse
import dataclasses
import json
import logging
import pathlib
from typing import Any

import tabulate

from omnistvg_jax.cli import process
from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import box_table, coco
from omnistvg_jax.inference import exports
from omnistvg_jax.inference.library import Hit, Library, hit_rows
from omnistvg_jax.media import images, origins

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    models = {"scorer": args.scorer, "detector": args.detector}
    library = Library(args.folder, index=args.index, fps=args.fps, **models)
    _check_outputs(args)
    process.start(args)
    hits = library.search(args.sentence, args.top, tubes=args.tubes or bool(args.coco))
    print(json.dumps(list(map(_record, hits))) if args.json else _text(hits))
    if args.csv:
        box_table.write(args.csv, hit_rows(hits, args.sentence))
    if args.coco:
        found = (hit.result for hit in hits if hit.result)
        frames = (frame for one in found for frame in exports.frames(one._video, one._grounding))
        coco.write(args.coco, frames)
    if args.clip:
        _write_clips(hits, args.clip, len(str(args.top)))
    for path in filter(None, (args.csv, args.coco, args.clip)):
        _log.info("Wrote %s", path)


def _write_clips(hits: list[Hit], folder: pathlib.Path, digits: int) -> None:
    """An earlier search's clips are set aside, since their ranks would pass for this one's."""
    clips = {
        folder / f"{rank:0{digits}}_{hit.video.stem[:50]}_{hit.start_seconds:.1f}s.mp4": hit
        for rank, hit in enumerate(hits, 1)
    }
    for path, hit in clips.items():
        hit.save_clip(path)
    for path in sorted(set(folder.glob("[0-9]*_*s.mp4")) - clips.keys()):
        if origins.read(path):
            outputs.back_up(path)


def _check_outputs(args: argparse.Namespace) -> None:
    """Indexing may take hours, so a name that cannot be used is refused before it."""
    if args.coco:
        coco.check(args.coco)
    if args.clip and args.clip.exists() and not args.clip.is_dir():
        raise UserError(f"{args.clip} is not a folder; `search` writes a clip for each hit.")
    targets = [args.csv] if args.csv else []
    targets += coco.files(args.coco) if args.coco else []
    targets += (
        [args.clip / "clip.mp4"] if args.clip and not (args.clip / "clip.mp4").exists() else []
    )
    videos = images.walk_videos(args.folder).videos if args.csv and args.csv.exists() else ()
    outputs.check(targets, (args.folder / name for name in videos))


def _record(hit: Hit) -> dict[str, Any]:
    record = {name: value for name, value in vars(hit).items() if name != "result"}
    if hit.result:
        record["objects"] = [
            {"phrase": one.phrase, "score": one.score, **dataclasses.asdict(one.span)}
            | {"boxes": one.boxes.astype(float).round(2).tolist()}
            for one in hit.result.objects
        ]
    return record | {"video": str(hit.video)}


def _text(hits: list[Hit]) -> str:
    rows = []
    for hit in hits:
        rows.append([str(hit.video), hit.start_seconds, hit.end_seconds, hit.score])
        for one in hit.result.objects if hit.result else ():
            rows.append(
                [f"- {one.phrase}", one.span.start_seconds, one.span.end_seconds, one.score]
            )
        if hit.result and not hit.result.objects:
            rows.append(["- none of the objects was found"])
    return tabulate.tabulate(
        rows,
        ["video", "start (s)", "end (s)", "score"],
        floatfmt=["", ".2f", ".2f", ".3g"],
    )
