"""Packed codes in shared memory, as the 16-bit floats that a tensor core takes from registers.

No code is converted. Its bits are masked into the mantissa of a zero, where they read as a
subnormal float, which is linear in them. One fused multiply-add then scales that up and subtracts
the offset, exactly, for two codes at once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant._formats import Format
from jaxquant._kernels.registers import WORDS, per_row, split_words

FORMATS = ("int4", "uint4", "int8", "uint8")


def as_words(packed: jax.Array, fmt: Format) -> jax.Array:
    """The stored bytes in the dtype that `decode` loads. On a GPU this copies nothing."""
    size = codes_per_word(fmt) * fmt.bits // 8
    return lax.bitcast_convert_type(packed.reshape(packed.shape[0], -1, size), f"uint{8 * size}")


def codes_per_word(fmt: Format) -> int:
    return 2 if fmt.bits == 8 else 8


def unit(dtype: Any) -> float:
    """What `decode` gives for a code of 1: no finite factor lifts a subnormal all the way."""
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal) * 2.0 ** (info.maxexp - 1)


def decode(
    ref: Any, start: int, size: int, fmt: Format, offset: jax.Array, dtype: Any, interpret: bool
) -> jax.Array:
    """`(code - offset) * unit(dtype)` for `size` columns of 64 rows, given a float32 per row."""
    top = jnp.finfo(dtype).maxexp - 1
    # Flipping a signed code's top bit makes it unsigned, and half its range too large.
    flip = 2 ** (fmt.bits - 1) if fmt.signed else 0
    bias = ((offset + flip) * -unit(dtype)).astype(dtype)

    def values(bits: jax.Array, shift: int) -> jax.Array:
        floats = _as_floats(bits, dtype, top - shift, interpret)
        return floats + per_row(bias, floats.shape)

    # A swizzled buffer is loaded whole; the compiler drops the loads that are not used.
    per_word = codes_per_word(fmt)
    words = plgpu.load(ref, layout=WORDS)[:, start // per_word : (start + size) // per_word]
    if fmt.bits == 8:
        words = words.astype(jnp.uint32)
        return values((words & 0xFF | (words & 0xFF00) << 8) ^ flip * 0x00010001, 0)
    words ^= np.uint32(flip * 0x11111111)
    planes = [values(half & 0x000F000F << i, i) for half in (words, words >> 8) for i in (0, 4)]
    return jnp.concatenate([p[:, i : i + 8] for i in range(0, size // 4, 8) for p in planes], 1)


def _as_floats(bits: jax.Array, dtype: Any, exponent: int, interpret: bool) -> jax.Array:
    """Each 16 bits as a subnormal `dtype`, times `2 ** exponent`."""
    if interpret:
        # A CPU flushes subnormals, so their value is spelled out.
        fields = lax.bitcast_convert_type(bits, jnp.uint16).reshape(bits.shape[0], -1)
        step = float(jnp.finfo(dtype).smallest_subnormal) * 2.0**exponent
        return (fields.astype(jnp.float32) * step).astype(dtype)
    return split_words(bits, dtype) * 2.0**exponent
