"""What the frozen models offer for one sentence about one video, and how that is stored."""

import dataclasses
import json
from typing import Any, Self

import numpy as np
import safetensors.numpy

from omnistvg_jax.formats.grounding import Occurrence
from omnistvg_jax.language.phrases import Phrase
from omnistvg_jax.media.shots import ShotBoundaries
from omnistvg_jax.models.zero_shot.timeline import Timeline

# The columns of the evidence. Trained weights depend on their order.
TUBE_EVIDENCE = (
    *("noun", "query", "description", "person", "size", "coverage", "rank", "ordinal", "motion"),
    *("left", "right", "top", "bottom", "front", "back", "big", "small", "middle"),
    *("relation", "with", "crop_noun", "crop_query", "crop_description", "cropped"),
)
FRAME_EVIDENCE = "found", "all_in_view", "any_in_view", "action"


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The question for `:open`: the engine's answer, among the tubes that it passed over.

    Axes: T samples, Q tubes, R the boxes of one tube after another, M phrases, L words.
    """

    caption: str
    fps: float
    timeline: Timeline
    subject: bool  # Whether only the first phrase was sought, and one tube for it.
    phrases: tuple[Phrase, ...]
    sought: tuple[int, ...]  # Those of them that the engine took to be there.
    span: range  # The samples of the engine's best occurrence. It may be empty.
    notes: tuple[str, ...]

    edges: np.ndarray  # [Q + 1] each tube's first row
    samples: np.ndarray  # [R]
    boxes_cxcywh: np.ndarray  # [R, 4]
    keys: np.ndarray  # [R, D] float16; with the offsets, they give the detector's logits
    offsets: np.ndarray  # [R]
    owners: np.ndarray  # [Q] the phrase for which the engine chose the tube, or -1
    scores: np.ndarray  # [Q] the score that it gave it then
    worth: np.ndarray  # [Q, M] in log odds; what it chose for a subject is worth the most
    tube_evidence: np.ndarray  # [Q, M, TUBE_EVIDENCE]
    scenes: np.ndarray  # [T, S] float16, the scorer's embeddings; zeros for a photograph
    frame_evidence: np.ndarray  # [T, FRAME_EVIDENCE]
    words: np.ndarray  # [L, D] float16, the detector's embedding of each
    owned: np.ndarray  # [L] the phrase that holds the word, or -1

    # The engine's lesser occurrences, with their samples. As in predictions, they are not stored.
    others: tuple[tuple[range, Occurrence], ...] = ()

    def __len__(self) -> int:
        return len(self.timeline.frame_ids)

    def rows(self, tube: int, part: range) -> slice:
        """Returns the rows that a tube has in those samples."""
        first, end = self.edges[tube : tube + 2]
        return slice(*first + self.samples[first:end].searchsorted([part.start, part.stop]))

    def seen(self, part: range) -> np.ndarray:
        """Returns the tubes that have a box in those samples."""
        rows = np.flatnonzero((self.samples >= part.start) & (self.samples < part.stop))
        return np.unique(self.edges.searchsorted(rows, "right") - 1)

    def to_bytes(self) -> bytes:
        timeline = self.timeline
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        arrays |= {"frame_ids": timeline.frame_ids, **timeline.breaks._asdict()}
        about = {name: getattr(self, name) for name in ("caption", "fps", "subject")}
        about |= {"sought": self.sought, "notes": self.notes, "size": timeline.size}
        about |= {"phrases": list(map(vars, self.phrases)), "num_frames": timeline.num_frames}
        about |= {"span": (self.span.start, self.span.stop)}
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        return safetensors.numpy.save({n: np.ascontiguousarray(x) for n, x in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        fields: dict[str, Any] = safetensors.numpy.load(content)
        fields |= json.loads(fields.pop("about").tobytes())
        take = fields.pop
        breaks = ShotBoundaries(take("jumps"), take("cuts"))
        timeline = Timeline(take("frame_ids"), take("num_frames"), tuple(take("size")), breaks)
        return cls(
            timeline=timeline,
            phrases=tuple(Phrase(**phrase) for phrase in take("phrases")),
            span=range(*take("span")),
            sought=tuple(take("sought")),
            notes=tuple(take("notes")),
            **fields,
        )
