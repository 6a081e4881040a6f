"""RGTR behind the `Model` interface."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np

from omnistvg_jax.core.arrays import Batch, Params, pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.formats.feature_files import normalized
from omnistvg_jax.formats.grounding import Grounding
from omnistvg_jax.language import phrases
from omnistvg_jax.media.sampling import SampledFrames
from omnistvg_jax.media.video import Video
from omnistvg_jax.models.base import DecodeOptions, Model, Rng, WindowOutputs
from omnistvg_jax.models.rgtr.config import FeatureProvenance, RgtrAssets, RgtrConfig
from omnistvg_jax.networks import precision
from omnistvg_jax.networks.regions import FIXED_ANCHORS, scored_spans
from omnistvg_jax.networks.rgtr.model import WORD_STATISTICS, Rgtr, prelu
from omnistvg_jax.networks.structs import MomentInputs, MomentTargets
from omnistvg_jax.ops import boxes, buckets, windows
from omnistvg_jax.pipelines.records import MomentLabels, MomentSample, MomentSummary
from omnistvg_jax.pipelines.splits import Split
from omnistvg_jax.pretrained import clips, hub
from omnistvg_jax.pretrained.sentences import SentenceEncoder

_SAMPLED_SENTENCES = 1000
_KEPT = 10
_BENCHMARK_TOKENS = 32


class RgtrModel(Model):
    NAME = "RGTR: it finds moments, and no boxes."
    SLOTS = (*Model.SLOTS, "network")
    CONSTANTS = (FIXED_ANCHORS, WORD_STATISTICS)
    config: RgtrConfig
    assets: RgtrAssets

    @functools.cached_property
    def network(self) -> nn.Module:
        model, xavier = self.config.model, nn.initializers.xavier_uniform()
        network = self.own_code("network") or Rgtr
        return network(model, precision.block_spec(model, activation=prelu, kernel_init=xavier))

    def pretrained(self) -> Params:
        fitted = {FIXED_ANCHORS: self.assets.anchors, WORD_STATISTICS: self.assets.word_statistics}
        used = {path: rows for path, rows in fitted.items() if rows and path in self.shapes}
        return {path: np.array(rows, np.float32) for path, rows in used.items()}

    def fit(
        self, train: Split[MomentSummary], read: Callable[[Any], MomentSample], *, inherit: bool
    ) -> Self:
        config, summaries, assets = self.config, train.summaries, self.assets
        if bare := [summary.key for summary in summaries if not summary.windows]:
            raise UserError(f"{train.source}: query {bare[0]} has no 'relevant_windows' to learn.")
        if not inherit:
            statistics = []
            if config.model.standardize:
                sample = summaries[:: -(-len(summaries) // _SAMPLED_SENTENCES)]
                words = np.concatenate([read(summary).words for summary in sample], dtype=float)
                statistics = [words.mean(0).tolist(), (words.std(0) + 1e-4).tolist()]
            spans = np.concatenate([s.spans(config.data.clip_seconds) for s in summaries])
            anchors = config.model.regions.fit(spans, config.seed)
            features = FeatureProvenance(**train.builder_info)
            assets = RgtrAssets(features=features, word_statistics=statistics, anchors=anchors)
        longest = max(assets.longest, *(summary.length for summary in summaries))
        return dataclasses.replace(self, assets=dataclasses.replace(assets, longest=longest))

    def check_assets(self) -> None:
        if not isinstance(self.assets.longest, int) or self.assets.longest < 1:
            raise ValueError("it lacks 'longest', the clips of the longest training video")
        if not (self.assets.features.clip_seconds > 0 and len(self.assets.features.video_widths)):
            raise ValueError("its 'features' do not say how they were made")

    def check_raw_video(self) -> None:
        _ = self._encoders

    @functools.cached_property
    def _encoders(self) -> tuple[clips.ClipEncoder, SentenceEncoder]:
        data, trained = self.config.data, self.assets.features
        extractor, encoder = (
            hub.canonical_name(data.extractor),
            hub.canonical_name(data.sentence_encoder),
        )
        trained.check_same(extractor=extractor, sentence_encoder=encoder)
        extractor, encoder = trained.extractor or extractor, trained.sentence_encoder or encoder
        if len(trained.video_widths) > 1 or not encoder:
            raise UserError(
                "This model reads features that cannot be made here, such as SlowFast's, so it "
                "cannot take a raw video. Train on features from `omnistvg features`."
            )
        if not extractor:
            raise UserError(
                "This model's features came from an unknown extractor. If they are CLIP's, name "
                "it, as in --config.data.extractor=openai/clip-vit-base-patch32."
            )
        frames, sentences = clips.ClipEncoder(extractor), SentenceEncoder(encoder)
        trained.check_same(video_widths=[frames.width])
        if sentences.width != data.sentence_width:
            raise UserError(
                f"{encoder} gives features of width {sentences.width}, not {data.sentence_width}."
            )
        return frames, sentences

    def check_sentence(self, sentence: str, wanted: DecodeOptions) -> None:
        if wanted.subject:
            raise UserError("RGTR finds moments and no objects, so it has no tube for a subject.")
        self._encoders[1].tokens(phrases.strip_brackets(sentence))

    def max_tokens(self, split: Split) -> int:
        self.assets.features.check_same(**split.builder_info)
        return max(summary.tokens for summary in split.summaries)

    @property
    def window(self) -> int:
        return self.assets.longest

    def encode_video(self, video: Video, most: int) -> SampledFrames:
        return self._encoders[0](video, self.assets.features.clip_seconds, most)

    def build_query(
        self, watched: SampledFrames, sentence: str, wanted: DecodeOptions
    ) -> MomentSample:
        caption, encode, video = phrases.strip_brackets(sentence), self._encoders[1], watched.video
        [words] = encode([encode.tokens(caption)], batch=1)
        rows, seconds = np.stack(watched.samples[:]), self.assets.features.clip_seconds
        if len(rows) < clips.count_clips(video, seconds):  # It was thinned.
            seconds = video.duration / len(rows)
        return MomentSample(caption, normalized(rows), normalized(words), seconds, video.duration)

    def inputs(self, question: MomentSample, part: slice, frames: int, tokens: int) -> MomentInputs:
        rows, words = question.clips[part], question.words
        tokens = max(tokens, buckets.round_up(len(words)))
        masks = np.arange(frames) < len(rows), np.arange(tokens) < len(words)
        return MomentInputs(pad(rows, frames), masks[0], pad(words, tokens), masks[1])

    def example(
        self, question: MomentSample, labels: MomentLabels, rng: Rng, frames: int, tokens: int
    ) -> Batch:
        targets = _targets(labels, len(question), self.config, rng, frames)
        return Batch(self.inputs(question, slice(None), frames, tokens), targets)

    def fake_example(self, rng: Rng, frames: int) -> Batch:
        data = self.config.data
        rows = rng.normal(size=(frames, sum(data.video_widths))).astype(np.float16)
        words = rng.normal(size=(_BENCHMARK_TOKENS, data.sentence_width)).astype(np.float16)
        labels = MomentLabels(spans=np.sort(rng.random(4)).reshape(2, 2))
        return self.example(MomentSample("", rows, words, 1, frames), labels, rng, frames, 0)

    def infer(self, params: Params, inputs: MomentInputs) -> tuple[jax.Array, ...]:
        """Returns spans [B, Q, 2] as fractions, their scores [B, Q] and saliency [B, T]."""
        outputs = self.apply(params, inputs)
        return *scored_spans(outputs.regions, self.config.inference.scoring), outputs.saliency

    def decode(
        self, question: MomentSample, passes: WindowOutputs, wanted: DecodeOptions
    ) -> Grounding:
        """Ranks the spans of all the windows together, and leaves out those that repeat another.

        The windows' best spans are first joined, where an event goes on from one to the next.
        """
        inference, rows, saliency = self.config.inference, [], np.full(len(question), -np.inf)
        seen = []
        for part, (spans, scores, salient) in passes:
            length = part.stop - part.start
            spans = spans.clip(0, 1) if length < len(question) else spans
            ends = part.start + spans.astype(float) * length
            seconds = (ends.round() if inference.round_to_clips else ends) * question.clip_seconds
            rows.append(np.column_stack([seconds.clip(0, question.duration), scores]))
            seen.append([(part.start, part.stop), ends[scores.argmax()]])
            saliency[part] = np.maximum(saliency[part], salient[:length])
        bests = [own[own[:, 2].argmax()] for own in rows]  # Views, which are widened in place.
        for chain in windows.group_by_event(np.array(seen), [best[2] for best in bests]):
            span = bests[chain[0]][0], bests[chain[-1]][1]
            for index in chain:
                bests[index][:2] = span
        found = np.concatenate(rows)
        found = found[np.argsort(-found[:, 2], kind="stable")].round(4)
        moments = found[boxes.non_maximum_suppression(found[:, :2], inference.nms, _KEPT)]
        moments = (
            moments if wanted.threshold is None else moments[moments[:, 2] >= wanted.threshold]
        )
        return Grounding(question.caption, moments=moments, saliency=saliency.round(4))


def _targets(
    labels: MomentLabels, length: int, config: RgtrConfig, rng: Rng, frames: int
) -> MomentTargets:
    # With more moments than queries, every query gets one, so none is taught to find nothing.
    moments, most = labels.spans, config.model.regions.count
    relevant, grades = np.zeros(length, bool), np.zeros(length, np.float32)
    if rated := labels.grades:
        clip_ids, values = np.array(rated).T
        relevant[clip_ids.astype(int)], grades[clip_ids.astype(int)] = True, values
    else:
        for start, end in (moments * length).round(4):
            first = min(int(start), length - 1)
            grades[first : max(int(end), first + 1)] = 1
            relevant[first : max(int(np.ceil(end)), first + 1)] = True
    inside, outside = np.flatnonzero(relevant if rated else grades), np.flatnonzero(~relevant)
    pairs = np.stack([rng.choice(inside, 2), rng.choice(outside if len(outside) else inside, 2)], 1)
    if not len(outside):
        pairs[:, 1] = pairs[:, 0]
    if rated:
        order = inside[np.argsort(grades[inside], kind="stable")]
        pairs[: 1 if len(outside) else 2] = order[-1], order[0]
    drawn = boxes.to_cxcywh(rng.permutation(moments)[:most]).astype(np.float32)
    return MomentTargets(
        spans=pad(drawn, most),
        span_mask=np.arange(most) < len(drawn),
        relevant=pad(relevant, frames),
        grades=pad(grades, frames),
        pairs=pairs.astype(np.int32),
    )
