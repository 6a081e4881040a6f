"""Keeps the videos that a model has trained on apart from those that it is scored on."""

import dataclasses
import posixpath
from collections.abc import Iterable, Sequence

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.storage import digest
from omnistvg_jax.pipelines.records import RecordSummary
from omnistvg_jax.pipelines.splits import Split

Identity = Sequence[str]  # Digests of a video's name and, or else "", of its content.


def identity(split: Split, summary: RecordSummary) -> tuple[str, str]:
    return digest(posixpath.normpath(summary.video)), split.video_digests.get(summary.video, "")


def video_identities(split: Split | None) -> list[Identity]:
    return [*sorted({identity(split, summary) for summary in split.summaries})] if split else []


class VideoSet:
    """Two are the same if their contents are or, where one's is not known, their names."""

    def __init__(self, videos: Iterable[Identity] = ()) -> None:
        self._pairs = {(name, content) for name, content in videos}
        self._names = {name for name, _ in self._pairs}
        self._contents = {content for _, content in self._pairs}

    def has_file(self, video: Identity) -> bool:
        """Unlike `in`, it does not count a copy under another name."""
        name, content = video
        return bool(self._pairs & {(name, content), (name, "")}) if content else name in self._names

    def __contains__(self, video: Identity) -> bool:
        return self.has_file(video) or bool(video[1] and video[1] in self._contents)


@dataclasses.dataclass(frozen=True)
class SeenVideos:
    """The videos that a run has trained and validated on."""

    trained: VideoSet = dataclasses.field(default_factory=VideoSet)
    validated: VideoSet = dataclasses.field(default_factory=VideoSet)


def split_train_val(whole: Split, share: float, sides: SeenVideos) -> dict[str, Split]:
    """Returns "train" and "val". A video keeps its side, and a new one's follows from its name."""
    videos = {summary.video: identity(whole, summary) for summary in whole.summaries}
    held = {name for name, video in videos.items() if sides.validated.has_file(video)}
    new = {
        name: int(video[0], 16) / 16 ** len(video[0])
        for name, video in videos.items()
        if name not in held and not sides.trained.has_file(video)
    }
    held |= {name for name, place in new.items() if place < share}
    if new and not held:  # More videos can move this one into training, but none out of it.
        held = {min(new, key=new.__getitem__)}
    return _divided(whole, held)


def split_train_val_by_count(whole: Split, share: float) -> dict[str, Split]:
    """Does so as the runs did that have no `run.json`."""
    names = sorted({summary.video for summary in whole.summaries}, key=digest)
    return _divided(whole, set(names[: max(round(share * len(names)), 1)]))


def _divided(whole: Split, held: set[str]) -> dict[str, Split]:
    return {
        "train": whole.subset(s for s in whole.summaries if s.video not in held),
        "val": whole.subset(
            (s for s in whole.summaries if s.video in held), name="val", skipped={}
        ),
    }


def drop_trained_videos(
    split: Split, sides: SeenVideos, *, keep_validated: bool = False
) -> tuple[Split, list[str]]:
    """Returns the split without the records whose videos were trained on, and their keys."""

    def was_seen(summary: RecordSummary) -> bool:
        video = identity(split, summary)
        return video in sides.trained and not (keep_validated and sides.validated.has_file(video))

    seen = {summary.key: None for summary in split.summaries if was_seen(summary)}
    return split.subset(s for s in split.summaries if s.key not in seen), list(seen)


def check_not_empty(split: Split, advice: str) -> None:
    if not split.summaries:
        raise UserError(
            f"Every video of the split {split.name!r} is also a training video, so no score on it "
            f"would be a held-out one. Divide the data by video, or {advice}."
        )
