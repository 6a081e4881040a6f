"""TubeDETR (Yang et al., CVPR 2022), adapted to several objects. See docs/tubedetr.md.

    python train.py --config=configs/tubedetr.py[:variant]

bostvg (default)           several objects, with OmniTube's anchors, word head and linking
vidstg, hcstvg1, hcstvg2   one query, as its authors have it
published                  for their trained checkpoints, with their resizing
demo                       a tiny model on generated shapes, with no downloads

It uses the public interface alone, so a copy is a place to start a model of your own.
"""

import dataclasses
import functools
import logging
import pathlib
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from omnistvg_jax import UserError, find_phrases, load_config, parts

_log = logging.getLogger("omnistvg_jax")


def get_config(variant: str = "bostvg") -> ConfigDict:
    variants = {"bostvg": _recipe, "published": _published, "demo": _demo}
    for name, epochs in {"vidstg": 10, "hcstvg1": 40, "hcstvg2": 20}.items():
        variants[name] = functools.partial(_one_object, name, epochs)  # type: ignore[assignment]
    if variant not in variants:
        raise UserError(f"There is no variant {variant!r}. The choices are {', '.join(variants)}.")
    return variants[variant]()


def _from_omnitube(variant: str) -> ConfigDict:
    """Takes its data and its sizes."""
    config = load_config(f"omnitube:{variant}").unlock()
    config.code = {"model": TubeDetrModel}
    read = {field.name for field in dataclasses.fields(Sizes)}
    config.model = {name: value for name, value in config.model.items() if name in read}
    config.model.update(stride=5, fast=True, head_dropout=0.5, resolution=0)
    config.weights = {"pretrained": True, "mdetr": config.weights.mdetr, "tubedetr": ""}
    config.loss.attention_weight, config.train.paper_row = 1.0, ""
    del config.loss.regions, config.optimizer.part_rates.motion
    return config


def _recipe(variant: str = "paper") -> ConfigDict:
    config = _from_omnitube(variant)
    config.loss.update(l1_weight=5.0, giou_weight=2.0, smooth_l1_beta=0.0, inside_weight=0.0)
    config.loss.update(boundary_weight=10.0, boundary_sigma=1.0, boundary_kl="reverse")
    config.optimizer.update(learning_rate=5e-5, weight_decay=1e-4, linear_parts=("text",))
    config.optimizer.frozen = ("appearance/stem/*", "appearance/stage1_*")
    config.optimizer.part_rates.text = 5e-5
    return config


def _one_object(variant: str, epochs: int) -> ConfigDict:
    config = _recipe(variant)
    config.model.num_queries, config.data.canvas = 1, (224, 373)
    config.loss.update(class_weight=0.0, class_loss="softmax")
    config.train.update(epochs=epochs, batch_size=16)
    config.optimizer.update(base_batch_size=16, drop_after=10 / epochs)
    if epochs > 20:  # The authors' rate drops every ten epochs.
        config.optimizer.drops = (epochs - 1) // 10
    return config


def _published() -> ConfigDict:
    config = _one_object("vidstg", 10)
    config.model.update(stride=4, resolution=352)
    config.data.canvas = (587, 587)  # No frame is resized to more.
    config.weights.update(mdetr="", tubedetr="pretrained/tubedetr.pth")
    return config


def _demo() -> ConfigDict:
    config = _from_omnitube("demo")
    config.model.stride = 2
    return config


class Sizes(parts.TubeSizes):
    stride: int  # The slow branch sees every so many frames.
    fast: bool
    resolution: int  # Above 0, the shorter side of the frames, which then keep their shape.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes != "position":
            raise UserError("TubeDETR's word head needs model.classes=position.")
        if self.stride < 1 or not 0 <= self.resolution <= 2048:
            raise UserError("model.stride must be at least 1, and model.resolution 0 to 2048.")


class Weights(parts.Record):
    pretrained: bool
    mdetr: str
    tubedetr: str


class Outputs(parts.TubeOutputs):
    attention: Any = None  # [B, K, T, Q, T x Q] the weights of the decoder's self-attention.


class Loss(parts.TubeLoss):
    attention_weight: float

    def __call__(
        self, outputs: Any, batch: parts.Batch, matcher: parts.Matcher, gather: parts.Gather
    ) -> dict[str, jax.Array]:
        """Adds guided attention as the authors' code has it: on the queries outside the span."""
        frame_mask = batch.inputs.frame_mask
        outside = frame_mask & ~parts.inside_span(batch.targets.span, frame_mask)
        by_frame = -jnp.log((1 - outputs.attention).clip(0) + 1e-6).sum((1, 4)).mean(-1)
        guided = by_frame.sum(1, where=outside) / jnp.maximum(outside.sum(1), 1)
        terms = super().__call__(outputs, batch, matcher, gather)
        return terms | {"attention": self.attention_weight * guided}


