"""Which products the portable kernels take, and which of them runs each."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends import batching
from jaxquant._backends.gpu import device, weight_only
from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable import codes, expansion, one_token, planning, product
from jaxquant._backends.gpu.portable.thread import ADDRESSABLE
from jaxquant._backends.gpu.weight_only import Weight
from jaxquant._backends.kernel import (
    EXPERT_AXES,
    FLOAT_ACTIVATIONS,
    Product,
    ProductKernel,
    RaggedKernel,
)
from jaxquant._core.contraction import Side
from jaxquant._tensor.packed_rows import Rows, run_block
from jaxquant._tensor.parts import Parts

_GENERATIONS = (8, 9, 10, 11, 12)
_FORMATS = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)),
    *("nf4", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"),
)
_RULES = f"a multiple of {codes.RUN}, whole or in groups of a multiple of 16"
# With more columns of sums than this, decoding the weight once beats decoding it for each tile.
_MOST_COLUMNS = {"bfloat16": 320, "float16": 768}


def why_not_rows(product: Product, side: Side) -> str | None:
    """The reason that the weight's rows along `side.contracted` cannot be decoded, if any."""
    weight = product.weight
    _, count, length = side.sizes(weight.shape)
    last, group = weight.shape[side.contracted[-1]], run_block(weight, side)[1]
    if last % codes.RUN:
        return f"the packed axis's length {last} is not a multiple of {codes.RUN}"
    if group < length and group % 16:
        return f"groups of {group} are not a multiple of 16"
    if count * length >= ADDRESSABLE:
        return f"a matrix of {count} by {length} is too large for the kernel's 32-bit addresses"
    return None


def takes_integers(rows: Rows) -> bool:
    """Whether `rows` are integers that `multiply` takes, in groups of at least a step."""
    fits = rows.length % codes.RUN == 0 and len(rows.packed) * rows.length < ADDRESSABLE
    has_long_groups = rows.group >= rows.length or rows.group % planning.STEP == 0
    return rows.format.kind == "integer" and fits and has_long_groups


def pads_parameters(rows: Rows, groups_first: bool) -> bool:
    """Whether `multiply` copies the scales or offsets, whose rows it needs in whole words."""
    arrays = jax.eval_shape(lambda rows: codes.parameters_of(rows, groups_first), rows)
    return rows.group < rows.length and any(a.shape[-1] * a.dtype.itemsize % 4 for a in arrays)


def _why_not(product: Product) -> str | None:
    return weight_only.why_not_along_rows(product) or why_not_rows(product, product.axes.right)


def _group_of(rows: Rows) -> int | None:
    """The largest power of two that divides the rows' group, or None if a row is one group."""
    return rows.group & -rows.group if rows.group < rows.length else None


def in_powers_of_two(rows: Rows) -> Rows:
    """The same rows, in groups that the kernel takes."""
    group = _group_of(rows)
    return rows.regrouped(group) if group and group < rows.group else rows


def problem_of(m: int, x_dtype: np.dtype, rows: Rows, groups_first: bool) -> planning.Problem:
    """The planner's view of `m` tokens times `rows`. float32 tokens enter as float16."""
    parameters = jax.eval_shape(lambda rows: codes.parameters_of(rows, groups_first), rows)
    return planning.Problem(
        m=m,
        n=rows.packed.shape[-2],
        k=rows.length,
        format=rows.format,
        group=_group_of(rows),
        parameters=tuple(array.dtype for array in parameters),
        groups_first=groups_first,
        x_dtype=np.dtype(jnp.float16 if x_dtype == jnp.float32 else x_dtype),
        card=device.target(),
        super_group=codes.super_group_of(rows),
    )


def multiply(
    groups_first: bool,
    dtype: np.dtype,
    interpret: bool,
    x: jax.Array | Rows,
    weight: Weight,
    experts: jax.Array | None = None,
    plan: planning.Plan | None = None,
) -> jax.Array:
    """Multiply two matrices. With `experts`, each tile of `plan` names one weight of a stack."""
    rows, factor = weight
    if experts is None and one_token.takes(x, rows):
        return one_token.multiply(dtype, interpret, x, rows, factor)
    narrow, token_scale = weight_only.in_16_bits(x)
    problem = problem_of(len(narrow), narrow.dtype, rows, groups_first)
    if experts is None and problem.m * problem.phases > _MOST_COLUMNS[narrow.dtype.name]:
        if isinstance(x, Rows):
            x = (narrow * x.scale.astype(jnp.float32)).astype(_wide(dtype))
        return _dense(1, groups_first, dtype, interpret, x, weight)
    parameters = codes.parameters_of(in_powers_of_two(rows), groups_first)
    arrays = rows.packed, parameters, factor, token_scale
    plan = plan or planning.plan(problem)
    return product.multiply(
        product.Block, problem, plan, dtype, interpret, narrow, *arrays, experts
    )


def _wide(dtype: np.dtype) -> np.dtype:
    """The dtype that values of `dtype` are expanded to. float16 lacks the range for every scale."""
    return np.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)


def _dense(
    axis: int, groups_first: bool, dtype: np.dtype, interpret: bool, x: jax.Array, weight: Weight
) -> jax.Array:
    """Expand the weight, and sum over one `axis` of its rows in XLA."""
    wide = _wide(x.dtype)
    values = expansion.expand(groups_first, wide, interpret, *weight)
    numbers, total = (((1,), (axis,)), ((), ())), jnp.promote_types(dtype, wide)
    return lax.dot_general(x.astype(wide), values, numbers, None, total).astype(dtype)


def _across_rows(product: Product[jax.Array], interpret: bool) -> jax.Array:
    x, axes, side = product.x, product.axes, product.axes.right.across
    one = functools.partial(_dense, 0, decoding.groups_come_first(side), product.dtype, interpret)
    y = batching.over_batch(one, axes.left.flatten(x), weight_only.weight_of(product.weight, side))
    return axes.unflatten(y, x.shape, product.weight.shape)


def _plan_tiles(
    x_dtype: np.dtype, weight: Parts, height: int, busy: int, dtype: np.dtype
) -> weight_only.ExpertTiles:
    rows, _ = jax.eval_shape(lambda parts: weight_only.weight_of(parts, EXPERT_AXES.right), weight)
    problem = dataclasses.replace(problem_of(height, x_dtype, rows, True), launches=busy)
    plan = planning.plan(problem)
    return weight_only.ExpertTiles(multiply, plan, plan.columns // problem.phases, dtype)


KERNEL = ProductKernel(
    name="portable weight-only kernel",
    generations=_GENERATIONS,
    formats=_FORMATS,
    codebook_sizes=range(2, 17),
    activations=weight_only.ACTIVATIONS,
    rules=f"packed along K, which is {_RULES}",
    suits=weight_only.suits,
    why_not=_why_not,
    multiply=functools.partial(weight_only.multiply, multiply),
)
TRANSPOSED_KERNEL = dataclasses.replace(
    KERNEL,
    name="portable expanding kernel",
    activations=FLOAT_ACTIVATIONS,
    rules=f"packed along N, which is {_RULES}",
    suits=lambda product: not isinstance(product.x, Parts) and product.is_across_rows,
    why_not=lambda product: why_not_rows(product, product.axes.right.across),
    multiply=_across_rows,
)
RAGGED_KERNEL = RaggedKernel.like(KERNEL, "portable ragged weight-only kernel", _plan_tiles)
