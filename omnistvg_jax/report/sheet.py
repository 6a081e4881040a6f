"""A contact sheet: the middle frame of some records' spans, with their boxes and words."""

import io
import math
import pathlib

from PIL import Image, ImageOps

from omnistvg_jax.core import outputs
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.media.render import Painter
from omnistvg_jax.media.video import Video
from omnistvg_jax.pipelines.checks.diagnostics import AnnotationCheck

_COLUMNS, _MAX_CELLS, _CELL_SIZE = 4, 16, (480, 360)


def write(path: pathlib.Path, splits: list[AnnotationCheck]) -> None:
    records = [(s.folder / s.videos[key], gt) for s in splits for key, gt in s.usable.items()]
    if not records:
        raise UserError("There is no usable record with boxes to draw.")
    chosen = records[:: math.ceil(len(records) / _MAX_CELLS)]
    rows = math.ceil(len(chosen) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * _CELL_SIZE[0], rows * _CELL_SIZE[1]))
    for index, (file, gt) in enumerate(chosen):
        video = Video.open(file, count=gt.file_frames)
        gt = gt.shifted(frames=gt.segment[0] if gt.segment else 0)
        middle = min((gt.start + gt.end) // 2, video.num_frames - 1)
        frame = next(Painter(video, Grounding.from_event(gt)).frames(range(middle, middle + 1)))
        row, column = divmod(index, _COLUMNS)
        cell = ImageOps.pad(Image.fromarray(frame), _CELL_SIZE)
        sheet.paste(cell, (column * _CELL_SIZE[0], row * _CELL_SIZE[1]))
    sheet.save(content := io.BytesIO(), "PNG")
    outputs.write(path, content.getvalue())
