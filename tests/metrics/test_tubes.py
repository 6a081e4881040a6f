import dataclasses
import json

import hypothesis
import pytest
from flax import traverse_util

from omnistvg_jax import cli
from omnistvg_jax.metrics import tubes as tube_metrics
from tests import strategies
from tests.helpers import record

BOX, HALF, FAR = (0, 0, 10, 10), (0, 0, 10, 5), (50, 20, 60, 30)


@pytest.fixture
def score(tmp_path, capsys):
    def run(truth, guess, protocol="strict"):
        paths = [tmp_path / "truth.json", tmp_path / "guess.json"]
        for path, content in zip(paths, (truth, guess), strict=True):
            path.write_text(json.dumps({"v.mp4": content} if content else {}))
        assert cli.main(["score", *map(str, paths), "--protocol", protocol, "--json"]) == 0
        scores = json.loads(capsys.readouterr().out)["all"]
        return pytest.approx((scores["m_tIoU"], scores["m_vIoU"]), abs=1e-3)

    return run


@pytest.mark.parametrize("protocol", ["strict", "official"])
def test_every_reference_figure(shared, capsys, protocol):
    folder = shared / "golden" / "bostvg"
    files = [str(folder / name) for name in ("annotations.json", "predictions.json")]
    assert cli.main(["score", *files, "--protocol", protocol, "--json"]) == 0
    actual = traverse_util.flatten_dict(json.loads(capsys.readouterr().out))
    expected = json.loads((folder / "expected.json").read_text())[protocol]
    actual = {key: value for key, value in actual.items() if key[-1] != "word_accuracy"}
    assert actual == pytest.approx(traverse_util.flatten_dict(expected), abs=0.01)


def test_annotations_score_100_against_themselves_but_official_loses_a_frame(score):
    assert score(record(), record()) == (100, 100)
    assert score(record(), record(), "official") == (75, 75)


def test_a_shifted_span_and_a_half_box(score):
    assert score(record([[BOX] * 4]), record([[HALF] * 4], start=2)) == (100 / 3, 100 / 6)


def test_only_strict_charges_for_a_spare_tube(score):
    truth, guess = record([[BOX] * 4]), record([[BOX] * 4, [FAR] * 4])
    assert score(truth, guess) == (100, 50)
    assert score(truth, guess, "official") == (75, 75)


def test_only_strict_charges_for_an_identity_swap(score):
    truth = record([[BOX] * 4, [FAR] * 4])
    guess = record([[BOX, BOX, BOX, FAR], [FAR, FAR, FAR, BOX]])
    assert score(truth, guess) == (100, 75)
    assert score(truth, guess, "official") == (75, 75)


def test_a_video_with_no_prediction_scores_zero(score):
    assert score(record(), None) == (0, 0)


def named(objects, words, **fields):
    made = record([[box] * 4 for box in objects], **fields)
    for item, word in zip(made["bbox"], words, strict=True):
        item["position_id"] = word
    return made


@pytest.mark.parametrize(
    ("true_words", "guess", "expected"),
    [
        ((1, 4), named([FAR, BOX], (4, 1)), 100),
        ((1, 4), named([BOX, FAR], (4, 1)), 0),
        ((1, 4), named([BOX, FAR, HALF], (4, 4, 1)), 50),  # The spare tube is in no pair.
        ((1, 4), named([(0, 0, 10, 2), FAR], (4, 4)), 100),  # A vIoU of 0.2 is not above 0.2.
        ((1, 4), named([HALF, FAR], (4, 4), start=2), 100),  # Nor is a third of 0.5.
        ((1, 4), named([(30, 30, 40, 40)], (1,)), None),
        ((4, 4), named([BOX, FAR], (4, 1)), None),
    ],
)
def test_word_accuracy_judges_good_pairs_where_there_is_a_choice(
    tmp_path, capsys, true_words, guess, expected
):
    paths = tmp_path / "truth.json", tmp_path / "guess.json"
    for path, content in zip(paths, (named([BOX, FAR], true_words), guess), strict=True):
        path.write_text(json.dumps({"v.mp4": content}))
    assert cli.main(["score", *map(str, paths), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["all"]["word_accuracy"] == expected
    assert cli.main(["score", *map(str, paths)]) == 0
    header, row, *_ = map(str.split, capsys.readouterr().out.splitlines())
    assert (header[-1], row[-1]) == ("word_accuracy", "-" if expected is None else f"{expected}.00")


@hypothesis.given(strategies.annotations(), strategies.annotations())
def test_strict_scores_are_bounded_symmetric_and_blind_to_the_order_of_tubes(truth, guess):
    def scores(a, b):
        return tube_metrics.score({"v": a}, {"v": b}, "strict")["videos"]["v"]

    found = scores(truth, guess)
    assert 0 <= found["vIoU"] <= found["tIoU"] <= 100
    assert found["tIoU"] == scores(guess, truth)["tIoU"]
    turned = dataclasses.replace(guess, tubes=guess.tubes[::-1])
    assert scores(truth, turned)["vIoU"] == pytest.approx(found["vIoU"], abs=1e-3)
    assert scores(truth, truth) == {"tIoU": 100, "vIoU": 100}
