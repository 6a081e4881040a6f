"""A run's evaluation: its scores, predictions and report, in the workdir."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax.core import hosts, outputs, storage, versions
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.inference.trained import stored_calibration
from omnistvg_jax.pipelines import holdout, sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report.run_scores import METRICS_VERSION
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.published import PublishedTask, has_paper_scores
from omnistvg_jax.training import provenance, reports
from omnistvg_jax.training.evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    metrics: dict[str, Any]  # As metrics.json holds them.
    headline: dict[str, Any]
    message: str  # What to tell the user.


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    workdir: Workdir
    task: Task
    split: str
    checkpoint: str = "best"
    swap: bool = False
    long_videos: str | None = None  # By default, the task's own way.
    beside: bool = False  # It goes beside the strict evaluation, and not in its place.
    with_trained: bool = False  # It also scores the records of videos that were trained on.

    def measure(self) -> tuple[Split, dict[str, Any], Evaluation]:
        """Scores the checkpoint and writes nothing. Also returns what was scored, and how."""
        workdir, task, devices = self.workdir, self.task, Devices()
        long_videos = self.long_videos or task.LONG_VIDEOS
        with hosts.synchronized():
            if not workdir.is_export():  # Before any video is decoded.
                Checkpoints(workdir.checkpoints).choose(self.checkpoint)
            split, shared = self._open(long_videos)
            shapes = devices.abstract(task.model.shapes)
            step, params = workdir.read_weights(self.checkpoint, shapes, task.config)
            calibration = stored_calibration(task.model, workdir.about(step))
            about = {
                "annotations": str(split.source),
                "split": split.name,
                "step": step,
                "weights": "ema" if task.config.inference.use_ema else "params",
                "used_labels": isinstance(task, PublishedTask),
                "swapped_sentences": self.swap,
                "long_videos": long_videos,
                "skipped": split.skipped,
                **shared,
                "trained": provenance.of_weights(workdir, step, self.checkpoint),
                "source": versions.model_source_digest(),
            }
        evaluator = Evaluator(task, devices, long_videos)
        return split, about, evaluator(params, split, calibration, swap=self.swap, resume=True)

    def _open(self, long_videos: str) -> tuple[Split, dict[str, Any]]:
        """Also lists the records of training videos, which are left out if they may be."""
        task, name = self.task, self.split
        split, sides = provenance.open_split(self.workdir, task, name, long_videos)
        if not sides:
            return split, {"held_out": None, "trained_on": []}
        rest, seen = holdout.drop_trained_videos(split, sides)
        if self.with_trained or name == "train" or task.shares_videos or not task.has_labels(split):
            return split, {"held_out": not seen, "trained_on": seen}
        holdout.check_not_empty(rest, "pass --with-trained-videos to `omnistvg eval`")
        return rest, {"held_out": True, "trained_on": seen}

    def run(self) -> EvaluationResult:
        """The first host writes the results. The others only help."""
        (split, about, evaluation), task = self.measure(), self.task
        # By these, `compare` tells whether two evaluations can stand side by side.
        terms = {"labels": task.digest(evaluation), "inference": vars(task.config.inference)}
        metrics = {"format_version": METRICS_VERSION} | about | terms | evaluation.scores
        with hosts.synchronized():
            said = self._write(split, evaluation, about, metrics) if hosts.is_first() else ""
        return EvaluationResult(metrics, evaluation.headline, said)

    def _write(
        self, split: Split, evaluation: Evaluation, about: dict[str, Any], metrics: dict[str, Any]
    ) -> str:
        task, folder = self.task, reports.evaluation_folder(self.workdir, self.swap, self.beside)
        path, content = folder / "metrics.json", storage.to_json(metrics)
        if any(folder.glob("[!.]*")) and not (path.exists() and path.read_bytes() == content):
            outputs.back_up(folder)
        outputs.write(path, content)
        task.write_predictions(folder, evaluation)
        page = reports.write(self.workdir, folder, task, split, evaluation, about)
        lines = *reports.notes(evaluation, about), "", evaluation.table, "", f"Report: {page}"
        return "\n".join(lines)


def after_training(workdir: Workdir, task: Task, config: ConfigDict) -> EvaluationResult | None:
    if config.train.then_evaluate and "test" in sources.split_names(task.data()):
        return EvaluationJob(workdir, task, "test").run()
    return None


def evaluate_as_published(workdir: Workdir, task: Task) -> str:
    """Scores the test split as the authors do. Returns what to tell the user, if anything."""
    if not has_paper_scores(task):
        return ""
    published = PublishedTask(task.model)
    if "test" not in sources.split_names(published.data()):  # Only prepared data is here.
        advice = "The as-published scores need the videos, or `omnistvg prepare` to be run again."
        return advice if hosts.is_first() else ""
    return EvaluationJob(workdir, published, "test", beside=True).run().message


def describe_improvement(
    workdir: Workdir, task: Task, tested: EvaluationResult | None
) -> list[str]:
    """Returns the scores before and after training, if the run kept step 0."""
    checkpoints, name = Checkpoints(workdir.checkpoints), task.config.train.best_by
    about = checkpoints.about(last := checkpoints.steps()[-1])
    if not (start := about.get("start")):
        return []
    best, count = about["best"], len(start["records"])
    rows = [(f"{count} validation records", start["score"], best["score"])]
    if tested:
        *_, old = EvaluationJob(workdir, task, "test", "0").measure()
        rows.append(("the test split", old.headline[name], tested.headline[name]))
    said = [f"{name} on {where}: {a:.2f} before training, {b:.2f} after." for where, a, b in rows]
    if best["step"]:
        return [f"Chose step {best['step']} of {last}.", *said]
    return [f"Kept step 0: no step up to {last} was clearly better. More videos may help.", *said]
