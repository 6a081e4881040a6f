"""The stage that gives tubes masks, with a fake segmenter."""

import concurrent.futures
import logging

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from omnistvg_jax.core import progress
from omnistvg_jax.models.masks import frames as frame_encoder
from omnistvg_jax.models.masks import outlines, tracker
from tests.masks.scenes import blue_box, boxes_of, film, ground, occurrence, red_box, tube

pytestmark = pytest.mark.usefixtures("segmenter")


@pytest.fixture
def video(tmp_path):
    return film(tmp_path / "clip")


def test_every_frame_gets_a_mask_and_its_box_from_one_encoding(video, segmenter):
    result = ground(video, occurrence(tube(red_box), tube(blue_box, 14, position=4)))
    for found, box in zip(result.objects, (red_box, blue_box), strict=True):
        assert_array_equal(found.boxes, boxes_of(box, range(40)))
        assert len(found.masks) == 40 and found.masks[0].dtype == bool
        x1, y1, x2, y2 = box(25)
        assert found.masks[25][y1:y2, x1:x2].mean() > 0.98
        assert found.masks[25].sum() == found.masks[25][y1:y2, x1:x2].sum()
    assert len(segmenter.encoded) == len(set(segmenter.encoded)) == 40
    assert max(segmenter.batches) == 2


def test_the_result_is_the_same_when_no_encoding_can_be_stored(video, segmenter, monkeypatch):
    monkeypatch.setattr(frame_encoder, "_MAX_STORED_BYTES", 0)
    [found] = ground(video, occurrence(tube(red_box, 30), open_ends=(True, True))).objects
    assert_array_equal(found.boxes, boxes_of(red_box, range(40)))
    assert len(segmenter.encoded) > 40


def test_a_hidden_object_has_no_box_though_the_model_boxes_what_hides_it(tmp_path):
    video = film(tmp_path / "clip", hidden=range(14, 29))
    [found] = ground(video, occurrence(tube(red_box))).objects
    assert np.flatnonzero(~found.boxes.any(1)).tolist() == list(range(14, 29))
    assert not found.masks[20].any()
    assert_array_equal(found.boxes[29:], boxes_of(red_box, range(29, 40)))


def test_a_tube_that_jumps_to_another_object_is_not_followed_there(video):
    jumping = tube(lambda frame: red_box(frame) if frame < 28 else blue_box(frame))
    [found] = ground(video, occurrence(jumping)).objects
    assert_array_equal(found.boxes, boxes_of(red_box, range(40)))


def test_a_lost_object_is_prompted_again_at_the_second_box_that_disagrees(video, segmenter):
    segmenter.lost = 60 + 4 * 20
    [found] = ground(video, occurrence(tube(red_box))).objects
    assert np.flatnonzero(~found.boxes.any(1)).tolist() == list(range(20, 27))


def test_masks_stop_at_a_cut_and_a_tube_that_spans_it_is_prompted_on_both_sides(tmp_path):
    video = film(tmp_path / "clip", cut=25)
    result = ground(video, occurrence(tube(red_box, 5, 15), open_ends=(True, True)))
    assert (result.span.start_frame, result.span.end_frame) == (0, 25)
    changing = tube(lambda frame: red_box(frame) if frame < 25 else blue_box(frame))
    [found] = ground(video, occurrence(changing)).objects
    assert_array_equal(found.boxes[24:26], [red_box(24), blue_box(25)])


@pytest.mark.parametrize(
    ("open_ends", "span"),
    [((False, False), (10, 20)), ((True, False), (0, 20)), ((False, True), (10, 30))],
)
def test_only_an_end_that_the_detector_set_moves_to_where_an_object_goes(tmp_path, open_ends, span):
    video = film(tmp_path / "clip", hidden=range(30, 40))
    tubes = tube(red_box, 10, 20), tube(blue_box, 10, 20, position=4)
    result = ground(video, occurrence(*tubes, open_ends=open_ends))
    for found in (result, *result.objects):
        assert (found.span.start_frame, found.span.end_frame) == span


def test_an_occurrence_that_a_better_one_grows_over_is_dropped(video):
    first = occurrence(tube(red_box, 0, 10), open_ends=(True, True))
    result = ground(video, first, occurrence(tube(red_box, 20, 30), score=0.5))
    assert [one.span.end_frame for one in result.occurrences] == [40]


def test_the_whole_video_gets_masks_while_the_event_keeps_its_span(video):
    result = ground(video, occurrence(tube(red_box, 10, 20)), masks=False, whole_video=True)
    assert (result.span.start_frame, result.span.end_frame) == (10, 20)
    assert_array_equal(result.objects[0].boxes, boxes_of(red_box, range(40)))


def test_two_pieces_of_one_object_become_one_tube(video):
    pieces = tube(red_box, 0, 18), tube(red_box, 22), tube(blue_box)
    result = ground(video, occurrence(*pieces))
    assert [found.boxes[0].tolist() for found in result.objects] == [
        [4, 8, 20, 24],
        [100, 36, 124, 56],
    ]


def test_a_tube_without_an_object_keeps_its_boxes_and_says_so(video):
    result = ground(video, occurrence(tube(lambda frame: np.array([4, 28, 12, 34]), 0, 10)))
    assert result.objects[0].masks is None and len(result.objects[0].boxes) == 10
    assert 'No mask was found for "word 1"' in str(result)


def test_masks_of_a_part_are_placed_in_the_whole_video(video):
    result = ground(video, occurrence(tube(lambda frame: red_box(frame + 10), 0, 20)), start=0.4)
    [found] = result.objects
    assert found.span.start_frame == 10
    assert_array_equal(found.boxes, boxes_of(red_box, range(10, 30)))


def test_the_time_is_announced_and_the_work_can_be_stopped(video, segmenter, caplog, monkeypatch):
    def observe(label, count, total):
        if label == "Tracking" and count == 20:
            assert total == 40
            raise concurrent.futures.CancelledError

    monkeypatch.setattr(tracker, "_MIN_ANNOUNCED_SECONDS", 0)
    monkeypatch.setattr(tracker._log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, tracker._log.name)
    token = progress.observer.set(observe)
    with pytest.raises(concurrent.futures.CancelledError):
        ground(video, occurrence(tube(red_box)))
    progress.observer.reset(token)
    assert "The other 23 masks will take about 0:00:0" in caplog.text
    assert len(segmenter.encoded) < 25


def test_a_speck_does_not_stretch_the_box_but_a_real_part_does():
    logits = np.full((64, 64), -1, "f")
    logits[10:30, 10:30] = logits[60, 60] = 1
    assert outlines.to_mask(outlines.without_specks(logits), (128, 64)).xyxy == (20, 10, 60, 30)
    logits[40:46, 40:46] = 1
    assert outlines.to_mask(outlines.without_specks(logits), (128, 64)).xyxy == (20, 10, 92, 46)
