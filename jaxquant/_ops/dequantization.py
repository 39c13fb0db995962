"""`dequantize` and its gradients, and the lookup of an embedding's rows."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from jaxquant._core import blocks, checks, exact, usage
from jaxquant._core.types import PyTree
from jaxquant._ops import kernel_choice
from jaxquant._ops.autodiff import Saved, cast_as, is_perturbed, varying_together
from jaxquant._ops.kernel_choice import Implementation
from jaxquant._ops.sharding import meshes
from jaxquant._ops.sharding import sharded_elementwise as sharded
from jaxquant._tensor import input_transform
from jaxquant._tensor.base import BaseQTensor, parts_of
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.parts import Parts, effective_scale
from jaxquant._tensor.straight_through import Gradients, Rounding


def dequantize(
    q: BaseQTensor, dtype: DTypeLike | None = None, *, implementation: Implementation | None = None
) -> jax.Array:
    """Compute the values `scale * (code - offset)` of a QTensor, and undo any input transform.

    Args:
        q: A QTensor. Its scales, float offsets and differentiable codes get gradients.
        dtype: The float dtype to which each value is rounded once. The default is `q.dtype`.
        implementation: Whether a kernel or XLA runs. See `jq.implementation`.

    Returns:
        An array of shape `q.shape`.

    >>> jq.dequantize(jq.quantize(jnp.array([0.0, 0.5, 7.0]), "int4")).tolist()
    [0.0, 0.0, 7.0]
    """
    if not isinstance(q, BaseQTensor):
        raise TypeError(f"dequantize takes a QTensor, got {type(q).__name__}. See jq.quantize.")
    dtype = checks.as_float_dtype(q.dtype if dtype is None else dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    usage.record(q, "dequantize", "dequantized, and not an operand of a product")

    def placed(parts: Parts, transform: InputTransform | None) -> jax.Array:
        path = sharded.choose_path(Rounding(parts.layout), parts, dtype, implementation)
        return _dequantize(path, dtype, parts, transform)

    return meshes.as_placed(placed, parts_of(q, with_levels=True), q.input_transform)


@jax.jit
def take_rows(q: BaseQTensor, ids: jax.Array) -> jax.Array:
    """`jnp.take(dequantize(q), ids, axis=0)`, which gives NaN for an id out of range."""

    def spec() -> jax.sharding.PartitionSpec:
        return meshes.as_spec(meshes.joined(meshes.split_of(ids), meshes.split_of(parts_of(q))[1:]))

    return meshes.left_to_xla(_take_rows, spec, q, ids)


def _take_rows(q: BaseQTensor, ids: jax.Array) -> jax.Array:
    taken = q[ids]
    rows = _dequantize("xla", q.dtype, parts_of(taken, with_levels=True), taken.input_transform)
    ids, count = ids.astype(jnp.int32), q.shape[0]
    inside = (ids >= -count) & (ids < count) | (count == 1)  # Flax ignores ids for a single row.
    return jnp.where(inside[..., None], rows, jnp.nan)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dequantize(
    path: Implementation, dtype: np.dtype, parts: Parts, transform: InputTransform | None = None
) -> jax.Array:
    if transform is not None:
        stored = _dequantize(path, exact.working_dtype(dtype), parts)
        undo = functools.partial(input_transform.apply, ndim=parts.ndim, transposed=True)
        values = meshes.left_to_xla(undo, lambda: meshes.spec_of(stored), transform, stored)
        return exact.narrow(values, dtype, keep=jnp.isinf(values))
    if parts.levels is not None:
        return _two_levels(path, dtype, parts, *parts.levels.products())
    if parts.tensor_scale is not None:
        scale = effective_scale(parts.scale, parts.tensor_scale)
        parts = dataclasses.replace(parts, scale=scale, tensor_scale=None)

    def body(parts: Parts) -> jax.Array:
        return _one_level(path, dtype, *varying_together(parts))

    if shards := sharded.explicit_shards(Rounding(parts.layout), parts):
        return meshes.run(sharded.dequantize(shards, body, parts), meshes.mesh_of(parts), parts)
    return body(parts)


def _two_levels(
    path: Implementation, dtype: np.dtype, parts: Parts, scale: jax.Array, minimum: jax.Array | None
) -> jax.Array:
    """Compute `scale * code - minimum`, which rounds once, where an offset would round thrice."""
    symmetric = Parts(parts.packed, scale, None, None, parts.layout)
    if minimum is None:
        return _dequantize(path, dtype, symmetric)
    # XLA fuses both steps, and a kernel would write the values out between them.
    values = _dequantize("xla" if path == "auto" else path, exact.working_dtype(dtype), symmetric)

    def lowered(values: jax.Array, minimum: jax.Array) -> jax.Array:
        values -= blocks.expand(minimum.astype(values.dtype), parts.shape, parts.block)
        return exact.narrow(values, dtype, keep=jnp.isinf(values))

    return meshes.left_to_xla(lowered, lambda: meshes.spec_of(values), values, minimum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _one_level(path: Implementation, dtype: np.dtype, parts: Parts) -> jax.Array:
    """Dequantize one device's tensor, which has neither a tensor scale nor an input transform."""

    def bind(backend: ModuleType, _: Rounding) -> Callable[..., PyTree]:
        return functools.partial(backend.dequantize, dtype=dtype)

    backends = sharded.backends(Rounding(parts.layout), path, dtype, bind, sharded.dequantize)
    return kernel_choice.run(path, *backends, parts)


def _forward(path: Implementation, dtype: np.dtype, primal: PyTree) -> tuple[jax.Array, Saved]:
    parts = custom_vjp_primal_tree_values(primal)
    wanted = Gradients(*map(is_perturbed, (primal.packed, primal.scale, primal.offset)))
    return _one_level(path, dtype, parts), Saved(parts, wanted)


def _backward(
    path: Implementation, _: np.dtype, saved: Saved, dy: jax.Array
) -> tuple[Parts | None]:
    if isinstance(dy, SymbolicZero):
        return (None,)
    parts = saved.arrays

    def bind(backend: ModuleType, _: Rounding) -> Callable[..., PyTree]:
        return functools.partial(backend.dequantize_backward, saved.static)

    per_shard = functools.partial(sharded.dequantize_backward, saved.static)
    backends = sharded.backends(Rounding(parts.layout), path, dy.dtype, bind, per_shard)
    gradients = kernel_choice.run_backward(path, *backends, parts, dy)
    dcode, dscale, doffset = map(cast_as, gradients, (parts.packed, parts.scale, parts.offset))
    return (Parts(dcode, dscale, doffset, None, parts.layout),)


_one_level.defvjp(_forward, _backward, symbolic_zeros=True)
