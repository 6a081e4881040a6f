"""From stored records to the padded arrays of one example."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from omnistvg_jax.backbones.roberta import MAX_TOKENS
from omnistvg_jax.errors import UserError
from omnistvg_jax.media import jpeg
from omnistvg_jax.preprocessing import augment
from omnistvg_jax.preprocessing.sampling import Clip
from omnistvg_jax.preprocessing.text import Tokenizer
from omnistvg_jax.splits import Summary
from omnistvg_jax.structs import Batch, TubeInputs, TubeTargets, pad

_BENCHMARK_TOKENS = 30  # The paper's sentence length.


class Examples:
    def __init__(self, config: ConfigDict, tokenizer_json: str) -> None:
        self._config, self._tokenizer_json = config, tokenizer_json

    @functools.cached_property
    def tokenize(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_json)

    def token_length(self, summaries: Sequence[Summary]) -> int:
        longest, max_words = 1, self._config.model.max_words
        for summary in summaries:
            caption = summary["caption"]
            where, words = f"The caption of {summary['key']!r}", len(caption.split())
            if words > max_words:
                raise UserError(
                    f"{where} has {words} words, but model.max_words is {max_words}. Shorten it, "
                    "or train with a larger model.max_words."
                )
            tokens = max(len(self.tokenize(c)) for c in {caption, augment.mirror_sentence(caption)})
            if tokens > MAX_TOKENS:
                raise UserError(f"{where} has {tokens} tokens; the limit is {MAX_TOKENS}.")
            longest = max(longest, tokens)
        return -(-longest // 8) * 8

    def inputs(self, clip: Clip, frames: int, tokens: int) -> TubeInputs:
        ids = np.array(self.tokenize(clip.caption), np.int32)
        return TubeInputs(
            frames=jpeg.decode(clip.jpegs, frames),
            frame_mask=np.arange(frames) < len(clip.jpegs),
            tokens=pad(ids, tokens),
            token_mask=np.arange(tokens) < len(ids),
            token_words=pad(np.array(self.tokenize.words(clip.caption), np.int32), tokens),
        )

    def training(
        self,
        record: dict[str, Any],
        classes: Sequence[int],
        window: slice,
        rng: np.random.Generator,
        frames: int,
        tokens: int,
    ) -> Batch:
        queries, settings = self._config.model.num_queries, self._config.augment
        labels = record.get("sentence", record)
        # With more objects than queries, those seen for longest are kept.
        kept = np.argsort(-labels["box_mask"].sum(0), kind="stable")[:queries]
        boxes, box_mask = labels["boxes_cxcywh"][window, kept], labels["box_mask"][window, kept]
        view = augment.draw_view(
            boxes[box_mask], rng, min_crop=settings.min_crop, flip=settings.flip
        )
        clip = dataclasses.replace(Clip.from_record(record), caption=labels["caption"].decode())
        clip = clip.select(window)
        if view[0] > view[2]:
            clip = dataclasses.replace(clip, caption=augment.mirror_sentence(clip.caption))
        targets = TubeTargets(
            boxes_cxcywh=pad(augment.boxes_in_view(boxes, view), frames, queries),
            box_mask=pad(box_mask, frames, queries),
            classes=pad(np.array(classes, np.int32)[kept], queries),
            span=labels["span"] - np.int32(window.start),
        )
        return Batch(self.inputs(clip, frames, tokens).replace(view=view), targets)

    def noise(self, rng: np.random.Generator, frames: int) -> Batch:
        """Returns a random example with three objects in the middle half of its frames."""
        model, canvas = self._config.model, self._config.data.canvas
        queries, span = model.num_queries, np.array([frames // 4, (3 * frames - 1) // 4], np.int32)
        inside = (np.arange(frames) >= span[0]) & (np.arange(frames) <= span[1])
        inputs = TubeInputs(
            frames=rng.integers(256, size=(frames, *canvas, 3), dtype=np.uint8),
            frame_mask=np.ones(frames, bool),
            tokens=rng.integers(model.text.vocabulary, size=_BENCHMARK_TOKENS, dtype=np.int32),
            token_mask=np.ones(_BENCHMARK_TOKENS, bool),
            token_words=np.arange(_BENCHMARK_TOKENS, dtype=np.int32),
            view=np.array([0.9, 0.1, 0.1, 0.9], np.float32),
        )
        targets = TubeTargets(
            boxes_cxcywh=rng.uniform(0.2, 0.6, (frames, queries, 4)).astype(np.float32),
            box_mask=inside[:, None] & (np.arange(queries) < 3),
            classes=np.arange(queries, dtype=np.int32) % min(model.max_words, _BENCHMARK_TOKENS),
            span=span,
        )
        return Batch(inputs, targets)
