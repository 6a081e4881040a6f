"""Orbax checkpoints. Each stands alone: it holds the frozen parameters too."""

import pathlib
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.structs import Params
from omnistvg_jax.training.state import TrainState

FORMAT_VERSION = 1
_KEPT = 2


class Checkpoints:
    """A checkpoint has one item for each of params, ema, moment1, moment2 and frozen."""

    def __init__(self, folder: pathlib.Path, *, read_only: bool = False) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=None if read_only else _KEPT, read_only=read_only, create=not read_only
        )
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, frozen: Params) -> None:
        """Returns once the arrays are copied; they are written in the background."""
        items = {"params": state.params, "ema": state.ema, "frozen": frozen}
        items["moment1"], items["moment2"] = state.moments
        arrays = {
            name: ocp.args.StandardSave(traverse_util.unflatten_dict(params, sep="/"))
            for name, params in items.items()
        }
        about = ocp.args.JsonSave({"format_version": FORMAT_VERSION})
        self._manager.save(step, args=ocp.args.Composite(about=about, **arrays))

    def restore(self, step: int, sharding: Any, **expected: Params) -> dict[str, Params]:
        """Reads the named items, which must have the shapes of those given."""

        def target(params: Params) -> Any:
            placed = {
                path: jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
                for path, value in params.items()
            }
            return ocp.args.StandardRestore(traverse_util.unflatten_dict(placed, sep="/"))

        where = self._folder / str(step)
        about = self._manager.restore(step, args=ocp.args.Composite(about=ocp.args.JsonRestore()))
        storage.check_version(about["about"].get("format_version"), FORMAT_VERSION, where)
        targets = ocp.args.Composite(**{name: target(item) for name, item in expected.items()})
        try:
            for name, item in expected.items():
                _check_shapes(where / name, item)
            items = self._manager.restore(step, args=targets)
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{where} is damaged: {str(error).splitlines()[0]}") from error
        return {name: traverse_util.flatten_dict(items[name], sep="/") for name in expected}

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()


def _check_shapes(item: pathlib.Path, expected: Params) -> None:
    """Orbax would find a misfit only while reading, and leave its other reads to fail loudly."""
    stored = ocp.StandardCheckpointHandler().metadata(epath.Path(item.absolute())).tree
    found, wanted = (
        {path: tuple(value.shape) for path, value in params.items()}
        for params in (traverse_util.flatten_dict(stored, sep="/"), expected)
    )
    for path in sorted(found.keys() | wanted.keys()):
        if found.get(path) != wanted.get(path):
            raise UserError(
                f"{item} does not fit the config: {path} is {found.get(path, 'absent')} there, "
                f"and {wanted.get(path, 'absent')} in the config."
            )
