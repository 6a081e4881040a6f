"""Reads the CSV table of sentences that `omnistvg convert` pairs with MOTChallenge tracks."""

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
    """Returns each row's location and its cells by column, without titles and empty lines."""
    lines = list(io.StringIO(storage.read_text(path), newline=None))
    start, separator, header = _find_header(lines, path)
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise UserError(f"{path} has the column {repeated[0]!r} twice; keep one.")
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    rows, end = [], start + 1
    try:
        for cells in reader:
            first, end = end, start + 1 + reader.line_num
            location, cells = f"{path}, line {first + 1}", list(map(str.strip, cells))
            if _has_unclosed_quote(lines[first:end], separator, header.index("video")):
                raise UserError(f"{location} opens a quote that is not closed in that row.")
            if any(cells[len(header) :]):
                advice = f"Put quotes around a sentence that holds {separator!r}."
                raise UserError(f"{location} has more cells than the header. {advice}")
            if any(cells) and list(map(_column_name, cells)) != header:
                rows.append((location, cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 1 + reader.line_num}: {error}.") from error
    if not rows:
        raise UserError(f"{path} has no row below its header.")
    for column, name in enumerate(header):
        if name not in COLUMNS and any(any(cells[column : column + 1]) for _, cells in rows):
            _report_unknown_column(name, header, path)
    empty = dict.fromkeys(COLUMNS, "")
    return [(location, empty | dict(zip(header, cells, strict=False))) for location, cells in rows]


def _has_unclosed_quote(lines: list[str], separator: str, video_column: int) -> bool:
    """Returns whether a row that spans several lines has run on into the next rows."""
    if not "".join(lines[1:]).strip():
        return False
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # The quotes may balance by chance, so also look for a file name in the video's column.
    rows = (line.split(separator) for line in lines[1:-1] + lines[-1:] * (video_column == 0))
    names = (cells[video_column] for cells in rows if len(cells) > max(video_column, 1))
    return any(re.search(r"\w\.\w{2,4}$", name.strip('"\n ')) for name in names)


def _report_unknown_column(name: str, header: list[str], path: pathlib.Path) -> None:
    if closest := closest_name(name, [other for other in COLUMNS if other not in header]):
        advice = f"Call it {closest!r}, or remove it."
        advice += " Frames there count from 1." if closest.endswith("_frame") else ""
        raise UserError(f"{path} has a column {name!r}, which is not read. {advice}")
    known = ", ".join(COLUMNS)
    _log.warning("%s: the column %r is not read; those read are %s.", path, name, known)


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip(" \t\n\xa0\"'").lower())
    return "sentence" if name == "caption" else name


def _find_header(lines: list[str], path: pathlib.Path) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            names = list(map(_column_name, line.split(separator)))
            if {"video", "sentence"} <= set(names):
                return index, separator, names
    raise UserError(f"{path} needs a header with the columns video and sentence.")
