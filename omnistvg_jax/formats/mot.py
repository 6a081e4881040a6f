"""Reads and writes MOTChallenge tracks: `frame, id, left, top, width, height, used, class`."""

import collections
import csv
import dataclasses
import io
import logging
import pathlib
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, number, whole_number
from omnistvg_jax.formats import track_columns
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.formats.track_columns import Columns
from omnistvg_jax.language.words import split_words

_log = logging.getLogger(__name__)
_COLUMNS = ", ".join(track_columns.STANDARD[:6])
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_Line = tuple[int, list[str]]  # The line's number and its cells.


@dataclasses.dataclass(frozen=True)
class MotTrack:
    identity: int
    label: int | None  # The class, counted from 0.
    frames: np.ndarray  # [N] increasing, counted from 0.
    boxes_xyxy: np.ndarray  # [N, 4]
    unused: frozenset[int]  # The frames in which the file marks the box as not used.


def write(path: pathlib.Path, grounding: Grounding, named: Sequence[int]) -> None:
    """Writes text, or a CVAT archive for a `.zip`. Class n is the word at `named[n-1]`."""
    positions = list(dict.fromkeys([*named, *(tube.position_id for tube in grounding.all_tubes)]))
    rows = sorted(
        (frame + 1, identity, *box[:2], *box[2:] - box[:2], positions.index(tube.position_id) + 1)
        for identity, tube in enumerate(grounding.all_tubes, 1)
        for frame, box in enumerate(tube.boxes_xyxy, tube.start)
        if box.any()
    )
    text = "".join("{},{},{:.2f},{:.2f},{:.2f},{:.2f},1,{},1\n".format(*row) for row in rows)
    if path.suffix.lower() != ".zip":
        outputs.write(path, text.encode())
        return
    words, labels = split_words(grounding.caption), {}
    seen = collections.Counter[str]()
    for position in sorted(positions):  # CVAT refuses a label that comes twice.
        seen[(word := words[position]).lower()] += 1
        labels[position] = word if (count := seen[word.lower()]) == 1 else f"{word}_{count}"
    with outputs.writing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr("gt/gt.txt", text)
        archive.writestr("gt/labels.txt", "".join(f"{labels[n]}\n" for n in positions))


def read(path: pathlib.Path) -> tuple[list[MotTrack], list[str]]:
    """Reads a text file, or a folder or archive with a gt.txt. Returns tracks and label names."""
    try:
        is_text = path.is_file() and path.suffix.lower() != ".zip"
        file: Any = path if is_text else _find_gt_file(path)
        beside = file.parent / "labels.txt"
        labels = storage.read_text(beside) if file.name == "gt.txt" and beside.exists() else ""
        text = storage.read_text(file)
    except (zipfile.BadZipFile, RuntimeError) as error:  # The latter means, say, a password.
        raise UserError(f"{path} is not a whole, ordinary zip archive: {error}.") from error
    tracks, names = _parse(text, path)
    return tracks, names or [line.strip() for line in labels.splitlines() if line.strip()]


def _find_gt_file(path: pathlib.Path) -> pathlib.Path | zipfile.Path:
    """Finds gt.txt at any depth, since an export may have been unpacked and zipped again."""
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("gt.txt")]
    else:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if f"/{name}".endswith("/gt.txt")]
    if not names:
        raise UserError(f"{path} holds no gt/gt.txt; export the tracks as MOT 1.1.")
    if len(names) > 1:
        raise UserError(f"{path} holds both {' and '.join(sorted(names)[:2])}; keep one.")
    return path / names[0] if path.is_dir() else zipfile.Path(path, names[0])


