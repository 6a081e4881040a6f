import numpy as np
import pytest

from omnistvg_jax.errors import UserError
from omnistvg_jax.media import mp4, video


def ends(count, fps):
    return np.array([0, count - 1])


def test_the_chosen_frames_come_back(tmp_path):
    with (path := tmp_path / "grey.mp4").open("wb") as file:
        mp4.write(file, [np.full((32, 48, 3), 10 * n, np.uint8) for n in range(20)], 12.5)
    sampled = video.read_frames(path, lambda count, fps: np.array([0, 7, count - 1]), (9, 11))
    assert (sampled.num_frames, sampled.fps, sampled.frames[0].shape) == (20, 12.5, (9, 11, 3))
    np.testing.assert_allclose(np.mean(sampled.frames, (1, 2, 3)), [0, 70, 190], atol=3)


def test_tags_need_not_be_utf8(shapes, tmp_path):
    clean = (shapes / "videos/test-00000.mp4").read_bytes()
    assert b"VideoHandler" in clean
    (path := tmp_path / "old.mp4").write_bytes(clean.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(video.read_frames(path, ends, (8, 8)).frames) == 2


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("phone_rotated.mov", 14),
        ("phone dog.mp4", 41),
        ("frames.webm", 100),
        ("h265_10bits.mp4", 30),
        ("tree.avi", 68),
    ],
)
def test_awkward_files_give_the_frames_that_decode(shared, name, count):
    sampled = video.read_frames(shared / "data" / "user_videos" / name, ends, (18, 32))
    assert sampled.num_frames == count
    assert [frame.shape for frame in sampled.frames] == [(18, 32, 3)] * 2


def test_a_file_that_is_no_video_is_named(tmp_path):
    (path := tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"text\.mp4 cannot be read"):
        video.read_frames(path, ends, (8, 8))
