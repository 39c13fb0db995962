"""A tiny Llama's exports in Transformers, with compressed-tensors, for every type.

`benchmarks/exports.py` does the same for SmolLM2, and for llama.cpp.
"""

import jax
import numpy as np
import pytest
from flax import nnx
from llama import Config, Llama

import jaxquant as jq

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:.*runs on XLA")]

named = jq.Recipe.named
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 192,  # Groups of 128 leave a short one.
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
TOKENS = np.random.default_rng(0).integers(96, size=(2, 32))
RECIPES = [
    named("w4a16", method="rtn"),
    named("w8a16"),
    named("w8a8"),
    named("w8a8", symmetric=False),
    named("w8a8", static=True, method="rtn"),
    named("w4a8", method="rtn"),
    named("fp8"),
    named("fp8", static=True, method="rtn"),
    named("fp8", block=(64, 128)),
    named("fp8", block=(128, 128), activations=None),
    named("fp8", block=(None, None), activations=None),
    named("fp8", group=32, scale_dtype="float8_e8m0fnu", activations=None),
    named("nvfp4", method="rtn"),
    named("mxfp4", method="rtn"),
    *(jq.Recipe(f"int{bits}", group=32, symmetric=False) for bits in (2, 3, 5, 6, 7)),
    jq.Recipe("uint4", group=64),
    jq.Recipe("int4", group=64, activations="float8_e4m3fn"),
]


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_transformers_gets_our_weights_and_our_logits(tmp_path, recipe):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = CONFIG | {"tie_word_embeddings": RECIPES.index(recipe) % 2 == 0}
    model = Llama(Config.from_dict(config), scan=True, rngs=nnx.Rngs(0))
    model = jq.nnx.quantize_model(model, recipe, data=[TOKENS])
    weights = jq.interop.state_dict(
        model, stacked="layers", rename=lambda name: name if "lm_head" in name else f"model.{name}"
    )
    jq.interop.save_huggingface(tmp_path, weights, config=config, max_shard_bytes=200_000)

    # The tool makes bfloat16 of the formats with 8-bit scales, whatever the model's dtype.
    is_narrow = recipe.scale_dtype is not None and recipe.scale_dtype.itemsize == 1
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16 if is_narrow else torch.float32, output_loading_info=True
    )
    assert not any(found.values())
    with torch.no_grad():
        logits = theirs(torch.tensor(TOKENS)).logits.float().numpy()
    state = theirs.state_dict()
    for name, weight in weights.items():
        values = jq.dequantize(weight) if isinstance(weight, jq.QTensor) else weight
        rtol = 2**-6 if is_narrow else 1e-6
        np.testing.assert_allclose(state[name].float(), values, rtol=rtol, err_msg=name)
    inputs = theirs.model.layers[0].mlp.up_proj.quantization_scheme.input_activations
    assert (inputs and not inputs.dynamic) == (recipe.activations and recipe.static)
    log_p, log_q = map(jax.nn.log_softmax, (jax.jit(Llama.__call__)(model, TOKENS), logits))
    kl = np.sum(np.exp(log_p) * (log_p - log_q), -1).mean()
    assert kl < (0.005 if is_narrow or recipe.activations else 1e-6)
