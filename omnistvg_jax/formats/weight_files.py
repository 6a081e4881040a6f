"""Reads PyTorch-named tensors from a file, a folder or the Hugging Face hub."""

import contextlib
import logging
import pathlib
import pickle
import re

import huggingface_hub
import ml_dtypes  # noqa: F401  Lets NumPy, and so safetensors, read bfloat16.
import numpy as np
import safetensors.numpy
from huggingface_hub.errors import EntryNotFoundError

from omnistvg_jax.core import optional
from omnistvg_jax.core.errors import UserError

_log = logging.getLogger(__name__)
Tensors = dict[str, np.ndarray]
_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
# What trainers pickle beside the tensors: MDETR's flags, which hold paths, and MMCV's best score.
_NOTES = (
    "argparse.Namespace",
    *(
        f"{module}.{kind}Path"
        for module in ("pathlib", "pathlib._local")  # Python 3.13 has the second.
        for kind in ("Posix", "Windows", "PurePosix", "PureWindows")
    ),
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
# PyPI's build for Linux would put its cuDNN and NCCL over those of JAX's CUDA 12 plugin.
_CPU_TORCH = "torch --index-url https://download.pytorch.org/whl/cpu"


class _Ignored:
    """Stands in for each of the `_NOTES`, so that none of their code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def locate(source: str) -> pathlib.Path:
    """Returns the weights file, downloading it if `source` is a hub name."""
    path = pathlib.Path(source).expanduser()
    for candidate in (path, *(path / name for name in _NAMES)):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise UserError(f"{source} holds neither {' nor '.join(_NAMES)}.")
    if path.suffix in _SUFFIXES or path.is_absolute():
        raise UserError(f"There is no file {source}.")
    try:
        with contextlib.suppress(EntryNotFoundError):  # On the hub or, offline, in the cache.
            return _download(source, _NAMES[0])
        return _download(source, _NAMES[1])
    except (OSError, ValueError) as error:
        raise UserError(
            f"{source} is no file, and the Hugging Face hub gave no {_NAMES[0]} for that name "
            f"({str(error).splitlines()[0]})."
        ) from error


def _download(source: str, name: str) -> pathlib.Path:
    if huggingface_hub.try_to_load_from_cache(source, name) is None:
        size = huggingface_hub.hf_hub_download(source, name, dry_run=True).file_size or 0
        place = huggingface_hub.constants.HF_HUB_CACHE
        _log.warning("Downloading %s (%s MB) into %s.", source, f"{size / 1e6:,.0f}", place)
    return pathlib.Path(huggingface_hub.hf_hub_download(source, name))


def read(path: pathlib.Path) -> Tensors:
    if path.suffix == ".safetensors":
        try:
            return safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete: {error}.") from error
    torch = optional.require("torch", f"Reading {path.name}", _CPU_TORCH)
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _NOTES]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} holds a pickled {foreign[1]}, which could run code, so it is not read. If "
                "you trust the file, load it in PyTorch and save its tensors alone."
            ) from error
        raise UserError(
            f"{path} is not a whole PyTorch checkpoint of plain tensors; download it again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold tensors by their names.")
    for name in ("model_ema", "model", "state_dict"):
        if content.get(name):
            content = content[name]
            break
    return {k: v.detach().float().numpy() for k, v in content.items() if torch.is_tensor(v)}
