"""Caches for the tests of attention, and attention in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq


def normal(shape, dtype="float32", seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


@functools.partial(jax.jit, static_argnums=0)
def _written(scheme, x):
    return [q.at[:].set(x) for q in jq.kv_cache(x.shape, scheme, x.dtype)]


def filled(shape, scheme, dtype="float32", seed=0):
    """Keys and values that hold the same random numbers."""
    with jq.implementation("xla"):
        return _written(scheme, normal(shape, dtype, seed))


def poisoned(tensors, lengths):
    """The tensors with NaN, and with codes of all ones, beyond each sequence's length."""

    def poison(q):
        beyond = (np.arange(q.shape[1]) >= np.asarray(lengths)[:, None])[:, :, None, None]
        packed, scale = np.array(q.packed), np.array(q.scale)
        np.copyto(packed.view(np.uint8), 255, where=beyond)
        np.copyto(scale, np.array(np.nan, scale.dtype), where=beyond)
        return dataclasses.replace(q, packed=jnp.asarray(packed), scale=jnp.asarray(scale))

    return [poison(q) for q in tensors]


def expected_attention(
    query,
    keys,
    values,
    lengths,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    local_window_size=None,
    align="start",
):
    """Each query on its own, over a slice of the dequantized keys."""
    query = np.asarray(query, np.float64)
    keys, values = (np.asarray(jq.dequantize(q, jnp.float32), np.float64) for q in (keys, values))
    batch, queries, _, depth = query.shape
    before, after = np.broadcast_to(10**9 if local_window_size is None else local_window_size, 2)
    counts = np.full(batch, queries) if query_seq_lengths is None else np.asarray(query_seq_lengths)
    result = np.zeros_like(query)
    for b, length in enumerate(np.asarray(lengths)):
        for t in range(counts[b]):
            position = t + (length - counts[b] if align == "end" else 0)
            end = min(position + (0 if is_causal else after) + 1, length)
            seen = slice(max(position - before, 0), max(end, 0))
            if seen.start < seen.stop:
                heads = query[b, t].reshape(keys.shape[2], -1, depth)
                scores = np.einsum("kgd,skd->kgs", heads, keys[b, seen]) * (scale or depth**-0.5)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                weights /= weights.sum(-1, keepdims=True)
                result[b, t] = np.einsum("kgs,skd->kgd", weights, values[b, seen]).reshape(
                    -1, depth
                )
    return result
