"""A run's scalars, in `metrics.jsonl` and for TensorBoard."""

import json
import pathlib
from collections.abc import Mapping

import tensorboardX

from omnistvg_jax import storage

_NAME = "metrics.jsonl"


def read_history(workdir: pathlib.Path) -> list[dict[str, float]]:
    path = workdir / _NAME
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    # A run that was killed may have left half a line.
    return [json.loads(line) for line in lines if line.endswith(b"}\n")]


class Logs:
    def __init__(self, workdir: pathlib.Path, step: int) -> None:
        """Drops what an earlier attempt logged after `step`, from which this one continues."""
        self._path = workdir / _NAME
        kept = [json.dumps(row) + "\n" for row in read_history(workdir) if row["step"] <= step]
        storage.write_atomically(self._path, "".join(kept).encode())
        self._board = tensorboardX.SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **scalars}) + "\n")
        for name, value in scalars.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._board.close()
