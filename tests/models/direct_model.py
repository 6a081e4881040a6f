"""An example of a direct subclass of `parts.Model`, which predicts one tube and its span."""

import dataclasses
import io
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from pydantic import Field

from omnistvg_jax import load_config, parts


class Sizes(parts.TubeSizes):
    channels: Annotated[int, Field(ge=1)]


class Loss(parts.Record):
    box_weight: Annotated[float, Field(ge=0)]

    def __call__(self, outputs, batch, matcher, gather):
        targets, real = batch.targets, batch.inputs["frame_mask"]
        error = jnp.abs(outputs["boxes"] - targets["boxes"]).sum(-1)
        box = (error * targets["mask"]).sum(1) / jnp.maximum(targets["mask"].sum(1), 1)
        log_p = jax.nn.log_softmax(jnp.where(real[..., None], outputs["ends"], -1e9), 1)
        span = -jnp.take_along_axis(log_p, targets["span"][:, None], 1).sum((1, 2))
        return {"box": self.box_weight * box, "span": span}


class Config(parts.TubeConfig):
    model: Sizes
    loss: Loss


class Assets(parts.Record):
    vocabulary: tuple[str, ...] = ()


class Net(nn.Module):
    channels: int
    vocabulary: int

    @nn.compact
    def __call__(self, inputs, *, train=False):
        x = nn.Conv(self.channels, (8, 8), strides=8)(inputs["frames"] / 255.0)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(
            x, mask=inputs["frame_mask"][..., None, None, None]
        )
        words = nn.Embed(self.vocabulary, self.channels)(inputs["tokens"])
        sentence = words.mean(1, where=inputs["tokens"][..., None] > 0)
        x = (nn.relu(x) * (1 + sentence[:, None, None, None])).reshape(*x.shape[:2], -1)
        return {"boxes": nn.sigmoid(nn.Dense(4)(x)), "ends": nn.Dense(2)(x)}


def pad(array, length):
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


class OneBox(parts.Model):
    NAME = "One box for each frame."
    config: Config
    assets: Assets

    @property
    def network(self):
        return Net(self.config.model.channels, len(self.assets.vocabulary) + 2)

    def fit(self, train, read, *, inherit):
        if inherit:
            return self
        words = {word for s in train.summaries for word in s.caption.lower().split()}
        return dataclasses.replace(self, assets=Assets(vocabulary=tuple(sorted(words))))

    def inputs(self, sample, window, frames, tokens):
        images = np.stack([np.asarray(Image.open(io.BytesIO(j))) for j in sample.jpegs[window]])
        ids = {word: i + 2 for i, word in enumerate(self.assets.vocabulary)}
        words = np.array([ids.get(w, 1) for w in sample.caption.lower().split()], np.int32)
        return {
            "frames": pad(images, frames),
            "frame_mask": np.arange(frames) < len(images),
            "tokens": pad(words, max(tokens, len(words))),
        }

    def example(self, sample, labels, rng, frames, tokens):
        targets = {
            "boxes": pad(labels.boxes_cxcywh[:, 0].astype(np.float32), frames),
            "mask": pad(labels.box_mask[:, 0], frames),
            "span": labels.span.astype(np.int32),
        }
        return parts.Batch(self.inputs(sample, slice(None), frames, tokens), targets)

    def fake_example(self, rng, frames):
        inputs = {
            "frames": rng.integers(0, 256, (frames, *self.config.data.canvas, 3), np.uint8),
            "frame_mask": np.ones(frames, bool),
            "tokens": np.ones(8, np.int32),
        }
        targets = {
            "boxes": rng.random((frames, 4), np.float32),
            "mask": np.ones(frames, bool),
            "span": np.array([0, frames - 1], np.int32),
        }
        return parts.Batch(inputs, targets)

    def decode(self, sample, windows, options):
        ids = np.asarray(sample.frame_ids)
        boxes, ends = np.zeros((len(ids), 4)), np.zeros((len(ids), 2))
        for window, outputs in windows:
            count = len(ids[window])
            boxes[window], ends[window] = outputs["boxes"][:count], outputs["ends"][:count]
        scores = ends[:, :1] + ends[None, :, 1]
        scores[np.tril_indices(len(ids), -1)] = -np.inf
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        start, end = int(ids[first]), int(ids[last]) + 1
        dense = np.stack([np.interp(np.arange(start, end), ids, b) for b in boxes.T], 1)
        xyxy = np.hstack([dense[:, :2] - dense[:, 2:] / 2, dense[:, :2] + dense[:, 2:] / 2])
        xyxy = xyxy.clip(0, 1) * ([sample.width, sample.height] * 2)
        word = min(2, len(sample.caption.split()) - 1)
        return parts.Grounding(
            caption=sample.caption,
            width=sample.width,
            height=sample.height,
            fps=sample.fps,
            num_frames=sample.num_frames,
            start=start,
            end=end,
            tubes=(parts.Tube(position_id=word, start=start, boxes_xyxy=xyxy, score=1.0),),
        )


def get_config():
    config = load_config("omnitube:demo").unlock()
    config.code = {"model": OneBox}
    config.model.channels = 4
    config.loss = {"box_weight": 2.0}
    config.optimizer.frozen = ()
    config.optimizer.part_rates = {}
    return config
