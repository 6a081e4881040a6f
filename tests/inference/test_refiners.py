import dataclasses

import numpy as np

from omnistvg_jax.inference.runner import Runner
from tests import videos
from tests.cli.test_long_jobs import RedFinder


def test_a_refiner_gets_the_searched_part_and_its_tubes_are_placed_in_the_whole_video(tmp_path):
    def keep_the_first_half(video, prediction):
        half = video.num_frames // 2
        [tube] = prediction.tubes
        tubes = (dataclasses.replace(tube, boxes_xyxy=tube.boxes_xyxy[:half]),)
        [only] = prediction.occurrences
        return prediction.with_occurrences([dataclasses.replace(only, end=half, tubes=tubes)])

    path = videos.write(tmp_path / "a.mp4", map(videos.picture, range(0, 40, 2)))
    _, plain = Runner(RedFinder()).on_video(path, "red", (1.0, 2.0))
    _, refined = Runner(RedFinder(), refiners=[keep_the_first_half]).on_video(
        path, "red", (1.0, 2.0)
    )
    assert (plain.start, plain.end, refined.start, refined.end) == (10, 20, 10, 15)
    assert refined.seconds == (1.0, 1.5)
    np.testing.assert_array_equal(refined.tubes[0].boxes_xyxy, plain.tubes[0].boxes_xyxy[:5])
