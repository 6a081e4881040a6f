"""The task of tubes, on prepared candidates in place of frames."""

import dataclasses
import functools
from typing import Any

import numpy as np
from etils import epy

from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.examples import WindowLabels
from omnistvg_jax.pipelines.records import TubeSummary
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.tasks.tubes import TubeTask

with epy.lazy_imports():  # It needs TFDS, and `bench` does without.
    from omnistvg_jax.models.open import candidate_cache


class CandidateTask(TubeTask):
    def read_sample(self, split: Split, summary: TubeSummary) -> Candidates:
        record = split.read(summary)
        if record["caption"].decode() != summary.caption:
            return self._with_other_sentence(split, summary)
        return Candidates.from_bytes(record["candidates"])

    def sample_window(self, summary: TubeSummary, rng: np.random.Generator) -> slice:
        """An absent sentence is not cropped, so that the engine's false alarm stays in view."""
        is_cropped = not summary.is_absent
        return super().sample_window(summary, rng) if is_cropped else slice(0, summary.length)

    def read_labelled(
        self, split: Split, summary: TubeSummary, window: slice
    ) -> tuple[Candidates, WindowLabels]:
        record = split.read(summary)
        labels = WindowLabels(**vars(self._labels(split, record, summary, window)), part=window)
        return Candidates.from_bytes(record["candidates"]), labels

    def _with_other_sentence(self, split: Split, summary: TubeSummary) -> Candidates:
        """Candidates depend on the sentence, so the control has to look at the video again."""
        if not (videos := split.source.parent / split.builder_info["videos"]).is_dir():
            raise UserError(f"Swapping sentences needs the videos themselves, in {videos}.")
        store, truths = self._source(split)
        truth, caption = truths[summary.key], summary.caption
        source = summary.video, truth.segment, truth.file_frames
        found = store.get(videos, source, [caption], split.builder_info["subject"])[1][caption]
        if isinstance(found, UserError):
            raise found
        return found

    def _source(
        self, split: Split
    ) -> tuple["candidate_cache.CandidateCache", dict[str, Annotation]]:
        if (name := split.annotation_path) not in self._sources:
            data: Any = dataclasses.replace(
                self.config.data, max_frames=split.builder_info["max_frames"]
            )
            self._sources[name] = candidate_cache.CandidateCache(data), self.ground_truth(split)
        return self._sources[name]

    @functools.cached_property
    def _sources(
        self,
    ) -> dict[object, tuple["candidate_cache.CandidateCache", dict[str, Annotation]]]:
        return {}
