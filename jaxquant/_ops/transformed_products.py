"""Moving a weight's input transform over to the other operand of a product, or to its result."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._core import exact
from jaxquant._core.contraction import Contraction, Side
from jaxquant._core.types import Axes
from jaxquant._ops import kernel_choice
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.sharding import meshes
from jaxquant._tensor import input_transform
from jaxquant._tensor.base import BaseOperand, BaseQTensor, parts_of
from jaxquant._tensor.input_transform import InputTransform

type Places = dict[int, int]  # From axes of the weight to the axes of `x` that they meet.


def is_transformed(operand: object) -> bool:
    return _transform_of(operand) is not None


def in_float(operand: BaseOperand) -> jax.Array:
    if not isinstance(operand, BaseQTensor):
        return operand
    return dequantize(operand, implementation=kernel_choice.lenient())


def untransformed[Q: BaseQTensor](weight: Q) -> Q:
    """The weight's codes and scales, without its transform."""
    return dataclasses.replace(weight, input_transform=None)


def split_off[X: BaseOperand, W: BaseOperand](
    x: X, weight: W, places: Places
) -> tuple[X | jax.Array, W]:
    """Move the weight's transform onto `x`, if `places` has every axis that the transform needs."""
    if not isinstance(weight, BaseQTensor) or not (transform := _covered(weight, places)):
        return x, weight
    return on_input(transform, in_float(x), weight.ndim, places), untransformed(weight)


def on_input(transform: InputTransform, x: jax.Array, ndim: int, places: Places) -> jax.Array:
    """Apply to `x` the transform of a weight that has `ndim` axes."""
    return _apply(transform, x, ndim, tuple(places.items()), False, input_dtype(transform, x.dtype))


def on_result(
    transform: InputTransform, y: jax.Array, ndim: int, places: Places, dtype: np.dtype
) -> jax.Array:
    """Undo on `y` the transform of a weight that has `ndim` axes, which lies along its outputs."""
    return _apply(transform, y, ndim, tuple(places.items()), True, dtype)


def input_dtype(transform: InputTransform, dtype: np.dtype) -> np.dtype:
    """The dtype of a transformed `x`. A scale or a rotation can leave float16's range."""
    grows = transform.scale is not None or transform.rotation is not None
    return jnp.dtype(jnp.float32) if grows and dtype == jnp.float16 else dtype


def product_places(weight: BaseOperand, contraction: Contraction) -> Places:
    """The places of a product, or none unless the weight's transformed axes are contracted."""
    left, right = contraction.left, contraction.right
    if not _lies_along(weight, right.contracted):
        return {}
    return dict(zip(right.batch + right.contracted, left.batch + left.contracted, strict=True))


def convolution_places(
    x: BaseOperand, weight: BaseOperand, numbers: lax.ConvGeneralDilatedDimensionNumbers
) -> Places:
    """The places of a convolution: its input channels, unless groups divide them."""
    axes = lax.conv_dimension_numbers(x.shape, weight.shape, numbers)
    x_axis, weight_axis = axes.lhs_spec[1], axes.rhs_spec[1]
    return {weight_axis: x_axis} if x.shape[x_axis] == weight.shape[weight_axis] else {}


def widened(
    x: jax.Array, weight: BaseOperand, contraction: Contraction
) -> tuple[jax.Array, Contraction]:
    """The same product, with a copy of `x` in front for each transform that it meets.

    A token that is multiplied by several experts at once has to enter the basis of each.
    """
    left, right, transform = contraction.left, contraction.right, _transform_of(weight)
    if transform is None or not _lies_along(weight, right.contracted):
        return x, contraction
    needed = input_transform.needed_axes(transform, weight.ndim)
    extra = tuple(axis for axis in right.free if axis in needed)
    rest = tuple(axis for axis in right.free if axis not in needed)
    batch, free, contracted = (tuple(axis + len(extra) for axis in role) for role in left.roles)
    tokens = [~axis for axis in left.free]  # Negative numbers tell them from the weight's axes.
    before, after = [*right.batch, *tokens, *right.free], [*right.batch, *extra, *tokens, *rest]
    return lax.broadcast(x, [weight.shape[axis] for axis in extra]), Contraction(
        Side((*batch, *range(len(extra))), free, contracted),
        Side(right.batch + extra, rest, right.contracted),
        tuple(after.index(before[i]) for i in contraction.result_order),
    )


def product(
    multiply: Callable[..., jax.Array],
    x: BaseOperand,
    weight: BaseQTensor,
    contraction: Contraction,
    dtype: np.dtype,
) -> jax.Array:
    """Multiply by a transformed weight, with a `multiply(x, weight, dtype)` that takes none."""
    x = in_float(x) if is_transformed(x) else x
    x, weight = split_off(x, weight, product_places(weight, contraction))
    if weight.input_transform is None:
        return multiply(x, weight, dtype)
    # A transform along the weight's free axes is undone on the result instead.
    batch, free = contraction.right.batch, contraction.right.free
    computed = [*batch, *[None] * len(contraction.left.free), *free]
    places = {a: contraction.result_order.index(computed.index(a)) for a in batch + free}
    if not _lies_along(weight, free) or not _covered(weight, places):
        return multiply(x, in_float(weight), dtype)
    y = multiply(x, untransformed(weight), exact.working_dtype(dtype))
    return on_result(weight.input_transform, y, weight.ndim, places, dtype)


def _transform_of(operand: object) -> InputTransform | None:
    return operand.input_transform if isinstance(operand, BaseQTensor) else None


def _lies_along(weight: BaseOperand, axes: Axes) -> bool:
    transform = _transform_of(weight)
    return transform is not None and {*input_transform.axes_of(transform, weight.ndim)} <= {*axes}


def _covered(weight: BaseQTensor, places: Places) -> InputTransform | None:
    """The weight's transform, if `places` has every axis that it needs."""
    if (transform := weight.input_transform) is None:
        return None
    ndim = parts_of(weight).ndim  # This checks that the transform still fits.
    return transform if input_transform.needed_axes(transform, ndim) <= places.keys() else None


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _apply(
    transform: InputTransform,
    x: jax.Array,
    ndim: int,
    places: Iterable[tuple[int, int]],
    transposed: bool,
    dtype: np.dtype,
) -> jax.Array:
    precision = None if dtype == jnp.bfloat16 else "highest"  # A GPU's default keeps 11 bits.

    def apply(transform: InputTransform, x: jax.Array) -> jax.Array:
        return input_transform.apply(
            transform, x, ndim, dict(places), transposed=transposed, precision=precision
        )

    wide = exact.at_least_float32(x)
    return meshes.left_to_xla(apply, lambda: meshes.spec_of(x), transform, wide).astype(dtype)
