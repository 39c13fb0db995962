"""Finding the weights in a tree of parameters, and naming them by their paths."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.served_qtensor import as_served
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight

STATISTICS = ("quant", "batch_stats")
_COLLECTIONS = (*STATISTICS, "cache", "intermediates", "perturbations")
_VALUE = jax.tree_util.GetAttrKey("value")


def is_weight(node: object) -> bool:
    return isinstance(node, QTensor | ServedWeight | PreparedWeight)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):  # A NumPy scalar is as often a size as a Python one is.
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref)


def is_variable(node: object, kind: str = "Variable") -> bool:
    """Whether `node` is of the class `nnx.<kind>`."""
    nnx = sys.modules.get(
        "flax.nnx"
    )  # NNX is slow to import, and loaded if a tree holds its objects.
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def flatten(
    tree: PyTree, is_leaf: Callable[[object], bool] = is_weight
) -> tuple[list[tuple[KeyPath, PyTree]], Any]:
    """`jax.tree.flatten_with_path`, where a field "value" is told apart from a Flax box's.

    A QTensor that carries a recipe comes as its `ServedWeight`, so that `fuse` follows the recipe.
    """

    def is_box(node: object) -> bool:
        return is_variable(node) or hasattr(type(node), "unbox")

    boxes = {path for path, node in jax.tree.leaves_with_path(tree, is_box) if is_box(node)}
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf)
    pairs = [(path, as_served(leaf)) for path, leaf in pairs]
    field = jax.tree_util.DictKey("value")
    return [
        ((*path[:-1], field) if path[-1:] == (_VALUE,) and path[:-1] not in boxes else path, leaf)
        for path, leaf in pairs
    ], structure


def name_of(path: Sequence[object]) -> str:
    """A pytree path as globs see it. It ends at a Flax variable or box, not at the value inside."""
    if len(path) > 1 and path[-1] == _VALUE:
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def by_name(tree: PyTree) -> tuple[dict[str, PyTree], Any]:
    """The leaves and weights of `tree` by their paths, and its structure around them."""
    pairs, structure = flatten(tree, is_weight)
    leaves: dict[str, PyTree] = {}
    for path, leaf in pairs:
        name = name_of(path) or "params"
        while name in leaves:  # Keys that hold a slash, or differ only in type, can spell it twice.
            name += "'"
        leaves[name] = leaf
    return leaves, structure


def collection_of(tree: PyTree, path: KeyPath) -> object:
    """The collection that `path` lies in, if `tree` holds Linen's variables."""
    return getattr(path[0], "key", None) if isinstance(tree, Mapping) and "params" in tree else None


def state_paths(tree: PyTree) -> list[KeyPath]:
    """The paths of what Flax keeps beside parameters: other collections and variables, and LoRA."""
    return [
        path
        for path, node in jax.tree.leaves_with_path(tree, is_variable)
        if collection_of(tree, path) in _COLLECTIONS
        or (is_variable(node) and not is_variable(node, "Param"))
        or is_variable(node, "LoRAParam")
    ]


def cache_names(tree: PyTree) -> set[str]:
    """The names of the `nnx.Cache` variables in `tree`, whose QTensors are no weights."""
    nodes = jax.tree.leaves_with_path(tree, is_variable)
    return {name_of(path) for path, node in nodes if is_variable(node, "Cache")}
