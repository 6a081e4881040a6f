"""Converts a prediction to the rows of a CSV table, and to the frames of a COCO data set."""

import itertools
from collections.abc import Iterator

from omnistvg_jax.formats import coco
from omnistvg_jax.formats.box_table import BoxRow
from omnistvg_jax.formats.grounding import Grounding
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
                yield BoxRow(name, times[frame], frame, *common, object_id, x1, y1, x2, y2, rank)
        if not occurrence.tubes:
            start, end = times[[occurrence.start, occurrence.end]]
            moment = prediction.caption, occurrence.score, start, end
            yield BoxRow(name, start, occurrence.start, *moment, occurrence=rank)


def coco_frames(video: Video, prediction: Grounding) -> Iterator[coco.Frame]:
    """Yields only the frames that the model saw, since the boxes between them are interpolated."""
    caption, tubes = prediction.caption, prediction.all_tubes
    nouns = dict(enumerate(word.lower() for word in words.split_words(caption)))
    nouns |= {c.phrase.position: c.noun for c in phrases.noun_chunks(caption) if c.noun}
    frame_ids = [n for n in prediction.sampled if any(t.start <= n < t.end for t in tubes)]
    for frame_id, image in zip(frame_ids, video.frames(frame_ids), strict=False):
        boxes = [
            coco.Box(nouns[t.position_id], t.phrase or "", t.score or 0, t.boxes_xyxy[row])
            for t in tubes
            if 0 <= (row := frame_id - t.start) < len(t.boxes_xyxy)
        ]
        size = video.width, video.height
        yield coco.Frame(video.path, frame_id, size, jpeg.encode(image), boxes)
