"""MOTChallenge text: `frame, id, left, top, width, height, used, class, visibility`."""

import collections
import dataclasses
import io
import logging
import pathlib
import re
import zipfile
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core import limits, outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import number, whole, within
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language.words import bare_words

_log = logging.getLogger(__name__)
_COLUMNS = "frame, id, left, top, width, height"
# What a header may call a column, without its punctuation.
_CORNER = re.compile(r"(bb|bbox|box)?(x2|xmax|maxx|right|xbr)")
_CENTRE = re.compile(r"(bb|bbox|box)?(cx|xc|xcent(er|re)|cent(er|re)x)")
_PLACES = {"frame": 0, "id": 1, "trackid": 1, "left": 2, "bbleft": 2, "x": 2, "x1": 2, "xmin": 2}


@dataclasses.dataclass(frozen=True)
class Track:
    label: int  # Counted from 0.
    frames: np.ndarray  # [N] rising, counted from 0.
    boxes_xyxy: np.ndarray  # [N, 4]


def write(path: pathlib.Path, grounding: Grounding, named: Sequence[int]) -> None:
    """Class n is the nth of the words at the positions `named`, and then of any others."""
    positions = list(dict.fromkeys([*named, *(tube.position_id for tube in grounding.every_tube)]))
    rows = sorted(
        (frame + 1, identity, *box[:2], *box[2:] - box[:2], positions.index(tube.position_id) + 1)
        for identity, tube in enumerate(grounding.every_tube, 1)
        for frame, box in enumerate(tube.boxes_xyxy, tube.start)
    )
    text = "".join("{},{},{:.2f},{:.2f},{:.2f},{:.2f},1,{},1\n".format(*row) for row in rows)
    if path.suffix.lower() != ".zip":
        outputs.write(path, text.encode())
        return
    words = bare_words(grounding.caption)
    with outputs.writing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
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
        labels = storage.read_text(named) if (named := folder / "labels.txt").exists() else ""
        text = storage.read_text(folder / "gt.txt")
    except (zipfile.BadZipFile, RuntimeError) as error:  # The second is a password, or a method.
        raise UserError(f"{path} is not a whole, ordinary zip archive: {error}.") from error
    return _parse(text, path), [line.strip() for line in labels.splitlines() if line.strip()]


def _parse(text: str, path: pathlib.Path) -> list[Track]:
    header, lines, rows = _rows(text, path)
    if not len(rows):
        if text.strip():
            raise UserError(f"{path} has no line of {_COLUMNS}.")
        return []
    xyxy, labels = _corners(header, rows[:, 2:6], path), _labels(rows, path)
    by_track: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    for row in np.flatnonzero(rows[:, 6]).tolist():
        frame, identity = int(rows[row, 0]) - 1, int(rows[row, 1])
        with within(f"{path}, line {lines[row]}"):
            if identity < 0:
                raise UserError(
                    f"a box with the id {identity} belongs to no track. Make the shapes tracks in "
                    "CVAT, or run a tracker on the detections."
                )
            if by_track[identity, labels[row]].setdefault(frame, row) != row:
                raise UserError(f"track {identity} has two boxes in frame {frame + 1}.")
            limits.check(len(by_track), limits.OBJECTS, "there are {} tracks")
    if unused := int((rows[:, 6] == 0).sum()):
        _log.warning("%s: left out %d boxes whose seventh value, 'used', is 0.", path, unused)
    classes = collections.Counter(identity for identity, _ in by_track)
    if mixed := [identity for identity, count in classes.items() if count > 1]:
        _log.warning("%s: the id %d has several classes, and a tube for each.", path, mixed[0])
    return [
        Track(label, np.array(sorted(own)), xyxy[[own[frame] for frame in sorted(own)]])
        for (_, label), own in sorted(by_track.items())
    ]


def _rows(text: str, path: pathlib.Path) -> tuple[list[str], list[int], np.ndarray]:
    """Returns the header, and each box's line and ten values. Those it lacks after six are -1."""
    header: list[str] = []
    lines: list[int] = []
    rows: list[list[float]] = []
    for count, line in enumerate(io.StringIO(text, newline=None), 1):
        separator = ";" if ";" in line else "\t" if "\t" in line else r"\s*,\s*|\s+"
        cells = [cell.strip('" ').replace(",", ".") for cell in re.split(separator, line.strip())]
        if not any(cells):
            continue
        numbers = sum(bool(re.fullmatch(r"[-+\d.]+", cell)) for cell in cells)
        if not rows and not cells[0][:1].isdigit() and numbers < 5:  # A title or the header.
            named = line.split(",") if "," in line and separator not in ";\t" else cells
            header = [re.sub(r"[\W_]", "", name.lower()) for name in named]
            continue
        with within(f"{path}, line {count}"):
            values = [number(cell or -1, "each value", -np.inf) for cell in cells[:8]]
            if len(values) < 6 or not all(cells[:6]):
                raise UserError(f"expected {_COLUMNS}.")
            whole(values[0], "frame", 1)
            whole(abs(values[1]), "id")
        values += [float(c) if re.fullmatch(r"-?\d+\.?\d*", c) else -1 for c in cells[8:10]]
        lines.append(count)
        rows.append([*values, -1, -1, -1, -1][:10])
    return header, lines, np.array(rows)


def _corners(header: list[str], values: np.ndarray, path: pathlib.Path) -> np.ndarray:
    names = header[:6] if len(header) >= 6 else [""] * 6
    known = [(column, name) for column, name in enumerate(names) if name in _PLACES]
    for column, name in known if len(known) >= 3 else ():  # A title may hold one or two.
        if _PLACES[name] != column:
            raise UserError(f"{path} has {name!r} in column {column + 1}; order them {_COLUMNS}.")
    first, second = values[:, :2], values[:, 2:]
    if _CORNER.fullmatch(names[4]):
        _log.warning("%s: boxes are read as two corners, as its header says.", path)
        return values
    if _CENTRE.fullmatch(names[2]):
        _log.warning("%s: boxes are read as a centre and a size, as its header says.", path)
        first = first - second / 2
    return np.hstack([first, first + second])


def _labels(rows: np.ndarray, path: pathlib.Path) -> list[int]:
    """Returns each row's class, counted from 0."""
    classes, visibility, height = rows[:, 7:].T
    fractional = (classes % 1 != 0).any()
    if (height != -1).any() and (fractional or (abs(visibility) > 1).any()):
        _log.info("%s: the last three columns are read as MOT15's world x, y and z.", path)
        return [0] * len(rows)
    if fractional:
        raise UserError(f"{path}: the class, in column 8, must be a whole number.")
    first = 0 if (classes == 0).any() else 1
    if first == 0 and classes.max() > 0:
        _log.warning("%s has a class 0, so its classes are counted from 0.", path)
    if classes.min() < 0 < classes.max():
        _log.warning("%s: boxes with no class are given the first.", path)
    return [max(int(value) - first, 0) for value in classes]
