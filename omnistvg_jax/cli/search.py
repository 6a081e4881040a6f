"""`omnistvg search`."""

import argparse
import json
import logging
import pathlib
from typing import Any

import tabulate

from omnistvg_jax.cli import process
from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import box_table, coco
from omnistvg_jax.inference.library import Hit, Library, clip_name, hit_rows
from omnistvg_jax.media import images, origins

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    models = {"scorer": args.scorer, "detector": args.detector, "segmenter": args.segmenter}
    models["verifier"] = args.verifier
    library = Library(
        args.folder, index=args.index, fps=args.fps, mask_size=args.mask_size, **models
    )
    _check_outputs(args)  # Indexing may take hours, so this comes first.
    process.start(args)
    tubes = args.tubes or bool(args.coco)
    hits = library.search(
        args.sentence, args.top, tubes=tubes, masks=args.masks, threshold=args.threshold
    )
    print(json.dumps(list(map(_to_json, hits))) if args.json else _format_table(hits))
    if args.csv:
        box_table.write(args.csv, hit_rows(hits, args.sentence))
    if args.coco:
        results = (hit.result for hit in hits if hit.result)
        coco.write(args.coco, (frame for result in results for frame in result._coco_frames()))
    if args.clip:
        _write_clips(hits, args.clip, len(str(args.top)), args.margin)
    for path in filter(None, (args.csv, args.coco, args.clip)):
        _log.info("Wrote %s", path)


def _check_outputs(args: argparse.Namespace) -> None:
    targets = [args.csv] if args.csv else []
    if args.coco:
        coco.check(args.coco)
        targets += coco.files(args.coco)
    if args.clip and args.clip.exists() and not args.clip.is_dir():
        raise UserError(f"{args.clip} is not a folder; `search` writes a clip for each hit.")
    if args.clip and not (any_clip := args.clip / "clip.mp4").exists():
        targets.append(any_clip)
    videos = images.walk_videos(args.folder).videos if args.csv and args.csv.exists() else ()
    outputs.check(targets, (args.folder / name for name in videos))


def _write_clips(hits: list[Hit], folder: pathlib.Path, digits: int, margin: float) -> None:
    clips = {folder / f"{clip_name(hit, n, digits)}.mp4": hit for n, hit in enumerate(hits, 1)}
    for path, hit in clips.items():
        hit.save_clip(path, margin=margin)
    # The clips of an earlier search are renamed, so that they are not mistaken for these.
    for path in filter(origins.read, sorted(set(folder.glob("[0-9]*_*s.mp4")) - clips.keys())):
        outputs.back_up(path)


def _to_json(hit: Hit) -> dict[str, Any]:
    record = {name: value for name, value in vars(hit).items() if name != "result"}
    if hit.result:
        record["objects"] = [
            {"phrase": obj.phrase, "score": obj.score, **vars(obj.span)}
            | {"boxes": obj.boxes.astype(float).round(2).tolist()}
            | ({"masks": list(map(coco.encode_mask, obj.masks))} if obj.masks else {})
            for obj in hit.result.objects
        ]
    return record | {"video": str(hit.video)}


def _format_table(hits: list[Hit]) -> str:
    if not hits:
        return "Nothing was found that fits the sentence."
    rows = []
    for hit in hits:
        rows.append([str(hit.video), hit.start_seconds, hit.end_seconds, hit.score])
        rows[-1] += [f'unsure of "{hit.unsure}"'] * bool(hit.unsure)
        if hit.result:
            rows += [
                [f"- {obj.phrase}", obj.span.start_seconds, obj.span.end_seconds, obj.score]
                for obj in hit.result.objects
            ] or [["- none of the objects was found"]]
    headers = "video", "start (s)", "end (s)", "score", ""
    return tabulate.tabulate(rows, headers, floatfmt=["", ".2f", ".2f", ".3g"])
