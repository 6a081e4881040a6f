"""The head that predicts which word of the sentence names each query's box."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.networks.attention import MASKED_LOGIT
from omnistvg_jax.networks.layers import layer_norm
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.ops import cells

_POOLING_SIGMA = 0.3  # Of the Gaussian that pools the cells under a box, relative to its size.


class WordHead(nn.Module):
    """Scores each word by its similarity to the visual features pooled under a box.

    Both are taken before the multimodal encoder, which mixes all words into every token.
    """

    max_words: int
    grid: tuple[int, int]
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(
        self,
        states: jax.Array,
        boxes_cxcywh: jax.Array,
        appearance: jax.Array,
        text: jax.Array,
        token_words: jax.Array,
    ) -> jax.Array:
        """Returns class logits [B, K, T, Q, max_words + 1], of which the last is "no object".

        Args:
            states: [B, K, T, Q, D] the queries after each decoder layer.
            boxes_cxcywh: [B, K, T, Q, 4].
            appearance: [B, T, S, D].
            text: [B, L, D].
            token_words: [B, L] each token's word, or -1.
        """
        width, positions = states.shape[-1], jnp.arange(self.max_words)
        member = token_words[:, None] == positions[:, None]
        words = member / jnp.maximum(member.sum(-1, keepdims=True), 1) @ text
        before = jnp.pad(words[:, :-1], ((0, 0), (1, 0), (0, 0)))  # As "red" in "red square".
        words = nn.Dense(width, name="words")(jnp.concatenate([words, before], axis=-1))

        centres, sizes = jnp.split(jax.lax.stop_gradient(boxes_cxcywh), 2, axis=-1)
        sigmas = _POOLING_SIGMA * sizes.clip(min=0.01)
        pooling = nn.softmax(cells.gaussian_logits(centres, sigmas, *self.grid))
        pooled = jnp.einsum("bktqs,btsd->bktqd", pooling, appearance)
        # The visual projection. Checkpoints know it as "look".
        visual = nn.Dense(width, name="look")(layer_norm(self.dtype, "norm")(pooled))
        # The query tells apart objects of similar appearance, such as a chaser and the chased.
        visual += nn.Dense(width, kernel_init=nn.initializers.zeros, name="query")(states)

        match = jnp.einsum("bktqd,bcd->bktqc", visual, words) / width**0.5
        in_sentence = positions <= token_words.max(-1)[:, None, None, None, None]
        word_logits = nn.log_softmax(jnp.where(in_sentence, match, MASKED_LOGIT))
        absent = MLP(1, 3, dtype=self.dtype, name="absent")(states)
        # This concatenates `word_logits - absent` and `absent`. Written that way, small shapes
        # fail to compile for a GPU.
        sign = jnp.where(jnp.arange(self.max_words + 1) < self.max_words, -1, 1)
        return jnp.pad(word_logits, [(0, 0)] * 4 + [(0, 1)]) + sign * absent
