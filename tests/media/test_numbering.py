"""Records whose frames are numbered at a constant rate, as BOSTVG's authors read videos."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from omnistvg_jax import cli
from omnistvg_jax.formats import annotations
from omnistvg_jax.media import jpeg, mp4
from omnistvg_jax.media.video import Video
from tests import helpers

# At ten frames a second, with frame 29 held for a second. Frame n has the grey level 5 n.
GAP = np.r_[:30, 39:50] / 10
SHOWN = [*range(30), *[29] * 8, 30, *range(30, 40)]  # FFmpeg ends a hold one frame early.


def write(path, times):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        frames = [np.full((50, 100, 3), 5 * n, np.uint8) for n in range(len(times) - 1)]
        mp4.write(file, frames, 10, crf=5, times=times)
    return path


def numbers(frames):
    return [round(np.mean(frame) / 5) for frame in frames]


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (None, range(40)),
        (40, range(40)),
        (41, range(40)),
        (60, range(40)),
        (49, SHOWN),
        (48, SHOWN),
    ],
)
def test_frames_follow_the_numbering_that_the_count_matches(tmp_path, count, expected):
    video = Video.open(write(tmp_path / "gap.mp4", GAP), count=count)
    assert numbers(video.frames(range(video.num_frames))) == list(expected)
    assert video.duration == pytest.approx(4.9)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
@pytest.mark.parametrize("times", [GAP, np.r_[:30, 30:36:0.4] / 10], ids=["gap", "faster"])
def test_that_numbering_is_ffmpegs(tmp_path, times):
    path = write(tmp_path / "uneven.mp4", times)
    command = ["ffmpeg", "-v", "error", "-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    expected = np.frombuffer(subprocess.check_output(command), np.uint8).reshape(-1, 50, 100, 3)
    video = Video.open(path, count=len(expected))
    assert video.num_frames == len(expected) != Video.open(path).num_frames
    ours = numbers(video.frames(range(video.num_frames)))
    np.testing.assert_allclose(ours, numbers(expected), atol=1)  # FFmpeg's versions differ by that.


@pytest.fixture
def folder(tmp_path):
    """Two records of one video, which mark its last four frames in the two numberings."""
    write(tmp_path / "set/videos/gap.mp4", GAP)
    records = {
        "gap.mp4": helpers.record(start=45, img_num=49),
        "decoded": helpers.record(start=36, img_num=40, video="gap.mp4"),
    }
    (tmp_path / "set/annos").mkdir()
    (tmp_path / "set/annos/test.json").write_text(json.dumps(records))
    return tmp_path / "set"


def test_each_record_is_checked_and_prepared_in_its_own_numbering(folder, capsys):
    assert cli.main(["check", str(folder), f"--sheet={folder / 'sheet.png'}"]) == 0
    assert "0 errors, 0 warnings" in capsys.readouterr().out
    split = helpers.open_split(helpers.tiny_config(data__source=folder, data__fps=30), "test")
    assert len(split.summaries) == 2
    for record in map(split.read, split.summaries):
        frames = jpeg.decode(record["frames"], len(record["frames"]))
        assert numbers(frames[record["box_mask"][:, 0]]) == [36, 37, 38, 39]


def test_predictions_use_their_records_numbering(folder, run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    assert cli.main(["eval", f"--workdir={workdir}", f"--config.data.source={folder}"]) == 0
    found = annotations.read_annotations(workdir / "eval/predictions.json")
    assert [grounding.num_frames for grounding in found.values()] == [49, 40]
    helpers.edit_json(path := folder / "annos/test.json", lambda records: records.pop("decoded"))
    flags = (
        f"--annotations={path}",
        f"--videos={folder / 'videos'}",
        f"--json={tmp_path / 'a.json'}",
    )
    assert cli.main(["ground", f"--workdir={run}", *flags]) == 0
    assert annotations.read_annotations(tmp_path / "a.json")["gap.mp4"].num_frames == 49
