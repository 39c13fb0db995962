"""The peak memory and time of quantizing a float checkpoint while it is read, on Linux.

python benchmarks/float_imports.py --gigabytes 0.8 8
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
from loading import memory
from safetensors.numpy import save_file

import jaxquant as jq

WIDTH, HIDDEN = 4096, 14336  # These and the layers' shapes are those of an 8B Llama.
LAYER = {
    **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (WIDTH, WIDTH)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (1024, WIDTH)),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (HIDDEN, WIDTH)),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
# This many gigabytes hold one layer, and this many rows of the table and of the output layer.
UNIT, TOKENS = 0.8, 22208


class Cost(NamedTuple):
    """Sizes are in bytes. `host` is the whole process's peak, with Python and JAX."""

    result: int
    host: int
    device: int
    seconds: float
    cpu_seconds: float


def write(folder: Path, gigabytes: float) -> None:
    """Write a checkpoint in bfloat16, with a shard for each tensor."""
    count = max(round(gigabytes / UNIT), 1)
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (count * TOKENS, WIDTH))
    shapes |= {f"model.layers.{i}.{name}": own for i in range(count) for name, own in LAYER.items()}
    values = np.random.default_rng(0).normal(0, 0.02, 2**22 + 1).astype(ml_dtypes.bfloat16)
    places = {f"{name}.weight": f"{name}.safetensors" for name in shapes}
    for (name, file), shape in zip(places.items(), shapes.values(), strict=True):
        save_file({name: np.resize(values, shape)}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text('{"tie_word_embeddings": false}')


def _load(folder: Path, recipe: str) -> Cost:
    load, device = jq.interop.load_huggingface, jax.devices()[0]
    wall, cpu = time.perf_counter(), time.process_time()
    tensors = jax.block_until_ready(load(folder, recipe=recipe))
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    assert all(isinstance(tensor, jq.QTensor) for tensor in tensors.values())
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    return Cost(sum(q.nbytes for q in tensors.values()), memory("VmHWM"), on_device, *seconds)


def measure(folder: Path, recipe: str) -> Cost:
    """Load the checkpoint in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_load, folder, recipe).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[UNIT])
    parser.add_argument("--recipes", nargs="+", default=["w4a16"])
    args = parser.parse_args()
    print("| Recipe | File, GB | Result, GB | Host peak, GB | GPU peak, GB | Time, s | CPU, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory() as name:
            write(folder := Path(name), gigabytes)
            size = sum(file.stat().st_size for file in folder.iterdir())
            for recipe in args.recipes:
                cost = measure(folder, recipe)
                cells = [f"{n / 1e9:.2f}" for n in (size, *cost[:3])]
                cells += [f"{seconds:.1f}" for seconds in cost[3:]]
                print(f"| {recipe} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
