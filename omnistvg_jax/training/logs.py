"""Writes a run's scalars to `metrics.jsonl`, to TensorBoard and, if asked, to Weights & Biases."""

import contextlib
import json
import pathlib
import tempfile
from collections.abc import Mapping

import tensorboardX

from omnistvg_jax.core import hosts, outputs, storage
from omnistvg_jax.report.history import FILE_NAME, read_history
from omnistvg_jax.training import wandb_log


class MetricWriter(contextlib.ExitStack):
    """A context manager. Of the hosts that share a disk, all but the writer do nothing."""

    def __init__(
        self, workdir: storage.Path, resumed_step: int | None, wandb: str | None, is_writer: bool
    ) -> None:
        """Drops the rows that an interrupted attempt logged after `resumed_step`."""
        super().__init__()
        self._workdir, self._is_remote = workdir, storage.is_remote(workdir)
        self._tensorboard, self._wandb, resuming = None, None, resumed_step is not None
        if not is_writer:
            return
        if wandb and hosts.is_first():
            self._wandb = self.enter_context(wandb_log.start(wandb, workdir, resuming))
        # A bucket cannot be appended to, so we write to a local folder, which `flush` uploads.
        folder = self.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else workdir
        self._folder, step = pathlib.Path(folder), resumed_step or 0
        if not resuming and (old := workdir / FILE_NAME).exists() and old.read_bytes():
            outputs.back_up(old)  # It is from an attempt that saved no checkpoint.
        kept = [json.dumps(row) + "\n" for row in read_history(workdir) if row["step"] <= step]
        storage.write_atomically(self._folder / FILE_NAME, "".join(kept).encode())
        self.callback(self.flush)
        events = tensorboardX.SummaryWriter(str(self._folder / "tensorboard"), purge_step=step + 1)
        self._tensorboard = self.enter_context(events)

    def write(self, step: int, scalars: Mapping[str, float | None]) -> None:
        if self._tensorboard:
            with (self._folder / FILE_NAME).open("a") as file:
                file.write(json.dumps({"step": step, **scalars}) + "\n")
            for name, value in scalars.items():
                if value is not None:
                    self._tensorboard.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log({"step": step, **scalars})

    def flush(self) -> None:
        if self._tensorboard:
            self._tensorboard.flush()
            if self._is_remote:
                storage.copy_tree(self._folder, self._workdir)
