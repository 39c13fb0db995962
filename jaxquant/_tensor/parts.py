"""The arrays of a quantized tensor, as the back ends and shape operations see them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant._core import blocks, exact
from jaxquant._core.blocks import Block
from jaxquant._core.types import Axes, Shape
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.levels import Levels

type Parameters = tuple[jax.Array, jax.Array | None, jax.Array | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A tensor's stored codes, with the scales and offsets of their blocks in logical axis order.

    `scale` and `offset` have one entry per block. Along each axis, `tensor_scale` has one entry, or
    as many as `scale` once tensors have been stacked or concatenated.

    Any `levels` are the two that `scale` and `offset` were computed from. Code that reads those in
    their place lets XLA drop that computation, and all other code may ignore them.
    """

    packed: jax.Array
    scale: jax.Array
    offset: jax.Array | None
    tensor_scale: jax.Array | None
    layout: Layout = dataclasses.field(metadata={"static": True})
    levels: Levels | None = None

    @property
    def ndim(self) -> int:
        return len(self.packed.shape)

    @property
    def shape(self) -> Shape:
        return self.layout.shape(self.packed.shape)

    @property
    def block(self) -> Block:
        return self.layout.block(self.ndim)

    @property
    def minor(self) -> Axes:
        """The axes that are stored last, in that order."""
        return tuple(axis + self.ndim for axis in self.layout.minor)

    @property
    def order(self) -> Axes:
        """Every axis, in the order that it is stored."""
        return self.layout.order(self.ndim)

    def codes(self) -> jax.Array:
        """One raw code per element, in the logical shape."""
        return self.layout.load(self.packed)

    def map_parameters(self, fn: Callable[[jax.Array], jax.Array]) -> Parameters:
        """Apply `fn` to the scale, the offset and the tensor scale, and return all three."""
        return jax.tree.map(fn, (self.scale, self.offset, self.tensor_scale))

    def lean(self) -> "Parts":
        """These parts without what `whole` can compute again, to keep for a backward pass."""
        nothing: Any = None
        return (
            self if self.levels is None else dataclasses.replace(self, scale=nothing, offset=None)
        )

    def whole(self) -> "Parts":
        """The inverse of `lean`."""
        if self.levels is None:
            return self
        scale, offset = self.levels.in_one_level()
        return dataclasses.replace(self, scale=scale, offset=offset)

    def layout_for(self, shape: Shape, block: Block, last: Sequence[int]) -> Layout:
        """The layout of a rearrangement of this tensor."""
        # An axis without blocks stays among the last only if a recipe put one there.
        if len(self.minor) < 2 or all(self.block[axis] != 1 for axis in self.minor):
            last = [axis for axis in last if block[axis] != 1]
        while block[:1] == (1,) and len(block) > len(self.layout.scheme.block or ()):
            block = block[1:]
        return Layout.of(
            dataclasses.replace(self.layout.scheme, block=block), shape, last, self.layout.held
        )

    def check(self) -> None:
        """Raise unless the arrays fit each other, which slicing or mapping them can undo."""
        shape, scheme = self.shape, self.layout.scheme
        grid = blocks.grid(shape, self.block)
        if self.layout.is_cut(self.packed.shape):
            raise ValueError(
                f"This QTensor's codes were cut inside a block or a byte: {scheme} does not fit "
                f"the shape {shape} that is left. Split it only between whole blocks, and 4-bit "
                "codes only at multiples of 32."
            )
        for name, array in (("scale", self.scale), ("offset", self.offset)):
            if array is not None and array.shape != grid:
                raise ValueError(
                    f"This QTensor's {name} has shape {array.shape}, but {scheme} needs {grid} for "
                    f"codes of shape {shape}. vmap and scan may map only the axes to the left of "
                    "the first blocked one; otherwise index the QTensor, not its leaves."
                )


type Stored = jax.Array | Parts  # An operand, as the back ends and the sharding rules take it.


def assemble(
    layout: Layout,
    packed: jax.Array,
    scale: jax.Array,
    offset: jax.Array | None,
    tensor_scale: jax.Array | None,
) -> Parts:
    """Build Parts from stored codes, and from scales and offsets that broadcast to their blocks."""
    grid = blocks.grid(layout.shape(packed.shape), layout.block(packed.ndim))
    scale, offset = jax.tree.map(lambda array: jnp.broadcast_to(array, grid), (scale, offset))
    tensor_scale = None if tensor_scale is None else per_matrix(tensor_scale, layout, grid)
    return Parts(packed, scale, offset, tensor_scale, layout)


def per_matrix(tensor_scale: jax.Array, layout: Layout, grid: Shape) -> jax.Array:
    """`tensor_scale`, repeated for each matrix of a stack so that `scan` can slice every leaf."""
    stacked = max(len(grid) - max(layout.rank, 2), 0)
    return jnp.broadcast_to(tensor_scale, grid[:stacked] + tensor_scale.shape[stacked:])


def effective_scale(
    scale: jax.Array, tensor_scale: jax.Array | None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """`scale * tensor_scale` in `dtype`. The product of two nonzero factors never underflows."""
    if tensor_scale is None:
        return scale.astype(dtype)
    scale = scale.astype(jnp.float32)
    product = scale * tensor_scale
    floor = jnp.sign(scale) * jnp.sign(tensor_scale) * exact.TINY
    floor += product - jax.lax.stop_gradient(product)  # A scale of zero still has a gradient.
    return jnp.where(jnp.abs(product) < exact.TINY, floor, product).astype(dtype)
