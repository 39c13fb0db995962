"""How a quantized tensor's codes lie in memory.

The axes along which elements share a scale are stored last, and the very last is packed. The other
axes come first, in their logical order. So a (K, N) weight in groups along K is stored as (N, K),
where a kernel reads it as it lies, and its transpose is the same bytes.

A layout holds no lengths and counts axes from the right, so it stays true when `vmap`, `scan` and
`shard_map` add, remove or split the leading axes.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxquant import _blocks, _packing
from jaxquant._blocks import Block, Shape
from jaxquant._formats import HELD, Format
from jaxquant._scheme import Scheme, format_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a QTensor.

    Attributes:
        scheme: with its block written out, never None.
        minor: the axes stored last, in that order, as negative numbers. The last is packed.
        spare_bits: the unused bits that end each packed row.
        interleaved: whether the packed rows are interleaved; see `_packing`.
        held: whether codes are held as floats, so that they can have a gradient.
        remainders: each minor axis's length modulo its block, which shows a cut inside a block.
    """

    scheme: Scheme
    minor: tuple[int, ...]
    spare_bits: int
    interleaved: bool
    held: bool
    remainders: tuple[int, ...]

    @classmethod
    def of(
        cls, scheme: Scheme, shape: Shape, last: Sequence[int] = (), held: bool = False
    ) -> "Layout":
        """The layout for `shape`, with the axes `last` stored at the very end, in that order."""
        block = _blocks.per_axis(scheme.block, shape)
        if scheme.block is None:
            scheme = dataclasses.replace(scheme, block=block)
        bits = (HELD if held else format_of(scheme)).bits
        blocked = _blocks.blocked_axes(block)
        minor = [a for a in blocked if a not in last] + list(last)
        if not minor and shape and bits < 8:
            minor = [len(shape) - 1]
        return cls(
            scheme,
            minor=tuple(axis - len(shape) for axis in minor),
            spare_bits=_packing.spare_bits(shape[minor[-1]], bits) if minor else 0,
            interleaved=bool(minor) and _packing.can_interleave(shape[minor[-1]], bits),
            held=held,
            remainders=tuple(shape[a] % size if (size := block[a]) else 0 for a in minor),
        )

    @property
    def format(self) -> Format:
        return HELD if self.held else format_of(self.scheme)

    @property
    def packed(self) -> bool:
        return bool(self.minor) and self.format.bits < 8

    @property
    def rank(self) -> int:
        """The number of trailing axes that are blocked or permuted, and so cannot be mapped."""
        return -min(self.minor, default=0)

    def block(self, ndim: int) -> Block:
        """The block size along each of `ndim` axes."""
        block = (1,) * ndim + (self.scheme.block or ())
        return block[len(block) - ndim :]

    def order(self, ndim: int) -> tuple[int, ...]:
        """The logical axis at each position of the stored codes."""
        if ndim < self.rank:
            raise ValueError(
                f"This QTensor has lost an axis: {self.scheme} needs {self.rank} axes, and its "
                f"codes have {ndim}. vmap and scan may map only the axes to the left of the first "
                "blocked one. Stack along a new leading axis, or give the mapped axis blocks of 1."
            )
        minor = tuple(axis + ndim for axis in self.minor)
        return tuple(axis for axis in range(ndim) if axis not in minor) + minor

    def shape(self, stored: Shape) -> Shape:
        """The logical shape of codes that are stored with shape `stored`."""
        order = self.order(len(stored))
        if self.packed:
            stored = (*stored[:-1], (8 * stored[-1] - self.spare_bits) // self.format.bits)
        return tuple(stored[order.index(axis)] for axis in range(len(stored)))

    def is_cut(self, stored: Shape) -> bool:
        """Whether codes of this shape have been split inside a block, a code or a span."""
        shape, block = self.shape(stored), self.block(len(stored))
        remainders = tuple(shape[a] % size if (size := block[a]) else 0 for a in self.minor)
        unit = self.format.bits * (_packing.SPAN if self.interleaved else 1)
        stray_bits = self.packed and (8 * stored[-1] - self.spare_bits) % unit
        return remainders != self.remainders or bool(stray_bits)

    def to_stored_order(self, array: jax.Array) -> jax.Array:
        return array.transpose(self.order(array.ndim))

    def to_logical_order(self, array: jax.Array) -> jax.Array:
        return array.transpose(tuple(np.argsort(self.order(array.ndim)).tolist()))

    def store(self, codes: jax.Array) -> jax.Array:
        """Raw codes in the logical shape, as they are stored."""
        codes = self.to_stored_order(codes)
        return _packing.pack(codes, self.format, self.interleaved) if self.packed else codes

    def load(self, stored: jax.Array) -> jax.Array:
        """The inverse of `store`."""
        if self.packed:
            length = self.shape(stored.shape)[self.minor[-1]]
            stored = _packing.unpack(stored, self.format, self.interleaved, length)
        return self.to_logical_order(stored)
