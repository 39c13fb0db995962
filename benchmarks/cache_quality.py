"""What a quantized cache costs SmolLM2 with float weights, at 2048 tokens of context."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxquant as jq

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from evaluation_text import default_text
from llama import Llama
from llama_checkpoint import load_model
from llama_command import DEFAULT_MODEL
from llama_files import load_tokenizer

CONTEXT = 2048


@functools.partial(jax.jit, static_argnums=(2, 3))
def log_probabilities(
    model: Llama, tokens: jax.Array, name: str | None, rotates: bool
) -> jax.Array:
    """Each token attends to the cache alone, as it does when it is decoded."""
    cache = model.empty_cache(1, CONTEXT, name)
    if not rotates:
        assert isinstance(cache.values, jq.QTensor)
        cache = cache._replace(keys=cache.values)
    return jax.nn.log_softmax(model.head(model.hidden_states(tokens, cache)))


def main() -> None:
    model = load_model(DEFAULT_MODEL, scan=True)
    ids = load_tokenizer(DEFAULT_MODEL).encode(default_text()[: 16 * CONTEXT]).ids
    tokens = jnp.array([ids[:CONTEXT]])
    expected = log_probabilities(model, tokens, None, True)
    print("| Cache | KL | Without the rotation |\n|---|--:|--:|")
    for name in ("int8", "fp8", "int4"):
        found = (log_probabilities(model, tokens, name, rotates) for rotates in (True, False))
        divergences = (jnp.sum(jnp.exp(expected) * (expected - own), -1).mean() for own in found)
        print(f'| `"{name}"` | {" | ".join(f"{kl:.4f}" for kl in divergences)} |', flush=True)


if __name__ == "__main__":
    main()
