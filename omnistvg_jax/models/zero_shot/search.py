"""Looks for one phrase's objects: detections, their tracks, and what the scorer sees in them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.language.parser import ANYTHING, Mention
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import boxes, tracking
from omnistvg_jax.ops.tracking import Track
from omnistvg_jax.pretrained.detector import Detector, Patches

PROMPT = "a photo of a "
WORDINGS = NOUN, QUERY, DESCRIPTION, PERSON = range(4)  # The columns of a track's logits.
# Tuned on training splits (docs/results.md). Each object's peak score sets its own scale.
_SURE = 0.35  # The share of that peak that starts a track.
_POSSIBLE = 0.1  # The same where one object is to be chosen, and doubtful ones compete too.
_WEAKEST = 0.3  # The share of the threshold that continues a track.
_PERSON_HANDICAP = 1.0  # In logits. A wide search takes people too, since "red shirt" means one.
_OVERLAP = 0.4
_MOST_DETECTIONS = 100
_CROPS = 3


@dataclasses.dataclass(frozen=True)
class Search:
    footage: VideoFeatures
    detector: Detector
    mention: Mention
    # The best logit of any phrase for each patch of each sample, since a patch counts for that
    # phrase alone. Without it the search is wide: all that any wording finds is a candidate.
    claims: DiskBackedList[np.ndarray] | None = None
    # The scorer's embedding of each detection that it has cropped.
    cropped: dict[tuple[int, bytes], np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _queries(self) -> list[np.ndarray]:
        mention = self.mention
        own = [[mention.noun], [mention.query]] if mention.noun else [ANYTHING] * 2
        texts = *own, [mention.description], ["person"]
        return [self.detector.queries([PROMPT + said for said in group]) for group in texts]

    def logits(self, patches: Patches, wording: int) -> np.ndarray:
        return patches.logits(self._queries[wording]).max(1)

    def all_logits(self, patches: Patches) -> np.ndarray:
        """Returns [P, wordings]."""
        return np.stack([self.logits(patches, wording) for wording in WORDINGS], 1)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        if self.claims is None:
            return expit((logits - [0, 0, 0, _PERSON_HANDICAP]).max(1))
        return expit(logits[:, QUERY])

    def _seen(self, samples: range) -> Iterator[tuple[Patches, np.ndarray, np.ndarray]]:
        """Yields each sample's patches, their logits [P, wordings] and their scores [P]."""
        part = slice(samples.start, samples.stop)
        claims = itertools.repeat(None) if self.claims is None else self.claims.read(part)
        for patches, best in zip(self.footage.samples.read(part), claims, strict=False):
            scores = self.scores(logits := self.all_logits(patches))
            yield patches, logits, scores if best is None else scores * (logits[:, QUERY] >= best)

    @functools.cached_property
    def peaks(self) -> np.ndarray:
        """[T] the best score in each sample."""
        return np.array([scores.max() for *_, scores in self._seen(self.footage.whole)])

    @functools.cached_property
    def typical(self) -> float:
        return max(float(np.sort(self.peaks)[-_CROPS:].mean()), 1e-9)

    def glimpses(self) -> Track:
        """Returns the best box of each of the best few samples; of fewer, if it is seen briefly."""
        rows, best_few = [], np.argsort(-self.peaks)[:_CROPS]
        for sample in sorted(best_few[self.peaks[best_few] >= _SURE * self.peaks.max()].tolist()):
            [(patches, logits, scores)] = self._seen(range(sample, sample + 1))
            best = scores.argmax()
            rows.append((sample, patches.sized()[best], 1.0, logits[best]))
        return Track(*map(list, zip(*rows, strict=True)))

    def detected(self, track: Track, texts: Sequence[str]) -> np.ndarray:
        """Returns the detector's mean logit for each text, on a few boxes from along the track."""
        queries, logits = self.detector.queries(texts), []
        for sample, box in ((track.samples[n], track.boxes_cxcywh[n]) for n in clearest(track)):
            [patches] = self.footage.samples[sample : sample + 1]
            logits.append(patches.logits(queries)[patches.index_of(box)])
        return np.mean(logits, 0)

    def tracks(self, samples: range) -> list[Track]:
        """Returns them strongest first."""
        threshold = self.typical * (_POSSIBLE if self.claims is None else _SURE)
        seconds = self.footage.seconds[samples.start : samples.stop]
        found = tracking.link_detections(
            _detections(time, patches, logits, scores / threshold)
            for time, (patches, logits, scores) in zip(seconds, self._seen(samples), strict=True)
        )
        for track in found:
            track.samples = [samples.start + sample for sample in track.samples]
        return sorted(found, key=lambda track: -sum(track.relative_scores))

    def crops(self, track: Track) -> np.ndarray:
        """Returns the scorer's embeddings of a few boxes from along the track."""
        rows = [(track.samples[n], track.boxes_cxcywh[n]) for n in clearest(track)]
        made = {(sample, box.tobytes()): self.footage.crop(sample, box) for sample, box in rows}
        self.cropped.update(made)
        return np.stack(list(made.values()))

    def likeness(self, crops: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """Returns the scorer's mean logit for each text."""
        assert self.footage.scorer
        return np.array([self.footage.scorer.logits(crops, said).mean() for said in texts])


def compete(
    footage: VideoFeatures, detector: Detector, mentions: Sequence[Mention]
) -> list[Search]:
    """Returns searches that share the patches out between them."""
    searches = [Search(footage, detector, mention) for mention in mentions]
    claims = DiskBackedList(
        np.max([search.logits(patches, QUERY) for search in searches], 0)
        for patches in footage.samples.read()
    )
    return [dataclasses.replace(search, claims=claims) for search in searches]


def clearest(track: Track) -> list[int]:
    """Returns the strongest row of each of a few parts of a track."""
    strengths = np.array(track.relative_scores)
    parts = np.array_split(np.arange(len(strengths)), min(_CROPS, len(strengths)))
    return [int(part[strengths[part].argmax()]) for part in parts]


def _detections(
    seconds: float, patches: Patches, logits: np.ndarray, strengths: np.ndarray
) -> tracking.Detections:
    order = np.argsort(-strengths)[:_MOST_DETECTIONS]
    order = order[strengths[order] > _WEAKEST]
    order = order[
        boxes.non_maximum_suppression(
            boxes.to_xyxy(patches.boxes_cxcywh[order]), _OVERLAP, len(order)
        )
    ]
    looks = patches.keys[order] / np.linalg.norm(patches.keys[order], axis=1, keepdims=True)
    found = patches.sized()[order], strengths[order], looks, logits[order]
    return tracking.Detections(seconds, *found)
