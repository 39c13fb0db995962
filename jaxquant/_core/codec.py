"""Converting numbers to and from a format's raw codes: integers, bit patterns or table indices."""

import functools
from fractions import Fraction
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._core.exact import divide, to_bits
from jaxquant._core.formats import Format


def encode(
    ratio: jax.Array, fmt: Format, offset: jax.Array | None = None, noise: jax.Array | None = None
) -> jax.Array:
    """The codes for `ratio = x / scale`. Uniform `noise` in [0, 1) rounds stochastically."""
    is_nan = ratio != ratio
    ratio = jnp.where(is_nan, 0, ratio)
    if fmt.kind == "integer":
        codes = round_steps(ratio, noise)
        if offset is not None:
            codes += offset.astype(codes.dtype)
        codes = jnp.clip(codes, fmt.lo, fmt.hi)
    elif fmt.kind == "float":
        codes = _encode_float(ratio, fmt, noise)
        if fmt.has_nan:
            codes = jnp.where(is_nan, 2 ** (fmt.bits - 1) - 1, codes)
    else:
        codes = _encode_table(ratio, fmt, noise)
    return codes.astype(fmt.code_dtype)


def decode(codes: jax.Array, fmt: Format) -> jax.Array:
    """The float32 value of each code, before scale and offset."""
    if fmt.kind == "held":
        return codes
    if fmt.kind == "integer":
        return codes.astype(jnp.float32)
    if fmt.kind == "codebook":
        # A code beyond the table is NaN, which is how an optimizer's moment holds one.
        table = fmt.table + (np.nan,) * (len(fmt.table) < 2**fmt.bits)
        return jnp.asarray(table, jnp.float32).at[codes.astype(jnp.int32)].get(mode="clip")
    sign_bit = 2 ** (fmt.bits - 1)
    magnitude = codes.astype(jnp.int32) & (sign_bit - 1)
    normal = (magnitude << (23 - fmt.mantissa_bits)) + ((126 + fmt.min_exponent) << 23)
    value = jnp.where(
        magnitude < 2**fmt.mantissa_bits,
        magnitude.astype(jnp.float32) * 2.0 ** (fmt.min_exponent - fmt.mantissa_bits),
        lax.bitcast_convert_type(normal, jnp.float32),
    )
    if fmt.has_nan:
        is_inf = (magnitude == infinity_code(fmt)) & fmt.has_inf
        value = jnp.where(value > fmt.hi, jnp.where(is_inf, jnp.inf, jnp.nan), value)
    return jnp.where(codes >= sign_bit, -value, value)


def nearest(ratio: jax.Array, fmt: Format, offset: jax.Array | None) -> jax.Array:
    """`decode(encode(ratio)) - offset` for a finite `ratio = x / scale`, in fewer steps."""
    if fmt.kind == "integer":
        zero = 0 if offset is None else offset.astype(ratio.dtype)
        return jnp.clip(jnp.round(ratio), fmt.lo - zero, fmt.hi - zero)
    if fmt.bits > 4:
        return decode(encode(ratio, fmt), fmt).astype(ratio.dtype)
    if fmt.kind == "float":
        size = jnp.minimum(jnp.abs(ratio), fmt.hi)
        step = jnp.full_like(size, 2.0 ** (fmt.min_exponent - fmt.mantissa_bits))
        for exponent in range(fmt.min_exponent + 1, int(np.log2(fmt.hi)) + 1):
            step = jnp.where(size >= 2**exponent, 2.0 ** (exponent - fmt.mantissa_bits), step)
        return jnp.copysign(jnp.round(size / step) * step, ratio)
    value = jnp.full_like(ratio, fmt.table[0])
    for edge, above in zip(_midpoints(fmt.table, ratio.dtype), fmt.table[1:], strict=True):
        value = jnp.where(ratio > edge, above, value)
    return value


def float_values(fmt: Format) -> np.ndarray:
    """The value of each bit pattern of a float format."""
    with jax.ensure_compile_time_eval():
        return np.asarray(decode(jnp.arange(2**fmt.bits, dtype=jnp.uint8), fmt))


def infinity_code(fmt: Format) -> int:
    """The bits of a float format whose exponent is all ones and whose mantissa is zero."""
    return 2 ** (fmt.bits - 1) - 2**fmt.mantissa_bits


def round_steps(x: jax.Array, noise: jax.Array | None) -> jax.Array:
    """Round to a whole number: to the nearest one, or stochastically if there is `noise`."""
    if noise is None:
        return jnp.round(x)
    # floor(x + noise) would round the sum, and so move a value that is already a code.
    below = jnp.floor(x)
    return below + (noise < x - below).astype(x.dtype)


def _encode_float(ratio: jax.Array, fmt: Format, noise: jax.Array | None) -> jax.Array:
    """Round to a multiple of the format's step at each value. XLA's casts may round twice."""
    info = jnp.finfo(ratio.dtype)
    bias = info.maxexp - 1
    magnitude = jnp.minimum(jnp.abs(ratio), fmt.hi)
    exponent = jnp.maximum((to_bits(magnitude) >> info.nmant) - bias, fmt.min_exponent)
    per_step = (bias + fmt.mantissa_bits - exponent) << info.nmant
    steps = round_steps(magnitude * lax.bitcast_convert_type(per_step, ratio.dtype), noise)
    codes = ((exponent - fmt.min_exponent) << fmt.mantissa_bits) + steps.astype(exponent.dtype)
    return jnp.where(to_bits(ratio) < 0, codes + 2 ** (fmt.bits - 1), codes)


def _encode_table(ratio: jax.Array, fmt: Format, noise: jax.Array | None) -> jax.Array:
    def count_below(edges: np.ndarray) -> jax.Array:
        method = "compare_all" if edges.size < 16 else "scan_unrolled"
        return jnp.searchsorted(jnp.asarray(edges), ratio, side="left", method=method)

    if noise is None:
        return count_below(_midpoints(fmt.table, ratio.dtype))
    table = np.asarray(fmt.table, ratio.dtype)
    index = count_below(table[1:-1]) if table.size > 2 else jnp.zeros(ratio.shape, jnp.int32)
    below, above = jnp.asarray(table)[index], jnp.asarray(table)[index + 1]
    return index + (noise < divide(ratio - below, above - below)).astype(index.dtype)


@functools.cache
def _midpoints(table: tuple[float, ...], dtype: np.dtype) -> np.ndarray:
    """For each two neighbours in `table`, the largest `dtype` value that rounds to the lower."""
    edges = []
    for low, high in pairwise(table):
        exact = (Fraction(low) + Fraction(high)) / 2
        edge = dtype.type(float(exact))
        edges.append(np.nextafter(edge, dtype.type(-np.inf)) if float(edge) > exact else edge)
    return np.array(edges, dtype)
