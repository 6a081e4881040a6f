"""Clips, and reading part of a video."""

import av
import numpy as np
import pytest

from omnistvg_jax.media import cutting
from omnistvg_jax.media import ffmpeg as readers
from omnistvg_jax.media.video import Video
from tests import helpers, videos


def moving(path, count=50, **options):
    """The square's left edge is the frame's number."""
    return videos.write(path, map(videos.picture, range(count)), **options)


def lefts(video):
    return [videos.red_box(frame)[0] for frame in videos.scanned(video)[1]]


def loud(path):
    """Returns the first and last second at which there is a tone, and the sound's length."""
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    wave = np.hstack([frame.to_ndarray()[0] for frame in frames])
    ticks = np.flatnonzero(np.abs(wave) > 0.2)
    return frames[0].time + np.array([ticks[0], ticks[-1], len(wave)]) / frames[0].sample_rate


@pytest.fixture(scope="module")
def made():
    """The files that `beeping` has made, by their arguments."""
    return {}


@pytest.fixture
def beeping(tmp_path, ffmpeg, made):
    """Makes a video of five seconds, with a tone from 3 to 3.5 s."""

    def make(name, *options, before=()):
        if (key := (name, *options, *before)) not in made:
            tone = "-f", "lavfi", "-i", "aevalsrc='0.6*sin(3000*t)*between(t,3,3.5)':d=5:s=44100"
            silent = moving(tmp_path / "silent.mp4", g="20")
            ffmpeg("-y", "-i", silent, *before, *tone, "-c:v", "copy", *options, tmp_path / name)
            made[key] = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(made[key])
        return tmp_path / name

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", []),
        ("a.mkv", ["-c:a", "flac", "-ac", "1"]),
        ("a.mov", ["-c:a", "pcm_s16le", "-af", "pan=5.1|FL=c0|FR=c0|FC=c0|BL=c0"]),
        ("a.avi", ["-c:v", "mjpeg", "-q:v", "2", "-c:a", "pcm_s16le", "-ar", "8000"]),
        ("a.ts", ["-c:a", "mp2", "-output_ts_offset", "100"]),
    ],
)
def test_a_clip_begins_between_key_frames_and_its_sound_stays_in_step(
    beeping, tmp_path, name, options
):
    cutting.write(clip := tmp_path / "clip.mp4", Video.open(beeping(name, *options)), range(27, 42))
    np.testing.assert_allclose(lefts(clip)[::3], range(27, 42, 3), atol=1)
    assert Video.open(clip).duration == pytest.approx(1.5, abs=0.01)
    np.testing.assert_allclose(loud(clip), [0.3, 0.8, 1.5], atol=0.04)


def test_sound_that_starts_late_or_in_a_joined_recording_is_in_step_too(beeping, tmp_path):
    late, clip = beeping("a.mkv", "-c:a", "flac", before=["-itsoffset", "1"]), tmp_path / "b.mp4"
    cutting.write(clip, Video.open(late), range(50))
    np.testing.assert_allclose(loud(clip), [4, 4.5, 5], atol=0.04)
    (joined := tmp_path / "joined.ts").write_bytes(2 * beeping("a.ts").read_bytes())
    cutting.write(clip, Video.open(joined), range(45, 90))
    np.testing.assert_allclose(loud(clip), [3.5, 4, 4.5], atol=0.06)


def test_a_phones_clip_is_upright(tmp_path):
    turn = {"arrange": lambda stream: stream.set_display_rotation(90)}
    video, frames = videos.scanned(moving(tmp_path / "a.mp4", 10, **turn))
    cutting.write(tmp_path / "b.mp4", video, range(4, 5))
    with av.open(tmp_path / "b.mp4") as container:
        [frame] = container.decode(video=0)
        assert not container.streams.audio and frame.rotation == 0
        picture = frame.to_ndarray(format="rgb24")
    assert picture.shape[:2] == (64, 32) and np.abs(picture.astype(int) - frames[4]).mean() < 3
    with pytest.raises(ValueError, match="needs that ending"):
        cutting.write(tmp_path / "b.gif", video, range(4, 5))


