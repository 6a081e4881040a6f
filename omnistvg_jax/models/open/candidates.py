"""The candidate tubes and frozen features for one sentence and video, and their stored form."""

import dataclasses
import json
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from scipy.special import logit

from omnistvg_jax.core import storage
from omnistvg_jax.formats.grounding import FrameOccurrence
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.media.shots import ShotBoundaries
from omnistvg_jax.models.zero_shot.timeline import Timeline

# Version 2 adds `verdict` and `close_boxes`. Candidates without them are stored as version 1, which
# has no number in it.
FORMAT_VERSION = 2
_LEAST_CHANCE = 4e-5  # It keeps the log odds finite, and rounds to 0 in a score of four decimals.
# The columns of `tube_features` and `frame_features`. Trained weights depend on their order.
TUBE_FEATURES = (
    *("noun", "query", "description", "person", "size", "coverage", "rank", "ordinal", "motion"),
    *("left", "right", "top", "bottom", "front", "back", "big", "small", "middle"),
    *("relation", "with", "crop_noun", "crop_query", "crop_description", "cropped"),
)
FRAME_FEATURES = "in_occurrence", "all_in_view", "any_in_view", "action"
# The fields that have another key in the stored format.
_STORED_KEYS = {
    "timesteps": "samples",
    "present_phrases": "sought",
    "row_splits": "edges",
    "tube_phrases": "owners",
    "choice_logits": "worth",
    "tube_features": "tube_evidence",
    "frame_features": "frame_evidence",
    "word_phrases": "owned",
}


class EngineVerdict(NamedTuple):
    """What an engine with a verifier says of the sentence in the candidates' span."""

    chance: float
    weakest: str  # The part of the sentence that is most in doubt.
    open_ends: tuple[bool, bool]  # As in `FrameOccurrence`.
    # What it said first, if it stopped checking at a threshold above the default. It is not stored.
    first: "EngineVerdict | None" = None

    @property
    def logit(self) -> float:
        return float(logit(np.clip(self.chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE)))


class CloseBoxes(NamedTuple):
    """The K boxes of the selected tubes, in the sampled frames and in those of the close look."""

    tubes: np.ndarray  # [K] each box's tube
    frames: np.ndarray  # [K] its frame number
    boxes_cxcywh: np.ndarray  # [K, 4]
    scores: np.ndarray  # [K] as in `Detections`


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The input of `:open`: the tubes that the engine selected, and the best that it rejected.

    Axes: T sampled frames, Q tubes, R the boxes of all tubes concatenated, M phrases, L words.

    If the engine's verifier rejects the sentence, the span and the selected tubes are those of
    the best rejected occurrence, and `verdict` holds its low chance.
    """

    caption: str
    fps: float
    timeline: Timeline
    subject: bool  # Whether only one tube, for the first phrase, was asked for.
    phrases: tuple[Phrase, ...]
    present_phrases: tuple[int, ...]  # The indices of those that the engine found.
    span: range  # The sampled frames of the engine's best occurrence. It may be empty.
    notes: tuple[str, ...]

    row_splits: np.ndarray  # [Q + 1] each tube's first row, and then R
    timesteps: np.ndarray  # [R] each box's sampled frame
    boxes_cxcywh: np.ndarray  # [R, 4]
    keys: np.ndarray  # [R, D] float16, as in the detector's `Patches`
    offsets: np.ndarray  # [R] as in the detector's `Patches`
    tube_phrases: np.ndarray  # [Q] the phrase for which the engine selected the tube, or -1
    scores: np.ndarray  # [Q] the engine's score of a selected tube
    choice_logits: np.ndarray  # [Q, M] in subject mode, highest for the selected tube
    tube_features: np.ndarray  # [Q, M, TUBE_FEATURES]
    scenes: np.ndarray  # [T, D] float16, the scorer's frame embeddings; zeros for a single image
    frame_features: np.ndarray  # [T, FRAME_FEATURES]
    words: np.ndarray  # [L, D] float16, the detector's word embeddings
    word_phrases: np.ndarray  # [L] the phrase that holds the word, or -1

    # Only an engine with a verifier gives these two.
    verdict: EngineVerdict | None = None
    close_boxes: CloseBoxes | None = None
    # The engine's other occurrences, with their sampled frames. They are not stored.
    other_occurrences: tuple[tuple[range, FrameOccurrence], ...] = ()

    def __len__(self) -> int:
        return len(self.timeline.frame_ids)

    def rows_in(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows whose boxes lie in those sampled frames, and each row's tube."""
        rows = np.flatnonzero((self.timesteps >= span.start) & (self.timesteps < span.stop))
        return rows, self.row_splits.searchsorted(rows, "right") - 1

    def to_bytes(self) -> bytes:
        """Returns a safetensors file, in which the tensor "about" holds the rest as JSON."""
        fields = {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}
        fields |= vars(self.timeline) | self.timeline.breaks._asdict()
        fields["phrases"] = list(map(vars, self.phrases))
        fields["span"] = self.span.start, self.span.stop
        del fields["timeline"], fields["breaks"], fields["other_occurrences"]
        del fields["verdict"], fields["close_boxes"]
        if self.verdict:
            verdict = self.verdict._asdict()
            del verdict["first"]
            fields |= {"format_version": FORMAT_VERSION, "verdict": verdict}
        if self.close_boxes:
            fields |= {f"close_{name}": x for name, x in self.close_boxes._asdict().items()}
        arrays = {name: x for name, x in fields.items() if isinstance(x, np.ndarray)}
        rest = json.dumps({name: x for name, x in fields.items() if name not in arrays})
        arrays["about"] = np.frombuffer(rest.encode(), np.uint8)
        return safetensors.numpy.save({n: np.ascontiguousarray(x) for n, x in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        fields: dict[str, Any] = safetensors.numpy.load(content)
        fields |= json.loads(fields.pop("about").tobytes())
        fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
        pop = fields.pop
        storage.check_version(pop("format_version", FORMAT_VERSION), FORMAT_VERSION, "A candidate")
        if verdict := pop("verdict", None):
            fields["verdict"] = EngineVerdict(**verdict | {"open_ends": (*verdict["open_ends"],)})
        if "close_tubes" in fields:
            fields["close_boxes"] = CloseBoxes(*(pop(f"close_{n}") for n in CloseBoxes._fields))
        breaks = ShotBoundaries(pop("jumps"), pop("cuts"))
        return cls(
            timeline=Timeline(pop("frame_ids"), pop("num_frames"), pop("size"), breaks),
            phrases=tuple(Phrase(**phrase) for phrase in pop("phrases")),
            span=range(*pop("span")),
            **{name: pop(key) for name, key in _STORED_KEYS.items()},
            **fields,
        )
