"""The bfloat16 decoder that quantized decoding is compared with.

It merges the projections that share an input, and writes each layer's cache in place.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from runner import normal

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import Cache, Config

type Weights = dict[str, jax.Array]
# Takes one query for each sequence, the keys, the values, and each sequence's length.
type Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def _on_xla(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


def _on_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths, implementation="cudnn"
    )


def _heads_as_queries(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    """cuDNN, to which the heads that share a key head appear as several queries of one head."""
    queries = q.reshape(len(q), k.shape[2], -1, q.shape[3]).swapaxes(1, 2)
    return _on_cudnn(queries, k, v, lengths).swapaxes(1, 2).reshape(q.shape)


ATTENTION: dict[str, Attend] = {
    "XLA": _on_xla,
    "cuDNN": _on_cudnn,
    "cuDNN, heads as queries": _heads_as_queries,
}


def random_weights(c: Config) -> tuple[Weights, list[Weights]]:
    """The weights outside of the layers, and each layer's."""
    fill = jax.jit(lambda shape, seed: normal(shape, seed) / 64, static_argnums=0)
    hidden, queries = c.hidden_size, c.num_attention_heads * c.head_dim
    outer = {"embed": (c.vocab_size, hidden), "norm": (hidden,), "head": (hidden, c.vocab_size)}
    layer = {
        "norm1": (hidden,),
        "qkv": (hidden, queries + 2 * c.num_key_value_heads * c.head_dim),
        "out": (queries, hidden),
        "norm2": (hidden,),
        "gate_up": (hidden, 2 * c.intermediate_size),
        "down": (c.intermediate_size, hidden),
    }
    first, *layers = (
        {name: fill(shape, 8 * i + j) for j, (name, shape) in enumerate(shapes.items())}
        for i, shapes in enumerate([outer] + [layer] * c.num_hidden_layers)
    )
    return first, layers


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * gain).astype(
        x.dtype
    )


def next_tokens(
    config: Config,
    attend: Attend,
    weights: tuple[Weights, list[Weights]],
    tokens: jax.Array,
    cache: Cache,
) -> tuple[jax.Array, Cache]:
    """`llama.next_tokens` for one token of each sequence."""
    (outer, layers), batch = weights, len(tokens)
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    angles = cache.length * jnp.asarray(config.rope.frequencies(config.head_dim), jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x, lengths = outer["embed"][tokens[:, 0]], jnp.full(batch, cache.length + 1)
    for index, layer in enumerate(layers):
        qkv = (_norm(x, layer["norm1"]) @ layer["qkv"]).reshape(batch, 1, -1, config.head_dim)
        qk, v = jnp.split(qkv, [heads + key_heads], 2)
        a, b = jnp.split(qk, 2, -1)
        turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
        q, k = jnp.split(turned, [heads], 2)
        cache = cache.appended(index, k, v)
        attended = attend(q, cache.keys[index], cache.values[index], lengths)  # type: ignore[arg-type]
        x += attended.reshape(batch, -1) @ layer["out"]
        gate, up = jnp.split(_norm(x, layer["norm2"]) @ layer["gate_up"], 2, -1)
        x += (jax.nn.silu(gate) * up) @ layer["down"]
    logits = _norm(x, outer["norm"]) @ outer["head"]
    return jnp.argmax(logits, -1, keepdims=True), cache._replace(length=cache.length + 1)
