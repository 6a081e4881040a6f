import wave

import av
import numpy as np
import pytest
from PIL import Image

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


def test_non_square_pixels_and_rotation_give_the_picture_that_a_player_shows(shared):
    folder = shared / "data/user_videos"
    for name, shape in {"sar_2x1.mp4": (360, 1280, 3), "phone_rotated.mov": (1280, 720, 3)}.items():
        assert next(video.Video(folder / name).frames([0])).shape == shape


def test_uneven_frame_times_are_written_and_read(tmp_path):
    times = np.array([0, 0.1, 0.2, 1.5, 1.6, 3.0, 5.0])
    with (path := tmp_path / "uneven.mp4").open("wb") as file:
        mp4.write(file, np.zeros((6, 16, 16, 3), np.uint8), 10, times=times)
    np.testing.assert_allclose(video.Video(path).times, times, atol=1e-3)


def test_a_gif_a_folder_of_images_and_a_single_image_are_videos(tmp_path):
    images = [Image.new("RGB", (7, 5), (20 * n,) * 3) for n in range(11)]
    images[0].save(tmp_path / "a.GIF", save_all=True, append_images=images[1:], duration=200)
    (folder := tmp_path / "frames").mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"frame{number}.PNG")
    for source in video.Video(tmp_path / "a.GIF"), video.Video(folder, image_fps=5):
        assert (source.width, source.height, source.duration) == (7, 5, pytest.approx(2.2))
        np.testing.assert_allclose(
            np.mean(list(source.frames([2, 10])), (1, 2, 3)), [40, 200], atol=2
        )
    assert video.Video(folder / "frame3.PNG").num_frames == 1


def test_empty_cut_off_and_audio_only_files_are_refused(tmp_path):
    (tmp_path / "empty.mp4").touch()
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    for name, options in {"cut.mp4": {"movflags": "faststart"}, "cut.mkv": {}}.items():
        with av.open(tmp_path / name, "w", options=options) as container:
            stream = container.add_stream("libx264", 10, width=32, height=32)
            for frame in [*map(av.VideoFrame.from_ndarray, noise), None]:
                container.mux(stream.encode(frame))
        (tmp_path / name).write_bytes((whole := (tmp_path / name).read_bytes())[: len(whole) // 2])
    causes = {
        "empty.mp4": "is empty",
        "sound.wav": "no video",
        "cut.mp4": "cut off",
        "cut.mkv": "cut off",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name} .*{cause}"):
            video.Video(tmp_path / name)
