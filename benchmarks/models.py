"""Memory, and prefill by the wall clock, at Llama-3-8B's sizes with random weights."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import runner
from flax import nnx
from runner import Timers, normal
from timing import wall_seconds

import jaxquant as jq
from jaxquant import testing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import Config, Llama

CONFIG = Config(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
)
PREFILL = 4096
TOLERANCE = {"w4a16": 0.03, "w8a8": 0.1, "fp8": 0.2}


def nbytes(model: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def random_model(config: Config, scan: bool) -> Llama:
    abstract = nnx.eval_shape(
        lambda: Llama(config, dtype=jnp.bfloat16, scan=scan, rngs=nnx.Rngs(0))
    )
    fill = jax.jit(lambda shape, seed: normal(shape, seed) / 64, static_argnums=0)
    leaves, tree = jax.tree.flatten(abstract)
    return jax.tree.unflatten(tree, [fill(leaf.shape, seed) for seed, leaf in enumerate(leaves)])


def build(recipe: str, scan: bool) -> tuple[Llama, float]:
    """The model, and the memory beyond itself and the float model that quantizing it took."""
    model = random_model(CONFIG, scan)
    if recipe == "bfloat16":
        return model, 0
    small = jax.block_until_ready(jq.nnx.quantize_model(model, recipe))
    return small, jax.devices()[0].memory_stats()["peak_bytes_in_use"] - nbytes((model, small))


def compiling(fn: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def check(recipe: str, scan: bool, tokens: int) -> None:
    """Two layers at the same sizes give on the kernels what they give on XLA.

    Bits that differ move a few 8-bit activations to another code, hence the tolerance.
    """
    model = random_model(dataclasses.replace(CONFIG, num_hidden_layers=2), scan)
    model = jq.nnx.quantize_model(model, recipe)
    prompt = jax.random.randint(jax.random.key(0), (1, tokens), 0, CONFIG.vocab_size)
    with jq.implementation("xla"):
        expected = last_logits(model, prompt)
    testing.assert_product(last_logits(model, prompt), expected, tolerance=TOLERANCE[recipe])


@jax.jit
def last_logits(model: Llama, prompt: jax.Array) -> jax.Array:
    return model.head(model.hidden_states(prompt)[:, -1])


def prepare_inference(recipe: str, scan: bool) -> Timers:
    model, extra = build(recipe, scan)
    timers: Timers = {"weights": lambda: nbytes(model) / 1e9, "extra": lambda: extra / 1e9}
    if recipe != "w4a16" and not scan:
        prompt = jax.random.randint(jax.random.key(0), (1, PREFILL), 0, CONFIG.vocab_size)
        prefill = functools.partial(last_logits, model, prompt)
        prefill_seconds = compiling(prefill)
        assert jnp.isfinite(prefill()).all()
        timers["prefill"] = lambda: 1e3 * wall_seconds([prefill], 3)[0]
        timers["prefill compile"] = lambda: prefill_seconds
    if recipe != "bfloat16":  # Only now, so that the compiling above finds nothing cached.
        check(recipe, scan, 1 if recipe == "w4a16" else PREFILL)
    return timers


def main() -> None:
    options = runner.options(__doc__)
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.47"
    # Each model starts as 16 GB of floats, so two at a time fit in 80 GB.
    groups = [[(recipe, scan) for recipe in ("bfloat16", "w4a16")] for scan in (False, True)]
    groups.append([("w8a8", False), ("fp8", False)])
    columns = ("weights", "extra", "prefill", "prefill compile")
    rows = []
    for group in groups:
        results = runner.run(
            [functools.partial(prepare_inference, *case) for case in group], options.workers
        )
        for (recipe, scan), r in zip(group, results, strict=True):
            figures = [r.get(column) and f"{r[column]:.2f}" for column in columns]
            rows.append([recipe, "scanned" if scan else "unrolled", *figures])
    header = [
        "Recipe",
        "Layers",
        "Weights, GB",
        "Extra to quantize, GB",
        f"Prefill of {PREFILL}, ms",
        "Its compiling, s",
    ]
    runner.write(options.out / "models.md", results[0], runner.table(header, rows))


if __name__ == "__main__":
    main()
