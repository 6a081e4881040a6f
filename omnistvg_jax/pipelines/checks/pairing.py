"""Checks that each prediction is for the same video and sentence as its annotation."""

import pathlib
import re
import unicodedata
from collections.abc import Mapping

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.formats.queries import Query


def check_moments(queries: Mapping[str, Query], predictions: Mapping[str, Grounding]) -> None:
    """A qid may be just a line number, so sorting the file would pair up the wrong queries."""
    pairs = [(query, predictions[key]) for key, query in queries.items() if key in predictions]
    if wrong := [
        (query, pred)
        for query, pred in pairs
        if _is_other_video(pred.video, query.vid)
        or _letters(pred.caption) not in ("", _letters(query.sentence))
    ]:
        query, pred = wrong[0]
        raise UserError(
            f"{len(wrong)} of {len(pairs)} predictions are for another video or sentence than "
            f"their qid's. The qid {query.qid} is {query.sentence!r} in {query.vid}, but was "
            f"predicted for {pred.caption!r} in {pred.video}. Score them against the file that "
            "they were made from."
        )
    ends = [pred.moments[0, 1] / query.duration for query, pred in pairs if len(pred.moments)]
    if sum(end > 2 for end in ends) > len(ends) / 2:
        raise UserError("most windows end far past their video. Times are seconds, not frames.")


def pair_tubes(
    labels: Mapping[str, Annotation], predictions: Mapping[str, Grounding]
) -> dict[str, Grounding]:
    """Checks the predictions, and returns them under the annotations' Unicode form of each key."""
    keys = {_nfc(key): key for key in labels}
    paired = {k if k in labels else keys.get(_nfc(k), k): x for k, x in predictions.items()}
    for key in filter(paired.__contains__, labels):
        gt, pred = labels[key], paired[key]
        if _is_other_video(pred.video, gt.video or key):
            raise UserError(f"{key!r} is of {gt.video or key}, but was predicted in {pred.video}.")
        if pred.segment and pred.segment != gt.segment:
            raise UserError(
                f"{key!r} was predicted in the frames {list(pred.segment)}, but its 'segment' is "
                f"{gt.segment and list(gt.segment)}."
            )
    return paired


def _is_other_video(predicted: str | None, annotated: str) -> bool:
    """A video may be named with or without its folder and its extension."""
    names = (pathlib.PurePath(_nfc(video or "")).name for video in (predicted, annotated))
    first, second = ({name, re.sub(r"\.[A-Za-z]\w{1,3}$", "", name)} for name in names)
    return bool(predicted) and first.isdisjoint(second)


def _letters(sentence: str) -> str:
    return re.sub(r"[\W_]", "", _nfc(sentence).lower())


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
