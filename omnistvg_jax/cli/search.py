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

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    models = {"scorer": args.scorer, "detector": args.detector}
    library = Library(args.folder, index=args.index, fps=args.fps, **models)
    _check_outputs(args)
    process.start(args)
    hits = library.search(args.sentence, args.top, tubes=args.tubes or bool(args.coco))
    print(json.dumps(list(map(_record, hits))) if args.json else _text(hits))
    if args.csv:
        outputs.check([args.csv], [hit.video for hit in hits])
        box_table.write(args.csv, hit_rows(hits, args.sentence))
    if args.coco:
        found = (hit.result for hit in hits if hit.result)
        frames = (frame for one in found for frame in exports.frames(one._video, one._grounding))
        coco.write(args.coco, frames)
    for rank, hit in enumerate(hits if args.clip else (), 1):
        name = f"{rank:0{len(str(args.top))}}_{hit.video.stem[:50]}_{hit.start_seconds:.1f}s.mp4"
        hit.save_clip(args.clip / name)
    for path in filter(None, (args.csv, args.coco, args.clip)):
        _log.info("Wrote %s", path)


def _check_outputs(args: argparse.Namespace) -> None:
    """Indexing may take hours, so a name that cannot be used is refused before it."""
    folders: list[pathlib.Path] = [path.resolve() for path in (args.clip, args.coco) if path]
    if args.csv:
        outputs.check([args.csv], [])
        if args.csv.resolve() in folders:
            raise UserError(f"{args.csv} is another output; choose another name.")
    if args.coco:
        coco.check(args.coco)
    if args.clip and args.clip.exists() and not args.clip.is_dir():
        raise UserError(f"{args.clip} is not a folder; `search` writes a clip for each hit.")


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
