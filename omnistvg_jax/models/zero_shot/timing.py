"""Finds when a sentence's actions happen, and in which order, from the scorer's logits."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from omnistvg_jax.core import progress
from omnistvg_jax.language.claims import Claim, Order
from omnistvg_jax.language.parser import ParsedSentence
from omnistvg_jax.models.zero_shot import spans
from omnistvg_jax.models.zero_shot.checks import Check, Checker, object_name
from omnistvg_jax.models.zero_shot.detection import PhraseDetections
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures


class Candidate(NamedTuple):
    """A span that may hold the event."""

    span: range
    # Where each action is to be looked for, if not in `span`.
    places: tuple[tuple[Claim, range], ...] = ()
    checks: tuple[Check, ...] = ()


@dataclasses.dataclass(frozen=True)
class Timing:
    """The sentence's actions within one stretch in which its subject is in view."""

    video: VideoFeatures
    sentence: ParsedSentence
    phrases: list[PhraseDetections]
    checker: Checker
    visible: range
    _curves: dict[Claim, np.ndarray] = dataclasses.field(default_factory=dict)

    def candidates(self) -> Iterator[Candidate]:
        claims = (claim for claim in self.sentence.claims if claim.mention < len(self.phrases))
        actions = [claim for claim in claims if claim.kind == "action"]
        nowhere = tuple((claim, self.visible) for claim in actions if claim.at_no_time)
        timed = [claim for claim in actions if not claim.at_no_time]
        subject = self.sentence.mentions[0]
        # A whole frame does not show when several small objects move, and no one crop does.
        is_moving_group = subject.phrase.count != 1 and "moving" in subject.motions
        if len(self.visible) == 1 or not timed or (is_moving_group and len(timed) == 1):
            yield Candidate(self.visible)
        elif (
            (order := self.sentence.order)
            and order.link != "while"
            and {*order.sequence} <= {*timed}
        ):
            yield self._in_order(order)
        else:
            curves = [self.curve(claim) * (-1 if claim.negated else 1) for claim in timed]
            found = self._spans(curve := np.mean(curves, 0))
            if found != [self.visible] and self._lasts_throughout(timed, curve):
                found = [self.visible]
            yield from (Candidate(span, nowhere) for span in found)

    def curve(self, claim: Claim) -> np.ndarray:
        """Returns each frame's logit for the action, less that for its subject alone.

        It is the mean for the whole frame, which shows what the subject acts on, and for a crop
        of the subject, which shows the pose. No one crop stands for a plural subject.
        """
        if claim not in self._curves:
            phrase, scorer = self.phrases[claim.mention], self.video.scorer
            name, curves = object_name(phrase.mention), []
            assert scorer
            frames = np.array(self.video.frame_embeddings[self.visible.start : self.visible.stop])
            weighted = [(frames, THRESHOLDS.subject_weight)]
            if phrase.mention.phrase.count == 1:
                steps = progress.without_bar(self.visible, "Watching the subject")
                crops = [self.video.crop_embeddings(phrase.best_in(n)) for n in steps]
                weighted.append((np.vstack(crops), 1))
            for views, weight in weighted:
                logits = [scorer.logits(views, f"a {name} {text}") for text in claim.predicates]
                curves.append(np.max(logits, 0) - weight * scorer.logits(views, f"a {name}"))
            self._curves[claim] = np.mean(curves, 0)
        return self._curves[claim]

    def likeliest(self, claim: Claim, timesteps: np.ndarray) -> np.ndarray:
        """Returns indices into `timesteps`: the best of each of a few equal parts, best first."""
        if len(timesteps) == 1:
            return np.zeros(1, int)
        values = self.curve(claim)[timesteps - self.visible.start]
        count = min(THRESHOLDS.questioned_frames, len(values))
        best = [part[values[part].argmax()] for part in np.array_split(range(len(values)), count)]
        return np.array(sorted(best, key=lambda index: -values[index]))

    def _lasts_throughout(self, claims: list[Claim], curve: np.ndarray) -> bool:
        """An event often fills a short stretch. It does if even the least likely frame shows it."""
        if len(self.visible) > THRESHOLDS.event_seconds * self.video.timesteps_per_second:
            return False
        timestep = self.visible[int(curve.argmin())]

        def is_shown(claim: Claim) -> bool:
            phrase = self.phrases[claim.mention]
            answers = self.checker.action(claim, phrase, phrase.best_in(timestep)).features
            return answers["verifier"] > THRESHOLDS.clear_answer

        return all(not claim.negated and is_shown(claim) for claim in claims)

    def _spans(self, curve: np.ndarray, offset: int = 0) -> list[range]:
        found = spans.event_spans(curve, self.video.timesteps_per_second)
        start = self.visible.start + offset
        return [range(start + span.start, start + span.stop) for span in found]

    def _in_order(self, order: Order) -> Candidate:
        """Cuts the time where the earlier action fits best before and the later one after."""
        sigma = THRESHOLDS.smoothing_seconds * self.video.timesteps_per_second
        curves = (self.curve(claim) * (-1 if claim.negated else 1) for claim in order.sequence)
        first, second = (ndimage.gaussian_filter1d(c, sigma, mode="nearest") for c in curves)
        forward, backward = _best_cut(first - second), _best_cut(second - first)
        cut = forward[1]
        early, late = self._spans(first[:cut])[0], self._spans(second[cut:], cut)[0]
        span = {"then": range(early.start, late.stop), "before": early, "after": late}[order.link]
        check = Check(order.text, "order", {"lead": forward[0] - backward[0]})
        return Candidate(span, tuple(zip(order.sequence, (early, late), strict=True)), (check,))


def _best_cut(lead: np.ndarray) -> tuple[float, int]:
    """Returns the largest fall of a curve from one frame to a later one, and a cut between them."""
    falls = np.maximum.accumulate(lead[:-1]) - lead[1:]
    low = int(falls.argmax()) + 1
    high = int(lead[:low].argmax())
    above = (lead[high:low] - (lead[high] + lead[low]) / 2).cumsum()
    return float(falls.max()), high + int(above.argmax()) + 1
