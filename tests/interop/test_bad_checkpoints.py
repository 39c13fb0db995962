"""Each fault of a Hugging Face checkpoint gets an error that names the file and the tensor."""

import copy
import json
import random

import numpy as np
import pytest

import jaxquant as jq
from jaxquant._files import tensor_file
from tests.interop.files import FIXTURES, edited, read_tensors, split

load = jq.interop.load_huggingface
CT, BNB = "compressed_tensors", "bitsandbytes"
STATE = "nf4.weight.quant_state.bitsandbytes__nf4"
ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("tool", "settings", "message"),
    [
        ("awq", {"quant_method": "aqlm"}, "config.json.*unsupported quant_method 'aqlm'"),
        ("awq", {"quant_method": None}, "config.json.*lacks 'quant_method'"),
        ("awq", {"version": "gemv"}, "config.json.*unsupported version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "config.json.*backend"),
        ("awq", {"bits": 8}, "config.json.*unsupported bits 8"),
        ("awq", {"group_size": 16}, r"safetensors: tensor 'int4.scales' .* imply \(4, 32\)"),
        ("awq", {"group_size": 0}, "config.json.*group_size must be a positive size"),
        ("awq", {"group_size": "32"}, "config.json.*group_size must be a whole number"),
        ("awq", {"quant_method": "gptq"}, "safetensors: tensor 'int4.scales' has shape"),
        ("awq", {"quant_method": BNB}, "safetensors: tensor 'int4.q.*not as part of a whole"),
        ("gptq", {"bits": 8}, "safetensors: tensor 'int4.qweight' has shape"),
        ("gptq", {"group_size": 40}, "safetensors: tensor 'int4.g_idx' .* groups of 40"),
        ("gptq", {"checkpoint_format": "marlin"}, "config.json.*unsupported checkpoint_format"),
        ("gptq", {"is_marlin_format": True}, "config.json.*Marlin"),
        ("gptq", {"dynamic": {"(": {}}}, "config.json.*bad pattern"),
        (CT, {"config_groups": {}}, "safetensors: tensor '.*weight_scale' belongs to no group"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "config.json.*sparse-24"),
        (CT, {"transform_config": ROTATED}, "config.json.*'R4', which acts on activations"),
    ],
)
def test_settings(tmp_path, tool, settings, message):
    with pytest.raises(ValueError, match=message):
        load(edited(tmp_path, tool, lambda config: config.update(settings)))


@pytest.mark.parametrize(
    ("layer", "settings", "message"),
    [
        ("Linear", {"num_bits": 8}, "'int4.weight_packed' has shape"),
        ("Linear", {"group_size": 16}, "'int4.weight_scale' has shape"),
        ("Linear", {"symmetric": False}, "lacks tensor 'int4.weight_zero_point'"),
        ("Linear", {"actorder": "group"}, "lacks tensor 'int4.weight_g_idx'"),
        ("Linear", {"type": "float"}, "'int4.weight_packed' has type int32"),
        ("int4_affine", {"symmetric": True}, "'int4_affine.weight_zero_point' is not all zeros"),
        ("int8", {"num_bits": 4}, "'int8.weight': it has codes from .* 4 bits"),
        ("fp8", {"type": "int"}, "'fp8.weight' has type float8_e4m3fn"),
    ],
)
def test_a_group_that_disagrees_with_its_arrays(tmp_path, layer, settings, message):
    def edit(config):
        [group] = [g for g in config["config_groups"].values() if g["targets"] == [layer]]
        group["weights"] |= settings

    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        load(edited(tmp_path, CT, edit))


@pytest.mark.parametrize(
    ("stored", "right", "wrong"), [(7, "gptq", "gptq_v2"), (8, "gptq_v2", "gptq")]
)
def test_a_symmetric_gptq_file_with_the_wrong_convention(tmp_path, stored, right, wrong):
    def folder(label):
        zeros = {"int4.qzeros": np.full((2, 4), stored * 0x11111111, np.uint32).view(np.int32)}
        settings = {"sym": True, "checkpoint_format": label}
        return edited(tmp_path, "gptq", lambda c: c.update(settings), lambda t: t.update(zeros))

    assert (np.asarray(load(folder(right))["int4.weight"].offset) == 8).all()
    with pytest.raises(ValueError, match=f"'int4.qweight'.*Set checkpoint_format to \"{right}\""):
        load(folder(wrong))


def state(**changes):
    def change(array):
        return np.frombuffer(json.dumps(json.loads(array.tobytes()) | changes).encode(), np.uint8)

    return change


