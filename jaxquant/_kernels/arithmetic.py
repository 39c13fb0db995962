"""Rounding in registers, for a panel of 64 rows whose every row has one scale and one offset."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant import _exact, _rounding
from jaxquant._formats import Format
from jaxquant._kernels.registers import MATRIX, assembly, per_row

# Added to a small whole number, this leaves that number in a float32's lowest bits.
_LOW_BITS = 1.5 * 2**23

# With a correctly rounded reciprocal, one step of correction gives the correctly rounded quotient
# (Markstein). The first line flushes a subnormal x, and the second keeps Inf out of the remainder.
_DIVIDE = """
    .reg .f32 x, q, e;
    mul.ftz.f32 x, $1, $2;
    min.NaN.xorsign.abs.f32 x, x, 0f5F000000;
    mul.rn.f32 q, x, $4;
    neg.f32 x, x;
    fma.rn.f32 e, q, $3, x;
    neg.f32 e, e;
    fma.rn.f32 $0, e, $4, q;
"""


class Grid:
    """The values that each row's scale and offset can give."""

    def __init__(self, fmt: Format, scale: jax.Array, offset: Any, interpret: bool) -> None:
        self.format, self.interpret = fmt, interpret
        self.scale = _exact.flush(scale.astype(jnp.float32))
        # Adding this zero also turns a code of -0 into 0.
        zero = jnp.where(self.scale == self.scale, np.float32(0), np.float32(1))
        self.offset = zero if offset is None else offset.astype(jnp.float32)
        # scale = mantissa / factor, with the mantissa in [2, 4) so that nothing overflows.
        bits = _exact.to_bits(self.scale)
        self.factor = lax.bitcast_convert_type(0x7F800000 - (bits & 0x7F800000), jnp.float32)
        self.mantissa = self.scale * self.factor
        self.reciprocal = _exact.divide(jnp.ones_like(self.mantissa), self.mantissa)

    def ratio(self, x: jax.Array) -> jax.Array:
        """`x / scale`, exact wherever that can decide a code."""
        if self.interpret:
            return _exact.divide(_exact.widen(x), per_row(self.scale, x.shape))
        divisor = (per_row(v, x.shape) for v in (self.factor, self.mantissa, self.reciprocal))
        return assembly(_DIVIDE, x.astype(jnp.float32), *divisor)

    def rounded(self, ratio: jax.Array) -> jax.Array:
        """An integer format's code before clipping."""
        return jnp.round(ratio) + per_row(self.offset, ratio.shape)

    def code(self, ratio: jax.Array) -> jax.Array:
        """The value of the nearest code, or NaN."""
        fmt = self.format
        if fmt.kind == "integer":
            return jnp.clip(self.rounded(ratio), fmt.lo, fmt.hi)
        return to_float32(jnp.clip(ratio, fmt.lo, fmt.hi).astype(fmt.name))

    def stored_code(self, ratio: jax.Array) -> jax.Array:
        """The same as it is stored, where integers have no room for NaN."""
        if self.format.kind != "integer":
            return self.code(ratio)
        offset = jnp.where(self.scale == self.scale, self.offset, 0)
        steps = jnp.round(jnp.where(ratio == ratio, ratio, 0))
        return jnp.clip(steps + per_row(offset, ratio.shape), self.format.lo, self.format.hi)

    def steps(self, code: jax.Array) -> jax.Array:
        return code - per_row(self.offset, code.shape) if self.format.kind != "float" else code

    def inside(self, ratio: jax.Array) -> jax.Array:
        return _rounding.is_inside(ratio, self.rounded(ratio), self.format)

    def value(self, steps: jax.Array, dtype: np.dtype, whole: bool) -> jax.Array:
        """`steps * scale` in `dtype`. `whole` steps are finite, and cannot give a subnormal."""
        y = steps * per_row(self.scale, steps.shape)
        if whole:
            return _exact.narrow(y, dtype)
        return _exact.narrow(_exact.flush(y), dtype, keep=jnp.abs(steps) == np.inf)


def to_float32(x: jax.Array) -> jax.Array:
    # Hopper converts 8-bit floats only to float16, which holds them all.
    return (x.astype(jnp.float16) if x.dtype.name.startswith("float8") else x).astype(jnp.float32)


def storage_dtype(fmt: Format) -> np.dtype:
    """The dtype in which a kernel sees stored codes. 4-bit ones come four to a word."""
    if fmt.kind == "held":
        return np.dtype(np.float32)
    return jnp.dtype(fmt.name if fmt.kind == "float" else "uint16" if fmt.bits == 4 else fmt.name)


def pack(codes: jax.Array, fmt: Format) -> jax.Array:
    """Float32 codes in `storage_dtype`."""
    if fmt.kind != "integer":
        return codes.astype(storage_dtype(fmt))
    if fmt.bits == 8:
        return _exact.to_bits(codes + _LOW_BITS).astype(fmt.name)
    flip = 0x8888 if fmt.signed else 0
    words = []
    for start in range(0, codes.shape[1], 32):
        word = codes[:, start : start + 8] + (_LOW_BITS + flip)
        for i in (1, 2, 3):
            word += codes[:, start + 8 * i : start + 8 * i + 8] * 16.0**i
        words.append(_exact.to_bits(word).astype(jnp.uint16) ^ flip)
    return plgpu.layout_cast(jnp.concatenate(words, 1), MATRIX)


def unpack(stored: jax.Array, fmt: Format) -> jax.Array:
    """The inverse of `pack`."""
    if fmt.bits != 4:
        return to_float32(stored)
    words = stored.astype(jnp.int32 if fmt.signed else jnp.uint32)
    planes = [(words << (28 - 4 * i) >> 28).astype(jnp.float32) for i in range(4)]
    spans = range(0, stored.shape[1], 8)
    return jnp.concatenate([plane[:, start : start + 8] for start in spans for plane in planes], 1)
