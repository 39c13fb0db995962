"""The ends of a kernel that computes `weight @ x.T`: x's padding, and the result's way out."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant._kernels.registers import store_transposed, swizzled

_BUFFERS, _TOKENS = 2, 32


def in_row_tiles(x: jax.Array) -> jax.Array:
    """A tensor core's operand is copied in tiles of 8 rows, unless it has no more than that."""
    return jnp.pad(x, ((0, -len(x) % 8), (0, 0))) if len(x) > 8 and len(x) % 8 else x


def result_type(m: int, n: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """The least array that holds an (m, n) result, and that the copy engine can write."""
    if dtype.itemsize == 2:
        return jax.ShapeDtypeStruct((m, n + -n % 8), dtype)
    return jax.ShapeDtypeStruct((m + -m % 8 if m > 8 else m, n + -n % 32), dtype)


def buffer_shape(sides: int, tokens: int) -> tuple[int, ...]:
    return sides, _BUFFERS, math.gcd(tokens, _TOKENS), 64


def buffers(sides: int, tokens: int, dtype: np.dtype) -> Any:
    return plgpu.SMEM(buffer_shape(sides, tokens), dtype, transforms=swizzled(64 * dtype.itemsize))


def write(
    y: Any, token: Any, column: Any, tokens: int, own: Any, values: Callable[[slice], jax.Array]
) -> None:
    """Transpose 64 rows of `values`, a few tokens at a time, through the buffers `own`."""
    size = own.shape[1]
    starts = range(0, tokens, size)
    for i, start in enumerate(starts):
        # Only the buffer that was filled last, in this call or the one before, may still be in use.
        in_flight = _BUFFERS - 1 if i or len(starts) % _BUFFERS == 0 else 0
        plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
        tile = own.at[i % _BUFFERS]
        store_transposed(tile, values(slice(start, start + size)).astype(tile.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, y.at[pl.ds(token + start, size), pl.ds(column, 64)])
