"""Quantized tensors of zeros, which are made to be written."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._core import blocks, checks, codec
from jaxquant._core.formats import FormatName
from jaxquant._core.scheme import Scheme, as_scheme
from jaxquant._core.types import OutSharding, Shape
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._ops.sharding import meshes
from jaxquant._tensor import calibration
from jaxquant._tensor.base import as_written, with_transform
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts, assemble


def zeros(
    shape: int | Sequence[int],
    scheme: Scheme | FormatName,
    dtype: DTypeLike = jnp.float32,
    *,
    input_transform: InputTransform | None = None,
    out_sharding: OutSharding = None,
) -> QTensor:
    """A quantized tensor of zeros. No float array of that size is made.

    Args:
        shape: The logical shape.
        scheme: A Scheme. A write must cover whole blocks of it, so `Scheme(format, (None,))` suits
            a tensor that is filled row by row. A format's name alone makes the tensor one block.
        dtype: The dtype that the tensor dequantizes to.
        input_transform: A basis in which whatever is written will be quantized.
        out_sharding: A NamedSharding for the logical shape, or a spec on the mesh that is set.

    Returns:
        A QTensor of `shape`.

    >>> jq.zeros((2, 1024, 8, 128), jq.Scheme("int8", (None,)), jnp.bfloat16).scale.shape
    (2, 1024, 8, 1)
    """
    sizes = _as_shape(shape)
    layout = Layout.of(as_scheme(scheme), sizes)
    dtype = checks.as_float_dtype(dtype)
    if out_sharding is None:
        parts = _zeros(layout, sizes)
    else:
        parts = _sharded_zeros(layout, sizes, out_sharding)
    return as_written(with_transform(from_parts(parts, dtype), input_transform))


def _as_shape(shape: int | Sequence[int]) -> Shape:
    given = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,)
    if not all(blocks.is_integer(n) and operator.index(n) >= 0 for n in given):
        raise ValueError(f"A shape is a tuple of integers that are not negative, got {shape!r}.")
    return tuple(map(operator.index, given))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(layout: Layout, shape: Shape) -> Parts:
    fmt, zero = layout.format, jnp.zeros((1,) * len(shape), jnp.float32)
    found = calibration.from_range(zero, zero, layout.scheme)
    scale, tensor_scale = found.scale, found.tensor_scale
    if fmt.kind == "codebook" and 0 not in fmt.table:
        # No code is zero, so the scale has to be. The least float8_e8m0fnu counts as zero.
        scale = jnp.full_like(scale, max(float(jnp.finfo(scale.dtype).min), 0))
    if tensor_scale is not None:
        # Each row has a factor of its own from the start, so that a write changes no shape.
        grid = list(blocks.grid(shape, layout.block(len(shape))))
        for axis in layout.minor[-1:]:
            grid[axis] = 1
        tensor_scale = jnp.broadcast_to(tensor_scale, grid)
    codes = jnp.broadcast_to(codec.encode(zero, fmt, found.offset), shape)
    return assemble(layout, layout.store(codes), scale, found.offset, tensor_scale)


def _sharded_zeros(layout: Layout, shape: Shape, sharding: jax.NamedSharding | jax.P) -> Parts:
    """Each device makes its own shard, so that no device ever holds the whole tensor."""
    if isinstance(sharding, jax.P) and meshes.mesh_of().empty:
        raise ValueError(f"out_sharding={sharding} needs a mesh. Set one with jax.set_mesh.")
    named = (
        jax.NamedSharding(meshes.mesh_of(), sharding) if isinstance(sharding, jax.P) else sharding
    )

    def placed(spec: jax.P) -> jax.P | jax.NamedSharding:
        return spec if isinstance(sharding, jax.P) else named.update(spec=spec)

    abstract = from_parts(jax.eval_shape(lambda: _zeros(layout, shape)), np.dtype(np.float32))
    specs = abstract.partition_specs(named.spec, named.mesh)
    each = Parts(specs.packed, specs.scale, specs.offset, specs.tensor_scale, layout)
    return jax.jit(lambda: _zeros(layout, shape), out_shardings=jax.tree.map(placed, each))()
