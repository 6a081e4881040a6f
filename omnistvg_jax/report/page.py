"""OmniTube's report, which plays videos with their predicted and true tubes."""

import base64
import functools
import io
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omnistvg_jax import storage
from omnistvg_jax.annotations import Grounding, Tube
from omnistvg_jax.errors import UserError
from omnistvg_jax.media import mp4, video
from omnistvg_jax.metrics import tubes as metrics
from omnistvg_jax.preprocessing import sampling
from omnistvg_jax.report import document
from omnistvg_jax.report.colours import of_words

_LONGEST_SIDE = 480
_MOST_FPS = 12
_MOST_FRAMES = 360


def write(
    path: storage.Path,
    *,
    annotations: Mapping[str, Grounding],
    predictions: Mapping[str, Grounding],
    scores: Mapping[str, Any],
    videos: pathlib.Path,
    position_base: int,
    notes: Sequence[str],
    history: Sequence[Mapping[str, float]],
) -> None:
    by_video = scores["strict"]["videos"]

    def case(key: str) -> dict[str, Any]:
        shown = _case(
            videos / (annotations[key].video or key),
            annotations[key],
            predictions[key],
            position_base,
        )
        return {"key": key, "scores": by_video[key], **shown}

    document.write(
        path,
        "tubes.html",
        history,
        notes=notes,
        scores=scores,
        groups=metrics.group_names(scores["strict"]),
        sections=document.sections({key: by_video[key]["vIoU"] for key in predictions}, case),
    )


def _case(path: pathlib.Path, truth: Grounding, guess: Grounding, base: int) -> dict[str, Any]:
    colours = of_words(tube.position_id for tube in (*truth.tubes, *guess.tubes))
    scale = min(_LONGEST_SIDE / max(truth.width, truth.height), 1)
    size = [2 * max(round(side * scale / 2), 1) for side in (truth.height, truth.width)]
    choose = functools.partial(sampling.choose_frames, rate=_MOST_FPS, most=_MOST_FRAMES)
    try:
        sampled = video.read_frames(path, choose, size, truth.segment, truth.file_frames)
    except UserError as error:
        return {"error": str(error)}
    clip_fps = len(sampled.frames) / sampled.num_frames * sampled.fps
    clip = io.BytesIO()
    mp4.write(clip, sampled.frames, clip_fps, crf=26)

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
        start, end = (min(frame, sampled.num_frames) for frame in (grounding.start, grounding.end))
        return {
            "tubes": tubes,
            "seconds": [start / sampled.fps, end / sampled.fps],
            "left": 100 * start / sampled.num_frames,
            "width": 100 * (end - start) / sampled.num_frames,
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
