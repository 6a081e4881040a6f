"""The folder of one run, or of the weights exported from one."""

import contextlib
import dataclasses
import functools
import json
import logging
import operator
import pathlib
import re
import shlex
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError
from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import code_copies, disks, fields, hosts, outputs, storage, user_code
from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.errors import UserError, first_line
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.formats import run_record
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.formats.checkpoints import Checkpoints, check_shapes
from omnistvg_jax.formats.run_record import RunRecord

_log = logging.getLogger(__name__)
ASSETS_VERSION = 1
EXPORT_VERSION = 1
_EXPORTED = "model.safetensors"
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_BESIDE_CHECKPOINTS = "config.json", "assets.json", run_record.NAME, "metrics.jsonl"
_HUB, _HUB_NAME = "hf://", r"\w[\w.-]*/\w[\w.-]*"
# Fields that may differ when a run continues.
_FREE_FIELDS = (
    *("defaults_version", "parallel.*", "matcher", "inference.*"),
    *("train.*steps", "train.epochs", "train.*_every", "train.then_evaluate", "train.accumulate"),
    *("train.checkpoint_minutes", "train.keep_checkpoints", "train.paper_row", "train.*_examples"),
    *("*.max_skipped", "model.remat", "model.fused_attention", "data.prepared_dir"),
)
FieldChanges = dict[str, tuple[Any, Any]]  # The stored and the new value of each config field.


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: storage.Path

    @classmethod
    def open(cls, source: str) -> "Workdir":
        """Takes a folder, or an export on the Hugging Face hub as `hf://USER/NAME[@REVISION]`."""
        if source.startswith(_HUB):
            return cls(_from_the_hub(source))
        path = storage.to_path(source)
        if re.fullmatch(_HUB_NAME, source) and not path.exists():
            raise UserError(
                f"There is no folder {source}. A model on the Hugging Face hub is named "
                f"{_HUB}{source}."
            )
        return cls(path)

    @property
    def checkpoints(self) -> storage.Path:
        return self.path / "checkpoints"

    @property
    def failed_steps(self) -> storage.Path:
        return self.path / "nonfinite"

    @property
    def code(self) -> storage.Path:
        return self.path / "code"

    def record(self) -> RunRecord | None:
        """Returns what `run.json` holds. Runs and exports of earlier releases have none."""
        return RunRecord.load(self.path)

    def has_checkpoint(self) -> bool:
        return bool(Checkpoints(self.checkpoints).steps())

    def copy_between_hosts(self) -> None:
        """Copies the run from the host with the latest checkpoint to every other host's disk."""
        reached = hosts.gather(Checkpoints(self.checkpoints).steps())
        if all(steps == reached[0] for steps in reached):
            return
        newest, own = max(reached, key=lambda steps: steps[-1:]), reached[jax.process_index()]
        writes = disks.is_writer(self.path)
        with hosts.synchronized():
            if writes and not set(own[-1:]) & set(newest):  # Its own files are of another run.
                for name in _BESIDE_CHECKPOINTS:
                    if (path := self.path / name).exists():
                        outputs.back_up(path)
        disks.copy_missing_files(
            {name: pathlib.Path(self.path / name) for name in _BESIDE_CHECKPOINTS}, writes
        )
        disks.sync_folder(pathlib.Path(self.code), writes)
        Checkpoints(self.checkpoints).copy_between_hosts(writes)

    def stored_config(self) -> ConfigDict:
        """Returns the config for inspection. Models are built from `read_config`."""
        if not (self.path / "config.json").is_file():
            raise UserError(
                f"{self.path} has no config.json. Pass the --workdir of a training run."
            )
        return settings.read(self.path / "config.json")

    def command(self, name: str, *flags: str) -> str:
        """Returns a command for this run, to be shown to the user who has just trained it."""
        trust = ["--trust-code"] * bool(user_code.needs_trust(self.stored_config().get("code", {})))
        return shlex.join(["omnistvg", name, f"--workdir={self.path}", *flags, *trust])

    def read_config(
        self, overrides: Mapping[str, str] | None = None, *, trust_code: bool = False
    ) -> ConfigDict:
        config = self.stored_config()
        for slot, name in config.get("code", {}).items():
            config.code[slot] = user_code.resolve_against(pathlib.Path(self.path), str(name))
        settings.override(config, overrides or {})
        if not trust_code and (names := user_code.needs_trust(config.get("code", {}))):
            raise UserError(
                f"Opening {self.path} would run the code {', '.join(names)}. If you trust it, pass "
                "--trust-code, or trust_code=True in Python."
            )
        return self.with_stored_code(config)

    def with_stored_code(self, config: ConfigDict) -> ConfigDict:
        """Imports the user's code, from the run's copy if a file has changed or is gone.

        A config that names other code than the run's is left as it is, but it may add a slot.
        """
        stored, record = dict(self.stored_config().get("code", {})), self.record()
        code = {slot: name for slot, name in config.get("code", {}).items() if slot in stored}
        names = (
            {slot: user_code.comparable(x) for slot, x in own.items()} for own in (code, stored)
        )
        if not (code and record and record.code) or operator.ne(*names):
            return config
        in_files = (slot for slot, name in stored.items() if user_code.file_of(name))
        copies = {slot: code_copies.copy_name(stored, slot) for slot in in_files}
        if not record.code.keys() >= set(copies.values()):  # config.json was given other code.
            return config
        user_code.forget_edited(code)
        edited = list(copies.values())
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            edited = changed_code(record, code)
        if edited and copies:
            _log.info("Using the run's copy of %s, which has changed or is gone.", edited[0])
            folder = self._local_code()
            code |= {
                s: f"{folder / copy}:{stored[s].rpartition(':')[2]}" for s, copy in copies.items()
            }
            config.code.update(code)
            user_code.forget_edited(code)
        for slot, name in code.items():
            user_code.load(slot, name)
        if edited := changed_code(record, code):
            raise UserError(
                f"{edited[0]} has changed since {self.path} was trained with it. Put back the copy "
                f"that is in {self.code}."
            )
        return config

    def _local_code(self) -> pathlib.Path:
        if not storage.is_remote(self.path):
            return pathlib.Path(self.code).resolve()
        folder = storage.cache_dir("code") / storage.digest(str(self.path))
        for name in (record.code or ()) if (record := self.record()) else ():
            if not fields.leaves_folder(name):
                storage.write_atomically(folder / name, (self.code / name).read_bytes())
        return folder

    def read_assets(self) -> dict[str, Any]:
        return storage.read_object(self.path / "assets.json", ASSETS_VERSION)

    def write(self, config: ConfigDict, assets: dict[str, Any]) -> None:
        content = storage.to_json({"format_version": ASSETS_VERSION, **assets})
        outputs.write(self.path / "assets.json", content)
        settings.save(config, self.path / "config.json")

    def read_weights(self, checkpoint: str, expected: Params, config: Recipe) -> tuple[int, Params]:
        """Returns the step, and every parameter with the shape and sharding of those given."""
        if not self.is_export():
            checkpoints = Checkpoints(self.checkpoints)
            step = checkpoints.choose(checkpoint)
            return step, checkpoints.weights(step, expected, ema=config.inference.use_ema)
        with storage.local_copy(path := self.path / _EXPORTED) as local:
            params, about = files.read(local), self._metadata()
        if checkpoint not in ("best", "latest", about["step"]):
            raise UserError(f"{self.path} holds only the weights of step {about['step']}.")
        check_shapes(path, params, expected)
        return int(about["step"]), {
            name: jax.make_array_from_callback(x.shape, expected[name].sharding, x.__getitem__)
            for name, x in params.items()
        }

    def weight_shapes(self, checkpoint: str) -> Params:
        """Returns the shape of every stored parameter, without reading its values."""
        if not self.is_export():
            checkpoints = Checkpoints(self.checkpoints)
            return checkpoints.weight_shapes(checkpoints.choose(checkpoint))
        tensors = {name: x for name, x in self._header().items() if name != "__metadata__"}
        return {name: jax.ShapeDtypeStruct(x["shape"], "float32") for name, x in tensors.items()}

    def about(self, step: int) -> dict[str, Any]:
        """Returns the metadata of that step's weights, such as their `calibration`."""
        if self.is_export():
            return json.loads(self._metadata().get("about", "{}"))
        return Checkpoints(self.checkpoints).about(step)

    def _header(self) -> dict[str, Any]:
        """Reads the export's header alone, which safetensors can do only for a local file."""
        with (path := self.path / _EXPORTED).open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            return storage.parse_json(file.read(size).decode(errors="replace"), path)

    def _metadata(self) -> dict[str, str]:
        about, path = self._header().get("__metadata__", {}), self.path / _EXPORTED
        storage.check_version(about.get("format_version"), str(EXPORT_VERSION), path)
        return about

    def is_export(self) -> bool:
        return (self.path / _EXPORTED).is_file()

    def write_weights(self, step: int, params: Params, about: Mapping[str, Any]) -> None:
        arrays = {name: np.array(value, order="C") for name, value in params.items()}
        metadata = {
            "format_version": str(EXPORT_VERSION),
            "step": str(step),
            "about": json.dumps(about),
        }
        outputs.write(
            self.path / _EXPORTED, safetensors.numpy.save(arrays, metadata), remember=False
        )

    def changed_fields(self, config: ConfigDict, defaults: Mapping[str, Any]) -> FieldChanges:
        """Returns the changes that affect training. An absent field has its value in `defaults`."""
        saved, given = ({**defaults, **comparable(x)} for x in (self.stored_config(), config))
        # A run that knows its data can tell whether another folder holds the same.
        free = *_FREE_FIELDS, *(("data.source", "data.features") if self.record() else ())
        return {
            name: (saved.get(name), given.get(name))
            for name in sorted(saved.keys() | given.keys())
            if saved.get(name) != given.get(name) and not matches(name, free)
        }

    def check_continues(self, config: ConfigDict, defaults: Mapping[str, Any]) -> None:
        """Refuses a config that would turn the run in this folder into another one."""
        changed = self.changed_fields(config, defaults).items()
        changes = [f"\n  {name}: {old!r} there, {new!r} now" for name, (old, new) in changed]
        if changes:
            raise UserError(
                f"{self.path} holds a run with another config. Choose another --workdir, to which "
                f"--fork={self.path} would bring its progress, or undo these changes to continue "
                f"it:{''.join(changes)}"
            )


