"""What can be wrong with a record of tubes. One fault gives one problem."""

import collections
import concurrent.futures
import dataclasses
import math
import os
import pathlib
from collections.abc import Iterator, Mapping

import numpy as np

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats.annotations import Records
from omnistvg_jax.formats.grounding import Annotation, Event
from omnistvg_jax.language import positions
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media import sampling
from omnistvg_jax.media.numbering import FRAME_COUNT_TOLERANCE
from omnistvg_jax.media.video import Video, VideoMetadata, video_fingerprint
from omnistvg_jax.pipelines.checks.diagnostics import (
    AnnotationCheck,
    ModelCheck,
    Problem,
    errors,
    spread,
)

NOTHING_FOUND = "The record has no span and no object, so there is nothing to learn."
_SLACK_SHARE = 0.05  # Of the frame's side, by which a box may stick out.


def problems(truth: Annotation, video: VideoMetadata | None, position_base: int) -> list[Problem]:
    """Without the facts of the video, the annotation is compared only with itself."""
    if truth.end <= truth.start and not truth.tubes:
        return [Problem(NOTHING_FOUND, "nothing was found")]
    return [
        *_against_video(truth, video),
        *_span(truth, video),
        *_words(truth, position_base),
        *box_problems(truth, video).values(),
        *(Problem(f"In this record {fault}.", fault) for fault in truth.mended),
    ]


def labelled(truths: Mapping[str, Event]) -> list[positions.LabelledCaption]:
    return [(own.caption, [tube.position_id for tube in own.tubes]) for own in truths.values()]


def _same_shape(truth: Annotation, video: VideoMetadata) -> bool:
    return math.isclose(truth.width / truth.height, video.size[0] / video.size[1], rel_tol=0.01)


def _against_video(truth: Annotation, video: VideoMetadata | None) -> Iterator[Problem]:
    if video is None:
        return
    if video.bad_packets:
        message = f"{video.bad_packets} of the video's packets cannot be decoded, and are left out."
        yield Problem(message, "the video has a few bad packets")
    if truth.segment and not video.num_frames:
        yield Problem(f"The video ends before the 'segment' {list(truth.segment)}; correct it.")
        return
    if (truth.width, truth.height) not in (video.size, video.stored_size):
        sizes = f"{truth.width} x {truth.height}", "{} x {}".format(*video.size)
        message = "The annotation says {}, but the video is {}.".format(*sizes)
        if _same_shape(truth, video):
            yield Problem(f"{message} The boxes are scaled to it.", "the video was resized")
        else:
            yield Problem(f"{message} Correct 'width', 'height' and the boxes, or the video.")
    if truth.num_frames not in (None, video.num_frames):
        message = f"'img_num' is {truth.num_frames}, but the video has {video.num_frames} frames."
        if abs((truth.num_frames or 0) - video.num_frames) <= FRAME_COUNT_TOLERANCE:
            yield Problem(f"{message} Its own count is used.", "the frame count was slightly off")
        else:
            yield Problem(f"{message} Use the video that was labelled, or correct the numbers.")


def _span(truth: Annotation, video: VideoMetadata | None) -> Iterator[Problem]:
    if truth.end <= truth.start:
        yield Problem(
            f"'st_frame' {truth.start + 1} is after 'end_frame' {truth.end}; exchange them."
        )
        return
    # Where the two counts differ, that is the fault, and it has been reported.
    count = max(truth.num_frames or 0, video.num_frames if video else 0)
    end = max([truth.end, *(tube.end for tube in truth.tubes)])
    if count and end > count:
        message = f"The span or an object ends at frame {end}, but the video has {count} frames."
        if end - count <= FRAME_COUNT_TOLERANCE and truth.start < count:
            yield Problem(f"{message} It is cut there.", "an end was just past the last frame")
        else:
            yield Problem(f"{message} Correct 'end_frame' or 'temp'.")
    elif truth.tubes and not any(t.start < truth.end and truth.start < t.end for t in truth.tubes):
        yield Problem("No object has a box inside the span. Correct 'st_frame' and 'end_frame'.")


def _words(truth: Annotation, base: int) -> Iterator[Problem]:
    if not (count := len(truth.caption.split())):
        yield Problem("The caption is empty; write one.")
    elif wrong := [t.position_id for t in truth.tubes if not 0 <= t.position_id - base < count]:
        yield Problem(
            f"'position_id' {wrong[0]} is beyond the caption, whose words are {base} to "
            f"{base + count - 1}. Correct it or, if your words count from {1 - base}, pass "
            f"--config.data.position_base={1 - base}."
        )


def box_problems(truth: Event, video: VideoMetadata | None) -> dict[str, Problem]:
    """Returns them by their kind."""
    size = np.array([truth.width, truth.height])
    if video and not _same_shape(truth, video):
        size = np.maximum(size, video.size)  # It is the size that is wrong.
    faults: dict[str, list[str]] = collections.defaultdict(list)
    for index, tube in enumerate(truth.tubes):
        if fault := _box_fault(tube.boxes_xyxy, size):
            faults[fault[0]].append(f"{index} (frame {tube.start + fault[1]})")
    if "xywh" in faults:  # It also makes boxes look inverted.
        faults["xywh"] += faults.pop("inverted", [])
    messages = {
        "empty": "are all zeros, so the object is never there. Draw it, or remove it.",
        "normalised": "look normalised, as none exceeds 1. Multiply them by the width and height.",
        "xywh": "look like x, y, width, height. Write x1, y1, x2, y2.",
        "inverted": "are inverted. Write x1, y1, x2, y2 with x1 <= x2 and y1 <= y2.",
        "outside": f"lie outside the frame of {truth.width} x {truth.height}. Move them inside.",
        "edge": "stick out of the frame a little. They are cut to it.",
    }
    return {
        kind: Problem(
            f"Boxes of object {', '.join(objects[:5])} {messages[kind]}",
            "a box stuck out of the frame" if kind == "edge" else "",
        )
        for kind, objects in faults.items()
    }


