"""What the methods need to know of a weight's inputs, in a size that does not grow with data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# No channel counts as less than this share of the typical one, since other data may excite it.
_FAINT = 1e-3
# A token counts as if it were at most this many times as long as the typical one. Without a limit,
# a method would give up all ordinary tokens for the sake of a few huge ones.
_LONGEST = 4.0
# Feedback can serve huge tokens at little cost to the others, where a gain for each channel cannot.
# That matters for a language model's first token, which is huge, and to which all others attend.
_LONGEST_WITH_FEEDBACK = 64.0

type Field = Any  # An array, or None where the method's statistic leaves it out.


class InputStats(NamedTuple):
    """Sums and extremes over tokens, for each of K inputs. A field that is not needed is None.

    Most statistics sum a huge token as a shorter one. The extremes are the true ones.

    Attributes:
        magnitude: the sum of `abs(x)`.
        energy: the sum of `x**2`.
        low: the least `x`, or 0.
        high: the greatest `x`, or 0.
        gram: the sum of `outer(x, x)`, which is the Hessian of the output's squared error.
        tokens: the number of tokens in the sums, which `completed` fills in.
        lengths: the sum of the logarithms of the tokens' lengths, and how many tokens are not 0.
    """

    magnitude: Field
    energy: Field
    low: Field
    high: Field
    gram: Field = None
    tokens: Field = None
    lengths: Field = None


# It maps a batch of shape (tokens, K), and the total of earlier batches, to that batch's share.
type InputStatistic = Callable[[jax.Array, InputStats | None], InputStats]


def _limited(
    x: jax.Array, earlier: InputStats | None, longest: float = _LONGEST
) -> tuple[jax.Array, jax.Array]:
    """Scale down the huge tokens of `x`. Also return its share of `InputStats.lengths`."""
    length = jnp.sqrt(jnp.square(x).sum(1, keepdims=True))
    live = length > 0
    length = jnp.where(live, length, 1)
    own = jnp.concatenate([jnp.log(length), live.astype(x.dtype)], 1).sum(0)
    logs, count = own if earlier is None else own + earlier.lengths
    limit = longest * jnp.exp(logs / jnp.maximum(count, 1))
    return x * jnp.minimum(limit / length, 1), own


def by_channel(x: jax.Array, earlier: InputStats | None = None) -> InputStats:
    """Measure each column of `x`. The `earlier` batches help to tell which tokens are huge."""
    limited, lengths = _limited(x, earlier)
    sums = jnp.abs(limited).sum(0), jnp.square(limited).sum(0)
    return InputStats(*sums, x.min(0, initial=0), x.max(0, initial=0), lengths=lengths)


def with_extremes(x: jax.Array, earlier: InputStats | None = None) -> InputStats:
    """Measure the Gram matrix and the extremes for a static range. Every token counts in full.

    That range has to cover the huge tokens, so the others gain nothing if those count for less.
    """
    return InputStats(None, None, x.min(0, initial=0), x.max(0, initial=0), x.T @ x)


def gram(
    x: jax.Array, earlier: InputStats | None = None, longest: float = _LONGEST_WITH_FEEDBACK
) -> InputStats:
    """Measure the Gram matrix only, which saves a pass over `x` and a kernel for each other sum."""
    limited, lengths = _limited(x, earlier, longest)
    return InputStats(None, None, None, None, limited.T @ limited, lengths=lengths)


def gram_of_ordinary(x: jax.Array, earlier: InputStats | None = None) -> InputStats:
    """`gram` where inputs get gains, or where codes are so fine that huge tokens need no favour."""
    return gram(x, earlier, _LONGEST)


def completed(inputs: InputStats, tokens: jax.Array) -> InputStats:
    """Finish the merged statistics of all batches, which held `tokens` tokens."""
    energy = jnp.diagonal(inputs.gram, 0, -2, -1) if inputs.energy is None else inputs.energy
    return inputs._replace(energy=energy, tokens=tokens, lengths=None)


def merge(a: InputStats, b: InputStats) -> InputStats:
    sums = jax.tree.map(jnp.add, a, b)
    low, high = jax.tree.map(jnp.minimum, a.low, b.low), jax.tree.map(jnp.maximum, a.high, b.high)
    return sums._replace(low=low, high=high)


def geometric_mean(sizes: jax.Array) -> jax.Array:
    """Average the positive `sizes` so that a few huge ones hardly count. Without any, return 1."""
    live = sizes > 0
    return jnp.exp(jnp.log(jnp.where(live, sizes, 1)).sum() / jnp.maximum(live.sum(), 1))


def relative(sizes: jax.Array) -> jax.Array:
    """Divide `sizes` by the typical size. A channel that is always 0 tells nothing, and gets 1."""
    return jnp.where(sizes > 0, jnp.maximum(sizes / geometric_mean(sizes), _FAINT), 1)
