"""Describes the source code and the library versions that are running, for a run's record."""

import functools
import hashlib
import importlib.metadata
import pathlib
import platform
import re
import subprocess

_PACKAGE = pathlib.Path(__file__).parents[1]
_MODEL_FOLDERS = "models", "networks", "ops"
_LIBRARIES = re.compile(
    r"omnistvg-jax|jax.*|libtpu.*|nvidia-(cudnn|nccl|cublas).*|flax|optax|orbax-checkpoint|numpy"
    r"|scipy|av|grain|tensorflow-datasets|transformers|huggingface-hub|torch"
)


@functools.cache
def library_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed packages that can affect results."""
    installed = reversed(list(importlib.metadata.distributions()))  # The first on the path wins.
    found = {(d.name or "").lower().replace("_", "-"): d.version for d in installed}
    relevant = {name: found[name] for name in sorted(found) if _LIBRARIES.fullmatch(name)}
    return {"python": platform.python_version(), **relevant}


@functools.cache
def model_source_digest() -> str:
    """Returns a digest of the shipped models' source."""
    files = sorted(path for name in _MODEL_FOLDERS for path in (_PACKAGE / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def git_commit(file: pathlib.Path = _PACKAGE / "__init__.py") -> str | None:
    """Returns the commit of the repository that tracks the file, if one does."""
    tracked = _git(file.parent, "ls-files", "--", file.name)
    return _git(file.parent, "rev-parse", "HEAD").strip() or None if tracked else None


def uncommitted_diff() -> str:
    """Returns the uncommitted changes to the shipped models' source, as a patch."""
    flags = "--no-ext-diff", "--no-textconv", "--no-color"
    return _git(_PACKAGE, "diff", *flags, "HEAD", "--", *_MODEL_FOLDERS) if git_commit() else ""


def _git(folder: pathlib.Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout.decode(errors="replace")
