import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

import jaxquant as jq
from jaxquant.interop import _exporting, load_huggingface, save_huggingface
from tests.interop.exports import assert_same, contents, layer, normal, suggested, weights_under
from tests.interop.files import FIXTURES, read_tensors

NAME = "layers.0.weight"
named = jq.Recipe.named


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quantized(fmt="int4", block=(1, 32), shape=(8, 64), **options):
    return jq.quantize(normal(shape), jq.Scheme(fmt, block, **options))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_tools_own_checkpoint_comes_out_with_the_tools_bytes(tmp_path):
    source = FIXTURES / "compressed_tensors"
    weights = load_huggingface(source)
    save_huggingface(tmp_path, weights, config=config_of(source))
    theirs, ours = (read_tensors(folder / "model.safetensors") for folder in (source, tmp_path))
    # The tool packs its table, which Transformers then cannot load.
    del theirs["embed.weight_packed"], theirs["embed.weight_shape"]
    np.testing.assert_array_equal(ours.pop("embed.weight"), weights["embed.weight"].unpack())
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        if name.endswith("weight_global_scale"):  # It has been inverted twice.
            np.testing.assert_array_max_ulp(ours[name], tensor, 1)
        else:
            assert ours[name].tobytes() == tensor.tobytes(), name
    for name, again in load_huggingface(tmp_path).items():
        assert jax.tree.structure(again) == jax.tree.structure(weights[name]), name


def test_awqs_unsigned_codes_keep_their_values(tmp_path):
    weights = load_huggingface(FIXTURES / "awq")
    save_huggingface(tmp_path, weights, config={})
    q, again = weights["int4.weight"], load_huggingface(tmp_path)["int4.weight"]
    np.testing.assert_array_equal(np.asarray(again.unpack()) + 8, q.unpack())
    np.testing.assert_array_equal(jq.dequantize(again), jq.dequantize(q))


@pytest.mark.parametrize(
    ("fmt", "block", "options"),
    [
        *(slow(f"int{bits}", (1, 32), {"symmetric": False}) for bits in (2, 5, 6, 7, 8)),
        ("int3", (1, 32), {"symmetric": False, "scale_dtype": "float16"}),
        slow("int4", None, {"symmetric": False}),
        slow("int4", (8, 32), {"symmetric": False}),
        slow("int8", (1, None), {"narrow": True}),
        slow("float8_e4m3fn", (1, 32), {"scale_dtype": "float8_e8m0fnu"}),
        slow("float4_e2m1fn", (1, 32), {"scale_dtype": "float8_e8m0fnu"}),
        ("float8_e4m3fn", (8, 64), {}),
    ],
)
def test_every_type_comes_back_the_same(tmp_path, monkeypatch, fmt, block, options):
    monkeypatch.setattr(_exporting, "CHUNK", 7 * 96)
    scheme = jq.Scheme(fmt, block, **options)
    q = jax.jit(jq.quantize, static_argnums=1)(normal((14, 96)), scheme)
    save_huggingface(tmp_path, {NAME: q, "embed.weight": q}, config={})
    for again in load_huggingface(tmp_path).values():
        assert_same(again, q)
        assert again.scale.dtype == q.scale.dtype


def test_a_table_has_a_byte_for_each_code_and_no_activations(tmp_path):
    tables = {
        "model.embed_tokens.weight": weights_under(named("w8a8"))[NAME],
        "wpe.weight": quantized("float4_e2m1fn", (1, 16), scale_dtype="float8_e4m3fn"),
    }
    save_huggingface(tmp_path, tables, config={})
    groups = config_of(tmp_path)["quantization_config"]["config_groups"].values()
    assert [(g["format"], g["input_activations"]) for g in groups] == [
        ("naive-quantized", None)
    ] * 2
    for name, again in load_huggingface(tmp_path).items():
        assert_same(again, tables[name])


def test_a_short_last_group_splits_all_groups_and_changes_no_value(tmp_path):
    q = quantized(block=(1, 128), shape=(8, 192), symmetric=False)
    save_huggingface(tmp_path, {NAME: q}, config={})
    again = load_huggingface(tmp_path)[NAME]
    assert again.scheme.block == (1, 64)
    assert_same(again, q)


