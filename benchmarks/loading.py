"""Time and peak host memory of `jq.load`, each in a fresh process. It needs Linux."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxquant as jq

WIDTH = 4096
# The number of (WIDTH, n) weights, and n.
CASES = [(15, 8192), (30, 8192), (60, 8192), (120, 8192), (1, 120 * 8192)]


def make(count: int, outputs: int) -> nnx.Module:
    options = {"use_bias": False, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    return nnx.List(nnx.Linear(WIDTH, outputs, **options) for _ in range(count))  # type: ignore[arg-type]


def write(path: Path, count: int, outputs: int) -> None:
    """Random codes, since quantizing this much would take far longer than the benchmark."""
    model = jq.nnx.quantize_model(nnx.eval_shape(lambda: make(count, outputs)), "w4a16")
    generator = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        q = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), variable.get_value())
        words = generator.integers(0, 2**63, q.packed.size // 8)
        variable.set_value(
            dataclasses.replace(q, packed=words.view(np.uint8).reshape(q.packed.shape))
        )
    jq.save(path, model)


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(path: str, count: int, outputs: int) -> None:
    like, load = nnx.eval_shape(lambda: make(count, outputs)), jq.load
    before, wall, cpu = memory("VmRSS"), time.perf_counter(), time.process_time()
    jax.block_until_ready(nnx.state(load(path, like)))
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    print(json.dumps([*seconds, before, memory("VmHWM")]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write files of up to 2.1 GB")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.measure:
        measure(options.measure[0], *map(int, options.measure[1:]))
        return
    print("| File, GB | Weights | Time, s | CPU time, s | Added memory / file | Process / file |")
    print("|--:|--:|--:|--:|--:|--:|")
    for count, outputs in CASES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder, "model.safetensors")
            write(path, count, outputs)
            command = [sys.executable, __file__, "--measure", str(path), str(count), str(outputs)]
            wall, cpu, before, peak = json.loads(subprocess.check_output(command))
            size = path.stat().st_size
        print(
            f"| {size / 1e9:.2f} | {count} | {wall:.2f} | {cpu:.2f} | {(peak - before) / size:.2f} "
            f"| {peak / size:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
