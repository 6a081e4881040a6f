"""Makes any builder of tubes store `:open`'s candidates in place of frames (docs/open.md)."""

import contextlib
import functools
import pathlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from omnistvg_jax.datasets.bostvg import Bostvg

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.models.open.candidate_cache import CandidateCache
from omnistvg_jax.pipelines import builder, decoding


class _Candidates(Bostvg, skip_registration=True):  # type: ignore[call-arg]
    """A row holds one sentence's candidates, and its labels in their samples."""

    VERSION = tfds.core.Version("1.0.0")
    SETTINGS = (
        *("generated_videos", "fps", "max_frames", "position_base"),
        *("detector", "scorer", "candidates", "labelled"),
    )
    settings: Any

    @functools.cached_property
    def _store(self) -> CandidateCache:
        return CandidateCache(self.settings)

    @functools.cached_property
    def _subject(self) -> bool:
        """Tells whether only subjects are labelled. The training split speaks for the others."""
        data = self.settings
        if data.labelled != "auto":
            return data.labelled == "subject"
        is_own = self.split == "train" or "train" not in self.split_names(data)
        records = self._records if is_own else self.read(self.locate(data, "train"))
        words = (
            [tube.position_id for tube in truth.tubes] for truth in records.annotations.values()
        )
        return all(own in ([], [0], [data.position_base]) for own in words)

    def _sampling(self) -> tuple[Any, ...]:
        return self._store.identity, self._subject

    def fingerprint(self) -> object:
        return [super().fingerprint(), self._sampling()]

    def about(self) -> dict[str, Any]:
        return super().about() | {"subject": self._subject, "max_frames": self.settings.max_frames}

    def _pictures(self) -> dict[str, Any]:
        return {"candidates": tfds.features.Tensor(shape=(), dtype=np.str_)}

    def decode_share(self, index: int, count: int) -> dict[str, pathlib.Path]:
        return {}  # One host finds all the candidates.

    def _usable(self) -> Iterator[builder.PreparedRecord | builder.SkippedRecord]:
        store, subject, truths = self._store, self._subject, self._records.annotations

        def propose(source: decoding.VideoKey) -> Any:
            sentences = [truths[key].caption for key in self._keys[source]]
            return store.get(self._folder, source, sentences, subject)

        work = decoding.in_order(propose, self._keys, len(store.devices), "Finding candidates")
        with contextlib.closing(work):
            for source, pending in work:
                for key in self._keys[source]:
                    try:
                        facts, found = pending.result()
                        if isinstance(own := found[truths[key].caption], UserError):
                            raise own
                        about = {"frame_ids": own.timeline.frame_ids.tolist(), "fps": own.fps}
                        features, summary = self._record(key, facts | about)
                    except UserError as error:
                        yield builder.SkippedRecord(key, str(error))
                        continue
                    features["candidates"] = own.to_bytes()
                    yield builder.PreparedRecord(key, features, summary | {"video": source[0]})


@functools.cache
def of(plain: type[builder.SplitBuilder]) -> type[builder.SplitBuilder]:
    if not issubclass(plain, Bostvg):
        raise UserError(f"The builder {plain.name!r} has no tubes, which :open learns from.")
    return types.new_class(
        f"{plain.__name__}Candidates",
        (_Candidates, plain),
        {"skip_registration": True},
        lambda fields: fields.update(__module__=__name__),
    )
