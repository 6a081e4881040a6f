"""Makes the candidates for a folder of videos on all local devices, and caches them on disk."""

import contextlib
import functools
import json
import pathlib
import queue
from collections.abc import Callable, Sequence
from typing import Any

import jax
import safetensors

from omnistvg_jax.core import storage
from omnistvg_jax.core.devices import Devices
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import CandidateDataConfig
from omnistvg_jax.media import video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.proposals import Proposer
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.pipelines import builder
from omnistvg_jax.pipelines.decoding import VideoKey

FORMAT_VERSION = 1


class CandidateCache:
    """Keeps candidates by video and sentence, so they outlive interruptions and label changes."""

    def __init__(self, data: CandidateDataConfig) -> None:
        self._data, self._folder = data, builder.local_dir(data) / "omnistvg_candidates"
        self.devices = jax.local_devices()
        self._idle = queue.SimpleQueue[Any]()
        for device in self.devices:
            self._idle.put(device)
        self._proposer = Proposer(data, Devices(self.devices))
        self.identity = [FORMAT_VERSION, self._proposer.identity(), data.max_frames]

    def get(
        self, videos: pathlib.Path, source: VideoKey, sentences: Sequence[str], subject: bool
    ) -> tuple[dict[str, Any], dict[str, Candidates | UserError]]:
        """Returns a video's metadata, and each sentence's candidates or the reason for none.

        The video is encoded at most once. Several threads may call this together.
        """
        path, options = videos / source[0], DecodeOptions(subject)
        folder = self._folder / storage.digest(
            [self.identity, video.video_fingerprint(path), source[1:]]
        )

        @functools.cache
        def encoded() -> VideoFeatures:
            opened = video.Video.open(path, segment=source[1], count=source[2])
            return self._proposer.encode_video(opened, self._data.max_frames)

        def propose(sentence: str) -> bytes:
            # Frames go to all devices. The verifier takes one image at a time, so it gets its own.
            device = self._idle.get()
            try:
                with jax.default_device(device):
                    return self._proposer.build_query(encoded(), sentence, options).to_bytes()
            finally:
                self._idle.put(device)

        results: dict[str, Candidates | UserError] = {}
        for sentence in dict.fromkeys(sentences):
            try:
                self._proposer.check_sentence(sentence, options)
            except UserError as error:
                results[sentence] = error
                continue
            file = folder / storage.digest([sentence, subject])
            make = functools.partial(propose, sentence)
            results[sentence] = _cached(file, make, Candidates.from_bytes)
        metadata = _cached(
            folder / "facts", lambda: storage.to_json(vars(encoded().video.metadata)), json.loads
        )
        return metadata, results


def _cached(path: pathlib.Path, make: Callable[[], bytes], parse: Callable[[bytes], Any]) -> Any:
    """Parses a file, after writing it if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, safetensors.SafetensorError):
        return parse(path.read_bytes())
    storage.write_atomically(path, content := make())
    return parse(content)
