"""An interrupted command resumes, and reuses only the results of identical work."""

import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest

from omnistvg_jax import cli
from omnistvg_jax.cli import ground
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import annotations, feature_files
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.media import ffmpeg, mp4, sampling
from omnistvg_jax.models.engine import Engine
from omnistvg_jax.models.omnitube import decoding
from tests import helpers, videos


class RedFinder(Engine):
    """Boxes what is red. With `signals`, it sends itself the signal that a sentence names."""

    NAME = "Red."

    def __init__(self, name="red", signals=False):
        self.name, self.signals, self.asked = name, signals, []

    def identity(self):
        return self.name

    def check_sentence(self, sentence, options):
        pass

    def encode_video(self, video, max_frames):
        return sampling.sample(video, lambda v: np.arange(v.num_frames))

    def predict(self, encoded, sentence, options):
        if self.signals and sentence == "SIGKILL":  # The disk as that signal would leave it.
            shutil.copytree("annos", "killed")
        elif self.signals and sentence.startswith("SIG"):
            signal.raise_signal(getattr(signal, sentence))
        self.asked.append(sentence)
        boxes = np.array(list(map(videos.red_box, encoded.per_frame.read())))
        return Grounding(sentence, end=len(boxes), tubes=(Tube(0, 0, boxes),))


@pytest.fixture
def label(tmp_path, monkeypatch):
    """Runs `ground --annotations` with an engine, and returns the sentences that it was asked."""
    (tmp_path / "videos").mkdir()
    for name in "abcd":
        videos.write(tmp_path / f"videos/{name}.mp4", map(videos.picture, range(0, 40, 2)))
    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def run(records, engine=None, status=0):
        if isinstance(records, str):
            records = {f"{n}.mp4": {"caption": c} for n, c in zip("abcd", records.split())}  # noqa: B905
        (tmp_path / "captions.json").write_text(json.dumps(records))
        engine = engine or RedFinder()
        monkeypatch.setattr(ground, "load", lambda _: Runner(engine))
        flags = "--annotations=captions.json", "--videos=videos", "--json=annos/train.json"
        assert cli.main(["ground", *flags]) == status
        return engine.asked

    return run


def test_labelling_resumes_after_sigterm(label, tmp_path):
    label("one two SIGTERM four", RedFinder(signals=True), 143)
    assert list(annotations.read_annotations(tmp_path / "annos/train.json")) == ["a.mp4", "b.mp4"]
    assert cli.main(["check", "."]) == 0
    assert label("one two SIGTERM four") == ["SIGTERM", "four"]
    assert len(annotations.read_annotations(tmp_path / "annos/train.json")) == 4
    assert [path.name for path in (tmp_path / "annos").iterdir()] == ["train.json"]


def test_labelling_resumes_after_sigkill(label, tmp_path):
    label("one SIGKILL three", RedFinder(signals=True))
    shutil.rmtree(tmp_path / "annos")
    (tmp_path / "killed").rename(tmp_path / "annos")
    assert label("one SIGKILL three") == ["SIGKILL", "three"]


def test_another_sentence_video_or_engine_is_other_work(label, tmp_path):
    label("one two three SIGINT", RedFinder(signals=True), 130)
    videos.write(tmp_path / "videos/b.mp4", [videos.picture()])
    assert label("1 two three SIGINT", RedFinder(signals=True), 130) == ["1", "two"]
    assert len(label("1 two three SIGINT", RedFinder("other"))) == 4


def test_corrected_labels_and_whole_results_outlive_a_new_job(label, tmp_path):
    label("one two")
    helpers.edit_json(path := tmp_path / "annos/train.json", lambda c: c["a.mp4"].update(fps=9))
    label("one two")
    assert json.loads((tmp_path / "annos/train.json.1.bak").read_text())["a.mp4"]["fps"] == 9
    whole = path.read_bytes()
    label("1 SIGTERM", RedFinder(signals=True), 143)
    assert (tmp_path / "annos/train.json.2.bak").read_bytes() == whole


def test_a_records_video_and_segment_are_followed(label, tmp_path):
    label({"x#2": {"caption": "red", "video": "a.mp4", "segment": [5, 8], "img_num": 3}})
    [found] = annotations.read_annotations(tmp_path / "annos/train.json").values()
    assert (found.video, found.segment, found.num_frames, found.end) == ("a.mp4", (5, 8), 3, 3)
    assert found.tubes[0].boxes_xyxy[:, 0].tolist() == [10, 12, 14]
    assert cli.main(["check", "."]) == 0


def test_half_a_line_in_a_journal_costs_only_that_line(tmp_path):
    journal = Journal(path := tmp_path / "journal")
    journal.add("a", [1])
    journal.add("b", [[2]])
    path.write_bytes(path.read_bytes()[:-2])
    Journal(path).add("c", 3)
    assert list(map(Journal(path).get, "abc")) == [[1], None, 3]