@pytest.mark.filterwarnings("ignore:.*runs on XLA")
@pytest.mark.parametrize(
    "recipe",
    [
        named("w8a8"),
        named("fp8", static=True, method="rtn"),
        slow(named("fp8", block=(32, 8))),
        slow(named("nvfp4", method="rtn")),
    ],
    ids=repr,
)
def test_a_model_runs_the_same_after_the_round(tmp_path, recipe):
    x = normal((4, 128), 2)
    model = jq.nnx.quantize_model(layer(), recipe, data=[x])
    save_huggingface(tmp_path, jq.interop.state_dict(model), config={})
    again = jq.nnx.load_weights(layer(), {"layers/0/kernel": load_huggingface(tmp_path)[NAME].T})
    np.testing.assert_allclose(again(x), model(x), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("recipe", "inputs", "fault"),
    [
        (named("w4a16"), 128, "fractional offsets"),
        (jq.Recipe("int4", group=48), 128, "groups of 48"),
        slow(named("w8a8", method="auto"), 128, "rotation"),
        slow(named("w8a8", method="smoothquant"), 128, "input transform"),
        slow(jq.Recipe("nf4", group=64), 80, "nf4 codes"),
        slow(jq.Recipe("int16"), 128, "int16 codes"),
        slow(jq.Recipe("float8_e5m2", activations="float8_e5m2"), 128, "float8_e5m2 codes"),
        slow(jq.Recipe("int8", activations="uint8"), 128, "uint8 activations"),
        slow(named("fp8", block=(48, 8)), 128, "activations in groups of 48"),
        slow(named("mxfp4", method="rtn"), 80, "rows of 80"),
        slow(jq.Recipe("int4", group=16, scale_dtype="float8_e4m3fn"), 128, "two levels"),
    ],
    ids=repr,
)
def test_a_refusal_writes_nothing_and_names_a_recipe_that_fits(tmp_path, recipe, inputs, fault):
    with pytest.raises(ValueError, match=f"{NAME}: .* cannot hold .*{fault}") as refusal:
        save_huggingface(tmp_path / "new", weights_under(recipe, inputs), config={})
    assert not contents(tmp_path)
    weights = weights_under(suggested(refusal.value), inputs)
    save_huggingface(tmp_path, weights, config={})
    np.testing.assert_array_equal(load_huggingface(tmp_path)[NAME].unpack(), weights[NAME].unpack())


def test_shards_have_an_index_and_replace_an_earlier_checkpoint(tmp_path):
    weights = {f"layers.{i}.weight": quantized() for i in range(3)}
    weights |= {"odd": np.ones(3, np.int8), "norm": normal((5,)).astype(jnp.bfloat16)}
    weights |= {"strided": normal((3, 4)).T, "step": np.int64(2**40), "none": np.ones((0, 2), "f4")}
    (tmp_path / "tokenizer.json").write_text("mine")
    for most, count in ((10**6, 1), (1, 8), (800, 2), (10**6, 1)):
        save_huggingface(tmp_path, weights, config={"a": 1}, max_shard_bytes=most)
        shards = list(tmp_path.glob("*.safetensors"))
        assert len(shards) == count
        assert len(contents(tmp_path)) == count + 2 + (count > 1)
        again = load_huggingface(tmp_path)
        assert again.keys() == weights.keys()
        for name in ("odd", "norm", "strided", "step", "none"):
            np.testing.assert_array_equal(again[name], weights[name], strict=True)
        if count > 1:
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            tensors = {(n, s.name): t for s in shards for n, t in read_tensors(s).items()}
            assert tensors.keys() == set(index["weight_map"].items())
            assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    assert safe_open(shards[0], "numpy").metadata() == {"format": "pt"}
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_the_config_names_each_layer_and_leaves_the_callers_alone(tmp_path):
    weights = {f"layers.0.experts.{i}.up.weight": quantized() for i in range(2)}
    weights |= {"layers.0.out.weight": quantized(), "layers.1.out.weight": normal((8, 64))}
    given = {"hidden_size": 64, "quantization_config": {"quant_method": "gptq"}}
    save_huggingface(tmp_path, weights, config=given)
    assert given["quantization_config"] == {"quant_method": "gptq"}
    written = config_of(tmp_path)["quantization_config"]
    assert (written["quant_method"], written["format"]) == ("compressed-tensors", "pack-quantized")
    targets = [r"re:^layers\.\d+\.experts\.\d+\.up$", "layers.0.out"]
    assert written["config_groups"]["group_0"]["targets"] == targets
    assert written["ignore"] == ["layers.1.out", "lm_head"]
    save_huggingface(tmp_path, {NAME: normal((8, 64))}, config=given)
    assert config_of(tmp_path) == {"hidden_size": 64}


