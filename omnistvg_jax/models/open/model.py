"""`:open` behind the `Model` interface."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from omnistvg_jax.core.arrays import Batch, Params, pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.language import phrases
from omnistvg_jax.models.base import Model, Rng, WindowOutputs
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open import decoding, examples, proposing
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.config import OpenAssets, OpenConfig
from omnistvg_jax.models.zero_shot import engine
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.omnitube.corrector import EMBEDDING_MEANS, Corrector
from omnistvg_jax.networks.structs import CandidateInputs
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.checks import object_count
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.splits import Split

_WIDTHS = {"keys": 512, "scenes": 768, "words": 512}  # Of the default frozen models.
_FITTED_RECORDS = 1000


class OpenModel(Model):
    NAME = "OmniTube :open, which corrects the zero-shot engine (OWL-ViT and SigLIP 2)."
    CONSTANTS = (EMBEDDING_MEANS,)
    WORKS_UNTRAINED = True
    config: OpenConfig
    assets: OpenAssets

    @functools.cached_property
    def network(self) -> Corrector:
        return Corrector(self.config.model, precision.block_spec(self.config.model))

    @functools.cached_property
    def preprocessor(self) -> proposing.Proposer:
        return proposing.Proposer(self.config.data)

    @property
    def _widths(self) -> dict[str, int]:
        return _WIDTHS | {name: len(mean) for name, mean in self.assets.means.items()}

    def check_assets(self) -> None:
        if not all(len(self.assets.means.get(name, ())) for name in _WIDTHS):
            raise ValueError(f"it lacks the 'means' of {', '.join(_WIDTHS)}")

    def pretrained(self) -> Params:
        return {f"means/{name}": np.array(mean, "f") for name, mean in self.assets.means.items()}

    def fit(self, train: Split, read: Callable[[Any], Candidates], *, inherit: bool) -> Self:
        object_count.check(train.summaries, "data.candidates", self.config.data.candidates)
        if inherit:
            return self
        means = collections.defaultdict(list)
        for found in map(read, train.summaries[:: -(-len(train.summaries) // _FITTED_RECORDS)]):
            for name in _WIDTHS:
                x = getattr(found, name).astype(float)
                means[name].append((x / np.linalg.norm(x, axis=1)[:, None].clip(1e-9)).mean(0))
        fitted = {name: np.mean(each, 0).round(6).tolist() for name, each in means.items()}
        return dataclasses.replace(self, assets=OpenAssets(means=fitted))

    def problems(self, truth: Annotation) -> Iterator[Problem]:
        yield from object_count.problems(truth, "data.candidates", self.config.data.candidates)
        try:
            proposing.check(truth.caption, DecodeOptions(subject=len(truth.tubes) == 1))
        except UserError as error:
            yield Problem(str(error))

    def max_tokens(self, split: Split) -> int:
        return max(len(phrases.strip_brackets(s.caption).split()) for s in split.summaries)

    def inputs(
        self, question: Candidates, part: slice, frames: int, tokens: int
    ) -> CandidateInputs:
        for name, width in self._widths.items():
            if (given := getattr(question, name).shape[1]) != width:
                raise UserError(
                    f"The model learned from embeddings of width {width}, not {given}. Keep the "
                    "data.detector and data.scorer that it was trained with."
                )
        words = max(tokens, buckets.round_up(len(question.words)))
        return examples.inputs(question, part, frames, self.config.data.candidates, words)

    def example(
        self,
        question: Candidates,
        labels: examples.WindowLabels,
        rng: Rng,
        frames: int,
        tokens: int,
    ) -> Batch:
        data, inputs = self.config.data, self.inputs(question, labels.part, frames, tokens)
        judged = pad(examples.judged(question, labels, data.labelled), len(inputs.word_mask))
        return Batch(inputs, examples.targets(question, labels, frames, data.candidates, judged))

    def fake_example(self, rng: Rng, frames: int) -> Batch:
        return examples.noise(rng, frames, self.config.data.candidates, self._widths)

    def decode(
        self, question: Candidates, passes: WindowOutputs, wanted: DecodeOptions
    ) -> Grounding:
        """Where windows overlap, their corrections are averaged."""
        totals, counts = decoding.Values.zeros(question), decoding.Values.zeros(question)
        for part, outputs in passes:
            samples = range(len(question))[part]
            tubes, rows, cells = examples.places(question, samples, self.config.data.candidates)
            pairs = np.s_[: len(tubes), : len(question.words)]
            moves = {
                "presence": (tubes, pairs),
                "choice": (tubes, pairs),
                "inside": (part, slice(len(samples))),
                "boxes": (rows, cells),
            }
            for name, (to, source) in moves.items():
                getattr(totals, name)[to] += getattr(outputs, name)[source]
                getattr(counts, name)[to] += 1
        mean = decoding.Values(*(t / c.clip(1) for t, c in zip(totals, counts, strict=True)))
        threshold = engine.THRESHOLD if wanted.threshold is None else wanted.threshold
        return decoding.Decoder(question, decoding.priors(question), mean, threshold)()
