"""A quantized operand as rows of packed codes, which is the form that products work on."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxquant._core import blocks, packing
from jaxquant._core.contraction import Side
from jaxquant._core.formats import Format
from jaxquant._tensor.levels import Levels
from jaxquant._tensor.parts import Parts, effective_scale


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Rows of `length` codes, in which each run of `group` shares a scale and an offset.

    `packed` is (..., rows, bytes); `scale` and `offset` are (..., rows, groups). Any `levels`
    are as in `Parts`, and lie along the rows likewise.
    """

    packed: jax.Array
    scale: jax.Array
    offset: jax.Array | None
    format: Format = dataclasses.field(metadata={"static": True})
    interleaved: bool = dataclasses.field(metadata={"static": True})
    length: int = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})
    levels: Levels | None = None

    def codes(self) -> jax.Array:
        return packing.unpack(self.packed, self.format, self.interleaved, self.length)

    def regrouped(self, group: int) -> "Rows":
        """The same values in groups that divide the present ones, or split a whole row."""
        count, repeats = -(-self.length // group), -(-self.group // group)
        scale, offset = jax.tree.map(
            lambda array: jnp.repeat(array, repeats, -1)[..., :count], (self.scale, self.offset)
        )
        return dataclasses.replace(self, scale=scale, offset=offset, group=group, levels=None)


def run_block(parts: Parts, side: Side) -> tuple[list[int], int]:
    """The largest block that fits in the tensor's own and is one run of a row, and its length."""
    shape, block, run = parts.shape, [1] * parts.ndim, 1
    for i, axis in reversed(list(enumerate(side.contracted))):
        size = min(parts.block[axis] or shape[axis], shape[axis])
        if any(shape[outer] > 1 for outer in side.contracted[:i]):
            size = math.gcd(size, shape[axis])  # A short last block would shift all later runs.
        block[axis], run = size, run * size
        if size < shape[axis]:
            break
    return block, run


def rows_of(parts: Parts, side: Side) -> Rows:
    """Arrange a tensor that is not empty as (batch, free) rows along its contracted axes."""
    shape, fmt = parts.shape, parts.layout.format
    batch, count, length = side.sizes(shape)
    whole_bytes = len(side.contracted) == 1 or not parts.layout.spare_bits
    lies_in_rows = whole_bytes and side.contracted[-1:] == parts.minor[-1:]
    interleaved = parts.layout.interleaved and lies_in_rows
    if lies_in_rows or not parts.layout.packed:  # The codes need not be unpacked.
        packed = side.flatten(parts.layout.to_logical_order(parts.packed))
    else:
        packed = packing.pack(side.flatten(parts.codes()), fmt, interleaved)

    block, group = run_block(parts, side)
    grid = blocks.grid(shape, tuple(block))
    repeats = tuple(old and -(-old // new) for old, new in zip(parts.block, block, strict=True))

    def per_run(array: jax.Array) -> jax.Array:
        spread = jnp.broadcast_to(blocks.expand(array, grid, repeats), grid)
        return spread.transpose(side.order).reshape(batch, count, -1)

    scale = parts.scale
    if parts.tensor_scale is not None:
        scale = effective_scale(scale, parts.tensor_scale)
    scale, offset = jax.tree.map(per_run, (scale, parts.offset))
    levels = parts.levels and _levels_in_rows(parts.levels, side, (batch, count, length / group))
    return Rows(packed, scale, offset, fmt, interleaved, length, group, levels)


def _levels_in_rows(levels: Levels, side: Side, shape: tuple[int, int, float]) -> Levels | None:
    """Arrange `levels` as scales of `shape` are, if each super-block is one run of a row."""
    grid, ratios = levels.scale_steps.shape, levels.ratio_by_axis
    along = (tuple(each[axis] for axis in side.contracted) for each in (grid, ratios))
    ratio = blocks.run_length(*along)
    if side.sizes(grid) != shape or ratio != math.prod(ratios):
        return None
    return dataclasses.replace(jax.tree.map(side.flatten, levels), ratios=(math.prod(ratios),))
