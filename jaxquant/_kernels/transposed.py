"""bfloat16 activations times a weight that is packed along its output axis, as in a backward pass.

A tensor core transposes only what it reads from shared memory, so decoded tiles pass through there.
Blocks share the contracted rows, and XLA adds their sums. For many tokens, the same tiles go to
global memory instead, and XLA's dense product does the rest.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant._formats import Format
from jaxquant._kernels import decoding, edges, launching
from jaxquant._kernels.registers import ROWS, divmod_by, load, store, swizzled

_ROWS, _COLUMNS = 64, 128
_DENSE_TOKENS = 768
_TILED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The kernel for rows of `length` codes. Scales are (groups, rows) if `groups_first`."""

    format: Format
    length: int
    group: int
    groups_first: bool
    cores: int
    interpret: bool


@functools.partial(jax.jit, static_argnums=(0, 1))
def multiply(
    kernel: Kernel,
    dtype: np.dtype,
    x: jax.Array,
    packed: jax.Array,
    parameters: tuple[jax.Array, ...],
) -> jax.Array:
    """`x @ weight` in `dtype`, for a weight of shape (rows, length)."""
    (m, rows), words = x.shape, decoding.as_words(packed, kernel.format)
    missing = -rows % _ROWS
    padding = ((0, 0), (0, missing))[:: 1 if kernel.groups_first else -1]
    parameters = tuple(jnp.pad(p, padding) for p in parameters)
    dense = m >= _DENSE_TOKENS
    token_tiles = 1 if dense else math.ceil(m / 128)
    tokens = 8 * math.ceil(m / token_tiles / 8)
    column_tiles, row_tiles = pl.cdiv(kernel.length, _COLUMNS), pl.cdiv(rows, _ROWS)
    blocks = kernel.cores * (16 if dense else 4 if tokens <= 32 else 2)
    steps = pl.cdiv(row_tiles, max(blocks // (column_tiles * token_tiles), 1))
    parts = pl.cdiv(row_tiles, steps)

    def body(inputs: Any, parameters: Any, y: Any, decoded: Any) -> None:
        part, token, column = (lax.axis_index(name) for name in ("part", "token", "column"))

        def decode(step: jax.Array, codes: Any) -> jax.Array:
            """Fill `decoded`. Steps past the end repeat the last scales, on zeros."""
            tile = part * steps + step
            band = pl.ds(jnp.minimum(tile, row_tiles - 1) * _ROWS, _ROWS)
            groups = []
            for start in range(0, _COLUMNS, min(kernel.group, _COLUMNS)):
                index, _ = divmod_by(
                    jnp.minimum(column * _COLUMNS + start, kernel.length - 1), kernel.group
                )
                at = (index, band) if kernel.groups_first else (band, index)
                groups.append(
                    decoding.Group.of(
                        kernel.format, x.dtype, *(load(p.at[at], ROWS) for p in parameters)
                    )
                )
            for half in range(2):
                decoded[half] = decoding.scaled(
                    codes,
                    64 * half,
                    kernel.format,
                    groups,
                    64 * half,
                    kernel.group,
                    kernel.interpret,
                )
            plgpu.commit_smem()
            return tile

        def write(indices: Any, codes: Any) -> None:
            tile = decode(indices[0], codes)
            for half in range(2):
                window = pl.ds(tile * _ROWS, _ROWS), pl.ds(column * _COLUMNS + 64 * half, 64)
                plgpu.copy_smem_to_gmem(decoded.at[half], y.at[window])
            plgpu.wait_smem_to_gmem(0, wait_read_only=not kernel.interpret)

        def accumulate(*sums: Any) -> list[jax.Array]:
            def add(indices: Any, codes: Any, x_tile: Any) -> None:
                decode(indices[0], codes)
                for half, accumulator in enumerate(sums):
                    plgpu.wgmma(accumulator, decoded.at[half].T, x_tile.T)
                plgpu.wgmma_wait(0)

            x_spec = plgpu.BlockSpec(
                (tokens, _ROWS), lambda i: (token, part * steps + i), transforms=_TILED
            )
            pipeline(add, in_specs=[code_spec, x_spec])(*inputs)
            return [accumulator[...] for accumulator in sums]

        code_spec = plgpu.BlockSpec(
            (_ROWS, _COLUMNS // decoding.codes_per_word(kernel.format)),
            lambda i: (part * steps + i, column),
            transforms=swizzled(_COLUMNS * kernel.format.bits // 8),
        )
        pipeline = functools.partial(plgpu.emit_pipeline, grid=(steps,), max_concurrent_steps=4)
        if dense:
            return pipeline(write, in_specs=[code_spec])(*inputs)
        for half, total in enumerate(
            pl.run_scoped(accumulate, *[plgpu.ACC((64, tokens), jnp.float32)] * 2)
        ):
            window = pl.ds(column * _COLUMNS + 64 * half, 64), pl.ds(token * tokens, tokens)
            store(y.at[part, *window], total)

    if dense:
        inputs, out_type = (
            [words],
            jax.ShapeDtypeStruct((rows + -rows % 8, kernel.length + -kernel.length % 64), x.dtype),
        )
    else:
        inputs = [words, edges.in_row_tiles(jnp.pad(x, ((0, 0), (0, missing))))]
        out_type = jax.ShapeDtypeStruct(
            (parts, column_tiles * _COLUMNS, token_tiles * tokens), jnp.float32
        )
    y = launching.kernel(
        body,
        out_type=out_type,
        scratch_types=[plgpu.SMEM((2, _ROWS, 64), x.dtype, transforms=_TILED)],
        grid=(parts, token_tiles, column_tiles),
        grid_names=("part", "token", "column"),
        name="transposed",
        interpret=kernel.interpret,
    )(inputs, parameters)
    if dense:
        wide = jnp.promote_types(dtype, x.dtype)
        y = jnp.matmul(x, y[:rows, : kernel.length], preferred_element_type=wide)
        return y.astype(dtype)
    return y.sum(0)[: kernel.length, :m].T.astype(dtype)
