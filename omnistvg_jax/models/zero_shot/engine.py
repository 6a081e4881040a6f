"""From a sentence and a watched video to its ranked occurrences."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding, Occurrence, Tube
from omnistvg_jax.language import parser as readings
from omnistvg_jax.language.parser import Mention, ParsedSentence
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions, Engine
from omnistvg_jax.models.zero_shot import choosing, search, spans, timeline, video_features, weights
from omnistvg_jax.models.zero_shot.choosing import Chosen
from omnistvg_jax.models.zero_shot.evidence import OPPOSITES, Landmark
from omnistvg_jax.models.zero_shot.search import Search
from omnistvg_jax.models.zero_shot.timeline import Pick
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.pretrained import hub
from omnistvg_jax.pretrained.detector import Detector
from omnistvg_jax.pretrained.scorer import Scorer

THRESHOLD = 0.5


def check(sentence: str, wanted: DecodeOptions, *, nouns_only: bool = False) -> None:
    mentions = readings.parse_sentence(
        sentence, subject=wanted.subject, nouns_only=nouns_only
    ).mentions
    if not mentions:
        raise UserError(
            "The sentence names no object that could be recognised. Write it in English, or "
            'mark the objects, as in "[a woman] plays with [two dogs]".'
        )
    count = sum(mention.phrase.count or 1 for mention in mentions)
    limits.check(count, limits.OBJECTS, "The sentence has {} objects")


def scored(occurrence: Occurrence, factor: float) -> Occurrence:
    return dataclasses.replace(occurrence, score=round(occurrence.score * factor, 4))


class ZeroShot(Engine):
    """Grounds with a frozen detector and a frozen image-text model, without any training."""

    def __init__(self, fps: float, detector: Detector, scorer: Scorer | None) -> None:
        self._fps, self._detector, self._scorer = fps, detector, scorer
        self.sources = [model.source for model in (detector, scorer) if model]
        self.NAME = (
            "Zero-shot engine (OWL-ViT and SigLIP 2), not OmniTube."
            if scorer
            else "Zero-shot engine (OWL-ViT), not OmniTube: it finds when the named objects are in "
            "view, and does not understand verbs."
        )

    def identity(self) -> object:
        return [*map(hub.identity, self.sources), self._fps, weights.tables()]

    def check_sentence(self, sentence: str, wanted: DecodeOptions) -> None:
        check(sentence, wanted, nouns_only=not self._scorer)

    def encode_video(self, video: Video, most: int) -> VideoFeatures:
        fps = min(self._fps, most / video.duration)
        return video_features.watch(video, fps, self._detector, self._scorer)

    def predict(self, encoded: SampledFrames, sentence: str, options: DecodeOptions) -> Grounding:
        assert isinstance(encoded, VideoFeatures)
        inquiry = self.inquire(encoded, sentence, options)
        occurrences = (finding.occurrence for finding in inquiry.findings())
        found = Grounding(inquiry.reading.caption).with_occurrences(occurrences)
        return dataclasses.replace(
            found, notes=(str(inquiry.reading), *inquiry.shortfalls(found.tubes))
        )

    def inquire(self, watched: VideoFeatures, sentence: str, wanted: DecodeOptions) -> "Inquiry":
        reading = readings.parse_sentence(
            sentence, subject=wanted.subject, nouns_only=not self._scorer
        )
        if wanted.subject:  # The next phrase may say where it is.
            searches = [Search(watched, self._detector, m) for m in reading.mentions[:2]]
        else:
            searches = search.compete(watched, self._detector, reading.mentions)
        threshold = THRESHOLD if wanted.threshold is None else wanted.threshold
        return Inquiry(watched, reading, searches, wanted.subject, threshold)


class Finding(NamedTuple):
    """An occurrence, and what it was made of."""

    occurrence: Occurrence
    samples: range
    chosen: dict[int, list[Chosen]]  # For each mention that was sought.

    @property
    def score(self) -> float:
        return self.occurrence.score


@dataclasses.dataclass(frozen=True)
class Inquiry:
    """One sentence, put to one video."""

    footage: VideoFeatures
    reading: ParsedSentence
    searches: list[Search]  # For the first mentions, or for all.
    subject_only: bool
    threshold: float

    def findings(self) -> list[Finding]:
        """Narrows the video down: where the objects are, the action, the motion. Best first."""
        sought = (
            [0] if self.subject_only else list(filter(self._is_there, range(len(self.searches))))
        )
        found: list[tuple[float, Finding]] = []
        for stretch, level in self._stretches(sought) if sought else ():
            chosen = self._choose(sought, stretch)
            for samples in self._narrowed(chosen, stretch):
                if one := self._occurrence(chosen, samples):
                    found.append((level + np.log(len(samples)) / 2, Finding(one, samples, chosen)))
        # The objects say how likely the best is. Others lose if briefer, or less like the action.
        best = max(found, key=lambda pair: pair[0] + np.log(pair[1].score + 1e-9), default=(0,))[0]
        scaled = (
            one._replace(occurrence=scored(one.occurrence, float(np.exp(min(fit - best, 0)))))
            for fit, one in found
        )
        return sorted(scaled, key=lambda one: -one.score)

    def shortfalls(self, tubes: Sequence[Tube]) -> Iterator[str]:
        named = [mention.phrase for mention in self.reading.mentions]
        if not self.subject_only:
            yield from timeline.shortfalls(named, tubes)
        elif not self._is_there(0):
            yield f'Not found: "{named[0].text}"; this is the most like it.'

    def likeness(self, samples: range) -> np.ndarray:
        """Returns how much each sample looks like the action."""
        neutral = " and ".join(mention.phrase.text for mention in self.reading.mentions)
        return spans.likeness(self.footage, samples, self.reading.event, neutral)

    def landmark(self, index: int, samples: range) -> Landmark | None:
        """Returns what the next phrase may be, if the sentence places this one by it."""
        if relation := self.searches[index].mention.relation:
            return choosing.landmark(self.searches[index + 1], relation, samples)
        return None

    def _is_there(self, index: int) -> bool:
        own = self.searches[index]
        return choosing.presence(own, own.glimpses()) >= self.threshold

    def _stretches(self, sought: list[int]) -> Iterator[tuple[range, float]]:
        """Yields runs of samples, and how much they look like the action."""
        for seen in spans.in_view(self.footage, [self.searches[index] for index in sought]):
            if not self.reading.actions or len(self.footage.whole) == 1:
                yield seen, 0.0
                continue
            scores = self.likeness(seen)
            for part in spans.action_spans(seen, scores, self.footage.rate):
                yield part, float(scores[part.start - seen.start : part.stop - seen.start].mean())

    def _choose(self, sought: list[int], samples: range) -> dict[int, list[Chosen]]:
        """Takes the phrases in turn. Each gets no object of an earlier one, and is placed by it."""
        chosen: dict[int, list[Chosen]] = {}
        taken: set[tuple[int, bytes]] = set()
        for index in sought:
            own = self.searches[index]
            beside = (
                self.landmark(index, samples) if self.subject_only or index + 1 in sought else None
            )
            if not beside and (before := chosen.get(index - 1)):
                beside = _placed_by(self.searches[index - 1].mention, before)
            free = [
                track for track in own.tracks(samples) if taken.isdisjoint(track.detection_ids())
            ]
            count = 1 if self.subject_only else own.mention.phrase.count
            picked = choosing.choose(own, free, samples, beside, count)
            chosen[index] = [c for c in picked if self.subject_only or c.presence >= self.threshold]
            taken.update(box for one in chosen[index] for box in one.track.detection_ids())
        return chosen

    def _narrowed(self, chosen: dict[int, list[Chosen]], samples: range) -> list[range]:
        """Keeps the times when a lone subject is there, and moves or rests as is said of it."""
        if len(subjects := chosen.get(0, [])) != 1:
            return [samples]
        mention, track = self.reading.mentions[0], subjects[0].track
        if len(track.samples) == 1 or not {"moving", "still"} & set(mention.motions):
            return [samples]
        return spans.moving(self.footage, track, "still" in mention.motions) or [samples]

    def _occurrence(self, chosen: dict[int, list[Chosen]], samples: range) -> Occurrence | None:
        def pick(one: Chosen) -> Pick:
            return Pick(np.array(one.track.samples), np.array(one.track.boxes_cxcywh), one.score)

        picks = (
            (self.reading.mentions[n].phrase, list(map(pick, own))) for n, own in chosen.items()
        )
        return self.footage.timeline.occurrence(samples, picks)


def _placed_by(mention: Mention, chosen: list[Chosen]) -> Landmark | None:
    """If a dog is left of a bench, the bench is right of that dog."""
    if not mention.relation:
        return None
    relation = OPPOSITES.get(mention.relation, mention.relation)
    return Landmark(relation, [one.track for one in chosen], np.full(len(chosen), 1 / len(chosen)))
