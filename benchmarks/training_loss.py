"""The held-out loss of a small Llama that is trained in bfloat16, fp8 and int8.

    python benchmarks/training_loss.py [--steps 400] [--seed 0]

The text is the bytes of Python's own help topics. Every run starts from the same float32 weights,
sees the same batches, and computes in bfloat16 outside its quantized products.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxquant as jq

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import Config, Llama

RECIPES = {
    "bfloat16": None,
    "fp8": jq.Recipe.named("fp8", gradients="float8_e5m2"),
    "int8": jq.Recipe.named("w8a8", gradients="int8"),
}
CONFIG = Config(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=32,
)
BATCH, LENGTH, HELD_OUT = 8, 64, 256


def windows(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces of the text to train on, and others to evaluate on."""
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    pieces = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    pieces = np.random.default_rng(seed).permutation(pieces)
    return pieces[HELD_OUT:], pieces[:HELD_OUT]


def final_loss(recipe: jq.Recipe | None, steps: int, seed: int) -> float:
    model = Llama(CONFIG, dtype=jnp.bfloat16, scan=True, rngs=nnx.Rngs(seed))
    # bfloat16 master weights would lose the small updates at the end of the schedule.
    model = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
    if recipe is not None:
        model = jq.nnx.prepare(model, {"embed_tokens/*": None, "*": recipe})
    graph, params = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def loss(params: nnx.State, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def step(params: nnx.State, state: optax.OptState, tokens: jax.Array) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    training, held_out = windows(seed)
    state = optimizer.init(params)
    for tokens in np.resize(training, (steps, BATCH, LENGTH + 1)):
        params, state = step(params, state, tokens)
    return float(jax.jit(loss)(params, held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, {args.steps} steps of {BATCH * LENGTH} bytes")
    print(f"{'':10}{'nats/byte':>10}{'ratio':>8}{'seconds':>9}")
    losses = {}
    for name, recipe in RECIPES.items():
        start = time.perf_counter()
        losses[name] = final_loss(recipe, args.steps, args.seed)
        ratio, seconds = losses[name] / losses["bfloat16"], time.perf_counter() - start
        print(f"{name:10}{losses[name]:10.4f}{ratio:8.4f}{seconds:9.0f}", flush=True)


if __name__ == "__main__":
    main()
