"""Runs inference over a split. Each host takes its own videos, so any size of split will do."""

import base64
import collections
import dataclasses
import functools
import logging
import operator
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from omnistvg_jax import progress
from omnistvg_jax.journal import Journal
from omnistvg_jax.splits import Split
from omnistvg_jax.structs import Params, checksum, stack
from omnistvg_jax.tasks.base import Evaluation, Task
from omnistvg_jax.training import hosts
from omnistvg_jax.training.devices import Devices

_log = logging.getLogger(__name__)
Tagged = tuple[Any, Any]


class Evaluator:
    def __init__(self, task: Task, videos_per_device: int, devices: Devices) -> None:
        """`devices` are those that hold the parameters, on all hosts."""
        self._task, self._local = task, Devices(devices.mesh.local_devices)
        self._rows = videos_per_device * self._local.count
        self._whole = devices.mesh.shape["fsdp"] == 1
        self._replicate = jax.jit(lambda params: params, out_shardings=devices.replicated)
        shardings = self._local.replicated, self._local.by_video
        self.infer = jax.jit(task.infer, in_shardings=shardings, out_shardings=shardings[1])

    def __call__(
        self,
        params: Params,
        split: Split,
        *,
        as_published: bool = False,
        swap: bool = False,
        job: object = None,
    ) -> Evaluation:
        """With `swap`, each video is given another's sentence.

        With a `job`, which is JSON that names the config, a stopped evaluation can go on.
        """
        given = split.with_swapped_sentences() if swap else split
        own = given.summaries[jax.process_index() :: jax.process_count()]
        params, predictions, journal = self.localize(params), {}, None
        if job is not None:
            # The prepared folder's name changes with its videos.
            data = str(split.annotation_path), own, as_published
            journal = Journal.cached(["eval", job, checksum(params), data])
            kept = {summary["key"]: journal.get(summary["key"]) for summary in own}
            predictions = {key: _unpack(text) for key, text in kept.items() if text}
            if predictions:
                _log.info("Going on after the %d records that are finished.", len(predictions))
        with hosts.together():
            if waiting := [summary for summary in own if summary["key"] not in predictions]:
                share = dataclasses.replace(given, summaries=waiting)
                forward = functools.partial(self.forward, params)
                found = self._task.predict(share, forward, as_published=as_published)
                shown = {"total": len(waiting), "leave": False, "disable": not hosts.is_first()}
                for key, prediction in progress.bar(found, "Evaluating", **shown):
                    predictions[key] = prediction
                    if journal:
                        journal.add(key, base64.b64encode(pickle.dumps(prediction)).decode())
        if journal:
            journal.finish()
        joined = {key: value for part in hosts.gather(predictions) for key, value in part.items()}
        return self._task.score(split, joined, as_published=as_published)

    def localize(self, params: Params) -> Params:
        """Returns whole copies on this host's devices."""
        return self._local.adopt(params if self._whole else self._replicate(params))

    def put(self, inputs: Any) -> Any:
        return jax.device_put(inputs, self._local.by_video)

    def forward(self, params: Params, examples: Iterable[Tagged]) -> Iterator[Tagged]:
        """With its first argument bound, this is a task's `Forward`."""
        running: collections.deque[Tagged] = collections.deque()
        for group in self._groups(examples):
            tags, inputs = zip(*group, strict=True)
            running.append((tags, self.infer(params, self.put(stack(inputs, self._rows)))))
            if len(running) > 1:  # The host decodes one batch while the devices run the next.
                yield from _unstack(*running.popleft())
        for tags, outputs in running:
            yield from _unstack(tags, outputs)

    def _groups(self, examples: Iterable[Tagged]) -> Iterator[list[Tagged]]:
        waiting = collections.defaultdict(list)
        for tag, inputs in examples:
            shapes = tuple(leaf.shape for leaf in jax.tree.leaves(inputs))
            waiting[shapes].append((tag, inputs))
            if len(waiting[shapes]) == self._rows:
                yield waiting.pop(shapes)
        yield from waiting.values()


def _unpack(text: str) -> Any:
    """Only this module's own journal, in the user's cache, is ever read this way."""
    return pickle.loads(base64.b64decode(text))


def _unstack(tags: Iterable[Any], outputs: Any) -> Iterator[Tagged]:
    outputs = jax.device_get(outputs)
    for row, tag in enumerate(tags):
        yield tag, jax.tree.map(operator.itemgetter(row), outputs)
