"""Numbers, counts, trails, crops and blurs of a result's objects."""

import numpy as np
import pytest
from PIL import ImageColor

from omnistvg_jax import UserError, cli
from omnistvg_jax.core import storage
from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.inference.result import build_result
from omnistvg_jax.media import render
from omnistvg_jax.media.video import Video
from omnistvg_jax.pretrained import detector
from tests import footage, painted, videos

FRAMES, ROWS = 24, {"red": 6, "blue": 70}


def corners(colour):
    """[FRAMES, 4]. Each square moves right by two pixels a frame."""
    top = ROWS[colour]
    return np.array([[8.0 + 2 * n, top, 28 + 2 * n, top + 20] for n in range(FRAMES)])


class People(painted.Detector):
    """Takes every square for a person."""

    def embed_texts(self, texts):
        return super().embed_texts([text.replace("person", "red blue") for text in texts])


@pytest.fixture
def video(tmp_path, monkeypatch):
    footage.install(monkeypatch)
    monkeypatch.setattr(detector, "Detector", People)
    frames = (footage.picture(red=(8 + 2 * n, 6), blue=(8 + 2 * n, 70)) for n in range(FRAMES))
    return Video.open(footage.write(tmp_path / "a.mp4", frames))


def result_of(video, sentence, *objects):
    """Each object is a colour, a first frame and an end."""
    tubes = tuple(Tube(1, a, corners(colour)[a:b], None, sentence, 1) for colour, a, b in objects)
    found = Grounding(sentence).with_occurrences([FrameOccurrence(0, FRAMES, 1, tubes)])
    return build_result(video, found, sentence, "")


def numbers(result):
    return [one.number for one in result.objects]


def sharp_frames(path, colour):
    """The frames in which that square's left edge is still a step."""
    _, frames = videos.scanned(path)
    rows = frames[:, ROWS[colour] + 10].astype(int)
    return [n for n, row in enumerate(rows) if abs(row[10 + 2 * n] - row[5 + 2 * n]).max() > 90]


def test_an_object_keeps_its_number_from_one_sentence_to_the_next(video):
    assert numbers(result_of(video, "the people", ("red", 0, 12), ("blue", 0, 24))) == [1, 2]
    later = result_of(video, "two men", ("blue", 10, 20), ("red", 14, 24))
    assert numbers(later) == [2, 3] and "two men (man 2)" in str(later)
    (storage.cache_dir("objects") / f"{video.fingerprint}.json").write_text('{"objects": 3')
    assert numbers(result_of(video, "a man", ("blue", 0, 24))) == [1]


def test_objects_are_counted_at_once_and_in_all(video):
    result = result_of(video, "the people", ("red", 0, 8), ("blue", 0, 24), ("red", 8, 24))
    assert list(map(str, result.count())) == ["the people: 2 at once, 3 in all"]
    assert list(map(str, result_of(video, "a dog").count())) == ["a dog: 0 at once, 0 in all"]


def test_each_trail_has_its_objects_colour(video, tmp_path):
    result = result_of(video, "the people", ("red", 0, 24), ("blue", 0, 24))
    result.save_trails(tmp_path / "b.mp4")
    result.save_trails(tmp_path / "c.mp4", keep=[2])
    both, second = (
        videos.scanned(tmp_path / name)[1][-1, [26, 90], 30] for name in ("b.mp4", "c.mp4")
    )
    background = footage.picture()[0, 0].astype(int)
    palette = np.array([ImageColor.getrgb(render.colour(n)) for n in (1, 2)]) - background
    directions = palette / np.linalg.norm(palette, axis=1, keepdims=True)
    assert ((both - background) @ directions.T).argmax(1).tolist() == [0, 1]
    assert (abs(second - background).max(1) > 20).tolist() == [False, True]


def test_a_crop_holds_its_object_on_every_frame(video, tmp_path):
    result = result_of(video, "the people", ("blue", 0, 24), ("red", 4, 20))
    result.save_following(tmp_path / "b.mp4", keep=[2])
    _, frames = videos.scanned(tmp_path / "b.mp4")
    assert frames.shape == (16, 26, 26, 3)
    assert max(abs(videos.red_box(frame) - [3, 3, 23, 23]).max() for frame in frames) <= 2


@pytest.mark.parametrize(
    ("sentence", "objects", "options", "red", "blue"),
    [
        ("the people", [("red", 10, 14)], {}, 0, 0),  # Whoever has no tube is blurred too.
        ("a man", [("red", 0, 24)], {}, 0, 24),
        ("a man", [("red", 0, 24)], {"others": True}, 24, 0),
        ("the people", [("red", 0, 24), ("blue", 0, 24)], {"keep": [2]}, 0, 24),
        ("the people", [("red", 0, 24), ("blue", 0, 24)], {"keep": [1], "others": True}, 24, 0),
        ("a man", [], {"others": True}, 0, 0),
    ],
)
def test_a_blur_spares_only_those_that_it_should(
    video, tmp_path, sentence, objects, options, red, blue
):
    result_of(video, sentence, *objects).save_blurred(path := tmp_path / "b.mp4", **options)
    assert [len(sharp_frames(path, colour)) for colour in ROWS] == [red, blue]


def test_a_blur_covers_the_frames_around_a_tube_whose_object_is_not_detected(video, tmp_path):
    result_of(video, "a cup", ("red", 10, 14)).save_blurred(path := tmp_path / "b.mp4")
    assert set(sharp_frames(path, "red")).isdisjoint(range(6, 18))
    with pytest.raises(UserError, match="Nothing was found to blur"):
        result_of(video, "a cup").save_blurred(tmp_path / "c.mp4")


def test_the_command_writes_them_and_refuses_an_unknown_number(video, tmp_path, capsys):
    names = "trails", "follow", "blur", "blur-others"
    words = ["ground", str(video.path), "a red square and a blue square", "--count"]
    words += [f"--{name}={tmp_path / name}.mp4" for name in names]
    assert cli.main([*words, "--keep=7"]) == 1
    assert "no object with the number 7. Its objects are 1, 2." in capsys.readouterr().err
    assert list(tmp_path.glob("*.mp4")) == [video.path]
    assert cli.main([*words, "--keep=2"]) == 0
    assert "Count of a red square: 1 at once, 1 in all" in capsys.readouterr().out
    assert [len(sharp_frames(tmp_path / "blur.mp4", colour)) for colour in ROWS] == [0, 24]
