import struct
import sys

import chex
import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.interop.files import (
    FIXTURES,
    HALVES,
    TYPES,
    assert_matches,
    needs_fp4,
    random_blocks,
    write_gguf,
)

SHAPE = (4, 512)


@pytest.mark.parametrize("kind", HALVES)
def test_any_block_matches_the_library(tmp_path, kind):
    data = random_blocks(kind, SHAPE)
    [q] = jq.interop.load_gguf(write_gguf(tmp_path / "m.gguf", {"w": (kind, data)})).values()
    assert_matches(q, gguf.dequantize(data, TYPES[kind]))
    assert q.packed.nbytes == q.size * int(kind.lstrip("IQ")[0]) // 8


def test_a_file_that_llama_cpp_quantized():
    path = FIXTURES / "gguf" / "model.gguf"
    tensors, expected = jq.interop.load_gguf(path), gguf.GGUFReader(path).tensors
    assert list(tensors) == [tensor.name for tensor in expected]
    assert len({tensor.tensor_type for tensor in expected}) == 7
    for tensor in expected:
        assert_matches(tensors[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("size", [1.0, 1e-5], ids=["plain", "subnormal scales"])
def test_weights_that_the_library_quantized(tmp_path, kind, size):
    weight = np.random.default_rng(0).normal(0, size, SHAPE).astype(np.float32)
    weight[0, :32], weight[1, :32] = 0, -2 * size
    data = gguf.quantize(weight, TYPES[kind])
    q = jq.interop.load_gguf(write_gguf(tmp_path / "m.gguf", {"w": (kind, data)}))["w"]
    assert_matches(q, gguf.dequantize(data, TYPES[kind]))


@pytest.mark.parametrize("kind", [pytest.param("MXFP4", marks=needs_fp4), "TQ1_0", "TQ2_0"])
def test_small_floats_and_ternary_weights_are_exact(tmp_path, kind):
    weight = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    weight[0, :256] = 0
    data = gguf.quantize(weight, TYPES[kind])
    path = write_gguf(tmp_path / "m.gguf", {"w": (kind, data)})
    for widen in (False, True):
        q = jq.interop.load_gguf(path, widen=widen)["w"]
        np.testing.assert_array_equal(jq.dequantize(q), gguf.dequantize(data, TYPES[kind]))


def nvfp4_blocks(shape):
    """Any bytes at all, but for the one scale that llama.cpp never writes and e4m3 cannot hold."""
    size = *shape[:-1], shape[-1] // 64 * 36
    data = np.random.default_rng(0).integers(255, size=size, dtype=np.uint8)
    data[..., :2] = 0x7F, 0
    return data


@needs_fp4
@pytest.mark.parametrize(
    ("shape", "factor"), [(SHAPE, None), (SHAPE, [0.25]), ((3, *SHAPE), [0.5, 2, 8])]
)
def test_nvfp4_takes_its_factor_along(tmp_path, shape, factor):
    tensors = {"up.weight": ("NVFP4", data := nvfp4_blocks(shape))}
    expected = gguf.dequantize(data, TYPES.NVFP4)
    if factor:
        tensors["up.scale"] = np.float32(factor)
        expected = expected * np.float32(factor).reshape(*shape[:-2], 1, 1)
    path = write_gguf(tmp_path / "m.gguf", tensors)
    for keep in (None, lambda name: name.endswith(".weight")):
        [q] = jq.interop.load_gguf(path, keep=keep).values()
        np.testing.assert_array_equal(jq.dequantize(q), expected)


@needs_fp4
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": ("TQ2_0", np.full((1, 66), 3, np.uint8))}, "has the code 2"),
        ({"w": ("MXFP4", np.full((1, 17), 255, np.uint8))}, "must be finite"),
        ({"w": ("NVFP4", nvfp4_blocks(SHAPE)), "w.scale": np.ones(4, "f4")}, "one for each expert"),
        ({"w": ("NVFP4", nvfp4_blocks(SHAPE)), "w.scale": np.float32([np.nan])}, "must be finite"),
    ],
)
def test_values_that_no_writer_gives(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=rf"m\.gguf: tensor 'w': .*{message}"):
        jq.interop.load_gguf(write_gguf(tmp_path / "m.gguf", tensors))


