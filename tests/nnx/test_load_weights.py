import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from tests.files.models import RECIPE, TOKENS, Direct, Stack, Tiny, X, abstract, drawn, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")
# Plain rounding adds no input transform, so a test can work out the scale of an input.
STATIC = jq.Recipe.named("w8a8", static=True, method="rtn")


@pytest.fixture(scope="module")
def small():
    return jq.nnx.quantize_model(Tiny(), RECIPE)


def linear(**options):
    return nnx.Linear(64, 32, use_bias=False, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("target", ["abstract", "float", "quantized", "prepared"])
def test_weights_go_into_any_kind_of_model(target, small):
    model = {
        "abstract": lambda: abstract(Tiny),
        "float": lambda: Tiny(1),
        "quantized": lambda: nnx.eval_shape(lambda: jq.nnx.quantize_model(Tiny(), "w8a16")),
        "prepared": lambda: jq.nnx.prepare(Tiny(1), jq.Recipe("int4", learn_scale=True)),
    }[target]()
    before = jax.tree.structure(nnx.state(model))
    loaded = jq.nnx.load_weights(model, weights_of(small))
    np.testing.assert_array_equal(loaded(TOKENS), small(TOKENS))
    assert loaded.embed.embedding is loaded.twin.embedding
    assert isinstance(loaded.out.kernel, jq.nnx.Quantized)
    assert jax.tree.structure(nnx.state(loaded)) == jax.tree.structure(nnx.state(small))
    assert jax.tree.structure(nnx.state(model)) == before


def test_a_state_and_equal_ties_are_weights_too(small):
    weights = weights_of(small)
    weights["twin/embedding"] = jax.tree.map(jnp.copy, weights["embed/embedding"])
    for given in (weights, nnx.state(small)):
        loaded = jq.nnx.load_weights(abstract(Tiny), given)
        np.testing.assert_array_equal(loaded(TOKENS), small(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("out/bias"), "lacks out/bias"),
        (lambda w: w.update({"out/weight": w.pop("out/kernel")}), "no out/weight.*out/kernel"),
        (lambda w: w.update({"embed/embedding": w["embed/embedding"].T}), "embedding: .*Transpose"),
        (lambda w: w.update({"out/bias": np.zeros(3)}), r"out/bias: .*\(3,\).*\(64,\)"),
        (lambda w: w.update({"out/bias": np.zeros(64, int)}), "out/bias: .*int64"),
        (lambda w: w.update({"out/bias": "zeros"}), "out/bias: .*str"),
        (lambda w: w.update({"out/bias": w["out/kernel"][:, 0]}), "out/bias: .*dequantize"),
        (lambda w: w.update({"twin/embedding": np.ones((40, 64))}), "twin/embedding are one"),
        (lambda w: w.update({"out": {"bias": np.zeros(64)}}), "out/bias twice"),
    ],
)
def test_bad_weights_are_named(change, message, small):
    weights = weights_of(small)
    change(weights)
    with pytest.raises((ValueError, TypeError), match=message):
        jq.nnx.load_weights(abstract(Tiny), weights)


def test_an_array_does_not_replace_codes(small):
    with pytest.raises(TypeError, match=r"out/kernel: .*float model"):
        jq.nnx.load_weights(small, weights_of(small) | {"out/kernel": np.ones((64, 64))})


@pytest.mark.parametrize("block", [(1, 32), None, (32, 32)])
@pytest.mark.parametrize("stored", ["out x in", "in x out"])
def test_codes_lie_as_the_kernels_read_them(block, stored):
    codes = np.random.default_rng(0).integers(-8, 8, (32, 64))
    if stored == "out x in":
        q = jq.QTensor.from_codes(codes, 0.5, scheme=jq.Scheme("int4", block)).T
    else:
        q = jq.QTensor.from_codes(codes.T, 0.5, scheme=jq.Scheme("int4", block and block[::-1]))
    layer = jq.nnx.load_weights(abstract(linear), {"kernel": q})
    np.testing.assert_array_equal(layer.kernel[...].unpack(), codes.T)
    assert layer.kernel[...].packed.shape == (32, 32)
    with jq.implementation("pallas"):  # Raises unless a kernel takes the product.
        assert "weight-only kernel" in str(jq.explain(lambda m, x: m(x), layer, X))


