"""Finds pretrained weights on disk, on the Hugging Face hub or at a URL, and reads them."""

import logging
import pathlib
from collections.abc import Callable

import ml_dtypes  # noqa: F401  Lets NumPy, and so safetensors, read bfloat16.
import numpy as np
import safetensors

from omnistvg_jax.core import downloads, hub_files, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import torch_files

_log = logging.getLogger(__name__)
Tensors = dict[str, np.ndarray]
MDETR = "https://zenodo.org/record/4721981/files/pretrained_resnet101_checkpoint.pth"
VIDEO_SWIN = (
    "https://github.com/SwinTransformer/storage/releases/download/v1.0.4/"
    "swin_tiny_patch244_window877_kinetics400_1k.pth"
)
# The URL for each path that the shipped configs name. The authors publish no checksums.
_PUBLISHED = {f"pretrained/{url.rpartition('/')[2]}": url for url in (MDETR, VIDEO_SWIN)}
_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")


def locate(source: str) -> pathlib.Path:
    """Returns the weights file for a file, a folder or a hub name, and downloads it if needed."""
    path = pathlib.Path(source).expanduser()
    for candidate in (path, *(path / name for name in _NAMES)):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise UserError(f"{source} holds neither {' nor '.join(_NAMES)}.")
    if source in _PUBLISHED:
        return _download_published(_PUBLISHED[source], storage.cache_dir("weights") / path.name)
    if path.suffix in _SUFFIXES or path.is_absolute():
        raise UserError(f"There is no file {source}.")
    try:
        return hub_files.fetch(source, *_NAMES)
    except downloads.DownloadError as error:
        problem = f"{source} is no file, and the Hugging Face hub gave no weights for it"
        raise UserError(f"{problem} ({error}).") from error


def _download_published(url: str, target: pathlib.Path) -> pathlib.Path:
    if target.exists() and torch_files.is_torch_checkpoint(target):
        return target
    target.unlink(missing_ok=True)
    url = downloads.mirrored(url, target.name)
    download = downloads.Download(url, target, downloads.remote_size(url))
    needed = download.size - download.bytes_on_disk()
    remedy = "XDG_CACHE_HOME chooses another disk."
    downloads.check_free_space(target.parent, needed, target.name, remedy)
    size = downloads.format_size(download.size)
    _log.warning("Downloading %s (%s) into %s.", url, size, target.parent)
    downloads.download_all([download], "Downloading")
    if not torch_files.is_torch_checkpoint(target):  # It may be a proxy's login page.
        target.unlink()
        raise downloads.DownloadError(f"{url} gave something that is no PyTorch checkpoint.")
    return target


def read(path: pathlib.Path, wanted: Callable[[str], bool] = bool) -> Tensors:
    """Returns the tensors with `wanted` names from a safetensors file or a PyTorch checkpoint."""
    if path.suffix != ".safetensors":
        return {name: tensor for name, tensor in torch_files.read(path).items() if wanted(name)}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from error
