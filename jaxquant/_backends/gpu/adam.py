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
from jaxquant._tensor.parts import Parts

_WARPS, _LANES = 4, 32
_BLOCKS = 64, 96, 128
_PLANES = 4  # A 16-bit word holds one 4-bit code from each quarter of a span.
# For each width, the threads that share a row, and the adjacent elements that each of them loads.
_THREADS = {8: (8, 4), 4: (4, 2)}


def _height(bits: int) -> int:
    """The rows that one thread block takes."""
    return _WARPS * _LANES // _THREADS[bits][0]


def why_not(moment: Parts, dtype: np.dtype) -> str | None:
    """The reason that the kernel does not take this moment and a gradient of `dtype`, if any."""
    size, count = math.prod(moment.shape), moment.scale.size
    height = _height(moment.layout.format.bits)
    if device.target().capability < device.CARDS[0].capability:
        return device.why_no_card()
    if dtype.name not in FLOAT_ACTIVATIONS:
        return f"the optimizer's kernel takes {', '.join(FLOAT_ACTIVATIONS)}, not {dtype}"
    if xla.row_count(moment) != count or size // count not in _BLOCKS:
        return (
            f"the optimizer's kernel needs equal blocks of one of {_BLOCKS}, as a last axis that "
            f"is a multiple of 64 gives, and shape {moment.shape} has blocks of {moment.block}"
        )
    if count < height or size >= 2**31:
        return (
            f"the optimizer's kernel takes at least {height} blocks and fewer "
            f"than 2**31 elements, not shape {moment.shape}"
        )
    return None


def advance(
    rates: tuple[Rates, ...],
    state: xla.State,
    gradient: jax.Array,
    place: Place,
    step: jax.Array,
    in_place: bool,
    interpret: bool,
) -> xla.State:
    """The moments after this gradient, for a shard that holds whole blocks.

    Writing `in_place` takes references, which `custom_partitioning` does not allow.
    """
    count, height = state[0].scale.size, _height(state[0].layout.format.bits)
    rows = tuple(xla.as_rows(parts, count) for parts in state)
    arrays = [array for own in rows for array in (_as_words(own), own.scale.reshape(count))]
    launch = launching.kernel(
        functools.partial(_tile, tuple(map(xla.levels_of, state)), gradient.shape, place.strides),
        "adam",
        interpret,
        out_type=() if in_place else tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays),
        grid=(count // height,),
        grid_names=("tile",),
    )
    weights, counters = jnp.stack(jax.tree.leaves(rates)), jnp.stack([place.origin, step])
    inputs = weights, counters, gradient.reshape(count, -1)
    if in_place:
        launch(*inputs, refs := list(map(_as_ref, arrays)))
        results = list(map(jax.freeze, refs))
    else:
        results = launch(*inputs, arrays)
    new = tuple(map(_from_words, rows, results[::2], results[1::2]))
    if left := count % height:
        # XLA takes the rows that fill no tile. In place, the kernel has left them as they were.
        tail = xla.advancing(rates, step), gradient, place, count - left, left
        new = xla.on_rows(new if in_place else rows, new, *tail)
    return tuple(map(xla.from_rows, state, new))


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


def _from_words(like: Parts, words: jax.Array, scale: jax.Array) -> Parts:
    packed = lax.bitcast_convert_type(words, jnp.uint8).reshape(like.packed.shape)
    return dataclasses.replace(like, packed=packed, scale=scale.reshape(like.scale.shape))


def _tile(
    levels: tuple[Levels, ...],
    shape: Shape,
    strides: tuple[int, ...],
    weights: Ref,
    counters: Ref,
    gradient: Ref,
    state: list[Ref],
    *results: Ref,
) -> None:
    """`state` has each moment's codes and then its scales. Without `results`, it is written."""
    bits, height, run = levels[0].bits, _height(levels[0].bits), gradient.shape[1]
    first, targets = lax.axis_index("tile") * height, results or state
    layout, rows = _layout(*_THREADS[bits]), pl.ds(first, height)

    def spread(each: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(each, (height, run), (0,)), layout)

    def index(axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.uint32, (height, run), axis, layout=layout)

    values = load(gradient.at[rows], layout).astype(jnp.float32)
    old = tuple(
        Coded(_unpack(load(codes.at[rows], layout), bits), load(scale.at[rows], layout.reduce(1)))
        for codes, scale in zip(state[::2], state[1::2], strict=True)
    )
    starts = (index(0) + first.astype(jnp.uint32)) * np.uint32(run)
    position = Place(counters[0], strides).position_of_flat(starts, shape) + index(1)
    rates = Rates(weights[0], weights[1]), Rates(weights[2], weights[3])
    own = Blocks(lambda sizes: sizes.max(1), spread)
    new = moments.advance(levels, rates, old, values, position, counters[1], own)
    for codes, scale, coded in zip(targets[::2], targets[1::2], new, strict=True):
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
