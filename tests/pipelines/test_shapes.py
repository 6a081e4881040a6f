import itertools

import numpy as np

from omnistvg_jax import cli
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import mp4
from tests import videos


def test_each_box_holds_a_shape_of_the_colour_that_its_words_name(shapes):
    bright = {"red": "r", "green": "g", "blue": "b", "yellow": "rg", "purple": "rb", "cyan": "gb"}
    for key, truth in annotations.read_annotations(shapes / "annos/train.json").items():
        _, frames = videos.scanned(shapes / "videos" / key)
        assert len(frames) == truth.num_frames > truth.end - truth.start
        assert 1 <= len(truth.tubes) <= 4
        for tube in truth.tubes:
            colour, kind = truth.caption.split()[tube.position_id - 1 : tube.position_id + 1]
            x1, y1, x2, y2 = tube.boxes_xyxy[0].astype(int)
            pixel = frames[tube.start][(y1 + y2) // 2, x1 + (x2 - x1) // 5]
            lit = pixel > (int(pixel.min()) + int(pixel.max())) / 2
            assert "".join(itertools.compress("rgb", lit)) == bright[colour]
            assert kind.startswith(tube.category)


def test_no_fixed_span_scores_50(tmp_path, monkeypatch):
    monkeypatch.setattr(mp4, "write", lambda *_, **__: None)  # Only the labels are needed.
    assert cli.main(["generate", str(tmp_path), "--videos", "60", "--seed", "1"]) == 0
    truths = annotations.read_annotations(tmp_path / "annos/test.json").values()
    start, end = np.array([(t.start / t.num_frames, t.end / t.num_frames) for t in truths]).T
    first, last = np.array(list(itertools.combinations(np.linspace(0, 1, 67), 2))).T[..., None]
    overlap = (np.minimum(end, last) - np.maximum(start, first)).clip(0)
    assert (overlap / (end - start + last - first - overlap)).mean(1).max() < 0.5


def test_a_seed_gives_the_same_videos_and_nothing_is_overwritten(shapes, tmp_path, capsys):
    command = ["generate", str(tmp_path), "--videos", "1", "--seed", "3"]
    assert cli.main(command) == 0
    name = "videos/test-00000.mp4"
    assert (tmp_path / name).read_bytes() == (shapes / name).read_bytes()
    assert cli.main(command) == 1
    assert "already holds annotations" in capsys.readouterr().err
