"""Runs a network on all of this host's devices, in batches of examples of equal shape."""

import collections
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.arrays import Params, stack
from omnistvg_jax.core.devices import Devices

Tagged = tuple[Any, Any]  # Any label that identifies an example, with its inputs or outputs.


class Batcher:
    def __init__(
        self, infer: Callable[[Params, Any], Any], examples_per_device: int, devices: Devices
    ) -> None:
        """`devices` are those that hold the parameters, on all hosts."""
        self._local = Devices(devices.mesh.local_devices)
        self._rows = examples_per_device * self._local.count
        self._is_replicated = devices.mesh.shape["fsdp"] == 1
        self._replicate = jax.jit(lambda params: params, out_shardings=devices.replicated)
        shardings = self._local.replicated, self._local.batch_sharding
        self.infer = jax.jit(
            infer,
            in_shardings=shardings,
            out_shardings=shardings[1],
            compiler_options=xla_workarounds.compiler_options(devices.all[0].platform),
        )

    def localize(self, params: Params) -> Params:
        """Returns whole copies on this host's devices."""
        return self._local.as_replicated(params if self._is_replicated else self._replicate(params))

    def put(self, inputs: Any) -> Any:
        return jax.device_put(inputs, self._local.batch_sharding)

    def __call__(self, params: Params, examples: Iterable[Tagged]) -> Iterator[Tagged]:
        """Maps (tag, one example's inputs) to (tag, outputs). Each shape keeps its order."""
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


def _unstack(tags: Iterable[Any], outputs: Any) -> Iterator[Tagged]:
    outputs = jax.device_get(outputs)
    for row, tag in enumerate(tags):
        yield tag, jax.tree.map(operator.itemgetter(row), outputs)
