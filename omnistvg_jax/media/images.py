"""Folders of images, and of videos, in the order in which a person would list them."""

import dataclasses
import functools
import io
import logging
import mimetypes
import os
import pathlib
import re
import stat
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageCms, ImageOps

from omnistvg_jax.core import limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context

_log = logging.getLogger(__name__)
_IMAGES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_VIDEOS = {
    *(".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".dvr-ms", ".f4v"),
    *(".flv", ".gif", ".h264", ".h265", ".hevc", ".insv", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v"),
    *(".mjpeg", ".mjpg", ".mkv", ".mod", ".mov", ".mp4", ".mpe", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".nut", ".ogm", ".ogv", ".qt", ".rm", ".rmvb", ".tod", ".ts", ".vob", ".vro", ".webm"),
    *(".wmv", ".wtv", ".y4m"),
}
# Previews, snapshots and recycle bins, as Synology, QNAP, Windows and others name them.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@transcode"),
    *("$recycle.bin", "recycler", "system volume information", "__macosx", "lost+found"),
}
_LARGE = 2**20  # A file of an unknown kind may be a video if it has so many bytes.


def _listed(folder: pathlib.Path, suffixes: set[str]) -> list[pathlib.Path]:
    """Leaves out hidden files, and puts "2" before "10"."""
    paths = [p for p in folder.glob("[!.]*") if p.suffix.lower() in suffixes]
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.lower()))


def _left_out(others: Iterable[pathlib.Path], kind: str) -> str:
    """Names the files that may be of that kind, "video" or "image", but are not read."""

    def may_be(path: pathlib.Path) -> bool:
        if known := mimetypes.guess_type(path)[0]:
            return known.startswith(f"{kind}/")
        is_kept = path.suffix == ".bak"
        return kind == "video" and not is_kept and path.is_file() and path.stat().st_size > _LARGE

    if not (like := sorted(filter(may_be, others))):
        return ""
    return f"Left out {len(like)} files such as {like[0]}, whose ending is not a known {kind}'s."


def _name_left_out(folder: pathlib.Path, suffixes: set[str], kind: str) -> None:
    others = (p for p in folder.glob("[!.]*") if p.suffix.lower() not in suffixes)
    if said := _left_out(others, kind):
        _log.warning("%s", said)


def find_videos(folder: pathlib.Path) -> list[pathlib.Path]:
    if not (paths := _listed(folder, _VIDEOS)):
        raise UserError(f"{folder} is not a folder with videos, such as .mp4, .mov or .mkv.")
    _name_left_out(folder, _VIDEOS, "video")
    return paths


@dataclasses.dataclass
class VideoListing:
    # Each video's size and dates, by its path within the folder.
    videos: dict[str, tuple[int, int, int]] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)  # What to tell the user.
    # A link to a disk that is away is broken, and the folder where one is mounted is empty.
    may_be_incomplete: bool = False

    def skip(self, error: OSError) -> None:
        self.skipped.append(f"{error.filename} cannot be read: {error.strerror}.")
        self.may_be_incomplete = True


def walk_videos(folder: pathlib.Path) -> VideoListing:
    """Links are followed."""
    found, others, seen = VideoListing(), [], set()
    for root, folders, files in os.walk(folder, onerror=found.skip, followlinks=True):
        if (place := pathlib.Path(root).resolve()) in seen:
            folders.clear()
            continue
        seen.add(place)
        found.may_be_incomplete |= not (folders or files)
        folders[:] = sorted(n for n in folders if n[0] != "." and n.lower() not in _SYSTEM_FOLDERS)
        inner = pathlib.Path(root).relative_to(folder)
        for name in sorted(name for name in files if not name.startswith(".")):
            try:
                own = os.stat(f"{root}/{name}")  # noqa: PTH116  A `Path` would take longer.
            except OSError as error:
                found.skip(error)
                continue
            if name[name.rfind(".") :].lower() not in _VIDEOS:
                others.append(f"{root}/{name}")
            elif stat.S_ISREG(own.st_mode):
                found.videos[str(inner / name)] = own.st_size, own.st_mtime_ns, own.st_ctime_ns
    found.skipped += filter(None, [_left_out(map(pathlib.Path, others), "video")])
    if not found.videos:
        said = f"There is no video, such as .mp4, .mov or .mkv, under {folder}."
        raise UserError(" ".join([said, *found.skipped[:3]]))
    return found


def files_of(video: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files that a video is read from: itself, or a folder's images."""
    return _listed(video, _IMAGES) or [video]


def check_outputs(targets: Sequence[pathlib.Path], videos: Iterable[pathlib.Path]) -> None:
    """Refuses outputs that would replace a video, or become frames of a folder of images."""
    videos = list(filter(storage.exists, videos))
    outputs.check(targets, (file for video in videos for file in files_of(video)))
    for path in targets:
        is_image = path.suffix.lower() in _IMAGES and path.parent.exists()
        if is_image and any(map(path.parent.samefile, videos)):
            raise UserError(
                f"{path.parent} is an input, and would gain frames; choose another name."
            )


def find_frames(folder: pathlib.Path) -> list[pathlib.Path]:
    if not (counted := _listed(folder, _IMAGES)):
        raise UserError(f"{folder} is a folder with no images.")
    _name_left_out(folder, _IMAGES, "image")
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
    with error_context(str(path)):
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
