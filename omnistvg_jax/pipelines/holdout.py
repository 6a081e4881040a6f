"""Keeps the videos that a model was trained on out of validation and test scores."""

import dataclasses
import posixpath
from collections.abc import Iterable, Sequence

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.storage import digest
from omnistvg_jax.pipelines.splits import Split

VideoIdentity = Sequence[str]  # The digests of a video's name and of its content ("" if unknown).


def _identities_by_name(split: Split) -> dict[str, tuple[str, str]]:
    names = (summary.video for summary in split.summaries)
    return {n: (digest(posixpath.normpath(n)), split.video_digests.get(n, "")) for n in names}


def video_identities(split: Split | None) -> list[VideoIdentity]:
    return [*sorted(set(_identities_by_name(split).values()))] if split else []


class VideoSet:
    """A set in which videos are equal if their contents are or, if one is unknown, their names."""

    def __init__(self, videos: Iterable[VideoIdentity] = ()) -> None:
        self._pairs = {(name, content) for name, content in videos}
        self._names = {name for name, _ in self._pairs}
        self._contents = {content for _, content in self._pairs}

    def has_file(self, video: VideoIdentity) -> bool:
        """Like `in`, except that a copy under another name does not count."""
        name, content = video
        return bool(self._pairs & {(name, content), (name, "")}) if content else name in self._names

    def __contains__(self, video: VideoIdentity) -> bool:
        return self.has_file(video) or bool(video[1] and video[1] in self._contents)


@dataclasses.dataclass(frozen=True)
class SeenVideos:
    """The videos that a run has trained and validated on."""

    trained: VideoSet = dataclasses.field(default_factory=VideoSet)
    validated: VideoSet = dataclasses.field(default_factory=VideoSet)


def split_train_val(split: Split, fraction: float, seen: SeenVideos) -> dict[str, Split]:
    """Holds out about `fraction` of the videos, and at least one, as "val".

    Videos in `seen` stay where they were. The others are assigned by a hash of their name, so
    adding videos never moves a training video into validation.
    """
    videos = _identities_by_name(split)
    val_videos = {name for name, video in videos.items() if seen.validated.has_file(video)}
    hashes = {
        name: int(video[0], 16) / 16 ** len(video[0])
        for name, video in videos.items()
        if name not in val_videos and not seen.trained.has_file(video)
    }
    val_videos |= {name for name, value in hashes.items() if value < fraction}
    if hashes and not val_videos:
        val_videos = {min(hashes, key=hashes.__getitem__)}
    return _partition(split, val_videos)


def split_train_val_by_count(split: Split, fraction: float) -> dict[str, Split]:
    """Reproduces the division of older runs, which have no `run.json` that lists their videos."""
    names = sorted({summary.video for summary in split.summaries}, key=digest)
    return _partition(split, set(names[: max(round(fraction * len(names)), 1)]))


def _partition(split: Split, val_videos: set[str]) -> dict[str, Split]:
    train = split.subset(s for s in split.summaries if s.video not in val_videos)
    val = split.subset(
        (s for s in split.summaries if s.video in val_videos), name="val", skipped={}
    )
    return {"train": train, "val": val}


def drop_trained_videos(
    split: Split, seen: SeenVideos, *, keep_validated: bool = False
) -> tuple[Split, list[str]]:
    """Returns the split without the records whose videos were trained on, and their keys."""
    trained = {
        name
        for name, video in _identities_by_name(split).items()
        if video in seen.trained and not (keep_validated and seen.validated.has_file(video))
    }
    dropped = [summary.key for summary in split.summaries if summary.video in trained]
    return split.subset(s for s in split.summaries if s.video not in trained), dropped


def check_not_empty(split: Split, advice: str) -> None:
    if not split.summaries:
        raise UserError(
            f"Every video of the split {split.name!r} is also a training video, so no score on it "
            f"would be a held-out one. Divide the data by video, or {advice}."
        )