def stop_at(monkeypatch, owner, name, count):
    """Interrupts that call of a function. Returns the list of its calls."""
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        if len(calls) == count:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_evaluating_resumes_with_the_same_weights_only(run, tmp_path, monkeypatch):
    workdir = shutil.copytree(run, tmp_path / "run")
    expected = (workdir / "eval/predictions.json").read_text()
    calls = stop_at(monkeypatch, decoding.TubePostprocessor, "__call__", 6)
    command = ["eval", f"--workdir={workdir}"]
    assert cli.main(command) == 130
    assert cli.main([*command, "--config.inference.use_ema=false"]) == 0 and len(calls) == 6 + 8
    assert cli.main(command) == 0 and len(calls) == 6 + 8 + 3
    assert (workdir / "eval/predictions.json").read_text() == expected


def test_generating_and_checking_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert cli.main(["generate", str(whole := tmp_path / "whole"), "--videos=2"]) == 0
    written = stop_at(monkeypatch, mp4, "write", 4)
    command = ["generate", str(folder := tmp_path / "resumed"), "--videos=2"]
    assert (cli.main(command), cli.main(command), len(written)) == (130, 0, 5)
    assert (folder / "annos/test.json").read_text() == (whole / "annos/test.json").read_text()
    opened = stop_at(monkeypatch, ffmpeg, "read", 3 * 3 + 1)  # Each video is opened three times.
    assert [cli.main(["check", str(folder)]) for _ in range(2)] == [130, 0]
    assert len(opened) == 3 * 4 + 1


def with_small_files(limit, command, capsys):
    """Runs a command that cannot write more than `limit` bytes to a file, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        status = cli.main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    error = capsys.readouterr().err
    assert status == 1 and "Traceback" not in error, error
    return error


def test_preparing_resumes_after_a_full_disk(shapes, tmp_path, monkeypatch, capsys):
    fields = helpers.flags(data__source=shapes, data__prepared_dir=tmp_path)
    command = ["prepare", "--config=omnitube:demo", "--split=test", *fields]
    assert "Cannot prepare the data in" in with_small_files(40_000, command, capsys)
    opened = stop_at(monkeypatch, ffmpeg, "read", 0)
    assert cli.main(command) == 0 and len(opened) < 3 * 8


def test_converting_resumes_after_a_full_disk(shapes, tmp_path, capsys):
    (tmp_path / "s.csv").write_text("video,sentence\ntest-00000.mp4,a ball")
    (tmp_path / "test-00000.txt").write_text("1,1,0,0,5,5")
    flags = f"--videos={shapes / 'videos'}", f"--tracks={tmp_path}"
    command = ["convert", str(tmp_path / "s.csv"), str(tmp_path / "set"), *flags]
    assert "test-00000.mp4" in with_small_files(500, command, capsys)
    assert cli.main(command) == 0 == cli.main(["check", str(tmp_path / "set")])


@pytest.mark.parametrize("stamped", [True, False], ids=["new", "as the first release wrote"])
def test_features_notice_a_replaced_video(clip, tmp_path, stamped):
    (folder := tmp_path / "videos").mkdir()
    path = videos.write(folder / "a.mp4", [videos.picture()] * 60)
    command, target = (
        ["features", str(folder), str(tmp_path), f"--model={clip}"],
        tmp_path / "a.npz",
    )
    assert cli.main(command) == 0
    if not stamped:
        feature_files.write(target, features=feature_files.read(target, "features"))
    before = target.stat().st_mtime_ns
    assert cli.main(command) == 0 and target.stat().st_mtime_ns == before
    videos.replace_keeping_date(
        path, videos.write(tmp_path / "b.mp4", [videos.picture()] * 20).read_bytes()
    )
    assert cli.main(command) == 0 and len(feature_files.read(target, "features")) == 2
    videos.replace_keeping_date(path, b"no video")
    assert cli.main(command) == 1 and not target.exists()


def test_prepared_data_notices_a_video_of_the_same_size_and_date(config, tmp_path):
    (tmp_path / "videos").mkdir()
    left, right = (
        videos.write(tmp_path / "videos/a.avi", [videos.picture(x)] * 20, "rawvideo").read_bytes()
        for x in (8, 40)
    )
    assert len(left) == len(right)
    (tmp_path / "annos").mkdir()
    record = helpers.record(width=64, height=32)
    (tmp_path / "annos/train.json").write_text(json.dumps({"a.avi": record}))
    config.data.source = str(tmp_path)
    first = helpers.open_split(config, "train").records[0]["frames"][0]
    videos.replace_keeping_date(tmp_path / "videos/a.avi", left)
    assert helpers.open_split(config, "train").records[0]["frames"][0] != first
