"""Takes from an engine with a verifier the occurrence to correct, and its verdict on it."""

import dataclasses

import numpy as np

from omnistvg_jax.models.open.candidates import CloseBoxes, EngineVerdict
from omnistvg_jax.models.zero_shot import tracking
from omnistvg_jax.models.zero_shot.occurrences import OccurrenceSearch, TrackedOccurrence
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.verification import Verdict, VerifiedSearch


def run(search: OccurrenceSearch) -> tuple[list[TrackedOccurrence], EngineVerdict | None]:
    """Returns the engine's occurrences or, if it rejects them all, the best that it rejected."""
    found = search.run()
    if not (isinstance(search, VerifiedSearch) and search.verdicts):
        return found, None
    if found:
        return found, _summary(search, next(v for v in search.verdicts if v.found is found[0]))
    verdict = _summary(search, best := search.verdicts[0])
    if best.chance >= search.threshold:  # It has no tubes.
        return [], verdict
    if search.threshold > THRESHOLDS.least_chance:
        # The engine stops checking once the threshold is out of reach, but a correction may bring
        # it back within reach. The chance to correct is the one that training would have seen.
        found, full = run(dataclasses.replace(search, threshold=THRESHOLDS.least_chance))
        assert full
        return found, full._replace(chance=min(full.chance, verdict.chance), first=verdict)
    if best.found and all(best.found.tracks.values()):
        return [best.found], verdict
    # The engine drops an object that fails a check, but an overturned answer needs its tube.
    return dataclasses.replace(search, threshold=0.0).run()[:1], verdict


def _summary(search: VerifiedSearch, verdict: Verdict) -> EngineVerdict:
    weakest = verdict.weakest if verdict.checks else search.sentence.caption
    open_ends = verdict.found.occurrence.open_ends if verdict.found else (False, False)
    return EngineVerdict(verdict.chance, weakest, open_ends)


def close_boxes(search: OccurrenceSearch, best: TrackedOccurrence) -> CloseBoxes:
    """Returns the selected tracks' boxes in every frame at which the engine looked."""
    tracks = [
        search.phrases[index].by_frame(one.track)
        for index, scored in best.tracks.items()
        for one in scored
    ]
    rows, tubes = tracking.concatenate(tracks), np.repeat(range(len(tracks)), [*map(len, tracks)])
    return CloseBoxes(tubes, rows.timesteps, rows.boxes_cxcywh, rows.scores)
