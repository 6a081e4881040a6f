"""Tubes from a user's boxes and clicks."""

import json

import pytest
from numpy.testing import assert_array_equal

from omnistvg_jax import Prompt, Tracker, UserError, cli
from omnistvg_jax.cli import prompts as typed
from omnistvg_jax.formats import annotations
from omnistvg_jax.models.masks import prompts
from tests.masks.scenes import blue_box, boxes_of, film, red_box

pytestmark = pytest.mark.usefixtures("segmenter")
SENTENCE = "A woman plays with a dog"


@pytest.fixture
def video(tmp_path):
    return film(tmp_path / "videos/clip", hidden=range(5, 8), cut=35)


def test_a_box_and_a_click_become_labels_that_pass_the_check(video, tmp_path, segmenter):
    labels = tmp_path / "annos/train.json"
    flags = ["--point", "1.2s:72,16", "--box", "2:94,34,122,58", "--json", str(labels)]
    assert cli.main(["ground", str(video), SENTENCE, *flags]) == 0
    woman, dog = annotations.read_annotations(labels)["clip"].tubes
    assert (woman.position_id, dog.position_id, woman.end) == (1, 5, 35)
    assert woman.present.tolist() == [frame not in range(5, 8) for frame in range(35)]
    assert_array_equal(woman.boxes_xyxy[8:], boxes_of(red_box, range(8, 35)))
    assert_array_equal(dog.boxes_xyxy, boxes_of(blue_box, range(35)))
    assert len(segmenter.encoded) == 35
    assert json.loads(labels.read_text())["clip"]["img_num"] == 40
    assert cli.main(["check", str(tmp_path)]) == 0


def test_start_and_end_set_the_span_and_frames_stay_the_whole_videos(video):
    result = Tracker().track(
        video, SENTENCE, [Prompt(20, blue_box(20), word="Dog")], start=0.4, end=1
    )
    assert (result.span.start_frame, result.objects[0].phrase) == (10, "a dog")
    assert_array_equal(result.objects[0].boxes, boxes_of(blue_box, range(10, 25)))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (Prompt(40, point=(5, 5)), "frames are numbered 0 to 39"),
        (Prompt(-1, point=(5, 5)), "frames are numbered 0 to 39"),
        (Prompt(1.5, point=(5, 5)), "frames are numbered 0 to 39"),
        (Prompt(0, point=(129, 5)), "outside the frame, which is 128 x 64"),
        (Prompt(0, point=(float("nan"), 5)), "outside the frame"),
        (Prompt(0, (100, 10, 300, 20)), "outside the frame"),
        (Prompt(0, (129, 10, 131, 20)), "less than a pixel"),
        (Prompt(0, (10, 10, 10, 20)), "is empty"),
        (Prompt(0, (60, 30, 20, 20)), "not a width and a height"),
        (Prompt(0, (0.1, 0.1, 0.5, 0.9)), "looks like fractions"),
        (Prompt(0, (1, 2, 3)), "A box is the numbers"),
        (Prompt(0, point="5,5"), "A point is the numbers"),
        (Prompt(0), "either a box or a point"),
        (Prompt(0, point=(5, 5), word="cat"), "no word 'cat'"),
        (Prompt(0, point=(5, 5), word="a"), r"indices \[0, 4\]"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_frame_is_encoded(video, segmenter, prompt, message):
    with pytest.raises(UserError, match=message):
        Tracker().track(video, SENTENCE, [prompt])
    assert not segmenter.encoded


def test_a_click_on_nothing_is_an_error(video):
    with pytest.raises(UserError, match='No object was found at the prompt for "A woman"'):
        Tracker().track(video, SENTENCE, [Prompt(0, point=(60, 30))])


@pytest.mark.parametrize(
    ("sentence", "words", "positions"),
    [
        ("A woman plays with two dogs", [None] * 3, [1, 5, 5]),
        ("A woman plays with two dogs", ["dog", 1], [5, 1]),
        ("People walk", [None] * 3, [0, 0, 0]),
        ("A woman plays with two dogs", [None] * 2, "not clear what the 2 prompts show"),
        ("A woman plays with dogs", [None] * 2, "not clear"),
        ("A woman plays with two dogs", ["dogs", None], "to every prompt, or to none"),
    ],
)
def test_prompts_go_to_words_only_where_that_is_certain(sentence, words, positions):
    given = [Prompt(0, point=(1, 1), word=word) for word in words]
    if isinstance(positions, str):
        with pytest.raises(UserError, match=positions):
            prompts.name_objects(sentence, given)
    else:
        assert [position for position, _ in prompts.name_objects(sentence, given)] == positions


@pytest.mark.parametrize(
    "text", ["12:1,2.5,3,4", " 12 : [1, 2.5, 3, 4] ", "12:(1 2.5 3 4)", "12:1;2.5;3;4"]
)
def test_a_box_may_be_typed_in_several_ways(text):
    assert typed.parse("box", text) == ("box", None, 12, None, (1, 2.5, 3, 4))


@pytest.mark.parametrize("text", ["1,2,3,4", "12:1,2,3", "1:30:1,2,3,4", "1.5:1,2,3,4", "x:y"])
def test_a_box_that_cannot_be_read_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        cli.main(["ground", "a.mp4", SENTENCE, "--box", text])
    assert text in capsys.readouterr().err
