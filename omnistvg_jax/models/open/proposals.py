"""Runs the zero-shot engine on a sentence, and packs its tracks and features as `Candidates`."""

import dataclasses
import functools
import threading
from typing import Any

import numpy as np

from omnistvg_jax.core import limits
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.recipe import CandidateDataConfig
from omnistvg_jax.language import phrases
from omnistvg_jax.language.words import split_words
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open import candidate_tracks, verdicts
from omnistvg_jax.models.open.candidates import FORMAT_VERSION, TUBE_FEATURES, Candidates
from omnistvg_jax.models.preprocessing import Preprocessor
from omnistvg_jax.models.zero_shot import checks, spans, track_features, tracking, weights
from omnistvg_jax.models.zero_shot.detection import PROMPT, PhraseDetections
from omnistvg_jax.models.zero_shot.engine import ZeroShot, check_mentions
from omnistvg_jax.models.zero_shot.occurrences import OccurrenceSearch, TrackedOccurrence
from omnistvg_jax.models.zero_shot.tracking import Detections, Track
from omnistvg_jax.models.zero_shot.verification import VerifiedSearch
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.models.zero_shot.weights import TrackFeatures
from omnistvg_jax.pretrained import detector, hub, scorer, verifier
from omnistvg_jax.pretrained.detector import Patches

_SUBJECT_MARGIN = 1e-3  # In logits. It keeps the engine's subject ahead of the other tubes.


class Proposer(Preprocessor):
    """Makes candidates. The frozen models are loaded on first use."""

    def __init__(self, data: CandidateDataConfig, devices: Devices | None = None) -> None:
        self._data, self._devices, self._loading = data, devices, threading.Lock()

    @functools.cached_property
    def engine(self) -> ZeroShot:
        data, devices = self._data, self._devices
        models = detector.Detector(data.detector, devices), scorer.Scorer(data.scorer, devices)
        return ZeroShot(data.fps, *models, verifier.load(data.verifier))

    def identity(self) -> object:
        """Returns all that the candidates depend on, besides the video and the sentence."""
        data = self._data
        models = [hub.identity(source, dated=False) for source in (data.detector, data.scorer)]
        tables = dict(weights.tables())
        detailed = tables.pop(weights.DETAILED)
        identity = [models, tables, data.fps, data.candidates]
        if data.verifier != verifier.NONE:
            identity += [
                hub.identity(data.verifier, dated=False),
                checks.tables(),
                detailed,
                FORMAT_VERSION,
            ]
        return identity

    def check_sentence(self, sentence: str, options: DecodeOptions) -> None:
        check_mentions(sentence, options)
        num_words = len(phrases.strip_brackets(sentence).split())
        limits.check(num_words, limits.WORDS, "The sentence has {} words")

    def encode_video(self, video: Video, max_frames: int) -> VideoFeatures:
        with self._loading:  # Several threads may encode videos, and they share one engine.
            engine = self.engine
        return engine.encode_video(video, max_frames)

    def build_query(self, video: Any, sentence: str, options: DecodeOptions) -> Candidates:
        search = self.engine.search(video, sentence, options)
        # Runs from 0.1.0, which have no verifier, learned to correct tracks with no close look.
        search = dataclasses.replace(search, looks_closer=isinstance(search, VerifiedSearch))
        (occurrences, verdict), parsed = verdicts.run(search), search.sentence
        best = occurrences[0] if occurrences else None
        tracks = candidate_tracks.collect(search, best, self._data.candidates)
        patches = _gather_patches(video, detections := tracking.concatenate(tracks))
        best_tracks = best.tracks if best else {}
        selected = [(index, one.score) for index, scored in best_tracks.items() for one in scored]
        tube_phrases, scores = np.transpose(selected + [(-1, 0.0)] * (len(tracks) - len(selected)))
        targets = search.phrases[: 1 if options.subject else None]
        features = [_tube_features(search, n, tracks, patches) for n in range(len(targets))]
        logits = np.stack([_choice_logits(of_phrase) for of_phrase in features], 1)
        if options.subject and selected:
            logits[0, 0] = max(logits[0, 0], logits[1:, 0].max(initial=-np.inf) + _SUBJECT_MARGIN)
        columns = [[f.get(name, np.zeros(len(tracks))) for name in TUBE_FEATURES] for f in features]
        words = [PROMPT + word.lower() for word in split_words(parsed.caption)]
        # With a verdict, the notes depend on the corrected chance, so decoding writes them.
        notes = search.missing_object_notes(()) if options.subject and not verdict else ()
        return Candidates(
            caption=parsed.caption,
            fps=video.video.fps,
            timeline=video.timeline,
            subject=options.subject,
            phrases=tuple(target.mention.phrase for target in targets),
            present_phrases=tuple(best_tracks),
            span=best.timesteps if best else range(0),
            notes=(str(parsed), *notes),
            row_splits=np.cumsum([0, *map(len, tracks)]),
            timesteps=detections.timesteps,
            boxes_cxcywh=detections.boxes_cxcywh,
            keys=patches.keys.astype(np.float16),
            offsets=patches.offsets,
            tube_phrases=tube_phrases.astype(np.int32),
            scores=scores,
            choice_logits=logits,
            tube_features=np.array(columns, np.float32).transpose(2, 0, 1),
            scenes=_frame_embeddings(video),
            frame_features=_frame_features(search, targets, occurrences),
            words=targets[0].detector.embed_texts(words).astype(np.float16),
            word_phrases=_word_phrases(sentence, search, len(words)),
            verdict=verdict,
            close_boxes=verdicts.close_boxes(search, best) if verdict and best else None,
            other_occurrences=tuple((one.timesteps, one.occurrence) for one in occurrences[1:]),
        )


