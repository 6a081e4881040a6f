"""A run's scalars, in `metrics.jsonl` for TensorBoard and, if asked, at Weights & Biases."""

import json
import logging
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Self

import tensorboardX

from omnistvg_jax.core import hosts, outputs, storage
from omnistvg_jax.core.errors import TerminatedError
from omnistvg_jax.training import wandb_log

_log = logging.getLogger(__name__)
_NAME = "metrics.jsonl"


def read_history(workdir: storage.Path) -> list[dict[str, float]]:
    path = workdir / _NAME
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append({"step": (row := json.loads(line))["step"], **row})
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):  # Half a last line is only a write that is under way.
                _log.warning("%s, line %d is damaged, and is left out.", path, number)
    return rows


class MetricWriter:
    """One host `writes` on each disk. A bucket cannot be appended to, so `flush` sends copies."""

    def __init__(
        self, workdir: storage.Path, step: int | None, wandb: str | None = None, writes: bool = True
    ) -> None:
        """Drops what an earlier attempt logged after `step`, if this one continues from it."""
        self._workdir, self._staging = workdir, tempfile.TemporaryDirectory()
        self._folder = pathlib.Path(self._staging.name if storage.is_remote(workdir) else workdir)
        self._board = self._tracked = None
        if writes:
            if wandb and hosts.is_first():  # An offline log must outlast the staging folder.
                local = pathlib.Path() if storage.is_remote(workdir) else self._folder
                self._tracked = wandb_log.start(wandb, workdir, local, continues=step is not None)
            if step is None and (old := workdir / _NAME).exists() and old.read_bytes():
                outputs.back_up(old)  # No checkpoint goes with it.
            step = step or 0
            kept = [json.dumps(row) + "\n" for row in read_history(workdir) if row["step"] <= step]
            storage.write_atomically(self._folder / _NAME, "".join(kept).encode())
            events = str(self._folder / "tensorboard")
            self._board = tensorboardX.SummaryWriter(events, purge_step=step + 1)

    def write(self, step: int, scalars: Mapping[str, float | None]) -> None:
        if self._board:
            with (self._folder / _NAME).open("a") as file:
                file.write(json.dumps({"step": step, **scalars}) + "\n")
            for name, value in scalars.items():
                if value is not None:
                    self._board.add_scalar(name, value, step)
        if self._tracked:
            self._tracked.log({"step": step, **scalars})

    def flush(self) -> None:
        if self._board:
            self._board.flush()
            if storage.is_remote(self._workdir):
                storage.copy_tree(self._folder, self._workdir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._staging:
            if self._board:
                self._board.close()
                self.flush()
            if self._tracked:
                if isinstance(error, TerminatedError):
                    self._tracked.mark_preempting()
                self._tracked.finish(exit_code=int(error is not None))
