"""Propagates objects from their prompts through a video, backwards and then forwards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from omnistvg_jax.core.disk_list import DiskBackedList
from omnistvg_jax.formats.masks import CroppedMask
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.masks import outlines
from omnistvg_jax.models.masks.frames import EncodedFrame, FrameEncoder
from omnistvg_jax.networks.sam.decoder import Decoded
from omnistvg_jax.networks.sam.memory import MemoryBank
from omnistvg_jax.ops import boxes, colours
from omnistvg_jax.pretrained.segmenter import Segmenter

# These were set on the training clips.
_SAME_OBJECT_IOU = 0.5  # From this IoU on, a mask's box agrees with a model's box.
_MISSES = 2  # An object is prompted again after it has disagreed with so many boxes in a row.
_SURE_QUALITY = 0.6  # A mask whose predicted IoU stayed above this has not drifted.
_SAME_COLOURS = 0.85  # The similarity of histograms from which a new prompt shows the same object.
_PATIENCE_SECONDS = 1.0  # How long an object is looked for where no model has seen it.


@dataclasses.dataclass(eq=False)
class Target:
    """One object in one shot. Propagation fills in what is `found`."""

    frames: range  # Where it may be followed.
    expected: range  # Where it is looked for even while it is hidden. Progress counts these.
    prompts: dict[int, np.ndarray]  # Boxes or points in pixels, by frame. The best one is used.
    guide: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # A model's boxes.
    # For each frame that shows it, its mask's row in the store, and its box.
    found: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    @property
    def num_expected(self) -> int:
        ranges = self.frames, self.expected
        return len(range(max(r.start for r in ranges), min(r.stop for r in ranges)))


class _Seen(NamedTuple):
    """What the model makes of one object in one frame."""

    mask: CroppedMask | None
    area: np.ndarray  # The mask at the resolution of the frame's thumbnail.
    quality: float
    bank: MemoryBank

    @property
    def box(self) -> np.ndarray:
        return np.array(self.mask.xyxy if self.mask else (0, 0, 0, 0), float)


@dataclasses.dataclass
class _Follower:
    """The state of one object in one direction."""

    target: Target
    seen: _Seen
    colours: np.ndarray  # Of the first prompt's mask.
    last_visible: int
    misses: int = 0
    least_quality: float = 1.0  # Since the mask last agreed with the guide.


@dataclasses.dataclass(frozen=True)
class Propagation:
    video: Video
    segmenter: Segmenter
    store: DiskBackedList[CroppedMask]
    advance: Callable[[bool], object]  # Is told of each mask, and whether it was expected.

    def run(self, targets: Sequence[Target]) -> None:
        """The objects in a frame share its encoding and one batch, and so do both directions."""
        with FrameEncoder(self.video, self.segmenter) as encoder:
            starts = self._best_prompts(encoder, targets)
            for step in (-1, 1):
                self._sweep(encoder, starts, step)

    def _best_prompts(
        self, encoder: FrameEncoder, targets: Sequence[Target]
    ) -> dict[int, list[Target]]:
        """Returns the objects by the frame of their best prompt.

        That prompt's mask fills its box, and has the colours of the other prompts' masks. A tube
        that changes its object is thus taken to mean the one that it has for longer.
        """
        tried: dict[Target, dict[int, tuple[float, np.ndarray]]] = {t: {} for t in targets}
        choosing = [target for target in targets if len(target.prompts) > 1]
        for frame in sorted({frame for target in choosing for frame in target.prompts}):
            encoded = encoder.get(frame, keep=True)
            for target in (target for target in choosing if frame in target.prompts):
                seen = self._prompt(encoded, box := target.prompts[frame])
                fit = seen.quality * boxes.iou(seen.box, box)
                tried[target][frame] = fit, colours.histogram(encoded.thumbnail[seen.area])
                self.advance(False)
        starts: dict[int, list[Target]] = {}
        for target, results in tried.items():
            usual = sum(histogram for _, histogram in results.values())
            fits = {n: fit * (histogram @ usual) for n, (fit, histogram) in results.items()}
            best = max(fits, key=fits.__getitem__) if fits else min(target.prompts)
            starts.setdefault(best, []).append(target)
        return starts

    def _sweep(self, encoder: FrameEncoder, starts: dict[int, list[Target]], step: int) -> None:
        followers: list[_Follower] = []
        backwards, first = step < 0, min(starts)
        reaches = [target.frames for targets in starts.values() for target in targets]
        last = min(r[0] for r in reaches) if backwards else max(r[-1] for r in reaches)
        for frame in range(max(starts) if backwards else first, last + step, step):
            followers = [one for one in followers if self._goes_on(one, frame, step)]
            starting = [t for t in starts.get(frame, ()) if not backwards or frame > t.frames[0]]
            if not followers and not starting:
                continue
            encoded = encoder.get(frame, keep=backwards and frame >= first, backwards=backwards)
            steps = list(self.segmenter.track(encoded.features, [f.seen.bank for f in followers]))
            for follower, (decoded, bank) in zip(followers, steps, strict=True):
                follower.seen = self._read(decoded, bank)
            for follower in followers:
                self._check(follower, followers, encoded, frame)
                self._record(follower, frame)
            for target in starting:
                seen = self._prompt(encoded, target.prompts[frame])
                histogram = colours.histogram(encoded.thumbnail[seen.area])
                followers.append(_Follower(target, seen, histogram, frame))
                if not backwards:
                    self._record(followers[-1], frame)

    def _goes_on(self, follower: _Follower, frame: int, step: int) -> bool:
        target, times = follower.target, self.video.times
        hidden_seconds = abs(times[frame - step] - times[follower.last_visible])
        is_wanted = frame in target.expected or hidden_seconds < _PATIENCE_SECONDS
        return frame in target.frames and is_wanted

    def _check(
        self, follower: _Follower, followers: list[_Follower], encoded: EncodedFrame, frame: int
    ) -> None:
        """Prompts an object again if it has drifted from the model's boxes.

        It may be those boxes that are wrong, because they have jumped to another object or stay on
        what hides this one. So they are not believed against a mask that has been sure all along,
        nor if they show another followed object or other colours.
        """
        follower.least_quality = min(follower.least_quality, follower.seen.quality)
        if (box := follower.target.guide.get(frame)) is None:
            return
        if boxes.iou(follower.seen.box, box) >= _SAME_OBJECT_IOU:
            follower.misses, follower.least_quality = 0, 1.0
            return
        follower.misses += 1
        is_taken = any(boxes.iou(other.seen.box, box) >= _SAME_OBJECT_IOU for other in followers)
        if follower.misses < _MISSES or follower.least_quality >= _SURE_QUALITY or is_taken:
            return
        seen = self._prompt(encoded, box)
        similarity = colours.histogram(encoded.thumbnail[seen.area]) @ follower.colours
        if similarity >= _SAME_COLOURS and seen.quality > follower.seen.quality:
            follower.seen, follower.misses, follower.least_quality = seen, 0, 1.0

    def _prompt(self, encoded: EncodedFrame, place: np.ndarray) -> _Seen:
        fractions = place / np.tile([self.video.width, self.video.height], len(place) // 2)
        return self._read(*self.segmenter.prompt(encoded.features, fractions))

    def _read(self, decoded: Decoded, bank: MemoryBank) -> _Seen:
        logits = outlines.without_specks(np.asarray(decoded.logits))
        mask = outlines.to_mask(logits, (self.video.width, self.video.height))
        return _Seen(mask, logits > 0, float(decoded.quality) if mask else 0.0, bank)

    def _record(self, follower: _Follower, frame: int) -> None:
        target, seen = follower.target, follower.seen
        if seen.mask:
            follower.last_visible, target.found[frame] = frame, (len(self.store), *seen.mask.xyxy)
            self.store.append(seen.mask)
        self.advance(frame in target.expected)
