"""GPT-2 as a plain function of a dict of arrays, with its layers stacked under `lax.scan`."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

_HEAD_SIZE = 64  # In every size of GPT-2.
_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def load(name: str) -> dict[str, Any]:
    """The parameters of a GPT-2 on the Hugging Face hub."""
    depth = json.loads(Path(hf_hub_download(name, "config.json")).read_text())["n_layer"]
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    tensors = {key.removeprefix("transformer."): array for key, array in stored.items()}

    def stacked(part: str, leaf: str) -> np.ndarray:
        return np.stack([tensors[f"h.{layer}.{part}.{leaf}"] for layer in range(depth)])

    leaves = ("weight", "bias")
    params = {
        "wte": tensors["wte.weight"],
        "wpe": tensors["wpe.weight"],
        "ln_f": {leaf: tensors[f"ln_f.{leaf}"] for leaf in leaves},
        "layers": {part: {leaf: stacked(part, leaf) for leaf in leaves} for part in _PARTS},
    }
    return jax.tree.map(jnp.asarray, params)


def logits(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    def norm(p: Any, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * p["weight"] + p["bias"]

    def linear(p: Any, x: jax.Array) -> jax.Array:
        return x @ p["weight"] + p["bias"]

    def block(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        parts = jnp.split(linear(p["attn.c_attn"], norm(p["ln_1"], x)), 3, -1)
        q, k, v = (part.reshape(*tokens.shape, -1, _HEAD_SIZE) for part in parts)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(p["attn.c_proj"], attended.reshape(x.shape))
        hidden = jax.nn.gelu(linear(p["mlp.c_fc"], norm(p["ln_2"], x)))
        return x + linear(p["mlp.c_proj"], hidden), None

    x = params["wte"][tokens] + params["wpe"][: tokens.shape[1]]
    x, _ = jax.lax.scan(block, x, params["layers"])
    return norm(params["ln_f"], x) @ params["wte"].T
