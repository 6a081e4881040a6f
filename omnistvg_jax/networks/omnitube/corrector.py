"""The network of `omnitube:open`, which predicts residuals for the zero-shot engine's outputs.

Every residual is initialised to zero, so an untrained network reproduces the engine.
"""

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
_BOX_SCALE = 0.1  # An output of 1 moves a box by this fraction of its size.
_FEATURE_SCALE = 0.25  # Brings the tube features, which include logits, to about unit range.
# Adam moves each weight by about the learning rate, so a term with few weights needs a gain to
# overturn a verdict within a few hundred steps.
_WORDS_GAIN, _LOGITS_GAIN = 8.0, 32.0
_TYPICAL_LOGIT = 4.0  # A constant input of this size is a bias that learns as fast as the slopes.
_zeros = nn.initializers.zeros


class CorrectorConfig(NetworkConfig):
    encoder_layers: Layers
    decoder_layers: Layers
    feature_dropout: BelowOne


def _mean(x: jax.Array, weights: jax.Array, axis: int) -> jax.Array:
    """Returns a weighted mean. `weights` has all the axes of `x` but the last."""
    weights = weights[..., None]
    return (x * weights).sum(axis) / jnp.maximum(weights.sum(axis), 1e-6)


class CentreEmbeddings(nn.Module):
    """Subtracts the training split's mean from each kind of embedding, and normalises again."""

    @nn.compact
    def __call__(self, **embeddings: jax.Array) -> list[jax.Array]:
        return [
            l2_normalize(l2_normalize(x) - self.param(name, _zeros, x.shape[-1:]))
            for name, x in embeddings.items()
        ]


class ChanceHead(nn.Module):
    """Scores each frame as evidence that the sentence is true.

    With `recalibrates`, it also weighs the engine's log odds against the learned action. That needs
    absent sentences, since from true ones alone it would learn to undo every "not found".
    """

    spec: BlockSpec
    recalibrates: bool

    @nn.compact
    def __call__(
        self,
        frames: jax.Array,
        words: jax.Array,
        appearance: jax.Array,
        action_logits: jax.Array,
        prior: jax.Array,
    ) -> jax.Array:
        """Returns logits [B, T].

        Args:
            frames: [B, T, D] the transformer's states.
            words: [B, 2, D] the embeddings of the whole sentence and of its action.
            appearance: [B, T, D] that of the named objects.
            action_logits: [B, T] how well each frame shows the action.
            prior: [B] the engine's log odds.
        """
        linear = functools.partial(nn.Dense, use_bias=False, kernel_init=_zeros)
        head = MLP(1, 2, output_kernel_init=_zeros, dtype=self.spec.dtype, name="frames")
        query = linear(appearance.shape[-1], name="looks")(words[:, 0])
        logits = head(frames)[..., 0] + jnp.einsum("btd,bd->bt", appearance, query)
        logits += _WORDS_GAIN * linear(1, name="words")(words.reshape(len(words), -1))
        if self.recalibrates:
            columns = jnp.broadcast_arrays(action_logits, prior[:, None], _TYPICAL_LOGIT)
            logits += _LOGITS_GAIN * linear(1, name="logits")(jnp.stack(columns, -1))[..., 0]
        return logits


