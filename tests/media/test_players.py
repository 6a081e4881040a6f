"""Videos are read as a player shows them."""

import os

import numpy as np
import pytest
from PIL import Image, ImageCms

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.media import images
from omnistvg_jax.media.video import Video, video_fingerprint
from tests import videos


def every_frame(video):
    return videos.scanned(video)[1]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_orientation(tmp_path, degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    video = Video.open(videos.write(tmp_path / "a.mp4", [videos.picture()], arrange=turn))
    expected = np.rot90(videos.picture(), degrees // 90)[:, :: -1 if mirrored else 1]
    [frame] = every_frame(video)
    assert frame.shape == expected.shape == (video.height, video.width, 3)
    np.testing.assert_allclose(videos.red_box(frame), videos.red_box(expected), atol=1)
    assert video.matches_v1_decoding != mirrored


def test_a_few_bad_packets_are_named_and_many_are_refused(tmp_path, warnings):
    path = videos.write(tmp_path / "a.mp4", [videos.picture()] * 20, g="1")
    video, frames = videos.scanned(videos.spoil(path, 7))
    assert len(frames) == 19 and video.duration == pytest.approx(2)
    assert warnings() == [f"{path}: 1 packets cannot be decoded, and are left out."]
    with pytest.raises(UserError, match="damaged: 8 of its 20 packets"):
        every_frame(Video.open(videos.spoil(path, *range(12, 19))))


def test_a_file_that_lacks_only_its_last_bytes_is_still_refused(tmp_path, ffmpeg):
    whole = videos.write(tmp_path / "a.mp4", [videos.picture()] * 100, g="1")
    ffmpeg("-i", whole, "-c", "copy", "-movflags", "faststart", cut := tmp_path / "b.mp4")
    cut.write_bytes(cut.read_bytes()[:-20])
    with pytest.raises(UserError, match="cut off"):
        every_frame(Video.open(cut))


def test_empty_packets_hold_the_frame_before_them(tmp_path, ffmpeg):
    still = videos.write(tmp_path / "a.mp4", [*[videos.picture()] * 19, videos.picture(30)])
    ffmpeg("-i", still, "-c:v", "libtheora", "-g", "64", "-q:v", "2", path := tmp_path / "a.ogv")
    video, frames = videos.scanned(path)
    assert len(frames) < 20 and video.duration == pytest.approx(2)


@pytest.mark.parametrize("starts", [(100, 0), (0, 0), (0, 500), (100, 99)])
def test_joined_recordings_follow_one_another(tmp_path, starts):
    parts = [
        videos.write(tmp_path / "part.ts", [videos.picture(left)] * 20, start=start).read_bytes()
        for left, start in zip((8, 40), starts, strict=True)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    video = Video.open(path)
    assert [videos.red_box(frame)[0] > 30 for frame in every_frame(video)] == [0] * 20 + [1] * 20
    np.testing.assert_allclose(video.times, np.arange(41) / 10, atol=1e-3)


def test_a_picture_that_starts_after_the_sound_keeps_its_rate(tmp_path, ffmpeg):
    late = "-itsoffset", 1, "-i", videos.write(tmp_path / "a.mp4", [videos.picture()] * 20)
    sound = "-f", "lavfi", "-i", "sine=duration=3"
    ffmpeg(*late, *sound, "-c:v", "copy", path := tmp_path / "late.mp4")
    assert Video.open(path).fps == pytest.approx(10) and Video.open(path).times[1] == pytest.approx(
        1.1
    )


@pytest.mark.parametrize(("levels", "planes"), [("pc", (78, 80, 223)), ("tv", (83, 86, 211))])
def test_ycgco_has_its_own_colours(tmp_path, ffmpeg, levels, planes):
    """The planes are those of RED, by equations 44 to 46 of ITU-T H.273."""
    (raw := tmp_path / "a.yuv").write_bytes(np.repeat(planes, 64 * 32).astype("u1").tobytes())
    tags = "-colorspace", "ycgco", "-color_range", levels
    given = "-f", "rawvideo", "-pix_fmt", "yuv444p", "-s", "64x32", *tags, "-i", raw
    ffmpeg(*given, *tags, "-qp", 0, path := tmp_path / "a.mp4")
    np.testing.assert_allclose(every_frame(Video.open(path))[0, 20, 40], videos.RED, atol=2)


def test_a_colour_matrix_that_cannot_be_converted_is_refused(tmp_path):
    path = videos.write(tmp_path / "a.mp4", [videos.picture()] * 3, colorspace="ictcp")
    with pytest.raises(ValueError, match="colour matrix, number 14"):
        every_frame(Video.open(path))


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
def test_an_images_colour_profile_is_applied(tmp_path, ending):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # In this profile the red and the blue primaries have changed places.
    turned = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.new("RGB", (16, 16), videos.RED[::-1]).save(tmp_path / f"1.{ending}", icc_profile=turned)
    np.testing.assert_allclose(every_frame(Video.open(tmp_path))[0, 8, 8], videos.RED, atol=3)


def test_hdr_is_shown_in_a_standard_screens_colours(tmp_path, ffmpeg):
    plain = videos.write(tmp_path / "a.mp4", [videos.picture()] * 2)
    source = "tin=bt709:pin=bt709:min=170m:rin=tv"
    to_hlg = f"zscale={source}:t=arib-std-b67:p=2020:m=2020_ncl:npl=203,format=yuv420p10le"
    tags = "-color_trc", "arib-std-b67", "-color_primaries", "bt2020", "-colorspace", "bt2020nc"
    ffmpeg("-i", plain, "-vf", to_hlg, *tags, path := tmp_path / "hlg.mp4")
    frame = every_frame(Video.open(path))[1]
    np.testing.assert_allclose(frame[20, 40], videos.GREY, atol=8)
    np.testing.assert_allclose(frame[8, 14], videos.RED, atol=25)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_images_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[204, 20]], np.uint16) * 257).save(tmp_path / f"0.{suffix}")
    assert every_frame(Video.open(tmp_path))[0, 0].tolist() == [[204] * 3, [20] * 3]
    Image.fromarray(np.array([[0.8, 0.1]], np.float32)).save(tmp_path / "1.tif")
    with pytest.raises(UserError, match="unknown range"):
        every_frame(Video.open(tmp_path))


