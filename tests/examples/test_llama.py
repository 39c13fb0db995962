import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from llama import Config, Generator, Llama, Rope
from llama_checkpoint import load_config, load_model

import jaxquant as jq

TOKENS = np.arange(24, dtype=np.int32).reshape(2, 12) * 5
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

forward = jax.jit(Llama.__call__)
extend = jax.jit(Llama.extend)


# The expected logits are those of transformers 5.27's LlamaForCausalLM on the same checkpoints.
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tie_word_embeddings": True}, [-0.0591, 3.14191, -0.95393, 0.7973]),
        ({"rope_theta": 100.0, "rope_scaling": LLAMA3}, [1.00156, 0.83156, 0.45612, -1.288]),
        (
            {
                "rope_scaling": {"type": "linear", "factor": 4.0},
                "attention_bias": True,
                "mlp_bias": True,
            },
            [-1.38849, -0.50705, 1.05984, 0.93807],
        ),
    ],
    ids=["tied", "llama3 rope", "linear rope and biases"],
)
def test_logits_match_transformers(checkpoint, settings, expected):
    logits = forward(load_model(checkpoint(**settings)), TOKENS.reshape(1, -1))
    np.testing.assert_allclose(logits[0, -1, :4], expected, atol=1e-4)


@pytest.fixture(autouse=True)
def full_precision():
    # A GPU would otherwise round float32 operands to 10 bits.
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_cache_equals_no_cache(checkpoint, scan):
    model = load_model(checkpoint(), scan=scan)
    expected = forward(model, TOKENS)
    cache = model.empty_cache(batch=2, max_length=16)
    for start, end in [(0, 5), (5, 6), (6, 11), (11, 12)]:
        logits, cache = extend(model, TOKENS[:, start:end], cache)
        np.testing.assert_allclose(logits, expected[:, end - 1], atol=1e-4)
    assert cache.length == 12


def test_scan_equals_unrolled(checkpoint):
    folder = checkpoint()
    unrolled, stacked = load_model(folder), load_model(folder, scan=True)
    assert unrolled.layers[1].self_attn.q_proj.kernel.shape == (64, 32)
    assert stacked.layers.self_attn.q_proj.kernel.shape == (2, 64, 32)
    np.testing.assert_allclose(forward(stacked, TOKENS), forward(unrolled, TOKENS), atol=1e-4)


def test_bfloat16_stays_bfloat16_and_close(checkpoint):
    folder = checkpoint()
    model = load_model(folder, dtype=jnp.bfloat16)
    logits = forward(model, TOKENS)
    assert {leaf.dtype for leaf in jax.tree.leaves((model, logits))} == {jnp.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(np.float32(logits), forward(load_model(folder), TOKENS), atol=0.25)


@pytest.mark.parametrize("scaling", [LLAMA3, {"rope_type": "linear", "factor": 2}, {}])
def test_both_spellings_of_rope_agree(scaling):
    old = Rope.from_dict({"rope_theta": 500.0, "rope_scaling": scaling or None})
    new = Rope.from_dict({"rope_parameters": {"rope_theta": 500.0, **scaling}})
    assert old == new == Rope(theta=500.0, **scaling)


def test_config_fills_in_heads(checkpoint):
    settings = dataclasses.asdict(load_config(checkpoint()))
    del settings["num_key_value_heads"]
    config = Config.from_dict(settings | {"head_dim": None})
    assert (config.num_key_value_heads, config.head_dim) == (4, 16)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [None, "int8"])
def test_generation_is_greedy_and_traces_twice(checkpoint, monkeypatch, cache):
    model, traced, original = load_model(checkpoint()), [], Llama.extend

    def counted(self, tokens, cache):
        traced.append(tokens.shape)
        return original(self, tokens, cache)

    monkeypatch.setattr(Llama, "extend", counted)
    monkeypatch.setattr("llama.PROMPT_PIECE", 2)
    generator = Generator(model, max_length=12, cache=cache)
    prompt = [5, 6, 7]
    new = generator.generate(prompt, 9)
    logits = forward(model, np.array([prompt + new], np.int32))
    assert new == logits[0, 2:-1].argmax(-1).tolist()
    assert generator.generate(prompt, 9, stop={new[4]}) == new[: new.index(new[4])]
    assert traced == [(1, 2), (1, 1)]


def test_misuse_is_refused(checkpoint):
    model = load_model(checkpoint())
    with pytest.raises(ValueError, match="do not fit in max_length=4"):
        Generator(model, max_length=4).generate([1, 2], 3)
    with pytest.raises(ValueError, match="prompt has 0 tokens"):
        Generator(model, max_length=4).generate([], 3)
    with pytest.raises(ValueError, match=r"\(batch, length\)"):
        model(TOKENS[0])


def test_parameter_paths(checkpoint):
    state = nnx.to_flat_state(nnx.state(load_model(checkpoint())))
    paths = {"/".join(map(str, path)) for path, _ in state}
    assert {"embed_tokens/embedding", "layers/0/self_attn/q_proj/kernel", "lm_head/kernel"} < paths


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["w4a16", "w8a16"])
@pytest.mark.parametrize(("capacity", "cache"), [(16, None), (8192, "int8")])
def test_scanned_decoding_copies_no_weight_and_no_cache(recipe, capacity, cache):
    config = Config(
        vocab_size=8192,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
    )

    def build():
        model = Llama(config, dtype=jnp.bfloat16, scan=True, rngs=nnx.Rngs(0))
        return jq.nnx.quantize_model(model, recipe), model.empty_cache(1, capacity, cache)

    model, empty = nnx.eval_shape(build)
    step = jax.jit(jq.fuse(Llama.extend), donate_argnums=2)
    compiled = step.lower(model, TOKENS[:1, :1], empty).compile()
    smallest_codes = 4096 * 8 * 128 // 2  # One layer's keys, in 4 bits.
    assert compiled.memory_analysis().temp_size_in_bytes < smallest_codes
