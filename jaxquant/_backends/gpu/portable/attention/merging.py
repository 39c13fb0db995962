"""Merging the sums of a softmax that were taken over separate parts of a sequence."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxquant._backends.gpu.portable import emulation, ptx
from jaxquant._backends.gpu.portable.thread import (
    WARP,
    Buffer,
    Register,
    Thread,
    Value,
    at_least,
    at_most,
)

# The peak of a part without keys. It is finite, so that the difference of two such peaks is.
NO_PEAK = -3e38
_LOADED_AT_ONCE = 33


class Partial(NamedTuple):
    """One row's sums over some of the keys, each of which has the weight `2 ** (score - peak)`.

    Attributes:
        total: the sum of the weights.
        sums: the weighted sums of some elements of the values.
    """

    peak: Register
    total: Register
    sums: list[Register]


def merged(thread: Thread, parts: Sequence[Partial]) -> Partial:
    peak = functools.reduce(functools.partial(at_least, thread), (part.peak for part in parts))
    factors = [thread.exp2(part.peak - peak) for part in parts]

    def weighted(terms: Sequence[Register]) -> Register:
        return functools.reduce(operator.add, map(operator.mul, terms, factors))

    total, *sums = map(weighted, zip(*([part.total, *part.sums] for part in parts), strict=True))
    return Partial(peak, total, sums)


def store_mean(
    thread: Thread, y: Buffer, index: Register, total: Register, weighted: Register, active: Value
) -> None:
    """Write an element of the result, which is zero if its row saw no key."""
    mean, size = (
        thread.select(total != 0.0, thread.quotient(weighted, total), 0.0),
        y.dtype.itemsize,
    )
    word = mean if size == 4 else thread.to_pair(mean, y.dtype)
    thread.store(y, index * size, size, [word], active)


def merge(dtype: np.dtype, interpret: bool, sums: jax.Array, weights: jax.Array) -> jax.Array:
    """Finish `sums` (parts, rows, depth), whose peaks and totals are `weights` (parts, rows, 2)."""
    _, rows, depth = sums.shape
    result = jax.ShapeDtypeStruct((rows, depth), dtype)
    blocks = math.ceil(rows * depth / (4 * WARP))
    launch = (emulation if interpret else ptx).launch
    return launch(_merge_element, "attention_merge", result, blocks, 4, 16)(sums, weights)


def _merge_element(thread: Thread, sums: Buffer, weights: Buffer, y: Buffer) -> None:
    parts, rows, depth = sums.shape
    own = thread.block * (4 * WARP) + thread.index
    element = at_most(thread, own, rows * depth - 1)
    rounds = math.ceil(parts / _LOADED_AT_ONCE)
    count = math.ceil(parts / rounds)

    def load(part: Register) -> Partial:
        row = at_most(thread, part, parts - 1) * rows
        [weighted] = thread.load(sums, 4 * (row * depth + element), 4)
        words = weighted, *thread.load(weights, 8 * (row + element // depth), 8)
        weighted, peak, total = map(thread.as_float, words)
        return Partial(thread.select(part < parts, peak, -np.inf), total, [weighted])

    def add_round(i: Register, earlier: Partial) -> Partial:
        return merged(thread, [earlier, *(load(i * count + j) for j in range(count))])

    zero = thread.as_float(own * 0)
    whole = thread.loop(rounds, add_round, Partial(zero + NO_PEAK, zero, [zero]))
    store_mean(thread, y, element, whole.total, whole.sums[0], own == element)