@pytest.mark.parametrize(
    "tie", [{"tie_word_embeddings": True}, {"architectures": ["GemmaForCausalLM"]}]
)
def test_a_quantized_table_that_is_tied_is_stored_as_the_output_layer_too(tmp_path, tie):
    config, table = {"vocab_size": 8} | tie, quantized()
    save_huggingface(tmp_path, {"model.embed_tokens.weight": table}, config=config)
    assert config_of(tmp_path)["tie_word_embeddings"] is False
    assert_same(load_huggingface(tmp_path)["lm_head.weight"], table)
    save_huggingface(tmp_path, {"model.embed_tokens.weight": normal((8, 64))}, config=config)
    assert config_of(tmp_path) == config
    assert list(load_huggingface(tmp_path)) == ["model.embed_tokens.weight"]


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    q = quantized()
    tied = {"vocab_size": 8, "tie_word_embeddings": True, "is_encoder_decoder": True}
    for weights, config, message in [
        (layer(), {}, "state_dict"),
        ({}, {}, "is empty"),
        ({("a", "b"): q}, {}, "tensor's name"),
        ({"a": {"b": q}}, {}, "a: it must be a QTensor or an array, got dict"),
        ({NAME: jax.eval_shape(lambda: q)}, {}, "abstract"),
        ({"a/kernel": q}, {}, "<layer>.weight"),
        ({NAME: q.T}, {}, "Transpose it"),
        ({NAME: q.reshape(2, 4, 64)}, {}, "stacked="),
        ({NAME: dataclasses.replace(q, scale=q.scale * np.nan)}, {}, "its scale holds nan"),
        ({NAME: q, f"{NAME}_scale": q.scale}, {}, "both need the name"),
        ({"a": np.zeros(2, jnp.int4)}, {}, "no int4"),
        ({NAME: q}, "config.json", "must be the dict"),
        ({NAME: q}, {"dtype": jnp.float32}, "as JSON"),
        ({"h.0.c_fc.weight": q}, {"model_type": "gpt2"}, "Conv1D"),
        ({"shared.weight": q}, tied, "Keep it float"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save_huggingface(tmp_path / "new", weights, config=config)
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "quant_config.json"])
def test_a_file_that_belongs_to_no_checkpoint_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"my": "settings"}')
    with pytest.raises(FileExistsError, match=f"holds no checkpoint, but it has {name}"):
        save_huggingface(tmp_path, {NAME: np.ones(2, np.float32)}, config={})
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"my": "settings"}']


def test_every_shard_that_an_earlier_index_lists_is_replaced(tmp_path):
    (tmp_path / "part.safetensors").write_text("earlier")
    index = {"weight_map": {NAME: "part.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_huggingface(tmp_path, {NAME: np.ones(2, np.float32)}, config={})
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


def test_a_layer_with_a_tables_name_keeps_its_activations(tmp_path):
    weights = {"patch_embedding.weight": weights_under(named("w8a8"))[NAME]}
    save_huggingface(tmp_path, weights | {"tok_emb.weight": quantized()}, config={})
    assert load_huggingface(tmp_path)["patch_embedding.weight"].recipe.activations == "int8"
    assert "tok_emb.weight" in read_tensors(tmp_path / "model.safetensors")
