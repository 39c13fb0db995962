"""The Llama example on GGUF and compressed-tensors files, made from the tiny float checkpoint."""

import functools
import json
import re

import gguf
import numpy as np
import pytest
import qlora_llama
import quantize_llama
from flax import nnx
from llama import Rope
from llama_checkpoint import is_quantized, load_config, load_model
from llama_files import CheckpointError
from safetensors.numpy import load_file, save_file

import jaxquant as jq
from tests.interop.files import TYPES, write_gguf

QUICK = ["--tokens", "100", "--prompt", "Hi", "--new-tokens", "3"]
# Weights of one shape share their compilations.
SMALL = {"num_hidden_layers": 1, "intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 16}


def add_keys(config, writer):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_vocab_size(config["vocab_size"])


def to_gguf(folder, kind_of=lambda name: "Q4_0", **extra):
    """Converts a checkpoint as llama.cpp does, and leaves the rounded weights in the folder."""
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors, stored = load_file(folder / "model.safetensors"), {}
    for name, array in tensors.items():
        kind = kind_of(name) if array.ndim == 2 else "F32"
        data = gguf.quantize(array, TYPES[kind])
        tensors[name] = gguf.dequantize(data, TYPES[kind])
        if "q_proj" in name or "k_proj" in name:
            halves = data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stored[names.get_name(name, (".weight", ".bias"))] = kind, data
    save_file(tensors, folder / "model.safetensors")
    return write_gguf(folder / "tiny.gguf", stored | extra, functools.partial(add_keys, config))


def to_compressed_tensors(folder, **group):
    """Packs each projection as W4A16 does, in place, and returns the rounded weights."""
    tensors, rounded = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        groups = (weight := tensors.pop(name)).reshape(len(weight), -1, 32)
        scale = np.abs(groups).max(-1, keepdims=True) / 7
        codes = np.rint(groups / scale)
        nibbles = (codes + 8).astype(np.uint8).reshape(weight.shape)
        tensors[f"{name}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scale[..., 0], np.array(weight.shape)
        rounded[name] = (codes * scale).reshape(weight.shape)
    save_file(tensors, folder / "model.safetensors")
    group |= {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return rounded


def assert_same_weights(quantized, floats):
    found, expected = (dict(nnx.to_flat_state(nnx.state(model))) for model in (quantized, floats))
    assert is_quantized(quantized)
    assert found.keys() == expected.keys()
    for path, variable in found.items():
        value = variable.get_value()
        value = jq.dequantize(value) if isinstance(value, jq.QTensor) else value
        np.testing.assert_array_equal(value, expected[path].get_value(), err_msg=str(path))


@pytest.mark.parametrize(
    ("settings", "scan"),
    [
        ({"attention_bias": True}, False),
        pytest.param({"tie_word_embeddings": True}, True, marks=pytest.mark.slow),
    ],
)
def test_gguf_gives_the_weights_that_were_converted(checkpoint, settings, scan):
    path = to_gguf(folder := checkpoint(**settings))
    assert load_config(path) == load_config(folder)
    assert_same_weights(load_model(path, scan=scan), load_model(folder, scan=scan))


def test_compressed_tensors_gives_the_weights_that_were_packed(checkpoint):
    extra = {"model.layers.0.mlp.up_proj.bias": np.zeros(128, "f4")}
    folder = checkpoint(edit=lambda tensors: tensors.update(extra))
    rounded = to_compressed_tensors(folder)
    assert_same_weights(
        load_model(folder), load_model(checkpoint(edit=lambda t: t.update(rounded)))
    )


@pytest.mark.parametrize("scan", [False, True])
def test_each_layer_gets_the_static_scale_of_its_input(checkpoint, scan):
    def add_scales(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            layer = int(name.split(".")[2])
            tensors[name.replace("weight", "input_scale")] = np.float32([layer + 1])

    to_compressed_tensors(folder := checkpoint(edit=add_scales), input_activations={"num_bits": 8})
    ranges = nnx.to_flat_state(nnx.state(load_model(folder, scan=scan), nnx.BatchStat))
    highs = [v[...] for path, v in ranges if "up_proj" in path and path[-1] == "high"]
    assert np.ravel(highs).tolist() == [127, 254]


@pytest.mark.slow
def test_a_recipe_quantizes_a_float_checkpoint_while_it_is_read(checkpoint):
    folder = checkpoint(**SMALL, tie_word_embeddings=True)
    expected = jq.nnx.quantize_model(load_model(folder), "w8a8")
    model, tokens = load_model(folder, recipe="w8a8"), np.arange(8)[None]
    np.testing.assert_array_equal(model(tokens), expected(tokens))


def test_llama_3s_rope_comes_as_a_tensor(checkpoint):
    stretched = Rope(rope_type="llama3", factor=8, original_max_position_embeddings=64)
    factors = np.float32(Rope().frequencies(8) / stretched.frequencies(8))
    path = to_gguf(checkpoint(), **{"rope_freqs.weight": factors})
    found = load_model(path).config.rope.frequencies(8)
    np.testing.assert_allclose(found, stretched.frequencies(8), rtol=1e-6)


def test_layers_of_different_types_cannot_be_stacked(checkpoint):
    path = to_gguf(checkpoint(), lambda name: "Q8_0" if "1.mlp.down" in name else "Q4_0")
    with pytest.raises(
        CheckpointError, match=r"1\.mlp\.down_proj\.weight is quantized differently"
    ):
        load_model(path, scan=True)


def rows(capsys):
    table = capsys.readouterr().out.partition("tokens/s\n")[2]
    return {name: cells[:4] for name, *cells in (re.split("  +", r) for r in table.splitlines())}


@pytest.mark.slow
def test_the_script_saves_loads_and_imports(checkpoint, tmp_path, capsys):
    path, packed, kept = (
        to_gguf(folder := checkpoint(**SMALL)),
        checkpoint(**SMALL),
        tmp_path / "kept",
    )
    to_compressed_tensors(packed)
    options = ["--recipe", "w8a16", "--save", str(kept)]
    options += ["--load", str(path), str(packed)]
    quantize_llama.main(["--model", str(folder), *QUICK, *options])
    first = rows(capsys)
    assert list(first) == ["float32", "w8a16", path.name, packed.name]
    assert first[path.name][2:] == first["float32"][2:]  # The folder holds its rounded weights.
    assert 0 < float(first[packed.name][3]) < 1

    quantize_llama.main(["--model", str(folder), *QUICK, "--load", str(kept / "w8a16.safetensors")])
    assert rows(capsys) == {"float32": first["float32"], "w8a16.safetensors": first["w8a16"]}
    quantize_llama.main(
        ["--model", str(path), "--tokenizer", str(folder), *QUICK, "--save", str(kept)]
    )
    assert rows(capsys) == {path.name: first[path.name]}


@pytest.mark.slow
def test_qlora_trains_on_a_files_own_codes(checkpoint, tmp_path):
    to_compressed_tensors(folder := checkpoint(**SMALL))
    (text := tmp_path / "numbers.txt").write_text(" ".join(map(str, range(200))))
    options = ["--model", str(folder), "--text", str(text), "--steps", "10", "--length", "24"]
    result = qlora_llama.fine_tune(qlora_llama.parse_arguments(options))
    assert result.codes_unchanged
    assert result.after.held_out < result.before.held_out


def test_what_the_script_refuses(checkpoint):
    path, other = to_gguf(checkpoint()), checkpoint(vocab_size=160)
    for options, message in [
        (
            ["--model", path, "--tokenizer", other, "--recipe", "nf4"],
            "already quantized. Leave out",
        ),
        (["--model", path], "made from as --tokenizer"),
        (["--model", checkpoint(vocab_size=16)], "the model has only 16"),
        (["--model", other, "--load", path], "has 128 tokens and --model has 160"),
        (["--model", other, "--load", "nope.safetensors"], "no file nope.safetensors"),
        (["--model", other, "--save", path], "File exists.*tiny.gguf"),
        (["--model", path.with_name("nope.gguf")], "nope.gguf"),
    ]:
        with pytest.raises(SystemExit, match=message):
            quantize_llama.main([*map(str, options), *QUICK])
