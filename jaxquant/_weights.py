"""Quantizing one weight of a model by a recipe."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant import _inputs
from jaxquant._blocks import Shape
from jaxquant._contraction import Side
from jaxquant._ops.quantization import quantize_contracted
from jaxquant._qtensor import QTensor
from jaxquant._recipe import Recipe, weight_scheme


def quantize_weight(weight: Any, recipe: Recipe, shape: Shape, axes: Side) -> QTensor:
    """Quantize a weight of `shape`, or a stack of them along leading axes."""
    if weight.shape[weight.ndim - len(shape) :] != shape:
        raise ValueError(
            f"its shape {weight.shape} does not end in its layer's {shape}. Layers may be stacked "
            "only along leading axes (out_axes=0); else map this weight to None in the rules."
        )
    if isinstance(weight, jax.ShapeDtypeStruct):
        return jax.eval_shape(lambda w: quantize_weight(w, recipe, shape, axes), weight)
    weight = _inputs.as_float_array("the weight", weight)
    q = _quantize(weight, recipe, axes)
    if _inputs.is_concrete(q.scale) and jnp.isnan(q.scale.astype(jnp.float32)).any():
        _inputs.require("the weight", weight, np.isfinite, "must be finite to be quantized")
        raise ValueError(f"its scales overflow {q.scale.dtype}. Use a wider scale_dtype.")
    return q


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(weight: jax.Array, recipe: Recipe, axes: Side) -> QTensor:
    if weight.ndim > len(axes.order):
        return lax.map(lambda layer: _quantize(layer, recipe, axes), weight)
    scheme = weight_scheme(recipe, weight.shape, axes.contracted, axes.free)
    # Kernels read (batch, output, contracted). Axes that are named here cannot be mapped over.
    in_order = sorted(axes.batch + axes.free) == [*axes.batch, *axes.free]
    last = axes.contracted if in_order and recipe.block is None else axes.free + axes.contracted
    return quantize_contracted(weight, scheme, last)
