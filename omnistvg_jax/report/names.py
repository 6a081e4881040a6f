"""Names a record's true and predicted tubes, so that a matched tube has its object's number."""

import collections
from collections.abc import Mapping

from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.language.phrases import singular
from omnistvg_jax.media import render


def paired_names(
    gt: Annotation, pred: Grounding, object_of: Mapping[int, int]
) -> tuple[list[str], list[str]]:
    """Returns the names of the objects and of the predicted tubes.

    `object_of` maps the index of each matched tube to that of its object. A matched tube has its
    object's name or, if its word is another, both: "cat (on dog 2)". An unmatched tube gets a
    number that no object of its word has.
    """
    gt_words, pred_words = (
        [render.tube_names(event.caption, [tube])[0] for tube in event.tubes]
        for event in (gt, pred)
    )
    unmatched = [word for index, word in enumerate(pred_words) if index not in object_of]
    totals, seen = collections.Counter(map(singular, gt_words)), collections.Counter[str]()

    def name(word: str) -> str:
        seen[noun := singular(word)] += 1
        return f"{noun} {seen[noun]}" if totals[noun] > 1 else word

    gt_names, pred_names = list(map(name, gt_words)), []
    totals.update(map(singular, unmatched))
    for index, (tube, word) in enumerate(zip(pred.tubes, pred_words, strict=True)):
        if (paired := object_of.get(index)) is None:
            pred_names.append(name(word))
        elif (tube.position_id, word) == (gt.tubes[paired].position_id, gt_words[paired]):
            pred_names.append(gt_names[paired])
        else:
            pred_names.append(f"{word} (on {gt_names[paired]})")
    return gt_names, pred_names
