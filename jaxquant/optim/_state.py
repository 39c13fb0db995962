"""Which arrays of an optimizer's state are quantized, in which blocks, and how they are placed."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends import moments
from jaxquant._backends.moments import Levels
from jaxquant._core import blocks
from jaxquant._core.blocks import Block
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import PyTree, Shape
from jaxquant._ops.autodiff import varying_together
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._ops.sharding import meshes
from jaxquant._ops.sharding.shards import Shards
from jaxquant._tensor.layout import Layout, why_not_split
from jaxquant._tensor.parts import Parts

SMALLEST = 4096  # Leaves with fewer elements stay float.
# `optax.inject_hyperparams` would trace a Python int, and leaves a NumPy one alone.
DEFAULT_BITS: int = np.int32(8)  # type: ignore[assignment]
# For each width, the block sizes that suit the kernel, best first. None is below the last.
_BLOCKS = {8: (128, 64), 4: (64,)}


def checked_bits(bits: int) -> int:
    if isinstance(bits, jax.core.Tracer):
        raise TypeError(
            "bits decides the state's shape, so it cannot be traced. Give "
            'optax.inject_hyperparams the argument static_args="bits".'
        )
    if not blocks.is_integer(bits) or np.ndim(bits) or operator.index(bits) not in _BLOCKS:
        raise ValueError(f"bits must be 8 or 4, got {bits!r}.")
    return operator.index(bits)


def is_worth_quantizing(leaf: PyTree) -> bool:
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_float and not isinstance(leaf, QTensor) and math.prod(leaf.shape) >= SMALLEST


def block_for(shape: Shape, bits: int) -> Block:
    """A run along the last axis, so that rows share no scale. Only short rows are joined."""
    block, least = [1] * len(shape), _BLOCKS[bits][-1]
    for axis in reversed(range(len(shape))):
        length, held = shape[axis], math.prod(block)
        if length * held < least:
            block[axis] = length
            continue
        sizes = [-(-size // held) for size in _BLOCKS[bits]]
        nearly_equal = -(-length // max(length // sizes[0], 1))
        block[axis] = next((size for size in sizes if length % size == 0), nearly_equal)
        break
    return tuple(block)


def zeros_like(param: PyTree, dtype: np.dtype, codebooks: dict[int, Levels], bits: int) -> QTensor:
    """A moment of zeros that is sharded as `param` is. No float array of that size is made."""
    shape, placed = tuple(param.shape), meshes.placement(param)
    sharding = placed or jax.typeof(param).sharding
    split = meshes.as_split(sharding.spec, len(shape))
    pieces = tuple(meshes.pieces(names, sharding.mesh.shape) for names in split)
    layout = _layout(shape, pieces, codebooks, bits)
    make = functools.partial(_zeros, layout, shape)
    specs = Shards(shape, layout, split, pieces).specs(jax.eval_shape(make))
    if placed:
        shardings = jax.tree.map(lambda spec: placed.update(spec=spec), specs)
        return from_parts(jax.jit(make, out_shardings=shardings)(), dtype)
    if not isinstance(param, jax.core.Tracer) or sharding.mesh.empty:
        return from_parts(make(), dtype)
    mesh = meshes.mesh_of(param)
    parts = varying_together(make(), param)[0]
    if mesh.explicit_axes:
        # jit finds its devices from the arguments that are in use.
        parts = lax.optimization_barrier((meshes.reshard(parts, specs, mesh), param))[0]
    elif meshes.is_automatic(mesh):
        parts = jax.tree.map(functools.partial(_split_like, param), parts)
    return from_parts(parts, dtype)


def _split_like(param: jax.Array, array: jax.Array) -> jax.Array:
    """Make codes or scales depend on `param`, so that the compiler splits them as it does that."""
    strides = [n // own for n, own in zip(param.shape, array.shape, strict=True)]
    ends = [min(n, own * s) for n, own, s in zip(param.shape, array.shape, strides, strict=True)]
    never = lax.slice(param, [0] * param.ndim, ends, strides) > jnp.inf
    return jnp.where(never, 1, array)


def _layout(shape: Shape, pieces: Shape, codebooks: dict[int, Levels], bits: int) -> Layout:
    """The usual layout, unless shards would cut its packed codes and another axis can hold them."""
    scheme = Scheme(codebooks[bits].table, block_for(shape, bits))
    others = [[axis] for axis in reversed(range(len(shape))) if shape[axis] % 2 == 0]
    for last in [[], *others]:
        layout = Layout.of(scheme, shape, last)
        if not any(why_not_split(shape, layout, *each) for each in enumerate(pieces)):
            return layout
    return _layout(shape, pieces, codebooks, 8)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(layout: Layout, shape: Shape) -> Parts:
    levels = moments.levels_of(layout.format)
    assert levels is not None
    scale = jnp.zeros(blocks.grid(shape, layout.block(len(shape))), jnp.float32)
    return Parts(layout.store(jnp.full(shape, levels.zero, jnp.uint8)), scale, None, None, layout)
