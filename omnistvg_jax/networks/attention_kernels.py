"""The two implementations of attention. Both take heads of shape [..., tokens, heads, depth].

`explicit` runs on any device and also returns the attention weights. `cudnn` never stores the
logits, which saves memory and memory traffic on recent NVIDIA GPUs.
"""

import math

import jax
import jax.numpy as jnp

# This is finite, so that a row with no real key (a padded video) gives no NaN.
MASKED_LOGIT = -1e9
_MAX_LOGITS_PER_VIDEO = 2**27
_CACHED_LOGITS, _MIN_CHUNK = 2**23, 128


def explicit(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    dropout: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and the float32 weights [..., heads, Q, S] before dropout.

    The query must already be scaled. `dropout` [..., heads, Q, S] multiplies the weights.
    """
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    logits = jnp.einsum("...qd,...sd->...qs", query, key, preferred_element_type=jnp.float32)
    if bias is not None:
        logits += bias
    if mask is not None:
        logits += jnp.where(mask, 0.0, MASKED_LOGIT)
    # The softmax is normalised after the matmul, where there are fewer numbers to divide.
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    total, kept = weights.sum(-1, keepdims=True), weights.astype(value.dtype)
    if dropout is not None:
        kept *= dropout
    output = jnp.matmul(kept, value, preferred_element_type=jnp.float32) / total
    return output.astype(value.dtype).swapaxes(-2, -3), weights / total


def in_chunks(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Returns `explicit`'s output for long sequences, with a `mask` that all queries share.

    A CPU takes a few queries at a time, so that their logits stay in its cache.
    """
    queries, per_query = query.shape[-3], math.prod(key.shape[:-1])
    size = math.gcd(queries, 1 << max(_CACHED_LOGITS // per_query, 1).bit_length() - 1)
    if jax.default_backend() != "cpu" or size < _MIN_CHUNK or size == queries:
        return explicit(query, key, value, mask, None)[0]
    chunks = jnp.moveaxis(query.reshape(*query.shape[:-3], -1, size, *query.shape[-2:]), -4, 0)
    outputs = jax.lax.map(lambda chunk: explicit(chunk, key, value, mask, None)[0], chunks)
    return jax.lax.collapse(jnp.moveaxis(outputs, 0, -4), -4, -2)


def explicit_in_groups(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, groups: jax.Array
) -> jax.Array:
    """Attends among tokens with equal `groups` [B, windows, S], for Video Swin.

    A long video's windows are processed in chunks, because all their logits would fill a TPU.
    """

    def attend(arrays: list[jax.Array]) -> jax.Array:
        query, key, value, groups = arrays
        mask = groups[..., None, :, None] == groups[..., None, None, :]
        return explicit(query, key, value, mask, bias)[0]

    arrays, (batch, windows) = [query, key, value, groups], query.shape[:2]
    needed = math.ceil(math.prod(query.shape[1:-1]) * key.shape[-3] / _MAX_LOGITS_PER_VIDEO)
    if needed == 1:
        return attend(arrays)
    count = next((n for n in range(needed, windows) if windows % n == 0), windows)
    chunks = [x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    return jax.lax.map(jax.checkpoint(attend), chunks).swapaxes(0, 1).reshape(query.shape)


def cudnn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    keep: jax.Array | None = None,
) -> jax.Array:
    """Calls cuDNN's kernel with a scaled query. `keep` [..., heads, Q, S] is the dropout mask.

    JAX does not expose the kernel's own dropout. Each key is therefore duplicated with a value of
    zero, and the mask selects the duplicate wherever the weight is dropped. This leaves the
    softmax unchanged and removes the dropped key's contribution.
    """
    if keep is not None:
        assert bias is None
        pairs = keep[..., None, :] ^ (jnp.arange(2) > 0)[:, None]  # A concatenation would not fuse.
        mask = jax.lax.collapse(pairs if mask is None else pairs & mask[..., None, :], -2)
        key = jnp.concatenate([key, key], -3)
        value = jnp.concatenate([value, jnp.zeros_like(value)], -3)
    if mask is not None:
        shape = *query.shape[:-3], mask.shape[-3], query.shape[-3], key.shape[-3]
        mask = jax.lax.collapse(jnp.broadcast_to(mask, shape), 0, -3)
    output = jax.nn.dot_product_attention(
        jax.lax.collapse(query, 0, -3),
        jax.lax.collapse(key, 0, -3),
        jax.lax.collapse(value, 0, -3),
        bias=None if bias is None else bias[None].astype(query.dtype),
        mask=mask,
        scale=1.0,
        implementation="cudnn",
    )
    return output.reshape(query.shape)
