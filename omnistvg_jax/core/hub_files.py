"""Files of models on the Hugging Face hub. The default models are pinned to a revision."""

import logging
import pathlib
from collections.abc import Iterable

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

from omnistvg_jax.core import downloads
from omnistvg_jax.core.errors import first_line

_log = logging.getLogger(__name__)
# The shipped configs, the fitted zero-shot weights and the measured scores hold for these commits.
REVISIONS = {
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "openai/clip-vit-base-patch32": "3d74acf9a28c67741b2f4f2ea7635f0aaf6f0268",
}
_WORTH_SAYING = 50 * 10**6  # Bytes.


def folder(source: str, *choices: str, beside: Iterable[str] = ()) -> str:
    """Returns the folder `source` or, for a name, the one into which `fetch` gets those files."""
    if (path := pathlib.Path(source).expanduser()).is_dir():
        return str(path.resolve())
    if path.is_absolute() or source.startswith("."):
        raise downloads.DownloadError("there is no such folder")
    return str(fetch(source, *choices, beside=beside).parent)


def fetch(name: str, *choices: str, beside: Iterable[str] = ()) -> pathlib.Path:
    """Returns the first of the files `choices` that the model has.

    Those of `beside` that it has come first, so a cached choice vouches for them. A model that is
    in the cache needs no network.
    """
    for file in choices:
        if cached := _cached(name, file):
            return cached
    try:
        for file in beside:
            _download(name, file)
        found = next(filter(None, (_download(name, file) for file in choices)), None)
    except Exception as error:  # The HTTP client's kinds differ between the hub's versions.
        raise downloads.DownloadError(first_line(error)) from error
    if not found:
        raise downloads.DownloadError(f"it has no {' or '.join(choices)}")
    return found


def _cached(name: str, file: str) -> pathlib.Path | None:
    found = huggingface_hub.try_to_load_from_cache(name, file, revision=REVISIONS.get(name))
    return pathlib.Path(found) if isinstance(found, str) else None


def _download(name: str, file: str) -> pathlib.Path | None:
    """Returns None only if the hub says that there is no such file."""
    revision = REVISIONS.get(name)
    try:
        if not _cached(name, file):
            about = huggingface_hub.hf_hub_download(name, file, revision=revision, dry_run=True)
            if (size := about.file_size or 0) >= _WORTH_SAYING:
                place = huggingface_hub.constants.HF_HUB_CACHE
                _log.warning(
                    "Downloading %s (%s) into %s.", name, downloads.format_size(size), place
                )
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except (OSError, EntryNotFoundError) as error:
        # A mirror may answer 404 without the hub's own error code.
        answers = (getattr(e, "response", None) for e in (error, error.__cause__))
        if isinstance(error, RemoteEntryNotFoundError) or any(
            answer is not None
            and answer.status_code == 404
            and "x-error-code" not in answer.headers
            for answer in answers
        ):
            return None
        raise
