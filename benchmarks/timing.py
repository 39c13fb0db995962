"""Timing on a GPU by CUPTI, and on a CPU by the clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler

# Four times an H100's L2 cache, so that no call finds its operands there.
_ROTATION_BYTES = 200e6


def gpu_microseconds(fn: Callable[..., Any], *args: Any) -> float:
    """The summed time of every kernel that `fn` launches: the median of 9 rotations."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(args))
    count = min(max(math.ceil(_ROTATION_BYTES / size), 2), 32)
    copies = [jax.device_put(args, may_alias=False) for _ in range(count)]
    call = jax.jit(fn)
    rotation = jax.jit(lambda copies: [call(*copy) for copy in copies])
    _, milliseconds = profiler.Cupti(finalize=False).measure(rotation, iterations=9)(copies)
    return 1e3 * statistics.median(milliseconds) / count


def wall_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """The median time of each call. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) for samples in times]
