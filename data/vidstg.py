"""The TFDS builder for VidSTG, whose videos and boxes are VidOR's."""

import collections
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
from omnistvg_jax.datasets.bostvg import Bostvg

from omnistvg_jax.core import fields, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context, field, whole_number
from omnistvg_jax.core.recipe import VideoDataConfig
from omnistvg_jax.formats.annotations import Records
from omnistvg_jax.formats.grounding import Annotation, Tube
from omnistvg_jax.ops import linking
from omnistvg_jax.pipelines.checks.tubes import cut_to_frame

_SENTENCE_TYPES = {"captions": "declarative", "questions": "interrogative"}
# A video's path, and each object's frames and boxes.
_Trajectories = tuple[str, dict[int, np.ndarray]]


class Vidstg(Bostvg):
    """A record is one sentence about one segment, and its frames count from the segment's first."""

    HOW_TO_GET_IT = (
        "Put annotations/ of https://github.com/Guaranteer/VidSTG-Dataset in one folder with "
        "VidOR's video/, training/ and validation/, and pass --config.data.source=FOLDER."
    )
    VIDEOS = "../video"

    @classmethod
    def file_names(cls, data: VideoDataConfig) -> dict[str, tuple[str, ...]]:
        return {s: (f"annotations/{s}_annotations.json",) for s in ("train", "val", "test")}

    def fingerprint(self) -> object:
        """Uses only the files' sizes and dates, because reading all of VidOR takes minutes."""
        paths = [*_vidor_files(self.annotation_path.parents[1]).values(), *self.video_paths()]
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(pathlib.Path.stat, paths)]
        return [stats, [getattr(self.settings, name) for name in self.SETTINGS]]

    def video_paths(self) -> list[pathlib.Path]:
        return sorted(self._folder.glob("*/[!.]*"))

    @classmethod
    def read(cls, path: pathlib.Path) -> Records:
        items, files = storage.read_json(path), _vidor_files(path.parents[1])
        if not isinstance(items, list):
            raise UserError(f"{path} must hold a list of VidSTG's annotations.")
        if not files:
            raise UserError(f"{path.parents[1]} has none of VidOR's boxes. {cls.HOW_TO_GET_IT}")

        @functools.lru_cache(4)
        def trajectories(vid: str) -> _Trajectories:
            if vid not in files:
                raise UserError(f"VidOR's {vid}.json is in neither training/ nor validation/.")
            with error_context(str(files[vid])):
                return _read_vidor(files[vid])

        records = Records()
        for index, item in enumerate(items):
            with error_context(f"{path}, annotation {index}"):
                vid = field(item, "vid")
                by_kind = {kind: field(item, name, list) for name, kind in _SENTENCE_TYPES.items()}
            for kind, sentences in by_kind.items():
                for count, sentence in enumerate(sentences):
                    with records.collecting(key := f"{vid}/{index}/{kind}{count}"):
                        label = _convert(item, sentence, kind, trajectories)
                        records.annotations[key] = cut_to_frame(label)
        return records


def _vidor_files(root: pathlib.Path) -> dict[str, pathlib.Path]:
    folders = root / "training", root / "validation"
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*/*.json"))}


def _read_vidor(path: pathlib.Path) -> _Trajectories:
    video, rows = storage.read_json(path), collections.defaultdict(list)
    for frame, boxes in enumerate(field(video, "trajectories", list)):
        for box in field({"trajectories": boxes}, "trajectories", list):
            corners = (field(field(box, "bbox"), name) for name in ("xmin", "ymin", "xmax", "ymax"))
            rows[whole_number(field(box, "tid"), "tid")].append([frame, *corners])
    expectation = "every box must be four numbers."
    tracks = {tid: fields.number_table(track, 5, expectation) for tid, track in rows.items()}
    return field(video, "video_path", str), tracks


def _convert(
    item: Any, sentence: Any, kind: str, trajectories: Callable[[str], _Trajectories]
) -> Annotation:
    # The segment includes its end_fid and the event does not, as the published files show.
    (first, last), (start, end) = (
        [whole_number(field(field(item, name), side), side) for side in ("begin_fid", "end_fid")]
        for name in ("used_segment", "temporal_gt")
    )
    if not first <= start <= last:
        raise UserError(f"the event starts at {start}, outside its segment {first} to {last}.")
    video, tracks = trajectories(str(item["vid"]))
    target = whole_number(field(sentence, "target_id"), "target_id")
    track = tracks.get(target, np.zeros((0, 5)))
    track = track[(start <= track[:, 0]) & (track[:, 0] < end)]
    if not len(track):
        raise UserError(f"VidOR has no box of the object {target} during the event.")
    frames = track[:, 0].astype(int)
    boxes = linking.interpolate(frames, track[:, 1:], frames[0], frames[-1] + 1)
    warnings: list[str] = []
    return Annotation(
        caption=fields.clean_text(field(sentence, "description", str), "description", warnings),
        width=whole_number(field(item, "width"), "width", 1),
        height=whole_number(field(item, "height"), "height", 1),
        fps=fields.number(field(item, "fps"), "fps"),
        num_frames=last + 1 - first,
        start=start - first,
        end=end - first,
        tubes=(Tube(0, int(frames[0]) - first, boxes),),
        video=video,
        segment=(first, last + 1),
        sentence_type=kind,
        warnings=tuple(warnings),
    )
