"""Writes a model's weights, config, assets and own code as a small folder."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from omnistvg_jax import tasks
from omnistvg_jax.core import outputs, storage, user_code
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import PATH_FIELDS
from omnistvg_jax.formats.workdir import Workdir
from omnistvg_jax.models.base import Model
from omnistvg_jax.models.omnitube.tubes import TubeModel
from omnistvg_jax.training import provenance

_BEFORE_CONFIG = "model.safetensors", "assets.json", "run.json"


def export_run(
    source: str, target: str, checkpoint: str, overrides: Mapping[str, str], trust_code: bool
) -> int:
    """Returns the step."""
    exported, workdir = _empty(target), Workdir.open(source)
    config = workdir.read_config(overrides, trust_code=trust_code)
    model = tasks.for_config(config, workdir.read_assets()).model
    step, params = workdir.read_weights(checkpoint, Devices().abstract(model.shapes), model.config)
    stored = workdir.about(step)
    about = {
        "calibration": stored.get("calibration"),
        "trained": provenance.of_weights(workdir, step, checkpoint),
    }
    if record := provenance.recall(workdir):
        record.for_export().save(exported.path)
    _write(exported, config, model, step, params, about)
    return step


def export_pretrained(config: ConfigDict, target: str) -> None:
    """For weights that were trained elsewhere."""
    exported, model = _empty(target), tasks.for_config(config).model
    model.locate_weights()
    if not isinstance(model, TubeModel):
        raise UserError("This model is fitted to its data, so only a trained run can be exported.")
    params = (model := model.with_pretrained_tokenizer()).pretrained()
    if missing := sorted(model.shapes.keys() - params.keys()):
        raise UserError(
            f"The config's pretrained files lack {len(missing)} parameters, the first "
            f"{missing[0]}. Train it, and export the run with --workdir."
        )
    _write(exported, config, model, 0, params, {})


def _empty(target: str) -> Workdir:
    """An export that was stopped before its last file, config.json, can be made again."""
    folder = storage.to_path(target)
    names = [path.name for path in folder.glob("[!.]*")]
    if any(name not in _BEFORE_CONFIG and not name.endswith(".py") for name in names):
        raise UserError(f"{folder} is not empty; choose another folder.")
    return Workdir(folder)


def _write(
    exported: Workdir,
    config: ConfigDict,
    model: Model,
    step: int,
    params: Params,
    about: Mapping[str, Any],
) -> None:
    code = config.get("code", {})
    files = {file for name in code.values() if (file := user_code.file_of(name))}
    if len({file.name for file in files}) < len(files):
        raise UserError("config.code has two files of one name; an export needs them to differ.")
    for file in files:
        outputs.write(exported.path / file.name, user_code.source(file))
    code.update({slot: user_code.without_folder(name) for slot, name in code.items()})
    config.init_from = ""  # These paths mean nothing on another machine.
    config.data.update({name: "" for name in PATH_FIELDS if name in config.data})
    exported.write_weights(step, params, about)
    exported.write(config, model.assets.nonempty_fields())
