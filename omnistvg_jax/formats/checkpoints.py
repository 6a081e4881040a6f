"""Orbax checkpoints. Each stands alone: it holds the frozen parameters too."""

import contextlib
import logging
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util
from jax.experimental import multihost_utils

from omnistvg_jax.core import disks, hosts, outputs, storage
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.errors import UserError

FORMAT_VERSION = 1
_KEPT = 2
_STEP = re.compile("0|[1-9][0-9]*")
_log = logging.getLogger(__name__)


class CorruptCheckpointError(UserError):
    """A checkpoint cannot be read, whatever the config."""


class Checkpoints:
    """A checkpoint has the items params, ema, moment1, moment2 and frozen, and the JSON `about`.

    The latest one's `about` names the best, so the two can never disagree.
    """

    def __init__(self, folder: storage.Path) -> None:
        self._folder = epath.Path(storage.absolute(folder))

    def steps(self) -> list[int]:
        """Returns the steps whose checkpoints are complete, in order."""
        # Orbax would also take a copy such as "backup_2025" for a step.
        found = ocp.utils.checkpoint_steps_paths(self._folder)
        return sorted(int(path.name) for path in found if _STEP.fullmatch(path.name))

    def about(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            about = dict(ocp.JsonCheckpointHandler().restore(self._path(step) / "about"))
        storage.check_version(about.get("format_version"), FORMAT_VERSION, self._path(step))
        return about

    def choose(self, name: str) -> int:
        """Reads "latest", a step, or "best", which without a validation split is the latest."""
        if not (steps := self.steps()):
            raise UserError(f"{self._folder} has no checkpoint yet; let training run for longer.")
        if name in ("best", "latest"):
            best = self.best(steps[-1])
            return best["step"] if best and name == "best" else steps[-1]
        if name not in map(str, steps):
            choices = ", ".join(map(str, steps))
            raise UserError(f"There is no checkpoint {name!r}. Choose best, latest, {choices}.")
        return int(name)

    def best(self, step: int) -> dict[str, Any] | None:
        """Returns the best step and its score as of `step`, unless that checkpoint is gone."""
        best = self.about(step).get("best")
        return best if best and best["step"] in self.steps() else None

    def restore(self, step: int, **expected: Params) -> dict[str, Params]:
        """Reads the named items, with the shapes and the shardings of those given."""
        items: dict[str, Params] = {name: {} for name in expected}
        for name, item in expected.items():
            check_shapes(where := self._path(step) / name, self._stored(step, name), item)
            if not item:
                continue
            # A handler, unlike a checkpointer, does not wait for a host that has met damage.
            with self._reading(step), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
                found = reader.restore(where, args=ocp.args.StandardRestore(_nested(item)))
            items[name] = traverse_util.flatten_dict(found, sep="/")
        return items

    def restore_latest(self, **expected: Params) -> tuple[int, dict[str, Params]]:
        """Reads the latest checkpoint that is whole on all hosts, and sets later ones aside."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            fault = ""
            with hosts.synchronized():
                try:
                    items = self.restore(step, **expected)
                except CorruptCheckpointError as error:
                    fault = str(error).splitlines()[0]
            if not (fault := max(hosts.gather(fault))):
                break
            damaged[step] = fault
        else:
            faults = "".join(f"\n  {fault}" for fault in damaged.values())
            raise UserError(f"No checkpoint is whole. Move them away to start again.{faults}")
        writes = disks.is_writer(self._folder)
        with hosts.synchronized():
            for later, fault in damaged.items() if writes else ():
                _log.warning("%s Continuing from step %d.", fault, step)
                outputs.back_up(self._path(later))
        return step, items

    def copy_between_hosts(self, writes: bool) -> None:
        """Gives each disk the steps that only others have, as after a host is replaced."""
        known = hosts.gather(own := self.steps())
        for step in sorted(set().union(*known) - set(own).intersection(*known)):
            receives, whole = writes and step not in own, pathlib.Path(self._path(step))
            partial = whole.with_name(f"{step}{ocp.utils.TMP_DIR_SUFFIX}")
            holder = next(host for host, steps in enumerate(known) if step in steps)
            with hosts.synchronized():
                if receives and partial.exists():
                    epath.Path(partial).rmtree()
            files = [str(path.relative_to(whole)) for path in whole.rglob("*") if path.is_file()]
            names, sends = hosts.gather(files)[holder], jax.process_index() == holder
            folder = whole if sends else partial
            disks.copy_missing_files(
                {name: folder / name for name in names if sends or receives}, receives
            )
            with hosts.synchronized():
                if receives:
                    partial.rename(whole)

    def weights(self, step: int, expected: Params, *, ema: bool) -> Params:
        """Reads every parameter, whether or not that run froze the same ones."""
        name, was_frozen = "ema" if ema else "params", self._stored(step, "frozen")
        items = self.restore(
            step,
            **{name: {path: x for path, x in expected.items() if path not in was_frozen}},
            frozen={path: x for path, x in expected.items() if path in was_frozen},
        )
        return items[name] | items["frozen"]

    def _stored(self, step: int, name: str) -> Params:
        if name in self.about(step).get("empty", ()):
            return {}
        with self._reading(step):
            metadata = ocp.StandardCheckpointHandler().metadata(self._path(step) / name)
            stored = traverse_util.flatten_dict(metadata.tree, sep="/")
            return {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in stored.items()}

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, this one among them.
            cause = f"{error}\n".splitlines()[0].partition(" [")[0].rstrip(".")
            raise CorruptCheckpointError(
                f"{self._path(step)} is damaged: {cause}.\nThe training command sets it aside and "
                "continues from an earlier one, which --checkpoint=STEP reads."
            ) from error

    def _path(self, step: int) -> epath.Path:
        return self._folder / str(step)


class CheckpointWriter(Checkpoints):
    """Saves in the background, and deletes an old checkpoint only once newer ones are whole.

    Orbax's CheckpointManager is not used, as it also deletes them after a save that failed.
    Hosts that share the folder each write their shards. Otherwise the first writes it all,
    and the other disks get their copies at the next save or at the end.
    """

    def __init__(self, folder: storage.Path, kept_up_to: int = -1) -> None:
        super().__init__(folder)
        self._kept_up_to = kept_up_to
        keepers = disks.writer_hosts(self._folder)
        self._is_shared, self._is_keeper = not any(keepers), jax.process_index() in keepers
        options = ocp.options.MultiprocessingOptions()
        own = ocp.multihost.process_index()  # On a TPU pod, it need not be JAX's.
        if not self._is_shared:
            options = ocp.options.MultiprocessingOptions(own, {own}, f"host{own}")
        # Orbax writes NumPy arrays only on its own first process.
        self._saves = self._is_shared or own == 0
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        arrays = ocp.StandardCheckpointHandler(multiprocessing_options=options)
        handlers.add(None, ocp.args.StandardSave, arrays)
        handlers.add(
            None, ocp.args.JsonSave, ocp.JsonCheckpointHandler(multiprocessing_options=options)
        )
        composite = ocp.CompositeCheckpointHandler(
            handler_registry=handlers, composite_options=ocp.CompositeOptions(options)
        )
        self._writer = ocp.AsyncCheckpointer(composite, multiprocessing_options=options)
        with hosts.synchronized():
            if self._is_keeper:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._prune()

    def save(self, step: int, items: dict[str, Params], about: dict[str, Any]) -> None:
        """Returns once the arrays are copied."""
        self.finish()
        if not self._is_shared:
            items = jax.tree.map(self._whole, items)
            if not self._saves:
                return
        arrays = {name: ocp.args.StandardSave(_nested(own)) for name, own in items.items() if own}
        if empty := sorted(items.keys() - arrays.keys()):  # Orbax refuses to save those.
            about = about | {"empty": empty}
        described = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **about})
        with self._reporting():
            self._writer.save(self._path(step), args=ocp.args.Composite(about=described, **arrays))

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._reporting():
            self._writer.check_for_errors()

    def close(self) -> None:
        """Waits for this host's part alone, since the others may not have met its fault."""
        with self._reporting():
            self._writer.close()

    def _whole(self, array: jax.Array) -> np.ndarray | None:
        if not array.is_fully_replicated:
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.array(array) if self._saves else None

    def finish(self) -> None:
        """Waits for the last save to be whole on every disk."""
        with hosts.synchronized(), self._reporting():
            self._writer.wait_until_finished()
        if not self._is_shared:
            self.copy_between_hosts(self._is_keeper)
        with hosts.synchronized():
            if self._is_keeper:
                self._prune()

    def _prune(self) -> None:
        """Also removes what an interrupted save left."""
        if not self._folder.exists():  # A bucket has no empty folders.
            return
        steps = self.steps()
        # Step 0 is saved only of a model that works untrained, to be compared with.
        kept = {*steps[-_KEPT:], self.choose("best"), *{0} & {*steps}} if steps else set()
        kept |= {step for step in steps if step <= self._kept_up_to}
        for entry in self._folder.iterdir():
            name = entry.name.partition(ocp.utils.TMP_DIR_SUFFIX)[0]
            if _STEP.fullmatch(name) and entry.name not in map(str, kept):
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
