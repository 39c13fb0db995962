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


def gpu_timer(fn: Callable[..., Any], *args: Any) -> Callable[..., float]:
    """Compile `fn`. The result measures the microseconds of the kernels that one call launches.

    That is the median of 9 rotations over copies of the operands. Given `longer_than`, it leaves
    out kernels that take no more microseconds than that.
    """
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(args))
    count = min(math.ceil(_ROTATION_BYTES / size), 32)
    call = jax.jit(fn)
    rotation = (
        jax.jit(lambda copies: [call(*copy) for copy in copies]).lower([args] * count).compile()
    )

    def measure(longer_than: float = 0) -> float:
        copies = [args] + [jax.device_put(args, may_alias=False) for _ in range(count - 1)]
        profile = profiler.Cupti(finalize=False).measure(rotation, aggregate=False)
        rounds = ([1e3 * ms for _, ms in profile(copies)[1]] for _ in range(9))
        return statistics.median(sum(t for t in ts if t > longer_than) for ts in rounds) / count

    return measure


def wall_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """The median time of each call. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) for samples in times]
