"""From groundings to the rows of a table, and to the frames of a detection data set."""

from collections.abc import Iterator

from omnistvg_jax.formats import coco
from omnistvg_jax.formats.box_table import Row
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language import phrases, words
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video


def rows(name: str, video: Video, found: Grounding, first_object: int = 1) -> Iterator[Row]:
    """Yields each box or, from an engine that gives none, each occurrence."""
    times = video.times
    for number, tube in enumerate(found.tubes, first_object):
        about = tube.phrase or "", tube.score or 0, times[tube.start], times[tube.end], number
        for frame, box in enumerate(tube.boxes_xyxy, tube.start):
            yield Row(name, times[frame], frame, *about, *box.astype(float).round(2).tolist())
    for one in () if found.tubes else found.occurrences:
        start, end = times[[one.start, one.end]]
        yield Row(name, start, one.start, found.caption, one.score, start, end)


def frames(video: Video, found: Grounding) -> Iterator[coco.Frame]:
    """Yields the frames that the model saw, since the boxes between them are interpolated."""
    nouns = dict(enumerate(word.lower() for word in words.bare_words(found.caption)))
    nouns |= {c.phrase.position: c.noun for c in phrases.chunks(found.caption) if c.noun}
    numbers = [n for n in found.sampled if any(t.start <= n < t.end for t in found.tubes)]
    for number, picture in zip(numbers, video.frames(numbers), strict=False):
        boxes = [
            coco.Box(nouns[t.position_id], t.phrase or "", t.score or 0, t.boxes_xyxy[row])
            for t in found.tubes
            if 0 <= (row := number - t.start) < len(t.boxes_xyxy)
        ]
        size = video.width, video.height
        yield coco.Frame(video.path, number, size, jpeg.encode(picture), boxes)
