"""What the page shows of a result or of a search, for `panel.html`."""

import functools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from omnistvg_jax.app.result_store import Maker, ResultFiles
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import box_table
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference.library import Hit, Library, hit_rows
from omnistvg_jax.inference.result import Result
from omnistvg_jax.language import phrases
from omnistvg_jax.media import jpeg
from omnistvg_jax.media.video import Video, video_fingerprint
from omnistvg_jax.models.engine import Engine
from omnistvg_jax.models.zero_shot.engine import ZeroShot

_THUMBNAIL = 480, 480


def of_result(result: Result, video: pathlib.Path, shelf: ResultFiles) -> dict[str, Any]:
    """The video with its boxes is drawn here, where that has progress and can be stopped."""
    files: list[tuple[str, Maker, str, object]] = [
        ("_boxes.mp4", result.save_video, "the video above, with its boxes", True),
        *(
            (
                "_clip.mp4" if rank == 1 else f"_clip.{rank}.mp4",
                functools.partial(result._cut, one),
                f"{one.span}, cut from the original with its sound",
                True,
            )
            for rank, one in enumerate(result.occurrences, 1)
        ),
        (
            ".csv",
            result.save_csv,
            "a table of the boxes or moments, for a spreadsheet",
            result.span,
        ),
        (".json", result.save_json, "the times and the boxes, to score or to train on", True),
        (
            "_coco.zip",
            functools.partial(_save_coco, result),
            "frames and boxes in COCO's format, to train a detector",
            result.objects,
        ),
        ("_mot.zip", result.save_mot, "MOTChallenge tracks, to correct in CVAT", result.objects),
    ]
    downloads = [
        (shelf.add(video.stem, end, make), purpose) for end, make, purpose, has in files if has
    ]
    shelf.get(downloads[0][0].name)
    lacking = "Not found", "Found only", *phrases.language_notes(result.sentence)
    missing = [note for note in result.notes if note.startswith(lacking)]
    return {
        "shelf": shelf,
        "video": video.name,
        "result": result,
        "occurrences": [
            (one, list(zip(result._names(rank), one.objects, strict=True)))
            for rank, one in enumerate(result.occurrences)
        ],
        "missing": missing,
        "notes": [note for note in reversed(result.notes) if note not in missing],
        "downloads": downloads,
    }


def _save_coco(result: Result, path: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        result.save_coco(folder := pathlib.Path(name, "set"))
        pathlib.Path(shutil.make_archive(str(folder), "zip", folder)).replace(path)


class ServedLibrary(Library):
    """A library that shows nothing which a link leads out to."""

    def share(self, engine: Engine) -> None:
        """Spares it a second copy of the scorer."""
        if isinstance(engine, ZeroShot) and engine._scorer:
            self._scorer = engine._scorer

    def answer(self, sentence: str, top: int, shelf: ResultFiles) -> dict[str, Any]:
        hits, shown = self.search(sentence, top), []
        for rank, hit in enumerate(hits, 1):
            stem = f"{rank}_{hit.video.stem[:50]}_{hit.start_seconds:.1f}s"
            files, seen = (
                ((".jpg", _save_picture), (".mp4", Hit.save_clip)),
                video_fingerprint(hit.video),
            )
            makers = ((end, functools.partial(self._make, save, hit, seen)) for end, save in files)
            links = [shelf.add(stem, end, make) for end, make in makers]
            shown.append((hit, hit.video.relative_to(self._folder), *links))
        rows = list(hit_rows(hits, sentence))
        table = shelf.add("moments", ".csv", lambda path: box_table.write(path, rows))
        about = {"sentence": sentence, "notes": phrases.language_notes(sentence)}
        inside = f"{self._folder.absolute()}{os.sep}"
        skipped = [reason.replace(inside, "") for reason in self._indexer.skipped]
        return about | {"shelf": shelf, "hits": shown, "table": table, "skipped": skipped}

    def _entries(self) -> dict[str, IndexEntry]:
        every = super()._entries().items()
        if not (inside := {name: own for name, own in every if self._holds(self._folder / name)}):
            raise UserError("Every video of the folder is a link to somewhere outside it.")
        return inside

    def _holds(self, video: pathlib.Path) -> bool:
        return video.resolve().is_relative_to(self._folder.resolve())

    def _make(
        self, save: Callable[[Hit, pathlib.Path], None], hit: Hit, seen: str, path: pathlib.Path
    ) -> None:
        """`seen` is the video's stamp when it was searched."""
        if not self._holds(hit.video) or video_fingerprint(hit.video) != seen:
            raise UserError(f"{hit.video.name} has been changed or moved since. Search again.")
        save(hit, path)


def _save_picture(hit: Hit, path: pathlib.Path) -> None:
    video = Video.open(hit.video)
    middle = video.frame_at(np.array([(hit.start_seconds + hit.end_seconds) / 2]))
    [frame] = video.frames(middle.tolist())
    (picture := Image.fromarray(frame)).thumbnail(_THUMBNAIL)
    path.write_bytes(jpeg.encode(np.asarray(picture)))
