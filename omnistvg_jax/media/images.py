"""Folders of images, and of videos, in the order in which a person would list them."""

import functools
import io
import logging
import mimetypes
import os
import pathlib
import re
import stat
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import within

_log = logging.getLogger(__name__)
_IMAGES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_VIDEOS = {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
_VIDEOS |= {".m2ts", ".ogv", ".ts", ".webm", ".wmv"}


def _listed(folder: pathlib.Path, suffixes: set[str]) -> list[pathlib.Path]:
    """Leaves out hidden files, and puts "2" before "10"."""
    paths = [p for p in folder.glob("[!.]*") if p.suffix.lower() in suffixes]
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.lower()))


def _name_left_out(folder: pathlib.Path, suffixes: set[str], kind: str) -> None:
    _name_like(
        [p for p in folder.glob("[!.]*") if p.suffix.lower() not in suffixes], suffixes, kind
    )


def _name_like(others: list[Any], suffixes: set[str], kind: str) -> None:
    if like := sorted(p for p in others if (mimetypes.guess_type(p)[0] or "").startswith(kind)):
        read = " ".join(sorted(suffixes))
        _log.warning("Left out %d files such as %s; only %s are read.", len(like), like[0], read)


def find_videos(folder: pathlib.Path) -> list[pathlib.Path]:
    if not (paths := _listed(folder, _VIDEOS)):
        raise UserError(f"{folder} is not a folder with videos ({' '.join(sorted(_VIDEOS))}).")
    _name_left_out(folder, _VIDEOS, "video/")
    return paths


def walk_videos(folder: pathlib.Path) -> dict[str, tuple[int, int, int]]:
    """Maps the videos' paths within a folder to their sizes and dates. Links are followed."""
    found = {}
    others, seen = [], set()
    for root, folders, files in os.walk(folder, onerror=_name_skipped, followlinks=True):
        if (place := pathlib.Path(root).resolve()) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        inner = pathlib.Path(root).relative_to(folder)
        for name in sorted(name for name in files if not name.startswith(".")):
            if name[name.rfind(".") :].lower() not in _VIDEOS:
                others.append(f"{root}/{name}")
                continue
            try:
                own = os.stat(f"{root}/{name}")  # noqa: PTH116  A `Path` would take longer.
            except OSError as error:
                _name_skipped(error)
                continue
            if stat.S_ISREG(own.st_mode):
                found[str(inner / name)] = own.st_size, own.st_mtime_ns, own.st_ctime_ns
    _name_like(others, _VIDEOS, "video/")
    if not found:
        raise UserError(f"There is no video ({' '.join(sorted(_VIDEOS))}) under {folder}.")
    return found


def _name_skipped(error: OSError) -> None:
    _log.warning("Skipped: %s cannot be read: %s.", error.filename, error.strerror)


def files_of(video: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files that a video is read from: itself, or a folder's images."""
    return _listed(video, _IMAGES) or [video]


def find_frames(folder: pathlib.Path) -> list[pathlib.Path]:
    if not (counted := _listed(folder, _IMAGES)):
        raise UserError(f"{folder} is a folder with no images.")
    _name_left_out(folder, _IMAGES, "image/")
    # Seconds are not written "1.10" beside "1.9", so such names hold two counters.
    if any(re.search(r"\d\.\d+0(?!\d)", path.stem) for path in counted):
        return counted
    timed = sorted(counted, key=lambda p: re.sub(r"(\d+)(\.\d+)?", _as_decimal, p.stem.lower()))
    if timed != counted:
        _log.info("%s: the images' names are read as decimals, so 0.25 precedes 0.5.", folder)
    return timed


def _as_decimal(number: re.Match[str]) -> str:
    return number[1].zfill(20) + (number[2] or ".").ljust(20, "0")


def check_side(path: pathlib.Path, pixels: int) -> None:
    with within(str(path)):
        limits.check(pixels, limits.SIDE_PIXELS, "a side has {} pixels")


def read(path: pathlib.Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            check_side(path, max(stored.size))
            image = ImageOps.exif_transpose(stored)
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from error
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # Pillow would cut these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F") and (top := np.asarray(image).max()) and not 1 < top <= 255:
        raise UserError(f"{path} has 32-bit pixels of unknown range; save it with 8 or 16 bits.")
    if not profile:
        return image.convert("RGB")
    try:
        return (to_srgb := _to_srgb(profile)).apply(image.convert(to_srgb.input_mode))
    except (OSError, ImageCms.PyCMSError) as error:
        raise UserError(f"{path} has a colour profile that cannot be applied: {error}.") from error


@functools.lru_cache(4)
def _to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
    # Without its cache of the last pixel, several threads can share it.
    flags = ImageCms.Flags.NOCACHE
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
