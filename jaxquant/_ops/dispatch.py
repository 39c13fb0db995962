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
from jaxquant._ops import choice, transforms
from jaxquant._ops.autodiff import Saved, is_perturbed, varying_together
from jaxquant._ops.dequantization import dequantize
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
    left: Any,
    right: Any,
    axes: Contraction,
    precision: Any,
    dtype: np.dtype,
    implementation: str | None,
) -> jax.Array:
    """The product of operands of which at least one is quantized."""
    if not isinstance(right, QTensor) or (
        transforms.is_transformed(left) and not transforms.is_transformed(right)
    ):
        return product(right, left, axes.swapped(), precision, dtype, implementation)

    def multiply(a: Any, b: Any, dtype: np.dtype) -> jax.Array:
        if isinstance(a, QTensor) or isinstance(b, QTensor):
            return product(a, b, axes, precision, dtype, implementation)
        return xla.float_product(a, b, axes, precision, dtype)

    if transforms.is_transformed(right):
        return transforms.product(multiply, left, right, axes, dtype)
    if _is_held(right) or _is_held(left):
        left, right = (
            dequantize(q, _exact.working_dtype(q.dtype), implementation=choice.lenient())
            if _is_held(q)
            else q
            for q in (left, right)
        )
        return multiply(left, right, dtype)
    wanted = choice.resolve(implementation)
    x, weight = parts_of(left) if isinstance(left, QTensor) else left, parts_of(right)
    path: choice.Implementation
    reason: str | None
    if 0 in x.shape + weight.shape:
        path, reason = "xla", "the product is empty"
    else:
        obstacle = kernels.why_not(x, weight, axes, precision, dtype)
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
                operand,
                "pallas" if path == "auto" else path,
                reason or kernels.name(x, weight, axes),
            )
    precision = tuple(precision) if isinstance(precision, list) else precision
    return _jitted(_Product(axes, precision, dtype, path), *varying_together(x, weight))


def _is_held(operand: Any) -> bool:
    """Codes that are held as floats save nothing, so their product is the float one."""
    return isinstance(operand, QTensor) and operand._layout.held


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(how: _Product, x: Any, weight: Parts) -> jax.Array:
    options: dict[str, Any] = {"axes": how.axes, "dtype": how.dtype}
    on_xla = functools.partial(xla.product, precision=how.precision, **options)
    return choice.run(how.path, on_xla, functools.partial(kernels.product, **options), x, weight)


def _forward(how: _Product, *primals: Any) -> tuple[jax.Array, list[Saved]]:
    """Save each operand with whether it wants a gradient, and with its dtype if it is a float."""
    x, weight = custom_vjp_primal_tree_values(primals)
    x_wanted, weight_wanted = map(is_perturbed, primals)
    # The weight is kept packed. A float operand is kept only if the weight's scales are learned.
    keep_x = weight_wanted or isinstance(x, Parts)
    saved = [
        Saved(x if keep_x else None, (x_wanted, getattr(x, "dtype", None))),
        Saved(weight, (weight_wanted, None)),
    ]
    return _differentiable(how, x, weight), saved


def _backward(how: _Product, saved: list[Saved], dy: Any) -> tuple[Any, Any]:
    if isinstance(dy, SymbolicZero):
        return None, None

    def gradient(own: Saved, other: Any, axes: Contraction) -> Any:
        wanted, float_dtype = own.static
        if not wanted:
            return None
        dtype = (
            _exact.working_dtype(dy.dtype, own.arrays.scale.dtype)
            if float_dtype is None
            else float_dtype
        )
        if isinstance(other, Parts):
            back = dataclasses.replace(how, axes=axes.transposed(), dtype=dtype)
            if kernels.why_not(dy, other, back.axes, how.precision, dtype):
                back = dataclasses.replace(back, path="xla")
            grad = _jitted(back, dy, other)
        else:
            grad = xla.float_product(dy, other, axes.transposed(), how.precision, dtype)
        if float_dtype is not None:
            return grad
        return jax.vjp(lambda parts: xla.values(parts, dtype), own.arrays)[1](grad)[0]

    x, weight = saved
    return gradient(x, weight.arrays, how.axes), gradient(weight, x.arrays, how.axes.swapped())


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
_jitted = jax.jit(_differentiable, static_argnums=0)
