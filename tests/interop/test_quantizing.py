"""`load_huggingface(recipe=)` gives what quantizing the whole float model does."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from jaxquant._files import tensor_file
from jaxquant.interop._hf import quantizing
from tests.interop.files import FIXTURES, split

load = jq.interop.load_huggingface
slow = pytest.mark.slow


def drawn(*shape):
    """Some inputs have small weights, which "search" notices only over many rows."""
    values = np.random.default_rng(0).normal(size=shape) * np.resize([1, 1, 1, 0.3], shape[-1])
    return values.astype(jnp.bfloat16)


def written(folder, tensors, **config):
    tensor_file.write(folder / "model.safetensors", tensors, {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same(q, expected):
    assert (q.scheme, q.dtype, q.nbytes) == (expected.scheme, expected.dtype, expected.nbytes)
    np.testing.assert_array_equal(jq.dequantize(q), jq.dequantize(expected))


@pytest.mark.parametrize(
    "recipe",
    [
        "w4a16",
        pytest.param("w8a8", marks=slow),
        pytest.param("nvfp4", marks=slow),
        pytest.param(jq.Recipe("int3", group=32, method="hqq"), marks=slow),
        pytest.param(jq.Recipe("float8_e4m3fn", block=(32, 16)), marks=slow),
        pytest.param(jq.Recipe("int8", block=(32, None)), marks=slow),
    ],
    ids=str,
)
def test_some_rows_at_a_time_give_the_codes_of_the_whole_layer(tmp_path, monkeypatch, recipe):
    for name in ("CPU_CHUNK", "ACCELERATOR_CHUNK"):
        monkeypatch.setattr(quantizing, name, 24 * 128)
    weight, x = drawn(70, 128), drawn(2, 128)
    layer = nnx.eval_shape(
        lambda: nnx.Linear(128, 70, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    expected = jq.nnx.quantize_model(jq.nnx.load_weights(layer, {"kernel": weight.T}), recipe)
    q = load(written(tmp_path, {"proj.weight": weight}), recipe=recipe)["proj.weight"]
    assert_same(q.T, expected.kernel[...])
    np.testing.assert_array_equal(jq.nnx.load_weights(layer, {"kernel": q.T})(x), expected(x))


@slow
def test_no_read_is_larger_than_the_sample(tmp_path, monkeypatch):
    for name in ("CPU_CHUNK", "ACCELERATOR_CHUNK", "SAMPLE"):
        monkeypatch.setattr(quantizing, name, 64 * 32)
    sizes, read = [], tensor_file.TensorFile.read

    def noted(*arguments):
        sizes.append((array := read(*arguments)).size)
        return array

    monkeypatch.setattr(tensor_file.TensorFile, "read", noted)
    weight = drawn(512, 32)
    recipe = jq.Recipe("int8", method="search")
    q = load(written(tmp_path, {"proj.weight": weight}), recipe=recipe)["proj.weight"]
    assert max(sizes) == 64 * 32
    np.testing.assert_allclose(jq.dequantize(q, "float32"), np.float32(weight), atol=0.05)


def chosen(folder, shapes, recipe="w4a16", tensors=(), **config):
    """The format and the block that each tensor gets, with the quantizing itself left out."""
    arrays = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()} | dict(tensors)

    def planned(floats, *_):
        return {
            name: (w.plan.recipe.weights, w.plan.recipe.activations, w.order)
            for name, w in floats.items()
        }

    with mock.patch("jaxquant.interop._hf.reader._quantized", planned):
        found = load(written(folder, arrays, **config), recipe=recipe)
    return {name: value for name, value in found.items() if isinstance(value, tuple)}


LLAMA = {
    "model.embed_tokens.weight": (500, 64),
    "model.embed_positions.weight": (300, 64),
    "model.layers.0.mlp.gate_proj.weight": (128, 64),
    "model.layers.0.mlp.up_proj.weight": (128, 64),
    "model.layers.0.moe.gate.weight": (4, 64),
    "model.layers.0.q_norm.weight": (2, 32),
    "model.norm.weight": (64,),
}
TABLE, _, GATE, UP = list(LLAMA)[:4]
HEAD = {"lm_head.weight": (500, 64)}
INT4, INT8 = ("int4", None, (0, 1)), ("int8", None, (0, 1))


def test_a_bare_recipe_chooses_by_purpose(tmp_path):
    layers = {GATE: INT4, UP: INT4}
    assert chosen(tmp_path, LLAMA) == layers | {TABLE: INT8}
    untied = chosen(tmp_path, LLAMA | HEAD, tie_word_embeddings=False)
    assert untied == layers | {TABLE: INT4, "lm_head.weight": INT8}
    tied = chosen(tmp_path, LLAMA | HEAD, "w8a8", tie_word_embeddings=True)
    assert tied[TABLE] == tied["lm_head.weight"] == INT8 != tied[UP] == ("int8", "int8", (0, 1))
    mask = {"mask_embed.weight": np.triu(np.full((300, 300), -1e4, np.float32), 1)}
    assert chosen(tmp_path, LLAMA | HEAD, tensors=mask, tie_word_embeddings=False) == untied


def test_globs_match_the_checkpoints_names_and_are_taken_at_their_word(tmp_path):
    rules = {"*.up_proj.weight": None, "lm_head.weight": "w4a16", "*.mlp.*": "w8a16"}
    assert chosen(tmp_path, LLAMA | HEAD, rules) == {"lm_head.weight": INT4, GATE: INT8}
    with pytest.raises(ValueError, match=r"matches no parameter.*up_proj\.weight"):
        chosen(tmp_path, LLAMA, {"*/up_proj/kernel": "w4a16"})
    with pytest.raises(ValueError, match="would quantize nothing"):
        chosen(tmp_path, LLAMA, {"*norm*": "w4a16"})


def test_experts_whose_axes_are_not_known_stay_float_with_a_warning(tmp_path):
    with pytest.warns(jq.QuantizationWarning, match=r"experts\.down_proj \(the config's hidden"):
        assert UP in chosen(tmp_path, LLAMA | {"experts.down_proj": (4, 512, 512)})


@pytest.mark.parametrize(
    ("shapes", "config", "block"),
    [
        ({"h.0.mlp.c_fc.weight": (64, 96)}, {"model_type": "gpt2"}, (32, 1)),
        pytest.param({"conv.weight": (8, 64, 3, 3)}, {}, (1, 32, 1, 1), marks=slow),
        # The second stack is square, and follows the first.
        ({"experts.gate_up_proj": (2, 64, 128), "experts.down_proj": (2, 64, 64)}, {}, (32, 1)),
        pytest.param({"experts.down_proj": (2, 64, 32)}, {}, (1, 32), marks=slow),
    ],
)
def test_groups_run_along_the_summed_axis(tmp_path, shapes, config, block):
    floats = {name: drawn(*shape) for name, shape in shapes.items()}
    written(tmp_path, floats, hidden_size=64, **config)
    tensors = load(tmp_path, recipe={"**": jq.Recipe("int4", group=32)}, dtype="float32")
    for name, q in tensors.items():
        scheme = jq.Scheme("int4", block, scale_dtype="bfloat16")
        assert (
            q.dtype == jnp.float32
            and q.scale.shape == jq.quantize(floats[name], scheme).scale.shape
        )
        np.testing.assert_array_equal(q.unpack(), jq.quantize(floats[name], scheme).unpack())


def test_what_cannot_be_quantized_is_refused(tmp_path):
    for recipe in (jq.Recipe.named("w8a8", static=True), {"*": jq.Recipe("int4", method="gptq")}):
        with pytest.raises(ValueError, match=r"runs a model on data.*quantize_model"):
            load(tmp_path / "never opened", recipe=recipe)
    with pytest.raises(ValueError, match="already quantized, as awq"):
        load(FIXTURES / "awq", recipe="w4a16")
    with pytest.raises(TypeError, match="device must be a JAX device"):
        load(FIXTURES / "awq", device="cpu")
    weight = drawn(4, 32)
    weight[2, 3] = np.nan
    with pytest.raises(ValueError, match=r"tensor 'a\.weight': .* nan at index \(2, 3\)"):
        load(written(tmp_path, {"a.weight": weight}), recipe="w8a16")


def test_a_bad_shard_is_found_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "quantize", mock.Mock(side_effect=AssertionError))
    split(written(tmp_path, {f"{n}.weight": drawn(4, 32) for n in "abc"}), 3)
    _, second, third = sorted(tmp_path.glob("*.safetensors"))
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{third.name} is truncated.*it has"):
        load(tmp_path, recipe="w4a16")
    second.unlink(), third.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {second.name}, {third.name}.*all 3 shards"):
        load(tmp_path, recipe="w4a16")


@slow
def test_weights_go_straight_to_their_shards(tmp_path):
    """JAX fixes its devices when it starts, so `load_onto_shards` gets a process of its own."""
    code = f"from {__name__} import load_onto_shards; load_onto_shards({str(tmp_path)!r})"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run(
        [sys.executable, "-c", code], cwd=FIXTURES.parents[2], env=environment, check=True
    )


def load_onto_shards(folder):
    def make():
        def layer(inputs, outputs, names):
            init = nnx.with_partitioning(nnx.initializers.zeros, names)
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))

        return nnx.List(
            [layer(64, 128, (None, "m")), layer(128, 64, ("m", None)), layer(64, 64, ("m", None))]
        )

    floats = {"0.weight": drawn(128, 64), "1.weight": drawn(64, 128), "2.weight": drawn(64, 64)}
    written(Path(folder), floats)
    *devices, host = jax.devices()
    rules, put, sources = (
        {"0.*": "w8a8", "1.*": jq.Recipe("int8", block=(32, 32))},
        jax.device_put,
        [],
    )

    def noted(array, sharding=None, **options):
        if isinstance(sharding, jax.NamedSharding) and getattr(array, "size", 0) >= 64 * 64:
            sources.append(array.sharding == sharding or array.devices() == {host})
        return put(array, sharding, **options)

    with jax.set_mesh(jax.make_mesh((2,), ("m",), devices=devices)):
        tensors = load(folder, recipe=rules, device=host)
        assert all(leaf.devices() == {host} for leaf in jax.tree.leaves(tensors))
        # The second lies with its outputs last, and has to be laid out anew. The third is cast.
        weights = {"0/kernel": tensors["0.weight"].T, "2/kernel": tensors["2.weight"]}
        with jax.set_mesh(None), jax.default_device(host):
            codes, scale = tensors["1.weight"].unpack().T, tensors["1.weight"].scale.T
            scheme = jq.Scheme("int8", (32, 32))
            weights["1/kernel"] = jq.QTensor.from_codes(codes, scale, scheme=scheme)
        with mock.patch("jax.device_put", noted):
            model = jq.nnx.load_weights(nnx.eval_shape(make), weights)
    assert len(sources) >= 3 and all(sources)
    for layer, expected in zip(model, ((64, 64), (64, 64), (32, 64)), strict=True):
        main = jax.tree.leaves(layer.kernel.get_value())[0]
        assert {shard.data.shape for shard in main.addressable_shards} == {expected}
    chex.assert_trees_all_equal(*jax.device_get((model[1].kernel[...].unpack(), codes)))
