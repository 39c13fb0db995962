"""A kernel for one matrix product, over batch axes and under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxquant._core.types import PyTree


def over_batch(
    multiply: Callable[[PyTree, PyTree], jax.Array], x: PyTree, weight: PyTree
) -> jax.Array:
    """Apply `multiply`, which takes matrices, to each entry along the operands' leading axis.

    Under `vmap`, a batch of activations becomes more rows, so that the weight is read once.
    """
    folding: jax.custom_batching.custom_vmap = jax.custom_batching.custom_vmap(multiply)

    @folding.def_vmap
    def _(size: int, batched: PyTree, x: PyTree, weight: PyTree) -> tuple[jax.Array, bool]:
        mapped = _mapped(multiply, batched)
        if not size:
            y = jax.eval_shape(mapped, x, weight)
            return jnp.zeros(y.shape, y.dtype), True
        if any(jax.tree.leaves(batched[1])):
            return mapped(x, weight), True
        x = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[-2:])), x)
        y = folding(jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), x), weight)
        return y.reshape(size, -1, y.shape[-1]), True

    if jax.tree.leaves(x)[0].shape[0] == 1:
        return folding(*jax.tree.map(lambda array: array[0], (x, weight)))
    return jax.vmap(folding)(x, weight)


def unless_mapped[T](single: Callable[..., T], under_vmap: Callable[..., T]) -> Callable[..., T]:
    """A function that calls `single`, except that `vmap` maps `under_vmap` in its place."""
    choosing: jax.custom_batching.custom_vmap = jax.custom_batching.custom_vmap(single)

    @choosing.def_vmap
    def _(size: int, batched: PyTree, *args: PyTree) -> tuple[T, PyTree]:
        result = _mapped(under_vmap, batched)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return choosing


def _mapped[T](fn: Callable[..., T], batched: PyTree) -> Callable[..., T]:
    return jax.vmap(fn, tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)))
