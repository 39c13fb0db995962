"""Running GPU benchmarks, which compile side by side and are then timed one at a time."""

import argparse
import importlib.util
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

# What a job returns once it has compiled and checked its work: a way to take each measurement.
type Timers = dict[str, Callable[[], Any]]
type Results = dict[str, Any]


def options(description: str | None, tiny: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if tiny:
        parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "measured")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 12))
    return parser.parse_args()


def has(package: str) -> bool:
    """Whether an optional peer is installed. Its column stays empty if not."""
    return importlib.util.find_spec(package) is not None


def normal(shape: tuple[int, ...], seed: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def run(jobs: Sequence[Callable[[], Timers]], workers: int) -> list[Results]:
    """Each job's measurements. One that fails is reported, and gives none."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", OMP_NUM_THREADS="1")
    context, workers = multiprocessing.get_context("spawn"), min(workers, len(jobs))
    shared = context.Barrier(workers), context.Lock(), context.Queue()
    processes = [
        context.Process(target=_work, args=(jobs, first, workers, *shared), daemon=True)
        for first in range(workers)
    ]
    for process in processes:
        process.start()
    results = dict(shared[2].get(timeout=600) for _ in jobs)
    for process in processes:
        process.kill()
        process.join()
    return [results[index] for index in range(len(jobs))]


def _work(
    jobs: Sequence[Any], first: int, workers: int, barrier: Any, lock: Any, queue: Any
) -> None:
    for start in range(0, len(jobs), workers):
        index = start + first
        timers = attempt(jobs[index]) if index < len(jobs) else {}
        barrier.wait()
        with lock:
            results = {name: attempt(timer) or None for name, timer in timers.items()}
        if index < len(jobs):
            print(
                f"{index + 1}/{len(jobs)}",
                getattr(jobs[index], "args", ""),
                results,
                file=sys.stderr,
                flush=True,
            )
            queue.put((index, results and results | {"device": jax.devices()[0].device_kind}))
        del timers
        barrier.wait()


def attempt(fn: Callable[[], Any]) -> Any:
    """What `fn` returns. If it fails, that is printed, and the result is empty."""
    try:
        return fn()
    except Exception:
        traceback.print_exc(limit=-3)
        return {}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    lines = [header, ["---"] * len(header), *(map(cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write(path: Path, any_results: Results, *paragraphs: str) -> None:
    origin = (
        f"Measured by `python benchmarks/{path.stem}.py` on an {any_results['device']} with "
        f"JAX {jax.__version__}. [Method](../speed.md#how-it-is-measured)."
    )
    text = "\n\n".join([f"# {path.stem.capitalize()}", origin, *paragraphs]) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(text)
