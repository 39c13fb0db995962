"""The arithmetic of an optimizer's quantized moments, which XLA and the kernel both run.

A moment is a codebook's value times its block's float32 scale. The scale follows the block's
largest element, so a block that only decays keeps its codes. Rounding is stochastic, so a
change of less than a step still moves an element by the right amount on average.

Every back end gets the same bits. Nothing here depends on how a division is approximated, on
whether a product is fused into a sum, or on whether subnormals are flushed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._core import exact
from jaxquant._core.formats import Format
from jaxquant._core.types import Shape

_ONE = np.int32(0x3F800000)  # The bits of 1.0.
_MANTISSA = 23
_BINADE = np.int32(2**_MANTISSA)
_HEADROOM = 1 + 2**-20  # No rounding error then lifts a block's largest element above the top.
_SIGN = np.int32(-(2**31))
# Adding a subnormal to a float this large changes nothing.
_LEAST_SCALE = np.float32(2.0**-100)
# The noise of signed and of unsigned moments: an odd multiplier, and an irrational part of 2**32.
_STREAMS = {True: (0x846CA68B, 0x9E3779B9), False: (0x2C1B3C6D, 0x6A09E667)}

type PerBlock = Callable[[jax.Array], jax.Array]


class Blocks(NamedTuple):
    """How a back end goes between one entry for each element, and one for each block."""

    largest: PerBlock
    spread: PerBlock


@dataclasses.dataclass(frozen=True)
class Levels:
    """A codebook whose values are floats with short mantissas, so that no table has to be read.

    The levels rise from 1. The lowest `knee` steps are coarse, which gives range, and the others
    are fine, which gives precision where most elements are. A signed codebook subtracts 1 from each
    level, so that it has a zero. An unsigned one has none, so a second moment never rounds to zero.

    The last code is not in the table. It marks an element that is not finite.

    Attributes:
        coarse: the mantissa bits of the levels below the knee.
        fine: the mantissa bits of those above it.
    """

    bits: int
    signed: bool
    coarse: int
    fine: int
    knee: int

    @property
    def mark(self) -> int:
        return 2**self.bits - 1

    @property
    def top(self) -> int:
        """The highest level. In a signed codebook, that is also the code of zero."""
        return (self.mark - 1) // 2 if self.signed else self.mark - 1

    @property
    def zero(self) -> int:
        """The code that a block of zeros has."""
        return self.top if self.signed else 0

    @functools.cached_property
    def table(self) -> tuple[float, ...]:
        levels = np.arange(self.top + 1, dtype=np.int32)
        values = np.minimum(*self._lines(levels)).view(np.float32)
        if self.signed:
            values = np.concatenate([1 - values[:0:-1], values - 1])
        return tuple(values.tolist())

    @property
    def _bend(self) -> int:
        """How far the coarse steps have put the levels' bits ahead of fine ones."""
        return self.knee * (2 ** (_MANTISSA - self.coarse) - 2 ** (_MANTISSA - self.fine))

    def _lines[A: (jax.Array, np.ndarray)](self, level: A) -> tuple[A, A]:
        """The bits of a level if all steps were coarse, and if it lay above the knee."""
        coarse, fine = (np.int32(2 ** (_MANTISSA - bits)) for bits in (self.coarse, self.fine))
        return level * coarse + _ONE, level * fine + (_ONE + np.int32(self._bend))

    def decode(self, codes: jax.Array) -> jax.Array:
        """The values of int32 codes. The mark is NaN in a signed codebook, and else Inf."""
        level = codes - np.int32(self.zero)
        values = _as_float(jnp.minimum(*self._lines(jnp.abs(level) if self.signed else level)))
        if self.signed:
            values = _as_float(exact.to_bits(values - 1) | level & _SIGN)
        return jnp.where(codes == self.mark, np.float32(np.nan if self.signed else np.inf), values)

    def _noise(self, position: jax.Array, step: jax.Array) -> jax.Array:
        """A uniform uint32 for each element, from its place in the whole tensor and from the step.

        An element starts at a hashed value, and turns by an irrational fraction on each step. Its
        draws then cover the range evenly, so rounding errors cancel sooner than independent ones.
        That biases a slow average by a part of a step, which is too much at 4 bits. So there the
        step is hashed too.
        """
        multiplier, turn = map(np.uint32, _STREAMS[self.signed])
        mixed = position * np.uint32(0x7FEB352D)
        if self.bits == 4:
            mixed += step * np.uint32(0x9E485565)
        return (mixed ^ mixed >> 15) * multiplier + step * turn

    def quantize(
        self, x: jax.Array, position: jax.Array, step: jax.Array, blocks: Blocks
    ) -> "Coded":
        """Round float32 values up or down. Their uint32 positions and the step seed the choice."""
        size = jnp.abs(x)
        # Adding one to the exponent makes Inf and NaN negative, so the maximum passes them by.
        largest = blocks.largest(exact.to_bits(size) + _BINADE)
        largest = _as_float(jnp.maximum(largest, _BINADE) - _BINADE)
        scale = jnp.maximum(largest * np.float32(_HEADROOM / self.table[-1]), _LEAST_SCALE)
        ratio = size * blocks.spread(_reciprocal(scale))
        above = exact.to_bits(_alone(ratio) + np.float32(1) if self.signed else ratio) - _ONE
        above = jnp.maximum(above >> (self.fine - self.coarse), above - np.int32(self._bend))
        # `above` is now the level, with this many bits of fraction. Only Inf and NaN pass the top.
        fraction = _MANTISSA - self.fine
        above = jnp.minimum(above, np.int32(self.top + 1 << fraction))
        if self.signed:
            above = above * (exact.to_bits(x) >> 31 | 1) + np.int32(self.top << fraction)
        else:
            above = jnp.maximum(above, np.int32(0))
        dither = (self._noise(position, step) >> (32 - fraction)).astype(jnp.int32)
        # A negative infinity ends just below the first code, and wraps around to the mark.
        return Coded((above + dither) >> fraction & self.mark, scale)