def _gather_patches(video: VideoFeatures, detections: Detections) -> Patches:
    """Returns the patch of each detection, reading each frame's patches once."""
    parts = [
        [column[detections.patches[detections.timesteps == timestep]] for column in patches]
        for timestep, patches in enumerate(video.per_frame.read())
    ]
    order = detections.timesteps.argsort(kind="stable").argsort()
    return Patches(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))


def _tube_features(
    search: OccurrenceSearch, index: int, tracks: list[Track], patches: Patches
) -> TrackFeatures:
    """Returns all tracks' features for one phrase, from the crops that the engine has made."""
    phrase, timesteps = search.phrases[index], search.video.all_timesteps
    track_logits = np.split(phrase.logits(patches), np.cumsum(list(map(len, tracks)))[:-1])
    rescored = [
        dataclasses.replace(track, scores=phrase.scores(logits).clip(min=1e-9), logits=logits)
        for track, logits in zip(tracks, track_logits, strict=True)
    ]
    reference = search.reference(index, timesteps)
    features = track_features.box_features(phrase, rescored, timesteps, reference)
    known = {key: crop for other in search.phrases for key, crop in other.crops.items()}
    crops = [[known[key] for key in track.ids() if key in known] for track in tracks]
    if (is_cropped := np.array(list(map(bool, crops)))).any():
        cropped = track_features.crop_features(phrase, map(np.stack, filter(None, crops)))
        worst = weights.logits("choice", cropped).argmin()  # Tracks with no crop get its values.
        for name, values in cropped.items():
            features[name] = np.full(len(tracks), values[worst])
            features[name][is_cropped] = values
    return features | {"cropped": is_cropped}


def _choice_logits(features: TrackFeatures) -> np.ndarray:
    """Returns each track's log odds against no track being right."""
    table = weights.tables()["choice"]
    return (weights.logits("choice", features, only=table) - table["none"]).astype(np.float32)


def _frame_embeddings(video: VideoFeatures) -> np.ndarray:
    assert video.scorer
    if len(video.all_timesteps) == 1:  # A single image has no span to find.
        return np.zeros((1, video.scorer.width), np.float16)
    return np.array([frame.astype(np.float16) for frame in video.frame_embeddings.read()])


def _frame_features(
    search: OccurrenceSearch, targets: list[PhraseDetections], occurrences: list[TrackedOccurrence]
) -> np.ndarray:
    timesteps, visible = search.video.all_timesteps, spans.visibility(targets)
    in_occurrence = np.isin(
        timesteps, [n for occurrence in occurrences for n in occurrence.timesteps]
    )
    action = search.action_logits(timesteps) if len(timesteps) > 1 else np.zeros(1)
    columns = in_occurrence, visible.min(1), visible.max(1), action - action.mean()
    return np.stack(columns, 1).astype(np.float32)


def _word_phrases(sentence: str, search: OccurrenceSearch, num_words: int) -> np.ndarray:
    tokens = {chunk.phrase: chunk.tokens for chunk in phrases.noun_chunks(sentence)}
    indices = {}
    for index, mention in enumerate(search.sentence.mentions):
        for member in mention.phrase, *tokens.get(mention.phrase, ()):
            indices[member.position] = index
    return np.array([indices.get(word, -1) for word in range(num_words)], np.int32)
