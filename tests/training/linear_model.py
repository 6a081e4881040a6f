"""The config of a tube model so small that a run of the real trainer takes about a second."""

import flax.linen as nn
import jax.numpy as jnp

from omnistvg_jax import load_config, parts


class Network(nn.Module):
    sizes: parts.TubeSizes
    num_classes: int

    @nn.compact
    def __call__(self, inputs, *, train=False):
        pixels = inputs.frames[:, None] / 255
        # The frozen layer is the checkpoint's largest file, and the next is large enough to shard.
        x = nn.Dense(512, name="frozen")(pixels.reshape(*pixels.shape[:3], -1)[..., ::24])
        x = nn.Dropout(self.sizes.dropout, deterministic=not train)(x)
        x = nn.Dense(self.sizes.width, name="head")(x)
        queries = x[..., None, :].repeat(self.sizes.num_queries, -2)
        return parts.TubeOutputs(
            boxes_cxcywh=nn.sigmoid(queries[..., :4]),
            class_logits=queries[..., 4:5].repeat(self.num_classes + 1, -1),
            boundary_logits=x[..., 5:7],
            inside_logits=x[..., 7],
            proposals=None,
        )


class LinearModel(parts.TubeModel):
    @property
    def network(self):
        return Network(self.config.model, self.num_classes)

    def loss(self, params, batch, key, matcher, gather):
        boxes = self.apply(params, batch.inputs, key).boxes_cxcywh[:, -1, :, 0]
        return {"boxes": jnp.square(boxes - batch.targets.boxes_cxcywh[:, :, 0]).mean((1, 2))}


def get_config():
    config = load_config("omnitube:demo", {"model.dropout": 0.1})
    config.code = {"model": LinearModel}
    return config
