"""Segments every expression of a `meta_expressions.json`, and resumes after an interruption."""

import logging
import pathlib
from collections.abc import Sequence

from omnistvg_jax.core import progress, storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.journal import Journal
from omnistvg_jax.formats import davis
from omnistvg_jax.inference import exports
from omnistvg_jax.inference.runner import Runner
from omnistvg_jax.language import phrases
from omnistvg_jax.media.video import video_fingerprint
from omnistvg_jax.models.engine import DecodeOptions

_log = logging.getLogger(__name__)


def segment_all(
    runner: Runner,
    expressions: Sequence[davis.Expression],
    videos: pathlib.Path,
    output: pathlib.Path,
    image_fps: float,
) -> int:
    """Writes OUTPUT/VIDEO/KEY/FRAME.png with the masks of each subject. Returns the failures."""
    journal, options, failures = Journal.beside(output / "masks"), runner.options, 0
    engine = storage.digest(runner.identity())
    for one in progress.bar(expressions, "Segmenting", unit="sentence"):
        folder, path = output / one.video / one.key, videos / one.video
        work = [engine, vars(one), video_fingerprint(path), image_fps]
        if journal.get(work) and davis.frame_files(folder).keys() >= set(one.frames):
            continue
        try:
            _segment(runner, options, one, path, folder, image_fps)
        except UserError as error:
            _log.warning("%s/%s: %s", one.video, one.key, error)
            failures += 1
        else:
            journal.add(work, True)
    if not failures:
        journal.finish()
    return failures


def _segment(
    runner: Runner,
    options: DecodeOptions,
    one: davis.Expression,
    path: pathlib.Path,
    folder: pathlib.Path,
    image_fps: float,
) -> None:
    """An expression refers to its first phrase's objects, which may be several in MeViS."""
    first = next(iter(phrases.find_phrases(one.sentence)), None)
    is_single = options.subject or not first or first.count == 1
    runner.options = DecodeOptions(is_single, options.threshold)
    video, prediction = runner.on_video(path, one.sentence, image_fps=image_fps)
    tubes = [
        t for t in prediction.all_tubes if is_single or (first and t.position_id == first.position)
    ]
    frames = exports.davis_frames(video, tubes, range(video.num_frames))
    davis.write(folder, ((name, indices.clip(max=1)) for name, indices in frames))
