"""Fitting a QTensor that was made elsewhere to the layer that multiplies by it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxquant._core import blocks
from jaxquant._layer.recipe import FP8, Recipe
from jaxquant._layer.weight_plan import Plan
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._tensor.base import parts_of
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts


def recipe_for(q: QTensor, plan: Plan, wanted: Recipe | None) -> Recipe:
    """The recipe that comes nearest to `q`, and treats the input as `wanted` does."""
    block = blocks.per_axis(q.scheme.block, q.shape)[q.ndim - len(plan.shape) :]
    scheme = q.scheme
    if wanted is not None and dataclasses.replace(plan, recipe=wanted).describes(q):
        return wanted
    inputs, outputs = (
        math.prod(block[axis] or plan.shape[axis] for axis in axes)
        for axes in (plan.axes.contracted, plan.axes.free)
    )
    wanted = wanted or Recipe(scheme.format)
    # Tiles also say how a quantized input is blocked, so there they are not ours to choose.
    tiles = wanted.block if wanted.activations else (inputs, outputs) if outputs > 1 else None
    grouped = tiles is None and any(block[axis] for axis in plan.axes.contracted)
    return Recipe(
        scheme.format,
        group=inputs if grouped else None,
        block=tiles,
        symmetric=scheme.symmetric,
        narrow=scheme.narrow,
        scale_dtype=q.scale.dtype,
        activations=wanted.activations,
        static=wanted.static,
        fast_accumulation=wanted.fast_accumulation and scheme.format in FP8,
    )


def laid_out(q: QTensor, plan: Plan) -> QTensor:
    """The same codes and scales, with stacked layers first and the contracted axes last."""
    parts, count = parts_of(q, with_levels=True), q.ndim - len(plan.shape)
    free, contracted = (
        tuple(count + axis for axis in axes) for axes in (plan.axes.free, plan.axes.contracted)
    )
    order = (*range(count), *(count + axis for axis in plan.axes.order))
    along_outputs = all(parts.block[axis] == 1 for axis in contracted)  # A kernel takes that too.
    if min(parts.minor, default=count) >= count and (parts.order == order or along_outputs):
        return q
    scheme = dataclasses.replace(q.scheme, block=parts.block[count:])
    layout = Layout.of(scheme, q.shape, contracted, parts.layout.held)
    if layout.order(q.ndim) != order:
        layout = Layout.of(scheme, q.shape, free + contracted, parts.layout.held)
    return from_parts(_stored_as(layout, count, parts), q.dtype, transform=q.input_transform)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stored_as(layout: Layout, count: int, parts: Parts) -> Parts:
    def per_layer(array: jax.Array) -> jax.Array:
        stack = parts.shape[:count]
        array = blocks.expand(array, stack, parts.block[:count])
        return jnp.broadcast_to(array, stack + array.shape[count:])

    scale, offset, top = jax.tree.map(per_layer, (parts.scale, parts.offset, parts.tensor_scale))
    has_layers = all(size == 1 for size in parts.block[:count])
    levels = parts.levels if has_layers else None
    return Parts(layout.store(parts.codes()), scale, offset, top, layout, levels)
