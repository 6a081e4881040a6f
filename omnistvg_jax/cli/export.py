"""`omnistvg export`."""

import argparse

from omnistvg_jax import settings, storage, tasks
from omnistvg_jax.errors import UserError
from omnistvg_jax.training import state
from omnistvg_jax.training.devices import Devices
from omnistvg_jax.training.workdir import Workdir


def run(args: argparse.Namespace) -> None:
    folder = storage.to_path(args.folder)
    if any(folder.glob("[!.]*")):
        raise UserError(f"{folder} is not empty; choose another folder.")
    workdir = Workdir.open(args.workdir)
    config, assets = settings.override(workdir.read_config(), args.overrides), workdir.read_assets()
    shapes = Devices().abstract(state.shapes(tasks.for_config(config)(config, assets), config))
    step, params = workdir.read_weights(args.checkpoint, *shapes, ema=config.inference.use_ema)
    config.init_from = ""  # These paths mean nothing on another machine.
    config.data.update(
        {name: "" for name in ("source", "features", "prepared_dir") if name in config.data}
    )
    exported = Workdir(folder)
    exported.write_weights(step, params)
    exported.write(config, assets)
    print(f"Wrote the weights of step {step} to {folder}.")
