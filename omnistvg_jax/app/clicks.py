"""What a click on a result's video can mean, and the prompt that it makes."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from omnistvg_jax.core import fields
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.inference.result import Result
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media import render
from omnistvg_jax.models.masks.prompts import Prompt


class Choice(NamedTuple):
    label: str
    position: int  # Of the word that names the object.
    replace: int | None = None  # As in `labelling.add`.


def choices(result: Result) -> list[Choice]:
    """A click replaces one of the objects that were found, or adds one that a phrase names."""
    found, indices, words = [], itertools.count(), split_words(result.sentence)
    for rank, occurrence in enumerate(result.occurrences):
        when = f" at {occurrence.span}" * (len(result.occurrences) > 1)
        for name, one in zip(result._object_names(rank), occurrence.objects, strict=True):
            found.append(Choice(f"replaces {name}{when}", one.position, next(indices)))
    positions = result._phrase_positions or range(len(words))
    return found + [Choice(f"adds: {words[position]}", position) for position in positions]


def to_prompt(result: Result, click: dict[str, Any]) -> tuple[Prompt, int | None]:
    """`click` has the choice's index, and the seconds, x and y in the painted video."""
    x, y, seconds = (
        fields.number(click.get(name), name, -np.inf) for name in ("x", "y", "seconds")
    )
    index, offered = fields.whole_number(click.get("choice"), "choice"), choices(result)
    if index >= len(offered):
        raise UserError("That choice is not one of this result's.")
    video, choice = result._video, offered[index]
    point = render.Painter(video, result._prediction).to_video(x, y)
    if not (0 <= point[0] <= video.width and 0 <= point[1] <= video.height):
        raise UserError("Click inside the picture.")
    frame = int(video.frame_at(np.array(seconds)))
    return Prompt(frame, point=point, word=choice.position), choice.replace
