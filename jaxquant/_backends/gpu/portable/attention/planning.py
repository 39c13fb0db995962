"""How the attention kernel divides a cache among blocks and warps, and its shared memory."""

import dataclasses
import functools
import math

import numpy as np

from jaxquant._backends.attention import Window
from jaxquant._backends.gpu.device import Card
from jaxquant._backends.gpu.portable.thread import WARP, Register
from jaxquant._backends.gpu.portable.tiles import LINE, Tile
from jaxquant._core import packing
from jaxquant._core.formats import Format

KEYS = 16  # A warp takes this many keys in a step.
ROWS = 8  # A tile of sums has this many rows, each of which is one head of one query.
# Up to this many steps of a block take less time than the launch that would merge several blocks.
_UNSPLIT_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Codes:
    """The format of the keys or of the values, and how many codes of a head share a scale."""

    format: Format
    group: int

    @property
    def group_bytes(self) -> int:
        return self.group * self.format.bits // 8

    def element(self, byte: Register, code: Register = 0) -> Register:
        """The place within a head of one of the codes in the 16 bits that begin at `byte`."""
        if self.format.bits == 8:
            return byte + code
        return byte // 16 * packing.SPAN + byte % 16 // 2 + 8 * code


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes and settings of an `Attention`. `capacity` is the cache's length."""

    batch: int
    queries: int
    heads: int
    key_heads: int
    capacity: int
    depth: int
    keys: Codes
    values: Codes
    dtype: np.dtype
    scale: float
    window: Window
    rotation: int
    card: Card

    @property
    def sharing(self) -> int:
        """The number of heads that share a key head."""
        return self.heads // self.key_heads

    @property
    def row_tiles(self) -> int:
        """The tiles of rows in a block. A thread has registers for two only if heads are short."""
        return 2 if self.queries * self.sharing > ROWS and self.depth <= 128 else 1

    @property
    def row_blocks(self) -> int:
        """The blocks that read the same keys, each for other rows."""
        return math.ceil(self.queries * self.sharing / (ROWS * self.row_tiles))

    @property
    def reach(self) -> int:
        """The most keys that the queries of a sequence see."""
        before, after, at_end = self.window
        before, after = (before, 0) if at_end else (0, after)
        if before is None or after is None:
            return self.capacity
        return min(before + self.queries + after, self.capacity)


class _ValueTile(Tile):
    """A tile of which eight lanes read one row together, and neighbouring lanes every other row."""

    def place(self, row: Register, byte: Register) -> Register:
        swapped = byte ^ (row & 6) * 16 if self.pitch >= LINE else byte
        return swapped + row * self.pitch + self.start


@dataclasses.dataclass(frozen=True)
class Plan:
    """One block's share of a Problem.

    Attributes:
        warps: the warps of a block, which follow each other along the keys.
        stages: the pipeline's depth.
        split: the blocks that each take a part of a sequence. A second launch merges their sums.
    """

    warps: int
    stages: int
    split: int

    def blocks(self, problem: Problem) -> int:
        return problem.batch * self.split * problem.row_blocks * problem.key_heads

    def tiles(self, problem: Problem) -> tuple[Tile, Tile]:
        """The keys and the values of one stage."""
        keys, values, rows = problem.keys, problem.values, KEYS * self.warps
        first = Tile(0, rows, problem.depth * keys.format.bits // 8, keys.group_bytes // 4)
        width = problem.depth * values.format.bits // 8
        return first, _ValueTile(first.end, rows, width, values.group_bytes // 8)

    def shared_bytes(self, problem: Problem) -> int:
        """The warps' sums pass through the same memory as the stages, once those are done with."""
        sums = self.warps * problem.row_tiles * (problem.depth // 16 * WARP * 16 + ROWS * 8)
        return max(self.stages * self.tiles(problem)[1].end, sums)


@functools.cache
def plan(problem: Problem) -> Plan:
    """Fill the card with small blocks, which hide each other's waits."""
    card, unsplit = problem.card, Plan(4, 2, 1)
    blocks, steps = unsplit.blocks(problem), math.ceil(problem.reach / (KEYS * unsplit.warps))
    if steps <= _UNSPLIT_STEPS:
        return unsplit
    # With few sequences, one wave of two blocks for each core leaves least to merge.
    deep = Plan(4, 3, min(2 * card.cores // blocks, steps))
    if deep.split >= 3 and 2 * deep.shared_bytes(problem) < card.shared_bytes:
        return deep
    # Otherwise two waves, of the three blocks that a core has registers for, even out the lengths.
    return dataclasses.replace(unsplit, split=min(max(6 * card.cores // blocks, 1), steps))
