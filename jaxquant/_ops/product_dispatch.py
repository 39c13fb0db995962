"""The one way that every product takes: it gets a path, is divided among shards, and runs.

`product` brings the operands into the form that back ends take, which is activations `x` times a
quantized `weight`. `_differentiable` runs them and gives them gradients.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jaxquant._backends.gpu import device
from jaxquant._backends.kernel import Absence, Product, ProductKernel
from jaxquant._backends.xla import integer_products
from jaxquant._backends.xla import products as xla
from jaxquant._core import checks, exact, usage, warn
from jaxquant._core.contraction import Contraction
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import OutSharding, Shape
from jaxquant._ops import kernel_choice, siblings, transformed_products
from jaxquant._ops.autodiff import Saved, is_perturbed, varying_together
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.kernel_choice import Implementation
from jaxquant._ops.sharding import meshes, sharded_products
from jaxquant._ops.sharding.sharded_products import Division
from jaxquant._tensor.base import BaseOperand, BaseQTensor, parts_of
from jaxquant._tensor.parts import Parts

FAST_ACCUMULATION = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM

type _Operands = tuple[xla.Factor, Parts]

_for_the_gradient = jax.make_user_context(False)


def for_the_gradient() -> contextlib.AbstractContextManager[None]:
    """Of the products in this block only the backward pass will run, so `explain` names that."""
    return _for_the_gradient(usage.is_recording())


@dataclasses.dataclass(frozen=True)
class _Settings:
    """Everything about a product but its operands.

    Attributes:
        dtype: the dtype of the result.
        sum_dtype: if the result is one shard's part of a sum, the dtype of the whole sum. The part
            is kept wide, but its cotangent has no more bits than the sum does.
    """

    axes: Contraction
    precision: lax.PrecisionLike
    dtype: np.dtype
    path: Implementation
    sum_dtype: np.dtype | None = None
    fast_accumulation: bool = False

    def product_of(self, x: xla.Factor, weight: Parts) -> Product:
        axes = self.axes.following(weight.order)
        return Product(x, weight, axes, self.dtype, self.fast_accumulation)

    def kernel_for(self, x: xla.Factor, weight: Parts) -> ProductKernel | str:
        """The kernel that takes these operands, or the reason that none does."""
        from jaxquant._backends import registry  # It imports Pallas, which is slow.

        product = self.product_of(x, weight)
        return registry.find(registry.PRODUCTS, product, self.precision, self.path)

    def kind_of_siblings(self, x: xla.Factor, weight: Parts) -> Hashable:
        """What the products have in common that can share this one's launch. None if none can."""
        from jaxquant._backends import registry

        if self.path == "xla" or meshes.is_automatic(meshes.mesh_of(x, weight)):
            return None
        kind = registry.kind_of_siblings(self.product_of(x, weight), self.precision, self.path)
        return kind and (kind, self.path)

    def backward(self, dtype: np.dtype) -> "_Settings":
        """The settings of the cotangent times the weight, which is the gradient of `x`."""
        return dataclasses.replace(self, axes=self.axes.transposed(), dtype=dtype)


