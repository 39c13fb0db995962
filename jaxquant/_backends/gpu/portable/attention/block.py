"""The program of a block, which attends to a part of one sequence with the rows of one key head.

All threads keep a ring of shared-memory stages full, and each warp takes 16 of a stage's tokens. It
multiplies `queries @ keys.T` on bare codes, and scales the scores afterwards. The tensor core
leaves those just where `values.T @ weights.T` needs them, and the values' scales go into the
weights. Each warp keeps a softmax of its own, and the block merges them at the end.

Everything enters the tensor core as bfloat16, which holds the codes. A number that needs more bits
enters as two terms: its rounding, and what that rounding lost.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxquant._backends.gpu.portable import codes, rotation
from jaxquant._backends.gpu.portable.attention import merging
from jaxquant._backends.gpu.portable.attention.cache import BFLOAT16, Parameters, Reader
from jaxquant._backends.gpu.portable.attention.merging import Partial
from jaxquant._backends.gpu.portable.attention.planning import KEYS, ROWS, Plan, Problem
from jaxquant._backends.gpu.portable.thread import (
    WARP,
    Buffer,
    Register,
    Thread,
    Value,
    at_least,
    at_most,
    divide,
)


class _Softmax(NamedTuple):
    """A thread's share of the sums of one tile of rows.

    `peak` and `total` belong to the row of the thread's quad, and `total` counts only the thread's
    own tokens. `sums` has the tensor core's four sums for each 16 elements of the values.
    """

    peak: Register
    total: Register
    sums: list[list[Register]]


type _State = tuple[Register, list[Parameters], list[_Softmax]]


@dataclasses.dataclass
class Block:
    """The program of one thread. `y` is the result, or the arrays that `merging.merge` takes."""

    problem: Problem
    plan: Plan
    thread: Thread
    query: Buffer
    key_arrays: Sequence[Buffer]
    value_arrays: Sequence[Buffer]
    layer: Buffer | None
    query_lengths: Buffer | None
    key_lengths: Buffer | None
    y: Sequence[Buffer]

    def start(self) -> None:
        """Find this block's share of the work, and do it."""
        problem, plan, thread = self.problem, self.plan, self.thread
        # Blocks that run together read neighbouring heads, which lie together in memory.
        rest, self.head = divide(thread.block, problem.key_heads)
        rest, row_block = divide(rest, problem.row_blocks)
        self.sequence, self.part = divide(rest, plan.split)
        self.first_row = row_block * (ROWS * problem.row_tiles)
        self.warp, self.lane = divide(thread.index, WARP)
        self.quad, self.place_in_quad = divide(self.lane, 4)
        self.zero = thread.as_float(thread.constant(0))
        self.query_length = self.length(self.query_lengths, problem.queries)
        self.key_length = self.length(self.key_lengths, problem.capacity)

        # The parts divide the keys that are seen, and not the cache's capacity.
        first, end = self.seen_by(0)[0], self.seen_by(problem.queries - 1)[1]
        share = (self.minus(end, first) + (plan.split * KEYS - 1)) // (plan.split * KEYS) * KEYS
        self.first = first + self.part * share
        self.end = at_most(thread, self.first + share, end)
        key_tile, value_tile = plan.tiles(problem)
        if self.layer is not None:
            [layer] = thread.load(self.layer, 0, 4)
            self.key_arrays = [thread.entry(stack, layer) for stack in self.key_arrays]
            self.value_arrays = [thread.entry(stack, layer) for stack in self.value_arrays]
        place = self.sequence, self.head, self.end
        self.keys = Reader(thread, problem.keys, key_tile, self.key_arrays, *place)
        self.values = Reader(thread, problem.values, value_tile, self.value_arrays, *place)
        softmaxes = self.run_pipeline()
        thread.meet(unfinished=0)
        self.share(softmaxes)
        thread.meet()
        self.store_result()

    def length(self, lengths: Buffer | None, most: int) -> Register:
        """This sequence's entry of `lengths`, clipped to lie between 0 and `most`."""
        if lengths is None:
            return self.thread.block * 0 + most
        [length] = self.thread.load(lengths, 4 * self.sequence, 4)
        return at_most(self.thread, self.thread.select(length < 2**31, length, 0), most)

    def minus(self, a: Register, b: Value) -> Register:
        """`a - b`, or 0 where that would be negative."""
        return self.thread.select(a > b, a - b, 0)

    def seen_by(self, query: Value) -> tuple[Register, Register]:
        """The first key that a query sees, and the one after the last."""
        before, after, at_end = self.problem.window
        first, end = self.thread.block * 0, self.key_length
        position, lag = (end + query, self.query_length) if at_end else (first + query, 0)
        if before is not None:
            first = self.minus(position, lag + before)
        if after is not None:
            end = at_most(self.thread, self.minus(position + (after + 1), lag), end)
        return first, end

    def place_of(self, row: Register) -> Register:
        """The index of one of this key head's rows among all (batch, queries, heads)."""
        problem = self.problem
        query, head = divide(row, problem.sharing)
        query = self.sequence * problem.queries + at_most(self.thread, query, problem.queries - 1)
        return query * problem.heads + self.head * problem.sharing + head

    def run_pipeline(self) -> list[_Softmax]:
        problem, plan, thread = self.problem, self.plan, self.thread
        readers, tokens, ahead = (self.keys, self.values), KEYS * plan.warps, plan.stages - 1
        steps = (self.minus(self.end, self.first) + (tokens - 1)) // tokens
        stage_bytes = self.values.tile.end

        def fetch(step: Register, stage: Register) -> None:
            def both() -> None:
                for reader in readers:
                    reader.fetch(self.first + step * tokens, stage)

            thread.when(step < steps, both)
            thread.end_batch()

        thread.loop(ahead, lambda step, _: fetch(step, step * stage_bytes), None)
        # These loads wait on memory while the first stages do.
        loaded = [reader.load_parameters(self.first) for reader in readers]
        rows = [self.first_row + self.quad + ROWS * i for i in range(problem.row_tiles)]
        self.queries = list(map(self.load_query, rows))
        self.ranges = list(map(self.range_of, rows))

        def add_step(step: Register, state: _State) -> _State:
            free, loaded, softmaxes = state
            stage = thread.select(free < ahead * stage_bytes, free + stage_bytes, 0)
            first = self.first + step * tokens
            thread.meet(unfinished=ahead - 1)
            fetch(step + ahead, free)
            of_keys, of_values = (r.as_floats(own) for r, own in zip(readers, loaded, strict=True))
            loaded = [reader.load_parameters(first + tokens) for reader in readers]
            scores = self.scores(stage, of_keys)
            return stage, loaded, self.add_values(softmaxes, scores, first, stage, of_values)

        sums = [[self.zero] * 4] * (problem.depth // 16)
        empty = [_Softmax(self.zero + merging.NO_PEAK, self.zero, sums)] * problem.row_tiles
        state = thread.block * 0 + ahead * stage_bytes, loaded, empty
        return thread.loop(steps, add_step, state)[2]

    def range_of(self, row: Register) -> tuple[Register, Register]:
        """The first key that a row sees, and how many it sees from there on within this part."""
        query = row // self.problem.sharing
        first, end = self.seen_by(query)
        end = self.thread.select(query < self.query_length, at_most(self.thread, end, self.end), 0)
        return first, self.minus(end, first)

    def as_terms(self, low: Register, high: Register, count: int) -> list[Register]:
        """One or two pairs of bfloat16, whose sum is a pair of float32."""
        thread = self.thread
        rounded = thread.to_pair(low, BFLOAT16, high)
        if count == 1:
            return [rounded]
        kept = thread.as_float(rounded << 16), thread.as_float(rounded & 0xFFFF0000)
        return [rounded, thread.to_pair(low - kept[0], BFLOAT16, high - kept[1])]

    def load_query(self, row: Register) -> list[Sequence[Register]]:
        """The terms of a row, each as the pairs that meet this lane's `key_pairs`."""
        problem, thread, keys = self.problem, self.thread, self.keys
        size = problem.dtype.itemsize

        def first_of_lane(lane: Register) -> Register:
            return problem.keys.element(lane * keys.tile.run)

        start = self.place_of(row) * problem.depth + first_of_lane(self.place_in_quad)
        elements = [element for group in range(keys.groups) for element in keys.key_elements(group)]
        values = {}
        for element in elements:
            words = thread.load(self.query, (start + element) * size, 2 * size)
            for i, word in enumerate(words if size == 4 else (words[0] & 0xFFFF, words[0] >> 16)):
                values[element + i] = codes.to_float32(thread, word, problem.dtype)
        values = rotation.rotated(thread, values, problem.rotation, 4, first_of_lane)
        count = 1 if problem.dtype == BFLOAT16 and problem.rotation == 1 else 2
        pairs = [self.as_terms(values[i], values[i + 1], count) for i in elements]
        return list(zip(*pairs, strict=True))

    @property
    def tokens(self) -> list[Register]:
        """The four of a warp's tokens that this lane has scores of."""
        return [2 * self.place_in_quad + i for i in (0, 1, 8, 9)]

    def scores(self, stage: Register, parameters: Parameters) -> list[list[Register]]:
        """For each tile of rows, the scores of this lane's `tokens`, as powers of two."""
        problem, keys = self.problem, self.keys
        factor = problem.scale * math.log2(math.e) / keys.decoder.unit / problem.rotation**0.5
        terms = [term for query in self.queries for term in query]
        per_tile, per_group = len(terms) // problem.row_tiles, problem.keys.group // 8
        scores = [[self.zero] * 4 for _ in self.queries]
        for group, half in np.ndindex(keys.groups, 2):
            pairs = keys.key_pairs(stage, parameters, 8 * half, group)
            own = [term[group * per_group : (group + 1) * per_group] for term in terms]
            # The tensor core has rows for two terms at once.
            own += [[0] * per_group] * (len(own) % 2)
            products: list[Register] = []
            for top, bottom in zip(own[::2], own[1::2], strict=True):
                sums = [self.zero] * 4
                for i in range(0, per_group, 2):
                    a = top[i], bottom[i], top[i + 1], bottom[i + 1]
                    sums = self.thread.mma(sums, a, pairs[i : i + 2], BFLOAT16)
                products += sums
            for i in (0, 1):
                scale = keys.scale(parameters, self.tokens[2 * half + i], group) * factor
                for tile, of_tile in enumerate(scores):
                    of_terms = products[i::2][tile * per_tile : (tile + 1) * per_tile]
                    score = functools.reduce(operator.add, of_terms) * scale
                    of_tile[2 * half + i] = of_tile[2 * half + i] + score if group else score
        return scores

    def add_values(
        self,
        softmaxes: Sequence[_Softmax],
        scores: Sequence[Sequence[Register]],
        first: Register,
        stage: Register,
        parameters: Parameters,
    ) -> list[_Softmax]:
        """`softmaxes`, with the tokens of the step that begins at the token `first`."""
        thread, values, tokens = self.thread, self.values, self.tokens
        added, weights, visible = [], [], []
        for softmax, of_tile, (start, count) in zip(softmaxes, scores, self.ranges, strict=True):
            # A token before `start` wraps around to a large number.
            visible.append([token + (first + values.first_row - start) < count for token in tokens])
            shown = [
                thread.select(*each, -np.inf) for each in zip(visible[-1], of_tile, strict=True)
            ]
            new, own = self.reweighted(softmax, shown)
            added.append(new)
            weights.append(own)
        terms, per_group = 1 if self.problem.dtype == BFLOAT16 else 2, values.kind.group // 16
        for group in range(values.groups):
            early, late = (values.value_pairs(stage, parameters, t, group) for t in tokens[::2])
            scales = [values.scale(parameters, token, group) for token in tokens]
            for softmax, own, is_seen in zip(added, weights, visible, strict=True):
                scaled = [thread.select(is_seen[i], own[i] * scales[i], 0.0) for i in range(4)]
                halves = (self.as_terms(scaled[i], scaled[i + 1], terms) for i in (0, 2))
                for b in zip(*halves, strict=True):
                    for i in range(per_group):
                        a = *early[2 * i : 2 * i + 2], *late[2 * i : 2 * i + 2]
                        at = group * per_group + i
                        softmax.sums[at] = thread.mma(softmax.sums[at], a, b, BFLOAT16)
        return added

    def reweighted(
        self, softmax: _Softmax, scores: Sequence[Register]
    ) -> tuple[_Softmax, list[Register]]:
        """`softmax` under a peak that covers `scores`, and their weights, which its total has."""
        thread = self.thread
        peak = functools.reduce(functools.partial(at_least, thread), scores, softmax.peak)
        for partner in (1, 2):
            peak = at_least(thread, peak, thread.shuffle(peak, self.lane ^ partner))
        fading, weights = thread.exp2(softmax.peak - peak), [thread.exp2(s - peak) for s in scores]
        # This lane's sums are of two other rows than its scores.
        of_sums = [thread.shuffle(fading, 4 * (2 * self.place_in_quad + i)) for i in (0, 1)]
        sums = [[value * of_sums[i % 2] for i, value in enumerate(four)] for four in softmax.sums]
        return _Softmax(peak, sum(weights, softmax.total * fading), sums), weights

    def place_of_sums(self, warp: Value, tile: int, piece: Value) -> Register:
        """Where a warp's lane with this lane's number shares one piece of four of its sums."""
        pieces = self.problem.depth // 16
        return (((warp * self.problem.row_tiles + tile) * pieces + piece) * WARP + self.lane) * 16

    def place_of_peak(self, warp: Value, tile: int, row: Register) -> Register:
        """Where a warp shares the peak and the total of a row, after all sums."""
        problem = self.problem
        start = self.plan.warps * problem.row_tiles * problem.depth * WARP
        return (row + (warp * problem.row_tiles + tile) * ROWS) * 8 + start

    def share(self, softmaxes: Sequence[_Softmax]) -> None:
        """Write this thread's sums to shared memory."""
        thread = self.thread
        for tile, (peak, total, sums) in enumerate(softmaxes):
            for partner in (1, 2):
                total = total + thread.shuffle(total, self.lane ^ partner)
            thread.store_shared(self.place_of_peak(self.warp, tile, self.quad), [peak, total])
            for piece, four in enumerate(sums):
                thread.store_shared(self.place_of_sums(self.warp, tile, piece), four)

    def store_result(self) -> None:
        """Merge the warps' sums, of which each warp takes some pieces, and write them."""
        thread, warps, pieces = self.thread, self.plan.warps, self.problem.depth // 16

        def read(at: Register) -> list[Register]:
            return [thread.as_float(word) for word in thread.load_shared(at, 16)]

        def store_piece(i: Register, _: None) -> None:
            own = i * warps + self.warp
            piece, row = at_most(thread, own, pieces - 1), 2 * self.place_in_quad
            for tile in range(self.problem.row_tiles):
                sums = [read(self.place_of_sums(warp, tile, piece)) for warp in range(warps)]
                peaks = [read(self.place_of_peak(warp, tile, row)) for warp in range(warps)]
                for j in (0, 1):
                    both = zip(peaks, sums, strict=True)
                    parts = [Partial(p[2 * j], p[2 * j + 1], four[j::2]) for p, four in both]
                    at = self.first_row + row + (ROWS * tile + j)
                    self.store_row(at, piece, merging.merged(thread, parts), own < pieces)

        thread.loop(math.ceil(pieces / warps), store_piece, None)

    def store_row(self, row: Register, piece: Register, merged: Partial, active: Register) -> None:
        """Write the two elements that this lane has of a row and a piece."""
        problem, thread = self.problem, self.thread
        active = active & (row < problem.queries * problem.sharing)
        place = self.part * (problem.batch * problem.queries * problem.heads) + self.place_of(row)
        for i, weighted in enumerate(merged.sums):
            index = place * problem.depth + self.values.value_element(2 * piece + i)
            weighted = weighted * (1 / self.values.decoder.unit)
            if self.plan.split == 1:
                merging.store_mean(thread, self.y[0], index, merged.total, weighted, active)
            else:
                thread.store(self.y[0], 4 * index, 4, [weighted], active)
        if self.plan.split > 1:
            active = active & (piece == 0) & (self.quad == 0)
            thread.store(self.y[1], 8 * place, 8, [merged.peak, merged.total], active)
