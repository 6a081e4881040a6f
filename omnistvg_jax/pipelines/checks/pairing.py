"""Refuses to score a prediction against a label that is of something else."""

import pathlib
import re
import unicodedata
from collections.abc import Mapping

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.formats.queries import Query


def check_moments(asked: Mapping[str, Query], answers: Mapping[str, Grounding]) -> None:
    """A qid may be only a line's number, which changes when the file is sorted."""
    pairs = [(query, answers[key]) for key, query in asked.items() if key in answers]
    if wrong := [(q, a) for q, a in pairs if not _is_for(a, q)]:
        query, answer = wrong[0]
        raise UserError(
            f"{len(wrong)} of {len(pairs)} predictions are for another video or sentence than "
            f"their qid's. The qid {query.qid} is {query.sentence!r} in {query.vid}, but was "
            f"predicted for {answer.caption!r} in {answer.video}. Score them against the file that "
            "they were made from."
        )
    ends = [a.moments[0, 1] / q.duration for q, a in pairs if len(a.moments)]
    if sum(end > 2 for end in ends) > len(ends) / 2:
        raise UserError("most windows end far past their video. Times are seconds, not frames.")


def _is_for(answer: Grounding, query: Query) -> bool:
    same_video = not answer.video or bool(_names(answer.video) & _names(query.vid))
    return same_video and _letters(answer.caption) in ("", _letters(query.sentence))


def _letters(sentence: str) -> str:
    return re.sub(r"[\W_]", "", _composed(sentence).lower())


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _names(video: str) -> set[str]:
    """A video may be named with or without its folder and its ending."""
    name = pathlib.PurePath(_composed(video)).name
    return {name, re.sub(r"\.[A-Za-z]\w{1,3}$", "", name)}


def tubes(truths: Mapping[str, Annotation], found: Mapping[str, Grounding]) -> dict[str, Grounding]:
    """Returns the predictions under the annotations' spelling of their keys."""
    keys = {_composed(key): key for key in truths}
    paired = {
        key if key in truths else keys.get(_composed(key), key): x for key, x in found.items()
    }
    for key in filter(paired.__contains__, truths):
        truth, guess = truths[key], paired[key]
        if guess.video and not _names(guess.video) & _names(truth.video or key):
            raise UserError(
                f"{key!r} is of {truth.video or key}, but was predicted in {guess.video}."
            )
        if guess.segment and guess.segment != truth.segment:
            raise UserError(
                f"{key!r} was predicted in the frames {list(guess.segment)}, but its 'segment' is "
                f"{truth.segment and list(truth.segment)}."
            )
    return paired