def test_codes_and_scales_are_the_files_own(tmp_path):
    nibbles = np.arange(16, dtype=np.uint8) | 3 << 4
    signed = np.concatenate([np.float16([-0.5]).view(np.uint8), nibbles])
    flat = np.concatenate([np.float16([0, 1.5]).view(np.uint8), nibbles])
    path = write_gguf(tmp_path / "m.gguf", {"a": ("Q4_0", signed), "b": ("Q4_1", flat)})
    a, b = jq.interop.load_gguf(path).values()
    assert a.unpack().tolist() == [*range(-8, 8), *[-5] * 16]
    assert (a.scale.tolist(), a.scale.dtype, a.offset) == ([-0.5], np.float16, None)
    assert (b.unpack().tolist(), b.scale.tolist(), b.offset.tolist()) == ([0] * 32, [1], [-1.5])


def test_stacked_experts_read_in_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxquant.interop._building.CHUNK", 1)
    data = random_blocks("Q4_K", (5, *SHAPE))
    q = jq.interop.load_gguf(write_gguf(tmp_path / "m.gguf", {"w": ("Q4_K", data)}))["w"]
    assert_matches(q, gguf.dequantize(data, TYPES.Q4_K))


def test_plain_types_keep_their_dtype_and_values(tmp_path):
    values = np.arange(6).reshape(2, 3) - 2
    arrays = {t: values.astype(t) for t in ("float32", "float16", "int8", "int32", "bfloat16")}
    arrays |= {"int64": values << 40, "float64": values / 3}
    stored = arrays | {"bfloat16": ("BF16", arrays["bfloat16"].view(np.uint8))}
    path = write_gguf(tmp_path / "m.gguf", stored, lambda writer: writer.add_custom_alignment(128))
    chex.assert_trees_all_equal(jq.interop.load_gguf(path), arrays, strict=True)


def test_dtype_and_widen(tmp_path):
    blocks = {kind: (kind, random_blocks(kind, SHAPE)) for kind in ("Q3_K", "Q5_1", "Q4_0")}
    path = write_gguf(tmp_path / "m.gguf", blocks | {"f": np.ones(2, "f4"), "i": np.ones(2, "i4")})
    wide = jq.interop.load_gguf(path, widen=True, dtype=jnp.bfloat16)
    assert [wide[kind].scheme.format for kind in blocks] == ["int4", "uint8", "int4"]
    assert [tensor.dtype for tensor in wide.values()] == [jnp.bfloat16] * 4 + [jnp.int32]
    for kind, data in blocks.values():
        assert_matches(wide[kind].astype("float32"), gguf.dequantize(data, TYPES[kind]))
    with pytest.raises(TypeError, match="dtype must be one of"):
        jq.interop.load_gguf(path, dtype="int8")


def add_keys(writer):
    writer.add_token_list(["a", "é", "<s>"])
    writer.add_token_scores([0.5, -1.0, 0.0])
    writer.add_bool("flag", True)
    writer.add_array("nested", [[1, 2], [3]])


@pytest.fixture
def path(tmp_path):
    tensors = {name: ("Q8_0", random_blocks("Q8_0", SHAPE)) for name in ("first", "second")}
    return write_gguf(tmp_path / "my modèle.gguf", tensors, add_keys)


def test_metadata_and_a_path_from_home(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    assert list(jq.interop.load_gguf(f"~/{path.name}")) == ["first", "second"]
    assert jq.interop.gguf_metadata(f"~/{path.name}") == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": ["a", "é", "<s>"],
        "tokenizer.ggml.scores": [0.5, -1.0, 0.0],
        "flag": True,
        "nested": [[1, 2], [3]],
    }


