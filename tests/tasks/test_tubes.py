"""The task's host side, with a stand-in for the model that answers from the labels."""

import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

from omnistvg_jax.errors import UserError
from omnistvg_jax.pipelines import sources
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.splits import Split
from omnistvg_jax.tasks.tubes import classes, decoding, published
from omnistvg_jax.tasks.tubes.task import TubeTask


def outputs(boxes, labels, span, num_classes):
    """Sure answers, under queries that change places in every frame. Label -1 is no object."""
    logits = 20 * np.eye(num_classes + 1)[labels]
    order = np.random.default_rng(0).permuted(np.indices(labels.shape)[1], axis=1)
    shuffle = np.arange(len(labels))[:, None], order
    ends = 20 * np.eye(len(labels))[list(span)].T
    return decoding.FrameOutputs(
        boxes[shuffle], logits[shuffle], softmax(logits[shuffle], -1), ends, np.zeros(len(labels))
    )


def oracle(split, assets, *, absent=False):
    names = list(assets.get("categories", []))

    def forward(examples):
        for tag, _ in examples:
            summary, _, number, length = tag
            record = split.read(summary)
            frames = slice(number, None, 1 if length == summary["length"] else 2)
            mask = record["box_mask"][frames]
            own = list(map(names.index, summary["categories"])) if names else summary["positions"]
            span = np.flatnonzero(mask.any(1))[[0, -1]]
            answer = outputs(
                record["boxes_cxcywh"][frames], np.where(mask, own, -1), span, len(names) or 16
            )
            yield tag, answer.replace(probabilities=answer.probabilities + absent)

    return forward


def evaluate(config, *, as_published=False, absent=False):
    config.data.fps = 8.0  # Every frame, so that a right answer scores 100.
    config.inference.keep_threshold = 0.5
    split = sources.open_split(config.data, "train")
    assets = TubeTask.fit_assets(config, split)
    forward = oracle(split, assets, absent=absent)
    task = TubeTask(config, assets)
    predictions = dict(task.predict(split, forward, as_published=as_published))
    return task.score(split, predictions, as_published=as_published)


def test_right_outputs_score_100(config):
    assert evaluate(config).headline == pytest.approx(
        dict.fromkeys(("m_tIoU", "m_vIoU", "vIoU@0.3", "vIoU@0.5", "word_accuracy"), 100), abs=0.01
    )


def test_only_the_published_procedure_lets_labels_choose_tubes(config):
    assert evaluate(config, absent=True).headline["m_vIoU"] == 0
    published = evaluate(config, as_published=True, absent=True)
    assert published.headline["m_vIoU"] == pytest.approx(100, abs=0.01)
    assert all(prediction.used_labels for prediction in published.predictions.values())


def test_the_published_procedure_steps_by_a_fifth_whatever_the_gap():
    clip = Clip("dog", [], np.array([0, 8]), 9, 32.0, 100, 100)
    boxes = np.array([[[[0.1, 0.95, 0.2, 0.2]]], [[[0.2, 0.95, 0.2, 0.2]]]])
    passes = [outputs(box, np.zeros((1, 1), int), (0, 0), 1) for box in boxes]
    decoder = decoding.Decoder(classes.Positions(1, base=0), 0, 0.5, 0.0)
    [tube] = published.decode(passes, clip, [0], decoder).tubes
    assert tube.boxes_xyxy[:, 0].tolist() == [0, 2, 4, 6, 8, 10, 12, 14, 10]
    assert tube.boxes_xyxy[0, 3] == 105


def test_categories_name_the_tubes(config):
    config.model.classes = "category"
    evaluation = evaluate(config)
    for key, truth in evaluation.annotations.items():
        predicted = evaluation.predictions[key].tubes
        assert sorted(t.category for t in predicted) == sorted(t.category for t in truth.tubes)
        assert all(tube.phrase.startswith(tube.category) for tube in predicted)


def test_a_tube_lasts_while_its_object_is_seen_and_needs_a_word_of_the_sentence():
    clip = Clip("A dog, running", [], np.arange(0, 50, 10), 41, 10.0, 200, 100)
    boxes = np.tile([[0.2, 0.2, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2], [0.8, 0.8, 0.2, 0.2]], (5, 1, 1))
    labels = np.tile([1, 3, -1], (5, 1))
    labels[:2, 0] = -1
    decoder = decoding.Decoder(classes.Positions(8, base=1), 1, 0.5, 0.0)
    result = decoder(outputs(boxes, labels, (1, 3), 8), clip)
    [tube] = result.tubes
    assert (result.start, result.end, tube.start, tube.end) == (6, 36, 16, 36)
    assert (tube.position_id, tube.phrase) == (2, "dog")
    np.testing.assert_allclose(tube.boxes_xyxy, [[20, 10, 60, 30]] * 20)


def test_swapping_leaves_no_video_its_own_sentence():
    split = Split(
        "test", None, None, [], [{"caption": caption, "video": caption} for caption in "aabcca"], {}
    )
    assert [s["caption"] for s in split.with_swapped_sentences().summaries] == list("bbcaab")
    with pytest.raises(UserError, match="different ones"):
        dataclasses.replace(split, summaries=split.summaries[:2]).with_swapped_sentences()


def test_a_caption_past_the_limit_is_refused(config):
    config.model.max_words = 3
    with pytest.raises(UserError, match=r"model\.max_words is 3"):
        TubeTask.fit_assets(config, sources.open_split(config.data, "train"))


@pytest.mark.parametrize("weight, expected", [(0.0, [0, 1]), (1.0, [4, 7])])
def test_the_frames_inside_scores_can_overrule_the_ranking_of_regions(weight, expected):
    spans, scores = np.array([[[0, 0.25], [0.5, 1.2]]]), np.array([[0.6, 0.4]])
    inside, mask = np.array([[-1] * 4 + [1] * 4 + [-99] * 2]), np.arange(10)[None] < 8
    boundaries = decoding.boundaries_of_best(spans, scores, weight * inside, mask)
    assert boundaries[0].argmax(0).tolist() == expected