def product(
    lhs: BaseOperand,
    rhs: BaseOperand,
    axes: Contraction,
    precision: lax.PrecisionLike,
    dtype: np.dtype,
    implementation: str | None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The product of two operands, of which at least one is quantized.

    `out_sharding` is where the caller will put the result, which tells how to divide the work.
    """
    if not isinstance(rhs, BaseQTensor) or (
        transformed_products.is_transformed(lhs) and not transformed_products.is_transformed(rhs)
    ):
        return product(rhs, lhs, axes.swapped(), precision, dtype, implementation, out_sharding)
    x, weight = lhs, rhs
    # Only the 8-bit kernel has a faster way to sum. Every other path keeps its default precision.
    fast = precision in (FAST_ACCUMULATION, FAST_ACCUMULATION.name)
    float_precision = None if fast else checks.as_precision(precision)

    def multiply(x: BaseOperand, weight: BaseOperand, dtype: np.dtype) -> jax.Array:
        if isinstance(x, BaseQTensor) or isinstance(weight, BaseQTensor):
            return product(x, weight, axes, precision, dtype, implementation, out_sharding)
        if division := _divide(x, weight, axes, out_sharding):
            return _per_shard(_Settings(axes, float_precision, dtype, "xla"), division, x, weight)
        return xla.float_product(x, weight, axes, float_precision, dtype)

    if transformed_products.is_transformed(weight):
        return transformed_products.product(multiply, x, weight, axes, dtype)
    if _is_held(weight) or _is_held(x):
        return multiply(_float_if_held(x), _float_if_held(weight), dtype)
    wanted = kernel_choice.resolve(implementation)
    settings = _Settings(axes, float_precision, dtype, wanted, fast_accumulation=fast)
    return _packed_product(settings, x, weight, out_sharding)


def _is_held(operand: BaseOperand) -> bool:
    return isinstance(operand, BaseQTensor) and operand._layout.held


def _float_if_held(operand: BaseOperand) -> BaseOperand:
    """Codes that are held as floats save nothing, so their product is the float one."""
    if not (isinstance(operand, BaseQTensor) and _is_held(operand)):
        return operand
    dtype = exact.working_dtype(operand.dtype)
    return dequantize(operand, dtype, implementation=kernel_choice.lenient())


def _packed_product(
    wanted: _Settings, x: BaseOperand, weight: BaseQTensor, out_sharding: OutSharding
) -> jax.Array:
    """Choose a path for the product, tell `explain` of it, and run it."""
    mesh = meshes.mesh_of(x, weight)  # Shards may cut a weight's super-blocks.
    with_levels = not mesh.explicit_axes and not meshes.is_automatic(mesh)
    operands = parts_of(x) if isinstance(x, BaseQTensor) else x, parts_of(weight, with_levels)
    division = _divide(*operands, wanted.axes, out_sharding)
    shards = division.abstract(*operands) if division else operands
    path: Implementation
    if 0 in x.shape + weight.shape:
        path, reason = "xla", "the product is empty"
    else:
        kernel = wanted.kernel_for(*shards)
        obstacle = kernel if isinstance(kernel, str) else None
        if obstacle and shards[1].shape != weight.shape:
            obstacle = _in_shards(shards[1], obstacle)
        obstacle = obstacle or meshes.why_not(meshes.mesh_of(*operands), wanted.path)
        path, why_xla = kernel_choice.choose(wanted.path, obstacle)
        reason = why_xla or _describe(kernel)
        if wanted.path == "auto" and obstacle and device.has_kernels() and not usage.is_recording():
            _warn_of_xla(usage.name_of(weight), weight.shape, weight.scheme, obstacle)
    settings = dataclasses.replace(wanted, path=path)
    if _for_the_gradient.value and path != "xla":
        dy = jax.eval_shape(functools.partial(_on_xla, settings), *meshes.shapes_of(shards))
        kernel = settings.backward(x.dtype).kernel_for(dy, shards[1])
        path, reason = "xla" if isinstance(kernel, str) else path, _describe(kernel)
    for operand in (x, weight):
        if isinstance(operand, BaseQTensor):
            usage.record(operand, kernel_choice.as_explained(path), reason)
    if division:
        return _per_shard(settings, division, *operands)
    operands = varying_together(*operands)
    if siblings.is_offering() and (kind := settings.kind_of_siblings(*operands)):
        return siblings.run(_alone, _together, kind, settings, operands)
    return _jitted(settings, *operands)


def _alone(settings: _Settings, operands: _Operands) -> jax.Array:
    return _jitted(settings, *operands)


def _together(settings: tuple[_Settings, ...], operands: list[_Operands]) -> list[jax.Array]:
    """Several products in one launch."""
    from jaxquant._backends import registry

    def on_xla(operands: list[_Operands]) -> list[jax.Array]:
        return [_on_xla(own, *pair) for own, pair in zip(settings, operands, strict=True)]

    def on_kernel(operands: list[_Operands], interpret: bool) -> list[jax.Array]:
        products = [own.product_of(*pair) for own, pair in zip(settings, operands, strict=True)]
        return registry.multiply_siblings(products, interpret)

    return kernel_choice.run(settings[0].path, on_xla, on_kernel, operands)


def _describe(kernel_or_obstacle: ProductKernel | str) -> str:
    return kernel_or_obstacle if isinstance(kernel_or_obstacle, str) else kernel_or_obstacle.name


def _warn_of_xla(name: str | None, shape: Shape, scheme: Scheme, obstacle: str) -> None:
    if isinstance(obstacle, Absence):
        return
    warn.warn_of_speed(
        (scheme, shape, obstacle),
        f"{name or 'A weight'} of shape {shape} in {scheme} runs on XLA, which is slower than a "
        f"kernel: {obstacle}. jq.explain lists every weight's path, and "
        'implementation="xla" silences this.',
    )


def _in_shards(shard: Parts, obstacle: str) -> str:
    is_about_card = isinstance(obstacle, Absence)
    return obstacle if is_about_card else f"in shards of shape {shard.shape}, {obstacle}"


def _divide(
    x: xla.Factor, weight: xla.Factor, axes: Contraction, out_sharding: OutSharding
) -> Division | None:
    """The product's shards, if the mesh has explicit axes."""
    mesh = meshes.mesh_of(x, weight)
    if not mesh.explicit_axes:
        return None
    spec = out_sharding.spec if isinstance(out_sharding, jax.NamedSharding) else out_sharding
    result = None if spec is None else meshes.as_split(spec, len(axes.result_order))
    free = meshes.free_axes(mesh)
    splits = meshes.free_split_of(x, free), meshes.free_split_of(weight, free), result
    return sharded_products.divide(x, weight, axes, mesh.shape, splits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _per_shard(
    settings: _Settings, division: Division, x: xla.Factor, weight: xla.Factor
) -> jax.Array:
    def multiply(x: jax.Array, weight: xla.Factor, dtype: np.dtype) -> jax.Array:
        if not isinstance(weight, Parts):
            return xla.float_product(x, weight, settings.axes, settings.precision, dtype)
        of_shard = dataclasses.replace(settings, dtype=dtype, sum_dtype=settings.dtype)
        return _jitted(of_shard, *varying_together(x, weight))

    per_shard = division.per_shard(multiply, x, weight, settings.dtype)
    return meshes.run(per_shard, meshes.mesh_of(x, weight), x, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(settings: _Settings, x: xla.Factor, weight: Parts) -> jax.Array:
    mesh = meshes.mesh_of(x, weight)
    on_xla: Callable[..., jax.Array] = functools.partial(_on_xla, settings)
    on_kernel = functools.partial(_on_kernel, settings)
    if meshes.is_automatic(mesh) and mesh.are_all_axes_auto:
        on_kernel = functools.partial(_partitioned, settings)
        # XLA would gather the codes for a loop over their groups.
        if isinstance(x, Parts) and integer_products.has_groups(x, weight, settings.axes):
            on_xla = functools.partial(_partitioned, dataclasses.replace(settings, path="xla"))
    return kernel_choice.run(settings.path, on_xla, on_kernel, x, weight)


def _on_xla(settings: _Settings, x: xla.Factor, weight: Parts) -> jax.Array:
    return xla.product(x, weight, settings.axes, settings.precision, settings.dtype)


def _on_kernel(settings: _Settings, x: xla.Factor, weight: Parts, interpret: bool) -> jax.Array:
    kernel = settings.kernel_for(x, weight)
    assert not isinstance(kernel, str), kernel  # Every caller has seen that a kernel takes it.
    return kernel.multiply(settings.product_of(x, weight), interpret)


def _partitioned(
    settings: _Settings, x: xla.Factor, weight: Parts, interpret: bool = False
) -> jax.Array:
    """The product on an automatic mesh, where only the compiler learns what the shards are."""
    shape, scheme = weight.shape, weight.layout.scheme

    def multiply(x: xla.Factor, weight: Parts, dtype: np.dtype) -> jax.Array:
        of_shard = dataclasses.replace(settings, dtype=dtype)
        if settings.path != "xla":
            kernel = of_shard.kernel_for(x, weight)
            if not isinstance(kernel, str):
                return _on_kernel(of_shard, x, weight, interpret)
            obstacle = _in_shards(weight, kernel)
            kernel_choice.choose(settings.path, obstacle)  # This raises if a kernel was asked for.
            _warn_of_xla(None, shape, scheme, obstacle)
        return _on_xla(of_shard, x, weight)

    whole = functools.partial(multiply, dtype=settings.dtype)
    axes, dtype = settings.axes, settings.dtype
    return sharded_products.partitioned(whole, multiply, axes, dtype, repr(settings), x, weight)


def _forward(settings: _Settings, *primals: CustomVJPPrimal) -> tuple[jax.Array, list[Saved]]:
    """Save each operand with whether it wants a gradient, and with its dtype if it is a float."""
    x, weight = custom_vjp_primal_tree_values(primals)
    x_wanted, weight_wanted = map(is_perturbed, primals)
    # The weight is kept packed. A float operand is kept only if the weight's scales are learned.
    keep_x = weight_wanted or isinstance(x, Parts)
    saved = [
        Saved(x if keep_x else None, (x_wanted, getattr(x, "dtype", None))),
        Saved(weight.lean(), (weight_wanted, None)),
    ]
    return _differentiable(settings, x, weight), saved


def _backward(
    settings: _Settings, saved: list[Saved], dy: jax.Array
) -> tuple[xla.Factor | None, xla.Factor | None]:
    if isinstance(dy, SymbolicZero):
        return None, None
    if settings.sum_dtype is not None:
        dy, settings = dy.astype(settings.sum_dtype), dataclasses.replace(settings, sum_dtype=None)
    x, weight = saved[0], dataclasses.replace(saved[1], arrays=saved[1].arrays.whole())
    swapped = dataclasses.replace(settings, axes=settings.axes.swapped())
    return _gradient(settings, x, weight.arrays, dy), _gradient(swapped, weight, x.arrays, dy)


def _gradient(
    settings: _Settings, operand: Saved, other: xla.Factor, dy: jax.Array
) -> xla.Factor | None:
    """The gradient of the left `operand` of a product with `other`, if it is wanted."""
    wanted, float_dtype = operand.static
    if not wanted:
        return None
    is_float = float_dtype is not None
    dtype = float_dtype if is_float else exact.working_dtype(dy.dtype, operand.arrays.scale.dtype)
    backward = settings.backward(dtype)
    if isinstance(other, Parts):
        if isinstance(obstacle := backward.kernel_for(dy, other), str):
            is_outer = not backward.axes.right.contracted  # An outer product needs no kernel.
            if not (backward.path in ("xla", "interpret") or is_outer or usage.is_recording()):
                name = "The backward pass of a weight"
                _warn_of_xla(name, other.shape, other.layout.scheme, obstacle)
            backward = dataclasses.replace(backward, path="xla")
        of_values = _jitted(backward, dy, other)
    else:
        of_values = xla.float_product(dy, other, backward.axes, backward.precision, dtype)
    if is_float:
        return of_values
    return jax.vjp(lambda parts: xla.values(parts, dtype), operand.arrays)[1](of_values)[0]


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
_jitted = jax.jit(_differentiable, static_argnums=0)