def _box_fault(xyxy: np.ndarray, size: np.ndarray) -> tuple[str, int] | None:
    """Returns the kind of fault, and the first row that has it."""
    low, high = xyxy[:, :2], xyxy[:, 2:]
    if len(xyxy) and not xyxy.any():
        return "empty", 0
    if xyxy.any() and xyxy.max() <= 1.001 and size.min() > 2:
        return "normalised", 0
    if (inverted := (high < low).any(1)).any():
        as_sizes = (high >= 0).all() and (low + high <= size * (1 + _SLACK_SHARE)).all()
        return "xywh" if as_sizes and inverted.sum() > 1 else "inverted", int(inverted.argmax())
    beyond = (np.maximum(-low, high - size) / size).max(1)
    for kind, slack in (("outside", _SLACK_SHARE), ("edge", 1 / size.min())):
        if (beyond > slack).any():
            return kind, int((beyond > slack).argmax())
    return None


def cut_to_frame(truth: Annotation) -> Annotation:
    """Reads a published benchmark's boxes, which users cannot correct, as TubeDETR does.

    Each is cut to the frame. One of which nothing is left, as of an inverted one, is no box.
    """
    size, tubes, cut = np.tile([truth.width, truth.height], 2), [], False
    for tube in truth.tubes:
        xyxy = tube.boxes_xyxy.clip(0, size)
        real = (xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1])
        cut |= not real.all() or (xyxy != tube.boxes_xyxy).any()
        first, end = (real.argmax(), len(real) - real[::-1].argmax()) if real.any() else (0, 0)
        boxes = np.where(real[:, None], xyxy, 0)[first:end]
        tubes.append(dataclasses.replace(tube, start=tube.start + int(first), boxes_xyxy=boxes))
    mended = ("boxes were cut to the frame, and empty ones left out",) if cut else ()
    return dataclasses.replace(truth, tubes=tuple(tubes), mended=truth.mended + mended)


def _decode(path: pathlib.Path, count: int | None, journal: Journal) -> VideoMetadata:
    work = [str(path.resolve()), video_fingerprint(path), count] if storage.exists(path) else None
    if kept := journal.get(work):
        return VideoMetadata(tuple(kept[0]), tuple(kept[1]), *kept[2:])
    facts = sampling.verify_by_decoding(Video.open(path, count=count)).metadata
    journal.add(work, dataclasses.astuple(facts))
    return facts


def inspect(
    records: Records, folder: pathlib.Path, base: int, decode: bool, for_model: ModelCheck
) -> AnnotationCheck:
    truths, found = records.annotations, AnnotationCheck(folder=folder)
    found.videos = {key: truth.video or key for key, truth in truths.items()}
    files = {key: (found.videos[key], truth.file_frames) for key, truth in truths.items()}
    names = list(dict.fromkeys(files.values()))

    journal = Journal.cached(["check", str(folder.resolve())])

    def read(file: tuple[str, int | None]) -> VideoMetadata | Problem | None:
        try:
            if decode or not storage.exists(folder / file[0]):
                return _decode(folder / file[0], file[1], journal)
        except UserError as error:
            return Problem(f"{error} Put the video there again, or remove the record.")
        return None

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        shown = progress.bar(pool.map(read, names), "Checking", total=len(names), leave=False)
        videos = dict(zip(names, shown, strict=True))
    for key, faults in records.faults.items():
        found.add(key, list(map(Problem, faults)))
    for key, truth in truths.items():
        video = videos[files[key]]
        own = [video] if isinstance(video, Problem) else []
        facts = video.of_segment(truth.segment) if isinstance(video, VideoMetadata) else None
        own += [*problems(truth, facts, base), *for_model(truth)]
        found.add(key, own)
        if not errors(own) and truth.tubes:
            found.usable[key] = truth
    try:
        positions.check(labelled(truths), base)
    except UserError as error:
        found.add("", [Problem(str(error))])
    found.usable = {key: truth.shifted(words=-base) for key, truth in found.usable.items()}
    words = collections.Counter(
        split_words(truth.caption.lower())[tube.position_id]
        for truth in found.usable.values()
        for tube in truth.tubes
    )
    found.statistics = {
        "records": len(truths.keys() | records.faults.keys()),
        "boxes": sum(len(tube.boxes_xyxy) for truth in truths.values() for tube in truth.tubes),
        "objects in a record": spread([len(truth.tubes) for truth in truths.values()]),
        "frames in a span": spread([truth.end - truth.start for truth in truths.values()]),
        "words in a caption": spread([len(truth.caption.split()) for truth in truths.values()]),
        "position_base": base,
        "words at position_id": ", ".join(f"{word} ({n})" for word, n in words.most_common(12)),
    }
    return found
