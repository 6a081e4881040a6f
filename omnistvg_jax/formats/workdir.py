"""The folder of one run, or of the weights exported from one."""

import dataclasses
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from omnistvg_jax import settings
from omnistvg_jax.core import disks, hosts, outputs, own_code, storage
from omnistvg_jax.core.arrays import Params, matches
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import Recipe
from omnistvg_jax.formats import weight_files as files
from omnistvg_jax.formats.checkpoints import Checkpoints, check_shapes

ASSETS_VERSION = 1
EXPORT_VERSION = 1
_EXPORTED = "model.safetensors"
_BESIDE_CHECKPOINTS = "config.json", "assets.json", "metrics.jsonl"
# Fields that may differ when a run continues.
_FREE_FIELDS = (
    *("defaults_version", "parallel.*", "matcher", "inference.*"),
    *("train.*steps", "train.epochs", "train.*_every", "train.then_evaluate", "train.accumulate"),
    *("train.checkpoint_minutes", "train.paper_row"),
    *("*.max_skipped", "model.remat", "model.fused_attention", "data.prepared_dir"),
)


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: storage.Path

    @classmethod
    def open(cls, source: str) -> "Workdir":
        """Takes a folder or, if there is none, the Hugging Face name of an exported model."""
        path = storage.to_path(source)
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.parent.exists():
            return cls(path)
        try:
            names = "config.json", "assets.json", _EXPORTED
            found = [huggingface_hub.hf_hub_download(source, name) for name in names]
        except Exception as error:  # The HTTP client's kinds differ between the hub's versions.
            raise UserError(
                f"{source} is neither a folder nor an exported model on the Hugging Face hub."
            ) from error
        return cls(pathlib.Path(found[0]).parent)

    @property
    def checkpoints(self) -> storage.Path:
        return self.path / "checkpoints"

    def has_checkpoint(self) -> bool:
        return bool(Checkpoints(self.checkpoints).steps())

    def copy_between_hosts(self) -> None:
        """Gives each host's disk the run, as the one that has got furthest holds it."""
        reached = hosts.gather(Checkpoints(self.checkpoints).steps())
        if all(steps == reached[0] for steps in reached):
            return
        newest, own = max(reached, key=lambda steps: steps[-1:]), reached[jax.process_index()]
        writes = disks.is_keeper(self.path)
        with hosts.together():
            if writes and not set(own[-1:]) & set(newest):  # It had no part in the latest steps.
                for name in _BESIDE_CHECKPOINTS:
                    if (path := self.path / name).exists():
                        outputs.keep(path)
        disks.fill({name: pathlib.Path(self.path / name) for name in _BESIDE_CHECKPOINTS}, writes)
        Checkpoints(self.checkpoints).copy_between_hosts(writes)

    def stored_config(self) -> ConfigDict:
        """Returns it to be looked at. A model is built only from `read_config`'s."""
        if not (self.path / "config.json").is_file():
            raise UserError(
                f"{self.path} has no config.json. Pass the --workdir of a training run."
            )
        return settings.read(self.path / "config.json")

    def read_config(
        self, overrides: Mapping[str, str] | None = None, *, trust_code: bool = False
    ) -> ConfigDict:
        config = self.stored_config()
        for slot, name in config.get("code", {}).items():
            config.code[slot] = own_code.within(pathlib.Path(self.path), str(name))
        settings.override(config, overrides or {})
        if not trust_code and (names := own_code.foreign(config.get("code", {}))):
            raise UserError(
                f"Opening {self.path} would run the code {', '.join(names)}. If you trust it, pass "
                "--trust-code, or trust_code=True in Python."
            )
        return config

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
            params = files.read(local)
            with safetensors.safe_open(local, "numpy") as file:
                about = file.metadata() or {}
        storage.check_version(about.get("format_version"), str(EXPORT_VERSION), path)
        if checkpoint not in ("best", "latest", about["step"]):
            raise UserError(f"{self.path} holds only the weights of step {about['step']}.")
        check_shapes(path, params, expected)
        return int(about["step"]), {
            name: jax.make_array_from_callback(x.shape, expected[name].sharding, x.__getitem__)
            for name, x in params.items()
        }

    def is_export(self) -> bool:
        return (self.path / _EXPORTED).is_file()

    def write_weights(self, step: int, params: Params) -> None:
        arrays = {name: np.array(value, order="C") for name, value in params.items()}
        about = {"format_version": str(EXPORT_VERSION), "step": str(step)}
        storage.write_atomically(self.path / _EXPORTED, safetensors.numpy.save(arrays, about))

    def check_continues(self, config: ConfigDict) -> None:
        """Refuses a config that would turn the run in this folder into another one."""
        saved, given = map(comparable, (self.stored_config(), config))
        changes = [
            f"\n  {name}: {saved.get(name)!r} there, {given.get(name)!r} now"
            for name in sorted(saved.keys() | given.keys())
            if saved.get(name) != given.get(name) and not matches(name, _FREE_FIELDS)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a run with another config. Choose another --workdir, or undo "
                f"these changes to continue it:{''.join(changes)}"
            )


def comparable(config: ConfigDict) -> dict[str, Any]:
    """Returns every field, with code by its file's name alone, since a checkout may move."""
    return {
        name: own_code.portable(value) if name.startswith("code.") else value
        for name, value in settings.flatten(config).items()
    }


def origin(init_from: str) -> tuple[Workdir, str]:
    """Reads `WORKDIR`, which stands for its best checkpoint, or `WORKDIR/checkpoints/STEP`."""
    path = storage.to_path(init_from)
    if path.parent.name == "checkpoints":
        return Workdir(path.parent.parent), path.name
    return Workdir.open(init_from), "best"
