"""A contact sheet: the middle frame of some records' spans, with their boxes and words."""

import io
import pathlib

from PIL import Image, ImageOps

from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.media.render import Painter
from omnistvg_jax.media.video import Video

_COLUMNS, _MOST, _CELL = 4, 16, (480, 360)


def write(path: pathlib.Path, records: list[tuple[pathlib.Path, Annotation]]) -> None:
    if not records:
        raise UserError("There is no usable record with boxes to draw.")
    chosen = records[:: -(-len(records) // _MOST)]
    sheet = Image.new("RGB", (_COLUMNS * _CELL[0], -(-len(chosen) // _COLUMNS) * _CELL[1]))
    for index, (file, truth) in enumerate(chosen):
        video = Video.open(file, count=truth.file_frames)
        truth = truth.shifted(frames=truth.segment[0] if truth.segment else 0)
        middle = min((truth.start + truth.end) // 2, video.num_frames - 1)
        frame = next(Painter(video, Grounding.from_event(truth)).frames(range(middle, middle + 1)))
        row, column = divmod(index, _COLUMNS)
        cell = ImageOps.pad(Image.fromarray(frame), _CELL)
        sheet.paste(cell, (column * _CELL[0], row * _CELL[1]))
    sheet.save(content := io.BytesIO(), "PNG")
    outputs.write(path, content.getvalue())
