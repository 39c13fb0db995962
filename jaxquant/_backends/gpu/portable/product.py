"""16-bit activations times packed weights, on any tensor core since Ampere's.

A block computes `codes @ x.T` for some rows of codes and some tokens. All of its threads keep a
ring of shared-memory stages full, and then each decodes a run of 32 neighbouring codes from a few
rows. A sum does not mind the order of K, so a thread simply takes the same 32 elements of x.

Four lanes' runs meet in one sum. Where those span several groups, each group gets a column of sums
of its own, in which x is zero for the other groups. Partial sums are added in a fixed order.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable import codes, emulation, ptx
from jaxquant._backends.gpu.portable.codes import PAIRS, RUN
from jaxquant._backends.gpu.portable.planning import STEP, Plan, Problem
from jaxquant._backends.gpu.portable.thread import (
    ADDRESSABLE,
    WARP,
    Buffer,
    Register,
    Thread,
    Value,
    at_most,
    divide,
)

# The four sums that a lane holds of a tensor core's tile, for each tile of 16 rows and 8 columns.
type Sums = list[list[list[Register]]]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def multiply(
    block: type["Block"],
    problem: Problem,
    plan: Plan,
    dtype: np.dtype,
    interpret: bool,
    x: jax.Array,
    packed: jax.Array,
    parameters: list[jax.Array],
    factor: jax.Array | None,
    token_scale: jax.Array | None,
    experts: jax.Array | None,
) -> jax.Array:
    """`x @ weight.T * factor * token_scale`. `parameters` holds the scales and any offsets.

    With `experts`, the weight's arrays are stacks, of which each tile of tokens reads the entry
    that `experts` names. A tile with a negative one reads and writes nothing.
    """
    partial_dtype = dtype if plan.split == 1 else np.dtype(np.float32)
    parts, row_tiles, token_tiles = plan.grid(problem)
    result_bytes = parts * problem.m * problem.n * partial_dtype.itemsize
    if token_tiles > 1 and max(x.size * x.dtype.itemsize, result_bytes) >= ADDRESSABLE:

        def of_tiles(first: int, end: int) -> jax.Array:
            tokens = slice(first * plan.tokens(problem), end * plan.tokens(problem))
            part = dataclasses.replace(problem, m=len(x[tokens]))
            scales = None if token_scale is None else token_scale[tokens]
            named = None if experts is None else experts[first:end]
            arrays = x[tokens], packed, parameters, factor, scales, named
            return multiply(block, part, plan, dtype, interpret, *arrays)

        middle = token_tiles // 2
        return jnp.concatenate([of_tiles(0, middle), of_tiles(middle, token_tiles)])
    if problem.group:
        parameters = list(map(in_whole_words, parameters))
    y = (emulation if interpret else ptx).launch(
        lambda *buffers: block(problem, plan, partial_dtype, *buffers).start(),
        "portable",
        jax.ShapeDtypeStruct((parts, problem.m, problem.n), partial_dtype),
        parts * row_tiles * token_tiles,
        plan.warps,
        plan.shared_bytes(problem),
    )(x, packed, parameters, factor, token_scale, experts)
    return functools.reduce(operator.add, list(y)).astype(dtype)


def in_whole_words(array: jax.Array) -> jax.Array:
    """The smallest copy is of 4 bytes, so rows must be multiples of that."""
    missing = -array.shape[-1] % max(4 // array.dtype.itemsize, 1)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


@dataclasses.dataclass
class Block:
    """The program of one thread of a block. A subclass may multiply a stage in its own way."""

    problem: Problem
    plan: Plan
    dtype: np.dtype
    thread: Thread
    x: Buffer
    packed: Buffer
    parameters: Sequence[Buffer]
    factor: Buffer | None
    token_scale: Buffer | None
    experts: Buffer | None
    y: Buffer

    def start(self) -> None:
        """Find this thread's share of the work, and do it unless its tile has no expert."""
        problem, plan, thread = self.problem, self.plan, self.thread
        _, row_tiles, token_tiles = plan.grid(problem)
        # Blocks that run together read the same codes, which the L2 cache then serves.
        rest, token_tile = divide(thread.block, token_tiles)
        self.part, row_tile = divide(rest, row_tiles)
        self.first_row, self.first_token = row_tile * plan.rows, token_tile * plan.tokens(problem)
        warp, lane = divide(thread.index, WARP)
        row_warp, self.k_warp = divide(warp, plan.k_warps)
        self.quad, self.place_in_quad = divide(lane, 4)
        self.row = row_warp * plan.warp_rows + self.quad
        self.run = 4 * self.k_warp + self.place_in_quad
        self.tiles = plan.tiles(problem)
        if self.experts is None:
            return self.compute()
        [expert] = thread.load(self.experts, 4 * token_tile, 4)

        def with_expert() -> None:
            self.packed, self.parameters, self.factor = (
                thread.entry(self.packed, expert),
                [thread.entry(stack, expert) for stack in self.parameters],
                None if self.factor is None else thread.entry(self.factor, expert),
            )
            self.compute()

        thread.when(expert < 2**31, with_expert)

    def compute(self) -> None:
        problem, plan, thread = self.problem, self.plan, self.thread
        steps, ahead, stage_bytes = plan.steps(problem), plan.stages - 1, self.tiles[-1].end
        first = self.part * steps

        def fetch(step: Register, stage: Register) -> None:
            thread.when(step < steps, lambda: self.fetch(first + step, stage))
            thread.end_batch()

        thread.loop(ahead, lambda step, _: fetch(step, step * stage_bytes), None)
        self.zero = thread.as_float(thread.constant(0))
        self.unit = self.prepare()
        self.tensor_scale = self.factor and codes.load_float(thread, self.factor, 0)
        # These loads wait on memory while the first stages do.
        whole_rows = () if problem.group else range(0, plan.warp_rows, 8)
        self.of_rows = list(map(self.load_row_parameters, whole_rows))
        token_scales = self.load_token_scales()

        def add_step(step: Register, state: tuple[Register, Sums]) -> tuple[Register, Sums]:
            free, sums = state
            stage = thread.select(free < ahead * stage_bytes, free + stage_bytes, 0)
            thread.meet(unfinished=ahead - 1)
            fetch(step + ahead, free)
            return stage, self.add_stage(sums, first + step, stage)

        zeros = [[[self.zero] * 4] * (plan.columns // 8)] * (plan.warp_rows // 16)
        state = thread.block * 0 + ahead * stage_bytes, zeros
        _, sums = thread.loop(steps, add_step, state)
        thread.meet()
        self.share(sums, token_scales)
        thread.meet()
        self.store_result()

    def prepare(self) -> float:
        """Set up the constants of `add_stage`, and return what a 1 comes out as in its sums."""
        problem = self.problem
        needs_headroom = problem.x_dtype == jnp.bfloat16 and not problem.scales_weights
        headroom = decoding.headroom_for(problem.format, STEP) if needs_headroom else 0
        self.decoder = codes.Decoder(self.thread, problem.format, problem.x_dtype, headroom)
        return 1 if problem.scales_weights else self.decoder.unit

    def fetch(self, step: Register, stage: Register) -> None:
        """Start to copy the tiles of a step along K to the stage that begins at byte `stage`."""
        problem, plan = self.problem, self.plan
        code_tile, x_tile, *parameter_tiles = self.tiles
        whole_rows, whole_tokens = problem.n % plan.rows == 0, problem.m % x_tile.rows == 0
        whole_k = problem.k % (plan.tile_k * plan.split) == 0
        copies = [
            (
                code_tile,
                self.packed,
                (self.first_row, step * code_tile.width),
                (whole_rows, whole_k),
            ),
            (x_tile, self.x, (self.first_token, step * x_tile.width), (whole_tokens, whole_k)),
        ]
        for tile, source, length in zip(
            parameter_tiles, self.parameters, problem.groups, strict=False
        ):
            group, size = self.first_group(step, length), source.dtype.itemsize
            if problem.groups_first:
                copies.append((tile, source, (group, self.first_row * size), (whole_k, whole_rows)))
            else:
                corner = self.first_row, group * size // 4 * 4
                copies.append((tile, source, corner, (whole_rows, whole_k)))
        for tile, source, corner, is_whole in copies:
            tile.fetch(self.thread, WARP * plan.warps, source, corner, stage, is_whole)

    def first_group(self, step: Register, length: int) -> Register:
        """The group of `length` codes in which a stage begins."""
        return step * self.plan.tile_k // length

    def group_of_warp(self) -> Register:
        """The group within a stage in which this warp's step begins."""
        return self.k_warp * STEP // (self.problem.group or STEP)

    def with_factor(self, scale: Register, *offset: Register) -> list[Register]:
        """A group's float32 parameters, with the factor on all scales multiplied in."""
        return [scale if self.tensor_scale is None else scale * self.tensor_scale, *offset]

    def load_row_parameters(self, row: int) -> list[Register]:
        """The parameters of the whole row that lies `row` rows below this thread's first."""
        index = at_most(self.thread, self.first_row + self.row + row, self.problem.n - 1)
        return self.with_factor(*(codes.load_float(self.thread, p, index) for p in self.parameters))

    def load_token_scales(self) -> list[Register]:
        """The scale of the token in each of the columns that this thread has sums of, if any."""
        if self.token_scale is None:
            return []
        scales = []
        for first in range(0, self.plan.columns, 8):
            for column in (first, first + 1):
                token = (2 * self.place_in_quad + column) // self.problem.phases
                token = at_most(self.thread, self.first_token + token, self.problem.m - 1)
                scales.append(codes.load_float(self.thread, self.token_scale, token))
        return scales

    def read_parameters(
        self, step: Register, stage: Register, row: int, group: Register
    ) -> list[Register]:
        """The parameters of a group within a stage, `row` rows below this thread's first row."""
        if self.problem.group is None:
            return self.of_rows[row // 8]
        values = (
            codes.to_float32(self.thread, self.read_word(i, step, stage, row, group), dtype)
            for i, dtype in enumerate(self.problem.parameters)
        )
        return self.with_factor(*values)

    def read_groups(
        self, step: Register, stage: Register, row: int, groups: Iterable[Register]
    ) -> list[list[Register]]:
        """`read_parameters` for groups of this warp's step. Two levels are multiplied out."""
        problem, thread, dtypes = self.problem, self.thread, self.problem.parameters
        if problem.super_group is None:
            return [self.read_parameters(step, stage, row, group) for group in groups]
        first_factor = problem.groups.index(problem.super_group)
        super_group = self.k_warp * STEP // problem.super_group
        factors = [
            codes.to_float32(thread, self.read_word(i, step, stage, row, super_group), dtypes[i])
            for i in range(first_factor, len(dtypes))
        ]

        def of_group(group: Register) -> list[Register]:
            words = [self.read_word(i, step, stage, row, group) for i in range(first_factor)]
            if len(words) < len(factors):
                words = [words[0] & 15, words[0] >> 4]
            pairs = zip(words, (dtypes[0], dtypes[first_factor - 1]), factors, strict=False)
            return [codes.to_float32(thread, word, dtype) * factor for word, dtype, factor in pairs]

        return list(map(of_group, groups))

    def read_word(
        self, parameter: int, step: Register, stage: Register, row: int, group: Register
    ) -> Register:
        """The bits of one of the parameters, for a group of that parameter's own length."""
        problem, tile = self.problem, self.tiles[2 + parameter]
        size = problem.parameters[parameter].itemsize
        if problem.groups_first:
            at = tile.place(group, (self.row + row) * size) + stage
        else:
            # A tile of fewer than 4 bytes a row was copied with its neighbours.
            skipped = self.first_group(step, problem.groups[parameter]) * size & 3
            at = tile.place(self.row, group * size) + skipped + stage + row * tile.pitch
        return self.thread.load_shared(at, size)[0]

    def read_x(self, stage: Register, first_column: int) -> list[Register]:
        """This thread's pairs of x for a tile of 8 columns."""
        tile, phases = self.tiles[1], self.problem.phases
        token, phase = divide(self.quad + first_column, phases)
        pairs = tile.read(self.thread, stage, at_most(self.thread, token, tile.rows - 1), self.run)
        if phases == 1:
            return pairs
        starts = (self.place_in_quad * RUN + start for start in (0, RUN // 2))
        counts = [start // (STEP // phases) == phase for start in starts]
        return [self.thread.select(counts[2 * i // PAIRS], pair, 0) for i, pair in enumerate(pairs)]

    def add_products(
        self,
        sums: Sequence[Register],
        top: Sequence[Value],
        bottom: Sequence[Value],
        x: Sequence[Register],
    ) -> list[Register]:
        """`sums`, plus this thread's two rows of pairs times its pairs of x."""
        for i in range(0, PAIRS, 2):
            a = top[i], bottom[i], top[i + 1], bottom[i + 1]
            sums = self.thread.mma(sums, a, x[i : i + 2], self.problem.x_dtype)
        return list(sums)

    def add_stage(self, sums: Sums, step: Register, stage: Register) -> Sums:
        """`sums`, plus this warp's products in the stage that begins at byte `stage`."""
        problem, decoder, tile = self.problem, self.decoder, self.tiles[0]
        xs = [self.read_x(stage, column) for column in range(0, self.plan.columns, 8)]

        def words(row: int) -> list[Register]:
            return tile.read(self.thread, stage, self.row, self.run, below=row)

        def scaled_weights(row: int) -> list[Register]:
            group = problem.group or STEP
            groups = [(self.run * RUN + i) // group for i in range(0, RUN, group)]
            parameters = self.read_groups(step, stage, row, groups)
            if problem.has_minimums:
                return decoder.less_minimums(words(row), parameters)
            return decoder.scaled(words(row), parameters, problem.parameters[-1].kind in "iu")

        def parameters_of_sums(row: int) -> list[list[Register]]:
            """The parameters for this thread's two columns, which are the same in every tile."""
            columns = (2 * self.place_in_quad + i for i in range(min(problem.phases, 2)))
            groups = (self.group_of_warp() + (c & problem.phases - 1) for c in columns)
            return (self.read_groups(step, stage, row, groups) * 2)[:2]

        # An offset comes off a whole sum, times the sum of x, so that it need not fit in 16 bits.
        x_sums: list[list[Register]] = []
        has_offsets = len(problem.parameters) == 2 and problem.super_group is None
        if (has_offsets or problem.has_minimums) and not problem.scales_weights:
            ones = [codes.pair_of(decoder.unit, decoder.unit, problem.x_dtype)] * PAIRS
            x_sums = [self.add_products([self.zero] * 4, ones, ones, x) for x in xs]
        added: Sums = []
        for row, totals in zip(range(0, self.plan.warp_rows, 16), sums, strict=True):
            if problem.scales_weights:
                top, bottom = scaled_weights(row), scaled_weights(row + 8)
                added.append(
                    [self.add_products(t, top, bottom, x) for t, x in zip(totals, xs, strict=True)]
                )
                continue
            top, bottom = decoder.decode(words(row)), decoder.decode(words(row + 8))
            parameters = parameters_of_sums(row) + parameters_of_sums(row + 8)
            added.append([])
            for i, x in enumerate(xs):
                parts = self.add_products([self.zero] * 4, top, bottom, x)
                total = totals[i]
                if x_sums:
                    lower = [parameters[j][1] * x_sums[i][j % 2] for j in range(4)]
                    if has_offsets:
                        parts = list(map(operator.sub, parts, lower))
                    else:
                        total = list(map(operator.sub, total, lower))
                added[-1].append([total[j] + parts[j] * parameters[j][0] for j in range(4)])
        return added

    def share(self, sums: Sums, token_scales: Sequence[Register]) -> None:
        """Write this thread's sums to shared memory, as (warps along K, columns, rows)."""
        plan = self.plan
        column = self.k_warp * plan.columns + 2 * self.place_in_quad
        at = column * plan.sums_pitch + 4 * self.row
        for row_tile, column_tile, i in np.ndindex(len(sums), len(sums[0]), 4):
            total = sums[row_tile][column_tile][i]
            if self.unit != 1:
                total = total * (1 / self.unit)
            if token_scales:
                total = total * token_scales[2 * column_tile + i % 2]
            columns, rows = 8 * column_tile + i % 2, 16 * row_tile + 8 * (i // 2)
            self.thread.store_shared(at + (columns * plan.sums_pitch + 4 * rows), [total])

    def store_result(self) -> None:
        """Add up the warps and the phases of each element, and write it."""
        problem, plan, thread = self.problem, self.plan, self.thread
        threads, tokens, size = WARP * plan.warps, plan.tokens(problem), self.dtype.itemsize

        def store_element(i: Register, _: None) -> None:
            token, row = divide(i * threads + thread.index, plan.rows)
            at = at_most(thread, token, tokens - 1) * (problem.phases * plan.sums_pitch) + 4 * row
            terms = [
                thread.load_shared(at + (warp * plan.columns + phase) * plan.sums_pitch, 4)[0]
                for warp, phase in np.ndindex(plan.k_warps, problem.phases)
            ]
            total = functools.reduce(operator.add, (thread.as_float(t) for t in terms))
            active = (token < tokens) & (token + self.first_token < problem.m)
            active &= row + self.first_row < problem.n
            element = (self.part * problem.m + self.first_token + token) * problem.n
            word = total if size == 4 else thread.to_pair(total, self.dtype)
            thread.store(self.y, (element + self.first_row + row) * size, size, [word], active)

        thread.loop(math.ceil(tokens * plan.rows / threads), store_element, None)
