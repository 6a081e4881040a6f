"""Scores a model on a split. Each host takes its own videos, so any size of split will do."""

import base64
import logging
import pickle

import jax

from omnistvg_jax.core import hosts, progress
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.inference.batching import Batcher
from omnistvg_jax.inference.trained import TrainedEngine
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.base import Evaluation, Task

_log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, task: Task, devices: Devices, long_videos: str = "thin") -> None:
        self._task, self._long_videos = task, long_videos
        self._batcher = Batcher(task.model, task.config.inference.videos_per_device, devices)

    def __call__(
        self,
        params: Params,
        split: Split,
        calibration: Calibration | None,
        *,
        swap: bool = False,
        resume: bool = False,
    ) -> Evaluation:
        """`swap` gives each video another's sentence. With `resume`, a stopped one goes on."""
        return self._task.score(split, self._predict(params, split, calibration, swap, resume))

    def calibrate(self, params: Params, split: Split) -> tuple[Evaluation, Calibration | None]:
        """Fits the model's calibration, if it has one, to the split, and scores it with that."""
        found = self._predict(params, split, None, swap=False, resume=False)
        if prior := self._task.model.calibration():
            fitted = prior.fitted(self._task.ground_truth(split), found)
            return self._task.score(split, {key: fitted(own) for key, own in found.items()}), fitted
        return self._task.score(split, found), None

    def _predict(
        self,
        params: Params,
        split: Split,
        calibration: Calibration | None,
        swap: bool,
        resume: bool,
    ) -> dict[str, Grounding]:
        task, given = self._task, split.with_swapped_sentences() if swap else split
        params, predictions, journal = self._batcher.localize(params), {}, None
        engine = TrainedEngine(task.model, params, self._batcher, self._long_videos, calibration)
        own = given.summaries[jax.process_index() :: jax.process_count()]
        if resume:  # The prepared folder's name changes with its videos.
            data = str(split.annotation_path), list(map(vars, own))
            journal = Journal.cached(["eval", engine.identity(), data])
            # Only this journal, in the user's own cache, is ever unpickled.
            kept = {summary.key: journal.get(summary.key) for summary in own}
            predictions = {k: pickle.loads(base64.b64decode(v)) for k, v in kept.items() if v}
            if predictions:
                _log.info("Going on after the %d records that are finished.", len(predictions))
        waiting = [summary for summary in own if summary.key not in predictions]
        with hosts.synchronized():
            samples = ((s.key, task.read_sample(given, s)) for s in waiting)
            found = engine.predict_samples(samples, DecodeOptions(), given)
            shown = {"total": len(waiting), "leave": False, "disable": not hosts.is_first()}
            for key, prediction in progress.bar(found, "Evaluating", **shown):
                predictions[key] = prediction
                if journal:
                    journal.add(key, base64.b64encode(pickle.dumps(prediction)).decode())
        if journal:
            journal.finish()
        return {key: found for part in hosts.gather(predictions) for key, found in part.items()}
