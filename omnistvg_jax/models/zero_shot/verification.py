"""Searches for a sentence's occurrences, and checks every part of the sentence in each."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit, logit

from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.language.claims import Claim
from omnistvg_jax.language.phrases import Phrase, is_understood
from omnistvg_jax.models.zero_shot import relations, selection, spans, timeline
from omnistvg_jax.models.zero_shot.checks import Check, Checker, joint_logit
from omnistvg_jax.models.zero_shot.occurrences import (
    OccurrenceSearch,
    PhraseTracks,
    TrackedOccurrence,
)
from omnistvg_jax.models.zero_shot.selection import ScoredTrack
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.timing import Candidate, Timing
from omnistvg_jax.models.zero_shot.tracking import Detections, Track


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A candidate's chance, with the checks behind it. Without tubes it has no occurrence."""

    chance: float
    checks: tuple[Check, ...]
    found: TrackedOccurrence | None

    @property
    def weakest(self) -> str:
        return min(self.checks, key=lambda check: check.logit).part


def rejection_note(phrases: Sequence[Phrase], part: str, chance: float, *, is_shown: bool) -> str:
    """Names the part of a sentence that failed. The likeliest object may be shown even so."""
    is_unknown = any(phrase.text == part and not is_understood(phrase) for phrase in phrases)
    start = "Not understood" if is_unknown else "Not found"
    ending = "; this is the most like it." if is_shown else "."
    return f'{start}: "{part}" (a chance of {chance:.2f}){ending}'


@dataclasses.dataclass(frozen=True)
class VerifiedSearch(OccurrenceSearch):
    """Here `threshold` applies to the chance that the whole sentence is true."""

    checker: Checker

    @functools.cached_property
    def verdicts(self) -> list[Verdict]:
        """Those of all the candidates, the likeliest first."""
        found: list[Verdict] = []
        for visible in self._visible_spans():
            timing = Timing(self.video, self.sentence, self.phrases, self.checker, visible)
            for candidate in timing.candidates():
                found += _Trial(self, timing, candidate).verdicts()
        return sorted(found, key=lambda verdict: -verdict.chance)

    def run(self) -> list[TrackedOccurrence]:
        kept = [v.found for v in self.verdicts if v.found and v.chance >= self.threshold]
        if self.subject_only and not kept:
            kept = [verdict.found for verdict in self.verdicts if verdict.found][:1]
        if self.sentence.which_time and kept:
            sure = [one for one in kept if not one.occurrence.doubt] or kept
            choose = min if self.sentence.which_time == "first" else max
            return [choose(sure, key=lambda one: one.timesteps.start)]
        return kept

    def missing_object_notes(self, tubes: Sequence[Tube]) -> Iterator[str]:
        phrases = [mention.phrase for mention in self.sentence.mentions]
        if self.verdicts and (best := self.verdicts[0]).chance < self.threshold:
            yield rejection_note(phrases, best.weakest, best.chance, is_shown=self.subject_only)
        elif not self.subject_only:
            yield from timeline.missing_object_notes(phrases, tubes)

    def _visible_spans(self) -> list[range]:
        """Only the subject, and objects that are listed beside it, have to be in view."""
        listed = [
            phrase
            for index, phrase in enumerate(self.phrases[: 1 if self.subject_only else None])
            if index == 0 or (self.sentence.is_listed(index) and self.is_detected(index))
        ]
        return spans.bridged_spans(self.video, listed)

    def is_detected(self, index: int) -> bool:
        phrase = self.phrases[index]
        return selection.presence(phrase, phrase.best_detections()) >= THRESHOLDS.presence


