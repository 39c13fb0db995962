"""Separating what an optimizer may change from what it may not."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._qtensor import QTensor


def partition(tree: Any) -> tuple[Any, Any]:
    """`(trainable, frozen)`: two trees like `tree`, each with None where the other has the leaf.

    Float arrays and differentiable QTensors are trainable. Other QTensors are frozen whole, scales
    too, and so is every other leaf. So `jax.grad` and Optax take `trainable` as it is.

    >>> params = {"w": jq.quantize(jnp.ones((4, 2)), "int4"), "b": jnp.zeros(2)}
    >>> trainable, frozen = jq.partition(params)
    >>> trainable["w"], frozen["b"]
    (None, None)
    """
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, QTensor))
    trainable = [leaf if _is_trainable(leaf) else None for leaf in leaves]
    frozen = [None if _is_trainable(leaf) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, trainable), jax.tree.unflatten(structure, frozen)


def _is_trainable(leaf: Any) -> bool:
    if isinstance(leaf, QTensor):
        return leaf._layout.held
    is_array = hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def combine(trainable: Any, frozen: Any) -> Any:
    """The tree that `partition` took apart.

    >>> params = {"w": jq.quantize(jnp.ones((4, 2)), "int4"), "b": jnp.zeros(2)}
    >>> jq.combine(*jq.partition(params))["w"] is params["w"]
    True
    """

    def either(path: Any, a: Any, b: Any) -> Any:
        if a is not None and b is not None:
            raise ValueError(
                f"Both trees have a value at {jax.tree_util.keystr(path) or 'the root'}, where one "
                "must have None. combine takes the two halves that jq.partition gives."
            )
        return b if a is None else a

    return jax.tree.map_with_path(
        either, trainable, frozen, is_leaf=lambda node: node is None or isinstance(node, QTensor)
    )
