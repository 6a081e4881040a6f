"""Puts a sentence to the zero-shot engine, and keeps what a model needs to correct its answer."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.recipe import CandidateDataConfig
from omnistvg_jax.language import phrases
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open import pool
from omnistvg_jax.models.open.candidates import TUBE_EVIDENCE, Candidates
from omnistvg_jax.models.preprocessing import Preprocessor
from omnistvg_jax.models.zero_shot import engine, evidence, spans, weights
from omnistvg_jax.models.zero_shot.engine import Finding, Inquiry, ZeroShot
from omnistvg_jax.models.zero_shot.evidence import Evidence
from omnistvg_jax.models.zero_shot.search import PROMPT, Search
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops.tracking import Track
from omnistvg_jax.pretrained import detector, hub, scorer
from omnistvg_jax.pretrained.detector import Patches

_LEAD = 1e-3  # By which the engine's subject stays ahead.


def check(sentence: str, wanted: DecodeOptions) -> None:
    engine.check(sentence, wanted)
    limits.check(
        len(phrases.strip_brackets(sentence).split()), limits.WORDS, "The sentence has {} words"
    )


class Proposer(Preprocessor):
    """It loads the frozen models when it first needs them, on the default device of that moment."""

    def __init__(self, data: CandidateDataConfig) -> None:
        self._data = data

    @functools.cached_property
    def engine(self) -> ZeroShot:
        data = self._data
        return ZeroShot(data.fps, detector.Detector(data.detector), scorer.Scorer(data.scorer))

    def identity(self) -> object:
        """Changes with all that shapes the candidates, besides the video and the sentence."""
        data = self._data
        models = [hub.identity(source, dated=False) for source in (data.detector, data.scorer)]
        return [models, weights.tables(), data.fps, data.candidates]

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        check(sentence, options)

    def encode_video(self, video: Video, most: int) -> VideoFeatures:
        return self.engine.encode_video(video, most)

    def build_query(self, footage: Any, sentence: str, wanted: DecodeOptions) -> Candidates:
        inquiry = self.engine.inquire(footage, sentence, wanted)
        findings, reading = inquiry.findings(), inquiry.reading
        best = findings[0] if findings else None
        tracks = pool.gather(inquiry, best, self._data.candidates)
        edges = np.cumsum([0, *(len(track.samples) for track in tracks)])
        rows = _rows(footage, tracks)
        chosen = [(n, one.score) for n, own in (best.chosen if best else {}).items() for one in own]
        owners, scores = np.transpose(chosen + [(-1, 0.0)] * (len(tracks) - len(chosen)))
        searches = inquiry.searches[: 1 if wanted.subject else None]
        clues = [_evidence(inquiry, n, tracks, rows) for n in range(len(searches))]
        worth = np.stack([_worth(own) for own in clues], 1)
        if wanted.subject and chosen:
            worth[0, 0] = max(worth[0, 0], worth[1:, 0].max(initial=-np.inf) + _LEAD)
        columns = [
            [own.get(name, np.zeros(len(tracks))) for name in TUBE_EVIDENCE] for own in clues
        ]
        words = [PROMPT + word.lower() for word in split_words(reading.caption)]
        doubts = inquiry.shortfalls(()) if wanted.subject else ()
        return Candidates(
            caption=reading.caption,
            fps=footage.video.fps,
            timeline=footage.timeline,
            subject=wanted.subject,
            phrases=tuple(search.mention.phrase for search in searches),
            sought=tuple(best.chosen if best else ()),
            span=best.samples if best else range(0),
            notes=(str(reading), *doubts),
            edges=edges,
            samples=np.concatenate([track.samples for track in tracks]),
            boxes_cxcywh=rows.boxes_cxcywh,
            keys=rows.keys.astype(np.float16),
            offsets=rows.offsets,
            owners=owners.astype(np.int32),
            scores=scores,
            worth=worth,
            tube_evidence=np.array(columns, np.float32).transpose(2, 0, 1),
            scenes=_scenes(footage),
            frame_evidence=_frame_evidence(inquiry, searches, findings),
            words=searches[0].detector.queries(words).astype(np.float16),
            owned=_owned(sentence, inquiry, len(words)),
            others=tuple((one.samples, one.occurrence) for one in findings[1:]),
        )


def _rows(footage: VideoFeatures, tracks: list[Track]) -> Patches:
    """Returns the patch behind each box, of one track after another."""
    found = [row for t in tracks for row in zip(t.samples, t.boxes_cxcywh, strict=True)]
    by_sample, keys, offsets = collections.defaultdict(list), {}, {}
    for row, (sample, _) in enumerate(found):
        by_sample[sample].append(row)
    for sample, patches in enumerate(footage.samples.read()):
        for row in by_sample[sample]:
            patch = patches.index_of(found[row][1])
            keys[row], offsets[row] = patches.keys[patch].copy(), patches.offsets[patch]
    ordered = [(keys[row], offsets[row], box) for row, (_, box) in enumerate(found)]
    return Patches(*map(np.array, zip(*ordered, strict=True)))


def _evidence(inquiry: Inquiry, index: int, tracks: list[Track], rows: Patches) -> Evidence:
    """Weighs every tube for one phrase, whichever search found it. Nothing more is cropped."""
    search, whole = inquiry.searches[index], inquiry.footage.whole
    logits = search.all_logits(rows)
    ends = np.cumsum([len(track.samples) for track in tracks])[:-1]
    parts = (np.split(x, ends) for x in (search.scores(logits).clip(min=1e-9), logits))
    own = [
        Track(track.samples, track.boxes_cxcywh, list(strengths), list(its_logits))
        for track, strengths, its_logits in zip(tracks, *parts, strict=True)
    ]
    found = evidence.of_tracks(search, own, whole, inquiry.landmark(index, whole))
    made = {key: crop for each in inquiry.searches for key, crop in each.cropped.items()}
    crops = [[made[key] for key in track.detection_ids() if key in made] for track in tracks]
    if (cropped := np.array(list(map(bool, crops)))).any():
        likeness = evidence.of_embeddings(search, [np.stack(own) for own in crops if own])
        least = weights.worth("choice", likeness).argmin()  # It stands in for the others.
        for name, values in likeness.items():
            found[name] = np.full(len(tracks), values[least])
            found[name][cropped] = values
    return found | {"cropped": cropped}


def _worth(found: Evidence) -> np.ndarray:
    weighed = {name: values for name, values in found.items() if name != "cropped"}
    return (weights.worth("choice", weighed) - weights.tables()["choice"]["none"]).astype("f")


def _scenes(footage: VideoFeatures) -> np.ndarray:
    """A photograph has no span to find, so the scorer is spared it."""
    assert footage.scorer
    if len(footage.whole) == 1:
        return np.zeros((1, footage.scorer.width), np.float16)
    return np.array([scene.astype(np.float16) for scene in footage.embeddings.read()])


def _frame_evidence(inquiry: Inquiry, searches: list[Search], found: list[Finding]) -> np.ndarray:
    whole = inquiry.footage.whole
    anywhere, action, seen = np.zeros(len(whole)), np.zeros(len(whole)), spans.visible(searches)
    for finding in found:
        anywhere[finding.samples] = 1
    if len(whole) > 1:
        action = (likeness := inquiry.likeness(whole)) - likeness.mean()
    return np.stack([anywhere, seen.min(1), seen.max(1), action], 1).astype(np.float32)


def _owned(sentence: str, inquiry: Inquiry, words: int) -> np.ndarray:
    def members() -> Iterator[tuple[int, int]]:
        chunks = {chunk.phrase: chunk.tokens for chunk in phrases.noun_chunks(sentence)}
        for index, mention in enumerate(inquiry.reading.mentions):
            yield mention.phrase.position, index
            yield from ((token.position, index) for token in chunks.get(mention.phrase, ()))

    owners = dict(members())
    return np.array([owners.get(word, -1) for word in range(words)], np.int32)
