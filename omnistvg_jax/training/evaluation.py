"""A run's evaluation: its scores, predictions and report, in the workdir."""

import contextlib
import dataclasses
from typing import Any

from omnistvg_jax.core import hosts, outputs, storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.pipelines import sources
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.report import moments, tubes
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.tasks.published import PublishedTask
from omnistvg_jax.tasks.tubes import TubeTask
from omnistvg_jax.training import logs
from omnistvg_jax.training.evaluator import Evaluator

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Job:
    workdir: Workdir
    task: Task
    split: str
    checkpoint: str = "best"
    swap: bool = False
    long_videos: str = "thin"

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

    def run(self) -> str:
        """Writes the results, and returns what to tell the user. Other hosts only help."""
        (split, step, evaluation), task = self.measure(), self.task
        if not hosts.is_first():
            return ""
        ema, published = task.config.inference.use_ema, isinstance(task, PublishedTask)
        kind = "moving average (EMA) of the weights" if ema else "raw weights"
        notes = [f"{len(evaluation.annotations)} {split.name} records; the {kind} at step {step}."]
        if split.skipped:
            fate = "are left out" if published else "score zero"
            notes.append(f"{len(split.skipped)} unusable records {fate}.")
        notes += ["As published: the labels chose which tubes to keep."] * published
        notes += ["Control: each video was given another video's sentence."] * self.swap
        notes += ["Long videos were seen in windows."] * (self.long_videos == "windows")
        folder = self.workdir.path / ("eval_swapped" if self.swap else "eval")
        about = {
            "format_version": FORMAT_VERSION,
            "annotations": str(split.source),
            "split": split.name,
            "step": step,
            "weights": "ema" if ema else "params",
            "used_labels": published,
            "swapped_sentences": self.swap,
            "long_videos": self.long_videos,
            "skipped": split.skipped,
        }
        if any(folder.glob("[!.]*")) and not _holds(folder, about):
            outputs.keep(folder)
        outputs.write(folder / "metrics.json", storage.to_json(about | evaluation.scores))
        task.write_predictions(folder, evaluation)
        page = folder / "report.html", evaluation, notes, logs.read_history(self.workdir.path)
        if isinstance(task, TubeTask):
            tubes.write(*page, split.source.parent / split.about["videos"], task.position_base)
        else:
            moments.write(*page)
        return "\n".join([*notes, "", evaluation.table, "", f"Report: {page[0]}"])


def _holds(folder: storage.Path, about: dict[str, Any]) -> bool:
    """Tells whether the folder has an evaluation of the same weights on the same data."""
    with contextlib.suppress(UserError, FileNotFoundError):
        earlier = {"long_videos": "thin"} | storage.read_object(folder / "metrics.json")
        return all(earlier.get(name) == value for name, value in about.items())
    return False
