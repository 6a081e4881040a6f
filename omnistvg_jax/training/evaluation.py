"""Evaluates a checkpoint, and writes its scores, predictions and report to the workdir."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax.core import hosts, outputs, storage, versions
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.inference.trained import stored_calibration
from omnistvg_jax.pipelines import holdout, sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report.history import read_history
from omnistvg_jax.report.record import ReportRecord
from omnistvg_jax.report.run_scores import METRICS_VERSION
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.published import PublishedTask, has_paper_scores
from omnistvg_jax.training import provenance, reports
from omnistvg_jax.training.predictor import SplitPredictor


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    metrics: dict[str, Any]  # The content of metrics.json.
    headline: dict[str, Any]  # The main scores.
    message: str  # The text to print, which only the first host has.


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    workdir: Workdir
    task: Task
    split: str
    checkpoint: str = "best"
    swap: bool = False  # Gives each video another video's sentence, as a control.
    long_videos: str | None = None  # "thin" or "windows". The task has a default.
    with_trained: bool = False  # Also scores the records whose videos the model was trained on.
    # The `--config` fields that were given, which the report repeats in its commands.
    overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def score(
        self, predictor: SplitPredictor | None = None
    ) -> tuple[Split, dict[str, Any], Evaluation]:
        """Returns the scored split, the metadata for metrics.json and the scores, unwritten.

        A `predictor` for the same model and `long_videos` saves compiling another.
        """
        workdir, task, devices = self.workdir, self.task, Devices()
        long_videos = self.long_videos or task.LONG_VIDEOS
        with hosts.synchronized():
            if not workdir.is_export():  # Refuses a wrong name before any video is decoded.
                Checkpoints(workdir.checkpoints).choose(self.checkpoint)
            split, held_out, trained_on = self._open_split(long_videos)
            shapes = devices.abstract(task.model.shapes)
            step, params = workdir.read_weights(self.checkpoint, shapes, task.config)
            calibration = stored_calibration(task.model, workdir.about(step))
            metadata = {
                "annotations": str(split.source),
                "split": split.name,
                "step": step,
                "weights": "ema" if task.config.inference.use_ema else "params",
                "used_labels": isinstance(task, PublishedTask),
                "swapped_sentences": self.swap,
                "long_videos": long_videos,
                "skipped": split.skipped,
                "held_out": held_out,
                "trained_on": trained_on,
                "trained": provenance.training_summary(workdir, step, self.checkpoint),
                "source": versions.model_source_digest(),
            }
        inputs = split.with_swapped_sentences() if self.swap else split
        predict = predictor or SplitPredictor(task, devices, long_videos)
        evaluation = task.evaluate(split, predict(params, inputs, calibration, resume=True))
        metadata |= {"metric": evaluation.metric} if evaluation.metric else {}
        return split, metadata, evaluation

    def run(self, folder: storage.Path | None = None) -> EvaluationResult:
        """Scores the checkpoint. The first host writes the results, by default to `eval/`."""
        (split, metadata, evaluation), task, lines = self.score(), self.task, []
        folder = folder or reports.evaluation_folder(self.workdir, self.swap)
        # `compare` reads these two to tell whether two evaluations are comparable.
        setup = {"labels": task.digest(evaluation), "inference": vars(task.config.inference)}
        metrics = {"format_version": METRICS_VERSION} | metadata | setup | evaluation.scores
        with hosts.synchronized():
            if hosts.is_first():
                path, content = folder / "metrics.json", storage.to_json(metrics)
                is_same = path.exists() and path.read_bytes() == content
                if not is_same and any(folder.glob("[!.]*")):
                    outputs.back_up(folder)
                outputs.write(path, content)
                task.write_predictions(folder, evaluation)
                record = ReportRecord(evaluated_at=datetime.datetime.now(datetime.UTC))
                page = reports.write(
                    self.workdir, folder, task, split, evaluation, metadata, record, self.overrides
                )
                notes = reports.notes(evaluation, metadata)
                lines = [*notes, "", evaluation.table, "", f"Report: {page}"]
        return EvaluationResult(metrics, evaluation.headline, "\n".join(lines))

    def _open_split(self, long_videos: str) -> tuple[Split, bool | None, list[str]]:
        """Also returns whether the split is held out, and its records of training videos."""
        task, name = self.task, self.split
        split, seen = provenance.open_split(self.workdir, task, name, long_videos)
        if not seen:
            return split, None, []
        unseen, trained_on = holdout.drop_trained_videos(split, seen)
        if self.with_trained or name == "train" or task.shares_videos or not task.has_labels(split):
            return split, not trained_on, trained_on
        holdout.check_not_empty(unseen, "pass --with-trained-videos to `omnistvg eval`")
        return unseen, True, trained_on


def after_training(workdir: Workdir, task: Task, config: ConfigDict) -> EvaluationResult | None:
    """Evaluates on the test split, if there is one and the config asks for it."""
    is_wanted = config.train.then_evaluate and not task.config.train.overfit
    if is_wanted and "test" in sources.split_names(task.data()):
        return EvaluationJob(workdir, task, "test").run()
    return None


def evaluate_as_published(workdir: Workdir, task: Task) -> str:
    """Scores the test split by the authors' procedure, and returns the text to print, if any."""
    if not has_paper_scores(task):
        return ""
    published = PublishedTask(task.model)
    if "test" not in sources.split_names(published.data()):  # It samples at another frame rate.
        advice = "The as-published scores need the videos, or `omnistvg prepare` to be run again."
        return advice if hosts.is_first() else ""
    folder = reports.evaluation_folder(workdir, swap=False, published=True)
    return EvaluationJob(workdir, published, "test").run(folder).message


def describe_overfitting(workdir: Workdir, task: Task) -> str:
    """Says how well a run with `--overfit` fits its batch. For any other run it is empty."""
    if not (task.config.train.overfit and (rows := read_history(workdir.path))):
        return ""
    first, last, metric = rows[0], rows[-1], task.config.train.best_by
    return (
        f"On its one batch, the loss went from {first.get('loss', math.nan):.3g} at step "
        f"{first['step']} to {last.get('loss', math.nan):.3g} at step {last['step']}, and {metric} "
        f"is {last[f'val/{metric}']:.2f}."
    )


def describe_improvement(workdir: Workdir, task: Task, test: EvaluationResult | None) -> list[str]:
    """Compares the scores before and after training, for a model that works untrained."""
    checkpoints, metric = Checkpoints(workdir.checkpoints), task.config.train.best_by
    metadata = checkpoints.about(last := checkpoints.steps()[-1])
    if not (start := metadata.get("start")):
        return []
    best = metadata["best"]
    rows = [(f"{len(start['records'])} validation records", start["score"], best["score"])]
    if test:
        *_, untrained = EvaluationJob(workdir, task, "test", "0").score()
        rows.append(("the test split", untrained.headline[metric], test.headline[metric]))
    lines = [f"{metric} on {data}: {a:.2f} before training, {b:.2f} after." for data, a, b in rows]
    if best["step"]:
        return [f"Chose step {best['step']} of {last}.", *lines]
    return [f"Kept step 0: no step up to {last} was clearly better. More videos may help.", *lines]
