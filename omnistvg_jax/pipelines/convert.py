"""Converts MOTChallenge tracks and a table of sentences into a data set in BOSTVG's layout."""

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
    """Writes the data set to `folder`, and returns the number of records in each split."""
    annotations.check_no_dataset_or_model(folder)
    splits: dict[str, dict[str, Annotation]] = collections.defaultdict(dict)
    uses: collections.Counter[str] = collections.Counter()
    errors = []
    for location, row in sentences_csv.read(sentences):
        try:
            with error_context(location):
                name, split = row["video"], row["split"].lower() or "train"
                if not re.fullmatch(r"[\w-]{1,50}", split):
                    raise UserError(f"the split must be one word, such as train, not {split!r}.")
                if not name or leaves_folder(name) or not pathlib.Path(name).name:
                    raise UserError(f"the video must be a file's name in {videos}, not {name!r}.")
                name = storage.name_on_disk(videos, pathlib.PurePath(name).as_posix())
                record = _convert_row(row, Video.open(videos / name), tracks)
        except UserError as error:
            errors.append(str(error))
            continue
        uses[name] += 1
        if uses[name] > 1:
            record, name = dataclasses.replace(record, video=name), f"{name}#{uses[name]}"
        splits[split][name] = record
    if errors:
        raise UserError("\n".join([*errors, "Nothing was written."]))
    _copy_videos(videos, folder / "videos", list(uses))
    annotations.write_splits(folder, splits)
    return {split: len(records) for split, records in splits.items()}


def _copy_videos(source: pathlib.Path, target: pathlib.Path, names: list[str]) -> None:
    """Copies each file atomically, and keeps those that an interrupted run has already copied."""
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


def _convert_row(row: dict[str, str], video: Video, folder: pathlib.Path) -> Annotation:
    phrases.check_sentence(sentence := row["sentence"])
    tracks, labels = mot.read(path := _tracks_file(row, folder))
    if not tracks:
        outcome = "has no objects" if row["end_frame"] else "marks its sentence as absent"
        _log.warning("%s holds no boxes, so its record %s.", path, outcome)
    positions = track_words.word_positions(tracks, row["labels"], labels, sentence, path)
    # Some files label only every n-th frame. The median step between boxes estimates n.
    stride = float(np.median([step for track in tracks for step in np.diff(track.frames)] or [1]))
    tubes = tuple(_to_tube(*pair, video, stride) for pair in zip(tracks, positions, strict=True))
    if tracks:
        _check_inside_frame(tracks, video, path)
    if (filled := sum(t.present.sum() for t in tubes) - sum(len(t.frames) for t in tracks)) > 0:
        _log.info("%s: filled in %d boxes between the labelled frames.", path, filled)
    start, end = min((t.start for t in tubes), default=0), max((t.end for t in tubes), default=0)
    start = whole_number(row["st_frame"], "st_frame", 1) - 1 if row["st_frame"] else start
    end = whole_number(row["end_frame"], "end_frame") if row["end_frame"] else end
    caption = " ".join(phrases.strip_brackets(sentence).split())
    metadata = video.width, video.height, video.fps, video.num_frames
    record = Annotation(caption, *metadata, start, end, tubes)
    if message := diagnostics.error_message(checks.find_problems(record, None, 0)):
        raise UserError(message)
    return record


def _tracks_file(row: dict[str, str], folder: pathlib.Path) -> pathlib.Path:
    stem = pathlib.Path(row["video"]).with_suffix("")
    extensions = ".txt", ".zip", ".csv", ".TXT", ".ZIP", ""
    names = [row["tracks"]] if row["tracks"] else [f"{stem}{ext}" for ext in extensions]
    paths = (folder / storage.name_on_disk(folder, name) for name in names)
    found = {path.stat().st_ino: path for path in paths if storage.exists(path)}.values()
    # A folder of that name may hold the video's frames rather than its tracks.
    files = [path for path in found if path.is_file() or any(path.rglob("gt.txt"))] or list(found)
    if not files:
        raise UserError(f"{folder} has no {' or '.join(names[:2])} with the tracks.")
    if len(files) > 1:
        raise UserError(
            f"{folder} has both {files[0].name} and {files[1].name}. Remove the draft, or name the "
            "right one in the column tracks."
        )
    return files[0]


def _check_inside_frame(tracks: list[mot.MotTrack], video: Video, path: pathlib.Path) -> None:
    """Warns of boxes that leave the frame. If most do, or a whole track, the format is wrong."""
    size = np.tile([video.width, video.height], 2)
    visible = [boxes.iou(track.boxes_xyxy, track.boxes_xyxy.clip(0, size)) for track in tracks]
    excess = np.concatenate([abs(t.boxes_xyxy - t.boxes_xyxy.clip(0, size)).max(1) for t in tracks])
    if excess.max() <= 1:
        return
    outside = f"outside the frame of {video.width} x {video.height}, by up to {excess.max():.0f} px"
    if np.median(np.concatenate(visible)) < 0.5 or not all(iou.any() for iou in visible):
        raise UserError(
            f"{path} has boxes far {outside}. They must be left, top, width, height, in this "
            "video's pixels."
        )
    _log.warning("%s: %d boxes lie partly %s; they are cut.", path, (excess > 1).sum(), outside)


def _to_tube(track: mot.MotTrack, position: int, video: Video, stride: float) -> Tube:
    """Interpolates a track. In a gap of two strides or more, the object counts as out of view."""
    start, end = int(track.frames[0]), int(track.frames[-1]) + 1
    if end > video.num_frames + FRAME_COUNT_TOLERANCE:  # Checked before allocating its boxes.
        raise UserError(f"a track ends at frame {end}, but the video has {video.num_frames}.")
    xyxy = linking.interpolate(track.frames, track.boxes_xyxy, start, end)
    for before, after in itertools.pairwise(track.frames.tolist()):
        gap = range(before + 1, after)
        if after - before >= 2 * stride or not track.unused.isdisjoint(gap):
            xyxy[gap.start - start : gap.stop - start] = 0
    return Tube(position, start, xyxy.clip(0, np.tile([video.width, video.height], 2)))
