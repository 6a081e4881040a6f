"""The weights with which a new run starts: random, pretrained, or those of `init_from`."""

import collections
import logging

import jax
import numpy as np

from omnistvg_jax.core import disks, errors, hosts, storage
from omnistvg_jax.core.arrays import Params
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.workdir import parse_init_from
from omnistvg_jax.models.base import Model
from omnistvg_jax.training.optimizer import part_of

_log = logging.getLogger(__name__)


def load(model: Model, devices: Devices) -> Params:
    """Takes from `init_from` each tensor whose path and shape match, and lists the others."""
    config, inherited = model.config, {}
    if config.init_from:
        source, checkpoint = parse_init_from(config.init_from)
        stored, paths = source.weight_shapes(checkpoint), inherited_paths(model)
        step, weights = source.read_weights(checkpoint, devices.abstract(stored), config)
        inherited = {path: weights[path] for path in paths}
        _log.info("Starting from the weights of %s at step %d.", source.path, step)
        if unused := stored.keys() - paths:
            _log.warning("Not used from there: %s.", _by_part(unused, stored))
        if not (new := model.shapes.keys() - paths):
            return inherited
        _log.warning("Not found there, so initialised anew: %s.", _by_part(new, model.shapes))
        download_pretrained(model)
    # We initialise on the CPU, so that no accelerator ever holds more than its shards.
    with hosts.synchronized(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        params = _checked(model.pretrained(), model.shapes, inherited)
        params = model.init(config.seed, without={*params, *inherited}) | params
    return devices.put({p: x for p, x in params.items() if p not in inherited}) | inherited


def inherited_paths(model: Model) -> set[str]:
    """Returns the variables that `init_from` supplies."""
    source, checkpoint = parse_init_from(model.config.init_from)
    stored = {path: x.shape for path, x in source.weight_shapes(checkpoint).items()}
    if not (paths := {path for path, x in model.shapes.items() if stored.get(path) == x.shape}):
        raise UserError(f"None of the weights of {source.path} fits the config.")
    # The run's tokenizer is inherited, which would be wrong for a text encoder that starts anew.
    tokenizer = source.stored_config().model.get("tokenizer")
    if len(paths) < len(model.shapes) and tokenizer != vars(model.config.model).get("tokenizer"):
        raise UserError(f"config.model.tokenizer must be {tokenizer!r}, as in {source.path}.")
    return paths


def download_pretrained(model: Model) -> None:
    """Only the first host downloads the pretrained weights. The others copy them from it."""
    cache = storage.cache_dir("weights")
    with hosts.synchronized():
        paths = model.locate_weights().values() if hosts.is_first() else ()
    if names := hosts.gather([path.name for path in paths if path.parent == cache])[0]:
        disks.copy_missing_files({name: cache / name for name in names}, disks.is_writer(cache))
    model.locate_weights()


def _checked(pretrained: Params, shapes: Params, inherited: Params) -> Params:
    for path in sorted(pretrained.keys() - inherited.keys()):
        if path not in shapes:
            raise errors.unknown_name_error("parameter for the pretrained tensor", path, shapes)
        if (shape := np.shape(pretrained[path])) != shapes[path].shape:
            raise UserError(
                f"{path} would start as {shape}, but the config needs {shapes[path].shape}."
            )
    return pretrained


def _by_part(paths: set[str], among: Params) -> str:
    totals, listed = collections.Counter(map(part_of, among)), []
    for part, count in sorted(collections.Counter(map(part_of, paths)).items()):
        first = min(path for path in paths if part_of(path) == part)
        some = f"{count} of the {totals[part]} tensors of {part}, the first {first}"
        listed.append(f"all of {part}" if count == totals[part] else some)
    return "; ".join(listed)
