"""Compiles the gradients and the update of `step.py` for a device mesh, under `jit` or `pmap`."""

import concurrent.futures
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
import optax

from omnistvg_jax.core import xla_workarounds
from omnistvg_jax.core.arrays import Batch, Gather, Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.models.base import Model, fake_batch
from omnistvg_jax.models.variables import is_state
from omnistvg_jax.ops import matching
from omnistvg_jax.training import diagnosis
from omnistvg_jax.training import state as states
from omnistvg_jax.training import step as steps
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.state import TrainState
from omnistvg_jax.training.step import Gathered, Objective, PartialGradients, Scalars, StepMetrics


@jax.jit
def _is_finite(loss: jax.Array, gradients: Params) -> jax.Array:
    return jax.numpy.isfinite(loss + optax.tree.norm(gradients))


class TrainStep:
    """Runs `gradients` on each microbatch, then `update` on their sum.

    These are separate programs, so that only the first is compiled for each length of video. The
    microbatches run in a Python loop, because a CPU runs convolutions very slowly in `lax.scan`.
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
        self._rate_factor = np.float32(optimizer.config.rate_factor)
        self._pmap = config.parallel.mode == "pmap"
        self._matcher = matcher or matching.MATCHERS[config.matcher]
        trained, self._frozen = devices.abstract(states.shapes(model))
        optimizer_state = devices.abstract(optimizer.shapes(trained))
        self._state = TrainState(devices.abstract(np.int32(0)), trained, trained, optimizer_state)
        sharded, replicated = devices.shardings(trained), devices.replicated
        self._output_shardings: Any = PartialGradients(sharded, *[replicated] * 5)  # type: ignore[arg-type]
        self._gradients = self._program(Objective.gradients, self._output_shardings)
        self._gather_features = self._program(Objective.gather_features, replicated)
        self._backpropagate = self._program(Objective.backpropagate_gathered, sharded)
        self._losses = self._program(Objective.losses, replicated, train=False)
        self._gather_for_losses = self._program(Objective.gather_features, replicated, train=False)
        self._find_nonfinite = self._program(diagnosis.find_nonfinite, replicated)
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self._update = jax.jit(
            functools.partial(steps.update, optimizer=optimizer),
            out_shardings=(devices.shardings(self._state), devices.replicated, devices.replicated),
            donate_argnums=0,
        )
        state_shardings = {p: x.sharding for p, x in self._frozen.items() if is_state(p)}
        self._update_state = jax.jit(steps.update_model_state, out_shardings=state_shardings)
        self._compiled_update: concurrent.futures.Future[Any] | None = None

    def __call__(
        self,
        state: TrainState,
        frozen: Params,
        microbatches: Iterable[Batch],
        on_gradients: Callable[[Params], None] | None = None,
    ) -> tuple[TrainState, StepMetrics]:
        """Runs one training step, and donates `state`. The microbatches come from `put`."""
        self._compiled_update = self._compiled_update or self._compile_update()
        frozen = frozen | state.model_state
        total = self.gradients(state.params, frozen, state.step, microbatches)
        if on_gradients:
            on_gradients(total.gradients)
        update, state = self._compiled_update.result(), state.replace(model_state={})
        loss = total.terms["loss"]
        state, scalars, applied = update(state, total.gradients, loss, self._rate_factor)
        if sums := total.model_state:
            old = {path: frozen[path] for path in sums}
            state = state.replace(model_state=self._update_state(old, sums, total.videos, applied))
        return state, StepMetrics(total.terms | scalars, applied, total.nonfinite)

    def start_run(self, seed: int, rate_factor: float) -> None:
        """Lets another run use the compiled programs, of which these two are inputs."""
        self._seed, self._rate_factor = np.uint32(seed), np.float32(rate_factor)

    def with_other_dropout(self) -> Self:
        """Returns a step that shares the compiled programs, and draws independent masks."""
        other = copy.copy(self)
        other._seed = ~self._seed  # A config's seed is below 2**31, so no run has this one.
        return other

    def start_compiling_update(self, earlier: Self | None = None) -> None:
        """Lets the update compile beside other work. `earlier` has it, if it has the same mesh."""
        if earlier and earlier._devices.mesh == self._devices.mesh:
            self._compiled_update = earlier._compiled_update
        self._compiled_update = self._compiled_update or self._compile_update()

    def is_finite(self, state: TrainState, frozen: Params, microbatches: Iterable[Batch]) -> bool:
        """Tells whether the step would be applied, and changes nothing."""
        total = self.gradients(state.params, frozen | state.model_state, state.step, microbatches)
        return bool(_is_finite(total.terms["loss"], total.gradients))

    def gradients(
        self, params: Params, frozen: Params, step: jax.Array, microbatches: Iterable[Batch]
    ) -> PartialGradients:
        """Returns the sum of the microbatches' gradients."""
        add_up = functools.partial(self._add_up, params, frozen, step)
        if not self._gathered:
            return add_up(microbatches, self._gradients, [])
        batches = list(microbatches)
        total = add_up(batches, self._gradients, add_up(batches, self._gather_features, []))
        gradients = add_up(batches, self._backpropagate, total.gathered_gradients, total.gradients)
        return total.replace(gradients=gradients)

    def losses(
        self, params: Params, frozen: Params, step: jax.Array, microbatches: Iterable[Batch]
    ) -> Scalars:
        """Returns the step's loss terms, with the network running as it does in inference."""
        return self._forward(
            self._losses, self._gather_for_losses, microbatches, params, frozen, step
        )

    def find_nonfinite(
        self, params: Params, frozen: Params, step: jax.Array, microbatches: Iterable[Batch]
    ) -> diagnosis.Flags:
        programs = self._find_nonfinite, self._gather_features
        return self._forward(*programs, microbatches, params, frozen, step)

    def _forward(
        self, program: Any, gather_features: Any, microbatches: Iterable[Batch], *weights: Any
    ) -> Any:
        add_up: Any = functools.partial(self._add_up, *weights)
        if not self._gathered:
            return add_up(microbatches, program, [])
        batches = list(microbatches)
        return add_up(batches, program, add_up(batches, gather_features, []))

    def _add_up(
        self,
        params: Params,
        frozen: Params,
        step: jax.Array,
        microbatches: Iterable[Batch],
        program: Any,
        gathered: Gathered,
        total: Any = None,
    ) -> Any:
        for batch in microbatches:
            partial = program(params, gathered, frozen, step, self._seed, batch)
            if self._pmap:  # pmap's outputs list only this host's devices.
                partial = self._devices.as_replicated(partial)
            # Blocking keeps the host from filling the devices with later microbatches.
            total = partial if total is None else self._add(jax.block_until_ready(total), partial)
            del partial  # Frees its memory before the next one is computed.
        return total

    def put(self, rows: Batch) -> Batch:
        """Sends this host's rows of a batch to its devices."""
        sharding = self._devices.batch_sharding
        if self._pmap:
            local = len(sharding.addressable_devices)
            sharding = jax.NamedSharding(self._devices.mesh.local_mesh, sharding.spec)
            split = jax.tree.map(lambda x: x.reshape(local, -1, *x.shape[1:]), rows)
            return jax.device_put(split, sharding)
        return jax.make_array_from_process_local_data(sharding, rows)

    def trace(self, batch: Batch) -> Any:
        """Traces the gradients as `jit` runs them. `batch` may be abstract."""
        program = self._gradients
        if self._pmap:
            program = self._under_jit(Objective.gradients, self._output_shardings)
        return program.trace(*self._arguments(self._gathered, batch))

    @functools.cached_property
    def _gathered(self) -> Gathered:
        """The shapes of the features that the loss needs from all microbatches, if any."""
        if self._accumulate == 1:
            return []
        batch = fake_batch(self._model, np.random.default_rng(0), self._devices.count, 2)
        program = self._under_jit(Objective.gather_features, self._devices.replicated)
        shapes = program.trace(*self._arguments([], batch)).out_info
        return self._devices.abstract(shapes, self._devices.replicated)

    def _arguments(self, gathered: Gathered, batch: Batch) -> tuple[Any, ...]:
        state, batch = self._state, self._devices.abstract(batch, self._devices.batch_sharding)
        return state.params, gathered, self._frozen, state.step, self._seed, batch

    def _compile_update(self) -> concurrent.futures.Future[Any]:
        """Compiles in another thread, while Python traces the gradients."""
        executor = concurrent.futures.ThreadPoolExecutor(1)
        loss = self._devices.abstract(np.float32(0))
        traced = self._update.trace(self._state, self._state.params, loss, self._rate_factor)
        compiled = executor.submit(traced.lower().compile)
        executor.shutdown(wait=False)
        return compiled

    def _program(self, method: Callable[..., Any], shardings: Any, *, train: bool = True) -> Any:
        """Returns a function of an `Objective`, summed over the devices."""
        if self._pmap:
            return self._under_pmap(method, train)
        return self._under_jit(method, shardings, train)

    def _objective(self, matcher: matching.Matcher, gather: Gather, *others: Any) -> Objective:
        return Objective(self._model, matcher, gather, self._batch_size, *others)

    def _under_jit(self, method: Callable[..., Any], shardings: Any, train: bool = True) -> Any:
        devices, spec = self._devices, self._devices.batch_sharding.spec
        # Under plain jit, a callback would gather every video's costs on one device.
        matcher = jax.shard_map(
            self._matcher, mesh=devices.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )

        def gradients(params: Params, gathered: Gathered, frozen: Params, *others: Any) -> Any:
            # Otherwise XLA might leave the parameters sharded, and move the activations instead.
            params, frozen = jax.lax.with_sharding_constraint((params, frozen), devices.replicated)
            objective = self._objective(matcher, lambda x: x, train, frozen, *others)
            return method(objective, params, gathered)

        options = xla_workarounds.compiler_options(platform := devices.all[0].platform)
        if platform == "gpu":  # Merging the matmuls that share an operand is slower here.
            options = {"xla_gpu_dot_merger_threshold_mb": 0}
        return jax.jit(gradients, out_shardings=shardings, compiler_options=options)

    def _under_pmap(self, method: Callable[..., Any], train: bool) -> Any:
        def gradients(params: Params, gathered: Gathered, *others: Any) -> Any:
            gather = functools.partial(jax.lax.all_gather, axis_name="videos", tiled=True)
            objective = self._objective(self._matcher, gather, train, *others)
            return jax.lax.psum(method(objective, params, gathered), "videos")

        in_axes = None, None, None, None, None, 0
        mapped = jax.pmap(
            gradients, "videos", in_axes=in_axes, out_axes=None, devices=self._devices.all
        )
        options = xla_workarounds.compiler_options(self._devices.all[0].platform)
        # Compiled ahead of time, pmap would expect all hosts' rows. Only the command line starts
        # several hosts, and it has already set these options for the whole process.
        if not options or jax.process_count() > 1:
            return mapped
        compiled: dict[str, Any] = {}  # `pmap` itself takes no options.

        def run(*arguments: Any) -> Any:
            shapes = repr(jax.tree.map(np.shape, (arguments[1], arguments[-1])))
            if shapes not in compiled:
                compiled[shapes] = mapped.lower(*arguments).compile(options)
            return compiled[shapes](*arguments)

        return run
