"""ragged_dot: each expert's rows are gathered into whole tiles, which multiply by its codes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant._backends.kernel import EXPERT_AXES, Product, RaggedKernel, TileProduct
from jaxquant._backends.xla import products as xla
from jaxquant._core import checks, usage
from jaxquant._core.contraction import Contraction, Side
from jaxquant._core.types import ArrayInput, OutSharding, PyTree, Shape
from jaxquant._ops import kernel_choice, product_dispatch, products, transformed_products
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._ops.sharding import meshes
from jaxquant._tensor import input_transform
from jaxquant._tensor.base import BaseOperand, BaseQTensor, parts_of
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.parts import Parts

_MATRICES = Contraction(Side((), (0,), (1,)), Side((), (1,), (0,)), (0, 1))


def ragged_dot(
    lhs: ArrayInput | QTensor,
    rhs: ArrayInput | QTensor,
    group_sizes: ArrayInput,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: OutSharding = None,
    *,
    implementation: kernel_choice.Implementation | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, where either operand or both may be a QTensor.

    The first `group_sizes[0]` rows of `lhs` (M, K) are multiplied by `rhs[0]` of (experts, K, N),
    the next ones by `rhs[1]`, and so on. Rows that are left over give zeros. An expert without rows
    is not read. Dtypes, sums and gradients are as in `dot_general`.

    Args:
        lhs: the rows, of shape (M, K), sorted by expert.
        rhs: the experts, of shape (experts, K, N).
        group_sizes: the number of rows of each expert, of shape (experts,).
        precision: as in `dot_general`.
        preferred_element_type: the float dtype of the result.
        group_offset: must be None, as in `lax.ragged_dot`.
        out_sharding: the sharding of the result, on a mesh with explicit axes.
        implementation: see `jq.implementation`.

    Returns:
        A float array of shape (M, N).

    >>> experts = jnp.array([7.0, 14.0, 21.0])[:, None, None] * jnp.ones((3, 32, 1))
    >>> q = jq.quantize(experts, jq.Scheme("int4", (None, 1)))
    >>> jq.ragged_dot(jnp.ones((3, 32)), q, jnp.array([2, 0, 1])).tolist()
    [[224.0], [224.0], [672.0]]
    """
    if not products.any_quantized(implementation, lhs, rhs):
        operands: tuple[Any, ...] = lhs, rhs, group_sizes
        options: tuple[Any, ...] = precision, preferred_element_type, group_offset, out_sharding
        return lax.ragged_dot(*operands, *options)
    if group_offset is not None:
        raise NotImplementedError(
            "group_offset is not implemented, as in lax.ragged_dot. Slice the operands instead."
        )
    x, weight = products.as_operand("lhs", lhs), products.as_operand("rhs", rhs)
    sizes = _as_sizes(group_sizes, x.shape, weight.shape)
    dtype = products.result_dtype(preferred_element_type, x, weight)
    precision = checks.as_precision(precision)
    settings = _Settings(precision, dtype, kernel_choice.resolve(implementation))
    if 0 in x.shape + weight.shape:
        y = jnp.zeros((x.shape[0], weight.shape[2]), dtype)
    elif not isinstance(weight, BaseQTensor):
        common = jnp.result_type(x.dtype, weight)
        rows = transformed_products.in_float(x).astype(common)
        y = lax.ragged_dot(rows, weight.astype(common), sizes, precision, dtype)
    elif _is_spread(x, weight):
        y = _by_every_expert(settings, x, weight, sizes)
    else:
        y = _by_tiles(settings, x, weight, sizes)
    return products.placed(y, out_sharding)


def _as_sizes(group_sizes: ArrayInput, left: Shape, right: Shape) -> jax.Array:
    with jax.ensure_compile_time_eval():
        sizes = jnp.asarray(group_sizes)
    if len(left) != 2 or len(right) != 3 or left[1] != right[1] or sizes.shape != right[:1]:
        raise ValueError(
            "ragged_dot takes lhs (M, K), rhs (experts, K, N) and group_sizes (experts,); got "
            f"shapes {left}, {right} and {sizes.shape}."
        )
    if sizes.size and not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must hold integers, got {sizes.dtype}.")
    checks.require("group_sizes", sizes, lambda n: n >= 0, "counts rows, and cannot be negative")
    return sizes.astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Settings:
    precision: lax.PrecisionLike
    dtype: np.dtype
    wanted: kernel_choice.Implementation

    def multiply(
        self, x: BaseOperand, weight: BaseQTensor, axes: Contraction = _MATRICES
    ) -> jax.Array:
        return product_dispatch.product(x, weight, axes, self.precision, self.dtype, self.wanted)

    def on_xla(self, x: jax.Array, weight: BaseQTensor) -> jax.Array:
        return xla.product(x, parts_of(weight), _MATRICES, self.precision, self.dtype)


