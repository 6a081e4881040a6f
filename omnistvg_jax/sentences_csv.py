"""The table of sentences that goes with MOTChallenge tracks, as spreadsheets save it."""

import csv
import io
import pathlib
import re

from omnistvg_jax import storage
from omnistvg_jax.errors import UserError

COLUMNS = ("video", "sentence", "split", "tracks", "labels", "st_frame", "end_frame")


def read(path: pathlib.Path) -> list[tuple[str, dict[str, str]]]:
    """Returns each row's place and its cells. Titles and empty lines are left out."""
    lines = list(io.StringIO(storage.read_text(path), newline=None))
    start, separator, header = _header(lines, path)
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise UserError(f"{path} has the column {repeated[0]!r} twice; keep one.")
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            place, cells = (
                f"{path}, line {start + 1 + reader.line_num}",
                list(map(str.strip, cells)),
            )
            if any(cells[len(header) :]):
                raise UserError(
                    f"{place} has more cells than the header. Put quotes around a sentence that "
                    f"holds {separator!r}."
                )
            if any(cells) and list(map(_name, cells)) != header:
                rows.append(
                    (place, dict.fromkeys(COLUMNS, "") | dict(zip(header, cells, strict=False)))
                )
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 1 + reader.line_num}: {error}.") from error
    if not rows:
        raise UserError(f"{path} has no row below its header.")
    return rows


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
