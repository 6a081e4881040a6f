"""The Python interface for reviewing a folder."""

import dataclasses
import logging
import os
import pathlib
import re
from collections.abc import Sequence

from omnistvg_jax.core import outputs, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.fields import error_context
from omnistvg_jax.core.typed import Fraction, validate
from omnistvg_jax.inference.library import Library
from omnistvg_jax.language import parser, phrases
from omnistvg_jax.media import cutting, origins
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.zero_shot.engine import check_mentions
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.reviewing import results
from omnistvg_jax.reviewing.events import FrameEvent
from omnistvg_jax.reviewing.page import Page
from omnistvg_jax.reviewing.results import Event, Review, ReviewedVideo
from omnistvg_jax.reviewing.survey import Options, Survey, Surveyed

_log = logging.getLogger(__name__)


def review(
    folder: str | os.PathLike[str] | Library,
    sentences: str | Sequence[str],
    out: str | os.PathLike[str],
    *,
    threshold: float | None = None,
    margin: float = cutting.MARGIN,
    thorough: bool = False,
) -> Review:
    """Finds every event, and writes two tables, the clips and a page. Bad input is a `ValueError`.

    A second call reuses all the work that an earlier one finished, even if that was interrupted.

    Args:
        folder: the videos, or a `Library` of them, which chooses the models and the index.
        sentences: what to look for. Each gets events of its own.
        out: the folder to write to, which must be outside that of the videos.
        threshold: the chance below which an event is not listed.
        margin: the seconds that a clip shows before its event, and after it.
        thorough: ground all the footage that has movement, whatever its likeliest frames show.
    """
    library = folder if isinstance(folder, Library) else Library(folder)
    target, texts = pathlib.Path(out).expanduser(), _check_sentences(sentences)
    if threshold is not None:
        validate("threshold", threshold, Fraction)
    cutting.check_margin(margin)
    _check_out(target, library._folder)

    least = THRESHOLDS.least_chance if threshold is None else threshold
    survey = Survey(library, Options(texts, least, bool(thorough), margin))
    page, root = Page(), library._folder
    videos = [_reviewed(one, target, page) for one in survey.run()]
    videos += [ReviewedVideo("", reason) for reason in survey.indexer.unlisted]
    # These files are sent to others, so they do not say where the footage is kept.
    prefix = re.compile("|".join(re.escape(f"{p}{os.sep}") for p in (root.absolute(), root)))
    videos = [dataclasses.replace(v, skipped=prefix.sub("", v.skipped)) for v in videos]
    verified = bool(library._verifier)
    readings = (f'"{t}". {parser.parse_sentence(t, verified=verified)}' for t in texts)
    done = Review(tuple(videos), target / results.PAGE_FILE, (library._engine.NAME, *readings))
    results.write_tables(target, videos)
    page.write(done, f"Review of {root.resolve().name}", texts)
    _remove_other_clips(target / results.CLIPS_FOLDER, done)
    return done


def _check_sentences(sentences: str | Sequence[str]) -> list[str]:
    given = [sentences] if isinstance(sentences, str) else list(sentences)
    if not given:
        raise UserError("Give at least one sentence to look for.")
    for number, sentence in enumerate(given, 1):
        with error_context(f"Sentence {number}"):
            phrases.check_sentence(sentence)
            check_mentions(sentence, DecodeOptions())
    return list(dict.fromkeys(" ".join(sentence.split()) for sentence in given))


def _check_out(out: pathlib.Path, folder: pathlib.Path) -> None:
    if out.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"The review must be outside the videos' folder, which {out} is not.")
    if folder.resolve().is_relative_to((out / results.CLIPS_FOLDER).resolve()):
        raise UserError(f"The clips would be written into {folder}; choose another folder.")
    names = results.EVENTS_FILE, results.VIDEOS_FILE, results.PAGE_FILE
    outputs.check([*(out / name for name in names), out / results.CLIPS_FOLDER / ".mp4"], [])


def _reviewed(surveyed: Surveyed, out: pathlib.Path, page: Page) -> ReviewedVideo:
    if not (video := surveyed.video):
        return ReviewedVideo(surveyed.name, surveyed.fault)
    events = []
    try:
        for found in surveyed.events:
            start, end = video.times[[found.frames.start, found.frames.stop]].tolist()
            best = max((one.occurrence for one in found.findings), key=lambda one: one.score)
            clip = _cut(surveyed, found, out / results.CLIPS_FOLDER)
            event = Event(surveyed.name, start, end, found.sentence, best.score, best.doubt, clip)
            page.add(event, found, video, surveyed.events)
            events.append(event)
    except UserError as error:  # The video has been changed or removed meanwhile.
        _log.warning("Skipped: %s", error)
        return ReviewedVideo(surveyed.name, str(error))
    return ReviewedVideo(surveyed.name, "", video.duration, tuple(events))


def _cut(surveyed: Surveyed, event: FrameEvent, folder: pathlib.Path) -> pathlib.Path | None:
    """Writes an event's clip, unless an earlier review has, and returns its path."""
    video, journal = surveyed.video, surveyed.journal
    assert video and journal
    stem = re.sub(r"\W+", "_", str(pathlib.PurePath(surveyed.name).with_suffix("")))
    stem = stem.encode()[-80:].decode(errors="ignore")
    start = results.clock(video.times[event.frames.start]).replace(":", "-")
    # The digest separates videos whose names are alike, and events within one second.
    digest = storage.digest([surveyed.name, event.sentence, event.frames.start])[:6]
    path = folder / f"{stem}_{start}_{digest}.mp4"
    work = "clip", str(path.absolute()), event.shown.start, event.shown.stop
    if not path.is_file() or journal.get(work) != storage.fingerprint_files([path]):
        try:
            cutting.write(path, video, event.shown)
        except UserError as error:
            _log.warning("An event has no clip: %s", error)
            return None
        journal.add(work, storage.fingerprint_files([path]))
    return path


def _remove_other_clips(folder: pathlib.Path, done: Review) -> None:
    """Renames the clips of an earlier review, so that they are not mistaken for these."""
    others = set(folder.glob("*_*-??-??_??????.mp4")) - {event.clip for event in done.events}
    for path in filter(origins.read, sorted(others)):
        outputs.back_up(path)