class Coded(NamedTuple):
    """A moment as an int32 code for each element, and a scale for each block."""

    codes: jax.Array
    scale: jax.Array


SIGNED = {8: Levels(8, True, 2, 4, 31), 4: Levels(4, True, 0, 1, 3)}
UNSIGNED = {8: Levels(8, False, 2, 4, 62), 4: Levels(4, False, 0, 1, 8)}


@functools.cache
def levels_of(fmt: Format) -> Levels | None:
    """The codebook of a moment that has this format, or None for any other format."""
    return next((c for c in (*SIGNED.values(), *UNSIGNED.values()) if c.table == fmt.table), None)


class Place(NamedTuple):
    """Where a shard lies in its tensor: the flat index of its first element, and the strides."""

    origin: jax.Array
    strides: tuple[int, ...]

    def position(self, indices: Sequence[jax.Array]) -> jax.Array:
        """The flat index in the tensor, modulo 2**32, for uint32 indices along a shard's axes."""
        pairs = zip(indices, self.strides, strict=True)
        return sum(index * np.uint32(stride % 2**32) for index, stride in pairs) + self.origin

    def position_of_flat(self, flat: jax.Array, shape: Shape) -> jax.Array:
        """`position` for flat indices in a shard of that shape."""
        if self.strides == strides_of(shape):
            return flat + self.origin
        sizes = zip(map(np.uint32, strides_of(shape)), map(np.uint32, shape), strict=True)
        return self.position([lax.rem(lax.div(flat, stride), length) for stride, length in sizes])


def strides_of(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Rates(NamedTuple):
    """The float32 weights of one moving average: on its old value, and on the new term."""

    old: jax.Array
    new: jax.Array


def advance(
    levels: tuple[Levels, ...],
    rates: tuple[Rates, ...],
    moments: tuple[Coded, ...],
    gradient: jax.Array,
    position: jax.Array,
    step: jax.Array,
    blocks: Blocks,
) -> tuple[Coded, ...]:
    """Adam's two moments after this float32 gradient."""
    new = []
    for i, term in enumerate([gradient, gradient * gradient]):
        codes, scale = moments[i]
        kept = levels[i].decode(codes) * blocks.spread(_alone(scale * rates[i].old))
        average = _alone(kept) + _alone(term * rates[i].new)
        new.append(levels[i].quantize(average, position, step, blocks))
    return tuple(new)


def _reciprocal(x: jax.Array) -> jax.Array:
    """`1 / x` to three units in the last place, by Newton's method from a guess at its bits."""
    estimate = _as_float(np.int32(0x7EF311C7) - exact.to_bits(x))
    for _ in range(3):
        estimate *= 2 - _alone(x * estimate)
    return estimate


def _alone(product: jax.Array) -> jax.Array:
    """A product without its last bit, which no compiler can fuse or reorder with what follows."""
    return _as_float(exact.to_bits(product) & np.int32(-2))


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
