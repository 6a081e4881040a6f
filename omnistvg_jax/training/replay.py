"""Saves a step that was not finite, and runs it again from what was saved."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import tabulate

from omnistvg_jax.core import disks
from omnistvg_jax.core.arrays import Batch, Params, stack
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import failed_steps
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.models.base import Model, fake_batch
from omnistvg_jax.training import diagnosis
from omnistvg_jax.training import state as states
from omnistvg_jax.training.loader import Loader
from omnistvg_jax.training.optimizer import Optimizer
from omnistvg_jax.training.parallel import TrainStep
from omnistvg_jax.training.step import gradient_norms

_log = logging.getLogger(__name__)
_MAX_BATCH_BYTES = 2**30  # Of a larger batch, only the videos around the first bad one are saved.


def save_failure(
    workdir: Workdir,
    loader: Loader,
    accumulate: int,
    step: int,
    params: Params,
    videos: Sequence[int],
    explanation: str,
) -> None:
    """`step` counts from 1, and `videos` are the batch indices of the suspected videos."""
    folder, size = workdir.failed_steps, loader.sampler.batch_size
    first = min(videos, default=0)
    # Dropout masks depend on the padded length, so only videos of one such length are saved.
    lengths = loader.sampler.padded_frames(step - 1, accumulate)
    frames = int(lengths[first])
    same = np.flatnonzero(lengths == frames).tolist()
    video_bytes = sum(x.nbytes for x in jax.tree.leaves(loader.example(step - 1, first, frames)))
    count = int(np.clip(_MAX_BATCH_BYTES // video_bytes, 1, len(same)))
    indices, batch = same[min(same.index(first), len(same) - count) :][:count], None
    if disks.is_writer(folder):
        batch = stack([loader.example(step - 1, index, frames) for index in indices], count)
    crops, _ = loader.sampler.step(step - 1)
    keys = [crops[index].summary.key for index in indices]
    about = failed_steps.FailedStep(
        explanation=explanation, keys=keys, batch_size=size, accumulate=accumulate
    )
    failed_steps.save(folder, step, params, batch, about)
    command = workdir.command("replay", f"--step={step}")
    _log.warning("Step %d: %s\nTo run it again: %s", step, explanation, command)


@dataclasses.dataclass(frozen=True)
class Replay:
    is_finite: bool
    text: str


def replay(workdir: Workdir, model: Model, step: int | None, accumulate: int | None) -> Replay:
    """Computes the loss and the gradients of a saved step, by default the latest."""
    config, saved = model.config, Checkpoints(workdir.failed_steps).steps()
    if (step := step or max(saved, default=0)) not in saved:
        choices = f"only of the steps {', '.join(map(str, saved))}" if saved else "of no step"
        raise UserError(f"{workdir.path} has saved the batch {choices}.")
    devices = Devices(fsdp=config.parallel.fsdp)
    like = fake_batch(model, np.random.default_rng(0), 1, 1)
    params, batch, about = failed_steps.load(
        workdir.failed_steps, step, devices.abstract(model.shapes), like
    )
    accumulate, size = accumulate or about.accumulate, about.batch_size
    train_step = TrainStep(
        model, Optimizer(config.optimizer, step, size), devices, None, accumulate
    )

    def microbatches() -> Iterator[Batch]:
        rows = {int(index): row for row, index in enumerate(batch.index)}
        for indices in devices.batch_indices(size, accumulate):
            if (is_saved := np.isin(indices, batch.index)).any():
                taken = np.array([rows.get(index, 0) for index in indices.tolist()])
                own = jax.tree.map(lambda x, taken=taken: x[taken], batch)
                yield train_step.put(own.replace(index=np.where(is_saved, indices, np.int32(-1))))

    arguments = *states.split_frozen(params, model), devices.put(np.int32(step - 1))
    total = train_step.gradients(*arguments, microbatches())
    scalars = jax.device_get(total.terms | jax.jit(gradient_norms)(total.gradients))
    suspects = np.asarray(total.nonfinite)[batch.index]
    lines = [
        f"Step {step}, with {len(about.keys)} of its {size} videos.",
        tabulate.tabulate(sorted(scalars.items()), tablefmt="plain", floatfmt=".5g"),
    ]
    if is_finite := bool(np.isfinite(list(scalars.values())).all()):
        lines.append(f"The step is finite now. In training it was not: {about.explanation}")
    else:
        flags = train_step.find_nonfinite(*arguments, microbatches())
        lines.append(diagnosis.explain(jax.device_get(flags), scalars))
    if keys := [key for key, is_bad in zip(about.keys, suspects, strict=True) if is_bad]:
        lines.append(f"The videos whose loss is not finite: {', '.join(dict.fromkeys(keys))}.")
    return Replay(is_finite, "\n".join(lines))
