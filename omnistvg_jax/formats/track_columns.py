"""Which column of a file of tracks holds what: by its header, or else as in MOTChallenge."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from omnistvg_jax.core.errors import UserError

Columns = Mapping[str, int]
STANDARD = "frame", "id", "left", "top", "width", "height", "used", "class"
_BOX = "(bb|bbox|box)?"
# What a header may call each, without its punctuation.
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
_BOXES = (
    ("left", "top", "width", "height"),
    ("left", "top", "right", "bottom"),
    ("centre x", "centre y", "width", "height"),
)


def parse_header(cells: Sequence[str]) -> Columns | None:
    """Reads a header. A title, or a header with no known name, gives None."""
    names = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    if any(re.fullmatch(f"{_BOX}x0", name) for name in names):  # Then x1 is the second corner.
        names = [re.sub(r"([xy])1$", r"\g<1>2", name) for name in names]
    columns: dict[str, int] = {}
    for column, name in enumerate(names):
        if role := next((role for role, own in _NAMES.items() if re.fullmatch(own, name)), None):
            # MOT15's x and y, after the box, are places in the world.
            if role in columns and name not in ("x", "y"):
                raise UserError(
                    f"{cells[columns[role]]!r} and {cells[column]!r} both name the {role}."
                )
            columns.setdefault(role, column)
    if len(cells) < 6 or len(columns) < 3:
        return None
    if all(STANDARD[column] == role for role, column in columns.items() if column < 6):
        columns = {
            role: column for column, role in enumerate(STANDARD) if not 6 <= column < len(cells)
        } | columns
    if not ({"frame", "id"} <= columns.keys() and box_roles(columns)):
        raise UserError(
            f"the header {', '.join(cells):.200} does not say where the frame, the id and the box "
            f"are. Name them {', '.join(STANDARD[:6])}."
        )
    return columns


def box_roles(columns: Columns) -> tuple[str, ...]:
    return next((roles for roles in _BOXES if columns.keys() >= set(roles)), ())


def boxes_xyxy(columns: Columns, values: np.ndarray) -> np.ndarray:
    """Takes [N, 4] in the order of `box_roles`."""
    first, second, roles = values[:, :2], values[:, 2:], box_roles(columns)
    first = first - second / 2 if "centre x" in roles else first
    return values if "right" in roles else np.hstack([first, first + second])
