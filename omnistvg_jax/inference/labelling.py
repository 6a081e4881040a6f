"""The Python interface for making tubes from boxes and clicks, and for correcting a result."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence

from omnistvg_jax.formats.grounding import FrameOccurrence, Grounding, Tube
from omnistvg_jax.inference import runner
from omnistvg_jax.inference.result import Result, build_result
from omnistvg_jax.language import phrases
from omnistvg_jax.media import sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks import prompts as prompting
from omnistvg_jax.models.masks.prompts import Prompt
from omnistvg_jax.models.masks.tracker import MaskTracker

NAME = "Followed from the given boxes and points by SAM 2.1."
_EXPORTED_FPS = 2.0  # COCO gets as many frames as it does from the zero-shot engine.


class Tracker:
    """Follows objects that you point out, which makes labels at one box or click for each."""

    def __init__(
        self, *, segmenter: str | os.PathLike[str] | None = None, mask_size: int | None = None
    ) -> None:
        """The options are those of `Grounder.load`. The model is loaded when it is first needed."""
        self._tracker = MaskTracker.named(segmenter, mask_size)

    def track(
        self,
        video: str | os.PathLike[str],
        sentence: str,
        prompts: Sequence[Prompt],
        *,
        image_fps: float = 25.0,
        start: float | None = None,
        end: float | None = None,
    ) -> Result:
        """Gives each prompt's object a mask on every frame between those seconds, up to a cut.

        Prompts without a `word` go to the sentence's objects in order.
        """
        phrases.check_sentence(sentence)
        opened = Video.open(pathlib.Path(video).expanduser().absolute(), image_fps)
        frames = opened.frames_between(start, end)
        tubes = prompting.follow(self._tracker, opened, frames, sentence, prompts)
        return _with_occurrences(unlabelled(opened, sentence, frames), sentence, [_around(tubes)])


def unlabelled(video: Video, sentence: str, frames: range | None = None) -> Result:
    """Returns a result with no objects, to which `add` can add some."""
    sampled = tuple(sampling.frames_at_rate(video, _EXPORTED_FPS).tolist())
    prediction = Grounding(phrases.strip_brackets(sentence), sampled=sampled, part=frames)
    return build_result(video, runner.with_video_metadata(prediction, video), sentence, NAME)


def add(
    tracker: MaskTracker, result: Result, sentence: str, prompt: Prompt, replace: int | None = None
) -> Result:
    """Adds the prompt's object to the occurrence that shows its frame, or to a new one.

    It may `replace` an object, which is counted from 0 over all the occurrences.
    """
    found, searched = list(result._prediction.occurrences), result._searched_frames
    old = None if replace is None else result._prediction.all_tubes[replace]
    if is_labelled := result.notes[0] == NAME:
        chosen = found[0] if found else None
    else:
        holding = (one for one in found if any(tube is old for tube in one.tubes))
        chosen = next(
            holding if old else (o for o in found if o.start <= prompt.frame < o.end), None
        )
    if is_labelled:
        frames = searched
    elif chosen:
        frames = range(min(chosen.start, prompt.frame), max(chosen.end, prompt.frame + 1))
    else:
        start = max((o.end for o in found if o.end <= prompt.frame), default=searched.start)
        stop = min((o.start for o in found if o.start > prompt.frame), default=searched.stop)
        frames = range(start, stop)
    [new] = prompting.follow(tracker, result._video, frames, sentence, [prompt])
    tubes = [new if tube is old else tube for tube in chosen.tubes] if chosen else []
    changed = _around(tubes if old else [*tubes, new], chosen.score if chosen else 1.0)
    return _with_occurrences(result, sentence, [changed, *(o for o in found if o is not chosen)])


def _around(tubes: Sequence[Tube], score: float = 1.0) -> FrameOccurrence:
    start, end = min(tube.start for tube in tubes), max(tube.end for tube in tubes)
    return FrameOccurrence(start, end, score, tuple(sorted(tubes, key=lambda t: t.position_id)))


def _with_occurrences(result: Result, sentence: str, found: Sequence[FrameOccurrence]) -> Result:
    """The engine's notes of what it did not find no longer hold, so they are dropped."""
    prediction = dataclasses.replace(result._prediction, notes=()).with_occurrences(found)
    prediction = runner.with_video_metadata(prediction, result._video)
    return build_result(result._video, prediction, sentence, result.notes[0])
