"""Wraps the loss and the update for a mesh, under `jit` or `pmap`."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import Model
from omnistvg_jax.ops import matching
from omnistvg_jax.training import state as states
from omnistvg_jax.training import step as steps
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import Gathered, Objective, PartialGradients, StepMetrics


@jax.jit
def _is_finite(loss: jax.Array, gradients: Params) -> jax.Array:
    return jax.numpy.isfinite(loss + optax.tree.norm(gradients))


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
        accumulate: int = 1,
    ) -> None:
        config = model.config
        self._model, self._batch_size, self._accumulate = model, optimizer.batch_size, accumulate
        self._devices, self._seed = devices, np.uint32(config.seed)
        self._pmap = config.parallel.mode == "pmap"
        self._matcher = matcher or matching.MATCHERS[config.matcher]
        trained, self._frozen = devices.abstract(states.shapes(model))
        self._state = TrainState(
            devices.abstract(np.int32(0)), trained, trained, (trained, trained)
        )
        sharded, whole = devices.shardings(trained), devices.replicated
        self._of_share: Any = PartialGradients(sharded, whole, whole, whole)  # type: ignore[arg-type]
        self._gradients = self._program(Objective.gradients, self._of_share)
        self._collect = self._program(Objective.gather_features, whole)
        self._pull_back = self._program(Objective.backpropagate_gathered, sharded)
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self._update = jax.jit(
            functools.partial(steps.update, optimizer=optimizer),
            out_shardings=(devices.shardings(self._state), devices.replicated, devices.replicated),
            donate_argnums=0,
        )
        self._compiled_update: concurrent.futures.Future[Any] | None = None

    def __call__(
        self, state: TrainState, frozen: Params, microbatches: Iterable[Batch]
    ) -> tuple[TrainState, StepMetrics]:
        """Uses up `state`. The microbatches come from `put`."""
        self._compiled_update = self._compiled_update or self._compile_update()
        total = self.gradients(state.params, frozen, state.step, microbatches)
        update = self._compiled_update.result()
        state, scalars, applied = update(state, total.gradients, total.terms["loss"])
        return state, StepMetrics(total.terms | scalars, applied, total.nonfinite)

    def is_finite(self, state: TrainState, frozen: Params, microbatches: Iterable[Batch]) -> bool:
        """Tells whether the step would be applied, and changes nothing."""
        total = self.gradients(state.params, frozen, state.step, microbatches)
        return bool(_is_finite(total.terms["loss"], total.gradients))

    def gradients(
        self, params: Params, frozen: Params, step: jax.Array, microbatches: Iterable[Batch]
    ) -> PartialGradients:
        """Returns the sum of the microbatches' shares."""

        def summed(program: Any, gathered: Gathered, total: Any = None) -> Any:
            for batch in microbatches:
                share = program(params, gathered, frozen, step, self._seed, batch)
                if self._pmap:  # It returns arrays that know only this host's devices.
                    share = self._devices.as_replicated(share)
                # Waiting keeps the host from filling the devices with microbatches to come.
                total = share if total is None else self._add(jax.block_until_ready(total), share)
                del share  # Or it would lie beside the next one.
            return total

        if not self._gathered:
            return summed(self._gradients, [])
        microbatches = list(microbatches)
        total = summed(self._gradients, summed(self._collect, []))
        return total.replace(
            gradients=summed(self._pull_back, total.gathered_gradients, total.gradients)
        )

    def put(self, rows: Batch) -> Batch:
        """Sends this host's rows of a batch to its devices."""
        by_video = self._devices.batch_sharding
        if self._pmap:
            local = len(by_video.addressable_devices)
            by_video = jax.NamedSharding(self._devices.mesh.local_mesh, by_video.spec)
            split = jax.tree.map(lambda x: x.reshape(local, -1, *x.shape[1:]), rows)
            return jax.device_put(split, by_video)
        return jax.make_array_from_process_local_data(by_video, rows)

    def trace(self, batch: Batch) -> Any:
        """Traces the gradients as `jit` runs them. `batch` may be abstract."""
        program = self._gradients
        if self._pmap:
            program = self._under_jit(Objective.gradients, self._of_share)
        return program.trace(*self._arguments(self._gathered, batch))

    @functools.cached_property
    def _gathered(self) -> Gathered:
        """The shapes of what has to be collected before any microbatch's loss can be found."""
        if self._accumulate == 1:
            return []
        batch = self._model.fake_batch(np.random.default_rng(0), self._devices.count, 2)
        program = self._under_jit(Objective.gather_features, self._devices.replicated)
        shapes = program.trace(*self._arguments([], batch)).out_info
        return self._devices.abstract(shapes, self._devices.replicated)

    def _arguments(self, gathered: Gathered, batch: Batch) -> tuple[Any, ...]:
        state, batch = self._state, self._devices.abstract(batch, self._devices.batch_sharding)
        return state.params, gathered, self._frozen, state.step, self._seed, batch

    def _compile_update(self) -> concurrent.futures.Future[Any]:
        """On another core, while Python traces the gradients."""
        apart, loss = (
            concurrent.futures.ThreadPoolExecutor(1),
            self._devices.abstract(np.float32(0)),
        )
        traced = self._update.trace(self._state, self._state.params, loss)
        compiled = apart.submit(traced.lower().compile)
        apart.shutdown(wait=False)
        return compiled

    def _program(self, method: Callable[..., Any], shardings: Any) -> Any:
        """Returns a method of `Objective`, summed over the devices."""
        return self._under_pmap(method) if self._pmap else self._under_jit(method, shardings)

    def _objective(self, matcher: matching.Matcher, gather: Gather, *others: Any) -> Objective:
        return Objective(self._model, matcher, gather, self._batch_size, *others)

    def _under_jit(self, method: Callable[..., Any], shardings: Any) -> Any:
        devices, spec = self._devices, self._devices.batch_sharding.spec
        # Under plain jit, a callback would gather every video's costs on one device.
        matcher = jax.shard_map(
            self._matcher, mesh=devices.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )

        def gradients(params: Params, gathered: Gathered, frozen: Params, *others: Any) -> Any:
            # Left to itself, XLA might keep the parameters apart and move the videos instead.
            params, frozen = jax.lax.with_sharding_constraint((params, frozen), devices.replicated)
            return method(self._objective(matcher, lambda x: x, frozen, *others), params, gathered)

        options = xla_workarounds.compiler_options(platform := devices.all[0].platform)
        if platform == "gpu":  # Products that share a factor would be merged, at a loss.
            options = {"xla_gpu_dot_merger_threshold_mb": 0}
        return jax.jit(gradients, out_shardings=shardings, compiler_options=options)

    def _under_pmap(self, method: Callable[..., Any]) -> Any:
        def gradients(params: Params, gathered: Gathered, *others: Any) -> Any:
            gather = functools.partial(jax.lax.all_gather, axis_name="videos", tiled=True)
            objective = self._objective(self._matcher, gather, *others)
            return jax.lax.psum(method(objective, params, gathered), "videos")

        in_axes = None, None, None, None, None, 0
        mapped = jax.pmap(
            gradients, "videos", in_axes=in_axes, out_axes=None, devices=self._devices.all
        )
        options = xla_workarounds.compiler_options(self._devices.all[0].platform)
        # Compiled ahead, it would take all hosts' rows. Several hosts come from a command, which
        # has set those options for the whole process.
        if not options or jax.process_count() > 1:
            return mapped
        compiled: dict[str, Any] = {}  # `pmap` itself takes no options.

        def run(*arguments: Any) -> Any:
            if (
                shapes := repr(jax.tree.map(np.shape, (arguments[1], arguments[-1])))
            ) not in compiled:
                compiled[shapes] = mapped.lower(*arguments).compile(options)
            return compiled[shapes](*arguments)

        return run
