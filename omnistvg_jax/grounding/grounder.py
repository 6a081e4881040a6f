"""The Python interface."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

from omnistvg_jax import limits, platforms
from omnistvg_jax.errors import UserError
from omnistvg_jax.extractors import detector as detectors
from omnistvg_jax.fields import within
from omnistvg_jax.grounding import phrases, zero_shot
from omnistvg_jax.grounding.engine import Engine
from omnistvg_jax.grounding.result import Result, describe
from omnistvg_jax.media.video import Video, stamp


class Grounder:
    """Finds when a sentence's event happens in a video, and where its objects are."""

    def __init__(self, engine: Engine) -> None:
        """Private: use `Grounder.load`."""
        self._engine = engine
        self._last: tuple[object, Video, Any] | None = None

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | None = None,
        *,
        fps: float = 2.0,
        detector: str = detectors.DEFAULT,
        overrides: Mapping[str, object] | None = None,
    ) -> "Grounder":
        """Loads a trained model or, with no source, the zero-shot engine.

        Args:
            source: a run's workdir, a folder from `omnistvg export`, or a Hugging Face name.
            fps: the frames that the zero-shot engine looks at each second.
            detector: the zero-shot engine's OWL-ViT, as a Hugging Face name or a folder.
            overrides: config fields of a trained model, such as `inference.keep_threshold`.
        """
        platforms.choose()
        if source is not None:
            from omnistvg_jax.grounding import trained  # Orbax is slow to import.

            fields = {name: str(value) for name, value in (overrides or {}).items()}
            return cls(trained.load(os.fspath(source), fields))
        if overrides:
            raise UserError("Config fields are for a trained model; name one with --workdir.")
        if not 0 < fps <= limits.FPS:
            raise UserError(f"fps must be above 0 and at most {limits.FPS}, not {fps}.")
        return cls(zero_shot.ZeroShot(detector, fps))

    def ground(
        self, video: str | os.PathLike[str], sentence: str, *, image_fps: float = 25.0
    ) -> Result:
        """Further sentences about the same video reuse its features. Bad input is a `ValueError`.

        Args:
            video: a video, a GIF or a folder of images.
            sentence: its objects may be marked, as in "[a woman] plays with [two dogs]".
            image_fps: the frame rate of a folder of images.
        """
        return self._ground(video, sentence, image_fps)

    def _ground(
        self,
        video: str | os.PathLike[str],
        sentence: str,
        image_fps: float,
        count: int | None = None,
        segment: tuple[int, int] | None = None,
    ) -> Result:
        """`count` and `segment` are those of a record, whose numbering the result then has."""
        path = pathlib.Path(video).expanduser().absolute()
        if not 0 < image_fps <= limits.FPS:
            raise UserError(f"image_fps must be above 0 and at most {limits.FPS}, not {image_fps}.")
        with within(str(video)):
            phrases.check_sentence(sentence)
            self._engine.check(sentence)
        reading = path, stamp(path), image_fps, count, segment
        if self._last is None or self._last[0] != reading:
            self._last, opened = None, Video(path, image_fps, count=count, segment=segment)
            self._last = reading, opened, opened.settled(lambda: self._engine.watch(opened))
        _, opened, watched = self._last
        return describe(
            opened, phrases.unmarked(sentence), self._engine.ground(watched, sentence), sentence
        )
