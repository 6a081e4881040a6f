"""Makes the candidates of a folder of videos, on every device, and keeps them."""

import contextlib
import functools
import json
import pathlib
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import safetensors

from omnistvg_jax.core import storage
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.core.recipe import CandidateDataConfig
from omnistvg_jax.media import video
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.proposing import Proposer, check
from omnistvg_jax.models.zero_shot.video_features import VideoFeatures
from omnistvg_jax.pipelines import builder
from omnistvg_jax.pipelines.decoding import VideoKey

FORMAT_VERSION = 1


class CandidateCache:
    """Candidates do not depend on labels, so they outlive an interruption and a correction."""

    def __init__(self, data: CandidateDataConfig) -> None:
        self._data, self._folder = data, builder.local_dir(data) / "omnistvg_candidates"
        self.devices = jax.local_devices()
        self._idle: queue.LifoQueue[tuple[Any, Proposer]] = queue.LifoQueue()
        for device in reversed(self.devices):
            self._idle.put((device, Proposer(data)))
        self.identity = [FORMAT_VERSION, Proposer(data).identity(), data.max_frames]

    def get(
        self, videos: pathlib.Path, source: VideoKey, sentences: Sequence[str], subject: bool
    ) -> tuple[dict[str, Any], dict[str, Candidates | UserError]]:
        """Returns a video's facts, and what each sentence gets. It is watched once at most."""
        path, wanted = videos / source[0], DecodeOptions(subject)
        name = storage.digest([self.identity, video.video_fingerprint(path), source[1:]])
        found: dict[str, Candidates | UserError] = {}
        with self._proposer() as proposer:

            @functools.cache
            def watched() -> VideoFeatures:
                opened = video.Video.open(path, segment=source[1], count=source[2])
                return proposer.encode_video(opened, self._data.max_frames)

            def made(sentence: str) -> bytes:
                return proposer.build_query(watched(), sentence, wanted).to_bytes()

            for sentence in dict.fromkeys(sentences):
                try:
                    check(sentence, wanted)
                except UserError as error:
                    found[sentence] = error
                    continue
                own = self._folder / name / storage.digest([sentence, subject])
                found[sentence] = _kept(
                    own, functools.partial(made, sentence), Candidates.from_bytes
                )
            facts = _kept(
                self._folder / name / "facts",
                lambda: storage.to_json(vars(watched().video.metadata)),
                json.loads,
            )
        return facts, found

    @contextlib.contextmanager
    def _proposer(self) -> Iterator[Proposer]:
        device, proposer = taken = self._idle.get()
        try:
            with jax.default_device(device):
                yield proposer
        finally:
            self._idle.put(taken)


def _kept(path: pathlib.Path, make: Callable[[], bytes], read: Callable[[bytes], Any]) -> Any:
    with contextlib.suppress(FileNotFoundError, ValueError, safetensors.SafetensorError):
        return read(path.read_bytes())
    storage.write_atomically(path, content := make())
    return read(content)
