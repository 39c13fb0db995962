"""What the methods cost on a GPU: an input transform in each product, and quantizing an 8B model.

    python benchmarks/methods.py [--blocks 2] [--batches 128] [--length 2048] [--method gptq]

A model of Llama-3-8B's sizes is quantized with `--blocks` blocks and with twice as many, and the
time and the peak memory are extended from those two to its 32. Weights and tokens are random.
`--tiny` shrinks everything, to check the script on any machine.
"""

import argparse
import dataclasses
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import runner
from flax import nnx
from models import CONFIG, Llama
from runner import normal
from timing import gpu_timer, wall_seconds

import jaxquant as jq

SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096))
TINY = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "head_dim": 4}


def microseconds(x: jax.Array, q: jq.QTensor) -> float:
    if jax.default_backend() == "gpu":
        return gpu_timer(jq.matmul, x, q)()
    product = jax.jit(jq.matmul)
    return 1e6 * wall_seconds([lambda: product(x, q)], 9)[0]


def transforms_table(shapes: Any) -> str:
    rows = []
    for k, n in shapes:
        scheme = jq.Scheme("int4", (128, 1), symmetric=False, scale_dtype=jnp.bfloat16)
        q, scale = jq.quantize(normal((k, n), 0), scheme), np.linspace(0.5, 2, k, dtype=np.float32)
        transforms = (
            None,
            jq.InputTransform(0, scale=scale),
            jq.InputTransform(0, scale=scale, rotation=128),
        )
        parts = q.unpack(), q.scale, q.offset
        weights = (
            jq.QTensor.from_codes(*parts, scheme=scheme, dtype=q.dtype, input_transform=transform)
            for transform in transforms
        )
        rows.append([f"{k} x {n}", *(microseconds(normal((1, k), 1), w) for w in weights)])
    return runner.table(["K x N", "No transform", "Scale", "Scale and rotation"], rows)


def quantize(blocks: int, args: argparse.Namespace) -> tuple[float, float, str]:
    """The seconds and the peak GB that it takes, and the device."""
    changes: dict[str, Any] = TINY if args.tiny else {}
    config = dataclasses.replace(CONFIG, num_hidden_layers=blocks, **changes)
    build = nnx.jit(lambda: Llama(config, dtype=jnp.bfloat16, scan=True, rngs=nnx.Rngs(0)))
    model = jax.block_until_ready(build())
    random = np.random.default_rng(0)
    data = (random.integers(config.vocab_size, size=(1, args.length)) for _ in range(args.batches))
    recipe = jq.Recipe.named("w4a16", method=args.method)
    start = time.perf_counter()
    jax.block_until_ready(jq.nnx.quantize_model(model, recipe, data=data))
    device = jax.devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", np.nan)
    return time.perf_counter() - start, peak / 1e9, device.device_kind


def alone(fn: Any, *args: Any) -> Any:
    """In a process of its own, which compiles afresh and has its own peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--batches", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--method", default="gptq")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    print("Microseconds of one w4a16 product at M = 1\n")
    print(alone(transforms_table, [(128, 128)] if args.tiny else SHAPES), flush=True)

    counts, depth = (args.blocks, 2 * args.blocks), CONFIG.num_hidden_layers
    (*few, device), (*more, _) = (alone(quantize, count, args) for count in counts)
    whole = (a + (b - a) * (depth / args.blocks - 1) for a, b in zip(few, more, strict=True))
    rows = [[counts[0], *few], [counts[1], *more], [f"{depth}, reckoned", *whole]]
    tokens = args.batches * args.length
    print(f"\n{args.method} on {tokens} tokens, {device}, JAX {jax.__version__}\n")
    print(runner.table(["Blocks", "Seconds", "Peak GB"], rows))


if __name__ == "__main__":
    main()
