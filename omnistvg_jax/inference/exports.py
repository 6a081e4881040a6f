"""Converts a prediction to the rows of a CSV table, and to the frames of COCO and DAVIS."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from omnistvg_jax.formats import coco, davis
from omnistvg_jax.formats.box_table import BoxRow
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.language import phrases, words
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video


def csv_rows(name: str, video: Video, prediction: Grounding, first_id: int = 1) -> Iterator[BoxRow]:
    """Yields a row for each box, and for each occurrence without boxes, best occurrence first."""
    times, object_ids = video.times, itertools.count(first_id)
    for rank, occurrence in enumerate(prediction.occurrences, 1):
        for tube, object_id in zip(occurrence.tubes, object_ids, strict=False):
            common = tube.phrase or "", tube.score or 0, times[tube.start], times[tube.end]
            for frame, box in enumerate(tube.boxes_xyxy, tube.start):
                x1, y1, x2, y2 = box.astype(float).round(2).tolist()
                if box.any():
                    row = name, times[frame], frame, *common
                    yield BoxRow(*row, object_id, x1, y1, x2, y2, rank)
        if not occurrence.tubes:
            start, end = times[[occurrence.start, occurrence.end]]
            moment = prediction.caption, occurrence.score, start, end
            yield BoxRow(name, start, occurrence.start, *moment, occurrence=rank)


def coco_frames(video: Video, prediction: Grounding) -> Iterator[coco.Frame]:
    """Yields only the frames that the model saw, since the boxes between them are interpolated."""
    caption, tubes = prediction.caption, prediction.all_tubes
    nouns = dict(enumerate(word.lower() for word in words.split_words(caption)))
    nouns |= {c.phrase.position: c.noun for c in phrases.noun_chunks(caption) if c.noun}
    frame_ids = [n for n in prediction.sampled if any(tube.shows(n) for tube in tubes)]
    for frame_id, image in zip(frame_ids, video.frames(frame_ids), strict=False):
        boxes = [
            _coco_box(nouns[tube.position_id], tube, frame_id)
            for tube in tubes
            if tube.shows(frame_id)
        ]
        size = video.width, video.height
        yield coco.Frame(video.path, frame_id, size, jpeg.encode(image), boxes)


def _coco_box(noun: str, tube: Tube, frame: int) -> coco.Box:
    code = None if (mask := tube.mask_at(frame)) is None else coco.encode_mask(mask)
    return coco.Box(
        noun, tube.phrase or "", tube.score or 0, tube.boxes_xyxy[frame - tube.start], code
    )


def davis_frames(
    video: Video, tubes: Sequence[Tube], frames: Iterable[int]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each frame's name, which is its image's if it has one, and its object numbers."""
    for frame in frames:
        masks = ((number, tube.mask_at(frame)) for number, tube in enumerate(tubes, 1))
        shown = ((number, mask) for number, mask in masks if mask is not None)
        name = video.images[frame].stem if video.images else f"{frame:05d}"
        yield name, davis.index_map(shown, (video.height, video.width))
