"""The `Model` of `:open`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from omnistvg_jax.core.arrays import Batch, Params, pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Annotation, Grounding
from omnistvg_jax.language import parser, phrases
from omnistvg_jax.models.base import Model, Rng, WindowOutputs
from omnistvg_jax.models.engine import DecodeOptions
from omnistvg_jax.models.open import examples, proposals
from omnistvg_jax.models.open.candidates import Candidates
from omnistvg_jax.models.open.config import OpenAssets, OpenConfig
from omnistvg_jax.models.open.decoding import CandidateDecoder, CandidateOutputs
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.omnitube.corrector import EMBEDDING_MEANS, Corrector
from omnistvg_jax.networks.structs import CandidateInputs
from omnistvg_jax.ops import buckets
from omnistvg_jax.pipelines.checks import object_count
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.pretrained import verifier

# The fields of `Candidates` that hold embeddings, with their widths in the default frozen models.
_WIDTHS = {"keys": 512, "scenes": 768, "words": 512}
_MEAN_RECORDS = 1000  # The most training records from which the embeddings' means are estimated.


class OpenModel(Model):
    NAME = "OmniTube :open, which corrects the zero-shot engine (OWL-ViT and SigLIP 2)."
    CONSTANTS = (EMBEDDING_MEANS,)
    OPTIONAL_PARTS = ("chance",)
    WORKS_UNTRAINED = True
    config: OpenConfig
    assets: OpenAssets

    @functools.cached_property
    def network(self) -> Corrector:
        return Corrector(
            self.config.model,
            precision.block_spec(self.config.model),
            corrects_chance=self.assets.verified,
            recalibrates=self.assets.has_absent_sentences,
        )

    @functools.cached_property
    def preprocessor(self) -> proposals.Proposer:
        return proposals.Proposer(self.config.data)

    @property
    def _widths(self) -> dict[str, int]:
        return _WIDTHS | {name: len(mean) for name, mean in self.assets.means.items()}

    def check_assets(self) -> None:
        if not all(len(self.assets.means.get(name, ())) for name in _WIDTHS):
            raise ValueError(f"it lacks the 'means' of {', '.join(_WIDTHS)}")

    def pretrained(self) -> Params:
        return {f"means/{name}": np.array(mean, "f") for name, mean in self.assets.means.items()}

    def fit(self, train: Split, read: Callable[[Any], Candidates], *, inherit: bool) -> Self:
        """Estimates the mean of each kind of unit embedding, which the network subtracts."""
        targets = [
            dataclasses.replace(
                s, positions=self._targets(s.caption, s.positions, train.position_base)
            )
            for s in train.summaries
        ]
        object_count.check(targets, "data.candidates", self.config.data.candidates)
        if all(is_absent := [summary.is_absent for summary in train.summaries]):
            raise UserError(
                "Every training record marks its sentence as absent, so the model would learn to "
                "say no to everything. Add videos whose sentences are true, with their tubes."
            )
        means = self.assets.means if inherit else self._means(train, read)
        verified = self.config.data.verifier != verifier.NONE
        assets = OpenAssets(means=means, verified=verified, has_absent_sentences=any(is_absent))
        return dataclasses.replace(self, assets=assets)

    def _means(self, train: Split, read: Callable[[Any], Candidates]) -> dict[str, list[float]]:
        means = collections.defaultdict(list)
        for sample in map(read, train.summaries[:: -(-len(train.summaries) // _MEAN_RECORDS)]):
            for name in _WIDTHS:
                x = getattr(sample, name).astype(float)
                means[name].append((x / np.linalg.norm(x, axis=1)[:, None].clip(1e-9)).mean(0))
        return {name: np.mean(rows, 0).round(6).tolist() for name, rows in means.items()}

    def problems(self, annotation: Annotation) -> Iterator[Problem]:
        data, positions = self.config.data, [tube.position_id for tube in annotation.tubes]
        is_subject = data.labelled == "subject" or len(positions) == 1
        try:
            self.preprocessor.check_sentence(annotation.caption, DecodeOptions(subject=is_subject))
        except UserError as error:
            yield Problem(str(error))
            return
        # The position base may not be known yet, so the one that gives fewer targets is assumed.
        count = min(len(self._targets(annotation.caption, positions, base)) for base in (0, 1))
        targets = dataclasses.replace(annotation, tubes=annotation.tubes[:count])
        yield from object_count.problems(targets, "data.candidates", data.candidates)

    def _targets(self, caption: str, positions: Sequence[int], base: int) -> Sequence[int]:
        """Returns the positions of the labels that the model learns from."""
        if self.config.data.labelled != "subject" or len(positions) < 2:
            return positions
        verified = self.config.data.verifier != verifier.NONE
        parsed = parser.parse_sentence(caption, subject=True, verified=verified)
        subject = parsed.mentions[0].phrase.position + base
        return np.compress(examples.subject_mask(positions, subject), positions).tolist()

    def max_tokens(self, split: Split) -> int:
        return max(len(phrases.strip_brackets(s.caption).split()) for s in split.summaries)

    def inputs(
        self, sample: Candidates, window: slice, frames: int, tokens: int
    ) -> CandidateInputs:
        for name, width in self._widths.items():
            if (given := getattr(sample, name).shape[1]) != width:
                raise UserError(
                    f"The model learned from embeddings of width {width}, not {given}. Keep the "
                    "data.detector and data.scorer that it was trained with."
                )
        words = max(tokens, buckets.round_up(len(sample.words)))
        return examples.inputs(sample, window, frames, self.config.data.candidates, words)

    def example(
        self, sample: Candidates, labels: examples.WindowLabels, rng: Rng, frames: int, tokens: int
    ) -> Batch:
        data, inputs = self.config.data, self.inputs(sample, labels.part, frames, tokens)
        mask = pad(examples.supervised_words(sample, labels, data.labelled), len(inputs.word_mask))
        return Batch(inputs, examples.targets(sample, labels, frames, data.candidates, mask))

    def fake_example(self, rng: Rng, frames: int) -> Batch:
        return examples.fake_example(rng, frames, self.config.data.candidates, self._widths)

    def decode(
        self, sample: Candidates, windows: WindowOutputs, options: DecodeOptions
    ) -> Grounding:
        """Averages the corrections of overlapping windows, and applies them."""
        totals, counts = CandidateOutputs.zeros(sample), CandidateOutputs.zeros(sample)
        for window, corrections in windows:
            timesteps = range(len(sample))[window]
            tubes, rows, cells = examples.assign_queries(
                sample, timesteps, self.config.data.candidates
            )
            pairs = np.s_[: len(tubes), : len(sample.words)]
            indices = {  # Each output's index in the whole video, and in the padded window.
                "presence": (tubes, pairs),
                "choice": (tubes, pairs),
                "inside": (window, slice(len(timesteps))),
                "boxes": (rows, cells),
            }
            if corrections.chance is not None:
                indices["chance"] = indices["inside"]
            for name, (target, source) in indices.items():
                getattr(totals, name)[target] += getattr(corrections, name)[source]
                getattr(counts, name)[target] += 1
        mean = CandidateOutputs(*(t / c.clip(1) for t, c in zip(totals, counts, strict=True)))
        # Data that labels only subjects is scored as with `--subject`, which always answers,
        # unless the model has been taught to say no.
        always = options.subject or (sample.subject and not self.assets.has_absent_sentences)
        return CandidateDecoder(sample, mean, options.threshold, always_answers=always).decode()
