"""Lists folders of images and of videos in natural order, and reads images."""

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
    *("$recycle.bin", "recycler", "system volume information", "__macosx", "lost+listing"),
}


def _sorted_files(folder: pathlib.Path, suffixes: set[str]) -> list[pathlib.Path]:
    """Returns the files with those suffixes, except hidden ones, with "2" before "10"."""
    paths = [p for p in folder.glob("[!.]*") if p.suffix.lower() in suffixes]
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name.lower()))


def _skipped_message(others: Iterable[pathlib.Path], kind: str) -> str:
    """Describes the unread files that could be of that kind, "video" or "image", if any."""

    def could_be(path: pathlib.Path) -> bool:
        if mime_type := mimetypes.guess_type(path)[0]:
            return mime_type.startswith(f"{kind}/")
        is_large = path.is_file() and path.stat().st_size > 2**20
        return kind == "video" and is_large and path.suffix != ".bak"

    if not (paths := sorted(filter(could_be, others))):
        return ""
    return f"Left out {len(paths)} files such as {paths[0]}, whose ending is not a known {kind}'s."


def _warn_of_skipped(folder: pathlib.Path, read: list[pathlib.Path], kind: str) -> None:
    if message := _skipped_message(set(folder.glob("[!.]*")) - set(read), kind):
        _log.warning("%s", message)


def find_videos(folder: pathlib.Path) -> list[pathlib.Path]:
    if not (paths := _sorted_files(folder, _VIDEOS)):
        raise UserError(f"{folder} is not a folder with videos, such as .mp4, .mov or .mkv.")
    _warn_of_skipped(folder, paths, "video")
    return paths


@dataclasses.dataclass
class VideoListing:
    # Each video's size and dates, by its path within the folder.
    videos: dict[str, tuple[int, int, int]] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)  # Warnings for the user.
    # True after a broken link or an empty folder, either of which may be an unmounted disk.
    may_be_incomplete: bool = False

    def skip(self, error: OSError) -> None:
        self.skipped.append(f"{error.filename} cannot be read: {error.strerror}.")
        self.may_be_incomplete = True


def walk_videos(folder: pathlib.Path) -> VideoListing:
    """Lists the videos in a folder and its subfolders, following links."""
    listing, others, seen = VideoListing(), [], set()
    for root, folders, files in os.walk(folder, onerror=listing.skip, followlinks=True):
        if (resolved := pathlib.Path(root).resolve()) in seen:
            folders.clear()
            continue
        seen.add(resolved)
        listing.may_be_incomplete |= not (folders or files)
        folders[:] = sorted(n for n in folders if n[0] != "." and n.lower() not in _SYSTEM_FOLDERS)
        relative = pathlib.Path(root).relative_to(folder)
        for name in sorted(name for name in files if not name.startswith(".")):
            try:
                status = os.stat(f"{root}/{name}")  # noqa: PTH116  A `Path` would take longer.
            except OSError as error:
                listing.skip(error)
                continue
            if name[name.rfind(".") :].lower() not in _VIDEOS:
                others.append(f"{root}/{name}")
            elif stat.S_ISREG(status.st_mode):
                listing.videos[str(relative / name)] = (
                    status.st_size,
                    status.st_mtime_ns,
                    status.st_ctime_ns,
                )
    listing.skipped += filter(None, [_skipped_message(map(pathlib.Path, others), "video")])
    if not listing.videos:
        message = f"There is no video, such as .mp4, .mov or .mkv, under {folder}."
        raise UserError(" ".join([message, *listing.skipped[:3]]))
    return listing


def files_of(video: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files that a video is read from: itself, or a folder's images."""
    return _sorted_files(video, _IMAGES) or [video]


def check_outputs(targets: Sequence[pathlib.Path], videos: Iterable[pathlib.Path]) -> None:
    """Refuses outputs that would replace a video, or become frames of a folder of images."""
    videos = list(filter(storage.exists, videos))
    outputs.check(targets, (file for video in videos for file in files_of(video)))
    for path in targets:
        is_image = path.suffix.lower() in _IMAGES and path.parent.exists()
        if is_image and any(map(path.parent.samefile, videos)):
            problem = f"{path.parent} is an input, and would gain frames"
            raise UserError(f"{problem}; choose another name.")


def find_frames(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns a folder's images in order. Their names may hold counters or decimal seconds."""
    if not (by_counter := _sorted_files(folder, _IMAGES)):
        raise UserError(f"{folder} is a folder with no images.")
    _warn_of_skipped(folder, by_counter, "image")
    # Seconds are not written "1.10" beside "1.9", so such names hold two counters.
    if any(re.search(r"\d\.\d+0(?!\d)", path.stem) for path in by_counter):
        return by_counter
    by_seconds = sorted(by_counter, key=_decimal_sort_key)
    if by_seconds != by_counter:
        _log.info("%s: the images' names are read as decimals, so 0.25 precedes 0.5.", folder)
    return by_seconds


def _decimal_sort_key(path: pathlib.Path) -> str:
    name = path.stem.lower()
    return re.sub(r"(\d+)(\.\d+)?", lambda n: n[1].zfill(20) + (n[2] or ".").ljust(20, "0"), name)


def check_side(path: pathlib.Path, pixels: int) -> None:
    with error_context(str(path)):
        limits.check(pixels, limits.SIDE_PIXELS, "a side has {} pixels")


def read(path: pathlib.Path) -> Image.Image:
    """Returns the image upright and in 8-bit sRGB."""
    try:
        with Image.open(path) as stored:
            check_side(path, max(stored.size))
            image = ImageOps.exif_transpose(stored)
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from error
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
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
