"""The table of sentences that goes with MOTChallenge tracks, as spreadsheets save it."""

import csv
import io
import logging
import pathlib
import re

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError, closest_name

_log = logging.getLogger(__name__)
COLUMNS = ("video", "sentence", "split", "tracks", "labels", "st_frame", "end_frame")


def read(path: pathlib.Path) -> list[tuple[str, dict[str, str]]]:
    """Returns each row's place and its cells. Titles and empty lines are left out."""
    lines = list(io.StringIO(storage.read_text(path), newline=None))
    start, separator, header = _header(lines, path)
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise UserError(f"{path} has the column {repeated[0]!r} twice; keep one.")
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    rows, end = [], start + 1
    try:
        for cells in reader:
            first, end = end, start + 1 + reader.line_num
            place, cells = f"{path}, line {first + 1}", list(map(str.strip, cells))
            if _swallows_rows(lines[first:end], separator, header.index("video")):
                raise UserError(f"{place} opens a quote that is not closed in that row.")
            if any(cells[len(header) :]):
                raise UserError(
                    f"{place} has more cells than the header. Put quotes around a sentence that "
                    f"holds {separator!r}."
                )
            if any(cells) and list(map(_name, cells)) != header:
                rows.append((place, cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 1 + reader.line_num}: {error}.") from error
    if not rows:
        raise UserError(f"{path} has no row below its header.")
    for column, name in enumerate(header):
        if name not in COLUMNS and any(any(cells[column : column + 1]) for _, cells in rows):
            _name_unread(name, [other for other in COLUMNS if other not in header], path)
    empty = dict.fromkeys(COLUMNS, "")
    return [(place, empty | dict(zip(header, cells, strict=False))) for place, cells in rows]


def _swallows_rows(lines: list[str], separator: str, video_column: int) -> bool:
    """Tells a quote that was left open from a line break inside a cell."""
    if not "".join(lines[1:]).strip():
        return False
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    rows = (line.split(separator) for line in lines[1:-1] + lines[-1:] * (video_column == 0))
    names = (cells[video_column] for cells in rows if len(cells) > max(video_column, 1))
    return any(re.search(r"\w\.\w{2,4}$", name.strip('"\n ')) for name in names)


def _name_unread(name: str, absent: list[str], path: pathlib.Path) -> None:
    if meant := closest_name(name, absent):
        counting = " Frames there count from 1." * meant.endswith("_frame")
        raise UserError(
            f"{path} has a column {name!r}, which is not read. Call it {meant!r}, or remove it."
            + counting
        )
    _log.warning(
        "%s: the column %r is not read; those read are %s.", path, name, ", ".join(COLUMNS)
    )


def _name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip(" \t\n\xa0\"'").lower())
    return "sentence" if name == "caption" else name


def _header(lines: list[str], path: pathlib.Path) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            names = list(map(_name, line.split(separator)))
            if {"video", "sentence"} <= set(names):
                return index, separator, names
    raise UserError(f"{path} needs a header with the columns video and sentence.")