def test_one_scale_for_a_stack_is_repeated_for_scan():
    q = jq.quantize(Stack().layers.kernel[...], "int8")
    model = jq.nnx.load_weights(abstract(Stack), {"layers/kernel": q})
    w = jq.dequantize(q)
    np.testing.assert_allclose(model(X), X @ w[0] @ w[1] @ w[2], atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_a_recipe_quantizes_the_inputs(static):
    recipe = jq.Recipe.named("w8a8", static=static, method="rtn")
    made = jq.nnx.quantize_model(linear(), recipe, data=[X])
    weights = {"kernel": made.kernel[...]}
    scales = {"kernel": np.abs(X).max(keepdims=True) / np.float32(127)} if static else None
    loaded = jq.nnx.load_weights(abstract(linear), weights, recipe=recipe, input_scales=scales)
    np.testing.assert_array_equal(loaded(X), made(X))
    np.testing.assert_array_equal(jq.nnx.load_weights(made, weights)(X), made(X))
    assert not np.array_equal(jq.nnx.load_weights(linear(), weights)(X), made(X))
    if static:
        with pytest.raises(ValueError, match=r"kernel: .*input_scales"):
            jq.nnx.load_weights(linear(), weights, recipe=recipe)
        with pytest.raises(ValueError, match="input_scales has kernel"):
            jq.nnx.load_weights(linear(), weights, input_scales=scales)


def test_the_weights_of_quantize_params_bring_their_recipes():
    def model(params, x):
        return x @ params["kernel"]

    small = jq.quantize_params(model, {"kernel": linear().kernel[...]}, STATIC, data=[X])
    loaded = jq.nnx.load_weights(abstract(linear), small)
    np.testing.assert_allclose(loaded(X), jq.fuse(model)(small, X), atol=1e-6)


def test_floats_take_the_models_dtype_and_statistics_are_required():
    def make():
        return nnx.BatchNorm(4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    weights = dict.fromkeys(("scale", "bias"), np.ones(4))
    with pytest.raises(ValueError, match="lacks mean, var"):
        jq.nnx.load_weights(make(), weights)
    loaded = jq.nnx.load_weights(abstract(make), weights | {"mean": X[0, :4], "var": X[1, :4]})
    assert isinstance(loaded.scale[...], jax.Array) and loaded.scale.dtype == jnp.bfloat16


def test_abstract_random_streams_get_keys():
    dropout = jq.nnx.load_weights(abstract(lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0))), {})
    assert 0.3 < (dropout(X) == 0).mean() < 0.7


@pytest.mark.parametrize("recipe", [jq.Recipe("int8"), STATIC])
def test_codes_go_to_a_parameter_that_methods_multiply_by(recipe):
    made = jq.nnx.quantize_model(Direct(), recipe, data=[X])
    weights = {"w": made.w.get_raw_value()}
    scales = {"w": np.abs(X).max() / np.float32(127)} if recipe.static else None
    loaded = jq.nnx.load_weights(abstract(Direct), weights, recipe=recipe, input_scales=scales)
    for model in (loaded, jq.nnx.load_weights(made, weights)):
        np.testing.assert_array_equal(model(X), made(X))


@pytest.mark.parametrize("make", [linear, Direct])
def test_ranges_among_the_weights_replace_the_models(make):
    recipe = jq.Recipe.named("w8a8", static=True)
    narrow, wide = (jq.nnx.quantize_model(make(), recipe, data=[x]) for x in (X, 8 * X))
    for target in (narrow, nnx.eval_shape(lambda: narrow)):
        loaded = jq.nnx.load_weights(target, weights_of(wide))
        np.testing.assert_array_equal(loaded(8 * X), wide(8 * X))


@pytest.mark.parametrize(("make", "name"), [(linear, "kernel"), (Direct, "w")])
def test_a_static_range_does_not_outlive_its_input_transform(make, name):
    model = jq.nnx.quantize_model(make(), STATIC, data=[X])
    q = weights_of(model)[name]
    transform = jq.InputTransform(0, scale=np.full(64, 8.0, np.float32))
    smoothed = jq.QTensor.from_codes(
        q.unpack(), q.scale / 8, scheme=q.scheme, input_transform=transform
    )
    with pytest.raises(ValueError, match=f"{name}: .*another input transform"):
        jq.nnx.load_weights(model, {name: smoothed})
    scales = {name: 8 * np.abs(X).max() / np.float32(127)}
    loaded = jq.nnx.load_weights(model, {name: smoothed}, input_scales=scales)
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-5)


