"""Which products have a kernel, and their operands in the form that it takes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _packing
from jaxquant._contraction import Contraction
from jaxquant._kernels import decoding, device, planning, weight_only
from jaxquant._parts import Parts
from jaxquant._rows import Rows, rows_of, run_block

_HALVES = (jnp.bfloat16, jnp.float16)


def why_not(x: jax.Array | Parts, weight: Parts, axes: Contraction, dtype: np.dtype) -> str | None:
    """The reason that no kernel takes this product on any GPU, or None if one does."""
    side, fmt = axes.following(weight.order).right, weight.layout.format
    length, group = side.sizes(weight.shape)[2], run_block(weight, side)[1]
    if isinstance(x, Parts):
        return "both operands are quantized, and the kernel takes one; dequantize the smaller"
    if fmt.name not in decoding.FORMATS:
        return f"the kernel takes {', '.join(decoding.FORMATS)} weights, not {fmt.name}"
    if x.dtype not in _HALVES:
        return f"the kernel takes bfloat16 or float16 activations, not {x.dtype}; cast them"
    if np.float64 in (dtype, weight.scale.dtype):
        return "the kernel has no float64"
    if side.order != weight.order or not side.contracted:
        return (
            f"the weight is stored along axes {weight.minor}, and contracted along "
            f"{side.contracted}; give it blocks along the contracted axes alone"
        )
    # The copy engine needs rows of whole 16 bytes, and 4-bit codes must be interleaved.
    last, multiple = (weight.shape[side.contracted[-1]], 32) if fmt.bits == 4 else (length, 16)
    if last % multiple:
        return f"the last contracted axis's length {last} is not a multiple of {multiple}"
    if group < length and group % _packing.SPAN:
        return f"groups of {group} are not a multiple of {_packing.SPAN}"
    return None


def product(
    x: jax.Array, weight: Parts, axes: Contraction, dtype: np.dtype, interpret: bool
) -> jax.Array:
    axes = axes.following(weight.order)
    rows = rows_of(weight, axes.right)
    if rows.group < rows.length and rows.group % 256 and 256 % rows.group:
        rows = rows.regrouped(math.gcd(rows.group, 256))
    # The kernel reads scales in whichever order they lie, so that XLA transposes nothing.
    groups_first = max(axes.right.contracted) < min(axes.right.free, default=weight.ndim)
    multiply = _fold_batches(functools.partial(_multiply, groups_first, dtype, interpret))
    operands = axes.left.flatten(x), rows
    if operands[0].shape[0] == 1:
        y = multiply(*jax.tree.map(lambda array: array[0], operands))
    else:
        y = jax.vmap(multiply)(*operands)
    return axes.unflatten(y, x.shape, weight.shape)


def _fold_batches(multiply: Callable[[jax.Array, Rows], jax.Array]) -> Any:
    """Under `vmap`, make a batch of activations more rows, so that the weight is read once."""
    folding: Any = jax.custom_batching.custom_vmap(multiply)

    @folding.def_vmap
    def _(size: int, batched: Any, x: jax.Array, rows: Rows) -> tuple[jax.Array, bool]:
        if 0 in x.shape or not size:
            y = jax.eval_shape(jax.vmap(multiply, _in_axes(batched)), x, rows)
            return jnp.zeros(y.shape, y.dtype), True
        if any(jax.tree.leaves(batched[1])):
            return jax.vmap(multiply, _in_axes(batched))(x, rows), True
        return folding(x.reshape(-1, x.shape[-1]), rows).reshape(size, x.shape[1], -1), True

    return folding


def _in_axes(batched: Any) -> tuple[Any, ...]:
    return tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched))


def _multiply(
    groups_first: bool, dtype: np.dtype, interpret: bool, x: jax.Array, rows: Rows
) -> jax.Array:
    scale, offset = rows.scale, rows.offset
    if scale.dtype not in _HALVES:
        scale = scale.astype(jnp.float32)
    float_offset = offset is not None and offset.dtype != rows.format.code_dtype
    if offset is not None and float_offset and offset.dtype not in _HALVES:
        offset = offset.astype(jnp.float32)
    problem = planning.Problem(
        m=x.shape[0],
        n=rows.packed.shape[0],
        k=rows.length,
        bits=rows.format.bits,
        group=rows.group,
        float16=x.dtype == jnp.float16,
        float_offset=float_offset,
        out_bytes=dtype.itemsize,
        cores=device.cores(),
    )
    plan = planning.plan(problem)
    kernel = weight_only.Kernel(problem, plan, rows.format, groups_first, dtype, interpret)
    parameters = tuple(p.T if groups_first else p for p in (scale, offset) if p is not None)
    return weight_only.multiply(kernel, x, rows.packed, parameters)
