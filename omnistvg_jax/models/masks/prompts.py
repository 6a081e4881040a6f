"""Makes tubes from a user's boxes and clicks, one for each object."""

import dataclasses
import numbers
from collections.abc import Sequence

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.language import phrases, words
from omnistvg_jax.media import shots as shot_boundaries
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks.propagation import Target
from omnistvg_jax.models.masks.tracker import MaskTracker


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Where one object is on one frame. Give its `box` or a `point` on it, in pixels."""

    frame: int  # From 0.
    box: Sequence[float] | None = None  # x1, y1, x2, y2
    point: Sequence[float] | None = None  # x, y
    word: str | int | None = None  # The sentence's word that names it, or that word's index.


def check(prompt: Prompt, video: Video, frames: range) -> np.ndarray:
    """Returns the box or the point, or refuses one that cannot be in those frames of the video."""
    if (prompt.box is None) == (prompt.point is None):
        raise UserError("A prompt needs either a box or a point.")
    kind, given, form = ("point", prompt.point, "x, y")
    if prompt.box is not None:
        kind, given, form = ("box", prompt.box, "x1, y1, x2, y2")
    place = np.ravel(np.array(given, object))
    if len(place) != len(form.split()) or not all(isinstance(x, numbers.Real) for x in place):
        raise UserError(f"A {kind} is the numbers {form}, not {given!r:.60}.")
    place, size = place.astype(float), np.array([video.width, video.height])
    name = f"The {kind} {', '.join(f'{x:g}' for x in place)}"
    if not isinstance(prompt.frame, numbers.Integral) or prompt.frame not in frames:
        span = f"the frames are numbered {frames[0]} to {frames[-1]}"
        raise UserError(f"{name} is on frame {prompt.frame!r}, but {span}.")
    if kind == "box" and not (place[:2] < place[2:]).all():
        raise UserError(f"{name} is empty. Give its corners, {form}, and not a width and a height.")
    # A box that is drawn at the frame's edge often overshoots it a little.
    corners, margin = place.reshape(-1, 2), 0.05 * size * (kind == "box")
    if not ((corners >= -margin) & (corners <= size + margin)).all():
        raise UserError(f"{name} is outside the frame, which is {size[0]} x {size[1]} pixels.")
    if ((place > 0) & (place < 1)).any() and (place <= 1).all():
        raise UserError(f"{name} looks like fractions of the frame. Give pixels.")
    clipped = corners.clip(0, size).ravel()
    if kind == "box" and (clipped[2:] - clipped[:2] < 1).any():
        raise UserError(f"{name} covers less than a pixel of the frame.")
    return clipped


def name_objects(sentence: str, prompts: Sequence[Prompt]) -> list[tuple[int, str]]:
    """Returns the word position and the phrase of each prompt's object."""
    if not prompts:
        raise UserError("Give at least one box or point.")
    limits.check(len(prompts), limits.OBJECTS, "There are {} prompts")
    found = phrases.find_phrases(sentence)
    tokens = [word.casefold() for word in words.split_words(phrases.strip_brackets(sentence))]
    if any(prompt.word is not None for prompt in prompts):
        positions = [_position(prompt.word, tokens) for prompt in prompts]
    elif found and (len(found) == 1 or len(prompts) == 1):
        positions = [found[0].position] * len(prompts)
    else:
        positions = [phrase.position for phrase in found for _ in range(phrase.count or 1)]
        if len(positions) != len(prompts) or not all(phrase.count for phrase in found):
            named = ", ".join(f'"{phrase.text}"' for phrase in found) or "no object"
            raise UserError(
                f"The sentence names {named}, so it is not clear what the {len(prompts)} prompts "
                "show. Give each one its word, as in dog:12:40,60."
            )
    texts = dict(enumerate(tokens)) | {phrase.position: phrase.text for phrase in found}
    return [(position, texts[position]) for position in positions]


def _position(word: str | int | None, tokens: list[str]) -> int:
    if word is None:
        raise UserError("Give a word to every prompt, or to none.")
    if isinstance(word, numbers.Integral) and 0 <= word < len(tokens):
        return int(word)
    wanted = str(word).strip().casefold()
    matches = [n for n, token in enumerate(tokens) if token == wanted]
    matches = matches or [n for n, token in enumerate(tokens) if phrases.singular(token) == wanted]
    if len(matches) > 1:
        raise UserError(
            f"The sentence has {word!r} at the indices {matches}. Give the index in its place, "
            f"which is @{matches[0]} on the command line."
        )
    if not matches:
        raise UserError(f"The sentence has no word {word!r}.")
    return matches[0]


def follow(
    tracker: MaskTracker, video: Video, frames: range, sentence: str, prompts: Sequence[Prompt]
) -> list[Tube]:
    """Follows each object both ways from its prompt, to the nearest cuts within `frames`."""
    places = [check(prompt, video, frames) for prompt in prompts]
    names, part = name_objects(sentence, prompts), video.part(frames)
    shots, objects = shot_boundaries.find_shots(part), []
    for prompt, place, (position, phrase) in zip(prompts, places, names, strict=True):
        frame = int(prompt.frame) - frames.start
        shot = next(shot for shot in shots if frame in shot)
        tube = Tube(position, frame, np.zeros((0, 4)), phrase=phrase, score=1.0)
        objects.append((tube, [Target(shot, shot, {frame: place})]))
    with tracker.job(part, sum(len(target.frames) for _, [target] in objects)) as job:
        tubes = job.follow(objects)
    for prompt, tube in zip(prompts, tubes, strict=True):
        if not len(tube.boxes_xyxy):
            raise UserError(
                f'No object was found at the prompt for "{tube.phrase}" on frame {prompt.frame}.'
            )
    return [dataclasses.replace(tube, start=tube.start + frames.start) for tube in tubes]
