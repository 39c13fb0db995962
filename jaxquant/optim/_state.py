"""Which arrays of an optimizer's state are quantized, in which blocks, and how they are placed."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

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
from jaxquant._pytree.weight_leaves import is_variable
from jaxquant._tensor.layout import Layout, why_not_split
from jaxquant._tensor.parts import Parts
from jaxquant.optim import _sharded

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


def is_moment(node: object) -> bool:
    return isinstance(node, QTensor) and moments.levels_of(node._layout.format) is not None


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
    if placed or sharding.mesh.explicit_axes:
        specs = Shards(shape, layout, split, pieces).specs(jax.eval_shape(make))
        shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
        if isinstance(param, jax.core.Tracer):
            return from_parts(jax.sharding.reshard(make(), shardings), dtype)
        return from_parts(jax.jit(make, out_shardings=shardings)(), dtype)
    if not isinstance(param, jax.core.Tracer):
        return from_parts(make(), dtype)
    # On automatic axes, only the compiler knows how the parameter is split.
    leaf = _sharded.Leaf((jax.lax.stop_gradient(param),), varying_together(make(), param)[:1])
    [parts] = _sharded.run(
        lambda _, own, __: own._replace(floats=()), "zeros", leaf, (), (0, 1)
    ).state
    return from_parts(parts, dtype)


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


def map_leaves(fn: Callable[[jax.tree_util.KeyPath, PyTree], PyTree], tree: PyTree) -> PyTree:
    """Map over arrays and whole QTensors. A moment that `fn` makes takes its variable inside.

    NNX gives a variable one spec, and writes one array to it. So each of a moment's two arrays gets
    a variable of its own.
    """

    def is_tensor(node: object) -> bool:
        return isinstance(node, QTensor)

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        new = jax.tree.map_with_path(lambda inner, x: fn(path + inner, x), node, is_leaf=is_tensor)
        if not is_variable(node) or not is_moment(q := new.get_raw_value()):
            return new
        return _with_variables(q, node)

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda n: is_tensor(n) or is_variable(n))


def _with_variables(q: QTensor, variable: PyTree) -> QTensor:
    """`q` with each array in a copy of `variable`, whose names for the axes now fit that array."""
    from flax import nnx

    metadata = {k: v for k, v in variable.get_metadata().items() if not k.startswith("on_")}
    names = metadata.pop("optimizer_sharding", metadata.get("out_sharding"))
    arrays = {"packed": q.packed, "scale": q.scale}
    each = dict.fromkeys(arrays, metadata)
    if names:
        names = (*names, *[None] * (q.ndim - len(names)))
        named = type(variable).from_metadata(q.packed, metadata | {"out_sharding": names})
        mesh = metadata.get("mesh") or meshes.mesh_of(q)
        split = meshes.as_split(nnx.get_partition_spec(named).get_raw_value(), q.ndim)
        sizes = {name: mesh.shape.get(name, 1) for name in sum(split, ())}
        shards = _sharded.shards_of(q.shape, q._layout, split, sizes)
        kept = [name if by else None for name, by in zip(names, shards.split, strict=True)]
        of_codes = tuple(kept[axis] for axis in q._layout.order(q.ndim))
        of_scales = tuple(None if axis in shards.cut else kept[axis] for axis in range(q.ndim))
        each = {
            "packed": metadata | {"out_sharding": of_codes},
            "scale": metadata | {"out_sharding": of_scales},
        }
    boxed = {key: type(variable).from_metadata(arrays[key], each[key]) for key in arrays}
    return dataclasses.replace(q, **boxed)


def map_with_moments(
    fn: Callable[..., tuple[PyTree, ...]], updates: PyTree, *states: PyTree
) -> list[PyTree]:
    """Call `fn` on each update and its state, and return the tree of each of its results."""

    def is_whole(node: object) -> bool:
        return node is None or is_moment(node)

    gradients, structure = jax.tree.flatten(updates, lambda node: node is None)
    flat = [jax.tree.flatten(state, is_whole) for state in states]
    # `map` raises if the trees differ, and `map_leaves` has moved variables into the moments.
    jax.tree.map(lambda *_: None, *map(_without_variables, (updates, *states)), is_leaf=is_whole)
    results = []
    for gradient, *own in zip(gradients, *(leaves for leaves, _ in flat), strict=True):
        update, *new = fn(gradient, *map(_without_variables, own))
        results.append([update, *map(boxed_as, own, new)])
    structures = [structure, *(own for _, own in flat)]
    return [own.unflatten([row[i] for row in results]) for i, own in enumerate(structures)]


def _without_variables(tree: PyTree) -> PyTree:
    def unboxed(node: PyTree) -> PyTree:
        return node.get_raw_value() if is_variable(node) else node

    return jax.tree.map(unboxed, tree, is_leaf=is_variable)


def boxed_as(old: PyTree, new: PyTree) -> PyTree:
    """`new`, with any variables that the moment `old` has around its arrays."""
    return jax.tree.structure(old).unflatten(jax.tree.leaves(new)) if is_moment(old) else new
