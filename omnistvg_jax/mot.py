"""MOTChallenge text: `frame, id, left, top, width, height, used, class, visibility`."""

import collections
import dataclasses
import io
import pathlib
import re
import zipfile
from collections.abc import Sequence

import numpy as np

from omnistvg_jax import limits, storage
from omnistvg_jax.annotations import Grounding
from omnistvg_jax.errors import UserError
from omnistvg_jax.fields import number, whole, within


@dataclasses.dataclass(frozen=True)
class Track:
    label: int  # Counted from 0.
    frames: np.ndarray  # [N] rising, counted from 0.
    boxes_xyxy: np.ndarray  # [N, 4]


def write(path: pathlib.Path, grounding: Grounding, named: Sequence[int]) -> None:
    """Class n is the nth of the words at the positions `named`, and then of any others."""
    positions = list(dict.fromkeys([*named, *(tube.position_id for tube in grounding.tubes)]))
    rows = sorted(
        (frame + 1, identity, *box[:2], *box[2:] - box[:2], positions.index(tube.position_id) + 1)
        for identity, tube in enumerate(grounding.tubes, 1)
        for frame, box in enumerate(tube.boxes_xyxy, tube.start)
    )
    text = "".join("{},{},{:.2f},{:.2f},{:.2f},{:.2f},1,{},1\n".format(*row) for row in rows)
    if path.suffix.lower() != ".zip":
        storage.write_atomically(path, text.encode())
        return
    words = [word.strip(",.;:!?\"'()") or word for word in grounding.caption.split()]
    with storage.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr("gt/gt.txt", text)
        archive.writestr("gt/labels.txt", "".join(f"{words[n]}\n" for n in positions))


def read(path: pathlib.Path) -> tuple[list[Track], list[str]]:
    """Reads a text file, or a folder or archive with gt/gt.txt. Returns tracks and label names."""
    if path.is_file() and path.suffix.lower() != ".zip":
        return _parse(storage.read_text(path), path), []
    try:
        root = path if path.is_dir() else zipfile.Path(path)
        folder = root / "gt" if (root / "gt").exists() else root
        if not (folder / "gt.txt").exists():
            raise UserError(f"{path} holds no gt/gt.txt; export the tracks as MOT 1.1.")
        labels = (
            storage.read_text(folder / "labels.txt") if (folder / "labels.txt").exists() else ""
        )
        names = [line.strip() for line in labels.splitlines() if line.strip()]
        return _parse(storage.read_text(folder / "gt.txt"), path), names
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is not a whole zip archive.") from error


def _parse(text: str, path: pathlib.Path) -> list[Track]:
    by_track: dict[tuple[int, int], dict[int, list[float]]] = collections.defaultdict(dict)
    for count, line in enumerate(io.StringIO(text, newline=None), 1):
        separator = ";" if ";" in line else "\t" if "\t" in line else r"\s*,\s*|\s+"
        cells = [cell.strip('" ').replace(",", ".") for cell in re.split(separator, line.strip())]
        # Titles and headers come before the first box.
        if not any(cells) or (not by_track and not cells[0][:1].isdigit()):
            continue
        with within(f"{path}, line {count}"):
            values = [number(cell or 1, "each value", -np.inf) for cell in cells[:8]]
            if len(values) < 6 or not all(cells[:6]):
                raise UserError("expected frame, id, left, top, width, height.")
            frame, identity = whole(values[0], "frame", 1) - 1, whole(values[1], "id")
            left, top, width, height, used, label = [*values, 1, 1][2:8]
            boxes = by_track[identity, max(int(label), 1) - 1]
            if frame in boxes:
                raise UserError(f"track {identity} has two boxes in frame {frame + 1}.")
            if used:
                boxes[frame] = [left, top, left + width, top + height]
            limits.check(len(by_track), limits.OBJECTS, "there are {} tracks")
    if text.strip() and not by_track:
        raise UserError(f"{path} has no line of frame, id, left, top, width, height.")
    return [
        Track(label, np.array(sorted(boxes)), np.array([boxes[frame] for frame in sorted(boxes)]))
        for (_, label), boxes in sorted(by_track.items())
        if boxes
    ]
