"""What the methods need to know of a weight's inputs. Its size does not depend on the data's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_FAINT = 1e-3  # Of the typical channel. Other data may well excite a channel that is fainter.


class Inputs(NamedTuple):
    """Sums and extremes over tokens, for each of K inputs. What no method needs is None.

    Attributes:
        magnitude: the sum of `abs(x)`.
        energy: the sum of `x**2`.
        low: the least `x`, or 0.
        high: the greatest `x`, or 0.
        gram: the sum of `outer(x, x)`, which is the Hessian of the output's squared error.
        tokens: how many rows those cover. Whoever feeds the rows counts them.
    """

    magnitude: Any
    energy: Any
    low: Any
    high: Any
    gram: Any = None
    tokens: Any = None


def by_channel(x: jax.Array) -> Inputs:
    """For `x` of shape (tokens, K)."""
    sums = jnp.abs(x).sum(0), jnp.square(x).sum(0)
    return Inputs(*sums, x.min(0, initial=0), x.max(0, initial=0))


def with_gram(x: jax.Array) -> Inputs:
    return by_channel(x)._replace(gram=x.T @ x)


def gram_alone(x: jax.Array) -> Inputs:
    """Each further sum is a pass over `x`, and a kernel to compile for each layer."""
    return Inputs(None, None, None, None, x.T @ x)


def completed(inputs: Inputs, tokens: jax.Array) -> Inputs:
    """Once all batches are merged."""
    energy = jnp.diagonal(inputs.gram, 0, -2, -1) if inputs.energy is None else inputs.energy
    return inputs._replace(energy=energy, tokens=tokens)


def merge(a: Inputs, b: Inputs) -> Inputs:
    sums = jax.tree.map(jnp.add, a, b)
    low, high = jax.tree.map(jnp.minimum, a.low, b.low), jax.tree.map(jnp.maximum, a.high, b.high)
    return sums._replace(low=low, high=high)


def typical(sizes: jax.Array) -> jax.Array:
    """The geometric mean of the positive `sizes`, which a few huge ones hardly move, or 1."""
    live = sizes > 0
    return jnp.exp(jnp.log(jnp.where(live, sizes, 1)).sum() / jnp.maximum(live.sum(), 1))


def relative(sizes: jax.Array) -> jax.Array:
    """`sizes` over the typical one. A channel that is always 0 tells nothing, and so gets 1."""
    return jnp.where(sizes > 0, jnp.maximum(sizes / typical(sizes), _FAINT), 1)
