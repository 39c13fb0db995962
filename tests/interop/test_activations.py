"""An imported layer quantizes its inputs as its checkpoint says."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxquant as jq
from tests.interop.files import FIXTURES, edited

load = jq.interop.load_huggingface
X = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
FP8 = jnp.float8_e4m3fn


@pytest.fixture(scope="module")
def tensors():
    return load(FIXTURES / "compressed_tensors")


def rounded(x, format, group=64, scale=None):
    groups, largest = x.reshape(len(x), -1, group), 127 if format == "int8" else 448
    scale = scale or np.abs(groups).max(-1, keepdims=True) / np.float32(largest)
    codes = np.clip(groups / scale, -largest, largest)
    codes = np.rint(codes) if format == "int8" else codes.astype(FP8).astype(np.float32)
    return (codes * scale).reshape(x.shape)


def assert_multiplies(y, x, q):
    np.testing.assert_allclose(y, x @ np.asarray(jq.dequantize(q)).T, atol=1e-5)


def outline():
    return nnx.eval_shape(lambda: nnx.Linear(64, 32, use_bias=False, rngs=nnx.Rngs(0)))


def layer_of(q, **options):
    return jq.nnx.load_weights(outline(), {"kernel": q.T}, **options)


class Direct(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros((32, 64)))

    def __call__(self, x):
        return x @ self.w[...].T


fused = jq.fuse(lambda w, x: x @ w.T)
CASES = {"int8.weight": rounded(X, "int8"), "fp8.weight": rounded(X, "fp8", scale=0.25)}


@pytest.mark.parametrize("name", CASES)
def test_every_way_into_a_model_follows_the_checkpoint(tensors, name, tmp_path):
    q, path = tensors[name], tmp_path / "model.safetensors"
    assert_multiplies(fused(q, X), CASES[name], q)
    assert_multiplies(jq.nnx.load_weights(Direct(), {"w": q})(X), CASES[name], q)
    assert_multiplies(layer_of(q)(X), CASES[name], q)
    jq.save(path, layer_of(q))
    assert_multiplies(jq.load(path, like=outline())(X), CASES[name], q)


def test_it_is_still_a_qtensor_and_its_scale_still_an_array(tensors):
    q = tensors["fp8.weight"]
    assert isinstance(q, jq.QTensor) and "static float8_e4m3fn inputs" in repr(q)
    assert q.input_scale.item() == tensors["fp8.input_scale"].item() == 0.25
    assert_multiplies(X @ q.T, X, q)
    assert (
        type(load(FIXTURES / "compressed_tensors", activations=False)["fp8.weight"]) is jq.QTensor
    )


def test_the_users_own_recipe_and_scales_win(tensors):
    q, static = tensors["fp8.weight"], jq.Recipe.named("fp8", static=True)
    assert_multiplies(layer_of(q, recipe="w8a16")(X), X, q)
    assert_multiplies(layer_of(q, recipe=static)(X), CASES["fp8.weight"], q)
    wide = layer_of(q, recipe=static, input_scales={"kernel": 3.0})
    assert_multiplies(wide(X), rounded(X, "fp8", scale=3.0), q)


@pytest.mark.slow
def test_a_stack_keeps_the_scale_of_each_layer(tensors, tmp_path):
    other = edited(tmp_path, "compressed_tensors", None, lambda t: t["fp8.input_scale"].fill(3))
    layers = tensors["fp8.weight"], load(other)["fp8.weight"]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    moved = stack.astype("bfloat16").reshape(2, 4, 8, 64).transpose(1, 0, 2, 3)[:2]
    assert moved.input_scale.tolist() == [[[[0.25]], [[3]]]]
    ys = jq.fuse(lambda ws: jax.lax.map(lambda w: X @ w.T, ws))(stack)
    assert_multiplies(ys[1], rounded(X, "fp8", scale=3.0), layers[1])
    assert stack[1].input_scale.tolist() == [[3]]


def test_concatenating_keeps_the_recipe(tensors, tmp_path):
    other = edited(tmp_path, "compressed_tensors", None, lambda t: t["fp8.input_scale"].fill(3))
    a, b = tensors["fp8.weight"], load(other)["fp8.weight"]
    assert jq.concatenate([a, b]).input_scale.tolist() == [[3]]
    assert jq.concatenate([a[None], b[None]]).input_scale.tolist() == [[[0.25]], [[3]]]
    assert jq.concatenate([tensors["int8.weight"]] * 2).recipe.activations == "int8"
    with pytest.raises(ValueError, match="quantize their inputs differently"):
        jq.concatenate([a.served.codes, b])


def test_files_keep_the_recipes(tensors, tmp_path):
    jq.save(path := tmp_path / "weights.safetensors", tensors)
    for back in (
        jq.load(path),
        jq.load(path, like=tensors),
        serialization.from_bytes(tensors, serialization.to_bytes(tensors)),
    ):
        chex.assert_trees_all_equal(back, tensors)


def test_a_model_that_was_saved_with_float_inputs_still_opens(tensors, tmp_path):
    q = tensors["fp8.weight"]
    jq.save(path := tmp_path / "model.safetensors", layer_of(q, recipe="w8a16"))
    assert_multiplies(jq.load(path, like=layer_of(q))(X), X, q)


def with_inputs(folder, **settings):
    def edit(config):
        [group] = (g for g in config["config_groups"].values() if g["targets"] == ["fp8_tiles"])
        group["input_activations"] = {"type": "float", **settings}

    return load(edited(folder, "compressed_tensors", edit))["fp8_tiles.weight"]


def test_inputs_in_groups(tmp_path):
    q = with_inputs(tmp_path, dynamic=True, strategy="group", group_size=32)
    for y in (fused(q, X), layer_of(q)(X)):
        assert_multiplies(y, rounded(X, "fp8", 32), q)


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        ({"type": "int", "symmetric": False}, "with zero points"),
        ({"num_bits": 4, "dynamic": "local"}, "to 4-bit floats"),
        ({"dynamic": True, "strategy": "tensor"}, "with dynamic scales by tensor"),
        ({"dynamic": True, "scale_dtype": "torch.uint8"}, "with scales that are powers of two"),
        ({}, "by a static scale that is missing"),
    ],
)
def test_inputs_that_no_recipe_describes_stay_float(tmp_path, settings, how):
    with pytest.warns(jq.QuantizationWarning, match=f"fp8_tiles.weight {how}.*stay float"):
        assert type(with_inputs(tmp_path, **settings)) is jq.QTensor
