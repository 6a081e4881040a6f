"""Results as CSV, for a spreadsheet."""

import csv
import io
import pathlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from omnistvg_jax.core import outputs


class BoxRow(NamedTuple):
    """One box, or one moment if it has no object and no corners. The fields are the columns."""

    video: str
    seconds: float
    frame: int
    phrase: str
    score: float
    start_seconds: float
    end_seconds: float
    object: int | None = None
    x1: float | None = None
    y1: float | None = None
    x2: float | None = None
    y2: float | None = None
    occurrence: int = 1  # The rank of its occurrence, best first.


def write(
    path: pathlib.Path, rows: Iterable[Sequence[object]], columns: Sequence[str] = BoxRow._fields
) -> None:
    """Writes the table. Text that is not ASCII gets the byte order mark that Excel needs."""
    writer = csv.writer(table := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)
    text = table.getvalue()
    outputs.write(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


def escape_formula(cell: str) -> str:
    """Keeps a spreadsheet from taking the cell for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return float(f"{value:.10g}") if isinstance(value, float) else value
