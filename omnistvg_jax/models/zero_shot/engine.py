"""From a sentence and a watched video to its ranked occurrences."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding, Occurrence, Tube
from omnistvg_jax.language import reading as readings
from omnistvg_jax.language.reading import Mention, Reading
from omnistvg_jax.media.sampling import Sampled
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.base import Engine, Passes, Wanted
from omnistvg_jax.models.zero_shot import choosing, footage, search, spans, weights
from omnistvg_jax.models.zero_shot.choosing import Chosen
from omnistvg_jax.models.zero_shot.evidence import OPPOSITES, Landmark
from omnistvg_jax.models.zero_shot.footage import Footage
from omnistvg_jax.models.zero_shot.search import Search
from omnistvg_jax.ops import linking, tracking
from omnistvg_jax.pretrained import hub
from omnistvg_jax.pretrained.detector import Detector
from omnistvg_jax.pretrained.scorer import Scorer

_THRESHOLD = 0.5


class ZeroShot(Engine):
    """Its networks see one picture at a time, so it needs no passes."""

    def __init__(
        self, fps: float, detector: Detector, scorer: Scorer | None, notes: tuple[str, ...] = ()
    ) -> None:
        self._fps, self._detector, self._scorer, self._notes = fps, detector, scorer, notes
        self.sources = [model.source for model in (detector, scorer) if model]
        self.NAME = (
            "Zero-shot engine (OWL-ViT and SigLIP 2), not OmniTube."
            if scorer
            else "Zero-shot engine (OWL-ViT), not OmniTube: it finds when the named objects are in "
            "view, and does not understand verbs."
        )

    def identity(self) -> object:
        return [*map(hub.identity, self.sources), self._fps, weights.tables()]

    def _read(self, sentence: str, wanted: Wanted) -> Reading:
        return readings.read(sentence, subject=wanted.subject, nouns_only=not self._scorer)

    def check(self, sentence: str, wanted: Wanted) -> None:
        if not (mentions := self._read(sentence, wanted).mentions):
            raise UserError(
                "The sentence names no object that could be recognised. Write it in English, or "
                'mark the objects, as in "[a woman] plays with [two dogs]".'
            )
        count = sum(mention.phrase.count or 1 for mention in mentions)
        limits.check(count, limits.OBJECTS, "The sentence has {} objects")

    def watch(self, video: Video, most: int) -> Footage:
        return footage.watch(video, self._fps, self._detector, self._scorer)

    def ask(self, watched: Sampled, sentence: str) -> tuple[Sampled, str]:
        return watched, sentence

    def decode(self, question: tuple[Footage, str], passes: Passes, wanted: Wanted) -> Grounding:
        inquiry = self.inquire(*question, wanted)
        found = Grounding(inquiry.reading.caption).with_occurrences(inquiry.occurrences())
        return dataclasses.replace(
            found, notes=(*self._notes, str(inquiry.reading), *inquiry.shortfalls(found))
        )

    def inquire(self, watched: Footage, sentence: str, wanted: Wanted) -> "Inquiry":
        reading = self._read(sentence, wanted)
        if wanted.subject:  # The next phrase may say where it is.
            searches = [Search(watched, self._detector, m) for m in reading.mentions[:2]]
        else:
            searches = search.compete(watched, self._detector, reading.mentions)
        threshold = _THRESHOLD if wanted.threshold is None else wanted.threshold
        return Inquiry(watched, reading, searches, wanted.subject, threshold)


@dataclasses.dataclass(frozen=True)
class Inquiry:
    """One sentence, put to one video."""

    footage: Footage
    reading: Reading
    searches: list[Search]  # For the first mentions, or for all.
    subject_only: bool
    threshold: float

    def occurrences(self) -> list[Occurrence]:
        """Narrows the video down: where the objects are, then the action, and then the motion."""
        sought = (
            [0] if self.subject_only else list(filter(self._is_there, range(len(self.searches))))
        )
        found: list[tuple[float, Occurrence]] = []
        for stretch, level in self._stretches(sought) if sought else ():
            chosen = self._choose(sought, stretch)
            for samples in self._narrowed(chosen, stretch):
                if occurrence := self._occurrence(chosen, samples):
                    found.append((level + np.log(len(samples)) / 2, occurrence))
        # The objects say how likely the best is. Others lose if briefer, or less like the action.
        best = max(found, key=lambda pair: pair[0] + np.log(pair[1].score + 1e-9), default=(0,))[0]
        return [
            dataclasses.replace(one, score=round(one.score * float(np.exp(min(fit - best, 0))), 4))
            for fit, one in found
        ]

    def shortfalls(self, found: Grounding) -> Iterator[str]:
        if self.subject_only:
            if not self._is_there(0):
                name = self.reading.mentions[0].phrase.text
                yield f'Not found: "{name}"; this is the most like it.'
            return
        for mention in self.reading.mentions:
            phrase = mention.phrase
            count = sum(tube.position_id == phrase.position for tube in found.tubes)
            if count < (phrase.count or 1):
                yield (f"Found only {count} for" if count else "Not found:") + f' "{phrase.text}".'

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
        reading = self.reading
        neutral = " and ".join(mention.phrase.text for mention in reading.mentions)
        for seen in spans.in_view(self.footage, [self.searches[index] for index in sought]):
            if not reading.actions or len(self.footage.whole) == 1:
                yield seen, 0.0
                continue
            scores = spans.likeness(self.footage, seen, reading.event, neutral)
            for part in spans.acting(seen, scores, self.footage.rate):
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
            free = [track for track in own.tracks(samples) if taken.isdisjoint(_boxes(track))]
            count = 1 if self.subject_only else own.mention.phrase.count
            picked = choosing.choose(own, free, samples, beside, count)
            chosen[index] = [c for c in picked if self.subject_only or c.presence >= self.threshold]
            taken.update(box for one in chosen[index] for box in _boxes(one.track))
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
        frames, tubes, scores = self.footage.frames_of(samples), [], []
        for index, own in chosen.items():
            kept = [(tracking.within(one.track, samples), one.score) for one in own]
            phrase = self.reading.mentions[index].phrase
            found = [(track, round(score, 4)) for track, score in kept if track]
            for track, score in found[: limits.OBJECTS]:
                start, xyxy = self._pixels(track, samples, frames)
                tubes.append(Tube(phrase.position, start, xyxy, phrase=phrase.text, score=score))
            scores.append(max((score for _, score in found), default=0))
        return Occurrence(*frames, float(np.mean(scores)), tuple(tubes)) if tubes else None

    def _pixels(
        self, track: tracking.Track, samples: range, frames: tuple[int, int]
    ) -> tuple[int, np.ndarray]:
        """Returns a track's first frame, and a box for each frame from there."""
        video, ids, own = self.footage.video, self.footage.frame_ids, np.array(track.samples)
        start, end = linking.covered_frames(ids, own, video.num_frames)
        start = frames[0] if own[0] == samples[0] else start
        end = frames[1] if own[-1] == samples[-1] else end
        size, cxcywh = (video.width, video.height), np.array(track.boxes_cxcywh)
        return start, linking.pixel_boxes(size, ids[own], cxcywh, start, end)


def _boxes(track: tracking.Track) -> Iterator[tuple[int, bytes]]:
    return zip(track.samples, (box.tobytes() for box in track.boxes_cxcywh), strict=True)


def _placed_by(mention: Mention, chosen: list[Chosen]) -> Landmark | None:
    """If a dog is left of a bench, the bench is right of that dog."""
    if not mention.relation:
        return None
    relation = OPPOSITES.get(mention.relation, mention.relation)
    return Landmark(relation, [one.track for one in chosen], np.full(len(chosen), 1 / len(chosen)))
