"""RGTR behind the `Task` protocol."""

import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import queries, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.layers import precision
from omnistvg_jax.layers.attention import BlockSpec
from omnistvg_jax.losses.moments import MomentLoss
from omnistvg_jax.losses.regions import RegionLoss
from omnistvg_jax.metrics import moments as metrics
from omnistvg_jax.models.regions import FIXED_ANCHORS, RegionDecoder, rank_scores
from omnistvg_jax.models.rgtr.model import WORD_STATISTICS, Rgtr, prelu
from omnistvg_jax.ops import boxes, buckets
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.preprocessing import augment
from omnistvg_jax.report import moments as report
from omnistvg_jax.splits import Split, Summary
from omnistvg_jax.structs import Batch, Gather, MomentInputs, Params, stack
from omnistvg_jax.tasks import modules, regions
from omnistvg_jax.tasks.base import Assets, Evaluation, Forward
from omnistvg_jax.tasks.moments import decoding, examples, rules

_SAMPLED_SENTENCES = 1000
_UNREADABLE = queries.Query("", "", "", 1.0, np.zeros((1, 2)))  # It scores zero.


def _build(model: ConfigDict) -> Rgtr:
    dtype = precision.choose(model.dtype)
    fused = model.fused_attention and dtype.name == "bfloat16" and precision.is_recent_nvidia()
    sizes = model.width, model.heads, model.feedforward, model.dropout
    spec = BlockSpec(*sizes, prelu, dtype, fused, nn.initializers.xavier_uniform())
    return Rgtr(
        spec=spec,
        regions=RegionDecoder(spec, **model.regions),
        input_dropout=model.input_dropout if model.dropout else 0.0,
        cross_layers=model.cross_layers,
        encoder_layers=model.encoder_layers,
        standardize=model.standardize,
        span_evidence=model.span_evidence,
        remat=model.remat,
    )


