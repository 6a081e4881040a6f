import json

import numpy as np
import pytest
from scipy.special import expit

from omnistvg_jax import Grounder, cli
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.models.calibration import Calibration, mean_iou
from tests import helpers


def overconfident(seed, videos=400):
    """Each tube is right with the chance expit(x), and has the score expit(2 x + 4)."""
    rng, truths, found = np.random.default_rng(seed), {}, {}
    boxes = [np.array([[10.0 * n, 0, 10 * n + 9, 9]]) for n in range(10)]
    for key in map(str, range(videos)):
        logits = rng.normal(-1.5, 1.5, 10)
        pairs = list(zip(boxes, logits, strict=True))
        right = tuple(Tube(0, 0, box) for box, x in pairs if rng.random() < expit(x))
        scored = tuple(Tube(0, 0, box, score=round(expit(2 * x + 4), 4)) for box, x in pairs)
        truths[key], found[key] = (Grounding("a", 100, 10, end=1, tubes=t) for t in (right, scored))
    return truths, found


def test_scores_become_chances_and_new_videos_get_the_right_number_of_tubes():
    fitted = Calibration.prior(1.0).fitted(*overconfident(0))
    assert [fitted.probability(expit(2 * x + 4)) for x in (-2, 0, 1)] == pytest.approx(
        expit([-2, 0, 1]), abs=0.04
    )
    truths, found = overconfident(1)
    objects = sum(len(truth.tubes) for truth in truths.values())
    assert sum(len(fitted(own).tubes) for own in found.values()) == pytest.approx(objects, rel=0.08)
    assert min(tube.score for own in found.values() for tube in fitted(own, 0.7).tubes) >= 0.7


def test_frames_in_which_the_object_is_out_of_view_are_no_misses():
    boxes = np.tile([0.0, 0, 9, 9], (4, 1))
    assert mean_iou(Tube(0, 0, boxes), Tube(0, 0, boxes * [[1], [0], [0], [0]])) == pytest.approx(1)


def test_unfitted_it_undoes_the_weight_of_no_object():
    assert (
        Calibration.prior(0.1).probability(10 / 11) == 0.5 == Calibration.prior(1).probability(0.5)
    )


@pytest.mark.slow
def test_a_run_and_its_export_keep_as_many_tubes_as_there_are_objects(shapes, tmp_path):
    """With no validation split, it is calibrated on the training videos."""
    fields = {"inference.keep_threshold": "auto", "data.val_fraction": 0}
    fields |= {"train.then_evaluate": False}
    workdir = tmp_path / "run"
    assert cli.main(helpers.train_command(shapes, workdir, **fields)) == 0
    assert cli.main(["eval", f"--workdir={workdir}", "--split=train"]) == 0
    found = json.loads((workdir / "eval/predictions.json").read_text())
    truths = json.loads((shapes / "annos/train.json").read_text())
    kept, objects = (sum(len(own[key]["bbox"]) for key in found) for own in (found, truths))
    assert kept == pytest.approx(objects, abs=1)
    assert cli.main(["export", f"--workdir={workdir}", str(tmp_path / "export")]) == 0
    key = max(found, key=lambda key: len(found[key]["bbox"]))
    result = Grounder.load(tmp_path / "export").ground(
        shapes / "videos" / key, truths[key]["caption"]
    )
    scores = [tube["score"] for tube in found[key]["bbox"]]
    assert [one.score for one in result.objects] == pytest.approx(scores, abs=1e-3)
