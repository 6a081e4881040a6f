"""The TFDS builder for the first version of HC-STVG."""

import pathlib
from typing import Any

from omnistvg_jax.datasets.bostvg import Bostvg

from omnistvg_jax.core.fields import clean_text, field, number_table, whole_number
from omnistvg_jax.core.recipe import VideoDataConfig
from omnistvg_jax.formats import annotations
from omnistvg_jax.formats.annotations import Records
from omnistvg_jax.formats.grounding import Annotation, Tube
from omnistvg_jax.pipelines.checks.tubes import cut_to_frame


class Hcstvg1(Bostvg):
    HOW_TO_GET_IT = (
        "Get the annotations and videos from https://github.com/tzhhhh123/HC-STVG, unpack the "
        "videos into video/ beside the annotations, and pass --config.data.source=FOLDER."
    )
    VIDEOS = "video"

    @classmethod
    def file_names(cls, data: VideoDataConfig) -> dict[str, tuple[str, ...]]:
        return {split: (f"{split}.json",) for split in ("train", "test")}

    @classmethod
    def read(cls, path: pathlib.Path) -> Records:
        # The videos are in numbered subfolders, and their extensions differ from the keys'.
        folder = path.parent / cls.VIDEOS
        files = [*sorted(folder.glob("*/*.*")), *sorted(folder.glob("*.*"))]
        names = {file.stem: file.relative_to(folder).as_posix() for file in files}

        def parse(key: str, record: Any, _: Records) -> Annotation:
            return cut_to_frame(_convert(record, names.get(pathlib.PurePath(key).stem, key)))

        return annotations.read_records(path, parse)


def _convert(record: Any, video: str) -> Annotation:
    boxes = number_table(field(record, "bbox", list), 4, "every box must be x, y, width, height.")
    boxes[:, 2:] += boxes[:, :2]
    if "img_size" in record:  # The second version.
        size: list[Any] = field(record, "img_size", list)
        height, width, *_ = [*size, None, None]
    else:
        height, width = field(record, "height"), field(record, "width")
    start = max(whole_number(field(record, "st_frame"), "st_frame") - 1, 0)
    name = "English" if "English" in record else "caption"
    warnings: list[str] = []
    return Annotation(
        caption=clean_text(field(record, name, str), name, warnings),
        width=whole_number(width, "width", 1),
        height=whole_number(height, "height", 1),
        fps=None,
        num_frames=whole_number(field(record, "img_num"), "img_num"),
        start=start,
        end=start + len(boxes),
        tubes=(Tube(0, start, boxes),),
        video=video,
        warnings=tuple(warnings),
    )
