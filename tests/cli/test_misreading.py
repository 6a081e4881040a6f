"""The commands report input that they correct, drop or find suspicious."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest

from omnistvg_jax import cli
from omnistvg_jax.core import limits, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import feature_files
from omnistvg_jax.formats.grounding import Annotation, Grounding, Tube
from omnistvg_jax.metrics import tubes
from omnistvg_jax.pipelines.synthetic import events
from tests import helpers

BOXES = [[10, 10, 30, 40]] * 4


@pytest.mark.parametrize(
    ("guess", "message", "viou"),
    [
        (helpers.record([BOXES]), "", 100),
        (helpers.record([[[20, 20, 60, 80]] * 4], width=200, height=100), "are scaled", 100),
        (helpers.record([[[0.1, 0.2, 0.3, 0.8]] * 4]), "look normalised", 0),
        (helpers.record([BOXES], st_frame=4, end_frame=1), "span is inverted", 0),
        (helpers.record([BOXES], caption="A cat"), "another caption", 100),
        (helpers.record([BOXES], img_num=40), "40 frames", 100),
        (helpers.record([BOXES], st_frame=0), "0 was read as 1", 100),
        (helpers.record([BOXES], caption="A man feeds two dogs\ud83d"), "lone surrogate", 100),
    ],
)
def test_scoring_tubes(tmp_path, capsys, guess, message, viou):
    for name, record in {"truth": helpers.record([BOXES]), "guess": guess}.items():
        (tmp_path / name).write_text(json.dumps({"v": record}))
    assert cli.main(["score", str(tmp_path / "truth"), str(tmp_path / "guess"), "--json"]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed)["all"]["m_vIoU"] == viou
    assert message in said and bool(said) == bool(message)


@pytest.mark.parametrize(
    ("windows", "message"),
    [([[9, 2, 1]], "inverted"), ([[0.1, 0.5, 1]], "normalised"), ([[2, 9, 0], [1, 3, 1]], "best")],
)
def test_scoring_moments(tmp_path, capsys, windows, message):
    query = {"qid": 1, "query": "a", "vid": "v", "duration": 20, "relevant_windows": [[2, 9]]}
    truth = helpers.write_lines(tmp_path / "a.jsonl", [query])
    guess = helpers.write_lines(
        tmp_path / "b.jsonl", [{"qid": 1, "pred_relevant_windows": windows}]
    )
    assert cli.main(["score", str(truth), str(guess)]) == 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("protocol", tubes.PROTOCOLS)
def test_scoring_never_holds_all_pairs_of_all_frames(protocol):
    own = tuple(Tube(0, 0, np.tile([n, 0.0, n + 1, 9], (200, 1))) for n in range(150))
    truth = Annotation("a", 200, 10, 10, 201, 0, 200, own)
    tracemalloc.start()
    scores = tubes.score({"v": truth}, {"v": Grounding.from_event(truth)}, protocol)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores["all"]["m_vIoU"] >= 99 and peak < 8 * 200 * 150 * 150


@pytest.fixture
def report(capsys):
    def check(folder, *flags):
        status = cli.main(["check", str(folder), "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["errors"])
        return found

    return check


@pytest.mark.parametrize(
    ("key", "change", "kind", "message"),
    [
        ("a", {"segment": [9, 2]}, "errors", "must end after it starts"),
        ("a", {"segment": [900, 930], "img_num": None}, "errors", "ends before the 'segment'"),
        ("a", {"segments": [0, 9]}, "warnings", "did you mean 'segment'"),
        ("a", {"video": "../videos/test-00000.mp4"}, "warnings", "from outside"),
        ("a", {"caption": "a b c d e f g h \udc00"}, "warnings", "lone surrogate"),
        ("a" * 300, {"video": None}, "errors", "is missing"),
    ],
    ids=range(6),
)
def test_checking_tubes(source, report, key, change, kind, message):
    (source / "annos/._test.json").write_bytes(b"\0\5\x16\7\xff")

    def edit(content):
        content[key] = content.pop("test-00000.mp4") | {"video": "test-00000.mp4"} | change

    helpers.edit_json(source / "annos/test.json", edit)
    found = report(source)
    [entry] = found["errors"] + found["warnings"]
    assert found[kind] and message in entry["message"]
    command = ["prepare", "--config=omnitube:demo", f"--config.data.source={source}"]
    assert cli.main([*command, "--split=test", "--config.data.max_skipped=0.5"]) == 0


def _rewrite(folder, **change):
    [first, *others] = helpers.read_lines(folder / "train.jsonl")
    changed = {name: value for name, value in (first | change).items() if value is not None}
    helpers.write_lines(folder / "train.jsonl", [changed, *others])


def _spoil_features(folder):
    np.savez_compressed(path := folder / "clip_features/train-00000.npz", features=np.eye(50))
    path.write_bytes((whole := path.read_bytes())[:62] + b"\xff" * 20 + whole[82:])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "._train.jsonl").write_bytes(b"\0\5\x16\7\xff"), None),
        (lambda f: (f / "train.jsonl").write_text("\n"), "holds no record"),
        (lambda f: _rewrite(f, relevant_windows=None, relevant_window=[[0, 1]]), "did you mean"),
        (lambda f: _rewrite(f, relevant_windows=None), "no 'relevant_windows' to learn"),
        (lambda f: _rewrite(f, duration=1e12), "the limit is"),
        (lambda f: _rewrite(f, vid="v" * 300), "is missing"),
        (_spoil_features, "must be a .npz file"),
    ],
    ids=range(7),
)
def test_checking_moments(tmp_path, report, spoil, message):
    events.generate(tmp_path, {"train": 2})
    spoil(tmp_path)
    errors = [entry["message"] for entry in report(tmp_path, "--config=rgtr:demo")["errors"]]
    assert [message in error for error in errors] == [True] * bool(message)


def test_json_of_the_wrong_kind_is_named(tmp_path, report):
    for name in ("charades.json", "extractor.json", "config.json"):
        (tmp_path / name).write_text("[]")
    (tmp_path / "charades_sta_train.txt").write_text("V 0 1##a person")
    assert "must hold a JSON object" in report(tmp_path)["errors"][0]["message"]
    with pytest.raises(UserError, match="must hold a JSON object"):
        feature_files.read_extractor_info(tmp_path)
    assert cli.main(["eval", f"--workdir={tmp_path}"]) == 1


@pytest.mark.parametrize("last_member", [b"", gzip.compress(b" ")], ids=["one member", "two"])
def test_gzip_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, last_member):
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 2**24)
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(bytes(2**25), 1) + last_member)
    tracemalloc.start()
    with pytest.raises(UserError, match="the limit is 16,777,216"):
        storage.read_text(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
