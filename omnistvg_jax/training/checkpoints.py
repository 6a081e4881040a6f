"""Orbax checkpoints. Each stands alone: it holds the frozen parameters too."""

import contextlib
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.structs import Params
from omnistvg_jax.training import hosts
from omnistvg_jax.training.state import TrainState

FORMAT_VERSION = 1
_KEPT = 2


class Checkpoints:
    """A checkpoint has the items params, ema, moment1, moment2 and frozen, and the JSON `about`.

    The latest one's `about` names the best, so the two can never disagree.
    """

    def __init__(self, folder: storage.Path) -> None:
        self._folder = epath.Path(storage.absolute(folder))

    def steps(self) -> list[int]:
        """Returns the steps whose checkpoints are complete, in order."""
        return sorted(ocp.utils.checkpoint_steps(self._folder))

    def about(self, step: int) -> dict[str, Any]:
        about = storage.read_json(self._path(step) / "about" / "metadata")
        storage.check_version(about.get("format_version"), FORMAT_VERSION, self._path(step))
        return about

    def choose(self, name: str) -> int:
        """Reads "latest", a step, or "best", which without a validation split is the latest."""
        if not (steps := self.steps()):
            raise UserError(f"{self._folder} has no checkpoint yet; let training run for longer.")
        if name in ("best", "latest"):
            best = self.about(steps[-1]).get("best")
            return best["step"] if best and name == "best" else steps[-1]
        if name not in map(str, steps):
            choices = ", ".join(map(str, steps))
            raise UserError(f"There is no checkpoint {name!r}. Choose best, latest, {choices}.")
        return int(name)

    def restore(self, step: int, **expected: Params) -> dict[str, Params]:
        """Reads the named items, with the shapes and the shardings of those given."""
        self.about(step)
        where = self._path(step)
        targets = {name: ocp.args.StandardRestore(_nested(item)) for name, item in expected.items()}
        try:
            for name, item in expected.items():
                check_shapes(where / name, _stored(where / name), item)
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                items = reader.restore(where, args=ocp.args.Composite(**targets))
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{where} is damaged: {str(error).splitlines()[0]}") from error
        return {name: traverse_util.flatten_dict(items[name], sep="/") for name in expected}

    def weights(self, step: int, trained: Params, frozen: Params, *, ema: bool) -> Params:
        """Reads every parameter, whether or not that run froze the same ones."""
        name = "ema" if ema else "params"
        was_frozen, expected = _stored(self._path(step) / "frozen").keys(), trained | frozen
        items = self.restore(
            step,
            **{name: {path: x for path, x in expected.items() if path not in was_frozen}},
            frozen={path: x for path, x in expected.items() if path in was_frozen},
        )
        return items[name] | items["frozen"]

    def _path(self, step: int) -> epath.Path:
        return self._folder / str(step)


class CheckpointWriter(Checkpoints):
    """Saves in the background, and deletes an old checkpoint only once newer ones are whole.

    Orbax's CheckpointManager is not used, as it also deletes them after a save that failed.
    """

    def __init__(self, folder: storage.Path) -> None:
        super().__init__(folder)
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        with hosts.together():
            if hosts.is_first():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._prune()

    def save(self, step: int, state: TrainState, frozen: Params, about: dict[str, Any]) -> None:
        """Returns once the arrays are copied."""
        self._finish()
        items = {"params": state.params, "ema": state.ema, "frozen": frozen}
        items["moment1"], items["moment2"] = state.moments
        arrays = {name: ocp.args.StandardSave(_nested(params)) for name, params in items.items()}
        described = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **about})
        with self._reporting():
            self._writer.save(self._path(step), args=ocp.args.Composite(about=described, **arrays))

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._reporting():
            self._writer.check_for_errors()

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self._writer.close()

    def _finish(self) -> None:
        with self._reporting():
            self._writer.wait_until_finished()
        with hosts.together():
            if hosts.is_first():
                self._prune()

    def _prune(self) -> None:
        """Also removes what an interrupted save left."""
        if not self._folder.exists():  # A bucket has no empty folders.
            return
        steps = self.steps()
        kept = {*steps[-_KEPT:], self.choose("best")} if steps else set()
        for entry in self._folder.iterdir():
            name = entry.name.partition(".orbax-checkpoint-tmp")[0]
            if name.isdigit() and entry.name not in map(str, kept):
                entry.rmtree()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"Cannot save a checkpoint in {self._folder}: {str(error).partition(' [')[0]}\n"
                "The earlier checkpoints are whole, and the same command continues from them."
            ) from error


def _nested(params: Params) -> Any:
    return traverse_util.unflatten_dict(params, sep="/")


def _stored(item: epath.Path) -> Params:
    metadata = ocp.StandardCheckpointHandler().metadata(item)
    return traverse_util.flatten_dict(metadata.tree, sep="/")


def check_shapes(item: storage.Path, stored: Params, expected: Params) -> None:
    """Orbax would find a misfit only while reading, and leave its other reads to fail loudly."""
    found, wanted = (
        {path: tuple(value.shape) for path, value in params.items()}
        for params in (stored, expected)
    )
    for path in sorted(found.keys() | wanted.keys()):
        if found.get(path) != wanted.get(path):
            raise UserError(
                f"{item} does not fit the config: {path} is {found.get(path, 'absent')} there, "
                f"and {wanted.get(path, 'absent')} in the config."
            )