class MomentTask:
    constants: tuple[str, ...] = (FIXED_ANCHORS, WORD_STATISTICS)

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        self._config, self._assets = config, assets
        self._loss = MomentLoss(**{**config.loss, "regions": RegionLoss(**config.loss.regions)})
        self.model = _build(config.model)

    @staticmethod
    def check(config: ConfigDict) -> None:
        rules.check(config)

    @staticmethod
    def locate_weights(config: ConfigDict) -> dict[str, pathlib.Path]:
        return {}

    @staticmethod
    def fit_assets(config: ConfigDict, train: Split, inherited: Assets | None = None) -> Assets:
        if bare := [summary["key"] for summary in train.summaries if not summary["windows"]]:
            raise UserError(f"{train.source}: query {bare[0]} has no 'relevant_windows' to learn.")
        longest = max(summary["length"] for summary in train.summaries)
        if inherited:
            rules.check_same_features(inherited["features"], train.about)
            return inherited | {"longest": max(longest, inherited["longest"])}
        spans = [examples.spans(summary, config.data.clip_seconds) for summary in train.summaries]
        assets = {"features": train.about, "longest": longest}
        if config.model.standardize:
            sample = train.summaries[:: -(-len(train.summaries) // _SAMPLED_SENTENCES)]
            words = np.concatenate(
                [train.read(s)["sentence"]["features"] for s in sample], dtype=float
            )
            assets[WORD_STATISTICS] = [words.mean(0).tolist(), (words.std(0) + 1e-4).tolist()]
        return assets | regions.fit_anchors(np.concatenate(spans), config)

    def init(self, key: jax.Array) -> Params:
        return modules.init(self.model, key, self.random_inputs(np.random.default_rng(0), 1, 1))

    def pretrained(self, expected: Params) -> Params:
        params = regions.anchors(self._assets)
        if WORD_STATISTICS in self._assets:
            params[WORD_STATISTICS] = np.array(self._assets[WORD_STATISTICS], np.float32)
        return params

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        outputs = modules.apply(self.model, params, batch.inputs, key)
        with jax.named_scope("loss"):
            return self._loss(outputs, batch.inputs, batch.targets, matcher, gather)

    def infer(self, params: Params, inputs: MomentInputs) -> decoding.Found:
        outputs = modules.apply(self.model, params, inputs, None)
        scores = rank_scores(outputs.regions, self._config.inference.scoring)
        return decoding.Found(boxes.to_xyxy(outputs.regions.spans[:, -1]), scores, outputs.saliency)

    def random_batch(self, rng: np.random.Generator, videos: int, frames: int) -> Batch:
        batch = stack([examples.noise(self._config, rng, frames) for _ in range(videos)], videos)
        return batch.replace(place=np.arange(videos, dtype=np.int32))

    def random_inputs(self, rng: np.random.Generator, videos: int, frames: int) -> MomentInputs:
        return self.random_batch(rng, videos, frames).inputs

    def token_length(self, summaries: Sequence[Summary]) -> int:
        return -(-max(summary["tokens"] for summary in summaries) // 8) * 8

    def draw_window(self, summary: Summary, rng: np.random.Generator) -> slice:
        if rng.random() >= self._config.augment.temporal_crop:
            return slice(0, summary["length"])
        spans = examples.spans(summary, self._config.data.clip_seconds) * summary["length"]
        last = min(int(spans.max()), summary["length"] - 1)
        return augment.crop_in_time(summary["length"], (min(int(spans.min()), last), last), rng)

    def training_example(
        self,
        record: dict[str, Any],
        summary: Summary,
        window: slice,
        rng: np.random.Generator,
        frames: int,
        tokens: int,
    ) -> Batch:
        clips, words = record["features"][window], record["sentence"]["features"]
        labels = examples.cropped(summary, window, self._config.data.clip_seconds)
        return Batch(
            examples.inputs(clips, words, frames, tokens),
            examples.targets(labels, self._config, rng, frames),
        )

    @staticmethod
    def published_data(data: ConfigDict) -> ConfigDict:
        raise UserError(
            "--as-published is for OmniTube. RGTR's usual scores are the official ones."
        )

    def predict(
        self, split: Split, forward: Forward, *, as_published: bool = False
    ) -> Iterator[tuple[str, queries.Answer]]:
        rules.check_same_features(self._assets["features"], split.about)
        data, inference = self._config.data, self._config.inference
        sizes = buckets.choose([summary["length"] for summary in split.summaries], data.buckets)
        tokens = self.token_length(split.summaries)

        def inputs(summary: Summary) -> MomentInputs:
            record, frames = split.read(summary), buckets.fit(summary["length"], sizes)
            return examples.inputs(
                record["features"], record["sentence"]["features"], frames, tokens
            )

        for summary, found in forward((s, inputs(s)) for s in split.summaries):
            clips = found.spans.astype(float) * summary["length"]
            seconds = (clips.round() if inference.round_to_clips else clips) * data.clip_seconds
            windows = decoding.rank(seconds, found.scores, summary["duration"], inference.nms)
            saliency = found.saliency[: summary["length"]].astype(float).round(4)
            yield summary["key"], queries.Answer(windows, saliency)

    def score(
        self, split: Split, predictions: dict[str, Any], *, as_published: bool = False
    ) -> Evaluation:
        everything, counted = queries.read_records(split.annotation_path)[0], set(split.keys)
        truths = {key: query for key, query in everything.items() if key in counted}
        if any(len(query.windows) for query in truths.values()):
            truths |= dict.fromkeys(counted - truths.keys(), _UNREADABLE)
        predictions = {key: predictions[key] for key in truths if key in predictions}
        scores = metrics.score(truths, predictions)
        headline = {short: scores.get(name, 0.0) for short, name in metrics.HEADLINE.items()}
        table = metrics.format_table(scores) or "The split has no labels, so there are no scores."
        return Evaluation(truths, predictions, scores, headline, table)

    def write_results(
        self,
        folder: storage.Path,
        evaluation: Evaluation,
        split: Split,
        notes: Sequence[str],
        history: list[dict[str, float]],
    ) -> None:
        truths, answers = evaluation.annotations, evaluation.predictions
        queries.write_answers(folder / "predictions.jsonl", truths, answers)
        report.write(
            folder / "report.html",
            truths=truths,
            answers=answers,
            scores=evaluation.scores,
            notes=notes,
            history=history,
        )
