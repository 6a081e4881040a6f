"""The folder of one run."""

import dataclasses

from ml_collections import ConfigDict

from omnistvg_jax import settings, storage
from omnistvg_jax.errors import UserError
from omnistvg_jax.structs import matches
from omnistvg_jax.tasks.base import Assets
from omnistvg_jax.training.checkpoints import Checkpoints

ASSETS_VERSION = 1
# Fields that may differ when a run continues.
_FREE_FIELDS = (
    "train.steps",
    "train.epochs",
    "train.*_every",
    "train.then_evaluate",
    "train.accumulate",
    "train.max_skipped",
    "parallel.*",
    "matcher",
    "model.remat",
    "model.fused_attention",
    "inference.*",
    "data.prepared_dir",
)


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: storage.Path

    @property
    def checkpoints(self) -> storage.Path:
        return self.path / "checkpoints"

    def has_checkpoint(self) -> bool:
        return bool(Checkpoints(self.checkpoints).steps())

    def read_config(self) -> ConfigDict:
        if not (self.path / "config.json").is_file():
            raise UserError(
                f"{self.path} has no config.json. Pass the --workdir of a training run."
            )
        return settings.read(self.path / "config.json")

    def read_assets(self) -> Assets:
        assets = storage.read_json(path := self.path / "assets.json")
        storage.check_version(assets.pop("format_version", None), ASSETS_VERSION, path)
        return assets

    def write(self, config: ConfigDict, assets: Assets) -> None:
        storage.write_json(self.path / "assets.json", {"format_version": ASSETS_VERSION, **assets})
        settings.save(config, self.path / "config.json")

    def check_continues(self, config: ConfigDict) -> None:
        """Refuses a config that would turn the run in this folder into another one."""
        saved, given = settings.flatten(self.read_config()), settings.flatten(config)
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


def origin(init_from: str) -> tuple[Workdir, int]:
    """Reads `WORKDIR`, which stands for its best checkpoint, or `WORKDIR/checkpoints/STEP`."""
    path, name = storage.to_path(init_from), "best"
    if path.parent.name == "checkpoints":
        path, name = path.parent.parent, path.name
    workdir = Workdir(path)
    return workdir, Checkpoints(workdir.checkpoints).choose(name)
