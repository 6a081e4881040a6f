"""Finds the word of the sentence that each track is of."""

import logging
import pathlib
import re

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.mot import MotTrack
from omnistvg_jax.language import phrases, words

_log = logging.getLogger(__name__)


def positions(
    tracks: list[MotTrack], typed: str, labels: list[str], sentence: str, path: pathlib.Path
) -> list[int]:
    """`typed` is the row's cell of labels, which overrules the `labels` that the tracks have."""
    labels = list(filter(None, re.split(r"\s*[,;|]\s*", typed))) or labels
    if by_id := [
        re.fullmatch(r"(\d{1,9})\s*[=:]\s*(.+)", label) for label in labels if "=" in typed
    ]:
        names = {int(match[1]): match[2] for match in by_id if match}
        if lacking := [track.identity for track in tracks if track.identity not in names]:
            raise UserError(f"the column labels has no word for the track {lacking[0]}.")
        return [_of_label(names[track.identity], [], sentence) for track in tracks]
    named = phrases.find_phrases(sentence)
    if (bare := [t.identity for t in tracks if t.label is None]) and len(labels or named) > 1:
        said = words.split_words(phrases.strip_brackets(sentence))
        choices = labels or [said[phrase.position] for phrase in named]
        example = "; ".join(
            f"{t.identity}={word}" for t, word in zip(tracks, choices, strict=False)
        )
        raise UserError(
            f"the track {bare[0]} of {path} has no class, and {len(choices)} objects are named. "
            f"Give each track's word by its id in the column labels, such as {example!r}."
        )
    classes = [track.label or 0 for track in tracks]
    if (last := max(classes, default=-1)) >= len(labels or named):
        raise UserError(
            f"the tracks have a class {last + 1}, but {len(labels or named)} objects are named. "
            "List a word of the sentence for each class in the column labels."
        )
    if labels:
        return [_of_label(labels[index], labels[:index], sentence) for index in classes]
    if tracks:
        _check_numbered(set(classes), sentence, path)
    return [named[index].position for index in classes]


def _of_label(label: str, earlier: list[str], sentence: str) -> int:
    """In "a dog chases another dog", the second word is "dog_2", or the second label "dog"."""
    index = [other.lower() for other in earlier].count(label.lower())
    if found := phrases.positions_of(label, sentence):
        return found[min(index, len(found) - 1)]
    numbered = re.fullmatch(r"(.+)_([1-9]\d{0,3})", label)
    if numbered and len(found := phrases.positions_of(numbered[1], sentence)) >= int(numbered[2]):
        return found[int(numbered[2]) - 1]
    raise UserError(
        f"the label {label!r} is not a word of the sentence. List a word for each class in the "
        "column labels."
    )


def _check_numbered(classes: set[int], sentence: str, path: pathlib.Path) -> None:
    """Whatever wrote the tracks may have counted other phrases, as earlier versions did."""
    said = words.split_words(phrases.strip_brackets(sentence))
    named = [said[phrase.position] for phrase in phrases.find_phrases(sentence)]
    if (last := max(classes)) < len(phrases.unambiguous_phrases(sentence)):
        return
    if len(classes) < len(named):
        raise UserError(
            f"the class {last + 1} could mean several words of this sentence. List a word for each "
            f"class in the column labels, such as {'; '.join(named)!r}."
        )
    _log.info("%s: the classes are read as %s.", path, "; ".join(named))
