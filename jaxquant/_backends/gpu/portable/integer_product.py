"""A few tokens of int8 times integers of 4 or 8 bits, as under "w4a8", on the integer tensor core.

This is the kernel of `product.py` with another inner step. One mask turns four codes into bytes,
and the tokens are multiplied as they are, so no launch is spent on dequantizing them.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends import batching
from jaxquant._backends.gpu import weight_only
from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable import codes, entry, planning, product
from jaxquant._backends.gpu.portable.thread import Register, Value, at_most
from jaxquant._backends.kernel import Product, ProductKernel
from jaxquant._tensor.packed_rows import Rows, rows_of, run_block
from jaxquant._tensor.parts import Parts

# More tokens would have the weight decoded twice.
_MOST_TOKENS = planning.MOST_COLUMNS
# A sum that starts from the bits of this float32 reads as that float plus the integer.
_BASE = 1.5 * 2**23
_BYTES = 0x01010101


class Block(product.Block):
    """The program of one thread, which sums each step in integers and then scales the sum."""

    def prepare(self) -> float:
        self.base = self.thread.constant(int(np.float32(_BASE).view(np.uint32)))
        # Flipping a signed code's top bit makes it unsigned, and half its range too large.
        fmt = self.problem.format
        self.flip = 2 ** (fmt.bits - 1) if fmt.signed else 0
        return 1

    def read_codes(self, stage: Register, row: int) -> list[Register]:
        """A run as words of four unsigned codes. `packing.py` describes their order."""
        words = self.tiles[0].read(self.thread, stage, self.row, self.run, below=row)
        if self.problem.format.bits == 8:
            return [word ^ self.flip * _BYTES for word in words]
        return [
            self.thread.mask_and_flip(nibbles, 15 * _BYTES, self.flip * _BYTES)
            for word in words
            for nibbles in (word, word >> 4)
        ]

    def read_x(self, stage: Register, first_column: int) -> list[Register]:
        """This thread's bytes of x for a tile of 8 columns, in the order of `read_codes`."""
        thread, tile = self.thread, self.tiles[1]
        token = at_most(thread, self.quad + first_column, tile.rows - 1)
        words = tile.read(thread, stage, token, self.run)
        if self.problem.format.bits == 8:
            return words
        # The first word of codes holds numbers 0, 16, 1 and 17, and the second 8, 24, 9 and 25.
        return [
            thread.permute(words[i], words[i + 4], selector)
            for first in (0, 1)
            for selector in (0x5140, 0x7362)
            for i in (first, first + 2)
        ]

    def sum_step(
        self, top: Sequence[Value], bottom: Sequence[Value], x: Sequence[Register]
    ) -> list[Register]:
        """The exact sums, in float32, of this thread's two rows times its bytes of x."""
        sums = [self.base] * 4
        for i in range(0, len(x), 2):
            a = top[i], bottom[i], top[i + 1], bottom[i + 1]
            sums = self.thread.mma_of_bytes(sums, a, x[i : i + 2])
        return [self.thread.as_float(total) - _BASE for total in sums]

    def add_stage(self, sums: product.Sums, step: Register, stage: Register) -> product.Sums:
        xs = [self.read_x(stage, column) for column in range(0, self.plan.columns, 8)]
        x_sums = [self.sum_step([_BYTES] * len(x), [_BYTES] * len(x), x) for x in xs]
        group = self.group_of_warp()
        added: product.Sums = []
        for first, totals in zip(range(0, self.plan.warp_rows, 16), sums, strict=True):
            rows = first, first + 8
            top, bottom = (self.read_codes(stage, row) for row in rows)
            parameters = [self.read_parameters(step, stage, row, group) for row in rows]
            zeros = [sum(offset, float(self.flip)) for _, *offset in parameters]
            added.append([])
            for total, x, x_sum in zip(totals, xs, x_sums, strict=True):
                parts = self.sum_step(top, bottom, x)
                parts = [parts[i] - x_sum[i % 2] * zeros[i // 2] for i in range(4)]
                added[-1].append([total[i] + parts[i] * parameters[i // 2][0] for i in range(4)])
        return added


def _suits(operands: Product) -> bool:
    is_few = operands.axes.left.sizes(operands.x.shape)[1] <= _MOST_TOKENS
    is_narrow = operands.weight.layout.format.bits == 4
    return isinstance(operands.x, Parts) and is_few and is_narrow and not operands.is_across_rows


def _why_not(operands: Product[Parts]) -> str | None:
    x, weight, axes = operands.x, operands.weight, operands.axes
    length, group = axes.right.sizes(weight.shape)[2], run_block(weight, axes.right)[1]
    if x.offset is not None or run_block(x, axes.left)[1] < length:
        return "the activations have an offset, or groups within a token"
    if group < length and group % planning.STEP:
        return f"groups of {group} are not a multiple of {planning.STEP}"
    return entry.KERNEL.why_not(operands)


def takes(operands: Product) -> bool:
    """Whether `Block` can multiply these operands. It serves 8 bits only in a shared launch."""
    x, fmt = operands.x, operands.weight.layout.format
    has_bytes = isinstance(x, Parts) and x.layout.format.name in KERNEL.activations
    return has_bytes and fmt.kind == "integer" and fmt.bits in (4, 8) and not _why_not(operands)


def _product(operands: Product[Parts], interpret: bool) -> jax.Array:
    x, weight, axes = operands.x, operands.weight, operands.axes
    groups_first = decoding.groups_come_first(axes.right)
    one = functools.partial(_multiply, groups_first, operands.dtype, interpret)
    y = batching.over_batch(one, rows_of(x, axes.left), weight_only.weight_of(weight, axes.right))
    return axes.unflatten(y, x.shape, weight.shape)


def _multiply(
    groups_first: bool, dtype: np.dtype, interpret: bool, x: Rows, weight: weight_only.Weight
) -> jax.Array:
    if len(x.packed) > _MOST_TOKENS:  # `vmap` has folded more tokens in.
        return entry.multiply(groups_first, dtype, interpret, x, weight)
    rows, factor = weight
    problem = entry.problem_of(len(x.packed), np.dtype(jnp.int8), rows, groups_first)
    parameters = codes.parameters_of(entry.in_powers_of_two(rows), groups_first)
    [token_scale] = codes.parameters_of(x, groups_first=False)
    arrays = x.packed, rows.packed, parameters, factor, token_scale, None
    return product.multiply(Block, problem, planning.plan(problem), dtype, interpret, *arrays)


KERNEL = ProductKernel(
    name="portable integer kernel",
    generations=entry.KERNEL.generations,
    formats=("int4", "uint4"),
    activations=("int8",),
    rules=(
        f"M at most {_MOST_TOKENS}, with one scale a token and no offset; K a multiple of "
        f"{codes.RUN}, whole or in groups of a multiple of {planning.STEP}"
    ),
    suits=_suits,
    why_not=_why_not,
    multiply=_product,
)