class Config(parts.TubeConfig):
    model: Sizes
    weights: Weights
    loss: Loss


class Encoder(nn.Module):
    """Fuses each slow frame with the text, repeats it over its clip, and adds the fast branch."""

    config: Sizes
    spec: parts.BlockSpec

    @nn.compact
    def __call__(
        self, slow: jax.Array, fast: jax.Array, text: jax.Array, token_mask: jax.Array, train: bool
    ) -> parts.Tokens:
        """Takes maps [B, clips, h, w, D], cells [B, T, h x w, D] and tokens [B, L, D]."""
        (_, clips, rows, columns, width), cells = slow.shape, fast.shape[2]
        x = jnp.concatenate([jax.lax.collapse(slow, 2, 4), text[:, None].repeat(clips, 1)], 2)
        code = jnp.pad(parts.grid_code(rows, columns, width), ((0, text.shape[1]), (0, 0)))
        mask = jnp.pad(token_mask, ((0, 0), (cells, 0)), constant_values=True)[:, None]
        for index in range(self.config.encoder_layers):
            x = parts.EncoderLayer(self.spec, name=f"layer_{index}")(x, code, mask, train=train)
        x = x.repeat(self.config.stride, 1)[:, : fast.shape[1]]
        if self.config.fast:
            dense = functools.partial(nn.Dense, width, dtype=self.spec.dtype)
            both = x[:, :, :cells] + dense(name="fast_encoder")(fast)
            change = dense(kernel_init=nn.initializers.zeros, name="fast_residual")(both)
            x = x.at[:, :, :cells].add(change)
        return parts.Tokens(x, code, mask)


