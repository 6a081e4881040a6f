"""`omnistvg convert`."""

import argparse
import collections
import dataclasses
import logging
import pathlib
import re
import shutil

import numpy as np

from omnistvg_jax import annotations, mot, sentences_csv
from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.checks import findings
from omnistvg_jax.checks import tubes as checks
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import whole, within
from omnistvg_jax.grounding import phrases
from omnistvg_jax.media.video import Video
from omnistvg_jax.ops import linking

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    if any(args.folder.glob("annos/*")):
        raise UserError(f"{args.folder} already holds annotations; choose another folder.")
    splits: dict[str, dict[str, Grounding]] = collections.defaultdict(dict)
    uses: collections.Counter[str] = collections.Counter()
    faults = []
    for place, row in sentences_csv.read(args.sentences):
        try:
            with within(place):
                name, split = row["video"], row["split"].lower() or "train"
                if not re.fullmatch(r"[\w-]+", split):
                    raise UserError(f"the split must be one word, such as train, not {split!r}.")
                if not name or pathlib.Path(name).is_absolute() or ".." in pathlib.Path(name).parts:
                    raise UserError(
                        f"the video must be a file's name in {args.videos}, not {name!r}."
                    )
                grounding = _convert(row, Video(args.videos / name), args.tracks)
        except UserError as error:
            faults.append(str(error))
            continue
        uses[name] += 1
        if uses[name] > 1:
            grounding, name = dataclasses.replace(grounding, video=name), f"{name}#{uses[name]}"
        splits[split][name] = grounding
    if faults:
        raise UserError("\n".join([*faults, "Nothing was written."]))
    _place_videos(args.videos, args.folder / "videos", list(uses))
    for split, groundings in splits.items():
        annotations.write_groundings(path := args.folder / "annos" / f"{split}.json", groundings)
        print(f"Wrote {len(groundings)} records to {path}.")


def _place_videos(source: pathlib.Path, target: pathlib.Path, names: list[str]) -> None:
    if source.resolve() == target.resolve():
        return
    if taken := [name for name in names if (target / name).exists()]:
        raise UserError(f"{target / taken[0]} is there already; choose another folder.")
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (source / name).is_dir() else shutil.copy2)(
            source / name, target / name
        )


def _convert(row: dict[str, str], video: Video, folder: pathlib.Path) -> Grounding:
    phrases.check_sentence(sentence := row["sentence"])
    stem = pathlib.Path(row["video"]).with_suffix("")
    names = [row["tracks"]] if row["tracks"] else [f"{stem}{end}" for end in (".txt", ".zip", "")]
    if not (path := next((folder / name for name in names if (folder / name).exists()), None)):
        raise UserError(f"{folder} has no {' or '.join(names)} with the tracks.")
    tracks, labels = mot.read(path)
    if not tracks:
        _log.warning("%s holds no boxes, so its record has no objects.", path)
    labels = re.split(r"\s*[,;|]\s*", row["labels"]) if row["labels"] else labels
    tubes = tuple(_tube(track, _position(track.label, labels, sentence), video) for track in tracks)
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


def _tube(track: mot.Track, position: int, video: Video) -> Tube:
    start, end = int(track.frames[0]), int(track.frames[-1]) + 1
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
    words = [word.strip(",.;:!?\"'()").lower() for word in phrases.unmarked(sentence).split()]
    name = labels[label].lower()
    heads = [
        p.position
        for p in named
        if name in (words[p.position], p._query.split()[-1], p.text.lower())
    ]
    if not (found := heads or [n for n, word in enumerate(words) if word == name]):
        raise UserError(
            f"the label {labels[label]!r} is not a word of the sentence. List a word for each "
            "class in the column labels."
        )
    # In "a dog chases another dog", the second such label is the second such word.
    return found[min([other.lower() for other in labels[:label]].count(name), len(found) - 1)]