def _from_the_hub(source: str) -> pathlib.Path:
    name, _, revision = source.removeprefix(_HUB).rstrip("/").partition("@")
    if not re.fullmatch(_HUB_NAME, name):
        raise UserError(f"A model on the Hugging Face hub is named {_HUB}USER/NAME, not {source}.")
    download = functools.partial(huggingface_hub.hf_hub_download, name, revision=revision or None)
    try:
        found = [download(file) for file in ("config.json", "assets.json", _EXPORTED)]
        # Exports of earlier releases have no run.json. The cache remembers a file's absence.
        cached = huggingface_hub.try_to_load_from_cache(
            name, run_record.NAME, revision=revision or None
        )
        with contextlib.suppress(EntryNotFoundError if cached else RemoteEntryNotFoundError):
            download(run_record.NAME)
    except Exception as error:  # The HTTP client's kinds differ between the hub's versions.
        raise UserError(
            f"The Hugging Face hub gave no exported model for {source}: {first_line(error)}."
        ) from error
    return pathlib.Path(found[0]).parent


def changed_code(record: RunRecord, code: Mapping[str, str]) -> list[str]:
    """Returns the user's files that are not as the run had them. The code must be loaded."""
    now = {name: source.digest for name, source in code_copies.collect_sources(code).items()}
    return [name for name, digest in (record.code or {}).items() if now.get(name) != digest]


def comparable(config: ConfigDict) -> dict[str, Any]:
    """Returns every field, with code by its file's name alone, since a checkout may move."""
    return {
        name: user_code.comparable(value) if name.startswith("code.") else value
        for name, value in settings.flatten(config).items()
    }


def parse_init_from(init_from: str, default: str = "best") -> tuple[Workdir, str]:
    """Reads `WORKDIR`, which stands for its `default` checkpoint, or `WORKDIR/checkpoints/STEP`."""
    if init_from.startswith(_HUB):
        return Workdir.open(init_from), default
    path = storage.to_path(init_from)
    if path.parent.name == "checkpoints":
        return Workdir(path.parent.parent), path.name
    return Workdir.open(init_from), default
