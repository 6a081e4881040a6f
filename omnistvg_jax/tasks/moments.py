"""The task of finding the moments that a sentence describes."""

from typing import cast

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.recipe import FeatureDataConfig
from omnistvg_jax.formats import queries
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.metrics import moments as metrics
from omnistvg_jax.ops import augment
from omnistvg_jax.pipelines.records import MomentLabels, MomentSample, MomentSummary
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Evaluation, Task

_UNREADABLE = queries.Query("", "", "", 1.0, np.zeros((1, 2)))  # It scores zero.


class MomentTask(Task):
    SCORES = tuple(metrics.HEADLINE)

    @property
    def clip_seconds(self) -> float:
        return cast(FeatureDataConfig, self.config.data).clip_seconds

    @property
    def shares_videos(self) -> bool:
        return bool(cast(FeatureDataConfig, self.config.data).resplit)

    def has_labels(self, split: Split) -> bool:
        return any(summary.windows for summary in split.summaries)

    def read_sample(
        self, split: Split, summary: MomentSummary, window: slice = slice(None)
    ) -> MomentSample:
        record = split.read(summary)
        clips, words = record["features"][window], record["sentence"]["features"]
        return MomentSample(summary.caption, clips, words, self.clip_seconds, summary.duration)

    def sample_window(self, summary: MomentSummary, rng: np.random.Generator) -> slice:
        if rng.random() >= self.config.augment.temporal_crop:
            return slice(0, summary.length)
        spans = summary.spans(self.clip_seconds) * summary.length
        last = min(int(spans.max()), summary.length - 1)
        return augment.crop_in_time(summary.length, (min(int(spans.min()), last), last), rng)

    def read_labelled(
        self, split: Split, summary: MomentSummary, window: slice
    ) -> tuple[MomentSample, MomentLabels]:
        first, end = window.start, window.stop
        grades = [(clip - first, grade) for clip, grade in summary.grades if first <= clip < end]
        labels = MomentLabels(spans=summary.spans(self.clip_seconds, window), grades=grades)
        return self.read_sample(split, summary, window), labels

    def score(self, split: Split, predictions: dict[str, Grounding]) -> Evaluation:
        everything, counted = queries.read_records(split.annotation_path)[0], set(split.keys)
        truths = {key: query for key, query in everything.items() if key in counted}
        if any(len(query.windows) for query in truths.values()):
            truths |= dict.fromkeys(counted - truths.keys(), _UNREADABLE)
        predictions = {key: predictions[key] for key in truths if key in predictions}
        scores = metrics.score(truths, predictions)
        headline = {short: scores.get(name, 0.0) for short, name in metrics.HEADLINE.items()}
        table = metrics.format_table(scores) or "The split has no labels, so there are no scores."
        each = {"queries": metrics.by_query(truths, predictions)} if scores else {}
        return Evaluation(truths, predictions, {**scores, **each}, headline, table)

    def digest(self, evaluation: Evaluation) -> str:
        labels = sorted(evaluation.annotations.items())
        return storage.digest([(key, q.vid, q.sentence, q.windows.tolist()) for key, q in labels])

    def write_predictions(self, folder: storage.Path, evaluation: Evaluation) -> None:
        path = folder / "predictions.jsonl"
        queries.write_answers(path, evaluation.annotations, evaluation.predictions)

    def read_predictions(self, folder: storage.Path, split: Split) -> dict[str, Grounding]:
        return queries.read_answers(folder / "predictions.jsonl")
