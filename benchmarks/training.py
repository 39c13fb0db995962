"""One block's loss, gradients and update by the wall clock, at Llama-3-8B's sizes.

The recipes take turns, because the GPU's clock follows its temperature and its power. A run of
steps settles at its own recipe's clock, as a training loop does. A single step inherits one.
"""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import runner
from flax import nnx
from models import CONFIG
from runner import Timers, normal
from timing import wall_seconds

import jaxquant as jq
from jaxquant import testing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import Block

TRAINING = 4, 2048
ROUNDS = {20: 5, 1: 25}  # By the steps in a turn.
# Against bfloat16's gradients. Rounding to 4 bits gives about 0.2, and unrelated weights 1.4.
TOLERANCE = 0.35
TRAINED = {
    "bfloat16": None,
    "w4a16": "w4a16",
    "w4a16 on XLA": "w4a16",
    "fp8": jq.Recipe.named("fp8", gradients="float8_e5m2"),
    "fp8, fast accumulation": jq.Recipe.named(
        "fp8", gradients="float8_e5m2", fast_accumulation=True
    ),
    "int8": jq.Recipe.named("w8a8", gradients="int8"),
}


@jax.jit
def relative_errors(actual: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    def norm(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x.astype(jnp.float32).ravel())

    return jnp.stack([norm(a - b) / norm(b) for a, b in zip(actual, expected, strict=True)])


def prepare() -> Timers:
    floats = Block(CONFIG, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = normal((*TRAINING, CONFIG.hidden_size), 0)
    angles = jnp.arange(TRAINING[1])[:, None] * CONFIG.rope.frequencies(CONFIG.head_dim)

    def loss(block: Block, x: jax.Array) -> jax.Array:
        return jnp.square(block(x, angles, None, 0)[0].astype(jnp.float32)).mean()

    @jax.jit
    def step(block: Block, x: jax.Array, rate: jax.Array) -> Any:
        value, (gradients, dx) = jax.value_and_grad(loss, (0, 1))(block, x)
        return value, dx, jax.tree.map(lambda w, g: w - rate * g, block, gradients)

    pending, rate = [], jnp.bfloat16(1e-3)
    with ThreadPoolExecutor() as pool:
        for name, recipe in TRAINED.items():
            block = floats if recipe is None else jq.nnx.prepare(floats, recipe)
            with jq.implementation("xla" if "XLA" in name else "auto"):
                pending.append((pool.submit(step.lower(block, x, rate).compile), block))
    steps = [functools.partial(compiled.result(), block, x) for compiled, block in pending]
    huge = jnp.bfloat16(1e12)  # The new weights are then a multiple of their gradients.
    for name, other in zip(TRAINED, steps, strict=True):
        testing.assert_close(other(rate)[0], steps[0](rate)[0], rtol=0.05)
        errors = relative_errors(*(jax.tree.leaves(each(huge)) for each in (other, steps[0])))
        assert (errors < TOLERANCE).all(), f"{name}'s gradients are off: {errors}"

    def milliseconds(count: int) -> list[float]:
        def run(step: Any) -> Any:
            for _ in range(count):
                result = step(rate)
            return result

        runs = [functools.partial(run, step) for step in steps]
        return [1e3 * seconds / count for seconds in wall_seconds(runs, ROUNDS[count])]

    return {str(count): functools.partial(milliseconds, count) for count in ROUNDS}


def main() -> None:
    options = runner.options(__doc__)
    [results] = runner.run([prepare], 1)
    rows = [[name] for name in TRAINED]
    for count in ROUNDS:
        times = results[str(count)]
        for row, ms in zip(rows, times, strict=True):
            row += [f"{ms:.2f}", f"{times[0] / ms:.2f}"]
    header = ["Recipe", "In runs of 20 steps", "Speed-up", "In single steps", "Speed-up"]
    note = "One block's step on {} sequences of {} tokens, in milliseconds:".format(*TRAINING)
    runner.write(options.out / "training.md", results, note, runner.table(header, rows))


if __name__ == "__main__":
    main()
