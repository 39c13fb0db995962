"""Quantizing rows and writing them into a tensor in place, as a cache is filled.

XLA takes several launches for that: the range, the codes, and a write for each array. Here a few
neighbouring lanes take a row, four elements at a time, and follow `calibration.from_range` and
`codec.encode` to the last bit.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.gpu.portable import codes, entry, launches, rotation
from jaxquant._backends.gpu.portable.codes import ROUNDER
from jaxquant._backends.gpu.portable.thread import (
    ADDRESSABLE,
    WARP,
    Buffer,
    Register,
    Thread,
    Value,
    at_least,
    at_most,
    divide,
)
from jaxquant._backends.kernel import FLOAT_ACTIVATIONS, Kernel
from jaxquant._core import exact, packing
from jaxquant._core.scheme import Scheme, format_of, is_clipping
from jaxquant._tensor.parts import Parts
from jaxquant._tensor.regions import RowWrite
from jaxquant._tensor.writing import block_sizes

_WARPS, _PIECE = 4, 4
_LENGTHS = 32, 64, 128, 256

KERNEL = Kernel(
    name="portable writing kernel",
    generations=entry.KERNEL.generations,
    formats=("int4", "uint4", "float4_e2m1fn", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    rules=(
        "floats written into whole rows of 32, 64, 128 or 256 along the last axis, whole or in "
        "groups of those sizes; float32 scales that clip nothing"
    ),
)


def takes(rows: RowWrite) -> bool:
    """Whether the kernel can make this write."""
    parts, update, layout = rows.parts, rows.update, rows.parts.layout
    if KERNEL.why_not_format(layout.format) or parts.minor != (parts.ndim - 1,):
        return False
    offset_dtype = None if layout.scheme.symmetric else layout.format.code_dtype
    return (
        update.dtype.name in FLOAT_ACTIVATIONS
        and all(isinstance(size, int) for size in parts.shape + update.shape)
        and parts.packed.size > 0
        and max(parts.packed.size, update.size * update.dtype.itemsize) < ADDRESSABLE
        and {parts.shape[-1], block_sizes(parts.shape, parts.block)[-1]} <= set(_LENGTHS)
        and not is_clipping(layout.scheme)
        and parts.scale.dtype == layout.scheme.scale_dtype == jnp.float32
        and parts.tensor_scale is None
        and (offset_dtype is None) == (parts.offset is None)
        and (parts.offset is None or parts.offset.dtype == offset_dtype)
    )


@functools.partial(jax.jit, static_argnames="interpret")
def write(writes: Sequence[RowWrite], interpret: bool) -> list[Parts]:
    """Each of the tensors with its new rows, in one launch."""
    tasks = list(map(_task, writes))
    written = launches.side_by_side(tasks, "write", interpret, _WARPS, 16, in_place=True)
    return [
        Parts(packed, scale, offset, None, each.parts.layout)
        for each, (packed, scale, offset) in zip(writes, written, strict=True)
    ]


def _task(write: RowWrite) -> launches.Task:
    parts = write.parts
    places = write.region.rows_in(parts.shape)
    program = _Writer(
        parts.layout.scheme,
        parts.shape[-1],
        block_sizes(parts.shape, parts.block)[-1],
        write.rotation,
    )
    blocks = math.ceil(places.size * program.lanes / (_WARPS * WARP))
    arrays = parts.packed, parts.scale, parts.offset
    return launches.Task(program, (write.update, places), arrays, blocks)


@dataclasses.dataclass(frozen=True)
class _Writer:
    """The program that writes rows of `length`, after a Hadamard transform of size `rotation`."""

    scheme: Scheme
    length: int
    group: int
    rotation: int

    @property
    def lanes(self) -> int:
        """The lanes that take one row."""
        return min(self.length // _PIECE, WARP)

    def first_of_lane(self, lane: Register) -> Register:
        """The first element of a lane's piece. `packing.py` describes the order of 4-bit codes."""
        if format_of(self.scheme).bits == 8:
            return _PIECE * lane
        return lane // 8 * packing.SPAN + lane % 8

    def __call__(self, thread: Thread, x: Buffer, places: Buffer, arrays: Sequence[Buffer]) -> None:
        fmt, rows = format_of(self.scheme), math.prod(places.shape)
        packed, scales, offsets = arrays
        own, lane = divide(thread.block * (_WARPS * WARP) + thread.index, self.lanes)
        row = at_most(thread, own, rows - 1)
        [place] = thread.load(places, 4 * row, 4)
        active = (own < rows) & (place < 2**31)
        stride, span = 1 if fmt.bits == 8 else 8, _PIECE * self.lanes
        pieces = [range(i, i + _PIECE * stride, stride) for i in range(0, self.length, span)]
        start = row * self.length + self.first_of_lane(lane)
        values = {i: codes.load_float(thread, x, start + i) for piece in pieces for i in piece}
        if self.rotation > 1:
            values = rotation.rotated(thread, values, self.rotation, self.lanes, self.first_of_lane)
            values = {i: value * self.rotation**-0.5 for i, value in values.items()}
        values = {i: _flushed(thread, value) for i, value in values.items()}
        for piece in pieces:
            first = piece[0] // self.group * self.group
            in_group = [value for i, value in values.items() if first <= i < first + self.group]
            scale, offset = self.parameters(thread, *self.extremes(thread, in_group))
            word = sum(
                self.code(thread, thread.quotient(values[i], scale), offset) << fmt.bits * at
                for at, i in enumerate(piece)
            )
            element, size = piece[0] + _PIECE * lane, _PIECE * fmt.bits // 8
            at = (place * (self.length // _PIECE) + element // _PIECE) * size
            thread.store(packed, at, size, [word], active)
            group, within = divide(element, self.group)
            group, leads = place * (self.length // self.group) + group, active & (within == 0)
            thread.store(scales, 4 * group, 4, [scale], leads)
            if offsets is not None:
                thread.store(offsets, group, 1, [thread.as_word(offset + ROUNDER)], leads)

    def extremes(self, thread: Thread, values: Sequence[Register]) -> tuple[Register, Register]:
        """The range that holds a group and zero, of which this lane has `values`."""
        low = high = thread.as_float(thread.index * 0)
        for value in values:
            value = thread.select(value == value, value, np.inf)
            low, high = at_most(thread, low, value), at_least(thread, high, value)
        lane, lanes = thread.index % WARP, min(self.group // _PIECE, WARP)
        for partner in (1 << i for i in range(lanes.bit_length() - 1)):
            low = at_most(thread, low, thread.shuffle(low, lane ^ partner))
            high = at_least(thread, high, thread.shuffle(high, lane ^ partner))
        return low, high

    def parameters(
        self, thread: Thread, low: Register, high: Register
    ) -> tuple[Register, Register]:
        """A group's scale, and its offset as a float32."""
        scheme, fmt = self.scheme, format_of(self.scheme)
        if scheme.symmetric:
            extent = at_least(thread, low * -1.0, high)
            steps = (fmt.hi - fmt.lo) / 2 if scheme.calibration == "full_range" else fmt.largest
            scale = thread.quotient(extent, float(steps))
        else:
            overflows = high - low == np.inf
            extent = thread.select(overflows, high * 0.5 - low * 0.5, high - low)
            scale = thread.quotient(extent, float(fmt.hi - fmt.lo))
            scale = thread.select(overflows, scale * 2.0, scale)
        scale = thread.select(extent != 0.0, at_least(thread, scale, exact.TINY), 1.0)
        scale = thread.select(extent < np.inf, scale, np.nan)
        if scheme.symmetric:
            return scale, 0.0
        lowest = thread.quotient(low, scale) + ROUNDER - ROUNDER
        offset = self.clipped(thread, float(fmt.lo) - lowest)
        return scale, thread.select(scale == scale, offset, 0.0)

    def clipped(self, thread: Thread, value: Register) -> Register:
        fmt = format_of(self.scheme)
        return at_most(thread, at_least(thread, value, float(fmt.lo)), float(fmt.hi))

    def code(self, thread: Thread, ratio: Register, offset: Value) -> Register:
        """The bits of the code for `ratio = x / scale`."""
        fmt, is_number = format_of(self.scheme), ratio == ratio
        ratio = thread.select(is_number, ratio, 0.0)
        if fmt.kind == "integer":
            code = self.clipped(thread, ratio + ROUNDER - ROUNDER + offset)
            return thread.as_word(code + ROUNDER) & 2**fmt.bits - 1
        bits, least = thread.as_word(ratio), 127 + fmt.min_exponent
        magnitude = at_most(thread, thread.as_float(bits & 0x7FFFFFFF), float(fmt.hi))
        exponent = at_least(thread, thread.as_word(magnitude) >> 23, least)
        per_step = thread.as_float(254 + fmt.mantissa_bits - exponent << 23)
        steps = thread.as_word(magnitude * per_step + ROUNDER) & 0xFF
        code = (exponent - least << fmt.mantissa_bits) + steps | bits >> 31 << fmt.bits - 1
        return thread.select(is_number, code, (2 ** (fmt.bits - 1) - 1) * fmt.has_nan)


def _flushed(thread: Thread, value: Register) -> Register:
    """`exact.flush` for a register."""
    bits = thread.as_word(value)
    return thread.as_float(thread.select(bits & 0x7F800000 == 0, bits & 0x80000000, bits))
