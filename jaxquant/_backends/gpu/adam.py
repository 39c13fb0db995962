"""One step of Adam's two moments: dequantized, updated and quantized in registers, and in place.

The kernel sees a tensor as a matrix with one block in each row. It does not write the parameters'
update. XLA computes that from the old codes inside the fusion that applies it, which moves fewer
bytes than a float array of updates would, and needs no memory for one.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxquant._backends import moments
from jaxquant._backends.gpu import device
from jaxquant._backends.gpu.mosaic import launching
from jaxquant._backends.gpu.mosaic.registers import Ref, RegisterLayout, load, store
from jaxquant._backends.kernel import FLOAT_ACTIVATIONS
from jaxquant._backends.moments import Blocks, Coded, Levels, Place, Rates
from jaxquant._backends.xla import moments as xla
from jaxquant._core import packing
from jaxquant._core.types import Shape
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts

_WARPS, _LANES = 4, 32
_BLOCKS = 64, 96, 128
_PLANES = 4  # A 16-bit word holds one 4-bit code from each quarter of a span.
# For each width, the threads that share a row, and the adjacent elements that each of them loads.
_THREADS = {8: (8, 4), 4: (4, 2)}


def _height(layout: Layout) -> int:
    """The rows that one thread block takes."""
    return _WARPS * _LANES // _THREADS[layout.format.bits][0]


def why_not(moment: Parts, dtype: np.dtype) -> str | None:
    """The reason that the kernel does not take this moment and a gradient of `dtype`, if any."""
    size, count = math.prod(moment.shape), moment.scale.size
    if device.target().capability < device.CARDS[0].capability:
        return device.why_no_card()
    if dtype.name not in FLOAT_ACTIVATIONS:
        return f"the optimizer's kernel takes {', '.join(FLOAT_ACTIVATIONS)}, not {dtype}"
    if xla.row_count(moment) != count or size // count not in _BLOCKS:
        return (
            f"the optimizer's kernel needs equal blocks of one of {_BLOCKS}, as a last axis that "
            f"is a multiple of 64 gives, and shape {moment.shape} has blocks of {moment.block}"
        )
    if count < _height(moment.layout) or size >= 2**31:
        return (
            f"the optimizer's kernel takes at least {_height(moment.layout)} blocks and fewer "
            f"than 2**31 elements, not shape {moment.shape}"
        )
    return None


def advance(
    rates: tuple[Rates, ...],
    state: xla.State,
    gradient: jax.Array,
    place: Place,
    step: jax.Array,
    interpret: bool,
) -> xla.State:
    """The moments after this gradient, for a shard that holds whole blocks."""
    count, height = state[0].scale.size, _height(state[0].layout)
    rows = tuple(xla.as_rows(parts, count) for parts in state)
    refs = [(_as_ref(_as_words(own)), _as_ref(own.scale.reshape(count))) for own in rows]
    levels = tuple(map(xla.levels_of, state))
    weights, counters = jnp.stack(jax.tree.leaves(rates)), jnp.stack([place.origin, step])
    launching.kernel(
        functools.partial(_tile, levels, gradient.shape, place.strides, height),
        "adam",
        interpret,
        grid=(count // height,),
        grid_names=("tile",),
    )(weights, counters, gradient.reshape(count, -1), refs)
    rows = tuple(
        dataclasses.replace(
            own,
            packed=lax.bitcast_convert_type(jax.freeze(words), jnp.uint8).reshape(count, -1),
            scale=jax.freeze(scale).reshape(count, 1),
        )
        for own, (words, scale) in zip(rows, refs, strict=True)
    )
    if left := count % height:
        # XLA takes the rows that fill no tile, which the kernel has left as they were.
        rows = xla.on_rows(xla.advancing(rates, step), rows, gradient, place, count - left, left)
    return tuple(map(xla.from_rows, state, rows))


def _as_ref(array: jax.Array) -> Ref:
    """A reference to write in place. Pallas takes none whose type varies under `shard_map`."""
    return jax.new_ref(_unvarying.bind(array))


_unvarying = Primitive("unvarying")
_unvarying.def_abstract_eval(lambda x: x.update(manual_axis_type=type(x.manual_axis_type)()))
_unvarying.def_impl(lambda x: x)
mlir.register_lowering(_unvarying, lambda _, x: [x])


def _as_words(rows: Parts) -> jax.Array:
    """The codes as bytes, or as 16-bit words of four codes."""
    if not rows.layout.packed:
        return rows.packed
    return lax.bitcast_convert_type(rows.packed.reshape(len(rows.packed), -1, 2), jnp.uint16)


def _tile(
    levels: tuple[Levels, ...],
    shape: Shape,
    strides: tuple[int, ...],
    height: int,
    weights: Ref,
    counters: Ref,
    gradient: Ref,
    state: list[tuple[Ref, Ref]],
) -> None:
    bits, first, run = levels[0].bits, lax.axis_index("tile") * height, gradient.shape[1]
    layout, rows = _layout(*_THREADS[bits]), pl.ds(first, height)

    def spread(each: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(each, (height, run), (0,)), layout)

    def index(axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.uint32, (height, run), axis, layout=layout)

    values = load(gradient.at[rows], layout).astype(jnp.float32)
    old = tuple(
        Coded(_unpack(load(codes.at[rows], layout), bits), load(scale.at[rows], layout.reduce(1)))
        for codes, scale in state
    )
    starts = (index(0) + first.astype(jnp.uint32)) * np.uint32(run)
    position = Place(counters[0], strides).position_of_flat(starts, shape) + index(1)
    rates = Rates(weights[0], weights[1]), Rates(weights[2], weights[3])
    own = Blocks(lambda sizes: sizes.max(1), spread)
    new = moments.advance(levels, rates, old, values, position, counters[1], own)
    for (codes, scale), coded in zip(state, new, strict=True):
        store(codes.at[rows], _pack(coded.codes, bits))
        store(scale.at[rows], coded.scale)


def _layout(lanes: int, width: int) -> RegisterLayout:
    """Each row lies in `lanes` threads of one warp, which take `width` elements in turns."""
    rows, columns = _LANES // lanes, lanes * width
    tiling = plgpu.Tiling(((_WARPS * rows, columns), (rows, columns), (width,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _unpack(words: jax.Array, bits: int) -> jax.Array:
    words = words.astype(jnp.int32)
    if bits == 8:
        return words
    spans = [words[:, start : start + 8] for start in range(0, words.shape[1], 8)]
    return jnp.concatenate([span >> 4 * i & 15 for span in spans for i in range(_PLANES)], 1)


def _pack(codes: jax.Array, bits: int) -> jax.Array:
    if bits == 8:
        return codes.astype(jnp.uint8)
    words = [
        sum(codes[:, start + 8 * i : start + 8 * i + 8] * 16**i for i in range(_PLANES))
        for start in range(0, codes.shape[1], packing.SPAN)
    ]
    return jnp.concatenate(words, 1).astype(jnp.uint16)
