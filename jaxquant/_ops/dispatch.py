"""The one way that every product takes: its path, and its gradients."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxquant import _exact, _usage
from jaxquant._contraction import Contraction
from jaxquant._kernels import device
from jaxquant._kernels import products as kernels
from jaxquant._ops import choice
from jaxquant._parts import Parts
from jaxquant._qtensor import QTensor, parts_of
from jaxquant._xla import products as xla


@dataclasses.dataclass(frozen=True)
class _Product:
    axes: Contraction
    precision: Any
    dtype: np.dtype
    path: choice.Implementation


def product(
    left: jax.Array | QTensor,
    right: jax.Array | QTensor,
    axes: Contraction,
    precision: Any,
    dtype: np.dtype,
    implementation: str | None,
) -> jax.Array:
    """The product of operands of which at least one is quantized."""
    if not isinstance(right, QTensor):
        return product(right, left, axes.swapped(), precision, dtype, implementation)
    wanted = choice.resolve(implementation)
    x, weight = parts_of(left) if isinstance(left, QTensor) else left, parts_of(right)
    path: choice.Implementation
    reason: str | None
    if 0 in x.shape + weight.shape:
        path, reason = "xla", "the product is empty"
    else:
        obstacle = kernels.why_not(x, weight, axes, dtype) or _why_not_on_mesh(x, weight)
        path, reason = choice.choose(wanted, obstacle)
        if wanted == "auto" and obstacle and device.is_hopper() and not _usage.is_recording():
            choice.warn_once(
                (right.scheme, right.shape, obstacle),
                f"{_usage.name_of(right) or 'A weight'} of shape {right.shape} in {right.scheme} "
                f"runs on XLA, which is slower than a kernel: {obstacle}. jq.explain lists every "
                'weight\'s path, and implementation="xla" silences this.',
            )
    for operand in (left, right):
        if isinstance(operand, QTensor):
            _usage.record(
                operand, "pallas" if path == "auto" else path, reason or "weight-only kernel"
            )
    precision = tuple(precision) if isinstance(precision, list) else precision
    return _jitted(_Product(axes, precision, dtype, path), x, weight)


def _why_not_on_mesh(*operands: xla.Operand) -> str | None:
    if any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in jax.tree.leaves(operands)):
        return "the operands are on a mesh of several devices, and the kernel runs on one"
    return None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(how: _Product, x: Any, weight: Parts) -> jax.Array:
    options: dict[str, Any] = {"axes": how.axes, "dtype": how.dtype}
    on_xla = functools.partial(xla.product, precision=how.precision, **options)
    return choice.run(how.path, on_xla, functools.partial(kernels.product, **options), x, weight)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """An operand for the backward pass, if that needs it, and whether it wants a gradient."""

    value: Any
    like: Any = dataclasses.field(metadata={"static": True})
    wanted: bool = dataclasses.field(metadata={"static": True})


def _forward(how: _Product, *primals: Any) -> tuple[jax.Array, list[_Saved]]:
    x, weight = custom_vjp_primal_tree_values(primals)
    is_primal = lambda node: hasattr(node, "perturbed")  # noqa: E731
    x_wanted, weight_wanted = (
        any(leaf.perturbed for leaf in jax.tree.leaves(primal, is_primal)) for primal in primals
    )
    # The weight is kept packed. A float operand is kept only if the weight's scales are learned.
    keep_x = weight_wanted or isinstance(x, Parts)
    saved = [
        _Saved(x if keep_x else None, getattr(x, "dtype", None), x_wanted),
        _Saved(weight, None, weight_wanted),
    ]
    return _differentiable(how, x, weight), saved


def _backward(how: _Product, saved: list[_Saved], dy: Any) -> tuple[Any, Any]:
    if isinstance(dy, SymbolicZero):
        return None, None

    def gradient(own: _Saved, other: _Saved, axes: Contraction) -> Any:
        if not own.wanted:
            return None
        dtype = own.like or _exact.working_dtype(dy.dtype, own.value.scale.dtype)
        if isinstance(other.value, Parts):
            back = _Product(axes.transposed(), how.precision, dtype, "xla")
            grad = _jitted(back, dy, other.value)
        else:
            grad = xla.float_product(dy, other.value, axes.transposed(), how.precision, dtype)
        if own.like is not None:
            return grad
        return jax.vjp(lambda parts: xla.values(parts, dtype), own.value)[1](grad)[0]

    x, weight = saved
    return gradient(x, weight, how.axes), gradient(weight, x, how.axes.swapped())


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
_jitted = jax.jit(_differentiable, static_argnums=0)
