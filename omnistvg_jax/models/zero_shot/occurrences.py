"""Searches one video for the occurrences of one sentence."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omnistvg_jax.formats.grounding import FrameOccurrence, Tube
from omnistvg_jax.language.parser import ParsedSentence
from omnistvg_jax.models.zero_shot import selection, spans, timeline
from omnistvg_jax.models.zero_shot.close_look import CloseLook
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.selection import ScoredTrack
from omnistvg_jax.models.zero_shot.timeline import SampledTube
from omnistvg_jax.models.zero_shot.track_features import OPPOSITES, ReferenceObject
from omnistvg_jax.models.zero_shot.tracking import Track
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures

PhraseTracks = dict[int, list[ScoredTrack]]  # The selected tracks, by the index of their phrase.
# Picks among a phrase's free tracks. It takes the phrase's index, those tracks and a reference.
Chooser = Callable[[int, list[Track], ReferenceObject | None], list[ScoredTrack]]


class TrackedOccurrence(NamedTuple):
    """An occurrence, with the sampled frames and the tracks that it was made from."""

    occurrence: FrameOccurrence
    timesteps: range
    tracks: PhraseTracks


def scale_score(occurrence: FrameOccurrence, factor: float) -> FrameOccurrence:
    return dataclasses.replace(occurrence, score=round(occurrence.score * factor, 4))


@dataclasses.dataclass(frozen=True)
class OccurrenceSearch:
    video: VideoFeatures
    sentence: ParsedSentence
    phrases: list[PhraseDetections]  # One per mention; in subject mode, only for the first two.
    subject_only: bool
    threshold: float  # The probability of presence below which an object is not found.
    looks_closer: bool = dataclasses.field(default=True, kw_only=True)

    def run(self) -> list[TrackedOccurrence]:
        """Narrows the video by visibility, then action, then motion. Returns the best first."""
        indices = range(len(self.phrases))
        present = [0] if self.subject_only else list(filter(self._is_present, indices))
        found: list[tuple[float, TrackedOccurrence]] = []
        for visible, span, action_logit in self._candidate_spans(present) if present else ():
            choose = functools.partial(self._choose, span)
            tracks = self.select_tracks(present, span, choose)
            if self.relink(tracks, span):
                tracks = self.select_tracks(present, span, choose)
            for timesteps in self.motion_spans(tracks, span):
                if occurrence := self.occurrence(tracks, timesteps):
                    ends = timesteps.start == visible.start, timesteps.stop == visible.stop
                    occurrence = dataclasses.replace(occurrence, open_ends=ends)
                    logit = action_logit + np.log(len(timesteps)) / 2
                    found.append((logit, TrackedOccurrence(occurrence, timesteps, tracks)))
        if not found:
            return []
        # The best occurrence keeps its objects' score. The others lose for a lower span logit.
        best, _ = max(found, key=lambda pair: pair[0] + np.log(pair[1].occurrence.score + 1e-9))
        scaled = (
            one._replace(occurrence=scale_score(one.occurrence, math.exp(min(logit - best, 0))))
            for logit, one in found
        )
        return sorted(scaled, key=lambda one: -one.occurrence.score)

    def missing_object_notes(self, tubes: Sequence[Tube]) -> Iterator[str]:
        phrases = [mention.phrase for mention in self.sentence.mentions]
        if not self.subject_only:
            yield from timeline.missing_object_notes(phrases, tubes)
        elif not self._is_present(0):
            [note] = timeline.missing_object_notes(phrases[:1], ())
            yield f"{note.removesuffix('.')}; this is the most like it."

    def action_logits(self, timesteps: range) -> np.ndarray:
        objects = " and ".join(mention.phrase.text for mention in self.sentence.mentions)
        events = self.sentence.alternatives or [self.sentence.event]
        return np.max([spans.action_logits(self.video, timesteps, e, objects) for e in events], 0)

    def reference(self, index: int, timesteps: range) -> ReferenceObject | None:
        """Returns the next phrase's tracks, if the sentence relates this phrase to that one."""
        if relation := self.phrases[index].mention.relation:
            return selection.as_reference(self.phrases[index + 1], relation, timesteps)
        return None

    def _is_present(self, index: int) -> bool:
        phrase = self.phrases[index]
        return selection.presence(phrase, phrase.best_detections()) >= self.threshold

    def _candidate_spans(self, present: list[int]) -> Iterator[tuple[range, range, float]]:
        """Yields where the objects are in view, where they also act, and a mean action logit."""
        for visible in spans.visible_spans(self.video, [self.phrases[n] for n in present]):
            if not self.sentence.actions or len(self.video.all_timesteps) == 1:
                yield visible, visible, 0.0
                continue
            logits = self.action_logits(visible)
            for span in spans.action_spans(visible, logits, self.video.timesteps_per_second):
                yield visible, span, float(logits[np.array(span) - visible.start].mean())

    def _choose(
        self, timesteps: range, index: int, free: list[Track], reference: ReferenceObject | None
    ) -> list[ScoredTrack]:
        phrase = self.phrases[index]
        count = 1 if self.subject_only else phrase.mention.phrase.count
        scored = selection.select(phrase, free, timesteps, reference, count)
        return [one for one in scored if self.subject_only or one.presence >= self.threshold]

    def select_tracks(self, present: list[int], timesteps: range, choose: Chooser) -> PhraseTracks:
        """Selects for one phrase after another. No detection is given to two phrases."""
        selected: PhraseTracks = {}
        taken: set[tuple[int, int]] = set()
        for index in present:
            phrase, next_is_present = self.phrases[index], self.subject_only or index + 1 in present
            reference = self.reference(index, timesteps) if next_is_present else None
            if not reference and (previous := selected.get(index - 1)):
                reference = _inverse_reference(self.phrases[index - 1].mention.relation, previous)
            free = [track for track in phrase.tracks(timesteps) if taken.isdisjoint(track.ids())]
            selected[index] = choose(index, free, reference)
            taken.update(*(one.track.ids() for one in selected[index]))
        return selected

    def relink(self, tracks: PhraseTracks, timesteps: range) -> bool:
        """Takes a close look at the selected tracks, and tells whether any was in doubt."""
        if not self.looks_closer:
            return False
        look = CloseLook(self.phrases, timesteps)
        for index, scored in tracks.items():
            if relinked := look.relink(self.phrases[index], [one.track for one in scored]):
                self.phrases[index].replace_tracks(timesteps, relinked)
        return any(timesteps in phrase.relinked for phrase in self.phrases)

    def motion_spans(self, tracks: PhraseTracks, timesteps: range) -> list[range]:
        """Keeps the times at which a single subject moves or rests, if the sentence says so."""
        subjects, motions = tracks.get(0, []), set(self.sentence.mentions[0].motions)
        if len(subjects) != 1 or len(subjects[0].track) == 1 or not {"moving", "still"} & motions:
            return [timesteps]
        return spans.motion_spans(self.video, subjects[0].track, "still" in motions) or [timesteps]

    def occurrence(self, tracks: PhraseTracks, timesteps: range) -> FrameOccurrence | None:
        objects = []
        for index, scored in tracks.items():
            tubes = [
                SampledTube(
                    s.track.timesteps,
                    s.track.boxes_cxcywh,
                    s.score,
                    self.phrases[index].by_frame(s.track),
                )
                for s in scored
            ]
            objects.append((self.sentence.mentions[index].phrase, tubes))
        return self.video.timeline.occurrence(timesteps, objects)


def _inverse_reference(relation: str, scored: list[ScoredTrack]) -> ReferenceObject | None:
    """Inverts a relation: if a dog is left of a bench, then the bench is right of that dog."""
    if not relation:
        return None
    tracks, uniform = [one.track for one in scored], np.full(len(scored), 1 / len(scored))
    return ReferenceObject(OPPOSITES.get(relation, relation), tracks, uniform)
