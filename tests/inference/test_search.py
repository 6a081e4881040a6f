"""Searching a folder, with a model that sees only how red a picture is."""

import csv
import itertools
import json
import os
import shutil

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistvg_jax import Library, UserError, cli
from omnistvg_jax.media import ffmpeg
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.zero_shot import spans
from omnistvg_jax.pretrained import scorer, verifier
from tests import helpers, videos


@pytest.fixture(autouse=True)
def embedded(monkeypatch):
    monkeypatch.setattr(scorer, "Scorer", helpers.Redness)
    monkeypatch.setattr(verifier, "load", lambda source: None)
    helpers.spy(monkeypatch, helpers.Redness, "embed", calls := [])
    return calls


def write(path, *reds):
    """A second for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = (np.full((32, 64, 3), (red, 0, 0), np.uint8) for red in np.repeat(reds, 10))
    return videos.write(path, frames)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "videos/a.mp4", 0, 200, 200, 0, 0, 150, 0, 0)
    write(tmp_path / "videos/day 2/a.MKV", 0, 0, 250)
    return tmp_path / "videos"


def found(library, folder, top=3):
    hits = library.search("red", top)
    return [(str(h.video.relative_to(folder)), h.start_seconds, h.end_seconds) for h in hits]


BEST = [("day 2/a.MKV", 2, 3), ("a.mp4", 1, 3), ("a.mp4", 5, 6)]


def test_a_second_search_decodes_nothing_and_the_folder_is_left_alone(folder, monkeypatch):
    (folder / "bad.mp4").write_bytes(b"no video")
    before = sorted(folder.rglob("*"))
    assert found(library := Library(folder), folder) == BEST
    monkeypatch.setattr(ffmpeg, "read", None)
    assert found(library, folder) == found(Library(folder), folder) == BEST
    assert sorted(folder.rglob("*")) == before


def test_only_what_is_new_or_changed_is_indexed_and_what_is_gone_is_forgotten(
    folder, tmp_path, embedded
):
    library = Library(folder, index=(index := tmp_path / "index"))
    found(library, folder)
    found(Library(folder, index=index, fps=0.5), folder)
    embedded.clear()
    write(folder / "new.mp4", 255)
    write(folder / "day 2/a.MKV", 230, 0)
    assert found(library, folder, 2) == [("new.mp4", 0, 1), ("day 2/a.MKV", 0, 1)]
    assert len(embedded) == 3
    (folder / "a.mp4").unlink()
    assert "a.mp4" not in {name for name, *_ in found(library, folder, 10)}
    assert len(list(index.glob("*/*"))) == 2
    moved = folder.rename(tmp_path / "moved")
    assert found(Library(moved, index=index), moved, 1) and len(embedded) == 3
    assert found(Library(moved, index=index, scorer="another"), moved, 1) and len(embedded) == 6


def test_a_stopped_indexing_resumes_within_a_video(folder, monkeypatch, embedded):
    def stopping(model, picture, embed=helpers.Redness.embed):
        if len(embedded) == 5:
            raise KeyboardInterrupt
        return embed(model, picture)

    with monkeypatch.context() as patch:
        patch.setattr(helpers.Redness, "embed", stopping)
        assert cli.main(["search", str(folder), "red"]) == 130
    assert found(Library(folder), folder) == BEST and len(embedded) == 11


def test_bad_files_are_named_each_time_and_a_damaged_entry_is_made_again(
    folder, tmp_path, warnings
):
    (folder / "empty.mov").touch()
    (folder / "dead.mp4").symlink_to(tmp_path / "absent")
    (folder / "._a.mp4").touch()
    (folder / "loop").symlink_to(folder)
    for _ in range(2):
        assert found(Library(folder, index=tmp_path / "index"), folder) == BEST
        entry = max(tmp_path.glob("index/*/*.npz"), key=lambda path: path.stat().st_size)
        entry.write_bytes(entry.read_bytes()[:100])
    assert [("dead.mp4" in w, "empty.mov" in w) for w in warnings()] == [(1, 0), (0, 1)] * 2


def test_the_command_prints_json_and_writes_a_table_and_clips(folder, tmp_path, capsys):
    sentence = '=HYPERLINK("x"), a red café'
    flags = "--top=3", "--json", f"--csv={tmp_path / 'a.csv'}", f"--clip={tmp_path / 'clips'}"
    assert cli.main(["search", str(folder), sentence, *flags]) == 0
    hits = json.loads(capsys.readouterr().out)
    assert [(h["video"], h["start_seconds"], h["end_seconds"]) for h in hits] == [
        (str(folder / name), *span) for name, *span in BEST
    ]
    assert 1 > hits[0]["score"] > hits[1]["score"] > hits[2]["score"] > 0
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["phrase"], row["frame"]) for row in rows] == [
        ("'" + sentence, frame) for frame in ("20", "10", "50")
    ]
    clips = sorted(tmp_path.glob("clips/*"))
    assert [Video.open(path).num_frames for path in clips] == [20 + 10, 10 + 20 + 30, 30 + 10 + 20]
    assert cli.main(["search", str(folder), "red", "--top=1"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[-3:-1] == ["2.00", "3.00"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent", "red"], "is not a folder"),
        (["other", "red"], "There is no video"),
        (["videos", " "], "sentence is empty"),
        (["videos", "red", "--index=videos/index"], "must be outside"),
        (["videos", "red", "--index=other"], "is no index"),
        (["videos", "red", "--index=taken"], "give each folder its own"),
        (["videos", "red", "--index=newer"], "format version 2"),
        (["videos", "red", "--clip=videos/a.mp4"], "is not a folder"),
        (["videos", "red", "--csv=other"], "not a file"),
        (["videos", "red", "--top=1", "--csv=videos/a.mp4"], "is an input"),
        (["videos", "red", "--csv=videos/a.mp4/b.csv"], "is not a folder"),
        (["videos", "red", "--csv=new", "--coco=new"], "inside another output"),
    ],
)
def test_bad_input_is_refused_before_any_indexing(
    folder, monkeypatch, capsys, embedded, words, message
):
    monkeypatch.chdir(root := folder.parent)
    for name, version in ("taken", 1), ("newer", 2):
        (root / name).mkdir()
        header = {"format_version": version, "folder": str(root)}
        (root / name / "index.json").write_text(json.dumps(header))
    (root / "other").mkdir()
    shutil.copy(root / "taken/index.json", root / "other/notes.json")
    assert cli.main(["search", *words]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not embedded


@given(st.lists(st.integers(-8, 8), min_size=1, max_size=40), st.integers(0, 10))
def test_moments_come_best_first_and_never_overlap(scores, reach):
    moments = list(spans.peak_spans(np.array(scores, float), reach))
    heights, covered = [h for _, h in moments], list(itertools.chain(*(m for m, _ in moments)))
    assert heights == sorted(heights, reverse=True) and heights[0] == max(scores)
    assert len(covered) == len(set(covered))
    assert all(max(scores[m.start : m.stop]) == height for m, height in moments)


def test_a_brief_action_stands_out_of_a_long_noisy_video():
    scores = np.random.default_rng(0).normal(0, 0.5, 2000)
    scores[700:706] += 6
    assert spans.action_spans(range(2000), scores, 2) == [range(700, 706)]
    assert next(spans.peak_spans(scores, 30))[0] == range(700, 706)


def test_a_flicker_does_not_part_an_action_but_a_pause_does():
    scores = np.repeat([0, 6, 0, 6, 0, 6, 0], [40, 20, 1, 20, 3, 20, 40])
    assert spans.action_spans(range(144), scores, 2) == [range(40, 81), range(84, 104)]


def test_clips_in_the_folder_are_not_searched_while_their_video_is_there(folder):
    assert cli.main(["search", str(folder), "red", "--top=3", f"--clip={folder / 'clips'}"]) == 0
    assert found(Library(folder), folder) == found(Library(folder), folder) == BEST
    assert len(found(Library(folder / "clips"), folder)) == 3
    shutil.rmtree(folder / "day 2")
    assert found(Library(folder), folder)[0][0].startswith("clips/1_")


def test_other_containers_are_searched_and_a_systems_previews_are_not(folder, ffmpeg, warnings):
    bright = write(folder / "@eaDir/a.mp4/SYNOPHOTO_FILM_M.mp4", 255)
    write(folder / "$RECYCLE.BIN/b.mp4", 255)
    for name in ("camera.mxf", "disc.VOB"):
        ffmpeg("-i", bright, "-c:v", "mpeg2video", "-r", 25, folder / name)
    (folder / "night.xyz9").write_bytes(bytes(2**21))
    names = {name for name, *_ in found(Library(folder), folder, 99)}
    assert names == {"a.mp4", "day 2/a.MKV", "camera.mxf", "disc.VOB"}
    assert "night.xyz9" in warnings()[0]


def test_a_disk_that_is_away_and_a_moved_video_are_not_indexed_again(folder, tmp_path, embedded):
    (folder / "disk").symlink_to(disk := (folder / "day 2").rename(tmp_path / "disk"))
    found(Library(folder), folder)
    embedded.clear()
    away = disk.rename(tmp_path / "away")
    assert found(Library(folder), folder, 1)[0][0] == "a.mp4"
    away.rename(disk)
    (folder / "a.mp4").rename(folder / "b.mp4")
    assert [name for name, *_ in found(Library(folder), folder, 2)] == ["disk/a.MKV", "b.mp4"]
    assert not embedded


def test_a_lack_of_memory_is_not_remembered_as_damage(folder, monkeypatch, capsys):
    class Starved:
        def __init__(self, packet):
            self.packet = packet

        def __getattr__(self, name):
            return getattr(self.packet, name)

        def decode(self):
            raise av.error.MemoryError(12, "Cannot allocate memory")

    with monkeypatch.context() as patch:
        packets = ffmpeg.Reader.packets
        patch.setattr(ffmpeg.Reader, "packets", lambda reader: map(Starved, packets(reader)))
        patch.setattr(ffmpeg.Reader, "clock_may_jump", False)
        assert cli.main(["search", str(folder), "red"]) == 1
    assert "not enough memory" in capsys.readouterr().err
    assert found(Library(folder), folder) == BEST


def test_damaged_weights_are_not_remembered_as_damage_of_the_videos(folder, monkeypatch):
    def refuse(model, picture):
        raise UserError("The weights are damaged.")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="weights are damaged"):
        patch.setattr(helpers.Redness, "embed", refuse)
        found(Library(folder), folder)
    assert found(Library(folder), folder) == BEST


def test_a_damaged_index_is_rebuilt_and_a_read_only_one_is_searched(folder, tmp_path, monkeypatch):
    found(Library(folder, index=(index := tmp_path / "index")), folder)
    rng = np.random.default_rng(0)
    for header in ("", "{}", "[") * 10:
        (index / "index.json").write_text(header)
        for path in index.glob("*/*.npz"):
            content = bytearray(path.read_bytes())
            content[rng.integers(len(content))] ^= 1 << rng.integers(8)
            path.write_bytes(content)
        assert found(Library(folder, index=index), folder) == BEST
    write(folder / "new.mp4", 255)
    before = {path: path.stat().st_mtime_ns for path in index.rglob("*") if path.is_file()}
    monkeypatch.setattr(os, "access", lambda path, _: not str(path).startswith(str(index)))
    assert found(Library(folder, index=index), folder, 1) == [("new.mp4", 0, 1)]
    assert {path: path.stat().st_mtime_ns for path in index.rglob("*") if path.is_file()} == before


def test_a_second_searchs_clips_do_not_mix_with_the_firsts(folder, tmp_path):
    for top in (3, 1):
        assert cli.main(["search", str(folder), "red", f"--top={top}", f"--clip={tmp_path}"]) == 0
    assert (len(list(tmp_path.glob("*.mp4"))), len(list(tmp_path.glob("*.bak")))) == (1, 2)
