"""Turns MOTChallenge tracks and a table of sentences into BOSTVG's layout."""

import collections
import dataclasses
import filecmp
import logging
import pathlib
import re
import shutil

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import leaves_folder, whole, within
from omnistvg_jax.formats import annotations, mot, sentences_csv
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language import phrases, words
from omnistvg_jax.media.numbering import SLACK_FRAMES
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import boxes, linking
from omnistvg_jax.pipelines.checks import findings
from omnistvg_jax.pipelines.checks import tubes as checks

_log = logging.getLogger(__name__)


def convert(
    sentences: pathlib.Path, folder: pathlib.Path, videos: pathlib.Path, tracks: pathlib.Path
) -> dict[str, int]:
    """Returns the number of records in each split."""
    annotations.refuse_labelled(folder)
    splits: dict[str, dict[str, Grounding]] = collections.defaultdict(dict)
    uses: collections.Counter[str] = collections.Counter()
    faults = []
    for place, row in sentences_csv.read(sentences):
        try:
            with within(place):
                name, split = row["video"], row["split"].lower() or "train"
                if not re.fullmatch(r"[\w-]{1,50}", split):
                    raise UserError(f"the split must be one word, such as train, not {split!r}.")
                if not name or leaves_folder(name) or not pathlib.Path(name).name:
                    raise UserError(f"the video must be a file's name in {videos}, not {name!r}.")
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
            with storage.replacing(copy) as partial:
                shutil.copy2(file, partial)


def _convert(row: dict[str, str], video: Video, folder: pathlib.Path) -> Grounding:
    phrases.check_sentence(sentence := row["sentence"])
    stem = pathlib.Path(row["video"]).with_suffix("")
    names = [row["tracks"]] if row["tracks"] else [f"{stem}{end}" for end in (".txt", ".zip", "")]
    if not (path := next((folder / name for name in names if storage.exists(folder / name)), None)):
        raise UserError(f"{folder} has no {' or '.join(names)} with the tracks.")
    tracks, labels = mot.read(path)
    if not tracks:
        _log.warning("%s holds no boxes, so its record has no objects.", path)
    labels = re.split(r"\s*[,;|]\s*", row["labels"]) if row["labels"] else labels
    tubes = tuple(_tube(track, _position(track.label, labels, sentence), video) for track in tracks)
    if tracks and not labels:
        _check_numbered({track.label for track in tracks}, sentence, path)
    _name_cut_boxes(tracks, video, path)
    if filled := sum(len(t.boxes_xyxy) for t in tubes) - sum(len(t.frames) for t in tracks):
        _log.info("%s: filled in %d boxes that were missing inside tracks.", path, filled)
    start, end = min((t.start for t in tubes), default=0), max((t.end for t in tubes), default=0)
    start = whole(row["st_frame"], "st_frame", 1) - 1 if row["st_frame"] else start
    end = whole(row["end_frame"], "end_frame") if row["end_frame"] else end
    about = video.width, video.height, video.fps, video.num_frames
    grounding = Grounding(" ".join(phrases.unmarked(sentence).split()), *about, start, end, tubes)
    if fault := findings.errors(checks.problems(grounding, None, 0)):
        raise UserError(fault)
    return grounding


def _check_numbered(classes: set[int], sentence: str, path: pathlib.Path) -> None:
    """Whatever wrote the tracks may have counted other phrases, as earlier versions did."""
    said = words.bare_words(phrases.unmarked(sentence))
    named = [said[phrase.position] for phrase in phrases.find_phrases(sentence)]
    if (last := max(classes)) < len(phrases.plain_phrases(sentence)):
        return
    if len(classes) < len(named):
        raise UserError(
            f"the class {last + 1} could mean several words of this sentence. List a word for each "
            f"class in the column labels, such as {'; '.join(named)!r}."
        )
    _log.info("%s: the classes are read as %s.", path, "; ".join(named))


def _name_cut_boxes(tracks: list[mot.Track], video: Video, path: pathlib.Path) -> None:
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


def _tube(track: mot.Track, position: int, video: Video) -> Tube:
    start, end = int(track.frames[0]), int(track.frames[-1]) + 1
    if end > video.num_frames + SLACK_FRAMES:  # Before its gaps are filled.
        raise UserError(f"a track ends at frame {end}, but the video has {video.num_frames}.")
    xyxy = linking.interpolate(track.frames, track.boxes_xyxy, start, end)
    return Tube(position, start, xyxy.clip(0, np.tile([video.width, video.height], 2)))


def _position(label: int, labels: list[str], sentence: str) -> int:
    """Finds the word of a class: by its label or, without labels, the phrase of that number."""
    named = phrases.find_phrases(sentence)
    if label >= len(labels or named):
        raise UserError(
            f"the tracks have a class {label + 1}, but {len(labels or named)} objects are named. "
            "List a word of the sentence for each class in the column labels."
        )
    if not labels:
        return named[label].position
    name = labels[label].lower()
    if not (found := phrases.positions_of(name, sentence)):
        raise UserError(
            f"the label {labels[label]!r} is not a word of the sentence. List a word for each "
            "class in the column labels."
        )
    # In "a dog chases another dog", the second such label is the second such word.
    return found[min([other.lower() for other in labels[:label]].count(name), len(found) - 1)]