@pytest.mark.parametrize(("name", "decoded"), [("a.mp4", 12), ("a.ts", 50)])
def test_a_part_is_read_from_its_key_frame_where_the_file_lists_them(
    tmp_path, monkeypatch, name, decoded
):
    video, seen = Video.open(moving(tmp_path / name, g="10", qp="0")), []
    part = video.part(video.frames_between(4.25, 4.6))
    helpers.spy(monkeypatch, readers.Reader, "frame_time", seen)
    assert lefts(part) == [42, 43, 44, 45] and len(seen) <= decoded
    assert video.frames_between(4, 99) == range(40, 50)
    for start, end in (5, None), (-1, 2), (2, 2), (np.nan, 2), (0, np.nan):
        with pytest.raises(ValueError, match="start"):
            video.frames_between(start, end)


def tones(path):
    """Returns the seconds at which a tone begins."""
    with av.open(path) as container:
        wave = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    ticks = np.flatnonzero(np.abs(wave) > 0.1)
    return ticks[np.diff(ticks, prepend=-9999) > 2400] / 48_000


@pytest.mark.parametrize(
    "kinds",
    [
        (["-c:a", "ac3", "-ac", "2"],) * 2,
        (["-c:a", "ac3", "-ac", "2"], ["-c:a", "ac3", "-af", "pan=5.1|FL=c0|FR=c0|FC=c0"]),
        (["-c:a", "aac", "-ar", "48000"], ["-c:a", "aac", "-ar", "32000"]),
    ],
)
def test_joined_recordings_keep_their_sound_when_it_changes(beeping, tmp_path, kinds):
    joined, clip = tmp_path / "joined.ts", tmp_path / "b.mp4"
    joined.write_bytes(b"".join(beeping("a.ts", *kind).read_bytes() for kind in kinds))
    for first, expected in ((0, [3, 8]), (55, [2.5])):
        cutting.write(clip, Video.open(joined), range(first, 95))
        np.testing.assert_allclose(tones(clip), expected, atol=0.06)


def test_a_programme_keeps_its_own_sound_and_a_short_gap_is_filled(beeping, tmp_path, ffmpeg):
    own, clip = beeping("a.mkv", "-c:a", "flac"), tmp_path / "b.mp4"
    other = "-f", "lavfi", "-i", "color=s=16x16:d=5:r=2", "-f", "lavfi", "-i", "sine=d=5,volume=5"
    streams = "-map", "0", "-map", "1", "-map", "2", "-b:a:0", "64k", "-b:a:1", "256k"
    programmes = "-program", "st=0:st=1", "-program", "st=2:st=3"
    ffmpeg("-i", own, *other, *streams, *programmes, "-c:v", "libx264", tmp_path / "two.ts")
    gap = "-af", "asetnsamples=441,aselect='not(between(t,1,1.08))'", "-c:a", "pcm_s16le"
    ffmpeg("-i", own, "-c:v", "copy", *gap, tmp_path / "gap.mkv")
    for name in ("two.ts", "gap.mkv"):
        cutting.write(clip, Video.open(tmp_path / name), range(50))
        np.testing.assert_allclose(tones(clip), [3], atol=0.045)


def test_a_clip_is_not_combed(tmp_path, ffmpeg):
    fields = "-vf", "tinterlace=interleave_top,setfield=tff", "-flags", "+ilme+ildct", "-qp", "1"
    fast = videos.write(tmp_path / "a.mp4", (videos.picture(6 * n) for n in range(8)), qp="0")
    ffmpeg("-i", fast, *fields, source := tmp_path / "combed.ts")
    cutting.write(clip := tmp_path / "b.mp4", Video.open(source), range(4))

    def combing(path):
        return np.abs(np.diff(videos.scanned(path)[1][:, 4:12].astype(int), axis=1)).mean()

    assert combing(clip) < combing(source) / 5 and Video.open(clip).num_frames == 4


def test_untagged_hd_keeps_the_colours_that_players_show(tmp_path, ffmpeg):
    untag = "scale=out_color_matrix=bt709,format=yuv420p,setparams=colorspace=unknown"
    green = "-f", "lavfi", "-i", "color=0x20C040:s=1280x720:d=0.1,format=rgb24"
    ffmpeg(*green, "-vf", untag, source := tmp_path / "a.mp4")
    cutting.write(clip := tmp_path / "b.mp4", Video.open(source), range(1))
    np.testing.assert_allclose(videos.scanned(clip)[1][0, 20, 20], [32, 192, 64], atol=5)
