"""`:open`'s network: OmniTube's blocks over a detector's tubes. Every output starts at zero."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from omnistvg_jax.core.recipe import NetworkConfig
from omnistvg_jax.core.typed import BelowOne, Layers
from omnistvg_jax.networks import positions
from omnistvg_jax.networks.attention import MASKED_LOGIT, BlockSpec
from omnistvg_jax.networks.mlp import MLP
from omnistvg_jax.networks.omnitube import encoder
from omnistvg_jax.networks.omnitube.decoders import DecoderLayer
from omnistvg_jax.networks.omnitube.encoder import Tokens
from omnistvg_jax.networks.structs import CandidateInputs, Corrections
from omnistvg_jax.ops.vectors import l2_normalize

EMBEDDING_MEANS = "means/*"
_BOX_STEP = 0.1  # Of a box's size, for an output of 1.
_EVIDENCE_STEP = 0.25  # Logits span about four units, and the other evidence one.
_zeros = nn.initializers.zeros


class CorrectorConfig(NetworkConfig):
    encoder_layers: Layers
    decoder_layers: Layers
    feature_dropout: BelowOne


def _mean(x: jax.Array, weights: jax.Array, axis: int) -> jax.Array:
    """`weights` lacks the last axis of `x`."""
    weights = weights[..., None]
    return (x * weights).sum(axis) / jnp.maximum(weights.sum(axis), 1e-6)


class Means(nn.Module):
    """Takes from embeddings what all of the training split's share, which is most of them."""

    @nn.compact
    def __call__(self, **embeddings: jax.Array) -> list[jax.Array]:
        return [
            l2_normalize(l2_normalize(x) - self.param(name, _zeros, x.shape[-1:]))
            for name, x in embeddings.items()
        ]


