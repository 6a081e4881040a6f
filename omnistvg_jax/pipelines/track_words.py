"""Assigns each MOTChallenge track to a word of the sentence, for `omnistvg convert`."""

import logging
import pathlib
import re

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.mot import MotTrack
from omnistvg_jax.language import phrases, words

_log = logging.getLogger(__name__)


def word_positions(
    tracks: list[MotTrack], cell: str, labels: list[str], sentence: str, path: pathlib.Path
) -> list[int]:
    """Returns the index of each track's word.

    `cell`, from the table's column "labels", lists a word for each class or has "id=word" entries.
    It overrides the `labels` of the file `path`. With neither, class k is the k-th noun phrase.
    """
    labels = list(filter(None, re.split(r"\s*[,;|]\s*", cell))) or labels
    if "=" in cell:
        entries = (re.fullmatch(r"(\d{1,9})\s*[=:]\s*(.+)", label) for label in labels)
        by_id = {int(entry[1]): entry[2] for entry in entries if entry}
        if missing := [track.identity for track in tracks if track.identity not in by_id]:
            raise UserError(f"the column labels has no word for the track {missing[0]}.")
        return [_find_label(by_id[track.identity], [], sentence) for track in tracks]
    nouns = [phrase.position for phrase in phrases.find_phrases(sentence)]
    names = labels or [words.split_words(phrases.strip_brackets(sentence))[n] for n in nouns]
    if (classless := [t.identity for t in tracks if t.label is None]) and len(names) > 1:
        example = "; ".join(f"{t.identity}={name}" for t, name in zip(tracks, names, strict=False))
        raise UserError(
            f"the track {classless[0]} of {path} has no class, and {len(names)} objects are named. "
            f"Give each track's word by its id in the column labels, such as {example!r}."
        )
    classes = [track.label or 0 for track in tracks]
    if (last := max(classes, default=-1)) >= len(names):
        raise UserError(
            f"the tracks have a class {last + 1}, but {len(names)} objects are named. "
            "List a word of the sentence for each class in the column labels."
        )
    if labels:
        return [_find_label(labels[index], labels[:index], sentence) for index in classes]
    # The program that wrote the tracks may have skipped a noun such as "camera" when counting.
    if last >= len(phrases.unambiguous_phrases(sentence)):
        if len(set(classes)) < len(names):
            raise UserError(
                f"the class {last + 1} could mean several words of this sentence. List a word for "
                f"each class in the column labels, such as {'; '.join(names)!r}."
            )
        _log.info("%s: the classes are read as %s.", path, "; ".join(names))
    return [nouns[index] for index in classes]


def _find_label(label: str, earlier_labels: list[str], sentence: str) -> int:
    """In "a dog chases another dog", both "dog_2" and a second label "dog" mean the second dog."""
    repeats = [other.lower() for other in earlier_labels].count(label.lower())
    if found := phrases.positions_of(label, sentence):
        return found[min(repeats, len(found) - 1)]
    numbered = re.fullmatch(r"(.+)_([1-9]\d{0,3})", label)
    if numbered and len(found := phrases.positions_of(numbered[1], sentence)) >= int(numbered[2]):
        return found[int(numbered[2]) - 1]
    raise UserError(
        f"the label {label!r} is not a word of the sentence. List a word for each class in the "
        "column labels."
    )