def _is_spread(*operands: BaseOperand) -> bool:
    """Whether the operands lie on several devices, outside of any `shard_map`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
    return any(
        size > 1 and name not in mesh.manual_axes
        for mesh in meshes
        for name, size in mesh.shape.items()
    )


def expert_of_rows(sizes: jax.Array, count: int) -> jax.Array:
    """The expert of each of `count` rows. A row that is left over gets the number of experts."""
    return (jnp.cumsum(sizes) <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, jnp.int32)


def split_off[W: BaseOperand](x: jax.Array, weight: W, sizes: jax.Array) -> tuple[jax.Array, W]:
    """Like `transformed_products.split_off`, where each row takes its own expert's transform."""
    if not isinstance(weight, BaseQTensor) or not _is_by_input(weight):
        return x, weight

    def apply(transform: InputTransform, x: jax.Array, sizes: jax.Array) -> jax.Array:
        experts = jnp.minimum(expert_of_rows(sizes, len(x)), len(sizes) - 1)
        of_rows = input_transform.index(transform, weight.shape, experts)
        return transformed_products.on_input(of_rows, x, 3, {0: 0, 1: 1})

    x = meshes.left_to_xla(apply, lambda: meshes.spec_of(x), weight.input_transform, x, sizes)
    return x, transformed_products.untransformed(weight)


def _is_by_input(weight: BaseQTensor) -> bool:
    """Whether `weight` has a transform that lies along K, and is the same for all of N."""
    return (
        weight.input_transform is not None
        and weight.input_transform.axis == (-2,)
        and 2 not in input_transform.needed_axes(weight.input_transform, 3)
    )


def _by_every_expert(
    settings: _Settings, x: BaseOperand, weight: BaseQTensor, sizes: jax.Array
) -> jax.Array:
    """On a mesh, picking an expert could gather its codes. So each expert takes every row."""
    x = transformed_products.in_float(x)
    owns = (expert_of_rows(sizes, len(x)) == jnp.arange(len(sizes))[:, None])[..., None]
    return jnp.where(owns, settings.multiply(jnp.where(owns, x, 0), weight, EXPERT_AXES), 0).sum(0)


class _Tiles(NamedTuple):
    """Where rows go, so that each tile has the rows of one expert."""

    experts: jax.Array  # (tiles,), with -1 for a tile that is not needed.
    sources: jax.Array  # (tiles, height): the row at each place, or M.
    places: jax.Array  # (M,): the place of each row, or one past the last.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tile(sizes: jax.Array, rows: int, height: int) -> _Tiles:
    count = (rows + min(len(sizes), rows) * (height - 1)) // height
    ends = jnp.minimum(jnp.cumsum(sizes), rows)
    sizes = jnp.diff(ends, prepend=0)
    needed = (sizes + height - 1) // height
    # An expert's rows all move by the same distance.
    shift = (jnp.cumsum(needed) - needed) * height - (ends - sizes)

    def at(per_expert: jax.Array, experts: jax.Array, otherwise: int) -> jax.Array:
        return jnp.take(per_expert, experts, mode="fill", fill_value=otherwise)

    experts = expert_of_rows(needed, count)
    sources = jnp.arange(count * height, dtype=jnp.int32).reshape(count, height)
    sources -= at(shift, experts, 0)[:, None]
    return _Tiles(
        jnp.where(experts < len(sizes), experts, -1),
        jnp.where(sources < at(ends, experts, 0)[:, None], sources, rows),
        jnp.arange(rows, dtype=jnp.int32) + at(shift, expert_of_rows(sizes, rows), count * height),
    )


def _take_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, 0, mode="fill", fill_value=0)


