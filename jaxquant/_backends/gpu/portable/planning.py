"""How the portable kernel divides a product among blocks and warps, and its shared memory."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from jaxquant._backends.gpu.device import Card
from jaxquant._backends.gpu.portable.codes import RUN
from jaxquant._backends.gpu.portable.tiles import Tile
from jaxquant._core.formats import Format

# The codes of a row that a warp multiplies in one step: a run for each of four neighbouring lanes.
STEP = 4 * RUN
# A thread has registers for this many columns, and a multiprocessor for this many such warps.
MOST_COLUMNS, _MOST_WARPS = 32, 16
_RESERVED_BYTES = 1024  # The driver takes this much shared memory for each block.


@dataclasses.dataclass(frozen=True)
class Problem:
    """x (m, k) times the transpose of codes (n, k).

    Attributes:
        group: the codes that share a scale, a power of two. None is a whole row.
        parameters: the dtypes of the scales and of any offsets, or of the arrays of `Levels`.
        groups_first: whether those lie as (groups, n), and not as (n, groups).
        launches: the number of such products that share the card, as experts do.
        super_group: the codes that share a factor, if the parameters are those of two levels.
    """

    m: int
    n: int
    k: int
    format: Format
    group: int | None
    parameters: tuple[np.dtype, ...]
    groups_first: bool
    x_dtype: np.dtype
    card: Card
    launches: int = 1
    super_group: int | None = None

    @property
    def has_minimums(self) -> bool:
        """Whether a group's second number comes off its scaled codes, and so is no offset."""
        return self.super_group is not None and len(self.parameters) > 2

    @property
    def groups(self) -> list[int]:
        """The codes that share an entry of each of the parameters. Two levels end in factors."""
        factors = [self.super_group] * (1 + self.has_minimums) if self.super_group else []
        return [self.group or STEP] * (len(self.parameters) - len(factors)) + factors

    @property
    def groups_in_step(self) -> int:
        return math.ceil(STEP / (self.group or STEP))

    @property
    def scales_weights(self) -> bool:
        """Whether codes are scaled before they are multiplied, which only bfloat16 has range for.

        Otherwise the sums of each step are scaled, which takes more columns for short groups.
        """
        groups = self.groups_in_step
        return self.x_dtype.name == "bfloat16" and groups > 1 and self.m * groups > 8

    @property
    def phases(self) -> int:
        """The tensor core's columns for each token, which sum one group of a step each."""
        return 1 if self.scales_weights else self.groups_in_step


@dataclasses.dataclass(frozen=True)
class Plan:
    """One block's share of a Problem.

    Attributes:
        columns: the columns of sums in a block, a multiple of 8.
        warp_rows: the rows of codes that one warp multiplies, a multiple of 16.
        row_warps: the warps that lie side by side, with rows of their own.
        k_warps: the warps that follow each other along K.
        stages: the pipeline's depth.
        split: the blocks that each take a part of K. XLA adds up their results.
    """

    columns: int
    warp_rows: int
    row_warps: int
    k_warps: int
    stages: int
    split: int = 1

    @property
    def rows(self) -> int:
        return self.warp_rows * self.row_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.k_warps

    @property
    def tile_k(self) -> int:
        return STEP * self.k_warps

    @property
    def sums_pitch(self) -> int:
        """The bytes between two columns of sums in shared memory."""
        return 4 * (self.rows + 4)

    def tokens(self, problem: Problem) -> int:
        return min(self.columns // problem.phases, problem.m)

    def steps(self, problem: Problem) -> int:
        return math.ceil(problem.k / (self.tile_k * self.split))

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        """The parts of K, the tiles of rows, and the tiles of tokens."""
        return self.split, -(-problem.n // self.rows), -(-problem.m // self.tokens(problem))

    def tiles(self, problem: Problem) -> list[Tile]:
        """The tiles of one stage: the codes, x, and any scales and offsets that change along K."""
        bits = problem.format.bits
        codes = Tile(0, self.rows, self.tile_k * bits // 8, RUN * bits // 8)
        size = problem.x_dtype.itemsize
        tiles = [codes, Tile(codes.end, self.tokens(problem), size * self.tile_k, size * RUN)]
        for dtype, group in (
            zip(problem.parameters, problem.groups, strict=True) if problem.group else ()
        ):
            groups = math.ceil(self.tile_k / group)
            rows, columns = (groups, self.rows) if problem.groups_first else (self.rows, groups)
            width = max(columns * dtype.itemsize, 4)
            tiles.append(Tile(tiles[-1].end, rows, width, 8 if problem.groups_first else 4))
        return tiles

    def shared_bytes(self, problem: Problem) -> int:
        """The sums pass through the same memory as the stages, once those are done with."""
        sums = self.k_warps * self.columns * self.sums_pitch
        return max(self.stages * self.tiles(problem)[-1].end, sums)


@functools.cache
def plan(problem: Problem) -> Plan:
    """The candidate with the least estimated time."""
    return min(candidates(problem), key=lambda candidate: _cycles(problem, candidate))


def candidates(problem: Problem) -> list[Plan]:
    """Every plan worth considering that fits in the registers and in shared memory."""
    needed = problem.m * problem.phases
    columns = 8 * math.ceil(needed / math.ceil(needed / MOST_COLUMNS) / 8)
    sizes = itertools.product((32, 16), (1, 2, 4, 8), (1, 2, 4, 8, 16), (3, 4, 2), (1, 2, 4))
    return [
        plan
        for plan in (Plan(columns, *size) for size in sizes)
        if plan.warps in range(4, _MOST_WARPS + 1, 4)
        and plan.shared_bytes(problem) <= problem.card.shared_bytes
    ]


def _cycles(problem: Problem, plan: Plan) -> float:
    """Estimate the cycles of `plan` on the busiest multiprocessor. The constants fit Hopper."""
    card = problem.card
    blocks = math.ceil(math.prod(plan.grid(problem)) * problem.launches / card.cores)
    room = (card.shared_bytes + _RESERVED_BYTES) // (plan.shared_bytes(problem) + _RESERVED_BYTES)
    together = min(blocks, room, _MOST_WARPS // plan.warps)
    # A warp decodes and multiplies each 16 of its rows, and reads x once for all of them.
    decoding = 100 + 40 * (8 % problem.format.bits > 0) + 40 * problem.scales_weights
    per_warp = plan.warp_rows / 16 * (decoding + 5.5 * plan.columns) + 2.5 * plan.columns + 30
    # Four schedulers run the warps. They idle at a block's barrier, unless other blocks have work.
    computing = per_warp * plan.warps / 4 * (1 + 1 / (plan.warps * together)) * (1 + 0.1 / together)
    stage_bytes = sum(tile.rows * tile.width for tile in plan.tiles(problem))
    # A shallow pipeline leaves the memory's latency bare.
    waiting = (1000 + stage_bytes / 35) / ((plan.stages - 1) * together)
    working = blocks * plan.steps(problem) * max(computing + stage_bytes / 130, waiting)
    weight_bytes = problem.launches * problem.n * problem.k * problem.format.bits / 8
    reading = weight_bytes / card.bytes_per_cycle
    # Nothing overlaps with a block's last step, and adding up the parts of K takes another launch.
    ending = (250 + computing * together) * math.ceil(blocks / together)
    partial_bytes = 4 * plan.split * problem.launches * problem.m * problem.n
    adding = 2500 + partial_bytes / card.bytes_per_cycle if plan.split > 1 else 0
    return math.cbrt(working**3 + reading**3) + ending + adding
