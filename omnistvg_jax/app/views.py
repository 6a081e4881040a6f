"""Turns a grounding result, a search or a review into the variables of `panel.html`."""

import functools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from omnistvg_jax.app import clicks
from omnistvg_jax.app.result_store import DownloadLink, ResultFiles, Writer
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats import box_table
from omnistvg_jax.formats.search_index import IndexEntry
from omnistvg_jax.inference import labelling
from omnistvg_jax.inference.library import Hit, Library, clip_name, hit_rows
from omnistvg_jax.inference.result import Result
from omnistvg_jax.language import phrases
from omnistvg_jax.media.video import Video, video_fingerprint
from omnistvg_jax.models.engine import Engine
from omnistvg_jax.models.zero_shot.engine import ZeroShot
from omnistvg_jax.reviewing import api, results

_THUMBNAIL_SIZE = 480, 480
_NUM_HITS = 12


def grounding_view(result: Result, files: ResultFiles) -> dict[str, Any]:
    video, downloads = result._video.path, []

    def offer(suffix: str, write: Writer, description: str) -> None:
        downloads.append((files.add(video.stem, suffix, write), description))

    offer("_boxes.mp4", result.save_video, "the video above, with its boxes")
    files.get(downloads[0][0].name)  # Rendered now, so that it shows progress and can be cancelled.
    for rank, occurrence in enumerate(result.occurrences, 1):
        suffix = "_clip.mp4" if rank == 1 else f"_clip.{rank}.mp4"
        cut = functools.partial(result._cut, occurrence)
        offer(suffix, cut, f"{occurrence.span} and the seconds around it, with the sound")
    if result.span:
        offer(".csv", result.save_csv, "a table of the boxes or moments, for a spreadsheet")
    offer(".json", result.save_json, "the times and the boxes, to score or to train on")
    if result.objects:
        save_coco = functools.partial(_save_zip, result.save_coco)
        offer("_coco.zip", save_coco, "frames and boxes in COCO's format, to train a detector")
        offer("_mot.zip", result.save_mot, "MOTChallenge tracks, to correct in CVAT")
    if any(one.masks for one in result.objects):
        save_davis = functools.partial(_save_zip, result.save_davis)
        offer("_masks.zip", save_davis, "the masks as indexed PNGs, in DAVIS's layout")

    warning_prefixes = (
        "Not found",
        "Not understood",
        "No mask",
        "Found only",
        *phrases.language_notes(result.sentence),
    )
    warnings = [note for note in result.notes if note.startswith(warning_prefixes)]
    return {
        "files": files,  # This reference keeps the files alive.
        "video": video.name,
        "result": result,
        "object_names": [result._object_names(n) for n in range(len(result.occurrences))],
        "choices": clicks.choices(result),
        "by_hand": result.notes[0] == labelling.NAME,
        "warnings": warnings,
        "notes": [note for note in reversed(result.notes) if note not in warnings],
        "downloads": downloads,
    }


def _save_zip(save_folder: Writer, path: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        save_folder(folder := pathlib.Path(scratch, "set"))
        pathlib.Path(shutil.make_archive(str(folder), "zip", folder)).replace(path)


class ServedLibrary(Library):
    """A library that leaves out the videos that are symbolic links to files outside its folder."""

    def reuse_models(self, engine: Engine) -> None:
        """Avoids loading second copies of the models that the engine already has."""
        if isinstance(engine, ZeroShot) and engine._scorer:
            self._scorer, self._verifier = engine._scorer, engine._verifier

    def search_view(self, sentence: str, files: ResultFiles) -> dict[str, Any]:
        hits, entries = self.search(sentence, _NUM_HITS), []
        for rank, hit in enumerate(hits, 1):
            stem = clip_name(hit, rank)
            thumbnail = files.add(stem, ".jpg", self._if_unchanged(_save_thumbnail, hit))
            clip = files.add(stem, ".mp4", self._if_unchanged(Hit.save_clip, hit))
            entries.append((hit, hit.video.relative_to(self._folder), thumbnail, clip))
        rows, root = list(hit_rows(hits, sentence)), f"{self._folder.absolute()}{os.sep}"
        return {
            "files": files,
            "sentence": sentence,
            "notes": phrases.language_notes(sentence),
            "hits": entries,
            "table": files.add("moments", ".csv", lambda path: box_table.write(path, rows)),
            "skipped": [reason.replace(root, "") for reason in self._indexer.skipped],
        }

    def review_view(self, sentences: str, files: ResultFiles) -> dict[str, Any]:
        """Takes a sentence on each line."""
        lines, out = list(filter(str.strip, sentences.splitlines())), files.folder / "review"
        review = api.review(self, lines, out)

        for clip in filter(None, (event.clip for event in review.events)):  # The page links them.
            copy = functools.partial(shutil.copy, clip)
            files.add(f"{results.CLIPS_FOLDER}/{clip.stem}", clip.suffix, copy)

        def offer(name: str) -> DownloadLink:
            path = out / name
            return files.add(path.stem, path.suffix, functools.partial(shutil.copy, path))

        def save_zip(path: pathlib.Path) -> None:
            pathlib.Path(shutil.make_archive(str(out), "zip", out)).replace(path)

        return {
            "files": files,
            "review": review,
            "page": (page := offer(results.PAGE_FILE)),
            "downloads": [
                (page, "the page, to open offline or to send"),
                (offer(results.EVENTS_FILE), "a row for each event"),
                (offer(results.VIDEOS_FILE), "a row for each video"),
                (files.add("review", ".zip", save_zip), "all of these, and the clips"),
            ],
        }

    def _refusal(self, name: str) -> str:
        is_inside = self._contains(self._folder / name)
        return "" if is_inside else "It is a link to somewhere outside the folder."

    def _entries(self) -> dict[str, IndexEntry]:
        entries = super()._entries()
        if not (inside := {n: e for n, e in entries.items() if self._contains(self._folder / n)}):
            raise UserError("Every video of the folder is a link to somewhere outside it.")
        return inside

    def _contains(self, video: pathlib.Path) -> bool:
        return video.resolve().is_relative_to(self._folder.resolve())

    def _if_unchanged(self, save: Callable[[Hit, pathlib.Path], None], hit: Hit) -> Writer:
        """Returns a writer that fails if the hit's video has changed since the search."""
        fingerprint = video_fingerprint(hit.video)

        def write(path: pathlib.Path) -> None:
            if not self._contains(hit.video) or video_fingerprint(hit.video) != fingerprint:
                raise UserError(f"{hit.video.name} has been changed or moved since. Search again.")
            save(hit, path)

        return write


def _save_thumbnail(hit: Hit, path: pathlib.Path) -> None:
    video = Video.open(hit.video)
    middle = video.frame_at(np.array([(hit.start_seconds + hit.end_seconds) / 2]))
    [image] = map(Image.fromarray, video.frames(middle.tolist()))
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(path, quality=90)