@pytest.mark.parametrize(
    ("tool", "name", "change", "message"),
    [
        ("awq", "int4.scales", lambda a: a * np.nan, "'int4.qweight': its scale holds nan"),
        ("awq", "int4.qzeros", lambda a: a[:1], "'int4.qzeros' has shape"),
        ("awq", "int4.qweight", lambda a: a.view(np.int16), "'int4.qweight' has type int16"),
        ("awq", "int4.qweight", lambda a: a[None], "'int4.qweight' .* only matrices"),
        ("gptq", "int4.g_idx", lambda a: a + 7, "'int4.g_idx' does not put the columns"),
        (CT, "int4.weight_shape", lambda a: a << 40, "'int4.weight_packed' has shape"),
        (CT, "int4.weight_shape", lambda a: -a, "'int4.weight_packed' has shape"),
        (BNB, STATE, state(shape=[2**30, 2**30]), "'nf4.weight' .* cannot hold"),
        (BNB, STATE, state(shape=[2**60, 1]), f"'{STATE}': shape: .* must be"),
        (BNB, STATE, state(blocksize=32), "'nf4.weight.absmax' has shape"),
        (BNB, STATE, lambda a: a[:-1], f"'{STATE}' is not valid JSON"),
        (BNB, "int8.weight_format", lambda a: a + 1, "'int8.weight_format' names a GPU's"),
    ],
)
def test_a_damaged_tensor(tmp_path, tool, name, change, message):
    edited(tmp_path, tool, tensors=lambda arrays: arrays.update({name: change(arrays[name])}))
    with pytest.raises(ValueError, match=f"model.safetensors: tensor {message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("tool", "layer"),
    [
        ("gptq", "int4_ordered"),
        ("awq", "int4"),
        (CT, "int4_affine"),
        (CT, "fp8"),
        (CT, "nvfp4"),
        (BNB, "nf4_nested"),
        (BNB, "int8"),
    ],
)
def test_any_part_of_a_weight_is_missed(tmp_path, tool, layer):
    names = read_tensors(FIXTURES / tool / "model.safetensors")
    parts = [
        n for n in names if n.startswith(f"{layer}.") and not n.endswith(("input_scale", "format"))
    ]
    assert len(parts) > 1
    for part in parts:
        with pytest.raises(ValueError, match=rf"model.safetensors.* tensor '{layer}\."):
            load(edited(tmp_path, tool, tensors=lambda arrays, part=part: arrays.pop(part)))


@pytest.mark.parametrize("tool", ["gptq", "awq", CT, BNB])
def test_quantized_tensors_without_their_config(tmp_path, tool):
    (edited(tmp_path, tool) / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"safetensors: tensor .* has no quantization_config"):
        load(tmp_path)


def test_float_tensors_under_a_quantized_config(tmp_path):
    weight = {"int4.weight": np.ones((2, 2), np.float32)}
    with pytest.raises(ValueError, match=r"'int4\.weight' is stored both"):
        load(edited(tmp_path, "awq", tensors=lambda arrays: arrays.update(weight)))
    with pytest.raises(ValueError, match="says awq, and no tensor"):
        load(edited(tmp_path, "awq", tensors=lambda a: a.clear() or a.update(weight)))


def test_damaged_and_missing_files(tmp_path):
    folder = split(edited(tmp_path, "awq"))
    first, second = sorted(folder.glob("*.safetensors"))
    index, data = folder / "model.safetensors.index.json", second.read_bytes()
    for content, message in [
        (data[:-1], f"is truncated.*it has {len(data) - 1:,} of its {len(data):,} bytes"),
        (data[:20], "is truncated"),
        (b"", "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS. Run `git lfs pull`"),
        ((2**60).to_bytes(8, "little") + data[8:], "not a safetensors file"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (first.read_bytes(), "both hold tensor"),
    ]:
        second.write_bytes(content)
        with pytest.raises(ValueError, match=f"{second.name}.*{message}"):
            load(folder)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {second.name}.*'int4.qzeros'"):
        load(folder)
    for place, message in [(first.name, f"{first.name} lacks tensor 'a'"), ("../x", "weight_map")]:
        index.write_text(json.dumps({"weight_map": {"a": place}}))
        with pytest.raises(ValueError, match=message):
            load(folder)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=f"{folder.name} has neither.*Download the index"):
        load(folder)
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        load(first)
    (folder / "config.json").write_text('{"quantization_config": {')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load(folder)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load(FIXTURES / "gguf")
    with pytest.raises(FileNotFoundError, match=r"no folder.*nope"):
        load(folder / "nope")


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("tool", ["gptq", "awq", CT])
def test_fuzzed_configs_give_the_same_shapes_or_name_a_file(tmp_path, tool):
    path = edited(tmp_path, tool) / "config.json"
    original, generator = json.loads(path.read_text()), random.Random(0)
    shapes = {name: tensor.shape for name, tensor in load(tmp_path).items()}
    values = [None, True, -1, 0, 2**70, 0.5, float("nan"), "", "re:(", [], [[]], {}, {"a": 1}]
    refused = 0
    for _ in range(100):
        config = copy.deepcopy(original)
        node, key = generator.choice(list(slots(config)))
        node[key] = generator.choice(values)
        path.write_text(json.dumps(config))
        try:
            tensors = load(tmp_path)
        except ValueError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        else:
            assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    assert 20 < refused < 100


def test_a_dtype_that_cannot_hold_a_tensor(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensor_file.write(tmp_path / "model.safetensors", {"norm.weight": np.float32([1, 1e6])}, {})
    with pytest.raises(ValueError, match=r"model.safetensors: tensor 'norm.weight': .*float16"):
        jq.interop.load_huggingface(tmp_path, dtype="float16")


def test_our_own_file_does_not_come_back_as_packed_bytes(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    q = jq.QTensor.from_codes(np.ones((4, 2), int), 0.5, scheme="int8")
    jq.save(tmp_path / "model.safetensors", {"w": q})
    with pytest.raises(ValueError, match=r"model.safetensors was written by jq.save.*jq.load"):
        jq.interop.load_huggingface(tmp_path)
