import dataclasses

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.interop import _exporting, gguf_metadata, load_gguf, save_gguf
from tests.interop.exports import assert_same, contents, normal, suggested, weights_under
from tests.interop.files import FIXTURES, TYPES, needs_fp4, random_blocks, write_gguf

NAME = "layers.0.weight"
KINDS = gguf.GGUFValueType


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stored(path):
    """Each tensor's type and bytes, as the gguf library reads them."""
    return {t.name: (t.tensor_type.name, np.array(t.data)) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        pytest.param("MXFP4", marks=needs_fp4),
        "TQ1_0",
        "TQ2_0",
        "IQ4_NL",
    ],
)
def test_an_imported_type_goes_out_with_the_bytes_that_it_had(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(_exporting, "CHUNK", 3 * 512)
    shape = (2, 3, 512)
    blocks = (
        random_blocks(kind, shape) if "IQ" in kind else gguf.quantize(normal(shape), TYPES[kind])
    )
    file_type = gguf.LlamaFileType["MOSTLY_TQ1_0" if kind == "TQ1_0" else "ALL_F32"]
    first = write_gguf(
        tmp_path / "a.gguf", {NAME: (kind, blocks)}, lambda w: w.add_file_type(file_type)
    )
    save_gguf(tmp_path / "b.gguf", load_gguf(first), metadata=gguf_metadata(first))
    assert (tmp_path / "b.gguf").read_bytes() == first.read_bytes()


def test_what_llama_cpp_quantized_goes_out_with_the_bytes_that_it_had(tmp_path):
    source = FIXTURES / "gguf/model.gguf"
    save_gguf(path := tmp_path / "model.gguf", load_gguf(source), metadata=gguf_metadata(source))
    theirs, ours = stored(source), stored(path)
    assert {kind for kind, _ in theirs.values()} >= {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
    np.testing.assert_equal(ours, theirs)
    assert gguf_metadata(path) == gguf_metadata(source)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_every_bit_of_a_type_with_two_levels_comes_back(tmp_path, kind):
    blocks = random_blocks(kind, (2, 3, 512))
    weights = load_gguf(write_gguf(tmp_path / "a.gguf", {NAME: (kind, blocks)}))
    save_gguf(tmp_path / "b.gguf", weights, metadata={})
    np.testing.assert_equal(stored(tmp_path / "b.gguf"), {NAME: (kind, blocks)})


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("Q4_0", jq.Scheme("int4", (1, 32), scale_dtype="bfloat16")),
        slow("Q8_0", jq.Scheme("int8", (1, 32), narrow=True, scale_dtype="float16")),
        slow("TQ2_0", jq.Scheme("int2", (1, 256), narrow=True, scale_dtype="float16")),
        slow("MXFP4", jq.Scheme("float4_e2m1fn", (1, 32), scale_dtype="float8_e8m0fnu")),
        pytest.param(
            "NVFP4",
            jq.Scheme("float4_e2m1fn", (1, 16), scale_dtype="float8_e4m3fn"),
            marks=needs_fp4,
        ),
    ],
)
def test_our_own_codes_mean_the_same_to_the_gguf_library(tmp_path, kind, scheme):
    q = jq.quantize(normal((3, 256)), scheme)
    save_gguf(path := tmp_path / "model.gguf", {NAME: q}, metadata={})
    tensors = stored(path)
    assert tensors[NAME][0] == kind
    factor = tensors["layers.0.scale"][1] if kind == "NVFP4" else 1
    theirs = gguf.dequantize(tensors[NAME][1], TYPES[kind]) * factor
    np.testing.assert_allclose(theirs, jq.dequantize(q), rtol=2e-7 * (kind == "NVFP4"))
    assert_same(load_gguf(path)[NAME], q)


