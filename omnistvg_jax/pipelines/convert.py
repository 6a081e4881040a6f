"""Turns MOTChallenge tracks and a table of sentences into BOSTVG's layout."""

import collections
import dataclasses
import filecmp
import itertools
import logging
import pathlib
import re
import shutil

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, leaves_folder, whole_number
from omnistvg_jax.formats import annotations, mot, sentences_csv
from omnistvg_jax.formats.grounding import Annotation, Tube
from omnistvg_jax.language import phrases
from omnistvg_jax.media.numbering import FRAME_COUNT_TOLERANCE
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes, linking
from omnistvg_jax.pipelines import track_words
from omnistvg_jax.pipelines.checks import diagnostics
from omnistvg_jax.pipelines.checks import tubes as checks

_log = logging.getLogger(__name__)


def convert(
    sentences: pathlib.Path, folder: pathlib.Path, videos: pathlib.Path, tracks: pathlib.Path
) -> dict[str, int]:
    """Returns the number of records in each split."""
    annotations.check_no_dataset_or_model(folder)
    splits: dict[str, dict[str, Annotation]] = collections.defaultdict(dict)
    uses: collections.Counter[str] = collections.Counter()
    faults = []
    for place, row in sentences_csv.read(sentences):
        try:
            with error_context(place):
                name, split = row["video"], row["split"].lower() or "train"
                if not re.fullmatch(r"[\w-]{1,50}", split):
                    raise UserError(f"the split must be one word, such as train, not {split!r}.")
                if not name or leaves_folder(name) or not pathlib.Path(name).name:
                    raise UserError(f"the video must be a file's name in {videos}, not {name!r}.")
                name = storage.name_on_disk(videos, pathlib.PurePath(name).as_posix())
                grounding = _convert(row, Video.open(videos / name), tracks)
        except UserError as error:
            faults.append(str(error))
            continue
        uses[name] += 1
        if uses[name] > 1:
            grounding, name = dataclasses.replace(grounding, video=name), f"{name}#{uses[name]}"
        splits[split][name] = grounding
    if faults:
        raise UserError("\n".join([*faults, "Nothing was written."]))
    _place_videos(videos, folder / "videos", list(uses))
    annotations.write_splits(folder, splits)
    return {split: len(groundings) for split, groundings in splits.items()}


def _place_videos(source: pathlib.Path, target: pathlib.Path, names: list[str]) -> None:
    """A file appears only once it is whole, and one that an earlier try copied stays."""
    if source.resolve() == target.resolve():
        return
    paths = [source / name for name in names]
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    copies = {file: target / file.relative_to(source) for file in files}
    for file, copy in copies.items():
        if copy.exists() and not filecmp.cmp(file, copy, shallow=False):
            raise UserError(f"{copy} is there already, and differs; choose another folder.")
    for file, copy in copies.items():
        if not copy.exists():
            with storage.atomic_path(copy) as partial:
                shutil.copy2(file, partial)


def _convert(row: dict[str, str], video: Video, folder: pathlib.Path) -> Annotation:
    phrases.check_sentence(sentence := row["sentence"])
    tracks, labels = mot.read(path := _tracks_file(row, folder))
    if not tracks:
        _log.warning("%s holds no boxes, so its record has no objects.", path)
    positions, stride = (
        track_words.positions(tracks, row["labels"], labels, sentence, path),
        _stride(tracks),
    )
    tubes = tuple(_tube(*pair, video, stride) for pair in zip(tracks, positions, strict=True))
    _name_cut_boxes(tracks, video, path)
    if (filled := sum(t.present.sum() for t in tubes) - sum(len(t.frames) for t in tracks)) > 0:
        _log.info("%s: filled in %d boxes between the labelled frames.", path, filled)
    start, end = min((t.start for t in tubes), default=0), max((t.end for t in tubes), default=0)
    start = whole_number(row["st_frame"], "st_frame", 1) - 1 if row["st_frame"] else start
    end = whole_number(row["end_frame"], "end_frame") if row["end_frame"] else end
    about = video.width, video.height, video.fps, video.num_frames
    grounding = Annotation(
        " ".join(phrases.strip_brackets(sentence).split()), *about, start, end, tubes
    )
    if fault := diagnostics.errors(checks.problems(grounding, None, 0)):
        raise UserError(fault)
    return grounding


def _tracks_file(row: dict[str, str], folder: pathlib.Path) -> pathlib.Path:
    stem = pathlib.Path(row["video"]).with_suffix("")
    ends = ".txt", ".zip", ".csv", ".TXT", ".ZIP", ""
    names = [row["tracks"]] if row["tracks"] else [f"{stem}{end}" for end in ends]
    paths = (folder / storage.name_on_disk(folder, name) for name in names)
    found = {path.stat().st_ino: path for path in paths if storage.exists(path)}.values()
    # A folder of that name may be the video's own images.
    held = [path for path in found if path.is_file() or any(path.rglob("gt.txt"))] or list(found)
    if not held:
        raise UserError(f"{folder} has no {' or '.join(names[:2])} with the tracks.")
    if len(held) > 1:
        raise UserError(
            f"{folder} has both {held[0].name} and {held[1].name}. Remove the draft, or name the "
            "right one in the column tracks."
        )
    return held[0]


def _name_cut_boxes(tracks: list[mot.MotTrack], video: Video, path: pathlib.Path) -> None:
    """Trackers let boxes leave the frame, but not most of them, and not for a whole track."""
    size = np.tile([video.width, video.height], 2)
    if not tracks:
        return
    kept = [boxes.iou(track.boxes_xyxy, track.boxes_xyxy.clip(0, size)) for track in tracks]
    beyond = np.concatenate([abs(t.boxes_xyxy - t.boxes_xyxy.clip(0, size)).max(1) for t in tracks])
    if beyond.max() <= 1:
        return
    outside = f"outside the frame of {video.width} x {video.height}, by up to {beyond.max():.0f} px"
    if np.median(np.concatenate(kept)) < 0.5 or not all(share.any() for share in kept):
        raise UserError(
            f"{path} has boxes far {outside}. They must be left, top, width, height, in this "
            "video's pixels."
        )
    _log.warning("%s: %d boxes lie partly %s; they are cut.", path, (beyond > 1).sum(), outside)


def _stride(tracks: list[mot.MotTrack]) -> float:
    """Returns the usual number of frames from one labelled box of a track to its next."""
    steps = [step for track in tracks for step in np.diff(track.frames)]
    return float(np.median(steps)) if steps else 1.0


def _tube(track: mot.MotTrack, position: int, video: Video, stride: float) -> Tube:
    """An object is away in a gap, unless the file has boxes only for every so many frames."""
    start, end = int(track.frames[0]), int(track.frames[-1]) + 1
    if end > video.num_frames + FRAME_COUNT_TOLERANCE:  # Before its gaps are filled.
        raise UserError(f"a track ends at frame {end}, but the video has {video.num_frames}.")
    xyxy = linking.interpolate(track.frames, track.boxes_xyxy, start, end)
    for before, after in itertools.pairwise(track.frames.tolist()):
        gap = range(before + 1, after)
        if after - before >= 2 * stride or not track.unused.isdisjoint(gap):
            xyxy[gap.start - start : gap.stop - start] = 0
    return Tube(position, start, xyxy.clip(0, np.tile([video.width, video.height], 2)))