@pytest.mark.parametrize(
    "names",
    ["0.0 0.25 0.5 1 1.25 10.5", "t9.5s t9.75s t10s", "cam1.2 cam1.9 cam1.10 cam2.1", "f2 f10"],
)
def test_images_are_ordered_by_seconds_or_by_counters(tmp_path, names, warnings):
    for name in (*(f"{name}.png" for name in names.split()), "._0.png", "notes.txt", "x.ppm"):
        (tmp_path / name).touch()
    assert [path.stem for path in images.find_frames(tmp_path)] == names.split()
    assert "Left out 1 files" in warnings()[0]


def test_a_segment_is_a_video_of_its_own(tmp_path):
    path = videos.write(tmp_path / "a.mp4", map(videos.picture, range(0, 40, 2)))
    video = Video.open(path, segment=(5, 9))
    assert [videos.red_box(frame)[0] for frame in every_frame(video)] == [10, 12, 14, 16]
    assert (video.duration, video.fps) == pytest.approx((0.4, 10))


def test_a_replacement_of_the_same_size_and_date_is_noticed(tmp_path):
    Image.new("RGB", (4, 4), "red").save(path := tmp_path / "0.bmp")
    before, video = path.stat(), Video.open(tmp_path)
    Image.new("RGB", (4, 4), "blue").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (
        path.stat().st_size == before.st_size and video_fingerprint(tmp_path) != video.fingerprint
    )
    with pytest.raises(UserError, match="has been changed"):
        next(video.frames([0]))


@pytest.mark.parametrize(
    ("name", "count", "seconds", "fps"),
    [
        ("one_bad_packet.mp4", 19, 2, 9.5),
        ("repeated_frames.ogv", 11, 2, 5.5),
        ("colour_tag.mp4", 3, 0.3, 10),
        ("clock_restarts.ts", 40, 4, 10),
        ("late_picture.mp4", 20, 3, 10),
    ],
)
def test_the_reported_files(shared, name, count, seconds, fps):
    if not (path := shared / "faults" / name).exists():
        pytest.skip(f"needs {name} in ../shared/faults")
    video, frames = videos.scanned(path)
    assert (len(frames), video.duration, video.fps) == pytest.approx((count, seconds, fps))
