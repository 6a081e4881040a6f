"""Starts a new run from a checkpoint of another, with its step and its optimiser's state."""

import dataclasses
from typing import Self

from omnistvg_jax.core import storage
from omnistvg_jax.core.arrays import matches
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.checkpoints import Checkpoints
from omnistvg_jax.formats.run_record import RunRecord
from omnistvg_jax.formats.workdir import FieldChanges, Workdir, parse_init_from

# These fields decide the checkpoint's arrays or the assets, or apply only at step 0.
_FIXED_FIELDS = (
    *("task", "model_name", "model.*", "weights.*", "init_from"),
    *("optimizer.frozen", "code.optimizer", "train.overfit"),
)


@dataclasses.dataclass(frozen=True)
class Fork:
    source: Workdir
    step: int

    @classmethod
    def open(cls, name: str) -> Self:
        """Reads `WORKDIR/checkpoints/STEP`, or `WORKDIR` for its latest checkpoint."""
        source, checkpoint = parse_init_from(name, default="latest")
        source.copy_between_hosts()
        source.stored_config()  # Raises a clear error if the folder holds no run.
        if source.is_export():
            raise UserError(f"{name} has no optimiser state; pass it as --config.init_from.")
        return cls(source, Checkpoints(source.checkpoints).choose(checkpoint))

    def __str__(self) -> str:
        return str(storage.absolute(self.source.checkpoints) / str(self.step))

    def describe(self, changes: FieldChanges) -> list[str]:
        """Lists the changes to the config, or refuses one that the checkpoint cannot follow."""
        for name, (old, new) in changes.items():
            # AdamW and LAMB have the same state, and Muon has another.
            changes_state = name == "optimizer.name" and "muon" in (old, new)
            if changes_state or (matches(name, _FIXED_FIELDS) and not name.endswith("dropout")):
                raise UserError(
                    f"A fork cannot change {name} from {old!r} to {new!r}. To start a new run from "
                    f"these weights instead, pass --config.init_from={self}."
                )
        return [f"{name} (from {old!r} to {new!r})" for name, (old, new) in changes.items()]


def check_resumes_fork(name: str, workdir: Workdir, record: RunRecord | None) -> None:
    """Lets the command that forked a run resume it, even if that checkpoint is gone by now."""
    source, checkpoint = parse_init_from(name, default="")
    origins = [start["fork"] for start in (record.starts if record else ()) if "fork" in start]
    folder, _, step = "".join(origins[-1:]).rpartition("/")
    if folder != str(storage.absolute(source.checkpoints)) or checkpoint not in ("", step):
        raise UserError(
            f"{workdir.path} holds a run that was not forked from {name}. Choose a new --workdir."
        )
