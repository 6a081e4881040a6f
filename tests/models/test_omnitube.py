import functools

import jax
import numpy as np
import pytest

from omnistvg_jax import settings, tasks
from omnistvg_jax.models.base import fake_batch
from omnistvg_jax.networks.omnitube import queries
from omnistvg_jax.networks.omnitube.encoder import Tokens
from omnistvg_jax.networks.structs import Proposals
from omnistvg_jax.ops import cells
from omnistvg_jax.ops.matching import match_on_host
from tests import helpers


def build(config):
    model = tasks.for_config(config).model
    return model, model.shapes


@pytest.mark.parametrize(
    ("anchors", "decoder"),
    [pytest.param("learned", "regions", marks=pytest.mark.slow), ("text", "boundaries")],
)
def test_padded_frames_words_objects_and_videos_change_no_output_and_no_loss(anchors, decoder):
    swin = {"model__motion__depths": "2,", "model__motion__window": "4,2,2"}
    model, shapes = build(
        helpers.tiny_config(model__anchors=anchors, model__temporal_decoder=decoder, **swin)
    )
    params, rng = helpers.noise_like(shapes), np.random.default_rng(0)
    padded = fake_batch(model, rng, 2, 9)  # Its noise stays in what is masked.
    padded.inputs.frame_mask[0, 3:] = padded.inputs.token_mask[0, 7:] = False
    padded.targets.span[0] = 1, 2
    padded.targets.box_mask[0] = False
    padded.targets.box_mask[0, 1:3, :2] = True
    padded.targets.boxes_cxcywh[0, :, 2:] = np.nan

    first = jax.tree.map(lambda x: x[:1], padded)
    inputs, targets = first.inputs, first.targets
    alone = first.replace(
        inputs=inputs.replace(
            frames=inputs.frames[:, :3],
            frame_mask=inputs.frame_mask[:, :3],
            tokens=inputs.tokens[:, :7],
            token_mask=inputs.token_mask[:, :7],
            token_words=inputs.token_words[:, :7],
        ),
        targets=targets.replace(
            boxes_cxcywh=targets.boxes_cxcywh[:, :3, :2],
            box_mask=targets.box_mask[:, :3, :2],
            classes=targets.classes[:, :2],
        ),
    )

    @jax.jit
    def run(params, batch):
        outputs = jax.tree.map(lambda x: x[0, :3], model.infer(params, batch.inputs))
        terms = model.loss(params, batch, jax.random.key(0), match_on_host, None)
        return outputs, jax.tree.map(lambda x: x[0], terms)

    close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5, equal_nan=False)
    jax.tree.map(close, run(params, padded), run(params, alone))


@pytest.mark.slow
def test_bfloat16_compute_keeps_float32_parameters_and_stays_near_float32():
    outputs = {}
    for dtype in ("float32", "bfloat16"):
        config = helpers.tiny_config(model__dtype=dtype, model__anchors="learned", model__top_m=999)
        model, shapes = build(config)
        inputs = fake_batch(model, np.random.default_rng(0), 1, 4).inputs
        outputs[dtype] = jax.jit(model.infer)(helpers.noise_like(shapes), inputs)
        assert {x.dtype.name for x in jax.tree.leaves((shapes, outputs[dtype]))} == {"float32"}
    error = np.abs(outputs["bfloat16"].boxes_cxcywh - outputs["float32"].boxes_cxcywh).max()
    assert 0 < error < 0.02


@pytest.mark.parametrize(
    ("switch", "changed"),
    [
        ("spatial_query_generation", "spatial_query"),
        ("temporal_query_generation", "temporal_query"),
        ("spatial_attention", "spatial_decoder/layer_0/spatial/"),
        ("spatial_temporal_attention", "spatial_decoder/layer_0/temporal/"),
        ("temporal_attention", "temporal_decoder/layer_0/temporal/"),
        ("use_motion", "motion"),
    ],
)
def test_an_ablation_changes_its_own_parameters_only(switch, changed):
    _, full = build(helpers.tiny_config())
    _, ablated = build(settings.override(helpers.tiny_config(), {f"model.{switch}": "false"}))
    difference = full.keys() ^ ablated.keys()
    assert difference and all(changed in path for path in difference)


