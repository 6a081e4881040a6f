"""Makes any builder of tubes store the candidate tubes of `:open` instead of frames."""

import functools
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from omnistvg_jax.datasets.bostvg import Bostvg

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.open.candidate_cache import CandidateCache
from omnistvg_jax.pipelines import builder, decoding
from omnistvg_jax.pretrained import verifier


class _Candidates(Bostvg, skip_registration=True):  # type: ignore[call-arg]
    """Stores one sentence's candidates in each row, with its labels in their sampled frames."""

    VERSION = tfds.core.Version("1.0.0")
    READS_VERSIONS = ()
    SETTINGS = (
        *("generated_videos", "fps", "max_frames", "position_base"),
        *("detector", "scorer", "candidates", "labelled"),
    )
    settings: Any

    @classmethod
    def _index_settings(cls, data: Any) -> list[Any]:
        """With no verifier, the index keeps the name that it had before there was one."""
        return super()._index_settings(data) + [data.verifier] * (data.verifier != verifier.NONE)

    @classmethod
    def _keeps_absent(cls, data: Any) -> bool:
        return data.verifier != verifier.NONE

    @functools.cached_property
    def _cache(self) -> CandidateCache:
        return CandidateCache(self.settings)

    @functools.cached_property
    def _subject_only(self) -> bool:
        """Whether only each sentence's subject is labelled, judged by the training split."""
        data = self.settings
        if data.labelled != "auto":
            return data.labelled == "subject"
        use_this_split = self.split == "train" or "train" not in self.split_names(data)
        records = self._records if use_this_split else self.read(self.locate(data, "train"))
        positions = ([t.position_id for t in label.tubes] for label in records.annotations.values())
        return all(words in ([], [0], [data.position_base]) for words in positions)

    def _sampling(self) -> tuple[Any, ...]:
        return self._cache.identity, self._subject_only

    def fingerprint(self) -> object:
        return [super().fingerprint(), self._sampling()]

    def builder_info(self) -> dict[str, Any]:
        info = {"subject": self._subject_only, "max_frames": self.settings.max_frames}
        return super().builder_info() | info

    def features(self) -> dict[str, Any]:
        features = {name: x for name, x in super().features().items() if name != "frames_file"}
        return features | {"candidates": tfds.features.Tensor(shape=(), dtype=np.str_)}

    def undecoded(self) -> dict[str, decoding.VideoKey]:
        return {}  # One host finds all the candidates.

    def _decode(self, videos: list[decoding.VideoKey]) -> decoding.VideoFutures:
        cache, subject_only, labels = self._cache, self._subject_only, self._records.annotations

        def propose(video: decoding.VideoKey) -> Any:
            sentences = [labels[key].caption for key in self._keys_by_video[video]]
            return cache.get(self._folder, video, sentences, subject_only)

        return decoding.map_videos(propose, videos, len(cache.devices), "Finding candidates")

    def _record(self, key: str, decoded: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        metadata, by_sentence = decoded
        if isinstance(candidates := by_sentence[self._records.annotations[key].caption], UserError):
            raise candidates
        timing = {"frame_ids": candidates.timeline.frame_ids.tolist(), "fps": candidates.fps}
        return super()._record(key, metadata | timing | {"candidates": candidates.to_bytes()})


@functools.cache
def with_candidates(base: type[builder.SplitBuilder]) -> type[builder.SplitBuilder]:
    """Returns a subclass of `base` that stores candidates. TFDS names its folder after it."""
    if not issubclass(base, Bostvg):
        raise UserError(f"The builder {base.name!r} has no tubes, which :open learns from.")
    name, namespace = f"{base.__name__}Candidates", {"__module__": __name__}
    return type(name, (_Candidates, base), namespace, skip_registration=True)
