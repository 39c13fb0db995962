"""Walking an optimizer's state, whose moments may hold NNX variables.

`nnx.Optimizer` gives a variable one spec, and writes one array to it. So a moment does not lie in
its parameter's variable. Each of its two arrays lies in a copy of that variable.
"""

import dataclasses
from collections.abc import Callable

import jax

from jaxquant._backends import moments
from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor
from jaxquant._ops.sharding import meshes
from jaxquant._pytree.weight_leaves import is_variable
from jaxquant.optim import _sharded

_ORIGINAL = "float_metadata"  # The metadata that the float variable had otherwise.


def is_moment(node: object) -> bool:
    return isinstance(node, QTensor) and moments.levels_of(node._layout.format) is not None


def with_moments(fn: Callable[[jax.tree_util.KeyPath, PyTree], PyTree], tree: PyTree) -> PyTree:
    """Map `fn` over the paths and values of arrays and whole QTensors. It may give a moment."""

    def is_tensor(node: object) -> bool:
        return isinstance(node, QTensor)

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        new = jax.tree.map_with_path(lambda inner, x: fn(path + inner, x), node, is_leaf=is_tensor)
        if is_variable(node) and is_moment(q := new.get_raw_value()):
            return _in_variables(q, node)
        return new

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda n: is_tensor(n) or is_variable(n))


def map_updates(
    fn: Callable[..., tuple[PyTree, ...]], updates: PyTree, *states: PyTree
) -> list[PyTree]:
    """Call `fn` on each update with its arrays or moments, and return a tree of each result."""

    def is_whole(node: object) -> bool:
        return node is None or is_moment(node)

    # This raises if the trees differ.
    jax.tree.map(lambda *_: None, *map(_bare, (updates, *states)), is_leaf=is_whole)
    flat = [jax.tree.flatten(tree, is_whole) for tree in (updates, *states)]
    rows = zip(*(leaves for leaves, _ in flat), strict=True)
    results = [list(map(_boxed_as, row, fn(*map(_bare, row)))) for row in rows]
    return [jax.tree.unflatten(own, [row[i] for row in results]) for i, (_, own) in enumerate(flat)]


def as_floats(load: Callable[[QTensor], jax.Array], state: PyTree) -> PyTree:
    """The tree that `with_moments` was given, with what `load` makes of each moment."""

    def visit(node: PyTree) -> PyTree:
        if not is_moment(node):
            return node
        if not is_variable(node.packed):
            return load(node)
        metadata = dict(node.packed.get_metadata())
        metadata.update(metadata.pop(_ORIGINAL, ()))
        return type(node.packed).from_metadata(load(_bare(node)), metadata)

    return jax.tree.map(visit, state, is_leaf=is_moment)


def from_floats(
    store: Callable[[jax.tree_util.KeyPath, QTensor, jax.Array], QTensor], old: PyTree, new: PyTree
) -> PyTree:
    """The inverse of `as_floats`. `store` takes a path, the moment of `old`, and new values."""

    def visit(path: jax.tree_util.KeyPath, own: PyTree, values: PyTree) -> PyTree:
        return _boxed_as(own, store(path, _bare(own), _bare(values))) if is_moment(own) else values

    return jax.tree.map_with_path(
        visit, old, new, is_leaf=lambda node: node is None or is_moment(node)
    )


def _bare(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda n: n.get_raw_value() if is_variable(n) else n, tree, is_leaf=is_variable
    )


def _boxed_as(old: PyTree, new: PyTree) -> PyTree:
    """`new`, in any variables that the moment `old` has around its arrays."""
    return (
        jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new)) if is_moment(old) else new
    )


def _in_variables(q: QTensor, variable: PyTree) -> QTensor:
    """`q` with each array in a copy of `variable`, whose names for the axes now fit that array."""
    original = variable.get_metadata()
    # A hook acts on float values, and would ruin codes.
    of_codes = {key: value for key, value in original.items() if not key.startswith("on_")}
    of_scales = dict(of_codes)
    for key in ("out_sharding", "optimizer_sharding"):
        if original.get(key):
            of_codes[key], of_scales[key] = _names(q, variable, original[key])
    if changed := tuple(item for item in original.items() if item not in of_codes.items()):
        of_codes[_ORIGINAL] = changed
    box = type(variable).from_metadata
    return dataclasses.replace(q, packed=box(q.packed, of_codes), scale=box(q.scale, of_scales))


def _names(q: QTensor, variable: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
    """The shardings of the codes and of the scales, from that of the float variable."""
    from flax import nnx

    is_placed = isinstance(given, jax.NamedSharding)
    names = tuple(given.spec if is_placed else given)
    metadata = variable.get_metadata() | {"out_sharding": names}
    # The names may be logical ones, which Flax's rules turn into the mesh's.
    spec = nnx.get_partition_spec(type(variable).from_metadata(q.packed, metadata)).get_raw_value()
    mesh = given.mesh if is_placed else metadata.get("mesh") or meshes.mesh_of(q)
    split = meshes.as_split(spec, q.ndim)
    sizes = {name: mesh.shape.get(name, 1) for name in sum(split, ())}
    shards = _sharded.shards_of(q.shape, q._layout, split, sizes)
    names += (None,) * (q.ndim - len(names))
    kept = [n if a == b else None for n, a, b in zip(names, split, shards.split, strict=True)]
    of_codes = tuple(kept[axis] for axis in q._layout.order(q.ndim))
    of_scales = tuple(None if axis in shards.cut else kept[axis] for axis in range(q.ndim))
    if is_placed:
        return given.update(spec=jax.P(*of_codes)), given.update(spec=jax.P(*of_scales))
    return of_codes, of_scales