def test_shards(tmp_path):
    arrays = {name: np.full(3, index, "f4") for index, name in enumerate("abc")}
    write_gguf(tmp_path / "m.gguf", arrays, add_keys, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    for shard in (first, second):
        chex.assert_trees_all_equal(jq.interop.load_gguf(shard), arrays)
        assert jq.interop.gguf_metadata(shard)["flag"]
    renamed = second.rename(tmp_path / "m.gguf")
    with pytest.raises(FileNotFoundError, match=f"needs the shard {second.name}"):
        jq.interop.load_gguf(first)
    with pytest.raises(ValueError, match=r"m\.gguf is one of 2 shards"):
        jq.interop.load_gguf(renamed)
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=f"{second.name} is not shard 2"):
        jq.interop.load_gguf(first)


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 4), "version 4.*Upgrade"),
        (b"GGUF", 0, struct.pack(">I", 3), "little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), r"claims \d+ tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), r"claims \d+ metadata keys"),
        (b"architecture", 4, struct.pack("<Q", 2**40), "architecture' claims"),
        (b"ggml.scores", 8, struct.pack("<Q", 2**62), r"ggml\.scores' claims \d+ items"),
        (b"flag", 0, struct.pack("<I", 99), "'flag' has the unknown"),
        (b"second", 0, struct.pack("<I", 2**31), r"'second' claims \d+ axes"),
        (b"second", 4, struct.pack("<QQ", 2**40, 2**40), "'second' claims shape"),
        (b"second", 4, struct.pack("<Q", 2**40), "'second'.* past the end"),
        (b"second", 4, struct.pack("<Q", 500), "'second'.*not Q8_0 blocks"),
        (b"second", 12, struct.pack("<Q", 0), "'second' claims shape"),
        (b"first", 12, struct.pack("<Q", 5), "'first'.* needs 2720 bytes, and has 2176"),
        (b"first", 20, struct.pack("<I", TYPES.Q4_0), "'first'.* needs 1152 bytes, and has 2176"),
        (b"second", 20, struct.pack("<I", 200), "'second' has the unsupported type 200"),
        (b"second", 24, struct.pack("<Q", 2**63), "'first'|'second'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(path, after, skip, value, message):
    data = bytearray(path.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(value)] = value
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"modèle.gguf.*({message})"):
        jq.interop.load_gguf(path)


def test_a_file_cut_anywhere(path):
    data = path.read_bytes()
    for length in [*range(400), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"modèle.gguf is (truncated|not a GGUF)") as error:
            jq.interop.load_gguf(path)
    assert "tensor 'second'" in str(error.value)


def test_fuzzed_headers_load_or_name_the_file(path):
    data, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(1000):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(data.index(b"second") + 38, size=2)] = random.choice(
            [0, 1, 8, 9, 127, 255, random.integers(256)], 2
        )
        path.write_bytes(changed)
        try:
            tensors = jq.interop.load_gguf(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert [q.shape for q in tensors.values()] in ([SHAPE] * 2, [])
    assert 500 < refused < 1000


def test_other_files(path):
    with pytest.raises(ValueError, match=r"model\.safetensors is not a GGUF file"):
        jq.interop.load_gguf(FIXTURES / "awq" / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"nope\.gguf"):
        jq.interop.load_gguf(path.parent / "nope.gguf")


@pytest.mark.parametrize(
    ("kind", "what"), [("IQ2_XS", "table of vectors"), ("Q8_K", "activations")]
)
def test_an_unsupported_type(tmp_path, kind, what):
    data = np.zeros(gguf.quant_shape_to_byte_shape(SHAPE, TYPES[kind]), np.uint8)
    path = write_gguf(tmp_path / "m.gguf", {"w": (kind, data), "b": np.ones(2, "f4")})
    with pytest.raises(ValueError, match=rf"m\.gguf: tensor 'w' .* type {kind}, .*{what}"):
        jq.interop.load_gguf(path)
    assert list(jq.interop.load_gguf(path, keep=lambda name: name != "w")) == ["b"]


@pytest.mark.parametrize(("kind", "at"), [("Q8_0", 0), ("Q4_K", 0), ("Q4_1", 2)])
@pytest.mark.filterwarnings("error")
def test_a_factor_that_is_not_finite(tmp_path, kind, at):
    data = random_blocks(kind, SHAPE)
    data[2, at : at + 2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(ValueError, match=r"m\.gguf: tensor 'w': .*\(2, 0\).*must be finite"):
        jq.interop.load_gguf(write_gguf(tmp_path / "m.gguf", {"w": (kind, data)}))


def test_the_missing_extra_says_how_to_install_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"pip install gguf.*jaxquant\[interop\]"):
        jq.interop.load_gguf(path)
