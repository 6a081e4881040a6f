"""Fits the linear models in `weights.json` to sentences that each refer to one object."""

import collections
import dataclasses
import json
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import log_softmax, logsumexp

from omnistvg_jax.core import limits, outputs, progress
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.language import parser, words
from omnistvg_jax.language.parser import Mention
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot import detection, selection, track_features, weights
from omnistvg_jax.models.zero_shot.detection import PROMPT, PhraseDetections
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.ops import boxes

# The means of the weights' unit Gaussian priors, where not 0. Images show no motion or coverage.
_PRIORS = {"motion": 2.0, "coverage": 2.0, "ordinal": 1.5, "relation": 1.5, "rank": 0.5}
_NEGATIVE_NAMES = 64  # The best of this many wrong names is a hard one, as "sheep" is for a goat.
_SUBJECT = DecodeOptions(subject=True)


class _Example(NamedTuple):
    features: weights.TrackFeatures
    is_correct: np.ndarray  # For each track.


def refit(
    engine: ZeroShot, records: Mapping[str, Annotation], videos: pathlib.Path, output: pathlib.Path
) -> int:
    """Writes new weights to `output`, and returns the number of sentences behind them."""
    examples = _collect_examples(engine, records, videos)
    tables = {name: _fit(examples[name], table) for name, table in weights.tables().items()}
    header = {"format_version": weights.FORMAT_VERSION, "models": engine.sources}
    content = header | {"sentences": len(records), "weights": tables}
    outputs.write(output, json.dumps(content, indent=1).encode() + b"\n")
    return len(records)


def _fit(examples: Sequence[_Example], required_names: Iterable[str]) -> weights.Table:
    """Fits a conditional logit model, in which "none" competes with each example's tracks."""
    features = {*required_names, *(name for one in examples for name in one.features)}
    names = [*sorted(features - {"none"}), "none"]
    shape = len(examples), max(len(one.is_correct) for one in examples) + 1
    values, (mask, is_correct) = np.zeros((*shape, len(names))), np.zeros((2, *shape), bool)
    for row, example in enumerate(examples):
        count = len(example.is_correct)
        for name, column in example.features.items():
            values[row, :count, names.index(name)] = column
        mask[row, : count + 1], values[row, count, -1] = True, 1
        is_correct[row, : count + 1] = *example.is_correct, not example.is_correct.any()
    priors = np.array([_PRIORS.get(name, 0.0) for name in names])

    def loss_and_gradient(table: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = log_softmax(np.where(mask, values @ table, -np.inf), 1)
        likelihood = logsumexp(correct_log_p := np.where(is_correct, log_p, -np.inf), 1)
        errors = np.exp(log_p) - np.exp(correct_log_p - likelihood[:, None])
        offset = np.append((table - priors)[:-1], 0)  # "None" has no prior.
        gradient = np.einsum("nc,ncf->f", errors, values) + offset
        return offset @ offset / 2 - likelihood.sum(), gradient

    table = optimize.minimize(loss_and_gradient, priors, jac=True, method="BFGS").x
    return dict(zip(names, table.round(3).tolist(), strict=True))


def _collect_examples(
    engine: ZeroShot, records: Mapping[str, Annotation], videos: pathlib.Path
) -> dict[str, list[_Example]]:
    """Returns each table's examples. The current weights decide which tracks are shortlisted."""
    by_video = collections.defaultdict(list)
    for key, record in records.items():
        if len(record.tubes) != 1 or record.segment:
            raise UserError(f"The record {key!r} must have one object, and no segment.")
        engine.check_sentence(record.caption, _SUBJECT)
        by_video[record.video or key].append(record)
    negatives, examples = _NegativeNames(by_video), collections.defaultdict(list)
    for name, video_records in progress.bar(by_video.items(), "Extracting features", unit="video"):
        video = engine.encode_video(Video.open(videos / name), limits.FRAMES)
        for record in video_records:
            search, timesteps = engine.search(video, record.caption, _SUBJECT), video.all_timesteps
            phrase, reference = search.phrases[0], search.reference(0, timesteps)
            tracks = phrase.tracks(timesteps)
            box_features = track_features.box_features(phrase, tracks, timesteps, reference)
            shortlist = selection.shortlist(phrase, tracks, timesteps, reference)
            detailed = selection.shortlist(phrase, tracks, timesteps, reference, detailed=True)
            stages = {
                "shortlist": (tracks, box_features),
                "choice": shortlist,
                weights.DETAILED: detailed,
            }
            for table, (ranked, features) in stages.items():
                ious = np.array([_viou(track, record, video.frame_ids) for track in ranked])
                examples[table].append(_Example(features, ious >= 0.5))
            examples["presence"] += negatives.examples(phrase)
    if not examples["presence"]:
        raise UserError("The sentences must name several kinds of object.")
    return examples


def _viou(track: Track, record: Annotation, frame_ids: np.ndarray) -> float:
    """Returns the mean IoU with the record's tube, over the sampled frames that hold either."""
    [tube] = record.tubes
    is_labelled = (tube.start <= frame_ids) & (frame_ids < tube.end)
    both = track[is_labelled[track.timesteps]]
    truth = tube.boxes_xyxy[frame_ids[both.timesteps] - tube.start]
    truth = truth / np.tile([record.width, record.height], 2)
    total = boxes.iou(boxes.to_xyxy(both.boxes_cxcywh).clip(0, 1), truth).sum()
    return total / (len(track) + is_labelled.sum() - len(both))


class _NegativeNames:
    """Draws wrong names for an object from the other sentences' nouns.

    Two nouns that label the same boxes anywhere in the data are synonyms, and are not drawn.
    """

    def __init__(self, by_video: Mapping[str, list[Annotation]]) -> None:
        self._mentions, self._rng = [], np.random.default_rng(0)
        nouns_by_object = collections.defaultdict(set)
        for video, records in by_video.items():
            for record in records:
                mention = parser.parse_sentence(record.caption, subject=True).mentions[0]
                self._mentions += [mention] * _names_a_category(mention)
                nouns_by_object[video, record.tubes[0].boxes_xyxy.tobytes()].add(mention.noun)
        self._synonyms: dict[str, set[str]] = collections.defaultdict(set)
        for nouns in nouns_by_object.values():
            for noun in nouns:
                self._synonyms[noun] |= nouns - {""}

    def examples(self, phrase: PhraseDetections) -> list[_Example]:
        """Returns the phrase's best boxes under its own name, and under the hardest wrong name."""
        synonyms = set().union(*(self._synonyms[n] for n in self._synonyms[phrase.mention.noun]))
        others = [mention for mention in self._mentions if mention.noun not in synonyms]
        if not (others and _names_a_category(phrase.mention)):
            return []
        [positive] = detection.detect_jointly(phrase.video, phrase.detector, [phrase.mention])
        best, drawn = positive.best_detections(), self._rng.choice(len(others), _NEGATIVE_NAMES)
        logits = positive.detector_logits(best, [PROMPT + others[n].query for n in drawn])
        negative = dataclasses.replace(positive, mention=others[drawn[logits.argmax()]])
        return [
            _Example(selection.presence_features(positive, best), np.array([True])),
            _Example(selection.presence_features(negative, best), np.array([False])),
        ]


def _names_a_category(mention: Mention) -> bool:
    return bool(mention.noun) and mention.noun not in words.CLOTHES | words.COLOURS
