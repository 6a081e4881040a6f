"""What models of tubes share: their sentences, examples and linking."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax

from omnistvg_jax.core.arrays import Batch, Params, pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.grounding import Grounding, Occurrence
from omnistvg_jax.language import phrases, text
from omnistvg_jax.language.words import mirror_sentence
from omnistvg_jax.media import jpeg, sampling
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.base import DecodeOptions, Model, Rng, WindowOutputs
from omnistvg_jax.models.calibration import Calibration
from omnistvg_jax.models.omnitube import classes, decoding, examples, merging
from omnistvg_jax.models.omnitube.config import TubeAssets, TubeConfig
from omnistvg_jax.networks.backbones.roberta import MAX_TOKENS
from omnistvg_jax.networks.losses.tubes import class_probabilities
from omnistvg_jax.networks.regions import scored_spans
from omnistvg_jax.networks.structs import TubeInputs
from omnistvg_jax.ops import boxes, buckets, windows
from omnistvg_jax.pipelines.checks import object_count
from omnistvg_jax.pipelines.checks.diagnostics import Problem
from omnistvg_jax.pipelines.records import TubeLabels, TubeSample, TubeSummary
from omnistvg_jax.pipelines.splits import Split

# The shipped configs freeze these, which is right only where they are pretrained.
_PRETRAINED_AND_FROZEN = (
    "appearance/*",
    "appearance/stem/*",
    "appearance/stage1_*",
    "motion/*",
    "text/*",
)


class TubeModel(Model):
    """A subclass gives a `network` that maps `TubeInputs` to `TubeOutputs`."""

    NAME = "A model of tubes."
    CONSTANTS: ClassVar[tuple[str, ...]] = ("appearance/*/norm/*",)
    OPTIONAL_PARTS = ("appearance", "motion", "text", "temporal_decoder", "regions")
    config: TubeConfig
    assets: TubeAssets

    @property
    def num_classes(self) -> int:
        return self.postprocessor.classes.count

    @functools.cached_property
    def tokenize(self) -> text.Tokenizer:
        return text.Tokenizer(self.assets.tokenizer, cased=self.assets.cased)

    @functools.cached_property
    def postprocessor(self) -> decoding.TubePostprocessor:
        kind = classes.ClassVocabulary(self.config.model.max_words, self.assets.categories)
        return decoding.TubePostprocessor(kind, self.config.inference, self.calibration())

    def calibration(self, stored: Mapping[str, Any] | None = None) -> Calibration | None:
        if self.config.inference.keep_threshold != "auto":
            return None
        if stored:
            return Calibration.read(stored, "calibration")
        return Calibration.prior(self.config.loss.no_object_weight)

    def check_assets(self) -> None:
        _ = self.tokenize
        if (self.config.model.classes == "category") != bool(self.assets.categories):
            raise ValueError("its 'categories' do not go with model.classes")
        if not all(isinstance(words, list) for words in (self.assets.categories or {}).values()):
            raise ValueError("each of its 'categories' needs a list of words")

    def frozen_at_random(self) -> list[str]:
        """A random stem alone is a fixed projection of the pixels, on which the demo saves time."""
        frozen = self.config.optimizer.frozen
        return [
            pattern
            for pattern in frozen
            if pattern in _PRETRAINED_AND_FROZEN
            and (
                (part := pattern.partition("/")[0]) in self.config.code
                or (not self._is_pretrained(part) and frozen != ("appearance/stem/*",))
            )
        ]

    def _is_pretrained(self, part: str) -> bool:
        return getattr(getattr(self.config, "weights", None), "pretrained", True)

    def without_data(self) -> Self:
        if (model := self.config.model).tokenizer == "words" or model.classes == "category":
            return super().without_data()
        assets = dataclasses.replace(
            self.assets, tokenizer=text.download_tokenizer(model.tokenizer)
        )
        return dataclasses.replace(self, assets=assets)

    def fit(
        self, train: Split[TubeSummary], read: Callable[[Any], TubeSample], *, inherit: bool
    ) -> Self:
        model, summaries = self.config.model, train.summaries
        captions, categories = [summary.caption for summary in summaries], None
        said = [*captions, *map(mirror_sentence, captions)]
        if model.classes == "category":
            categories = classes.fit_categories(summaries, train.position_base)
        if inherit:
            classes.check_inherited(categories, self.assets.categories)
            tokenizer = text.extend_vocabulary(self.assets.tokenizer, said, model.text.vocabulary)
            fitted = dataclasses.replace(
                self, assets=dataclasses.replace(self.assets, tokenizer=tokenizer)
            )
        else:
            if model.tokenizer == "words":
                tokenizer = text.fit_tokenizer(said)
            else:
                tokenizer = text.download_tokenizer(model.tokenizer)
            assets = dataclasses.replace(self.assets, tokenizer=tokenizer, categories=categories)
            fitted = dataclasses.replace(self, assets=assets)
        if (needed := fitted.tokenize.vocabulary) > model.text.vocabulary:
            raise UserError(
                f"The tokenizer has {needed} tokens, but the text encoder has room for "
                f"{model.text.vocabulary}. Pass --config.model.text.vocabulary={needed}."
            )
        object_count.check(summaries, "model.num_queries", model.num_queries)
        return fitted

    def problems(self, truth: Grounding) -> Iterator[Problem]:
        model = self.config.model
        yield from object_count.problems(truth, "model.num_queries", model.num_queries)
        if (words := len(truth.caption.split())) > model.max_words:
            yield Problem(f"The caption has {words} words. Shorten it, or raise model.max_words.")

    def check_sentence(self, sentence: str, wanted: DecodeOptions) -> None:
        self._tokens(phrases.strip_brackets(sentence))

    def max_tokens(self, split: Split) -> int:
        return max(self._tokens(s.caption, f"The caption of {s.key!r}") for s in split.summaries)

    def _tokens(self, caption: str, name: str = "The sentence") -> int:
        if (words := len(caption.split())) > (most := self.config.model.max_words):
            raise UserError(
                f"{name} has {words} words, but model.max_words is {most}. Shorten it, or train "
                "with a larger model.max_words."
            )
        tokens = max(len(self.tokenize(said)) for said in {caption, mirror_sentence(caption)})
        if tokens > MAX_TOKENS:
            raise UserError(f"{name} has {tokens} tokens; the limit is {MAX_TOKENS}.")
        return tokens

    def encode_video(self, video: Video, most: int) -> sampling.SampledFrames:
        data = self.config.data
        return sampling.sample_jpegs(video, rate=data.fps, most=most, size=data.canvas)

    def build_query(
        self, watched: sampling.SampledFrames, sentence: str, wanted: DecodeOptions
    ) -> TubeSample:
        video = watched.video
        about = video.num_frames, video.fps, video.width, video.height
        return TubeSample(
            phrases.strip_brackets(sentence), watched.samples, watched.frame_ids, *about
        )

    def inputs(self, question: TubeSample, part: slice, frames: int, tokens: int) -> TubeInputs:
        ids, jpegs = np.array(self.tokenize(question.caption), np.int32), question.jpegs[part]
        tokens = max(tokens, buckets.round_up(len(ids)))
        return TubeInputs(
            frames=jpeg.decode(jpegs, frames),
            frame_mask=np.arange(frames) < len(jpegs),
            tokens=pad(ids, tokens),
            token_mask=np.arange(tokens) < len(ids),
            token_words=pad(np.array(self.tokenize.words(question.caption), np.int32), tokens),
        )

    def example(
        self, question: TubeSample, labels: TubeLabels, rng: Rng, frames: int, tokens: int
    ) -> Batch:
        named = self.postprocessor.classes.of_objects(labels)
        view, targets = examples.targets(labels, named, self.config, rng, frames)
        if view[0] > view[2]:
            question = dataclasses.replace(question, caption=mirror_sentence(question.caption))
        return Batch(self.inputs(question, slice(None), frames, tokens).replace(view=view), targets)

    def fake_example(self, rng: Rng, frames: int) -> Batch:
        return examples.fake_example(self.config, rng, frames)

    def random_inputs(self, rng: Rng, videos: int, frames: int) -> TubeInputs:
        return super().random_inputs(rng, videos, frames).replace(view=None)

    def infer(self, params: Params, inputs: TubeInputs) -> decoding.FrameOutputs:
        outputs, inference = self.apply(params, inputs), self.config.inference
        logits, inside = outputs.class_logits[:, -1], outputs.inside_logits[:, -1]
        if outputs.regions is None:
            ends = outputs.boundary_logits[:, -1]
        else:
            spans = scored_spans(outputs.regions, inference.scoring)
            ends = decoding.boundaries_of_best(
                *spans, inference.inside_weight * inside, inputs.frame_mask
            )
        chances = class_probabilities(logits, self.config.loss.class_loss)
        return decoding.FrameOutputs(outputs.boxes_cxcywh[:, -1], logits, chances, ends, inside)

    def decode(
        self, question: TubeSample, passes: WindowOutputs, wanted: DecodeOptions
    ) -> Grounding:
        """Each window offers an occurrence, which joins its neighbours' if the event goes on.

        One that overlaps a surer one is left out.
        """
        offered, seen = [], []
        for part, padded in passes:
            outputs = padded.first(part.stop - part.start)
            found = self.postprocessor(outputs, question, part.start, wanted)
            surety = softmax(outputs.boundary_logits, axis=0).max(0).prod()
            score = float(surety * max((tube.score or 0 for tube in found.tubes), default=0))
            offered.append(Occurrence(found.start, found.end, score, found.tubes))
            first, last = self.postprocessor.span(outputs)
            seen.append([(part.start, part.stop), (part.start + first, part.start + last + 1)])
        chains = windows.group_by_event(np.array(seen), [one.score for one in offered])
        most = 1 if wanted.subject else self.config.inference.max_tubes
        offered = [merging.merge_occurrences([offered[n] for n in chain], most) for chain in chains]
        spans = np.array([(one.start, one.end) for one in offered])
        best, *others = (
            offered[index] for index in boxes.non_maximum_suppression(spans, 0, len(spans))
        )
        found = decoding.grounding(question, best.start, best.end, list(best.tubes))
        return found.with_occurrences([best, *(one for one in others if one.tubes)])
