"""Small pieces that the gradient rules share."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxquant._core.types import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """Arrays for a backward pass, and Python values that are to stay Python values."""

    arrays: PyTree
    static: Any = dataclasses.field(metadata={"static": True})


def is_perturbed(primals: PyTree) -> bool:
    """Whether any part of an argument of a `symbolic_zeros` forward rule needs a gradient."""
    leaves = jax.tree.leaves(primals, lambda node: hasattr(node, "perturbed"))
    return any(leaf.perturbed for leaf in leaves)


def straight_through(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`, with the derivative of the identity."""
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvps(lambda tangent, result, _: tangent.astype(result.dtype))
    return wrapped(x)


def differentiated_as[A, R](plain: Callable[[A], R], fast: Callable[[A], R], operands: A) -> R:
    """`fast(operands)`. Under differentiation `plain` runs instead, which has the same values."""
    leaves, tree = jax.tree.flatten(operands)
    rebuilt = functools.partial(jax.tree.unflatten, tree)

    def jvp(primals: PyTree, tangents: PyTree) -> tuple[R, R]:
        moving = {at: t for at, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def of_moving(new: dict[int, jax.Array]) -> R:
            return plain(rebuilt([new.get(at, leaf) for at, leaf in enumerate(primals)]))

        return jax.jvp(of_moving, ({at: primals[at] for at in moving},), (moving,))

    wrapped: jax.custom_jvp[R] = jax.custom_jvp(lambda *leaves: fast(rebuilt(leaves)))
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(*leaves)


def cast_as(gradient: jax.Array | None, primal: PyTree) -> PyTree:
    """`gradient` in the dtype of `primal`. None stands for zeros."""
    return None if gradient is None else gradient.astype(primal.dtype)


def varying_together(*operands: PyTree) -> PyTree:
    """Mark the arrays of `operands` as all varying over the same axes of a `shard_map`.

    A `custom_vjp` needs that. The cast sums a replicated operand's gradient over the devices.
    """
    union = {name for array in jax.tree.leaves(operands) for name in _varies_over(array)}
    return varying(operands, union) if union else operands


def varying(tree: PyTree, axes: Iterable[Hashable]) -> PyTree:
    """Mark the arrays of `tree` as varying over these axes of a `shard_map`."""

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(set(axes) - _varies_over(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def _varies_over(array: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(array).manual_axis_type.varying