class Corrector(nn.Module):
    """Beside the transformer, plain products of words and features learn from few videos."""

    config: CorrectorConfig
    spec: BlockSpec

    @nn.compact
    def __call__(self, inputs: CandidateInputs, *, train: bool = False) -> Corrections:
        looks, scenes, words = Means(name="means")(
            keys=inputs.keys, scenes=inputs.scenes, words=inputs.words
        )
        tubes, frames, text = self._transform(inputs, looks, scenes, words, train)

        def head(outputs: int, name: str) -> MLP:
            return MLP(outputs, 2, output_kernel_init=_zeros, dtype=self.spec.dtype, name=name)

        inside = self.param("span_trust", _zeros, ()) * inputs.inside
        inside += head(1, "span_head")(frames)[..., 0]
        inside += self._actions(inputs, looks, scenes, words)
        # A tube is judged by the frames that are taken to hold the event.
        during = jax.lax.stop_gradient(nn.sigmoid(inputs.inside + inside)) * inputs.frame_mask
        weights = during[..., None] * inputs.box_mask
        covered = weights.sum(1) / jnp.maximum(during.sum(1, keepdims=True), 1e-6)
        detected = jnp.einsum("btqd,bld->btql", *map(_f32, (inputs.keys, inputs.words)))
        detected = _mean(detected + inputs.offsets[..., None], weights, 1)
        leads = detected - detected.max(1, keepdims=True, where=covered[..., None] > 0, initial=-20)
        measured = jnp.broadcast_arrays(leads * _EVIDENCE_STEP, covered[..., None], inputs.presence)
        clues = jnp.concatenate(
            [inputs.tube_features * _EVIDENCE_STEP, jnp.stack(measured, -1)], -1
        )
        dense = functools.partial(nn.Dense, self.spec.width, dtype=self.spec.dtype)
        pairs = dense(name="pair_clues")(clues) + _mean(tubes, weights, 1)[:, :, None]
        scores = head(2, "word_head")(pairs + dense(name="pair_words")(text)[:, None])
        scores += nn.Dense(2, kernel_init=_zeros, name="word_clues")(clues)
        look, place = (_mean(x, weights, 1) for x in (looks, _place(inputs.boxes_cxcywh)))
        scores += self._nouns(inputs, look, words)[..., None]
        which = self._which(inputs, look, place, words)
        return Corrections(
            presence=scores[..., 0],
            choice=scores[..., 1] + which,
            boxes=_BOX_STEP * head(4, "box_head")(tubes),
            inside=inside,
        )

    @nn.nowrap
    def _transform(
        self,
        inputs: CandidateInputs,
        looks: jax.Array,
        scenes: jax.Array,
        words: jax.Array,
        train: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the states of tubes [B, T, Q, D], of frames [B, T, D] and of words [B, L, D]."""
        config, spec, mask = self.config, self.spec, inputs.frame_mask
        drop = nn.Dropout(config.feature_dropout, deterministic=not train, name="feature_dropout")

        def project(name: str, features: jax.Array, *clues: jax.Array) -> jax.Array:
            joined = jnp.concatenate([drop(features), *clues], -1)
            start = nn.initializers.normal(0.3)  # The features are unit vectors.
            return nn.Dense(spec.width, dtype=spec.dtype, kernel_init=start, name=name)(joined)

        def tokens(features: jax.Array, real: jax.Array) -> Tokens:
            shape = (*mask.shape, *features.shape[2:])
            real = jnp.broadcast_to(real, shape[:3])
            return Tokens(jnp.broadcast_to(features, shape), jnp.zeros(shape[2:]), real)

        heads = inputs.roles[:, None, :, 0]
        clues = _mean(inputs.tube_features, heads, 2)[:, None] * _EVIDENCE_STEP
        clues = jnp.broadcast_to(clues, (*inputs.box_mask.shape, clues.shape[-1]))
        order = positions.time_code(words.shape[1], 8) * inputs.word_mask[..., None] / 2
        shown = inputs.frame_features, inputs.inside[..., None] / 2
        modalities = {
            "appearance": tokens(
                project("tube_input", looks, _geometry(inputs), clues), inputs.box_mask
            ),
            "motion": tokens(project("scene_input", scenes, *shown)[:, :, None], jnp.array(True)),
            "text": tokens(
                project("word_input", words, inputs.roles, order)[:, None],
                inputs.word_mask[:, None],
            ),
        }
        fuse = encoder.MultimodalEncoder(spec, config.encoder_layers, config.remat, name="encoder")
        fused = fuse(modalities, train=train)
        tubes, frames, memory = (
            fused["appearance"].features,
            fused["motion"].features,
            encoder.join(*fused.values()),
        )
        for index in range(config.decoder_layers):
            spatial = DecoderLayer(spec, True, True, name=f"spatial_decoder_{index}")
            tubes = spatial(tubes, 0.0, memory, mask, query_mask=inputs.box_mask, train=train)
            temporal = DecoderLayer(spec, False, True, name=f"temporal_decoder_{index}")
            frames = temporal(frames, 0.0, memory, mask, train=train)
        return tubes, frames[:, :, 0], _mean(fused["text"].features, mask[..., None], 1)

    @nn.nowrap
    def _nouns(self, inputs: CandidateInputs, looks: jax.Array, words: jax.Array) -> jax.Array:
        """Returns [B, Q, L]: how well each tube's look fits each word's phrase."""
        same = (inputs.phrases[:, :, None] == inputs.phrases[:, None]) & inputs.word_mask[:, None]
        phrases = l2_normalize(same @ words)
        sought = nn.Dense(looks.shape[-1], False, kernel_init=_zeros, name="nouns")(phrases)
        return jnp.einsum("bqd,bld->bql", looks, sought)

    @nn.nowrap
    def _which(
        self, inputs: CandidateInputs, looks: jax.Array, places: jax.Array, words: jax.Array
    ) -> jax.Array:
        """Returns [B, Q, L]: how each tube fits the other words, and compares with its rivals."""
        words *= inputs.word_mask[..., None]
        others = words.sum(1, keepdims=True) - words
        others /= jnp.sqrt(inputs.word_mask.sum(1).clip(min=1))[:, None, None]
        offered = inputs.box_mask.any(1)[..., None]
        chances = nn.softmax(jnp.where(offered, inputs.choice, MASKED_LOGIT), 1)[..., None]
        leads = (inputs.tube_features - (chances * inputs.tube_features).sum(1, keepdims=True)) / 2
        sizes = jnp.broadcast_to(places[:, :, None, 6:], (*leads.shape[:3], 4))
        hidden = nn.relu(
            nn.Dense(self.spec.width, name="rivals")(jnp.concatenate([leads, sizes], -1))
        )
        fit = nn.Dense(1, False, kernel_init=_zeros, name="rivals_head")(
            jnp.concatenate([hidden, leads], -1)
        )
        return fit[..., 0] + sum(
            x @ nn.Dense(x.shape[-1], kernel_init=_zeros, name=name)(others).mT
            for name, x in {"looks": looks, "places": places}.items()
        )

    @nn.nowrap
    def _actions(
        self, inputs: CandidateInputs, looks: jax.Array, scenes: jax.Array, words: jax.Array
    ) -> jax.Array:
        """Returns [B, T]: how well what is unusual in each frame fits what the objects do."""
        named = nn.sigmoid(inputs.presence).max(-1)[:, None] * inputs.box_mask
        changes = looks - _mean(looks, inputs.box_mask, 1)[:, None]
        unusual = _mean(changes, named, 2), scenes - _mean(scenes, inputs.frame_mask, 1)[:, None]
        features = jnp.concatenate(list(map(l2_normalize, unusual)), -1)
        done = l2_normalize(_mean(words, inputs.word_mask * (1 - inputs.roles[..., 1]), 1))
        sought = nn.Dense(features.shape[-1], False, kernel_init=_zeros, name="actions")(done)
        return jnp.einsum("btd,bd->bt", features, sought)


def _f32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _place(cxcywh: jax.Array) -> jax.Array:
    """Returns each box's centre, edges, size and distance from the middle."""
    centres, sizes = cxcywh[..., :2] - 0.5, cxcywh[..., 2:].clip(min=1e-3)
    edges = 2 * centres - sizes, 2 * centres + sizes
    return jnp.concatenate([4 * centres, *edges, jnp.log(sizes) / 2 + 0.5, 4 * abs(centres)], -1)


def _geometry(inputs: CandidateInputs) -> jax.Array:
    """Returns each box's place, and how that has changed since the last."""
    centres, sizes = jnp.split(inputs.boxes_cxcywh, 2, -1)
    logs, place = jnp.log(sizes.clip(min=1e-3)), _place(inputs.boxes_cxcywh)
    steps = [jnp.diff(centres, axis=1) / jnp.exp(logs[:, 1:]), jnp.diff(logs, axis=1)]
    seen = inputs.box_mask[:, 1:] & inputs.box_mask[:, :-1]
    moved = jnp.tanh(jnp.concatenate(steps, -1)) * seen[..., None]
    return jnp.concatenate([place, jnp.pad(moved, ((0, 0), (1, 0), (0, 0), (0, 0)))], -1)
