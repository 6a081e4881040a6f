"""Detects and tracks the objects that one phrase may refer to."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.language.parser import Mention
from omnistvg_jax.models.zero_shot import tracking
from omnistvg_jax.models.zero_shot.thresholds import THRESHOLDS
from omnistvg_jax.models.zero_shot.tracking import Detections, Track
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.ops import boxes
from omnistvg_jax.pretrained.detector import Detector, Patches

PROMPT = "a photo of a "
# The columns of a detection's logits: three of the `Mention`'s texts, and the word "person".
PROMPT_NAMES = "noun", "query", "description", "person"
QUERY = PROMPT_NAMES.index("query")
_GENERIC_NOUNS = "person", "animal", "vehicle", "object"  # For "the one on the left".


@dataclasses.dataclass(frozen=True)
class PhraseDetections:
    """The detector's and the scorer's outputs for one phrase in one video."""

    video: VideoFeatures
    detector: Detector
    mention: Mention
    # Each patch's best logit over all the phrases, since a patch counts for its best phrase only.
    # It is None in subject mode, where a patch counts if any of the four prompts detects it.
    best_logits: DiskBackedList[np.ndarray] | None = None
    # The scorer's embeddings of the detections that have been cropped, by (timestep, patch).
    crops: dict[tuple[int, int], np.ndarray] = dataclasses.field(default_factory=dict)
    # The tracks of the spans that had a close look. For each of their detections, by (timestep,
    # patch), `followers` has the same object's from that frame up to its next sampled one.
    relinked: dict[range, list[Track]] = dataclasses.field(default_factory=dict)
    followers: dict[tuple[int, int], Detections] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _text_embeddings(self) -> list[np.ndarray]:
        mention = self.mention
        names = [[mention.noun], [mention.query]] if mention.noun else [_GENERIC_NOUNS] * 2
        groups = *names, [mention.description], ["person"]
        return [self.detector.embed_texts([PROMPT + text for text in group]) for group in groups]

    def logits(self, patches: Patches) -> np.ndarray:
        """Returns [P, prompts]."""
        return np.stack([patches.logits(texts).max(1) for texts in self._text_embeddings], 1)

    def query_logits(self, patches: Patches) -> np.ndarray:
        """Returns the column `QUERY` of `logits`, without computing the others."""
        return patches.logits(self._text_embeddings[QUERY]).max(1)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Maps logits [P, prompts] to detection scores [P]."""
        if self.best_logits is None:  # People count too, since "red shirt" often refers to one.
            return expit((logits - [0, 0, 0, THRESHOLDS.person_penalty]).max(1))
        return expit(logits[:, QUERY])

    @functools.cached_property
    def frame_scores(self) -> np.ndarray:
        """[T] the best detection score in each sampled frame."""
        return np.array([self._detect(n).scores.max() for n in self.video.all_timesteps])

    @functools.cached_property
    def peak_score(self) -> float:
        """The scale of this phrase's thresholds, since scores vary widely between nouns."""
        return max(float(np.sort(self.frame_scores)[-THRESHOLDS.boxes_per_track :].mean()), 1e-9)

    def best_detections(self) -> Detections:
        """Returns the best detection in each of the few frames with the highest scores."""
        scores = self.frame_scores
        timesteps = np.argsort(-scores)[: THRESHOLDS.boxes_per_track]
        timesteps = np.sort(timesteps[scores[timesteps] >= THRESHOLDS.start_score * scores.max()])
        return tracking.concatenate(map(self.best_in, timesteps))

    def best_in(self, timestep: int) -> Detections:
        found = self._detect(timestep)
        return found[[found.scores.argmax()]]

    def tracks(self, timesteps: range) -> list[Track]:
        """Returns the tracks within those frames, by decreasing total score."""
        tracks = self.relinked.get(timesteps)
        tracks = tracks or tracking.link_detections(map(self._tracker_input, timesteps))
        return sorted(tracks, key=lambda track: -track.scores.sum())

    def in_frame(self, timestep: int) -> Detections:
        """Returns a frame's candidates, with scores like those of a track."""
        return self._tracker_input(timestep)[1]

    def continued(self, track: Track, timesteps: range) -> Track:
        """Extends a track at both ends, for as long as a faint detection overlaps its last box."""
        parts, patience = [track], THRESHOLDS.missed_seconds * self.video.timesteps_per_second
        for end, stop in (0, timesteps.start - 1), (-1, timesteps.stop):
            last = track[[end]]
            for timestep in range(last.timesteps[0], stop, 1 if end else -1)[1:]:
                if abs(timestep - last.timesteps[0]) > patience:
                    break
                found = self._detect(timestep)
                ious = boxes.iou(*map(boxes.to_xyxy, (found.boxes_cxcywh, last.boxes_cxcywh)))
                scores = found.scores / self.peak_score * (ious >= THRESHOLDS.continued_iou)
                if scores.max() >= THRESHOLDS.faint_score / 2:
                    relative = scores / THRESHOLDS.start_score
                    last = dataclasses.replace(found, scores=relative)[[scores.argmax()]]
                    parts.append(last)
        extended = tracking.concatenate(parts)
        return extended[extended.timesteps.argsort()]

    def replace_tracks(self, timesteps: range, tracks: Sequence[Track]) -> None:
        """Takes tracks whose `timesteps` are frame numbers, not all of which were sampled."""
        self.relinked[timesteps], frame_ids = [], self.video.frame_ids
        for track in tracks:
            if len(rows := np.flatnonzero(np.isin(track.timesteps, frame_ids))):
                steps = frame_ids.searchsorted(track.timesteps[rows])
                self.relinked[timesteps].append(
                    kept := dataclasses.replace(track[rows], timesteps=steps)
                )
                parts = np.split(np.arange(len(track)), rows[1:])
                self.followers.update(zip(kept.ids(), map(track.__getitem__, parts), strict=True))

    def by_frame(self, track: Track) -> Detections:
        """Returns all that was detected of a track's object, with frame numbers for `timesteps`."""
        own = dataclasses.replace(track, timesteps=self.video.frame_ids[track.timesteps])
        rows = tracking.concatenate([own, *filter(None, map(self.followers.get, track.ids()))])
        return rows[np.unique(rows.timesteps, return_index=True)[1]]

    def detector_logits(self, track: Track, texts: Sequence[str]) -> np.ndarray:
        """Returns the detector's mean logit for each text, over the track's key frames."""
        embeddings = self.detector.embed_texts(texts)
        rows = [self.patches(n).logits(embeddings)[patch] for n, patch in key_frames(track).ids()]
        return np.mean(rows, 0)

    def embed_crops(self, track: Track) -> np.ndarray:
        """Returns the scorer's embeddings of the track's boxes in its key frames."""
        embeddings = self.video.crop_embeddings(detections := key_frames(track))
        self.crops.update(zip(detections.ids(), embeddings, strict=True))
        return embeddings

    def scorer_logits(self, crops: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        """Returns the scorer's mean logit for each text, over the embeddings of some crops."""
        assert self.video.scorer
        return np.array([self.video.scorer.logits(crops, text).mean() for text in texts])

    def patches(self, timestep: int) -> Patches:
        return self.video.per_frame[timestep : timestep + 1][0]

    def _best_logits(self, timestep: int) -> np.ndarray | None:
        return None if self.best_logits is None else self.best_logits[timestep : timestep + 1][0]

    def _detect(self, timestep: int) -> Detections:
        return self._all_patches(self.patches(timestep), timestep, self._best_logits(timestep))

    def _all_patches(self, patches: Patches, time: int, best: np.ndarray | None) -> Detections:
        scores = self.scores(logits := self.logits(patches))
        if self.best_logits is not None:
            scores *= logits[:, QUERY] >= best
        ids = np.full(len(scores), time), np.arange(len(scores))
        return Detections(*ids, patches.boxes_cxcywh, scores, logits)

    def candidates(
        self, patches: Patches, time: int, best: np.ndarray | None
    ) -> tuple[Detections, np.ndarray]:
        """Returns the detections that may be linked, with their unit embeddings [N, D].

        It makes a frame's scores relative, thresholds them and applies non-maximum suppression.
        `best` is that frame's part of `best_logits`.
        """
        found = self._all_patches(patches, time, best)
        start = (
            THRESHOLDS.subject_start_score if self.best_logits is None else THRESHOLDS.start_score
        )
        found = dataclasses.replace(found, scores=found.scores / (start * self.peak_score))
        found = found[np.argsort(-found.scores)[: THRESHOLDS.max_detections]]
        found = found[found.scores > THRESHOLDS.continue_score]
        xyxy = boxes.to_xyxy(found.boxes_cxcywh)
        found = found[boxes.non_maximum_suppression(xyxy, THRESHOLDS.nms_iou, len(found))]
        keys = patches.keys[found.patches]
        return found, keys / np.linalg.norm(keys, axis=1, keepdims=True)

    def _tracker_input(self, timestep: int) -> tuple[float, Detections, np.ndarray]:
        candidates = self.candidates(self.patches(timestep), timestep, self._best_logits(timestep))
        return self.video.seconds[timestep], *candidates


def detect_jointly(
    video: VideoFeatures, detector: Detector, mentions: Sequence[Mention]
) -> list[PhraseDetections]:
    """Returns each mention's detections, where a patch belongs to the mention that it fits best."""
    phrases = [PhraseDetections(video, detector, mention) for mention in mentions]
    best_logits = DiskBackedList(
        np.max([phrase.query_logits(patches) for phrase in phrases], 0)
        for patches in video.per_frame.read()
    )
    return [dataclasses.replace(phrase, best_logits=best_logits) for phrase in phrases]


def key_frames(track: Track) -> Track:
    """Splits a track into a few equal parts, and returns the best detection of each."""
    parts = np.array_split(np.arange(len(track)), min(THRESHOLDS.boxes_per_track, len(track)))
    return track[[part[track.scores[part].argmax()] for part in parts]]
