"""Reads the header of a file of tracks, in which each tool has its own column names."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from omnistvg_jax.core.errors import UserError

Columns = Mapping[str, int]  # The index of each field's column.
STANDARD = "frame", "id", "left", "top", "width", "height", "used", "class"
_BOX = "(bb|bbox|box)?"
# The names that a header may use for each field, in lower case and without punctuation.
_NAMES = {
    "frame": "(frame|image|img)(id|number|num|no|nr|index|idx)?",
    "id": "(track|tracker|tracking|object|obj|target|instance)?(id|identity)|track|object",
    "left": f"{_BOX}(left|x|x0|x1|xmin|minx|xtl|tlx)",
    "top": f"{_BOX}(top|y|y0|y1|ymin|miny|ytl|tly)",
    "width": f"{_BOX}(w|width)",
    "height": f"{_BOX}(h|height)",
    "right": f"{_BOX}(right|x2|xmax|maxx|xbr|brx)",
    "bottom": f"{_BOX}(bottom|y2|ymax|maxy|ybr|bry)",
    "centre x": f"{_BOX}(cx|xc|xcent(er|re)|cent(er|re)x)",
    "centre y": f"{_BOX}(cy|yc|ycent(er|re)|cent(er|re)y)",
    "used": "used|conf|confidence|score|notignored|consider|active|flag",
    "class": "(object)?(class|cls|category|label|type)(id|name)?",
    "outside": "outside|lost|ignored?",
}
_BOX_FORMATS = (
    ("left", "top", "width", "height"),
    ("left", "top", "right", "bottom"),
    ("centre x", "centre y", "width", "height"),
)


def parse_header(cells: Sequence[str]) -> Columns | None:
    """Returns each field's column, or None if the line is a title rather than a header."""
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    if any(re.fullmatch(f"{_BOX}x0", name) for name in names):  # Then x1 is the second corner.
        names = [re.sub(r"([xy])1$", r"\g<1>2", name) for name in names]
    columns: dict[str, int] = {}
    for column, name in enumerate(names):
        if field := next((key for key in _NAMES if re.fullmatch(_NAMES[key], name)), None):
            # MOT15's x and y, after the box, are world coordinates.
            if field in columns and name not in ("x", "y"):
                other = cells[columns[field]]
                raise UserError(f"{other!r} and {cells[column]!r} both name the {field}.")
            columns.setdefault(field, column)
    if len(cells) < 6 or len(columns) < 3:
        return None
    if all(STANDARD[column] == field for field, column in columns.items() if column < 6):
        # The header agrees with MOTChallenge, which supplies the box and any columns past its end.
        columns = {x: n for n, x in enumerate(STANDARD) if not 6 <= n < len(cells)} | columns
    if not ({"frame", "id"} <= columns.keys() and box_fields(columns)):
        raise UserError(
            f"the header {', '.join(cells):.200} does not say where the frame, the id and the box "
            f"are. Name them {', '.join(STANDARD[:6])}."
        )
    return columns


def box_fields(columns: Columns) -> tuple[str, ...]:
    return next((fields for fields in _BOX_FORMATS if columns.keys() >= set(fields)), ())


def boxes_xyxy(columns: Columns, values: np.ndarray) -> np.ndarray:
    """Converts [N, 4] values, in the order of `box_fields`, to corners."""
    first, second, fields = values[:, :2], values[:, 2:], box_fields(columns)
    first = first - second / 2 if "centre x" in fields else first
    return values if "right" in fields else np.hstack([first, first + second])
