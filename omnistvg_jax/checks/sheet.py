"""A contact sheet: the middle frame of some records' spans, with their boxes and words."""

import dataclasses
import io
import pathlib

from PIL import Image, ImageOps

from omnistvg_jax import outputs
from omnistvg_jax.annotations import Grounding
from omnistvg_jax.errors import UserError
from omnistvg_jax.grounding.render import Painter
from omnistvg_jax.media.video import Video

_COLUMNS, _MOST, _CELL = 4, 16, (480, 360)


def write(path: pathlib.Path, records: list[tuple[pathlib.Path, Grounding]], base: int) -> None:
    if not records:
        raise UserError("There is no usable record with boxes to draw.")
    chosen = records[:: -(-len(records) // _MOST)]
    sheet = Image.new("RGB", (_COLUMNS * _CELL[0], -(-len(chosen) // _COLUMNS) * _CELL[1]))
    for index, (file, truth) in enumerate(chosen):
        video = Video(file, count=truth.file_frames)
        shift = truth.segment[0] if truth.segment else 0
        tubes = tuple(
            dataclasses.replace(tube, position_id=tube.position_id - base, start=tube.start + shift)
            for tube in sorted(truth.tubes, key=lambda tube: tube.position_id)
        )
        truth = dataclasses.replace(
            truth, start=truth.start + shift, end=truth.end + shift, tubes=tubes
        )
        middle = min((truth.start + truth.end) // 2, video.num_frames - 1)
        frame = next(Painter(video, truth).frames(range(middle, middle + 1)))
        row, column = divmod(index, _COLUMNS)
        sheet.paste(
            ImageOps.pad(Image.fromarray(frame), _CELL), (column * _CELL[0], row * _CELL[1])
        )
    sheet.save(content := io.BytesIO(), "PNG")
    outputs.write(path, content.getvalue())
