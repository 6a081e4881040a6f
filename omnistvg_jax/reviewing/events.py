"""Joins the findings of neighbouring stretches into events."""

import dataclasses
from collections.abc import Iterable, Sequence

from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.media import cutting
from omnistvg_jax.media.video import Video
from omnistvg_jax.reviewing.checking import Finding

_MAX_GAP_SECONDS = 1.5  # Findings of two stretches that are this close are one event.
# A clip shows this much of a longer event. Movement after that is a new event, so that a second
# fall is never hidden by someone who is still on the floor.
_MAX_SHOWN_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class FrameEvent:
    """One event of one sentence. Users get it as `Event`."""

    sentence: str
    frames: range
    shown: range  # The frames of its clip.
    findings: tuple[Finding, ...]

    @property
    def best(self) -> Finding:
        """The likeliest finding, which is one with movement if there is any."""
        return max(self.findings, key=lambda one: (not one.is_still, one.occurrence.score))


def join(
    video: Video, sentence: str, findings: Iterable[Finding], margin: float
) -> list[FrameEvent]:
    """Returns the events in order of time."""
    groups: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda one: one.frames.start):
        if groups and _continues(video, groups[-1], finding):
            groups[-1].append(finding)
        else:
            groups.append([finding])
    events = []
    for group in groups:
        frames = range(group[0].frames.start, max(one.frames.stop for one in group))
        start = float(video.times[frames.start])
        stop = min(video.frames_between(start, start + _MAX_SHOWN_SECONDS).stop, frames.stop)
        shown = cutting.with_margin(video, range(frames.start, stop), margin)
        events.append(FrameEvent(sentence, frames, shown, tuple(group)))
    return events


def _continues(video: Video, group: list[Finding], finding: Finding) -> bool:
    last, times = max(group, key=lambda one: one.frames.stop), video.times
    is_near = times[finding.frames.start] - times[last.frames.stop] <= _MAX_GAP_SECONDS
    is_shown = times[finding.frames.stop] - times[group[0].frames.start] <= _MAX_SHOWN_SECONDS
    is_overlapping = finding.frames.start < last.frames.stop
    # Within a stretch, the engine has already decided that two occurrences are separate.
    is_separate = finding.examined == last.examined and not is_overlapping
    return bool(is_near and not is_separate and (finding.is_still or is_shown))


def annotations(
    video: Video, name: str, event: FrameEvent, others: Sequence[FrameEvent], caption: str
) -> tuple[Annotation, Annotation]:
    """Returns the records that say that the event is true, and that it is absent.

    Their segment holds no other occurrence of the sentence, and only frames that were grounded.
    """
    found, examined = event.best.occurrence, event.best.examined
    first, stop = max(examined.start, event.shown.start), min(examined.stop, event.shown.stop)
    if not (first <= found.start and found.end <= stop):  # It is a still picture, past its clip.
        first, stop = examined.start, examined.stop
    same = (other for other in others if other.sentence == event.sentence)
    for frames in (one.frames for other in same for one in other.findings if one is not event.best):
        if frames.stop <= found.start:
            first = max(first, frames.stop)
        elif frames.start >= found.end:
            stop = min(stop, frames.start)
    size = video.width, video.height, video.fps, stop - first
    absent = Annotation(caption, *size, video=name, segment=(first, stop))
    true = dataclasses.replace(absent, start=found.start, end=found.end, tubes=found.tubes)
    return true.shifted(frames=-first), absent
