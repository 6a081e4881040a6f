"""Wraps the loss and the update for a mesh, under `jit` or `pmap`."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import matching
from omnistvg_jax.training import state as states
from omnistvg_jax.training import step as steps
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import Gathered, Objective, Report, Share


class TrainStep:
    """Runs `gradients` on each microbatch, then `update` on their sum.

    These are separate programs, so that only the first is compiled for each length of video.
    Python loops over the microbatches, because a CPU runs convolutions very slowly in `lax.scan`.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        devices: Devices,
        matcher: matching.Matcher | None = None,
    ) -> None:
        config = model.config
        self._model, self._batch_size = model, optimizer.batch_size
        self._devices, self._seed = devices, np.uint32(config.seed)
        self._pmap = config.parallel.mode == "pmap"
        self._matcher = matcher or matching.MATCHERS[config.matcher]
        trained, self._frozen = devices.abstract(states.shapes(model))
        self._state = TrainState(
            devices.abstract(np.int32(0)), trained, trained, (trained, trained)
        )
        sharded, whole = devices.shardings(trained), devices.replicated
        self._of_share: Any = Share(sharded, whole, whole, whole)  # type: ignore[arg-type]
        self._gradients = self._program(Objective.differentiate, self._of_share)
        self._collect = self._program(Objective.collect, whole)
        self._pull_back = self._program(Objective.pull_back, sharded)
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self._update = jax.jit(
            functools.partial(steps.update, optimizer=optimizer),
            out_shardings=(devices.shardings(self._state), devices.replicated, devices.replicated),
            donate_argnums=0,
        )
        self._compiled_update: concurrent.futures.Future[Any] | None = None

    def __call__(
        self, state: TrainState, frozen: Params, microbatches: Iterable[Batch]
    ) -> tuple[TrainState, Report]:
        """Uses up `state`. The microbatches come from `put`."""
        self._compiled_update = self._compiled_update or self._compile_update()

        def summed(program: Any, gathered: Gathered, total: Any = None) -> Any:
            for batch in microbatches:
                share = program(state.params, gathered, frozen, state.step, self._seed, batch)
                if self._pmap:  # It returns arrays that know only this host's devices.
                    share = self._devices.adopt(share)
                # Waiting keeps the host from filling the devices with microbatches to come.
                total = share if total is None else self._add(jax.block_until_ready(total), share)
            return total

        if self._gathered:
            microbatches = list(microbatches)
            total = summed(self._gradients, summed(self._collect, []))
            gradients = summed(self._pull_back, total.of_gathered, total.gradients)
        else:
            gradients = (total := summed(self._gradients, [])).gradients
        update = self._compiled_update.result()
        state, scalars, applied = update(state, gradients, total.terms["loss"])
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

    def trace(self, batch: Batch) -> tuple[Any, Any]:
        """Traces the gradients and the update as `jit` runs them. `batch` may be abstract."""
        program = self._gradients
        if self._pmap:
            program = self._under_jit(Objective.differentiate, self._of_share)
        return program.trace(*self._arguments(self._gathered, batch)), self._trace_update()

    @functools.cached_property
    def _gathered(self) -> Gathered:
        """The shapes of what has to be collected before any microbatch's loss can be found."""
        if self._model.config.train.accumulate == 1:
            return []
        batch = self._model.random_batch(np.random.default_rng(0), self._devices.count, 2)
        program = self._under_jit(Objective.collect, self._devices.replicated)
        shapes = jax.eval_shape(program, *self._arguments([], batch))
        return self._devices.abstract(shapes, self._devices.replicated)

    def _arguments(self, gathered: Gathered, batch: Batch) -> tuple[Any, ...]:
        state, batch = self._state, self._devices.abstract(batch, self._devices.by_video)
        return state.params, gathered, self._frozen, state.step, self._seed, batch

    def _compile_update(self) -> concurrent.futures.Future[Any]:
        """On another core, while Python traces the gradients."""
        apart = concurrent.futures.ThreadPoolExecutor(1)
        compiled = apart.submit(self._trace_update().lower().compile)
        apart.shutdown(wait=False)
        return compiled

    def _trace_update(self) -> Any:
        loss = self._devices.abstract(np.float32(0))
        return self._update.trace(self._state, self._state.params, loss)

    def _program(self, method: Callable[..., Any], shardings: Any) -> Any:
        """Returns a method of `Objective`, summed over the devices."""
        return self._under_pmap(method) if self._pmap else self._under_jit(method, shardings)

    def _objective(self, matcher: matching.Matcher, gather: Gather, *others: Any) -> Objective:
        return Objective(self._model, matcher, gather, self._batch_size, *others)

    def _under_jit(self, method: Callable[..., Any], shardings: Any) -> Any:
        devices, spec = self._devices, self._devices.by_video.spec
        # Under plain jit, a callback would gather every video's costs on one device.
        matcher = jax.shard_map(
            self._matcher, mesh=devices.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )

        def gradients(params: Params, gathered: Gathered, frozen: Params, *others: Any) -> Any:
            # Left to itself, XLA might keep the parameters apart and move the videos instead.
            params, frozen = jax.lax.with_sharding_constraint((params, frozen), devices.replicated)
            return method(self._objective(matcher, lambda x: x, frozen, *others), params, gathered)

        # Products that share a factor would be merged, and joining and parting them costs more.
        options = {"xla_gpu_dot_merger_threshold_mb": 0} if devices.all[0].platform == "gpu" else {}
        return jax.jit(gradients, out_shardings=shardings, compiler_options=options)

    def _under_pmap(self, method: Callable[..., Any]) -> Any:
        def gradients(params: Params, gathered: Gathered, *others: Any) -> Any:
            gather = functools.partial(jax.lax.all_gather, axis_name="videos", tiled=True)
            objective = self._objective(self._matcher, gather, *others)
            return jax.lax.psum(method(objective, params, gathered), "videos")

        in_axes = None, None, None, None, None, 0
        return jax.pmap(
            gradients, "videos", in_axes=in_axes, out_axes=None, devices=self._devices.all
        )