def _by_tiles(
    settings: _Settings, x: BaseOperand, weight: BaseQTensor, sizes: jax.Array
) -> jax.Array:
    """Gather the rows into tiles, multiply each by its expert, and put the rows back."""
    rows, busy = x.shape[0], min(x.shape[0], len(sizes))
    # A tile holds twice the mean, so that few experts need a second, which reads their codes again.
    height = min(max(2 ** math.ceil(math.log2(2 * rows / busy)), 8 if rows <= 8 else 16), 256)
    if isinstance(x, BaseQTensor):

        def multiply_rows(sources: jax.Array, expert: BaseQTensor) -> jax.Array:
            return settings.multiply(x[sources], expert)

        tiles = _tile(sizes, rows, height)
        y = _tile_by_tile(settings, multiply_rows, tiles.sources, weight, tiles.experts)
    elif (kernel := _kernel_for(settings, x, weight)) is None:
        tiles = _tile(sizes, rows, height)
        x = _take_rows(x, tiles.sources)
        y = _tile_by_tile(settings, settings.multiply, x, weight, tiles.experts)
    else:
        usage.record(weight, kernel_choice.as_explained(settings.wanted), kernel.name)
        transform, x_dtype = weight.input_transform, x.dtype
        if transform is not None:  # A transform may widen float16.
            x_dtype = transformed_products.input_dtype(transform, x_dtype)
        parts = parts_of(weight, with_levels=True)
        planned = kernel.plan(x_dtype, parts, height, busy, settings.dtype)
        tiles = _tile(sizes, rows, planned.height)
        x = _take_rows(x, tiles.sources)
        if transform is not None:
            of_tiles = input_transform.index(transform, weight.shape, tiles.experts)
            x = transformed_products.on_input(of_tiles, x, 3, {0: 0, 1: 2})
            weight = transformed_products.untransformed(weight)
        y = _at_once(settings, planned, x, weight, tiles.experts)
    return _take_rows(y.reshape(-1, y.shape[-1]), tiles.places)


def _kernel_for(settings: _Settings, x: jax.Array, weight: BaseQTensor) -> RaggedKernel | None:
    """The kernel for all tiles at once. Without one, each tile's product finds its own path."""
    from jaxquant._backends import registry  # It imports Pallas, which is slow.

    if weight._layout.held or (weight.input_transform is not None and not _is_by_input(weight)):
        return None
    product = Product(x[None], parts_of(weight), EXPERT_AXES, settings.dtype)
    kernel = registry.find(registry.RAGGED, product, settings.precision, settings.wanted)
    if isinstance(kernel, str) or kernel_choice.choose(settings.wanted, None)[0] == "xla":
        return None
    return kernel


def _tile_by_tile(
    settings: _Settings,
    multiply: Callable[..., jax.Array],
    tiles: jax.Array,
    weight: BaseQTensor,
    experts: jax.Array,
) -> jax.Array:
    def used(tile: jax.Array, expert: jax.Array) -> jax.Array:
        return multiply(tile, weight[expert])

    def one(tile_and_expert: tuple[jax.Array, jax.Array]) -> jax.Array:
        tile, expert = tile_and_expert
        # XLA drops the second product, of which only the type is used.
        return lax.cond(expert >= 0, used, lambda *a: jnp.zeros_like(used(*a)), tile, expert)

    if settings.wanted != "interpret":  # JAX cannot repeat the interpreter's callbacks.
        one = jax.checkpoint(one, prevent_cse=False)  # Else each tile would save its codes.
    return lax.map(one, (tiles, experts))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _at_once(
    settings: _Settings,
    planned: TileProduct,
    tiles: jax.Array,
    weight: BaseQTensor,
    experts: jax.Array,
) -> jax.Array:
    """Multiply all tiles in one launch of a ragged kernel."""

    def on_xla(tiles: jax.Array, parts: Parts, experts: jax.Array) -> jax.Array:
        weight = from_parts(parts, settings.dtype)
        return _tile_by_tile(settings, settings.on_xla, tiles, weight, experts)

    parts = parts_of(weight, with_levels=True)
    return kernel_choice.run(settings.wanted, on_xla, planned, tiles, parts, experts)


def _forward(
    settings: _Settings, planned: TileProduct, *operands: PyTree
) -> tuple[jax.Array, PyTree]:
    return _at_once(settings, planned, *operands), operands


def _backward(settings: _Settings, _: TileProduct, operands: PyTree, dy: jax.Array) -> PyTree:
    """The gradients are those of multiplying each tile by its own expert.

    Under `jit`, a gradient that nobody asked for is not computed.
    """
    multiply = functools.partial(_tile_by_tile, settings, settings.multiply)
    return jax.vjp(multiply, *operands)[1](dy)


_at_once.defvjp(_forward, _backward)
