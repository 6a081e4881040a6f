"""Downloads model files from the Hugging Face hub. The default models are pinned to commits."""

import logging
import pathlib
from collections.abc import Iterable

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from omnistvg_jax.core import downloads
from omnistvg_jax.core.errors import first_line

_log = logging.getLogger(__name__)
# The shipped configs, the fitted zero-shot weights and the measured scores hold for these commits.
REVISIONS = {
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": "4cde9d208e19519c36917aa170fffc7e381aa0ad",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "openai/clip-vit-base-patch32": "3d74acf9a28c67741b2f4f2ea7635f0aaf6f0268",
}
_MIN_ANNOUNCED_BYTES = 50 * 10**6


def folder(source: str, *choices: str, beside: Iterable[str] = ()) -> str:
    """Returns `source` if it is a local folder, and otherwise the folder that `fetch` fills."""
    if (path := pathlib.Path(source).expanduser()).is_dir():
        return str(path.resolve())
    if path.is_absolute() or source.startswith("."):
        raise downloads.DownloadError("there is no such folder")
    return str(fetch(source, *choices, beside=beside).parent)


def fetch(name: str, *choices: str, beside: Iterable[str] = ()) -> pathlib.Path:
    """Downloads the first of the files `choices` that the model has, and returns its path.

    The optional files `beside` are downloaded before it. So if a choice is in the cache they are
    too, and no network is needed.
    """
    try:
        if cached := next(filter(None, (_cached(name, file) for file in choices)), None):
            return cached
        for file in beside:
            _download(name, file)
        return next(filter(None, (_download(name, file) for file in choices)))
    except StopIteration:
        raise downloads.DownloadError(f"it has no {' or '.join(choices)}") from None
    except Exception as error:  # The hub's versions use different HTTP clients.
        raise downloads.DownloadError(first_line(error)) from error


def _cached(name: str, file: str) -> pathlib.Path | None:
    found = huggingface_hub.try_to_load_from_cache(name, file, revision=REVISIONS.get(name))
    return pathlib.Path(found) if isinstance(found, str) else None


def _download(name: str, file: str) -> pathlib.Path | None:
    """Returns the file's path, or None if the hub says that the model has no such file."""
    download, revision = huggingface_hub.hf_hub_download, REVISIONS.get(name)
    try:
        if not _cached(name, file):
            size = download(name, file, revision=revision, dry_run=True).file_size or 0
            if size >= _MIN_ANNOUNCED_BYTES:
                amount, cache = downloads.format_size(size), huggingface_hub.constants.HF_HUB_CACHE
                _log.warning("Downloading %s (%s) into %s.", name, amount, cache)
        return pathlib.Path(download(name, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except OSError as error:
        for response in (getattr(e, "response", None) for e in (error, error.__cause__)):
            if response and response.status_code == 404 and "x-error-code" not in response.headers:
                return None  # A mirror may answer 404 without the hub's own error code.
        raise
