"""The vision-language model: SmolVLM2 with its weights, asked questions about an image."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import logsumexp

from omnistvg_jax.core.arrays import pad
from omnistvg_jax.core.errors import UserError
from omnistvg_jax.language import text
from omnistvg_jax.networks import smolvlm
from omnistvg_jax.networks.attention import BlockSpec
from omnistvg_jax.pretrained import hub, layouts, model_configs

DEFAULT = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
NONE = "none"  # The name that asks for no verifier.
_START = "<|im_start|>User:<fake_token_around_image><global-img>{}<fake_token_around_image>"
_END = "<end_of_utterance>\nAssistant:"
_ANSWERS = " Yes", " yes", " No", " no"
# The tokens for questions in one forward pass. One length is compiled, and more take more passes.
_QUESTION_TOKENS = 48
_CACHED_IMAGES = 64


class Verifier:
    def __init__(self, source: str = DEFAULT) -> None:
        self.source, config = source, model_configs.read(source, "smolvlm")
        vision, width = hub.vision_tower(config, low_precision=True), config.text_config.hidden_size
        self._size = (config.vision_config.image_size,) * 2
        encoder = smolvlm.ImageEncoder(vision, config.scale_factor, width)
        self._images = hub.Tower(encoder, source, layouts.SMOLVLM, np.zeros((*self._size, 3), "B"))

        self._tokenize = text.Tokenizer(text.read_tokenizer(source), cased=True)
        count = vision.spec.positions // config.scale_factor**2
        self._start = self._tokenize.verbatim(_START.format("<image>" * count))
        self._end = self._tokenize.verbatim(_END)
        self._answers = np.array([self._tokenize.verbatim(a)[0] for a in _ANSWERS], np.int32)
        decoder = smolvlm.Decoder(_llama_spec(config.text_config), config.image_token_id)
        example = self._pack(np.zeros((count, width), np.float32), [])
        self._decoder = hub.Tower(decoder, source, layouts.SMOLVLM, example)
        self._cached_image = functools.lru_cache(_CACHED_IMAGES)(self._embed)
        self._cached_answers = functools.lru_cache(_CACHED_IMAGES)(self._answer)

    def log_odds(self, image: Image.Image, questions: Sequence[str]) -> np.ndarray:
        """Returns the log odds of "yes" against "no" for each question about the image."""
        square = image.resize(self._size, Image.Resampling.LANCZOS).tobytes()
        return self._cached_answers(square, tuple(questions))

    def _embed(self, square: bytes) -> np.ndarray:
        [tokens] = self._images([np.frombuffer(square, np.uint8).reshape(*self._size, 3)])
        return tokens.astype(np.float32)

    def _answer(self, square: bytes, questions: tuple[str, ...]) -> np.ndarray:
        groups, odds = list(_fill_passes(list(map(self._encode, questions)))), []
        image = self._cached_image(square)
        outputs = self._decoder(self._pack(image, group) for group in groups)
        for group, logits in zip(groups, outputs, strict=True):
            last = logits[len(self._start) - 1 + np.cumsum(list(map(len, group)))]
            yes, no = logsumexp(last.reshape(len(group), 2, -1), -1).T
            odds += list(yes - no)
        return np.array(odds)

    def _encode(self, question: str) -> list[int]:
        """Cuts a question that is too long. Angle brackets could spell the model's own tokens."""
        tokens = self._tokenize(question.replace("<", " "))
        return tokens[: _QUESTION_TOKENS - len(self._end)] + self._end

    def _pack(self, image: np.ndarray, questions: list[list[int]]) -> tuple[np.ndarray, ...]:
        parts, start = [self._start, *questions], len(self._start)
        segments = [[number] * len(part) for number, part in enumerate(parts)]
        positions = [range(start), *(range(start, start + len(part)) for part in questions)]
        rows = (np.fromiter(itertools.chain(*x), np.int32) for x in (parts, segments, positions))
        return image, *(pad(row, start + _QUESTION_TOKENS) for row in rows), self._answers


def load(source: str | None) -> Verifier | None:
    """Loads the named model, the default one for None, or no model for "none"."""
    try:
        return None if source == NONE else Verifier(source or DEFAULT)
    except UserError as error:
        raise UserError(
            f'{error}\nTo do without it, pass --verifier none, or verifier="none" in Python. The '
            "engine then takes every sentence to be true of the objects that it finds."
        ) from error


def _fill_passes(questions: list[list[int]]) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    for question in questions:
        if sum(map(len, group)) + len(question) > _QUESTION_TOKENS:
            yield group
            group = []
        group.append(question)
    if group:
        yield group


def _llama_spec(config: Any) -> smolvlm.LlamaSpec:
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    return smolvlm.LlamaSpec(
        BlockSpec(*sizes, **hub.low_precision_options()),
        getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        config.num_hidden_layers,
        config.vocab_size,
        config.rms_norm_eps,
        getattr(config, "rope_parameters", vars(config))["rope_theta"],
    )