class _Trial:
    """Selects and checks the objects of one candidate span."""

    def __init__(self, search: VerifiedSearch, timing: Timing, candidate: Candidate) -> None:
        self._search, self._timing, self._candidate = search, timing, candidate
        self._sentence, self._checker = search.sentence, search.checker
        self._checks: dict[int, list[Check]] = {}  # By the index of the phrase.
        # Tracks must also cover the actions that only say when the event is.
        ranges = candidate.span, *(place for _, place in candidate.places)
        self._tracked = range(min(r.start for r in ranges), max(r.stop for r in ranges))

    def verdicts(self) -> Iterator[Verdict]:
        search, span, visible = self._search, self._candidate.span, self._timing.visible
        tracks = self._select()
        is_possible = search.subject_only or self._chance(span) >= search.threshold
        if is_possible and search.relink(tracks, self._tracked):
            tracks = self._select()
        for timesteps in search.motion_spans(tracks, span):
            if not (timesteps := spans.overlap(timesteps, span)):
                continue
            verdict = Verdict(self._chance(timesteps), self._all_checks(), None)
            if occurrence := search.occurrence(tracks, timesteps):
                occurrence = dataclasses.replace(
                    occurrence,
                    score=round(verdict.chance, 4),
                    doubt=verdict.weakest if verdict.chance < THRESHOLDS.sure_chance else "",
                    open_ends=(timesteps.start == visible.start, timesteps.stop == visible.stop),
                )
                found = TrackedOccurrence(occurrence, timesteps, tracks)
                verdict = dataclasses.replace(verdict, found=found)
            yield verdict

    def _all_checks(self) -> tuple[Check, ...]:
        """Of objects that "or" joins, only the likeliest counts."""
        groups: list[list[list[Check]]] = []
        for index, checks in self._checks.items():
            if index and self._sentence.mentions[index - 1].has_alternative:
                groups[-1].append(checks)
            else:
                groups.append([checks])
        best = (max(group, key=joint_logit) for group in groups)
        return *self._candidate.checks, *(check for checks in best for check in checks)

    def _chance(self, timesteps: range) -> float:
        """Few frames are weaker evidence than many, so a brief occurrence ranks lower."""
        is_brief = len(timesteps) < len(self._search.video.all_timesteps)
        discount = is_brief * THRESHOLDS.brevity_cost / len(timesteps)
        return float(expit(joint_logit(self._all_checks())) * (1 - discount))

    def _select(self) -> PhraseTracks:
        search = self._search
        indices = [0] if search.subject_only else list(range(len(search.phrases)))
        return search.select_tracks(indices, self._tracked, self._choose)

    def _choose(
        self, index: int, free: list[Track], reference: selection.ReferenceObject | None
    ) -> list[ScoredTrack]:
        search, phrase = self._search, self._search.phrases[index]
        count = 1 if search.subject_only else phrase.mention.phrase.count
        claims = [claim for claim in self._sentence.claims if claim.mention == index]

        def fit(track: Track) -> float:
            return joint_logit(self._check(claim, track) for claim in claims)

        # The linear model ranks by colours and clothes as well as the verifier does. But where the
        # chosen track may fail its check, another must get a chance.
        is_judged = any(c.negated or c.kind == "action" or not search.subject_only for c in claims)
        scored = selection.select(
            phrase, free, self._tracked, reference, count, fit if is_judged else None, detailed=True
        )
        members = [self._member(index, one, claims) for one in self._worth_checking(scored, count)]
        kept = self._judge(index, members, count)
        if count == 1:
            return [one._replace(track=phrase.continued(one.track, self._tracked)) for one in kept]
        return kept

    def _judge(
        self, index: int, members: list[tuple[ScoredTrack, list[Check]]], count: int | None
    ) -> list[ScoredTrack]:
        """Records the checks that stand for a phrase, and returns the members that get a tube."""
        search, phrase = self._search, self._search.phrases[index]
        if not members:
            absent = Check(phrase.mention.phrase.text, "untracked", {})
            self._checks[index] = [absent] * (not self._sentence.is_acted_on(index))
            return []
        best = max((checks for _, checks in members), key=joint_logit)
        least = min(logit(THRESHOLDS.least_chance), joint_logit(best) - THRESHOLDS.member_margin)
        kept = [one for one, checks in members if joint_logit(checks) >= least]
        self._checks[index] = [*best]
        if count and count > 1:
            self._checks[index] += self._checker.count(phrase.mention, [one.track for one in kept])
        is_absent = joint_logit(best) < logit(search.threshold)
        if self._sentence.is_acted_on(index):
            # The action's own check covers its object, which is often too small to be detected.
            weak = Check(best[0].part, "acted_on", {"presence": best[0].logit})
            self._checks[index] = [weak, *(check for check in best if check.kind == "colour")]
        return [] if is_absent and not search.subject_only and len(search.phrases) > 1 else kept

    def _worth_checking(self, scored: list[ScoredTrack], count: int | None) -> list[ScoredTrack]:
        """Where the sentence gives no number, a doubtful track counts only if there is no other."""
        likely = [one for one in scored if count or one.presence >= THRESHOLDS.presence]
        return likely or sorted(scored, key=lambda one: -one.presence)[:1]

    def _member(
        self, index: int, one: ScoredTrack, claims: Sequence[Claim]
    ) -> tuple[ScoredTrack, list[Check]]:
        checks = [self._checker.presence(self._sentence.mentions[index], one)]
        presence = float(expit(checks[0].logit))
        if self._search.subject_only or presence >= self._search.threshold:
            checks += [self._check(claim, one.track) for claim in claims]
            if not any(claim.kind == "action" for claim in claims):
                checks += self._checker.motion(self._sentence.mentions[index], one.track)
            checks += self._relation(one.track, claims) if index == 0 else []
        score = presence if one.score == one.presence else min(one.score, presence)
        return ScoredTrack(one.track, presence, score), checks

    def _relation(self, track: Track, claims: Sequence[Claim]) -> list[Check]:
        """Checks the subject's relation to the next object, if the detector is sure of that one."""
        mention, search = self._sentence.mentions[0], self._search
        if not (relations.is_checked(mention) and search.is_detected(1)):
            return []
        acting = [claim for claim in claims if claim.covers(self._sentence.mentions[1].phrase)]
        frames = self._frames_for(acting[0], track) if acting else track
        return relations.check(mention, frames, search.phrases[1])

    def _check(self, claim: Claim, track: Track) -> Check:
        phrase = self._search.phrases[claim.mention]
        if claim.kind != "action":
            return self._checker.attribute(claim, phrase, track)
        return self._checker.action(claim, phrase, self._frames_for(claim, track))

    def _frames_for(self, action: Claim, track: Track) -> Detections:
        """Returns the few detections in which to look for an action, the likeliest first."""
        place = dict(self._candidate.places).get(action, self._candidate.span)
        track = self._search.phrases[action.mention].continued(track, self._tracked)
        distances = np.maximum(place.start - track.timesteps, track.timesteps - place[-1]).clip(0)
        inside = track[distances == distances.min()]
        if action.negated and not action.at_no_time:  # It must not happen in the span's middle.
            return inside[[len(inside) // 2]]
        return inside[self._timing.likeliest(action, inside.timesteps)]