@pytest.mark.parametrize(
    ("recipe", "fault"),
    [
        (jq.Recipe("int8", group=32, scale_dtype="float32"), "float32 scales"),
        (jq.Recipe.named("w8a8"), "int8 activations"),
        (jq.Recipe.named("w8a16"), "groups of 32"),
        slow(jq.Recipe.named("w4a16", method="rtn"), "int4 codes with offsets"),
        slow(jq.Recipe("uint4", group=32, scale_dtype="float16"), "float16 minimums"),
        slow(jq.Recipe("int2", group=256, scale_dtype="float16"), "int2 codes"),
        slow(jq.Recipe.named("w8a8", method="smoothquant"), "input transform"),
        slow(jq.Recipe("float4_e2m1fn", group=32), "float8_e8m0fnu"),
    ],
    ids=repr,
)
def test_a_refusal_writes_nothing_and_names_a_recipe_that_fits(tmp_path, recipe, fault):
    path = tmp_path / "model.gguf"
    with pytest.raises(ValueError, match=f"{NAME}: GGUF cannot hold .*{fault}") as refusal:
        save_gguf(path, weights_under(recipe), metadata={})
    assert not contents(tmp_path)
    save_gguf(path, weights := weights_under(suggested(refusal.value)), metadata={})
    assert_same(load_gguf(path)[NAME], weights[NAME])


def test_arrays_keep_their_dtypes(tmp_path):
    dtypes = "float32", "float16", "float64", jnp.bfloat16, "int8", "int16", "int32", "int64"
    weights = {np.dtype(d).name: np.arange(15).reshape(3, 5).astype(d).T for d in dtypes}
    weights |= {"scalar": np.float32(3), "swapped": np.arange(3, dtype=">i4")}
    save_gguf(path := tmp_path / "model.gguf", weights, metadata={"general.alignment": 64})
    for name, array in load_gguf(path).items():
        np.testing.assert_array_equal(array, weights[name])
        assert (array.dtype.name, array.shape) == (weights[name].dtype.name, weights[name].shape)


def test_metadata_comes_back_the_same_with_the_types_that_llama_cpp_checks(tmp_path):
    typed = {
        "llama.block_count": (2, [KINDS.UINT32]),
        "llama.rope.freq_base": (1e4, [KINDS.FLOAT32]),
        "general.sampling.top_k": (40, [KINDS.INT32]),
        "tokenizer.ggml.add_bos_token": (True, [KINDS.BOOL]),
        "tokenizer.ggml.token_type": ([1, 3], [KINDS.ARRAY, KINDS.INT32]),
        "tokenizer.ggml.scores": ([0, -1.5], [KINDS.ARRAY, KINDS.FLOAT32]),
        "tokenizer.ggml.tokens": (["Ġé", "", "\udcc3"], [KINDS.ARRAY, KINDS.STRING]),
        "negative": (-1, [KINDS.INT32]),
        "large": (2**40, [KINDS.UINT64]),
        "huge": (1e300, [KINDS.FLOAT64]),
        "own": (np.uint8(7), [KINDS.UINT8]),
        "nested": ([[1], [2, 3]], [KINDS.ARRAY, KINDS.ARRAY, KINDS.INT32]),
        "empty": ([], [KINDS.ARRAY]),
    }
    metadata = {key: value for key, (value, _) in typed.items()}
    shards = {"split.no": 0, "split.count": 3, "split.tensors.count": 9}
    save_gguf(path := tmp_path / "model.gguf", {"a": normal((2,))}, metadata=metadata | shards)
    assert gguf_metadata(path) == metadata
    fields = gguf.GGUFReader(path).fields
    assert {key: fields[key].types for key in typed} == {k: t for k, (_, t) in typed.items()}


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    q, one = (
        jq.quantize(normal((3, 256)), jq.Scheme("int4", (1, 32), scale_dtype="bfloat16")),
        normal((1,)),
    )
    for weights, metadata, message in [
        ({NAME: q.T}, {}, "Transpose it"),
        ({NAME: jq.zeros((2, 48), q.scheme)}, {}, "Keep it float"),
        ({NAME: dataclasses.replace(q, scale=q.scale * 2**-20)}, {}, "would round to float16"),
        ({"x" * 64: one}, {}, "63 bytes"),
        ({"a": one.reshape((1,) * 5)}, {}, "4 or fewer"),
        ({"a": np.ones(2, np.uint8)}, {}, "no uint8"),
        ({"a": one}, None, "metadata must be a dict"),
        ({"a": one}, {"key": None}, "'key': it holds None"),
        ({"a": one}, {"key": {"b": 1}}, "'key': it holds"),
        ({"a": one}, {"key": [1, "a"]}, "'key': it holds"),
        ({"a": one}, {"key": 2**64}, "64 bits"),
        ({"a": one}, {"general.alignment": 24}, "power of two"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save_gguf(tmp_path / "new/model.gguf", weights, metadata=metadata)
    assert not contents(tmp_path)
