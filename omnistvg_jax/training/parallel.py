"""Wraps the loss and the update for a mesh, under `jit` or `pmap`."""

import concurrent.futures
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax

from omnistvg_jax.core.arrays import Batch, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import matching
from omnistvg_jax.training import state as states
from omnistvg_jax.training import step as steps
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import Report, Share


class TrainStep:
    """Runs `gradients` on each part of the batch, then `update` on their sum.

    These are separate programs, so that only the first is compiled for each length of video.
    Python loops over the parts, because a CPU runs convolutions very slowly in `lax.scan`.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        devices: Devices,
        matcher: matching.Matcher | None = None,
    ) -> None:
        config = model.config
        self._devices, self._seed = devices, np.uint32(config.seed)
        self._pmap = config.parallel.mode == "pmap"
        self._matcher = matcher or matching.MATCHERS[config.matcher]
        self._differentiate = functools.partial(
            steps.differentiate, model=model, batch_size=optimizer.batch_size
        )
        trained, self._frozen = devices.abstract(states.shapes(model))
        self._state = TrainState(
            devices.abstract(np.int32(0)), trained, trained, (trained, trained)
        )
        self._gradients = self._under_pmap() if self._pmap else self._under_jit(trained)
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self._update = jax.jit(
            functools.partial(steps.update, optimizer=optimizer),
            out_shardings=(devices.shardings(self._state), devices.replicated, devices.replicated),
            donate_argnums=0,
        )
        self._compiled_update: concurrent.futures.Future[Any] | None = None

    def __call__(
        self, state: TrainState, frozen: Params, parts: Iterable[Batch]
    ) -> tuple[TrainState, Report]:
        """Uses up `state`. The parts come from `put`."""
        self._compiled_update = self._compiled_update or self._compile_update()
        total: Any = None
        for part in parts:
            share = self._gradients(state.params, frozen, state.step, self._seed, part)
            if self._pmap:  # It returns arrays that know only this host's devices.
                share = self._devices.adopt(share)
            total = share if total is None else self._add(total, share)
        update = self._compiled_update.result()
        state, scalars, applied = update(state, total.gradients, total.terms["loss"])
        return state, Report(total.terms | scalars, applied, total.faulty)

    def put(self, rows: Batch) -> Batch:
        """Sends this host's rows of a batch to its devices."""
        by_video = self._devices.by_video
        if self._pmap:
            local = len(by_video.addressable_devices)
            by_video = jax.NamedSharding(self._devices.mesh.local_mesh, by_video.spec)
            split = jax.tree.map(lambda x: x.reshape(local, -1, *x.shape[1:]), rows)
            return jax.device_put(split, by_video)
        return jax.make_array_from_process_local_data(by_video, rows)

    def trace(self, part: Batch) -> tuple[Any, Any]:
        """Traces the gradients and the update as `jit` runs them. `part` may be abstract."""
        state, devices = self._state, self._devices
        part = devices.abstract(part, devices.by_video)
        program = self._under_jit(state.params) if self._pmap else self._gradients
        gradients = program.trace(state.params, self._frozen, state.step, self._seed, part)
        return gradients, self._trace_update()

    def _compile_update(self) -> concurrent.futures.Future[Any]:
        """On another core, while Python traces the gradients."""
        apart = concurrent.futures.ThreadPoolExecutor(1)
        compiled = apart.submit(self._trace_update().lower().compile)
        apart.shutdown(wait=False)
        return compiled

    def _trace_update(self) -> Any:
        loss = self._devices.abstract(np.float32(0))
        return self._update.trace(self._state, self._state.params, loss)

    def _under_jit(self, trained: Params) -> Any:
        devices, spec = self._devices, self._devices.by_video.spec
        # Under plain jit, a callback would gather every video's costs on one device.
        matcher = jax.shard_map(
            self._matcher, mesh=devices.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )

        def gradients(params: Params, frozen: Params, *others: Any) -> Share:
            # Left to itself, XLA might keep the parameters apart and move the videos instead.
            whole = jax.lax.with_sharding_constraint((params, frozen), devices.replicated)
            return self._differentiate(*whole, *others, matcher=matcher)

        shardings: Any = devices.shardings(trained), devices.replicated, devices.replicated
        # Products that share a factor would be merged, and joining and parting them costs more.
        options = {"xla_gpu_dot_merger_threshold_mb": 0} if devices.all[0].platform == "gpu" else {}
        return jax.jit(gradients, out_shardings=Share(*shardings), compiler_options=options)

    def _under_pmap(self) -> Any:
        def gradients(*arguments: Any) -> Share:
            gather = functools.partial(jax.lax.all_gather, axis_name="videos", tiled=True)
            share = self._differentiate(*arguments, matcher=self._matcher, gather=gather)
            return jax.lax.psum(share, "videos")

        in_axes = None, None, None, None, 0
        return jax.pmap(
            gradients, "videos", in_axes=in_axes, out_axes=None, devices=self._devices.all
        )
