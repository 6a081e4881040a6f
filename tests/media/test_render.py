import numpy as np

from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.media import render
from omnistvg_jax.media.video import Video
from tests import videos


def tube(position, start=0):
    return Tube(position, start, np.array([[30.0, 10, 60, 30]]))


def test_tubes_of_one_word_are_numbered():
    names = render.tube_names("Two dogs, a cat and people", [*map(tube, (1, 3, 1, 5, 5))])
    assert names == ["dog 1", "cat", "dog 2", "person 1", "person 2"]


def test_every_occurrence_is_drawn_and_no_letter_that_the_font_lacks(tmp_path):
    video = Video.open(videos.write(tmp_path / "a.mp4", [videos.picture()] * 3, qp="0"))

    def frames(caption):
        twice = [FrameOccurrence(n, n + 1, 1 - n / 4, (tube(0, n),)) for n in (0, 2)]
        found = Grounding(caption, 64, 32).with_occurrences(twice)
        return np.array(list(render.Painter(video, found).frames(range(3))))

    first, between, last = (drawn := frames("狗 runs"))[:, :240]
    assert (first == last).all() and (first != between).any()
    assert (drawn == frames("狗狗狗 runs")).all() and (drawn != frames("dog runs")).any()
