"""What an engine provides."""

import dataclasses
from typing import Any, Protocol

from omnistvg_jax.annotations import Tube
from omnistvg_jax.media.video import Video
from omnistvg_jax.queries import Answer


@dataclasses.dataclass(frozen=True)
class Found:
    start: int
    end: int  # Excluded. The span is empty if nothing was found.
    tubes: list[Tube]  # Their positions count from 0.
    notes: list[str]
    answer: Answer | None = None  # From an engine that ranks moments.


class Engine(Protocol):
    identity: object  # JSON that differs between engines whose answers may.

    def check(self, sentence: str) -> None:
        """Refuses a sentence before any frame is read."""

    def watch(self, video: Video) -> Any:
        """Does all the work that does not depend on the sentence."""

    def ground(self, watched: Any, sentence: str) -> Found: ...