class DecoderLayer(nn.Module):
    """Queries attend to those of all frames, and then each to its own frame."""

    spec: parts.BlockSpec

    @nn.compact
    def __call__(
        self, x: jax.Array, code: jax.Array, memory: parts.Tokens, real: jax.Array, train: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Maps [B, T, Q, D] to the same, and to the self-attention's weights."""
        flat, flat_code = (jax.lax.collapse(own, 1, 3) for own in (x, code))
        real, block = real.repeat(x.shape[2], 1), parts.AttentionBlock(self.spec, name="self")
        x = block(flat, flat_code, key_mask=real, train=train).reshape(x.shape)
        weights = block.weights(flat, flat_code, real).reshape(*x.shape[:3], -1)
        x = parts.AttentionBlock(self.spec, name="cross")(
            x,
            code,
            memory=memory.features,
            memory_position=memory.position,
            key_mask=memory.mask,
            train=train,
        )
        return parts.FeedForwardBlock(self.spec, name="feedforward")(x, train=train), weights


class TubeDetr(nn.Module):
    config: Sizes
    spec: parts.BlockSpec
    num_classes: int
    matcher: parts.Matcher = parts.match_on_device

    @nn.compact
    def __call__(self, inputs: parts.TubeInputs, *, train: bool = False) -> Outputs:
        config, spec = self.config, self.spec.for_few_tokens()
        (slow, fast), text = self._see(inputs), self._read(inputs, train)
        batch, frames, rows, columns, width = fast.shape
        cells, several = jax.lax.collapse(fast, 2, 4), config.num_queries > 1
        encoder = Encoder(config, self.spec, name="encoder")
        memory = encoder(slow, cells, text, inputs.token_mask, train)

        shape = batch, frames, config.num_queries, width
        learned = nn.Embed(config.num_queries, width, name="queries").embedding
        code = jnp.broadcast_to(learned + parts.time_code(frames, width)[:, None], shape)
        x, offset, proposals = jnp.zeros(shape), jnp.zeros(4), None
        if several:
            visual, words = (
                parts.Tokens(
                    memory.features[:, :, own].astype(x.dtype),
                    memory.position[own],
                    memory.mask[..., own],
                )
                for own in (slice(rows * columns), slice(rows * columns, None))
            )
            anchors, looks, proposals = parts.anchors(
                config, visual, words, (rows, columns), self.matcher
            )
            anchors = jnp.broadcast_to(anchors, (*shape[:3], 4))
            x, offset = x + looks, jax.scipy.special.logit(anchors.clip(1e-4, 1 - 1e-4))[:, None]
            code += parts.MLP(width, 2, name="anchor_code")(
                parts.coordinate_code(anchors, width // 2)
            )
        layers = []
        for index in range(config.decoder_layers):
            layer = DecoderLayer(spec, name=f"decoder_{index}")
            x, weights = layer(x, code, memory, inputs.frame_mask, train)
            layers.append((x, weights))
        states, attention = (jnp.stack(own, 1) for own in zip(*layers, strict=True))
        states = nn.LayerNorm(1e-5, name="norm")(states)

        start = nn.initializers.zeros if several else nn.initializers.lecun_normal()
        box_head = parts.MLP(4, 3, output_kernel_init=start, name="box_head")
        boxes = nn.sigmoid(offset + box_head(states))
        # The one query of the authors' model is always the sentence's object.
        named = jnp.full((*boxes.shape[:-1], self.num_classes + 1), -30.0).at[..., 0].set(0)
        if several:
            token_words = jnp.where(inputs.token_mask, inputs.token_words, -1)
            word_head = parts.WordHead(self.num_classes, (rows, columns), x.dtype, name="word_head")
            named = word_head(states, boxes, cells, text, token_words)
        dropout, moments = config.head_dropout if config.dropout else 0.0, states.mean(3)
        ends = parts.MLP(2, 2, dropout, name="boundary_head")(moments, train=train)
        ends = nn.Dropout(dropout, deterministic=not train)(ends)  # The authors drop these too.
        inside = jnp.zeros(ends.shape[:-1])
        if several:
            inside = parts.MLP(1, 2, dropout, name="inside_head")(moments, train=train)[..., 0]
        return Outputs(boxes, named, ends, inside, proposals, attention=attention)

    @nn.nowrap
    def _see(self, inputs: parts.TubeInputs) -> tuple[jax.Array, jax.Array]:
        """Returns maps [B, T, h, w, D] of the slow frames, which train the ResNet, and of all."""
        config, dtype, video = self.config, self.spec.dtype, parts.pixels(inputs, self.spec.dtype)
        resnet = parts.ResNet(
            **vars(config.appearance), dtype=dtype, remat=config.remat, name="appearance"
        )

        def run(frames: jax.Array) -> jax.Array:
            maps = resnet(jax.lax.collapse(frames, 0, 2))
            return maps.reshape(*frames.shape[:2], *maps.shape[1:])

        order, slow = np.arange(video.shape[1]), run(video[:, :: config.stride])
        fast = slow[:, order // config.stride]
        if config.fast and len(between := order[order % config.stride > 0]):
            fast = fast.at[:, between].set(run(video[:, between]))
        project = nn.Dense(config.width, dtype=dtype, name="appearance_projection")
        return project(slow), project(jax.lax.stop_gradient(fast))

    @nn.nowrap
    def _read(self, inputs: parts.TubeInputs, train: bool) -> jax.Array:
        config, dtype = self.config, self.spec.dtype
        roberta = parts.Roberta(
            **vars(config.text), dropout=config.dropout, fused=self.spec.fused, name="text"
        )
        text = roberta(inputs.tokens, inputs.token_mask, train=train)
        text = nn.Dense(config.width, dtype=dtype, name="text_projection")(text)
        text = nn.LayerNorm(1e-12, dtype=dtype, name="text_norm")(text)
        return nn.Dropout(config.dropout, deterministic=not train)(text)


class TubeDetrModel(parts.TubeModel):
    NAME = "TubeDETR."
    config: Config

    @classmethod
    def read(cls, config: Mapping[str, Any], assets: Mapping[str, Any]) -> Self:
        """The authors' checkpoints were trained on sentences as they are written."""
        weights = config.get("weights", {})
        is_theirs = bool(weights.get("pretrained") and weights.get("tubedetr"))
        return super().read(config, {"cased": is_theirs, **assets})

    @functools.cached_property
    def network(self) -> TubeDetr:
        return TubeDetr(self.config.model, parts.block_spec(self.config.model), self.num_classes)

    def locate_weights(self) -> dict[str, pathlib.Path]:
        weights = self.config.weights
        kind = "tubedetr" if weights.tubedetr else "mdetr"
        if not (weights.pretrained and (source := getattr(weights, kind))):
            return {}
        try:
            return {kind: parts.locate_weights(source)}
        except UserError as error:
            raise UserError(
                f"{error} Get it from {_WHERE[kind]} and pass --config.weights.{kind}=PATH.\nTo "
                "start from random weights instead, pass --config.weights.pretrained=false."
            ) from error

    def pretrained(self) -> parts.Params:
        for kind, path in self.locate_weights().items():
            tensors, queries = parts.read_weights(path), self.config.model.num_queries
            if "query_embed.weight" in tensors:  # MDETR has a hundred.
                tensors["query_embed.weight"] = tensors["query_embed.weight"][:queries]
            layout = _layout(trained=kind == "tubedetr", several=queries > 1)
            found = parts.convert_weights(tensors, layout, self.shapes, str(path))
            unread = [name for name in found.spare if not name.endswith(_UNUSED)]
            if kind == "tubedetr" and unread:
                raise UserError(f"{path} is another variant of TubeDETR: it also has {unread[0]}.")
            _log.info("%s: %s", path, found)
            return found.params
        return {}

    def fit(self, train: Any, read: Any, *, inherit: bool) -> Self:
        if self.config.model.resolution:
            raise UserError("Training needs frames of one size: pass --config.model.resolution=0.")
        return super().fit(train, read, inherit=inherit)

    def inputs(self, question: Any, part: slice, frames: int, tokens: int) -> parts.TubeInputs:
        inputs = super().inputs(question, part, frames, tokens)
        if not (resolution := self.config.model.resolution):
            return inputs
        size, linear = resized(question.size, resolution), Image.Resampling.BILINEAR
        pictures = [Image.fromarray(frame).resize(size, linear) for frame in inputs.frames]
        return inputs.replace(frames=np.stack([np.asarray(picture) for picture in pictures]))

    def decode(self, question: Any, passes: Any, wanted: Any) -> parts.Grounding:
        """With no word head, the tube goes by the sentence's first object."""
        found = super().decode(question, passes, wanted)
        if self.config.model.num_queries > 1 or not (phrases := find_phrases(question.caption)):
            return found
        name: Any = {"position_id": phrases[0].position, "phrase": phrases[0].text}
        return found.with_occurrences(
            dataclasses.replace(one, tubes=tuple(dataclasses.replace(t, **name) for t in one.tubes))
            for one in found.occurrences
        )


def resized(size: tuple[int, int], resolution: int) -> tuple[int, int]:
    """The shorter side gets `resolution`, or less if the longer would pass five thirds of that."""
    short, long, most = min(size), max(size), round(5 * resolution / 3)
    side = round(most * short / long) if long / short * resolution > most else resolution
    width, height = (max(side, 1) * length // short for length in size)
    return width, height


_WHERE = {
    "mdetr": "https://zenodo.org/record/4721981/files/pretrained_resnet101_checkpoint.pth",
    "tubedetr": "https://github.com/antoyang/TubeDETR#available-checkpoints",
}
_UNUSED = ("time_embed.te", "pooler.dense.weight", "pooler.dense.bias")


def _layout(*, trained: bool, several: bool) -> parts.Layout:
    """Anchors need a last box layer of offsets, which neither kind of file has."""
    in_decoder = {
        r"self_attn\.(?P<part>query|key|value)": r"self/attention/\g<part>",
        r"self_attn\.out_proj": "self/attention/output",
        r"cross_attn_image\.(?P<part>query|key|value)": r"cross/attention/\g<part>",
        r"cross_attn_image\.out_proj": "cross/attention/output",
        "norm1": "self/norm",
        "norm3": "cross/norm",
        "linear1": "feedforward/hidden",
        "linear2": "feedforward/output",
        "norm4": "feedforward/norm",
    }
    rules = {
        "input_proj": "appearance_projection",
        r"transformer\.resizer\.fc": "text_projection",
        r"transformer\.resizer\.layer_norm": "text_norm",
        r"transformer\.decoder\.norm": "norm",
        "query_embed": "queries",
        r"bbox_embed\.layers\.([01])": r"box_head/layer_\1",
        **({} if several else {r"bbox_embed\.layers\.2": "box_head/output"}),
        r"transformer\.(fast_encoder|fast_residual)": r"encoder/\1",
        r"sted_embed\.layers\.0": "boundary_head/layer_0",
        r"sted_embed\.layers\.1": "boundary_head/output",
        **{
            rf"transformer\.decoder\.layers\.(\d+)\.{name}": rf"decoder_\1/{path}"
            for name, path in in_decoder.items()
        },
    }
    from_mdetr = *parts.MDETR.fills, "*_projection/*", "decoder_*", "queries/*", "box_head/layer*"
    return parts.Layout([*parts.MDETR.rules, *rules.items()], ("*",) if trained else from_mdetr)
