"""Searches for a sentence's occurrences, and checks every part of the sentence in each."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit, logit

from omnistvg_jax.formats.grounding import Tube
from omnistvg_jax.language.claims import Claim
from omnistvg_jax.language.phrases import is_understood
from omnistvg_jax.models.zero_shot import selection, spans, timeline
from omnistvg_jax.models.zero_shot.checks import Check, Checker, joint_logit
from omnistvg_jax.models.zero_shot.occurrences import (
    OccurrenceSearch,
    PhraseTracks,
    TrackedOccurrence,
)
from omnistvg_jax.models.zero_shot.selection import ScoredTrack
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.timing import Candidate, Timing
from omnistvg_jax.models.zero_shot.tracking import Track


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A candidate's chance, with the checks behind it. Without tubes it has no occurrence."""

    chance: float
    checks: tuple[Check, ...]
    found: TrackedOccurrence | None

    @property
    def weakest(self) -> str:
        return min(self.checks, key=lambda check: check.logit).part


@dataclasses.dataclass(frozen=True)
class VerifiedSearch(OccurrenceSearch):
    """Here `threshold` applies to the chance that the whole sentence is true."""

    checker: Checker

    @functools.cached_property
    def verdicts(self) -> list[Verdict]:
        """Those of all the candidates, the likeliest first."""
        found: list[Verdict] = []
        for visible in self._visible_spans():
            timing = Timing(self.video, self.sentence, self.phrases, visible)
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
            unknown = [p.text for p in phrases if not is_understood(p)]
            verdict = "Not understood" if best.weakest in unknown else "Not found"
            ending = "; this is the most like it." if self.subject_only else "."
            yield f'{verdict}: "{best.weakest}" (a chance of {best.chance:.2f}){ending}'
        elif not self.subject_only:
            yield from timeline.missing_object_notes(phrases, tubes)

    def _visible_spans(self) -> list[range]:
        """Only the subject, and objects that are listed beside it, have to be in view."""
        listed = [
            phrase
            for index, phrase in enumerate(self.phrases[: 1 if self.subject_only else None])
            if index == 0
            or (
                self.sentence.is_listed(index)
                and selection.presence(phrase, phrase.best_detections()) >= THRESHOLDS.presence
            )
        ]
        return spans.bridged_spans(self.video, listed)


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

        scored = selection.select(
            phrase, free, self._tracked, reference, count, fit if claims else None
        )
        members = [self._member(index, one, claims) for one in self._worth_checking(scored, count)]
        if not members:
            absent = Check(phrase.mention.phrase.text, "untracked", {})
            self._checks[index] = [absent] * (not self._sentence.is_acted_on(index))
            return []
        best = max((checks for _, checks in members), key=joint_logit)
        least = min(0, joint_logit(best) - THRESHOLDS.member_margin)
        kept = [(one, checks) for one, checks in members if joint_logit(checks) >= least]
        tracks = [one.track for one, _ in kept]
        self._checks[index] = [*best]
        if count and len(kept) < count:
            self._checks[index].append(self._checker.count(phrase.mention, tracks))
        is_absent = joint_logit(best) < logit(search.threshold)
        if self._sentence.is_acted_on(index):  # The action's own check covers its object.
            self._checks[index] = [check for check in self._checks[index] if check.kind == "colour"]
        if is_absent and not search.subject_only and len(search.phrases) > 1:
            return []
        if count == 1:
            return [
                one._replace(track=phrase.continued(one.track, self._tracked)) for one, _ in kept
            ]
        return [one for one, _ in kept]

    def _worth_checking(self, scored: list[ScoredTrack], count: int | None) -> list[ScoredTrack]:
        """Where the sentence gives no number, a doubtful track counts only if there is no other."""
        likely = [one for one in scored if count or one.presence >= THRESHOLDS.presence]
        return likely or sorted(scored, key=lambda one: -one.presence)[:1]

    def _member(
        self, index: int, one: ScoredTrack, claims: Sequence[Claim]
    ) -> tuple[ScoredTrack, list[Check]]:
        checks = [self._checker.presence(self._search.phrases[index], one.track)]
        presence = float(expit(checks[0].logit))
        if self._search.subject_only or presence >= self._search.threshold:
            checks += [self._check(claim, one.track) for claim in claims]
            if not any(claim.kind == "action" for claim in claims):
                checks += self._checker.motion(self._sentence.mentions[index], one.track)
        score = presence if one.score == one.presence else min(one.score, presence)
        return ScoredTrack(one.track, presence, score), checks

    def _check(self, claim: Claim, track: Track) -> Check:
        phrase = self._search.phrases[claim.mention]
        if claim.kind != "action":
            return self._checker.attribute(claim, phrase, track)
        place = dict(self._candidate.places).get(claim, self._candidate.span)
        track = phrase.continued(track, self._tracked)
        distances = np.maximum(place.start - track.timesteps, track.timesteps - place[-1]).clip(0)
        inside = track[distances == distances.min()]
        if claim.negated and not claim.at_no_time:  # It must not happen in the middle of the span.
            return self._checker.action(claim, phrase, inside[[len(inside) // 2]])
        rows = self._timing.likeliest(claim, inside.timesteps)
        return self._checker.action(claim, phrase, inside[rows])
