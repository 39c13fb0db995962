"""Reading and writing an optimizer's moments, of any shape and layout."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends import moments
from jaxquant._backends.moments import Blocks, Coded, Levels, Rates
from jaxquant._core import blocks, exact, packing
from jaxquant._tensor.parts import Parts

type Across = Callable[[jax.Array], jax.Array]


def levels_of(parts: Parts) -> Levels:
    levels = moments.levels_of(parts.layout.format)
    assert levels is not None
    return levels


def blocks_of(parts: Parts, across: Across = lambda largest: largest) -> Blocks:
    """The tensor's blocks. `across` takes the maximum over all shards that hold part of one."""
    shape, block = parts.shape, parts.block
    return Blocks(
        lambda sizes: across(blocks.reduce(jnp.max, sizes, block)),
        lambda each: blocks.expand(each, shape, block),
    )


def read(parts: Parts) -> Coded:
    if not parts.layout.interleaved:
        return Coded(parts.codes().astype(jnp.int32), parts.scale)
    # One shift for each code fuses into its reader, where `packing.unpack` would transpose.
    *outer, length = parts.packed.shape
    pairs = parts.packed.reshape(*outer, 2 * length // packing.SPAN, 1, 8, 2)
    words = lax.bitcast_convert_type(pairs, jnp.uint16).astype(jnp.int32)
    codes = words >> 4 * lax.broadcasted_iota(jnp.int32, (*words.shape[:-2], 4, 8), words.ndim - 2)
    return Coded(parts.layout.to_logical_order(codes.reshape(*outer, 2 * length) & 15), parts.scale)


def written(parts: Parts, coded: Coded) -> Parts:
    """A tensor like `parts` that holds `coded`."""
    packed = parts.layout.store(coded.codes.astype(jnp.uint8))
    return dataclasses.replace(parts, packed=packed, scale=coded.scale)


def to_float32(x: jax.Array) -> jax.Array:
    return exact.widen(x).astype(jnp.float32)


def dequantize(parts: Parts) -> jax.Array:
    codes, scale = read(parts)
    return levels_of(parts).decode(codes) * blocks_of(parts).spread(scale)


def quantize(like: Parts, x: jax.Array, noise: jax.Array, own: Blocks) -> Parts:
    """Round any state. In a block without negative values, no positive one becomes zero.

    Such a block may be a sum of squares, by whose root an update is divided.
    """
    levels, x = levels_of(like), to_float32(x)
    codes, scale = levels.quantize(x, noise, own)
    if levels.signed:
        is_one_sided = own.spread(own.largest((x < 0).astype(jnp.float32))) == 0
        codes = jnp.where(is_one_sided & (x > 0), jnp.maximum(codes, levels.zero + 1), codes)
    return written(like, Coded(codes, scale))


def averages(
    rates: tuple[Rates, ...], state: tuple[Parts, ...], gradient: jax.Array
) -> list[jax.Array]:
    levels, old = tuple(map(levels_of, state)), tuple(map(read, state))
    return moments.averages(levels, rates, old, to_float32(gradient), blocks_of(state[0]))


def advance(
    rates: tuple[Rates, ...],
    state: tuple[Parts, ...],
    gradient: jax.Array,
    position: jax.Array,
    step: jax.Array,
    own: Blocks,
) -> tuple[Parts, ...]:
    levels, old = tuple(map(levels_of, state)), tuple(map(read, state))
    new = moments.advance(levels, rates, old, to_float32(gradient), position, step, own)
    return tuple(map(written, state, new))


def positions(place: moments.Place, shape: tuple[int, ...]) -> jax.Array:
    """The place of each of a shard's elements in the whole tensor."""
    return place.position([lax.broadcasted_iota(np.uint32, shape, a) for a in range(len(shape))])