def test_queries_pool_the_real_tokens_most_like_the_text():
    visual = np.float32([[[[9, 1], [0, 5]], [[1, 0], [-1, 0]], [[7, 0], [7, 0]]]])
    text = np.broadcast_to(np.float32([[1, 0], [0, 99]]), (1, 3, 2, 2))
    pooled = queries.pool_by_text(
        Tokens(visual, None, np.ones((1, 1, 2), bool)),
        Tokens(text, None, np.array([[[True, False]]])),
        np.array([[True, True, False]]),
        top_m=2,
    )
    np.testing.assert_allclose(pooled, [[5, 0.5]])


def test_a_text_anchor_follows_one_object_however_the_cells_are_ranked():
    rng = np.random.default_rng(0)
    ranks = np.stack([rng.permutation(4) for _ in range(6)])
    centres = rng.random((4, 2))[ranks] + 0.01 * np.arange(6)[:, None, None]
    order = jax.jit(queries.link_cells_over_time)(centres[None], np.eye(4)[ranks][None])[0]
    np.testing.assert_array_equal(np.take_along_axis(ranks, order, 1), np.tile(ranks[0], (6, 1)))


def test_each_object_draws_one_learned_anchor_which_sees_its_box_and_features():
    objects = [2 * 6 + 1, 2 * 6 + 2, 5 * 6 + 5]  # Two neighbours, and one in a corner.
    scores = np.full(36, -8, np.float32)
    scores[objects] = 4
    boxes = np.concatenate([cells.centres(6, 6), np.full((36, 2), 0.1)], -1)
    proposals = Proposals(scores.reshape(1, 1, 6, 6), boxes.reshape(1, 1, 6, 6, 4))
    anchors, _ = queries.LearnedAnchors(6).init_with_output(jax.random.key(0))
    moved, seen = jax.jit(queries.assign_anchors_to_cells)(
        anchors, proposals, np.eye(36)[None, None]
    )
    taken = seen[0, 0].argmax(-1).tolist()
    assert len(set(taken)) == 6 and set(objects) < set(taken)
    np.testing.assert_allclose(moved[0, 0], boxes[taken], atol=1e-6)
    distances = np.linalg.norm(anchors[:, :2] - boxes[objects[-1], :2], axis=-1)
    assert taken[distances.argmin()] == objects[-1]


def test_learned_anchors_point_even_where_there_are_fewer_cells_than_queries():
    boxes = np.float32([[0.1, 0.2, 0.1, 0.1], [0.5, 0.2, 0.1, 0.1]])
    proposals = Proposals(np.zeros((1, 1, 1, 2)), boxes[None, None, None])
    anchors = np.float32([[x, 0.2, 0.2, 0.2] for x in (0.1, 0.2, 0.9)])
    moved, _ = jax.jit(queries.assign_anchors_to_cells)(anchors, proposals, np.eye(2)[None, None])
    np.testing.assert_allclose(moved[0, 0], boxes[[0, 0, 1]], atol=1e-6)


@pytest.mark.slow
def test_rematerialisation_changes_no_gradient():
    gradients, small = [], {k: v for k, v in helpers.LEAN.items() if k != "model.use_motion"}
    for remat in (False, True):
        model, shapes = build(helpers.tiny_config(model__remat=remat, model__dropout=0.1, **small))
        batch = fake_batch(model, np.random.default_rng(0), 1, 2)

        def loss(params, model=model, batch=batch):
            return sum(model.loss(params, batch, jax.random.key(0), match_on_host, None).values())[
                0
            ]

        traced = jax.jit(jax.grad(loss)).trace(params := helpers.noise_like(shapes))
        assert ("prevent_cse" in str(traced.jaxpr)) == remat
        gradients.append(traced.lower().compile()(params))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-3), *gradients)
