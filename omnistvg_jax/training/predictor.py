"""Runs inference on a stream of examples, batching those of one shape."""

import collections
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from omnistvg_jax.structs import Params, stack
from omnistvg_jax.tasks.base import Task
from omnistvg_jax.training.parallel import Devices

Tagged = tuple[Any, Any]


class Predictor:
    """With its first argument bound, it is a task's `Forward`."""

    def __init__(self, task: Task, devices: Devices, videos_per_device: int) -> None:
        self._infer = devices.compile_inference(task)
        self._rows = videos_per_device * devices.count

    def __call__(self, params: Params, examples: Iterable[Tagged]) -> Iterator[Tagged]:
        running: collections.deque[Tagged] = collections.deque()
        for group in self._groups(examples):
            tags, inputs = zip(*group, strict=True)
            running.append((tags, self._infer(params, stack(inputs, self._rows))))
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


def _unstack(tags: Iterable[Any], outputs: Any) -> Iterator[Tagged]:
    outputs = jax.device_get(outputs)
    for row, tag in enumerate(tags):
        yield tag, jax.tree.map(operator.itemgetter(row), outputs)
