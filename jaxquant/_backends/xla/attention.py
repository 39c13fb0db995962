"""Attention in XLA, for keys and values of any scheme."""

import jax
import jax.numpy as jnp

from jaxquant._backends.attention import Attention
from jaxquant._backends.xla import products
from jaxquant._core import exact
from jaxquant._tensor import input_transform
from jaxquant._tensor.parts import Parts, Stored


def attend(call: Attention) -> jax.Array:
    """The result, in the dtype of the queries. A query that sees no key gets zeros."""
    batch, queries, heads, depth = call.query.shape
    _, keys, key_heads, _ = call.key.shape
    wide = exact.working_dtype(call.query.dtype)
    key_lengths = _lengths(call.key_lengths, keys)
    is_filled = (jnp.arange(keys) < key_lengths[:, None])[:, :, None, None]

    def filled(operand: Stored) -> jax.Array:
        """What lies beyond a sequence's length may be NaN, which a weight of zero would keep."""
        values = products.values(operand, wide) if isinstance(operand, Parts) else operand
        return values if call.key_lengths is None else jnp.where(is_filled, values, 0)

    query = call.query
    if call.rotation > 1:
        query = input_transform.hadamard(query.astype(wide), call.rotation)
    query = query.reshape(batch, queries, key_heads, heads // key_heads, depth)
    scores = jnp.einsum("btkgd,bskd->bkgts", query, filled(call.key), preferred_element_type=wide)
    grouped = scores.shape
    scores = scores.reshape(batch, heads, queries, keys) * call.scale
    if call.bias is not None:
        scores += call.bias.astype(wide)
    if call.mask is not None:
        # The score is finite, as JAX's is, so a query whose keys are all masked gets their mean.
        scores = jnp.where(call.mask, scores, -0.7 * float(jnp.finfo(jnp.float32).max))
    is_visible = _visible(call, key_lengths)[:, None]
    sees_any = is_visible.any(-1, keepdims=True)
    scores = jnp.where(is_visible, scores, jnp.where(sees_any, -jnp.inf, 0))
    weights = jnp.where(sees_any, jax.nn.softmax(scores), 0).reshape(grouped)
    values = filled(call.value)
    result = jnp.einsum(
        "bkgts,bskd->btkgd", weights.astype(values.dtype), values, preferred_element_type=wide
    )
    return result.reshape(call.query.shape).astype(call.query.dtype)


def _lengths(given: jax.Array | None, most: int) -> jax.Array:
    return jnp.full(1, most, jnp.int32) if given is None else jnp.clip(given, 0, most)


def _visible(call: Attention, key_lengths: jax.Array) -> jax.Array:
    """Whether each query sees each key by its position, as (batch or 1, queries, keys)."""
    queries, keys, window = call.query.shape[1], call.key.shape[1], call.window
    key_lengths = key_lengths[:, None, None]
    query_lengths = _lengths(call.query_lengths, queries)[:, None, None]
    query, key = jnp.arange(queries)[:, None], jnp.arange(keys)
    is_visible = (query < query_lengths) & (key < key_lengths)
    ahead = key - (query + key_lengths - query_lengths if window.at_end else query)
    if window.before is not None:
        is_visible &= ahead >= -window.before
    if window.after is not None:
        is_visible &= ahead <= window.after
    return is_visible
