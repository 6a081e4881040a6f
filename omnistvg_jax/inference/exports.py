"""From groundings to the rows of a table, and to the frames of a detection data set."""

import itertools
from collections.abc import Iterator

from omnistvg_jax.formats import coco
from omnistvg_jax.formats.box_table import BoxRow
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language import phrases, words
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video


def rows(name: str, video: Video, found: Grounding, first_object: int = 1) -> Iterator[BoxRow]:
    """Yields each box, or each occurrence that has none. The best occurrence comes first."""
    times, numbers = video.times, itertools.count(first_object)
    for rank, one in enumerate(found.occurrences, 1):
        for tube, number in zip(one.tubes, numbers, strict=False):
            about = tube.phrase or "", tube.score or 0, times[tube.start], times[tube.end], number
            for frame, box in enumerate(tube.boxes_xyxy, tube.start):
                x1, y1, x2, y2 = box.astype(float).round(2).tolist()
                yield BoxRow(name, times[frame], frame, *about, x1, y1, x2, y2, rank)
        if not one.tubes:
            start, end = times[[one.start, one.end]]
            yield BoxRow(
                name, start, one.start, found.caption, one.score, start, end, occurrence=rank
            )


def frames(video: Video, found: Grounding) -> Iterator[coco.Frame]:
    """Yields the frames that the model saw, since the boxes between them are interpolated."""
    nouns = dict(enumerate(word.lower() for word in words.split_words(found.caption)))
    nouns |= {c.phrase.position: c.noun for c in phrases.noun_chunks(found.caption) if c.noun}
    tubes = found.all_tubes
    numbers = [n for n in found.sampled if any(t.start <= n < t.end for t in tubes)]
    for number, picture in zip(numbers, video.frames(numbers), strict=False):
        boxes = [
            coco.Box(nouns[t.position_id], t.phrase or "", t.score or 0, t.boxes_xyxy[row])
            for t in tubes
            if 0 <= (row := number - t.start) < len(t.boxes_xyxy)
        ]
        size = video.width, video.height
        yield coco.Frame(video.path, number, size, jpeg.encode(picture), boxes)