def _parse(text: str, path: pathlib.Path) -> tuple[list[MotTrack], list[str]]:
    """Returns the tracks, and the class names if the file has names in place of numbers."""
    header, lines = _split_lines(text, path)
    if not lines:
        if text.strip() and not header:
            raise UserError(f"{path} has no line of {_COLUMNS}.")
        return [], []
    columns = header or {field: column for column, field in enumerate(track_columns.STANDARD)}
    rows = np.array([_parse_line(line, columns, path) for line in lines])
    xyxy = track_columns.boxes_xyxy(columns, rows[:, 2:6])
    labels, names = _parse_classes(lines, header, path)
    # For each id and class, the row of each frame.
    by_track: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    unused = collections.defaultdict(set)
    for row, (frame, identity, used) in enumerate(rows[:, [0, 1, 6]].astype(int).tolist()):
        with error_context(f"{path}, line {lines[row][0]}"):
            if not used:
                unused[identity].add(frame - 1)
            elif identity < 0:
                raise UserError(
                    f"a box with the id {identity} belongs to no track. Make the shapes tracks in "
                    "CVAT, or run a tracker on the detections."
                )
            elif by_track[identity, labels[row]].setdefault(frame - 1, row) != row:
                raise UserError(f"track {identity} has two boxes in frame {frame}.")
            limits.check(len(by_track), limits.OBJECTS, "there are {} tracks")
    if count := int((rows[:, 6] == 0).sum()):
        _log.warning("%s: left out %d boxes that are marked as not used.", path, count)
    classes = collections.Counter(identity for identity, _ in by_track)
    if mixed := [identity for identity, count in classes.items() if count > 1]:
        _log.warning("%s: the id %d has several classes, and a tube for each.", path, mixed[0])
    tracks = []
    for (identity, label), by_frame in sorted(by_track.items()):
        frames, indices = np.array(sorted(by_frame.items())).T
        known_label, skipped = label if label >= 0 else None, frozenset(unused[identity])
        tracks.append(MotTrack(identity, known_label, frames, xyxy[indices], skipped))
    return tracks, names


def _split_lines(text: str, path: pathlib.Path) -> tuple[Columns | None, list[_Line]]:
    """Returns the header, if there is one, and the lines below it."""
    header = None
    lines: list[_Line] = []
    for count, line in enumerate(io.StringIO(text, newline=None), 1):
        separator = next((mark for mark in ";\t|" if mark in line.strip()), "")
        if separator or "," in line:
            [cells] = csv.reader([line], delimiter=separator or ",", skipinitialspace=True)
        else:
            cells = line.split()
        if not any(cells := [cell.strip().strip('"').replace(",", ".") for cell in cells]):
            continue
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if not lines and not _NUMBER.fullmatch(cells[0]) and numbers < 5:  # A title or the header.
            with error_context(f"{path}, line {count}"):
                header = track_columns.parse_header(cells) or header
        else:
            lines.append((count, cells))
    return header, lines


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _parse_line(line: _Line, columns: Columns, path: pathlib.Path) -> list[float]:
    """Returns the frame, the id, the box's four values, and 1 or 0 for whether it is used."""
    count, cells = line
    with error_context(f"{path}, line {count}"):
        fields = "frame", "id", *track_columns.box_fields(columns)
        if not all(given := [_cell(cells, columns[field]) for field in fields]):
            raise UserError(f"expected {_COLUMNS}.")
        values = [number(cell, "each value", -np.inf) for cell in given]
        whole_number(values[0], "frame", 1)
        whole_number(abs(values[1]), "id")
        used = number(_cell(cells, columns.get("used")) or 1, "used", -np.inf)
        outside = number(_cell(cells, columns.get("outside")) or 0, "outside")
    return [*values, bool(used and not outside)]


def _parse_classes(
    lines: list[_Line], header: Columns | None, path: pathlib.Path
) -> tuple[list[int], list[str]]:
    """Returns each line's class, counted from 0 or -1 if it has none, and any class names."""
    given = [_cell(cells, header.get("class") if header else 7) for _, cells in lines]
    if not all(_NUMBER.fullmatch(cell or "-1") for cell in given):
        names = list(dict.fromkeys(filter(None, given)))
        return [names.index(cell) if cell else -1 for cell in given], names
    classes = np.array([float(cell or -1) for cell in given])
    fractional = (classes % 1 != 0).any()
    # In MOT15 the columns 8 to 10 are a position in the world, not a class and a visibility.
    tail = [_cell(cells, column) for _, cells in lines for column in (8, 9)]
    visibility, z = np.reshape([float(c) if _NUMBER.fullmatch(c) else -1 for c in tail], (-1, 2)).T
    if not header and (z != -1).any() and (fractional or (abs(visibility) > 1).any()):
        _log.info("%s: the last three columns are read as MOT15's world x, y and z.", path)
        return [-1] * len(lines), []
    if fractional or classes.max() > limits.FRAMES:
        raise UserError(f"{path}: the class must be a whole number.")
    first = 0 if (classes == 0).any() else 1
    if first == 0 and classes.max() > 0:
        _log.warning("%s has a class 0, so its classes are counted from 0.", path)
    return [max(int(value) - first, -1) for value in classes], []
