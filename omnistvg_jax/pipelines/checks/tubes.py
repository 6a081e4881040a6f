"""Checks the records of a data set of tubes. Each mistake is reported as one problem."""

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
from omnistvg_jax.formats.annotations import Records, is_absent
from omnistvg_jax.formats.grounding import Annotation, Event
from omnistvg_jax.language import positions
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media import sampling
from omnistvg_jax.media.numbering import FRAME_COUNT_TOLERANCE
from omnistvg_jax.media.video import Video, VideoMetadata, video_fingerprint
from omnistvg_jax.pipelines.checks import diagnostics
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck, ModelCheck, Problem

# Prepared data stores why a record was skipped, and this start is the same in every release.
NO_SPAN = "The record has no span and no object"
ABSENT_IS_SKIPPED = (
    f"{NO_SPAN}, which marks its sentence as absent. Only omnitube:open with a data.verifier "
    "learns from that, so this config skips it."
)
_BOX_TOLERANCE = 0.05  # A box may leave the frame by this fraction of the frame's side.
_VideoFile = tuple[str, int | None]  # A file's name, and its annotated number of frames.


def find_problems(label: Annotation, video: VideoMetadata | None, base: int) -> list[Problem]:
    """Checks a record whose words count from `base`, against its video if that is given."""
    return [
        *(_video_problems(label, video) if video else ()),
        *(() if is_absent(label) else _span_problems(label, video)),
        *_word_problems(label, base),
        *box_problems(label, video).values(),
        *(Problem(f"In this record {warning}.", warning) for warning in label.warnings),
    ]


def labelled_captions(labels: Mapping[str, Event]) -> list[positions.LabelledCaption]:
    return [(x.caption, [tube.position_id for tube in x.tubes]) for x in labels.values()]


def _same_aspect_ratio(label: Event, video: VideoMetadata) -> bool:
    return math.isclose(label.width / label.height, video.size[0] / video.size[1], rel_tol=0.01)


def _video_problems(label: Annotation, video: VideoMetadata) -> Iterator[Problem]:
    if video.bad_packets:
        message = f"{video.bad_packets} of the video's packets cannot be decoded, and are left out."
        yield Problem(message, "the video has a few bad packets")
    if label.segment and not video.num_frames:
        yield Problem(f"The video ends before the 'segment' {list(label.segment)}; correct it.")
        return
    if (size := (label.width, label.height)) not in (video.size, video.stored_size):
        message = "The annotation says {} x {}, but the video is {} x {}.".format(
            *size, *video.size
        )
        if _same_aspect_ratio(label, video):
            yield Problem(f"{message} The boxes are scaled to it.", "the video was resized")
        else:
            yield Problem(f"{message} Correct 'width', 'height' and the boxes, or the video.")
    if label.num_frames is not None and label.num_frames != video.num_frames:
        message = f"'img_num' is {label.num_frames}, but the video has {video.num_frames} frames."
        if abs(label.num_frames - video.num_frames) <= FRAME_COUNT_TOLERANCE:
            yield Problem(f"{message} Its own count is used.", "the frame count was slightly off")
        else:
            yield Problem(f"{message} Use the video that was labelled, or correct the numbers.")


def _span_problems(label: Annotation, video: VideoMetadata | None) -> Iterator[Problem]:
    # Takes the larger count, because `_video_problems` reports it if the two differ.
    count = max(label.num_frames or 0, video.num_frames if video else 0)
    start, end, last = label.start, label.end, max([label.end, *(t.end for t in label.tubes)])
    if end <= start:
        yield Problem(f"'st_frame' {start + 1} is after 'end_frame' {end}; exchange them.")
    elif count and last > count:
        message = f"The span or an object ends at frame {last}, but the video has {count} frames."
        if last - count <= FRAME_COUNT_TOLERANCE and start < count:
            yield Problem(f"{message} It is cut there.", "an end was just past the last frame")
        else:
            yield Problem(f"{message} Correct 'end_frame' or 'temp'.")
    elif label.tubes and not any(tube.start < end and start < tube.end for tube in label.tubes):
        yield Problem("No object has a box inside the span. Correct 'st_frame' and 'end_frame'.")


def _word_problems(label: Annotation, base: int) -> Iterator[Problem]:
    if not (count := len(label.caption.split())):
        yield Problem("The caption is empty; write one.")
    elif wrong := [t.position_id for t in label.tubes if not 0 <= t.position_id - base < count]:
        yield Problem(
            f"'position_id' {wrong[0]} is beyond the caption, whose words are {base} to "
            f"{base + count - 1}. Correct it or, if your words count from {1 - base}, pass "
            f"--config.data.position_base={1 - base}."
        )


def box_problems(label: Event, video: VideoMetadata | None) -> dict[str, Problem]:
    """Returns one problem for each kind of invalid box in the record."""
    size = np.array([label.width, label.height])
    if video and not _same_aspect_ratio(label, video):
        size = np.maximum(size, video.size)  # The annotated size is wrong, not the boxes.
    places: dict[str, list[str]] = collections.defaultdict(list)
    for index, tube in enumerate(label.tubes):
        if invalid := _first_invalid_box(tube.boxes_xyxy, size):
            places[invalid[0]].append(f"{index} (frame {tube.start + invalid[1]})")
    if "xywh" in places:  # That format also makes boxes look inverted.
        places["xywh"] += places.pop("inverted", [])
    messages = {
        "empty": "are all zeros, so the object is never there. Draw it, or remove it.",
        "normalised": "look normalised, as none exceeds 1. Multiply them by the width and height.",
        "xywh": "look like x, y, width, height. Write x1, y1, x2, y2.",
        "inverted": "are inverted. Write x1, y1, x2, y2 with x1 <= x2 and y1 <= y2.",
        "outside": f"lie outside the frame of {label.width} x {label.height}. Move them inside.",
        "edge": "stick out of the frame a little. They are cut to it.",
    }
    return {
        kind: Problem(
            f"Boxes of object {', '.join(objects[:5])} {messages[kind]}",
            "a box stuck out of the frame" if kind == "edge" else "",
        )
        for kind, objects in places.items()
    }


