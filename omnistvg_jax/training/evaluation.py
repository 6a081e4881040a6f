"""A run's evaluation: its scores, predictions and report, in the workdir."""

import contextlib
import dataclasses
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax.core import hosts, outputs, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report.scored import METRICS_VERSION
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.published import PublishedTask, has_a_row
from omnistvg_jax.training import reports
from omnistvg_jax.training.evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]  # As metrics.json holds them.
    headline: dict[str, Any]
    said: str  # What to tell the user.


@dataclasses.dataclass(frozen=True)
class Job:
    workdir: Workdir
    task: Task
    split: str
    checkpoint: str = "best"
    swap: bool = False
    long_videos: str = "thin"
    beside: bool = False  # It goes beside the strict evaluation, and not in its place.

    def measure(self) -> tuple[Split, int, Evaluation]:
        """Scores the checkpoint and writes nothing. The number is its step."""
        workdir, task, devices = self.workdir, self.task, Devices()
        with hosts.together():
            if not workdir.is_export():  # Before any video is decoded.
                Checkpoints(workdir.checkpoints).choose(self.checkpoint)
            split = sources.open_split(task.data(self.long_videos), self.split)
            shapes = devices.abstract(task.model.shapes)
            step, params = workdir.read_weights(self.checkpoint, shapes, task.config)
        evaluator = Evaluator(task, devices, self.long_videos)
        return split, step, evaluator(params, split, swap=self.swap, resume=True)

    def run(self) -> Outcome:
        """The first host writes the results. The others only help."""
        (split, step, evaluation), task = self.measure(), self.task
        about = {
            "format_version": METRICS_VERSION,
            "annotations": str(split.source),
            "split": split.name,
            "step": step,
            "weights": "ema" if task.config.inference.use_ema else "params",
            "used_labels": isinstance(task, PublishedTask),
            "swapped_sentences": self.swap,
            "long_videos": self.long_videos,
            "skipped": split.skipped,
        }
        # By these, `compare` tells whether two evaluations can stand side by side.
        terms = {"labels": task.digest(evaluation), "inference": vars(task.config.inference)}
        metrics = about | terms | evaluation.scores
        with hosts.together():
            said = self._write(split, evaluation, about, metrics) if hosts.is_first() else ""
        return Outcome(metrics, evaluation.headline, said)

    def _write(
        self, split: Split, evaluation: Evaluation, about: dict[str, Any], metrics: dict[str, Any]
    ) -> str:
        task, folder = self.task, reports.folder(self.workdir, self.swap, self.beside)
        if any(folder.glob("[!.]*")) and not _holds(folder, about):
            outputs.keep(folder)
        outputs.write(folder / "metrics.json", storage.to_json(metrics))
        task.write_predictions(folder, evaluation)
        page = reports.write(self.workdir, folder, task, split, evaluation, about)
        lines = *reports.notes(evaluation, about), "", evaluation.table, "", f"Report: {page}"
        return "\n".join(lines)


def after_training(workdir: Workdir, task: Task, config: ConfigDict) -> Outcome | None:
    if config.train.then_evaluate and "test" in sources.split_names(task.data()):
        return Job(workdir, task, "test").run()
    return None


def beside_the_paper(workdir: Workdir, task: Task) -> str:
    """Scores the test split as the authors do. Returns what to tell the user, if anything."""
    if not has_a_row(task):
        return ""
    published = PublishedTask(task.model)
    if "test" not in sources.split_names(published.data()):  # Only prepared data is here.
        advice = "The as-published scores need the videos, or `omnistvg prepare` to be run again."
        return advice if hosts.is_first() else ""
    return Job(workdir, published, "test", beside=True).run().said


def gains(workdir: Workdir, task: Task, tested: Outcome | None) -> list[str]:
    """Returns the scores before and after training, if the run kept step 0."""
    checkpoints, name = Checkpoints(workdir.checkpoints), task.config.train.best_by
    about = checkpoints.about(last := checkpoints.steps()[-1])
    if not (start := about.get("start")):
        return []
    best, count = about["best"], len(start["records"])
    rows = [(f"{count} validation records", start["score"], best["score"])]
    if tested:
        *_, old = Job(workdir, task, "test", "0").measure()
        rows.append(("the test split", old.headline[name], tested.headline[name]))
    said = [f"{name} on {where}: {a:.2f} before training, {b:.2f} after." for where, a, b in rows]
    if best["step"]:
        return [f"Chose step {best['step']} of {last}.", *said]
    return [f"Kept step 0: no step up to {last} was clearly better. More videos may help.", *said]


def _holds(folder: storage.Path, about: dict[str, Any]) -> bool:
    """Tells whether the folder has an evaluation of the same weights on the same data."""
    with contextlib.suppress(UserError, FileNotFoundError):
        earlier = {"long_videos": "thin"} | storage.read_object(folder / "metrics.json")
        return all(earlier.get(name) == value for name, value in about.items())
    return False
