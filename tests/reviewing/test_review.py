"""Reviewing a folder, with models that see coloured squares."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax import Library, cli, review
from omnistvg_jax.media import stillness
from omnistvg_jax.media.video import Video
from omnistvg_jax.reviewing import results, stretches
from omnistvg_jax.reviewing.checking import StretchChecker
from tests import footage, helpers, painted
from tests.footage import moving, still

RED, BLUE = "a red square", "a blue square"


@pytest.fixture
def detected(monkeypatch):
    helpers.spy(monkeypatch, painted.Detector, "_patches", calls := [])
    return calls


def run(folder, *sentences, **options):
    return review(Library(folder, verifier="painted"), sentences, folder.parent / "out", **options)


def spans(done):
    return [(round(event.start_seconds), round(event.end_seconds)) for event in done.events]


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_the_command_lists_every_event_and_every_video(folder, tmp_path, capsys):
    words = "review", folder, RED, BLUE, "--verifier=painted", "--out", (out := tmp_path / "out")
    assert cli.main(list(map(str, words))) == 0
    events = table(out / "events.csv")
    assert [tuple(row.values())[:5] for row in events] == [
        ("'=day<b>.mp4", "0:00:00", "0:00:04", BLUE, "yes"),
        ("room 1/night.mp4", "0:00:40", "0:00:45", RED, "yes"),
        ("room 1/night.mp4", "0:01:14", "0:01:18", RED, "yes"),
    ]
    assert [Video.open(out / row["clip"]).duration for row in events] == [4, 3 + 4 + 3, 3 + 3 + 3]
    reason = "broken.mp4 cannot be read: it is not a video, or it is damaged."
    assert [tuple(row.values()) for row in table(out / "videos.csv")] == [
        ("'=day<b>.mp4", "checked", "1", "0", "0:00:04", ""),
        ("broken.mp4", "skipped", "", "", "", reason),
        ("room 1/night.mp4", "checked", "2", "0", "0:01:37", ""),
    ]
    assert "Skipped: 1. Events: 3, of which 0 unsure." in capsys.readouterr().out
    assert str(tmp_path) not in (out / "review.html").read_text()


def test_quiet_footage_costs_one_detection_and_is_said_to_have_no_event(tmp_path, detected):
    footage.write(tmp_path / "videos/a.mp4", still(200, blue=(8, 8)))
    [video] = run(tmp_path / "videos", RED).videos
    assert (video.status, video.seconds, video.events, len(detected)) == ("checked", 200, (), 1)


def test_an_event_is_one_row_across_stretches_and_a_still_picture(tmp_path):
    frames = still(12) + moving(25, "red") + still(100, red=(8, 8))
    footage.write(tmp_path / "videos/a.mp4", frames)
    done = run(tmp_path / "videos", RED)
    assert spans(done) == [(12, 137)]
    assert Video.open(done.events[0].clip).duration == 3 + 60 + 3


def test_movement_that_no_clip_would_show_is_a_new_event(tmp_path):
    footage.write(tmp_path / "videos/a.mp4", still(80, red=(8, 8)) + moving(3, "red"))
    assert spans(run(tmp_path / "videos", RED)) == [(0, 78), (78, 83)]


def test_thorough_finds_what_the_index_does_not_point_to(tmp_path, monkeypatch):
    frames = moving(3, "blue") + moving(3, "red") + moving(8, "blue")
    footage.write(tmp_path / "videos/a.mp4", frames)
    monkeypatch.setattr(footage.Scorer, "logits", lambda _, features, text: features.sum(-1) * 0)
    assert spans(run(tmp_path / "videos", RED)) == []
    assert spans(run(tmp_path / "videos", RED, thorough=True)) == [(3, 6)]


def test_a_stopped_review_goes_on_and_a_finished_one_does_nothing(folder, monkeypatch):
    checked = []

    def stopping(checker, stretch, sentence, check=StretchChecker.check):
        checked.append(stretch)
        if len(checked) == 4:
            raise KeyboardInterrupt
        return check(checker, stretch, sentence)

    monkeypatch.setattr(StretchChecker, "check", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(folder, RED)
    first = run(folder, RED)
    assert spans(first) == [(40, 44), (74, 77)]
    assert (len(checked), len(set(checked))) == (7, 6)
    written = first.events[0].clip.stat().st_mtime_ns
    assert run(folder, RED, f" {RED} ") == first and len(checked) == 7
    assert first.events[0].clip.stat().st_mtime_ns == written


def test_the_clips_of_an_earlier_review_are_moved_aside(folder):
    run(folder, RED, margin=0)
    [event] = run(folder, BLUE).events
    assert list(event.clip.parent.glob("*.mp4")) == [event.clip]
    assert len(list(event.clip.parent.glob("*.bak"))) == 2


def test_a_clip_among_the_videos_is_skipped_and_says_why(folder):
    shutil.copy(run(folder, BLUE).events[0].clip, folder / "copy.mp4")
    reasons = {video.video: video.skipped for video in run(folder, BLUE).videos}
    assert reasons["copy.mp4"] == "It was made from =day<b>.mp4."


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent", RED, "--out=out"], "is not a folder"),
        (["videos", RED, " ", "--out=out"], "Sentence 2"),
        (["videos", "nobody falls", "--out=out"], "Ask for the opposite"),
        (["videos", RED, "--out=videos/out"], "must be outside"),
        (["videos", RED, "--out=file"], "is not a folder"),
        (["clips", RED, "--out=."], "clips would be written into"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    for name in ("videos", "clips"):
        (tmp_path / name).mkdir()
    (tmp_path / "file").touch()
    assert cli.main(["review", *words]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_small_movement_ends_a_still_run_but_noise_and_a_clock_do_not():
    rng = np.random.default_rng(0)
    room = rng.integers(20, 200, (*stillness.SIZE, 3))
    frames = (room + rng.integers(-3, 4, (9, *room.shape))).astype(np.uint8)
    frames[::2, 1:3, 2:8] = 255
    frames[6:, 30:32, 30:32] += 40
    assert list(stillness.still_runs(frames)) == [range(6), range(6, 9)]


@given(st.lists(st.integers(1, 400), min_size=1, max_size=8), st.sampled_from([0.25, 1, 30]))
def test_stretches_cover_every_row_once_and_no_still_one_holds_a_change(lengths, step):
    edges = np.cumsum([0, *lengths]).tolist()
    found = list(stretches.divide(map(range, edges, edges[1:]), np.arange(edges[-1] + 1) * step))
    assert [row for one in found for row in range(one.start, one.stop)] == list(range(edges[-1]))
    assert not any(s.start <= edge <= s.stop for s in found if s.is_still for edge in edges[1:-1])


def test_times_are_rounded_outwards():
    assert results.Event("", 3599.9, 36061.2, "", 1, "", None).times == ("0:59:59", "10:01:02")
