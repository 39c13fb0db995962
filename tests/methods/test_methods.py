"""Each method against plain rounding, on inputs that it has not seen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant import testing
from jaxquant._core.formats import lookup
from jaxquant._methods import gptq
from tests.methods import cases
from tests.methods.cases import DATA, INT4, WEIGHT, K, N, inputs, output_error, quantized

slow = pytest.mark.slow
W8A8 = {"weights": "int8", "activations": "int8"}


def test_the_methods_rank_as_their_papers_say():
    error = {m: output_error(quantized(m)) for m in ("rtn", "awq", "gptq", "auto")}
    assert error["auto"] < 0.8 * min(error["awq"], error["gptq"])
    assert max(error["awq"], error["gptq"]) < 0.5 * error["rtn"]


def test_gptq_keeps_the_form_of_plain_rounding():
    plain, better = (quantized(method)["w"] for method in ("rtn", "gptq"))
    assert jax.tree.structure(better) == jax.tree.structure(plain)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(better)) == [
        jax.typeof(leaf) for leaf in jax.tree.leaves(plain)
    ]


def test_the_sweep_gives_the_codes_of_the_papers_algorithm():
    x, weight, step = inputs(0, 256, width=45).astype(np.float64), WEIGHT[:45], 0.04
    gram = x.T @ x
    left, expected = weight.astype(np.float64), np.zeros(weight.shape)
    inverse = np.linalg.inv(gram)
    for k in np.argsort(-np.diag(gram)):
        expected[k] = np.clip(np.rint(left[k] / step), -8, 7)
        left = left - np.outer(inverse[:, k] / inverse[k, k], left[k] - step * expected[k])
        inverse = inverse - np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    sweep = jax.jit(functools.partial(gptq._sweep, lookup("int4")))
    values = sweep(*gptq._factor(gram.astype(np.float32)), weight, np.full_like(weight, step), None)
    testing.assert_equal(np.rint(values / step), expected)


@pytest.mark.parametrize(
    "options",
    [INT4, pytest.param({"weights": "nf4", "group": 32}, marks=slow)],
    ids=lambda options: options["weights"],
)
def test_hqq_fits_the_weights_better_and_reads_no_data(options):
    plain, fitted = (
        jq.dequantize(quantized(method, data=[DATA[0] * np.nan], **options)["w"]) - WEIGHT
        for method in ("rtn", "hqq")
    )
    assert np.abs(fitted).mean() < 0.99 * np.abs(plain).mean()
    assert np.square(fitted).mean() < np.square(plain).mean()


def test_hqq_keeps_the_faint_weights_of_a_huge_input_near_zero():
    weight = WEIGHT.copy()
    weight[5] *= 1e-3
    error = jq.dequantize(quantized("hqq", weight=weight)["w"]) - weight
    assert np.abs(error[5]).max() < 0.1 * np.abs(error).mean()


@pytest.mark.parametrize("static", [pytest.param(False, marks=slow), True])
def test_smoothing_helps_quantized_activations(static):
    errors = [output_error(quantized(m, **W8A8, static=static)) for m in ("rtn", "smoothquant")]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("method", ["smoothquant", pytest.param("auto", marks=slow)])
def test_a_static_range_is_that_of_the_transformed_input(method):
    served = quantized(method, **W8A8, static=True)["w"]
    transformed = np.concatenate(DATA) * np.asarray(served.codes.input_transform.scale).ravel()
    ends = [served.low.item(), served.high.item()]
    testing.assert_close(ends, [transformed.min(), transformed.max()], rtol=1e-6)


def test_auto_adds_no_transform_that_does_not_pay():
    random = np.random.default_rng(0)
    even, data = random.uniform(-1, 1, (K, N)), [random.normal(size=(128, K)) for _ in range(4)]
    assert quantized("auto", weight=jnp.asarray(even), data=data)["w"].input_transform is None
    spiky = jnp.asarray(random.standard_t(2, (K, N)))
    assert quantized("auto", weight=spiky, data=data)["w"].input_transform.rotation == K


@slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {"weights": "int3"}),
        ("gptq", {"weights": "int2", "narrow": True, "calibration": "absmean", "group": 24}),
        ("gptq", {"weights": "float8_e4m3fn", "block": (32, 16)}),
        ("gptq", {"weights": "float4_e2m1fn", "group": 16, "scale_dtype": "float8_e4m3fn"}),
        ("auto", {"weights": "float4_e2m1fn", "group": 32, "scale_dtype": "float8_e8m0fnu"}),
        ("auto", W8A8),
        ("awq", {"weights": "nf4", "group": 48}),
    ],
    ids=str,
)
def test_every_kind_of_format_gains(method, options):
    plain, better = (quantized(m, **options) for m in ("rtn", method))
    assert output_error(better) < 0.7 * output_error(plain)


def convolve(params, x, groups=1):
    x = x.reshape(2, 8, 8, K)[..., : params["w"].shape[2] * groups]
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, params["w"], (1, 1), "SAME", None, None, numbers, groups)


def by_heads(subscripts, params, x):
    return jnp.einsum(subscripts, x.reshape(-1, 2, 32), params["w"])


def experts(params, x):
    return lax.ragged_dot(x, params["w"], jnp.array([48, 80]))


USES = {
    "transposed": ((N, K), lambda p, x: x @ p["w"].T, True),
    "heads": ((2, 32, N), functools.partial(by_heads, "thd,hdn->tn"), True),
    "batch axis": ((32, 2, N), functools.partial(by_heads, "thd,dhn->thn"), True),
    "experts": ((2, K, N), experts, True),
    "convolution": ((3, 3, 16, 8), convolve, True),
    "grouped convolution": ((3, 3, 8, 8), functools.partial(convolve, groups=2), False),
    "half of the rows": ((K, N), lambda p, x: x[:, :32] @ p["w"][:32], False),
    "both ways": ((K, N), lambda p, x: jnp.hstack([x @ p["w"], x[:, :N] @ p["w"].T / 9]), False),
}


@slow
@pytest.mark.parametrize("use", USES)
def test_every_kind_of_product_gains_and_takes_a_transform_if_it_can(use):
    shape, fn, transforms = USES[use]
    weight = np.random.default_rng(1).standard_t(5, shape).astype(np.float32)
    plain, better = (quantized(method, fn, weight) for method in ("rtn", "auto"))
    assert output_error(better, fn, weight) < 0.75 * output_error(plain, fn, weight)
    assert (better["w"].input_transform is not None) == transforms
    y = jq.fuse(fn, strict=True)(better, cases.HELD_OUT)
    testing.assert_product(y, fn(jq.dequantize_params(better), cases.HELD_OUT))


@slow
@pytest.mark.parametrize(
    ("method", "name"), [("hqq", "w4a16"), ("auto", "w4a16"), ("awq", "nf4"), ("auto", "w8a8")]
)
def test_the_results_run_on_the_kernels(method, name):
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(128, 128)), jnp.bfloat16)}
    x = jnp.asarray(inputs(0, 128, width=128), jnp.bfloat16)
    small = jq.quantize_params(cases.linear, params, jq.Recipe.named(name, method=method), data=[x])
    with jq.implementation("pallas"):
        uses = jq.explain(jq.fuse(cases.linear), small, x[:1])
    assert [use.path for use in uses if use.is_weight] == ["pallas"]
    assert jq.fuse(cases.linear)(small, x).dtype == jnp.bfloat16
