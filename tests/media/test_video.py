import wave

import av
import numpy as np
import pytest
from PIL import Image

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import ffmpeg, mp4, sampling, video
from tests import videos


def test_the_chosen_frames_come_back(tmp_path):
    with (path := tmp_path / "grey.mp4").open("wb") as file:
        mp4.write(file, [np.full((32, 48, 3), 10 * n, np.uint8) for n in range(20)], 12.5)
    sampled = sampling.sample(
        video.Video.open(path), lambda v: [0, 7, v.num_frames - 1], size=(9, 11)
    )
    frames = sampled.per_frame[:]
    assert (sampled.video.num_frames, sampled.video.fps, frames[0].shape) == (20, 12.5, (9, 11, 3))
    np.testing.assert_allclose(np.mean(frames, (1, 2, 3)), [0, 70, 190], atol=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("options", ["keyint=8", "keyint=8:open-gop=1:bframes=3:b-adapt=0"])
def test_a_video_is_read_from_any_frame(tmp_path, monkeypatch, name, options):
    path = videos.write(
        tmp_path / name, map(videos.picture, range(50)), start=3, **{"x264-params": options}
    )
    (opened, every), decoded, shown = videos.scanned(path), [], ffmpeg.Reader.frame_time
    monkeypatch.setattr(
        ffmpeg.Reader, "frame_time", lambda *both: decoded.append(1) or shown(*both)
    )
    for first in range(48):
        decoded.clear()
        np.testing.assert_array_equal(
            list(opened.frames([first, first + 2])), every[[first, first + 2]]
        )
        assert len(decoded) <= (24 if opened.is_indexed else first + 3)
    assert opened.is_indexed == (name != "a.ts")


@pytest.mark.parametrize("lost", [7, 19])
def test_reading_changes_no_video_and_holds_the_picture_over_a_lost_frame(tmp_path, lost):
    path = videos.write(tmp_path / "a.mp4", map(videos.picture, range(0, 40, 2)), g="1")
    opened = video.Video.open(videos.spoil(path, lost))
    lefts = [videos.red_box(frame)[0] for frame in opened.frames(range(20))]
    assert lefts == [2 * (n - (n == lost)) for n in range(20)]
    assert (sampling.verify_by_decoding(opened).num_frames, opened.num_frames) == (19, 20)
    with pytest.raises(AttributeError):
        opened.width = 1


def test_tags_need_not_be_utf8(shapes, tmp_path):
    clean = (shapes / "videos/test-00000.mp4").read_bytes()
    assert b"VideoHandler" in clean
    (path := tmp_path / "old.mp4").write_bytes(clean.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(videos.scanned(path)[1]) == len(videos.scanned(shapes / "videos/test-00000.mp4")[1])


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
    found, frames = videos.scanned(shared / "data" / "user_videos" / name, (18, 32))
    assert frames.shape == (count, 18, 32, 3)
    [middle] = found.frames([count // 2], (18, 32))
    np.testing.assert_array_equal(middle, frames[count // 2])


def test_a_file_that_is_no_video_is_named(tmp_path):
    (path := tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"text\.mp4 cannot be read"):
        videos.scanned(path)


def test_non_square_pixels_and_rotation_give_the_picture_that_a_player_shows(shared):
    folder = shared / "data/user_videos"
    for name, shape in {"sar_2x1.mp4": (360, 1280, 3), "phone_rotated.mov": (1280, 720, 3)}.items():
        assert next(video.Video.open(folder / name).frames([0])).shape == shape


def test_uneven_frame_times_are_written_and_read(tmp_path):
    times = np.array([0, 0.1, 0.2, 1.5, 1.6, 3.0, 5.0])
    with (path := tmp_path / "uneven.mp4").open("wb") as file:
        mp4.write(file, np.zeros((6, 16, 16, 3), np.uint8), 10, times=times)
    np.testing.assert_allclose(video.Video.open(path).times, times, atol=1e-3)


def test_a_gif_a_folder_of_images_and_a_single_image_are_videos(tmp_path):
    images = [Image.new("RGB", (7, 5), (20 * n,) * 3) for n in range(11)]
    images[0].save(tmp_path / "a.GIF", save_all=True, append_images=images[1:], duration=200)
    (folder := tmp_path / "frames").mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"frame{number}.PNG")
    for source in video.Video.open(tmp_path / "a.GIF"), video.Video.open(folder, image_fps=5):
        assert (source.width, source.height, source.duration) == (7, 5, pytest.approx(2.2))
        np.testing.assert_allclose(
            np.mean(list(source.frames([2, 10])), (1, 2, 3)), [40, 200], atol=2
        )
    assert video.Video.open(folder / "frame3.PNG").num_frames == 1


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
            video.Video.open(tmp_path / name)
