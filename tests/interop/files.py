"""Checkpoints for the importers' tests, written without the code under test."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._files import tensor_file

FIXTURES = Path(__file__).parent / "fixtures"
TYPES = gguf.GGMLQuantizationType
needs_fp4 = pytest.mark.skipif(not hasattr(TYPES, "NVFP4"), reason="This gguf predates NVFP4.")
# Where each block keeps its float16 factors.
HALVES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def assert_matches(tensor, expected):
    """To within 1e-6 of the largest value."""
    values = jq.dequantize(tensor) if isinstance(tensor, jq.QTensor) else tensor
    assert values.shape == expected.shape
    error = np.abs(np.asarray(values, np.float32) - expected).max()
    assert error <= 1e-6 * np.abs(expected).max()


def random_blocks(kind, shape, seed=0):
    """Any bytes at all, but for finite factors. Some of those are negative, and some zero."""
    random = np.random.default_rng(seed)
    length, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = random.integers(256, size=(np.prod(shape) // length, size), dtype=np.uint8)
    for index, at in enumerate(HALVES[kind]):
        factors = random.normal(0, 0.01, (len(blocks), 1)).astype(np.float16)
        factors[1 :: 3 + index] = 0
        blocks[:, at : at + 2] = factors.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, tensors, edit=None, **options):
    """`tensors` holds arrays, and pairs of a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if edit:
        edit(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and TYPES[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_tensors(path):
    with tensor_file.TensorFile(path) as file:
        return {name: file.read(name) for name in file.names}


def edited(folder, tool, config=None, tensors=None):
    """A copy of a tool's checkpoint. Functions edit its quantization_config and its tensors."""
    shutil.copytree(FIXTURES / tool, folder, dirs_exist_ok=True)
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings["quantization_config"])
        (folder / "config.json").write_text(json.dumps(settings))
    if tensors:
        arrays = read_tensors(folder / "model.safetensors")
        tensors(arrays)
        tensor_file.write(folder / "model.safetensors", arrays, {})
    return folder


def words(fields, bits):
    """Each row as int32 words, with its first field in the lowest bits."""
    stream = [sum(int(v) % 2**bits << bits * i for i, v in enumerate(row)) for row in fields]
    size = -(-len(fields[0]) * bits // 32) * 4
    return np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in stream])


def split(folder, count=2):
    """Deals the tensors out to shards in turn, which parts codes from their scales."""
    arrays = read_tensors(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    places = {name: names[index % count] for index, name in enumerate(sorted(arrays))}
    for file in names:
        tensor_file.write(folder / file, {k: v for k, v in arrays.items() if places[k] == file}, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
