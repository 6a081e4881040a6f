import flax.linen as nn
import jax.numpy as jnp

from omnistvg_jax import load_config, parts


class TinyGrounder(nn.Module):
    """Each query pools a frame's cells, which are modulated by the sentence."""

    sizes: parts.TubeSizes
    num_classes: int

    @nn.compact
    def __call__(self, inputs, *, train=False):
        width, queries = self.sizes.width, self.sizes.num_queries
        x = nn.Conv(width, (8, 8), strides=8)(parts.pixels(inputs, jnp.float32))
        x = nn.BatchNorm(use_running_average=not train)(
            x, mask=inputs.frame_mask[..., None, None, None]
        )
        batch, frames, rows, columns, _ = x.shape
        words = nn.Embed(self.sizes.text.vocabulary, width)(inputs.tokens)
        sentence = words.mean(1, where=inputs.token_mask[..., None])
        cells = nn.relu(x).reshape(batch, frames, -1, width) * sentence[:, None, None]
        cells += parts.grid_code(rows, columns, width)
        states = jnp.einsum("btcq,btcd->btqd", nn.softmax(nn.Dense(queries)(cells), 2), cells)
        states = states[:, None]  # [B, K, T, Q, D], for K = 1 decoder layer
        in_time = parts.MLP(3, 2)(states.mean(3))
        return parts.TubeOutputs(
            boxes_cxcywh=nn.sigmoid(parts.MLP(4, 2)(states)),
            class_logits=nn.Dense(self.num_classes + 1)(states),
            boundary_logits=in_time[..., :2],
            inside_logits=in_time[..., 2],
        )


class TinyModel(parts.TubeModel):
    NAME = "A tiny grounder."

    @property
    def network(self):
        return TinyGrounder(self.config.model, self.num_classes)


def get_config():
    config = load_config("omnitube:demo")
    config.code = {"model": TinyModel}
    config.optimizer.frozen = ()
    return config
