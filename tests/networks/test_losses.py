import dataclasses
import math

import jax
import numpy as np
import pytest

from omnistvg_jax import settings
from omnistvg_jax.core.arrays import Batch
from omnistvg_jax.networks.losses import spans
from omnistvg_jax.networks.losses.tubes import TubeLoss
from omnistvg_jax.networks.structs import Proposals, TubeInputs, TubeOutputs, TubeTargets
from omnistvg_jax.ops.matching import match_on_host

LEFT, RIGHT, SMALL = [0.25, 0.5, 0.2, 0.4], [0.75, 0.5, 0.2, 0.4], [0.25, 0.5, 0.2, 0.2]


def terms(predicted, truth, recipe="omnitube", proposals=None, **changes):
    """One video and layer: boxes [T, Q, 4] against [T, N, 4], with all logits zero."""
    predicted, truth = np.float32(predicted)[None, None], np.float32(truth)[None]
    frames, queries = predicted.shape[2:4]
    zeros = (np.zeros((1, 1, frames, *shape), np.float32) for shape in [(queries, 3), (2,), ()])
    targets = TubeTargets(
        truth, truth[..., 2] > 0, np.zeros((1, truth.shape[2]), int), np.array([[0, frames - 1]])
    )
    loss = dataclasses.replace(TubeLoss(**settings.load(recipe).loss), regions=None, **changes)
    inputs = TubeInputs(None, np.ones((1, frames), bool), None, None, None)
    compiled = jax.jit(loss, static_argnums=2)
    found = compiled(
        TubeOutputs(predicted, *zeros, proposals), Batch(inputs, targets), match_on_host, None
    )
    return {name: float(value[0]) for name, value in found.items()}


def test_the_papers_loss_by_hand():
    found = terms([[RIGHT, SMALL]], [[LEFT]])
    # IoU 1/2; one error of 0.2 in smooth L1; three sigmoids for a matched and a spare query.
    expected = {"giou": 6 * 0.5, "l1": 10 * 0.15, "class": 2 * 1.1 * 3 * math.log(2), "boundary": 0}
    assert found == pytest.approx(expected | {"inside": 2 * math.log(2)}, abs=1e-5)


def test_the_releases_loss_by_hand():
    found = terms([[RIGHT, SMALL]], [[LEFT]], "omnitube:release")
    expected = {"giou": 4 * 0.5, "l1": 5 * 0.2, "class": 1.1 * math.log(3), "boundary": 0}
    assert found == pytest.approx(expected | {"inside": 2 * math.log(2)}, abs=1e-5)


def test_only_tube_matching_charges_for_queries_that_trade_objects():
    predicted, truth = [[LEFT, RIGHT], [LEFT, RIGHT], [RIGHT, LEFT]], [[LEFT, RIGHT]] * 3
    assert terms(predicted, truth)["l1"] == 0
    assert terms(predicted, truth, matching="tube")["l1"] == pytest.approx(10 * 0.45 / 3)


def test_frames_where_an_object_is_absent_cost_no_box_loss():
    found = terms([[SMALL], [RIGHT]], [[LEFT], [[0, 0, 0, 0]]])
    assert found["giou"] == pytest.approx(6 * 0.5)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_boundary_loss_is_the_divergence_from_a_gaussian(reverse):
    gaussians = np.exp(-((np.arange(5)[:, None] - [1, 3]) ** 2) / 8)
    gaussians /= gaussians.sum(0)
    expected = (
        (0.2 * np.log(0.2 / gaussians)).sum() / 5
        if reverse
        else (gaussians * np.log(gaussians / 0.2)).sum()
    )
    logits = np.pad(np.zeros((1, 1, 5, 2)), [(0, 0), (0, 0), (0, 2), (0, 0)], constant_values=9)
    mask = np.arange(7)[None] < 5
    found = spans.boundary_loss(logits, np.array([[1, 3]]), mask, sigma=2, reverse=reverse)
    assert found[0] == pytest.approx(expected, rel=1e-4)


def test_the_cell_nearest_an_objects_centre_is_taught_to_propose_it():
    logits, boxes = np.full((1, 1, 2, 4), -30, np.float32), np.tile(RIGHT, (1, 1, 2, 4, 1))
    missed = terms([[LEFT]], [[LEFT]], proposals=Proposals(logits, boxes))
    logits[0, 0, 1, 1], boxes[0, 0, 1, 1] = 30, SMALL  # The cell at x 0.25, y 0.5.
    found = terms([[LEFT]], [[LEFT]], proposals=Proposals(logits, boxes))
    assert (missed["cell"], found["cell"]) == pytest.approx((2 * 30, 0), abs=1e-4)
    assert found["cell_box"] == pytest.approx(6 * 0.5 + 10 * 0.15)
