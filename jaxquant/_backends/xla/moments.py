"""Reading and writing an optimizer's moments, of any shape and layout."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends import moments
from jaxquant._backends.moments import Blocks, Coded, Levels, Place, Rates
from jaxquant._core import blocks, exact, packing
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import PyTree
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts

type State = tuple[Parts, ...]  # Moments of one shape and layout.
# From the old moments, a float array, its elements' positions and its blocks, to the new moments.
type Rewrite = Callable[[State, jax.Array, jax.Array, Blocks], State]

_PIECES = 16
# A CPU is fastest with pieces of at most this many elements.
_CPU_PIECE = 2**16
# On other devices, the launches of a loop cost too much for a tensor with fewer elements than this.
_WORTH_PIECES = 2**24


def levels_of(parts: Parts) -> Levels:
    levels = moments.levels_of(parts.layout.format)
    assert levels is not None
    return levels


def blocks_of(parts: Parts) -> Blocks:
    shape, block = parts.shape, parts.block
    return Blocks(
        lambda sizes: blocks.reduce(jnp.max, sizes, block),
        lambda each: blocks.expand(each, shape, block),
    )


def dequantize(parts: Parts) -> jax.Array:
    codes, scale = _read(parts)
    return levels_of(parts).decode(codes) * blocks_of(parts).spread(scale)


def advancing(rates: tuple[Rates, ...], step: jax.Array) -> Rewrite:
    """The rewrite that gives Adam's moments a gradient."""

    def advance(state: State, gradient: jax.Array, position: jax.Array, own: Blocks) -> State:
        levels, old = tuple(map(levels_of, state)), tuple(map(_read, state))
        new = moments.advance(levels, rates, old, _to_float32(gradient), position, step, own)
        return tuple(map(_written, state, new))

    return advance


def storing(step: jax.Array, dtype: np.dtype, is_mean: bool) -> Rewrite:
    """The rewrite that rounds any state into one moment, which was last read in `dtype`.

    In a block without negative values, no positive one becomes zero. Such a block may be a sum of
    squares, by whose root an update is divided. With `is_mean` the state is known to be no such
    sum, and is rounded without that bias.
    """

    def store(state: State, x: jax.Array, position: jax.Array, own: Blocks) -> State:
        levels, x = levels_of(state[0]), _to_float32(x)
        if dtype.itemsize < 4:
            # Reading rounded each value the same way on every step, which would add up to a drift.
            old = dequantize(state[0])
            lost = old / _to_float32(old.astype(dtype))
            x *= jnp.where(jnp.isfinite(lost) & (lost > 0), lost, 1)
        codes, scale = levels.quantize(x, position, step, own)
        if levels.signed and not is_mean:
            is_one_sided = own.spread(own.largest((x < 0).astype(jnp.int32))) == 0
            codes = jnp.where(is_one_sided & (x > 0), jnp.maximum(codes, levels.zero + 1), codes)
        return (_written(state[0], Coded(codes, scale)),)

    return store


def at_once(rewrite: Rewrite, state: State, x: jax.Array, place: Place, own: Blocks) -> State:
    """Rewrite a whole shard."""
    indices = [lax.broadcasted_iota(jnp.uint32, x.shape, axis) for axis in range(x.ndim)]
    return rewrite(state, x, place.position(indices), own)


def in_pieces(rewrite: Rewrite, state: State, x: jax.Array, place: Place) -> State:
    """Rewrite a shard in a loop, since XLA holds all new values of one piece in float32."""
    count, on_cpu = row_count(state[0]) or 0, jax.default_backend() == "cpu"
    most = min(count // _PIECES, _CPU_PIECE * count // x.size if on_cpu else count)
    heights = range(max(most, 1), 0 if on_cpu else most // 8, -1)
    height = next((height for height in heights if count % height == 0), None)
    if not count or not height or not (on_cpu or x.size >= _WORTH_PIECES):
        return at_once(rewrite, state, x, place, blocks_of(state[0]))

    def piece(i: jax.Array, rows: State) -> State:
        return on_rows(rows, rows, rewrite, x, place, i * height, height)

    rows = tuple(as_rows(parts, count) for parts in state)
    return tuple(map(from_rows, state, lax.fori_loop(0, count // height, piece, rows)))


def on_rows(
    rows: State,
    into: State,
    rewrite: Rewrite,
    x: jax.Array,
    place: Place,
    first: jax.Array | int,
    count: int,
) -> State:
    """Rewrite `count` rows of matrices from `as_rows` into others. `x` has the shard's shape."""
    matrices = rows, x.reshape(rows[0].shape)
    old, values = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, count), matrices)
    flat = jnp.arange(values.size, dtype=jnp.uint32).reshape(values.shape)
    flat += jnp.asarray(first, jnp.uint32) * values.shape[1]
    new = rewrite(old, values, place.position_of_flat(flat, x.shape), blocks_of(old[0]))
    return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, first, 0), into, new)


def row_count(parts: Parts) -> int | None:
    """The most rows of a matrix that has the same bytes and whole blocks in each row, if any."""
    shape, layout, size = parts.shape, parts.layout, math.prod(parts.shape)
    if parts.order != tuple(range(parts.ndim)):
        return None
    run = blocks.run_length(shape, parts.block)
    if run and size % run == 0 and not layout.spare_bits:
        same = Layout.of(Scheme(layout.scheme.format, (None,)), (run,))
        if same.interleaved == layout.interleaved and not same.spare_bits:
            return size // run
    return size // shape[-1] if parts.minor == (parts.ndim - 1,) else None


def as_rows(parts: Parts, count: int) -> Parts:
    """The tensor as a matrix of `row_count` rows."""
    shape, scale = (count, math.prod(parts.shape) // count), parts.scale.reshape(count, -1)
    block = None if scale.shape[1] == 1 else parts.block[-1]
    layout = Layout.of(Scheme(parts.layout.scheme.format, (block,)), shape)
    return Parts(parts.packed.reshape(count, -1), scale, None, None, layout)


def from_rows(like: Parts, rows: Parts) -> Parts:
    packed, scale = rows.packed.reshape(like.packed.shape), rows.scale.reshape(like.scale.shape)
    return dataclasses.replace(like, packed=packed, scale=scale)


def _read(parts: Parts) -> Coded:
    if not parts.layout.interleaved:
        return Coded(parts.codes().astype(jnp.int32), parts.scale)
    # One shift for each code fuses into its reader, where `packing.unpack` would transpose.
    *outer, length = parts.packed.shape
    pairs = parts.packed.reshape(*outer, 2 * length // packing.SPAN, 1, 8, 2)
    words: PyTree = lax.bitcast_convert_type(pairs, jnp.uint16).astype(jnp.int32)
    codes = words >> 4 * lax.broadcasted_iota(jnp.int32, (*words.shape[:-2], 4, 8), words.ndim - 2)
    return Coded(parts.layout.to_logical_order(codes.reshape(*outer, 2 * length) & 15), parts.scale)


def _written(parts: Parts, coded: Coded) -> Parts:
    packed = parts.layout.store(coded.codes.astype(jnp.uint8))
    return dataclasses.replace(parts, packed=packed, scale=coded.scale)


def _to_float32(x: jax.Array) -> jax.Array:
    return exact.widen(x).astype(jnp.float32)