def test_only_a_weights_own_range_answers_for_its_new_transform():
    model = nnx.Sequential(linear(), nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    plain, smoothed = (
        jq.nnx.quantize_model(model, jq.Recipe.named("w8a8", static=True, method=method), data=[X])
        for method in ("rtn", "smoothquant")
    )
    state = dict(nnx.to_flat_state(nnx.state(plain)))
    np.testing.assert_array_equal(jq.nnx.load_weights(smoothed, state)(X), plain(X))
    some = {path: v for path, v in state.items() if path[1:3] != (0, "dot_general")}
    with pytest.raises(ValueError, match=r"layers/0/kernel: .*another input transform"):
        jq.nnx.load_weights(smoothed, some)


@pytest.mark.parametrize(
    ("recipe", "rule"),
    [
        (jq.Recipe("int4", group=16, activations="int8"), "w8a8"),
        (jq.Recipe("int8", block=(16, 16)), None),
    ],
)
def test_a_file_records_the_recipe_that_loaded_codes_have(recipe, rule, tmp_path):
    made, path = jq.nnx.quantize_model(linear(), recipe), tmp_path / "model.safetensors"
    jq.save(path, jq.nnx.load_weights(linear(), weights_of(made), recipe=rule))
    np.testing.assert_array_equal(jq.load(path, like=made)(X), made(X))


@pytest.mark.parametrize("make", [linear, Direct])
def test_an_abstract_model_is_prepared_with_static_ranges_to_load_into(make, tmp_path):
    def prepare(model):
        return jq.nnx.prepare(model, jq.Recipe.named("w8a8", static=True), data=[X])

    made, path = prepare(make()), tmp_path / "model.safetensors"
    jq.save(path, made)
    loaded = jq.load(path, like=prepare(nnx.eval_shape(make)))
    np.testing.assert_array_equal(loaded(X), made(X))
    with pytest.raises(TypeError, match="prepare that outside eval_shape"):
        nnx.eval_shape(lambda: prepare(make()))


def test_a_recipe_that_reaches_no_codes_is_refused(small):
    with pytest.raises(ValueError, match=r"'\*', which matches no QTensor.*quantize_model"):
        jq.nnx.load_weights(abstract(linear), {"kernel": np.ones((64, 32))}, recipe="w8a8")
    weights = weights_of(small) | {"out/kernel": np.ones((64, 64))}
    with pytest.raises(ValueError, match=r"'out/\*', which matches no QTensor"):
        jq.nnx.load_weights(abstract(Tiny), weights, recipe={"out/*": "w8a8", "*": "w4a16"})


class TiedHead(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(40, 64, embedding_init=drawn, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        return jnp.dot(self.embed(tokens), self.embed.embedding[...].T)


def test_codes_go_to_a_layers_weight_that_a_method_reads_too():
    made = jq.nnx.quantize_model(TiedHead(), "w8a16", data=[TOKENS])
    loaded = jq.nnx.load_weights(abstract(TiedHead), weights_of(made))
    np.testing.assert_array_equal(loaded(TOKENS), made(TOKENS))


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (jnp.float16, np.array([-np.inf, 65504], jnp.float32), jnp.array([0, 1e6], jnp.bfloat16)),
        (jnp.int32, np.array([-1, 2**31 - 1]), np.array([0, 2**31])),
    ],
)
def test_a_cast_may_not_overflow(dtype, fits, overflows):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(2, dtype)))
    np.testing.assert_array_equal(jq.nnx.load_weights(model, {"w": fits})["w"][...], fits)
    with pytest.raises(ValueError, match=rf"w: it holds .* \(1,\), but {np.dtype(dtype)} cannot"):
        jq.nnx.load_weights(model, {"w": overflows})


@pytest.mark.parametrize(("fmt", "is_fast"), [("float8_e4m3fn", True), ("int8", False)])
def test_fp8_codes_in_another_scheme_keep_fast_accumulation(fmt, is_fast):
    weights = {"kernel": jq.quantize(jnp.ones((64, 32)), fmt)}
    recipe = jq.Recipe.named("fp8", fast_accumulation=True)
    loaded = jq.nnx.load_weights(abstract(linear), weights, recipe=recipe)
    assert ("fast_accumulation=True" in repr(loaded.dot_general)) == is_fast
