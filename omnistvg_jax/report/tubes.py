"""The report of tubes, which plays videos with their predicted and true tubes."""

import base64
import io
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding, Tube
from omnistvg_jax.media import mp4, sampling
from omnistvg_jax.media.render import word_colours
from omnistvg_jax.media.video import Video
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.report import document
from omnistvg_jax.tasks.base import Evaluation

_LONGEST_SIDE = 480
_MOST_FPS = 12
_MOST_FRAMES = 360


def write(
    path: storage.Path,
    evaluation: Evaluation,
    notes: Sequence[str],
    history: document.History,
    videos: pathlib.Path,
    position_base: int,
) -> None:
    predictions, scores = evaluation.predictions, evaluation.scores
    by_video = scores["strict"]["videos"]

    def case(key: str) -> dict[str, Any]:
        truth = evaluation.annotations[key]
        shown = _case(videos / (truth.video or key), truth, predictions[key], position_base)
        return {"key": key, "scores": by_video[key], **shown}

    shown = document.sections({key: by_video[key]["vIoU"] for key in predictions}, case)
    values = {"notes": notes, "scores": scores, "groups": metrics.group_names(scores["strict"])}
    document.write(path, "tubes.html", history, sections=shown, **values)


def _case(path: pathlib.Path, truth: Grounding, guess: Grounding, base: int) -> dict[str, Any]:
    colours = word_colours(tube.position_id for tube in (*truth.tubes, *guess.tubes))
    scale = min(_LONGEST_SIDE / max(truth.width, truth.height), 1)
    size = [2 * max(round(side * scale / 2), 1) for side in (truth.height, truth.width)]
    try:
        opened = Video.open(path, segment=truth.segment, count=truth.file_frames)
        sampled = sampling.sample(opened, sampling.evenly(_MOST_FPS, _MOST_FRAMES), size=size)
    except UserError as error:
        return {"error": str(error)}
    video, clip = sampled.video, io.BytesIO()
    clip_fps = len(sampled.frame_ids) / video.num_frames * video.fps
    mp4.write(clip, sampled.samples.read(), clip_fps, crf=26)

    def drawn(grounding: Grounding) -> dict[str, Any]:
        words = grounding.caption.split()
        tubes = [
            {
                "colour": colours[tube.position_id],
                "label": "".join(words[tube.position_id - base :][:1]),
                "boxes": _shown_boxes(tube, grounding, sampled.frame_ids),
            }
            for tube in grounding.tubes
        ]
        start, end = (min(frame, video.num_frames) for frame in (grounding.start, grounding.end))
        return {
            "tubes": tubes,
            "seconds": [start / video.fps, end / video.fps],
            "left": 100 * start / video.num_frames,
            "width": 100 * (end - start) / video.num_frames,
        }

    return {
        "words": [(word, colours.get(n + base)) for n, word in enumerate(guess.caption.split())],
        "mp4": base64.b64encode(clip.getvalue()).decode(),
        "aspect": size[1] / size[0],
        "overlay": {"fps": clip_fps, "true": drawn(truth), "predicted": drawn(guess)},
    }


def _shown_boxes(tube: Tube, grounding: Grounding, frame_ids: np.ndarray) -> list[Any]:
    """Returns the box, in fractions, or None, for each frame of the clip."""
    fractions = (tube.boxes_xyxy / ([grounding.width, grounding.height] * 2)).round(4)
    start, end = max(tube.start, grounding.start), min(tube.end, grounding.end)
    return [fractions[n - tube.start].tolist() if start <= n < end else None for n in frame_ids]
