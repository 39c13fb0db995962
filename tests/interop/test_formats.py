"""fp8, MXFP4, ModelOpt, auto-round and other packings, on files that those tools wrote."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.interop.files import FIXTURES, assert_matches, edited, read_tensors, words

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")
load = jq.interop.load_huggingface
PADDED, Q_PROJ = "compressed_tensors_padded", "model.layers.0.self_attn.q_proj.weight"
FOLDERS = ["fp8", "fp8_ue8m0", "mxfp4", "compressed_tensors_mxfp8", PADDED]
FOLDERS += [f"modelopt_{kind}" for kind in ("fp8", "nvfp4", "mixed")]
FOLDERS += [f"auto_round_{kind}" for kind in ("awq", "plain", "mx", "nvfp4")]
FOLDERS += [pytest.param("auto_round_gptq", marks=pytest.mark.slow)]  # It has seven widths.


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_tools_own_files_match_its_own_values(folder):
    expected = dict(np.load(FIXTURES / folder / "expected.npz"))
    tensors = load(FIXTURES / folder, dtype="float32")
    quantized = {name: q for name, q in tensors.items() if isinstance(q, jq.QTensor)}
    assert quantized.keys() == expected.keys() - {"x", "y"}
    values = jax.jit(lambda qs: {name: jq.dequantize(q) for name, q in qs.items()})(quantized)
    for name in quantized:
        assert_matches(values[name], expected[name])


@pytest.mark.parametrize("folder", ["modelopt_fp8", "modelopt_mixed"])
def test_a_layer_gives_what_modelopts_own_does(folder):
    expected, q = np.load(FIXTURES / folder / "expected.npz"), load(FIXTURES / folder)[Q_PROJ]
    y = jq.fuse(lambda w, x: x @ w.T)(q, expected["x"])
    np.testing.assert_allclose(y, expected["y"], atol=1e-6)


def test_schemes_dtypes_and_inputs():
    q = load(FIXTURES / "fp8")["proj.weight"]
    assert (q.scheme, q.dtype) == (jq.Scheme("float8_e4m3fn", (128, 128)), jnp.float32)
    assert q.recipe.activations == "float8_e4m3fn" and q.recipe.block == (128, 128)
    experts = load(FIXTURES / "mxfp4")["experts.gate_up_proj"]
    assert (experts.shape, experts.scale.shape, experts.nbytes) == ((2, 64, 24), (2, 2, 24), 1632)
    with pytest.warns(jq.QuantizationWarning, match="to 4-bit floats.*stay float"):
        assert load(FIXTURES / "modelopt_nvfp4")[Q_PROJ].scheme.block == (1, 16)


def test_fp8_tiles_that_overhang_the_matrix(tmp_path):
    def cut(arrays):
        arrays["proj.weight"] = arrays["proj.weight"][:192, :136]

    q = load(edited(tmp_path, "fp8", tensors=cut))["proj.weight"]
    assert_matches(q, np.load(tmp_path / "expected.npz")["proj.weight"][:192, :136])


@pytest.mark.parametrize(
    "scales", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_fp8_with_one_static_scale_under_vllms_names_and_transformers(tmp_path, scales):
    def rename(arrays):
        arrays[f"proj.{scales[0]}"] = arrays.pop("proj.weight_scale_inv")[0, 0]
        arrays[f"proj.{scales[1]}"] = np.float32(0.5)

    static = {"activation_scheme": "static", "weight_block_size": None}
    q = load(edited(tmp_path, "fp8", lambda c: c.update(static), rename))["proj.weight"]
    assert_matches(q[:128, :128], np.load(tmp_path / "expected.npz")["proj.weight"][:128, :128])
    assert q.input_scale.item() == 0.5


def test_each_fp8_expert_has_its_own_static_scale(tmp_path):
    scales = {"experts.down_proj_activation_scale": np.float32([1, 2])}
    edited(
        tmp_path,
        "fp8_ue8m0",
        lambda c: c.update(activation_scheme="static"),
        lambda t: t.update(scales),
    )
    assert load(tmp_path)["experts.down_proj"].input_scale.tolist() == [[[1]], [[2]]]


@pytest.mark.parametrize("folder", ["modelopt_fp8", "modelopt_mixed"])
def test_modelopts_settings_in_their_own_file_alone(tmp_path, folder):
    (edited(tmp_path, folder) / "config.json").write_text('{"torch_dtype": "float32"}')
    chex.assert_trees_all_equal(load(tmp_path), load(FIXTURES / folder), strict=True)


@pytest.mark.slow
def test_an_early_auto_round_config_with_patterns(tmp_path):
    def early(config):
        extra = config["extra_config"]
        config["extra_config"] = {k.rpartition(".")[2]: v for k, v in extra.items() if "*" not in k}
        config |= {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}
        del config["packing_format"]

    edited(tmp_path, "auto_round_gptq", early)
    chex.assert_trees_all_equal(load(tmp_path), load(FIXTURES / "auto_round_gptq"), strict=True)


@pytest.mark.parametrize("version", ["0.17.1", "0.18.0", None])
def test_the_version_decides_where_both_packings_have_one_shape(tmp_path, version):
    codes, bits = np.arange(32 * 8).reshape(32, 8) % 31, 5  # Either way, a row takes two words.
    padded = np.concatenate([words(codes[:, :6], bits), words(codes[:, 6:], bits)], 1)

    def replace(arrays):
        arrays.clear()
        arrays["int5.weight_packed"] = padded if version == "0.17.1" else words(codes, bits)
        arrays["int5.weight_shape"] = np.array(codes.shape)
        arrays["int5.weight_scale"] = np.ones((32, 1), np.float32)
        arrays["int5.weight_zero_point"] = np.zeros((32, 1), np.int8)

    edited(tmp_path, PADDED, lambda config: config.update(version=version), replace)
    if version is None:
        with pytest.raises(ValueError, match="version must be the writer's"):
            load(tmp_path)
    else:
        assert_matches(load(tmp_path)["int5.weight"], codes - 16.0)


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("fp8", {"expert_dtype": "fp4"}, "unsupported expert_dtype 'fp4'"),
        ("fp8", {"weight_block_size": [64, 128]}, r"weight_scale_inv' .* imply \(4, 2\)"),
        ("fp8", {"quant_method": "fbgemm_fp8"}, "unsupported quant_method 'fbgemm_fp8'"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "unsupported quant_algo 'NVFP4_AWQ'"),
        ("modelopt_nvfp4", {"quant_algo": "FP8"}, "has type uint8, and should have float8"),
        ("auto_round_gptq", {"packing_format": "auto_round"}, "symmetric, and its zero points"),
        ("auto_round_gptq", {"packing_format": "auto_round:mlx"}, "unsupported packing_format"),
        ("auto_round_gptq", {"data_type": "fp"}, "unsupported data_type 'fp'"),
        ("auto_round_gptq", {"act_bits": 8}, "integers with activations are unsupported"),
        ("auto_round_mx", {"rotation_config": {"a": 1}}, "rotations of activations"),
        (
            PADDED,
            {"format": "lut-b", "config_groups": {"0": {"weights": {"a": 1}}}},
            "format 'lut-b'",
        ),
    ],
)
def test_what_is_refused_is_named(tmp_path, folder, settings, message):
    with pytest.raises(ValueError, match=message):
        load(edited(tmp_path, folder, lambda config: config.update(settings)))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("model.layers.0.mlp.up_proj.pre_quant_scale", (32,), "pre_quant_scale' is quantized"),
        ("experts.down_proj_weight_scale", (2, 4, 4), "a fused stack of experts"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_not_passed_over(tmp_path, name, shape, message):
    edited(tmp_path, "modelopt_nvfp4", tensors=lambda t: t.update({name: np.ones(shape, "f4")}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("folder", ["fp8", "mxfp4", "modelopt_nvfp4", "auto_round_nvfp4"])
def test_any_part_of_a_weight_is_missed(tmp_path, folder):
    names = read_tensors(FIXTURES / folder / "model.safetensors")
    parts = [n for n in names if ("up_proj" in n or folder == "fp8") and "input" not in n]
    assert len(parts) > 1
    for part in parts:
        with pytest.raises(ValueError, match=r"model\.safetensors.* tensor '.*proj"):
            load(edited(tmp_path, folder, tensors=lambda arrays, part=part: arrays.pop(part)))
