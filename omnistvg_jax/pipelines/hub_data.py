"""Downloads a data set's files from the Hugging Face hub, and unpacks its archives."""

import collections
import dataclasses
import logging
import pathlib
import re
import shutil
import tarfile
import zipfile
import zlib

import huggingface_hub
import jax

from omnistvg_jax.core import disks, downloads, hosts, progress, storage
from omnistvg_jax.core.downloads import Download, DownloadError
from omnistvg_jax.core.errors import UserError, first_line

_log = logging.getLogger(__name__)
STAGING = ".download"  # Within the data set's folder, until the data is in place.
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_PIECE = re.compile(
    r"(.+\.(?:zip|tar|tgz|gz|bz2|xz))[._-](?:part[._-]?)?(?:\d+|[a-z]{2})", re.IGNORECASE
)
_UNPACKED = ".unpacked"
_MOST_NESTED = 3


@dataclasses.dataclass(frozen=True)
class HubListing:
    name: str
    licence: str
    files: dict[str, Download]


def is_complete(folder: pathlib.Path) -> bool:
    return (folder / STAGING / "complete").exists()


def list_files(name: str, folder: pathlib.Path) -> HubListing:
    """Refuses a source that cannot be read, and a disk that is too small."""
    try:
        found = huggingface_hub.HfApi().dataset_info(name, files_metadata=True, timeout=60)
    except Exception as error:  # The HTTP client's kinds differ between the hub's versions.
        raise DownloadError(f"Cannot list the data set {name}: {first_line(error)}.") from error
    headers, files = huggingface_hub.utils.build_hf_headers(), {}
    for file in found.siblings or ():
        url = huggingface_hub.hf_hub_url(
            name, file.rfilename, repo_type="dataset", revision=found.sha
        )
        if file.size and not any(part.startswith(".") for part in file.rfilename.split("/")):
            target = folder / STAGING / "files" / file.rfilename.lstrip("/")
            sha256 = file.lfs.sha256 if file.lfs else ""
            files[file.rfilename] = Download(url, target, file.size, headers, sha256)
    if not files:
        raise DownloadError(f"The data set {name} holds no files.")
    downloads.remote_size(
        max(files.values(), key=lambda file: file.size).url, headers
    )  # Is it gated?
    licence = getattr(found.card_data, "license", None) or "not stated there"
    # Videos hardly compress, so an archive needs its own size again.
    packed = sum(x.size for n, x in files.items() if _ARCHIVE.search(n) or _PIECE.fullmatch(n))
    held = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    needed = sum(file.size for file in files.values()) + packed - held
    remedy = f"Pass --config.data.source=FOLDER/{folder.name} to use another disk."
    downloads.check_free_space(folder, needed, f"Downloading and unpacking {name}", remedy)
    return HubListing(name, licence if isinstance(licence, str) else ", ".join(licence), files)


def download(name: str, folder: pathlib.Path, writes: bool) -> None:
    """Leaves every file under `STAGING`. Each disk downloads its share, and gets the others'."""
    if not any(wanting := hosts.gather(wanted := writes and not is_complete(folder))):
        return
    with hosts.synchronized():
        files = (listing := list_files(name, folder)).files if wanted else {}
    if wanted:
        size = downloads.format_size(sum(file.size for file in files.values()))
        said = f"Downloading {name} ({size}; licence: {listing.licence}) into {folder.absolute()}."
        (_log.warning if hosts.is_first() else _log.info)(said)
    versions = hosts.gather([(key, file.size, file.sha256) for key, file in files.items()])
    if any(own and own != max(versions) for own in versions):
        raise UserError(f"{name} changed while the hosts listed it. Run the same command again.")
    held = set().union(*hosts.gather({key for key, x in files.items() if x.target.exists()}))
    with hosts.synchronized():
        if wanted:
            by_size = sorted(files, key=lambda key: (-files[key].size, key))
            own = by_size[sum(wanting[: jax.process_index()]) :: sum(wanting)]
            downloads.download_all([files[key] for key in own if key not in held], "Downloading")
    disks.copy_missing_files({key: file.target for key, file in files.items()}, wanted)
    with hosts.synchronized():
        if wanted:
            _unpack_all([file.target for file in files.values()], _MOST_NESTED)
            (folder / STAGING / "complete").touch()


def contents(folder: pathlib.Path) -> dict[pathlib.PurePosixPath, pathlib.Path]:
    """Returns the downloaded and unpacked files, by paths in which an archive is a folder."""
    found, root = {}, folder / STAGING / "files"
    for path in _visible(root):
        parts = (
            _ARCHIVE.sub("", p.removesuffix(_UNPACKED)) for p in path.relative_to(root).parent.parts
        )
        found[pathlib.PurePosixPath(*parts, path.name)] = path
    return found


def discard_files(folder: pathlib.Path) -> None:
    shutil.rmtree(folder / STAGING / "files", ignore_errors=True)


def _visible(root: pathlib.Path) -> list[pathlib.Path]:
    """Leaves out unfinished work, and the resource forks that macOS adds to an archive."""
    return [
        path
        for path in sorted(root.rglob("*"))
        if path.is_file() and not path.is_symlink()
        if not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]


def _unpack_all(paths: list[pathlib.Path], depth: int) -> None:
    pieces = collections.defaultdict(list)
    for path in sorted(paths, key=lambda path: (len(path.name), path)):
        if (piece := _PIECE.fullmatch(path.name)) and not _ARCHIVE.search(path.name):
            pieces[path.with_name(piece[1])].append(path)
    archives = [path for path in paths if _ARCHIVE.search(path.name)] + list(pieces)
    for archive in progress.bar(archives, "Unpacking", unit="archive") if archives else ():
        if not (target := archive.with_name(archive.name + _UNPACKED)).exists():
            if not archive.exists():
                _join(pieces[archive], archive)
            _unpack(archive, target)
        if archive in pieces:
            archive.unlink(missing_ok=True)
        if depth > 1:
            inner = [p for p in _visible(target) if _UNPACKED not in str(p.relative_to(target))]
            _unpack_all(inner, depth - 1)


def _join(pieces: list[pathlib.Path], archive: pathlib.Path) -> None:
    """`split` and 7-Zip cut an archive into pieces that only have to be put end to end."""
    with storage.atomic_path(archive) as partial, partial.open("wb") as whole:
        for piece in pieces:
            with piece.open("rb") as file:
                shutil.copyfileobj(file, whole)


def _unpack(archive: pathlib.Path, target: pathlib.Path) -> None:
    """Both libraries keep a member from landing outside the folder."""
    shutil.rmtree(partial := target.with_name(f".{target.name}"), ignore_errors=True)
    partial.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as packed:
                size = sum(member.file_size for member in packed.infolist())
                downloads.check_free_space(
                    partial, size, f"Unpacking {archive.name}", "Free some space."
                )
                packed.extractall(partial)
        else:
            with tarfile.open(archive) as bundled:
                bundled.extractall(partial, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise DownloadError(f"Cannot unpack {archive}: {first_line(error)}.") from error
    partial.rename(target)