def _first_invalid_box(xyxy: np.ndarray, size: np.ndarray) -> tuple[str, int] | None:
    """Returns the kind of mistake in a tube's [T, 4] boxes, and the first row that has it."""
    low, high = xyxy[:, :2], xyxy[:, 2:]
    if len(xyxy) and not xyxy.any():
        return "empty", 0
    if xyxy.any() and xyxy.max() <= 1.001 and size.min() > 2:
        return "normalised", 0
    if (inverted := (high < low).any(1)).any():
        fits_as_xywh = (high >= 0).all() and (low + high <= size * (1 + _BOX_TOLERANCE)).all()
        return "xywh" if fits_as_xywh and inverted.sum() > 1 else "inverted", int(inverted.argmax())
    excess = (np.maximum(-low, high - size) / size).max(1)
    for kind, tolerance in (("outside", _BOX_TOLERANCE), ("edge", 1 / size.min())):
        if (excess > tolerance).any():
            return kind, int((excess > tolerance).argmax())
    return None


def cut_to_frame(label: Annotation) -> Annotation:
    """Clips a published benchmark's boxes to the frame and drops empty ones, as TubeDETR does."""
    size, tubes, changed = np.tile([label.width, label.height], 2), [], False
    for tube in label.tubes:
        xyxy = tube.boxes_xyxy.clip(0, size)
        valid = (xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1])
        changed |= not valid.all() or (xyxy != tube.boxes_xyxy).any()
        first, end = (valid.argmax(), len(valid) - valid[::-1].argmax()) if valid.any() else (0, 0)
        boxes = np.where(valid[:, None], xyxy, 0)[first:end]
        tubes.append(dataclasses.replace(tube, start=tube.start + int(first), boxes_xyxy=boxes))
    warnings = ("boxes were cut to the frame, and empty ones left out",) if changed else ()
    return dataclasses.replace(label, tubes=tuple(tubes), warnings=label.warnings + warnings)


def _read_videos(
    folder: pathlib.Path, files: list[_VideoFile], decode: bool
) -> dict[_VideoFile, VideoMetadata | Problem | None]:
    """Decodes each video in full, and caches its metadata on disk."""
    cache = Journal.cached(["check", str(folder.resolve())])

    def read(file: _VideoFile) -> VideoMetadata | Problem | None:
        path, count = folder / file[0], file[1]
        if (exists := storage.exists(path)) and not decode:
            return None
        try:
            key = [str(path.resolve()), video_fingerprint(path), count] if exists else None
            if cached := cache.get(key):
                return VideoMetadata(tuple(cached[0]), tuple(cached[1]), *cached[2:])
            metadata = sampling.verify_by_decoding(Video.open(path, count=count)).metadata
        except UserError as error:
            return Problem(f"{error} Put the video there again, or remove the record.")
        cache.add(key, dataclasses.astuple(metadata))
        return metadata

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = progress.bar(pool.map(read, files), "Checking", total=len(files), leave=False)
        return dict(zip(files, results, strict=True))


def inspect(
    records: Records,
    folder: pathlib.Path,
    base: int,
    decode: bool,
    model_check: ModelCheck,
    *,
    keeps_absent: bool,
) -> AnnotationCheck:
    """Checks all records. Without `decode`, the videos in `folder` only have to exist."""
    labels = records.annotations
    names = {key: label.video or key for key, label in labels.items()}
    files = dict.fromkeys((names[key], label.file_frames) for key, label in labels.items())
    videos = _read_videos(folder, list(files), decode)
    result = AnnotationCheck(videos=names, folder=folder)
    for key, faults in records.faults.items():
        result.add(key, map(Problem, faults))
    for key, label in labels.items():
        video = videos[names[key], label.file_frames]
        problems = [video] if isinstance(video, Problem) else []
        metadata = video.of_segment(label.segment) if isinstance(video, VideoMetadata) else None
        if is_absent(label) and not keeps_absent:
            problems.append(Problem(ABSENT_IS_SKIPPED, "the sentence is absent"))
        else:
            problems += [*find_problems(label, metadata, base), *model_check(label)]
        result.add(key, problems)
        if not diagnostics.error_message(problems) and label.tubes:
            result.usable[key] = label.shifted(words=-base)
    try:
        positions.check(labelled_captions(labels), base)
    except UserError as error:
        result.add("", [Problem(str(error))])
    words = collections.Counter(
        split_words(label.caption.lower())[tube.position_id]
        for label in result.usable.values()
        for tube in label.tubes
    )
    format_range = diagnostics.format_range
    true = [label for label in labels.values() if not is_absent(label)]
    result.statistics = {
        "records": len(labels.keys() | records.faults.keys()),
        **({"absent sentences": len(labels) - len(true)} if len(true) < len(labels) else {}),
        "boxes": sum(len(tube.boxes_xyxy) for label in labels.values() for tube in label.tubes),
        "objects in a record": format_range([len(x.tubes) for x in true]),
        "frames in a span": format_range([x.end - x.start for x in true]),
        "words in a caption": format_range([len(x.caption.split()) for x in labels.values()]),
        "position_base": base,
        "words at position_id": ", ".join(f"{word} ({n})" for word, n in words.most_common(12)),
    }
    return result