class Corrector(nn.Module):
    """OmniTube's transformer blocks over candidate tubes, plus bilinear word-feature terms.

    The bilinear terms have few parameters, so they can be learned from a few dozen videos.
    """

    config: CorrectorConfig
    spec: BlockSpec
    corrects_chance: bool = False
    recalibrates: bool = False  # See `ChanceHead`.

    @nn.compact
    def __call__(self, inputs: CandidateInputs, *, train: bool = False) -> Corrections:
        appearance, scenes, words = CentreEmbeddings(name="means")(
            keys=inputs.keys, scenes=inputs.scenes, words=inputs.words
        )
        tubes, frames, text = self._run_transformer(inputs, appearance, scenes, words, train)

        def head(outputs: int, name: str) -> MLP:
            return MLP(outputs, 2, output_kernel_init=_zeros, dtype=self.spec.dtype, name=name)

        inside = self.param("span_trust", _zeros, ()) * inputs.inside
        inside += head(1, "span_head")(frames)[..., 0]
        named = nn.sigmoid(inputs.presence).max(-1)[:, None] * inputs.box_mask
        changes = _changes(inputs, appearance, scenes, named)
        action = l2_normalize(_mean(words, inputs.word_mask * (1 - inputs.roles[..., 1]), 1))
        query = nn.Dense(changes.shape[-1], False, kernel_init=_zeros, name="actions")(action)
        inside += (action_logits := jnp.einsum("btd,bd->bt", changes, query))
        chance = None
        if self.corrects_chance:
            meanings = jnp.stack([l2_normalize(_mean(words, inputs.word_mask, 1)), action], 1)
            # Only spans teach the action. They label every frame, so it is less easily memorised.
            logits = jax.lax.stop_gradient(action_logits), inputs.chance
            judge = ChanceHead(self.spec, self.recalibrates, name="chance")
            chance = judge(frames, meanings, _mean(appearance, named, 2), *logits)
        # A tube's features are pooled over the frames that are predicted to be inside the event.
        in_span = jax.lax.stop_gradient(nn.sigmoid(inputs.inside + inside)) * inputs.frame_mask
        weights = in_span[..., None] * inputs.box_mask
        covered = weights.sum(1) / jnp.maximum(in_span.sum(1, keepdims=True), 1e-6)
        features = _pair_features(inputs, weights, covered)
        dense = functools.partial(nn.Dense, self.spec.width, dtype=self.spec.dtype)
        pairs = dense(name="pair_clues")(features) + _mean(tubes, weights, 1)[:, :, None]
        scores = head(2, "word_head")(pairs + dense(name="pair_words")(text)[:, None])
        scores += nn.Dense(2, kernel_init=_zeros, name="word_clues")(features)
        pooled = _mean(appearance, weights, 1)
        layout = _mean(_box_features(inputs.boxes_cxcywh), weights, 1)
        scores += self._noun_logits(inputs, pooled, words)[..., None]
        context = self._context_logits(inputs, pooled, layout, words)
        return Corrections(
            presence=scores[..., 0],
            choice=scores[..., 1] + context,
            boxes=_BOX_SCALE * head(4, "box_head")(tubes),
            inside=inside,
            chance=chance,
        )

    @nn.nowrap
    def _run_transformer(
        self,
        inputs: CandidateInputs,
        appearance: jax.Array,
        scenes: jax.Array,
        words: jax.Array,
        train: bool,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the states of tubes [B, T, Q, D], of frames [B, T, D] and of words [B, L, D]."""
        config, spec, mask = self.config, self.spec, inputs.frame_mask
        drop = nn.Dropout(config.feature_dropout, deterministic=not train, name="feature_dropout")

        def project(name: str, embeddings: jax.Array, *features: jax.Array) -> jax.Array:
            joined = jnp.concatenate([drop(embeddings), *features], -1)
            init = nn.initializers.normal(0.3)  # The embeddings are unit vectors.
            return nn.Dense(spec.width, dtype=spec.dtype, kernel_init=init, name=name)(joined)

        def tokens(features: jax.Array, real: jax.Array) -> Tokens:
            shape = (*mask.shape, *features.shape[2:])
            real = jnp.broadcast_to(real, shape[:3])
            return Tokens(jnp.broadcast_to(features, shape), jnp.zeros(shape[2:]), real)

        heads = inputs.roles[:, None, :, 0]
        features = _mean(inputs.tube_features, heads, 2)[:, None] * _FEATURE_SCALE
        features = jnp.broadcast_to(features, (*inputs.box_mask.shape, features.shape[-1]))
        order = positions.time_code(words.shape[1], 8) * inputs.word_mask[..., None] / 2
        tubes = project("tube_input", appearance, _geometry(inputs), features)
        frames = project("scene_input", scenes, inputs.frame_features, inputs.inside[..., None] / 2)
        text = project("word_input", words, inputs.roles, order)
        modalities = {
            "appearance": tokens(tubes, inputs.box_mask),
            "motion": tokens(frames[:, :, None], jnp.array(True)),
            "text": tokens(text[:, None], inputs.word_mask[:, None]),
        }
        fuse = encoder.MultimodalEncoder(spec, config.encoder_layers, config.remat, name="encoder")
        fused = fuse(modalities, train=train)
        tubes, frames = fused["appearance"].features, fused["motion"].features
        memory = encoder.join(*fused.values())
        for index in range(config.decoder_layers):
            spatial = DecoderLayer(spec, True, True, name=f"spatial_decoder_{index}")
            tubes = spatial(tubes, 0.0, memory, mask, query_mask=inputs.box_mask, train=train)
            temporal = DecoderLayer(spec, False, True, name=f"temporal_decoder_{index}")
            frames = temporal(frames, 0.0, memory, mask, train=train)
        return tubes, frames[:, :, 0], _mean(fused["text"].features, mask[..., None], 1)

    @nn.nowrap
    def _noun_logits(
        self, inputs: CandidateInputs, pooled: jax.Array, words: jax.Array
    ) -> jax.Array:
        """Returns [B, Q, L]: how well each tube's appearance matches each word's phrase."""
        same = (inputs.phrases[:, :, None] == inputs.phrases[:, None]) & inputs.word_mask[:, None]
        phrases = l2_normalize(same @ words)
        query = nn.Dense(pooled.shape[-1], False, kernel_init=_zeros, name="nouns")(phrases)
        return jnp.einsum("bqd,bld->bql", pooled, query)

    @nn.nowrap
    def _context_logits(
        self, inputs: CandidateInputs, appearance: jax.Array, layout: jax.Array, words: jax.Array
    ) -> jax.Array:
        """Returns [B, Q, L]: how well a tube matches the other words, relative to other tubes."""
        words *= inputs.word_mask[..., None]
        others = words.sum(1, keepdims=True) - words
        others /= jnp.sqrt(inputs.word_mask.sum(1).clip(min=1))[:, None, None]
        is_real = inputs.box_mask.any(1)[..., None]
        probabilities = nn.softmax(jnp.where(is_real, inputs.choice, MASKED_LOGIT), 1)[..., None]
        features = inputs.tube_features
        margins = (features - (probabilities * features).sum(1, keepdims=True)) / 2
        sizes = jnp.broadcast_to(layout[:, :, None, 6:], (*margins.shape[:3], 4))
        hidden = nn.Dense(self.spec.width, name="rivals")(jnp.concatenate([margins, sizes], -1))
        hidden = jnp.concatenate([nn.relu(hidden), margins], -1)
        return nn.Dense(1, False, kernel_init=_zeros, name="rivals_head")(hidden)[..., 0] + sum(
            x @ nn.Dense(x.shape[-1], kernel_init=_zeros, name=name)(others).mT
            for name, x in {"looks": appearance, "places": layout}.items()
        )


def _changes(
    inputs: CandidateInputs, appearance: jax.Array, scenes: jax.Array, named: jax.Array
) -> jax.Array:
    """Returns [B, T, D]: how the named tubes and the scene differ from their means over time."""
    changes = appearance - _mean(appearance, inputs.box_mask, 1)[:, None]
    deviations = _mean(changes, named, 2), scenes - _mean(scenes, inputs.frame_mask, 1)[:, None]
    return jnp.concatenate(list(map(l2_normalize, deviations)), -1)


def _pair_features(inputs: CandidateInputs, weights: jax.Array, covered: jax.Array) -> jax.Array:
    """Returns [B, Q, L, D]: the engine's features of each tube and word, and three more.

    Those are the tube's detector logit relative to the best tube's, the fraction of the event that
    the tube covers, and the engine's presence logit.
    """
    keys, words = inputs.keys.astype(jnp.float32), inputs.words.astype(jnp.float32)
    logits = _mean(
        jnp.einsum("btqd,bld->btql", keys, words) + inputs.offsets[..., None], weights, 1
    )
    best = logits.max(1, keepdims=True, where=covered[..., None] > 0, initial=-20)
    extra = (logits - best) * _FEATURE_SCALE, covered[..., None], inputs.presence
    extra_features = jnp.stack(jnp.broadcast_arrays(*extra), -1)
    return jnp.concatenate([inputs.tube_features * _FEATURE_SCALE, extra_features], -1)


def _box_features(cxcywh: jax.Array) -> jax.Array:
    """Returns each box's centre, edges, size and distance from the middle."""
    centres, sizes = cxcywh[..., :2] - 0.5, cxcywh[..., 2:].clip(min=1e-3)
    edges = 2 * centres - sizes, 2 * centres + sizes
    return jnp.concatenate([4 * centres, *edges, jnp.log(sizes) / 2 + 0.5, 4 * abs(centres)], -1)


def _geometry(inputs: CandidateInputs) -> jax.Array:
    """Returns the features of each box, and its motion since the previous frame."""
    centres, sizes = jnp.split(inputs.boxes_cxcywh, 2, -1)
    logs, layout = jnp.log(sizes.clip(min=1e-3)), _box_features(inputs.boxes_cxcywh)
    steps = [jnp.diff(centres, axis=1) / jnp.exp(logs[:, 1:]), jnp.diff(logs, axis=1)]
    seen = inputs.box_mask[:, 1:] & inputs.box_mask[:, :-1]
    moved = jnp.tanh(jnp.concatenate(steps, -1)) * seen[..., None]
    return jnp.concatenate([layout, jnp.pad(moved, ((0, 0), (1, 0), (0, 0), (0, 0)))], -1)
