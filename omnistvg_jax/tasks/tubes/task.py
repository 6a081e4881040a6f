"""OmniTube behind the `Task` protocol."""

import dataclasses
import logging
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax import annotations, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.losses.regions import RegionLoss
from omnistvg_jax.losses.tubes import TubeLoss, class_probabilities
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.models.regions import FIXED_ANCHORS, rank_scores
from omnistvg_jax.ops import boxes
from omnistvg_jax.ops.matching import Matcher
from omnistvg_jax.preprocessing import augment, text
from omnistvg_jax.report import page
from omnistvg_jax.splits import Split, Summary
from omnistvg_jax.structs import Batch, Gather, Params, TubeInputs, stack
from omnistvg_jax.tasks import modules, regions
from omnistvg_jax.tasks.base import Assets, Evaluation, Forward
from omnistvg_jax.tasks.tubes import building, classes, decoding, predicting, published, rules
from omnistvg_jax.tasks.tubes.examples import Examples

_log = logging.getLogger(__name__)
_UNREADABLE = annotations.Grounding("", 1, 1, None, None, 0, 0, ())  # It scores zero.


class TubeTask:
    constants: tuple[str, ...] = ("appearance/*/norm/*", FIXED_ANCHORS)

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        self._config, self._assets = config, assets
        self._classes: classes.Classes = (
            classes.Categories(assets["categories"])
            if "categories" in assets
            else classes.Positions(config.model.max_words, config.data.position_base)
        )
        self.examples = Examples(config, assets.get("tokenizer", ""))
        self._loss = TubeLoss(**{**config.loss, "regions": RegionLoss(**config.loss.regions)})
        inference = config.inference
        self.decoder = decoding.Decoder(
            self._classes,
            config.data.position_base,
            inference.keep_threshold,
            inference.inside_weight,
            inference.max_tubes,
        )
        self.model = building.build_model(config.model, self._classes.count)

    @staticmethod
    def check(config: ConfigDict) -> None:
        rules.check(config)

    @staticmethod
    def locate_weights(config: ConfigDict) -> dict[str, pathlib.Path]:
        return building.locate_weights(config)

    @staticmethod
    def fit_assets(config: ConfigDict, train: Split, inherited: Assets | None = None) -> Assets:
        model, summaries = config.model, train.summaries
        if inherited:
            tokenizer = inherited["tokenizer"]
            text.warn_of_unknown_words(tokenizer, [summary["caption"] for summary in summaries])
        elif model.tokenizer == "words":
            captions = [summary["caption"] for summary in summaries]
            tokenizer = text.fit_tokenizer([*captions, *map(augment.mirror_sentence, captions)])
        else:
            tokenizer = text.download_tokenizer(model.tokenizer)
        examples = Examples(config, tokenizer)
        if (needed := examples.tokenize.vocabulary) > model.text.vocabulary:
            raise UserError(
                f"The tokenizer has {needed} tokens, but the text encoder has room for "
                f"{model.text.vocabulary}. Pass --config.model.text.vocabulary={needed}."
            )
        examples.token_length(summaries)
        if crowded := [s["key"] for s in summaries if len(s["positions"]) > model.num_queries]:
            _log.warning(
                "%d videos, the first %r, have more objects than model.num_queries=%d. Training "
                "uses those that are seen for longest.",
                len(crowded),
                crowded[0],
                model.num_queries,
            )
        assets: Assets = {"tokenizer": tokenizer}
        if model.classes == "category":
            assets["categories"] = classes.fit_categories(summaries, config.data.position_base)
        if model.temporal_decoder == "regions":
            spans = [(np.arange(2) + s["span"]) / s["length"] for s in summaries]
            assets |= regions.fit_anchors(np.array(spans), config)
        if inherited:
            classes.check_inherited(assets.get("categories"), inherited.get("categories"))
        return inherited or assets

    def init(self, key: jax.Array) -> Params:
        return modules.init(self.model, key, self.random_inputs(np.random.default_rng(0), 1, 1))

    def pretrained(self, expected: Params) -> Params:
        return building.load_weights(self._config, expected) | regions.anchors(self._assets)

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, matcher: Matcher, gather: Gather
    ) -> dict[str, jax.Array]:
        outputs = modules.apply(self.model, params, batch.inputs, key)
        with jax.named_scope("loss"):
            return self._loss(outputs, batch.targets, batch.inputs.frame_mask, matcher)

    def infer(self, params: Params, inputs: TubeInputs) -> decoding.FrameOutputs:
        outputs = modules.apply(self.model, params, inputs, None)
        if outputs.regions is None:
            boundaries = cast(jax.Array, outputs.boundary_logits)[:, -1]
        else:
            scores = rank_scores(outputs.regions, self._config.inference.scoring)
            spans = boxes.to_xyxy(outputs.regions.spans[:, -1])
            inside = self._config.inference.inside_weight * outputs.inside_logits[:, -1]
            boundaries = decoding.boundaries_of_best(spans, scores, inside, inputs.frame_mask)
        return decoding.FrameOutputs(
            outputs.boxes_cxcywh[:, -1],
            outputs.class_logits[:, -1],
            class_probabilities(outputs.class_logits[:, -1], self._loss.class_loss),
            boundaries,
            outputs.inside_logits[:, -1],
        )

    def random_batch(self, rng: np.random.Generator, videos: int, frames: int) -> Batch:
        batch = stack([self.examples.noise(rng, frames) for _ in range(videos)], videos)
        return batch.replace(place=np.arange(videos, dtype=np.int32))

    def random_inputs(self, rng: np.random.Generator, videos: int, frames: int) -> TubeInputs:
        return self.random_batch(rng, videos, frames).inputs.replace(view=None)

    def token_length(self, summaries: Sequence[Summary]) -> int:
        return self.examples.token_length(summaries)

    def draw_window(self, summary: Summary, rng: np.random.Generator) -> slice:
        if rng.random() < self._config.augment.temporal_crop:
            return augment.crop_in_time(summary["length"], summary["span"], rng)
        return slice(0, summary["length"])

    def training_example(
        self,
        record: dict[str, Any],
        summary: Summary,
        window: slice,
        rng: np.random.Generator,
        frames: int,
        tokens: int,
    ) -> Batch:
        labels = self._classes.of_objects(summary)
        return self.examples.training(record, labels, window, rng, frames, tokens)

    @staticmethod
    def published_data(data: ConfigDict) -> ConfigDict:
        return ConfigDict(
            {**data.to_dict(), "fps": 2 * data.fps, "max_frames": 2 * data.max_frames}
        )

    def predict(
        self, split: Split, forward: Forward, *, as_published: bool = False
    ) -> Iterator[tuple[str, annotations.Grounding]]:
        data, decoder = self._config.data, self.decoder
        passes = published.passes if as_published else lambda _: [slice(None)]
        for summary, clip, outputs in predicting.run(
            split, self.examples, forward, data.buckets, passes
        ):
            if as_published:
                labels = self._classes.of_objects(summary)
                yield summary["key"], published.decode(outputs, clip, labels, decoder)
            else:
                yield summary["key"], decoder(outputs[0], clip)

    def score(
        self, split: Split, predictions: dict[str, Any], *, as_published: bool = False
    ) -> Evaluation:
        everything = annotations.read_groundings(
            split.annotation_path.parent / annotations.PREPARED
        )
        truths = {key: everything.get(key, _UNREADABLE) for key in split.keys}
        if as_published:
            truths = {k: t for k, t in truths.items() if k in predictions and t.num_frames}
        scores = {name: metrics.score(truths, predictions, name) for name in metrics.PROTOCOLS}
        predictions = {
            key: dataclasses.replace(predictions[key], video=truth.video, segment=truth.segment)
            for key, truth in truths.items()
            if key in predictions
        }
        table = metrics.format_table(scores)
        return Evaluation(truths, predictions, scores, scores["strict"]["all"], table)

    def write_results(
        self,
        folder: storage.Path,
        evaluation: Evaluation,
        split: Split,
        notes: Sequence[str],
        history: list[dict[str, float]],
    ) -> None:
        annotations.write_groundings(folder / "predictions.json", evaluation.predictions)
        page.write(
            folder / "report.html",
            annotations=evaluation.annotations,
            predictions=evaluation.predictions,
            scores=evaluation.scores,
            videos=split.source.parent / split.about["videos"],
            position_base=self._config.data.position_base,
            notes=notes,
            history=history,
        )
