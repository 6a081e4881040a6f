"""What a review returns, and its two tables."""

import dataclasses
import math
import pathlib
from collections.abc import Sequence

from omnistvg_jax.formats import box_table

EVENTS_FILE, VIDEOS_FILE, PAGE_FILE, CLIPS_FOLDER = (
    "events.csv",
    "videos.csv",
    "review.html",
    "clips",
)
_EVENT_COLUMNS = "video", "start", "end", "sentence", "answer", "chance", "clip", "unsure_of"
_EVENT_COLUMNS_IN_SECONDS = "start_seconds", "end_seconds"
_VIDEO_COLUMNS = "video", "status", "events", "unsure", "length", "reason"


@dataclasses.dataclass(frozen=True)
class Event:
    """One time that a sentence is true of a video."""

    video: str  # Its path within the folder.
    start_seconds: float
    end_seconds: float
    sentence: str
    chance: float
    unsure: str  # The part of the sentence that is in doubt, or empty if the answer is yes.
    clip: pathlib.Path | None  # None if it could not be cut.

    @property
    def answer(self) -> str:
        return "unsure" if self.unsure else "yes"

    @property
    def times(self) -> tuple[str, str]:
        """Its start and end as H:MM:SS, rounded outwards."""
        return clock(self.start_seconds), clock(math.ceil(round(self.end_seconds, 3)))


@dataclasses.dataclass(frozen=True)
class ReviewedVideo:
    video: str  # Its path within the folder, or empty for files that were not taken for videos.
    skipped: str = ""  # Why it was not checked, or empty if it was.
    seconds: float = 0.0
    events: tuple[Event, ...] = ()

    @property
    def status(self) -> str:
        return "skipped" if self.skipped else "checked"


@dataclasses.dataclass(frozen=True)
class Review:
    videos: tuple[ReviewedVideo, ...]
    page: pathlib.Path
    notes: tuple[str, ...]  # The engine's name, and how it read each sentence.

    @property
    def events(self) -> tuple[Event, ...]:
        """Those of all the videos, by video and then by time."""
        return tuple(event for video in self.videos for event in video.events)

    def __str__(self) -> str:
        checked = [video for video in self.videos if not video.skipped]
        unsure = sum(bool(event.unsure) for event in self.events)
        return (
            f"Videos checked: {len(checked)} ({clock(sum(v.seconds for v in checked))}), of which "
            f"{sum(not video.events for video in checked)} with no event. "
            f"Skipped: {len(self.videos) - len(checked)}. "
            f"Events: {len(self.events)}, of which {unsure} unsure."
        )


def clock(seconds: float) -> str:
    """Returns H:MM:SS, rounded down."""
    minutes, whole = divmod(int(round(seconds, 3)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def write_tables(out: pathlib.Path, videos: Sequence[ReviewedVideo]) -> None:
    def event_row(event: Event) -> tuple[object, ...]:
        clip = event.clip.relative_to(out).as_posix() if event.clip else ""
        answer = event.answer, round(event.chance, 2), clip, event.unsure
        seconds = round(event.start_seconds, 2), round(event.end_seconds, 2)
        return event.video, *event.times, event.sentence, *answer, *seconds

    def video_row(video: ReviewedVideo) -> tuple[object, ...]:
        if video.skipped:  # A count of 0 would say that it has no event.
            return video.video, video.status, None, None, None, video.skipped
        counts = len(video.events), sum(bool(event.unsure) for event in video.events)
        return video.video, video.status, *counts, clock(round(video.seconds)), ""

    rows = (event_row(event) for video in videos for event in video.events)
    box_table.write(out / EVENTS_FILE, rows, _EVENT_COLUMNS + _EVENT_COLUMNS_IN_SECONDS)
    box_table.write(out / VIDEOS_FILE, map(video_row, videos), _VIDEO_COLUMNS)
