"""Ways to compute attention from its heads, [..., tokens, heads, depth]."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from omnistvg_jax.networks.own_gradients import CustomVjp

# Finite, so that a row with no real key (a padded video) gives no NaN.
MASKED_LOGIT = -1e9
_MOST_LOGITS = 2**27
Product = Callable[[str, jax.Array, jax.Array, jax.typing.DTypeLike], jax.Array]


def plain(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    groups: jax.Array | None,
    dropout: jax.Array | None = None,
) -> jax.Array:
    """The query is already scaled. `dropout` [..., heads, Q, S] multiplies the weights."""
    allowed = [] if mask is None else [mask]
    if groups is not None:
        allowed.append(groups[..., None, :, None] == groups[..., None, None, :])
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))
    return _attend(_by_head, 1, query, key, value, bias, allowed, dropout).swapaxes(-2, -3)


def _by_head(axes: str, a: jax.Array, b: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Multiplies matrices whose last two axes are named, as in "qs sd qd"."""
    return jnp.einsum(
        "...{},...{}->...{}".format(*axes.split()), a, b, preferred_element_type=dtype
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    product: Product,
    scale: float,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    allowed: list[jax.Array],
    dropout: jax.Array | None,
) -> tuple[jax.Array, tuple]:
    logits = product("qd sd qs", query, key, jnp.float32)
    logits *= scale
    if bias is not None:
        logits += bias
    for mask in allowed:
        logits += jnp.where(mask, 0.0, MASKED_LOGIT)
    # A softmax that divides after the product, where there are fewer numbers.
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    total, weights = weights.sum(-1, keepdims=True), weights.astype(value.dtype)
    kept = weights if dropout is None else weights * dropout
    mixed = (product("qs sd qd", kept, value, jnp.float32) / total).astype(value.dtype)
    return mixed, (query, key, value, bias, weights, kept, total, mixed)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(product: Product, scale: float, saved: tuple, slope: jax.Array) -> tuple:
    """JAX's own gradient would hold each [Q, S] array in float32, and pass over more of them."""
    query, key, value, bias, weights, kept, total, mixed = saved
    dtype, slope = value.dtype, slope / total
    mean, slope = (slope * mixed).sum(-1, keepdims=True), slope.astype(dtype)
    of_kept = product("qd sd qs", slope, value, dtype).astype(jnp.float32)
    of_logits = (scale * (kept * of_kept - weights * mean)).astype(dtype)
    return (
        product("qs sd qd", of_logits, key, query.dtype),
        product("qs qd sd", of_logits, query, dtype),
        product("qs qd sd", kept, slope, dtype),
        None if bias is None else of_logits.reshape(-1, *bias.shape).sum(0, bias.dtype) / scale,
        None,
        None,
    )


_attend = CustomVjp(lambda *arrays: _forward(*arrays)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def in_turns(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, groups: jax.Array
) -> jax.Array:
    """Takes a long video's windows, the second axis, in turns: their logits would fill a TPU."""
    windows, logits = query.shape[1], math.prod(query.shape[1:-1]) * key.shape[-3]
    if logits <= _MOST_LOGITS:
        return plain(query, key, value, None, bias, groups)
    turns = next(
        n for n in range(min(-(-logits // _MOST_LOGITS), windows), windows + 1) if windows % n == 0
    )

    def attend(parts: list[jax.Array]) -> jax.Array:
        return plain(parts[0], parts[1], parts[2], None, bias, parts[3])

    parts = [
        x.reshape(len(x), turns, -1, *x.shape[2:]).swapaxes(0, 1)
        for x in (query, key, value, groups)
    ]
    return jax.lax.map(jax.checkpoint(attend), parts).swapaxes(0, 1).reshape(query.shape)


def spelled_out(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    dropout: jax.Array | None,
) -> jax.Array:
    """For few tokens on a GPU, where a library's products need kernels to transpose each factor."""
    mask, dropout = (x if x is None else x.swapaxes(-2, -3) for x in (mask, dropout))
    return _attend(
        _by_terms,
        query.shape[-1] ** -0.5,
        query,
        key,
        value,
        None,
        [] if mask is None else [mask],
        dropout,
    )


def _by_terms(axes: str, a: jax.Array, b: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """`_by_head` for arrays whose heads come second."""
    left, right, result = axes.split()
    a = a.mT[..., None] if left == "qs" else a[..., None, :, :]
    b = jnp.expand_dims(b, -4 if right == "sd" else -3).astype(jnp.float32)
    total = (a * b).sum({"qs": -1, "qd": -3, "sd": -4}[result])  # Of [..., Q, S, heads, D].
    return (total.mT if result == "qs" else total).astype(dtype)


def fused(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    scale: float,
    kept: jax.Array | None = None,
) -> jax.Array:
    """cuDNN's kernel. `kept` [..., heads, Q, S] is false for the weights that dropout takes.

    JAX offers no dropout for it. So each key gets a twin with a value of zero, which takes its
    place where it is dropped: the softmax is the same, and the dropped weight brings nothing.
    """
    *leading, queries, _, _ = query.shape
    if kept is not None:
        assert bias is None
        twins = kept[..., None, :] ^ (jnp.arange(2) > 0)[:, None]  # A concatenation would not fuse.
        mask = jax.lax.collapse(twins if mask is None else twins & mask[..., None, :], -2)
        key, value = (
            jnp.concatenate([key, key], -3),
            jnp.concatenate([value, jnp.zeros_like(value)], -3),
        )
    if mask is not None:
        shape = *leading, mask.shape[-3], queries, key.shape[-3]
        mask = jax.lax.collapse(jnp.broadcast_to(mask, shape), 0, -3)
    mixed = jax.nn.dot_product_attention(
        jax.lax.collapse(query, 0, -3),
        jax.lax.collapse(key, 0, -3),
        jax.lax.collapse(value, 0, -3),
        bias=None if bias is None else bias[None].astype(query.dtype),
        mask=mask,
        scale=scale,
        implementation="cudnn",
    )
    return mixed.reshape(query.shape)
