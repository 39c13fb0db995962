import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import testing
from jaxquant.testing import oracle
from tests.backends.modes import every_mode, exercise, lowered, running_modes
from tests.backends.weights import BF16, F16, F32, check_matmul, operands

FP8 = "float8_e4m3fn"


def takes_it(fn, *args):
    return "jaxquant_one_token" in lowered(fn, *args)


@every_mode
@pytest.mark.parametrize(
    ("k", "fmt", "dtype", "options"),
    [
        (4096, FP8, BF16, {}),
        (2560, "int8", BF16, {"symmetric": False}),
        (768, "uint8", F16, {"scale_dtype": F16}),
        (256, "float8_e5m2", F32, {"scale_dtype": jnp.float8_e8m0fnu}),
        (512, "int8", F32, {"scale_dtype": BF16}),
        (512, "int8", BF16, {"scale_dtype": jnp.float8_e4m3fn}),
    ],
)
def test_schemes(mode, k, fmt, dtype, options):
    x, q = operands(1, k, 24, fmt, None, dtype, **options)
    assert takes_it(jq.matmul, x, q)
    check_matmul(mode, x, q)


@pytest.mark.parametrize(
    ("m", "k", "n", "fmt", "group"),
    [
        (2, 512, 64, "int8", None),
        (1, 576, 64, "int8", None),
        (1, 18944, 8, "int8", None),
        (1, 512, 67, FP8, None),
        (1, 512, 64, "int8", 128),
        (1, 512, 64, "nf4", None),
    ],
)
def test_other_products_stay_on_the_tensor_core(m, k, n, fmt, group):
    assert "jaxquant_weight_only" in lowered(jq.matmul, *operands(m, k, n, fmt, group))


def test_one_token_of_int4_takes_the_portable_tensor_core_kernel():
    assert "jaxquant_portable" in lowered(jq.matmul, *operands(1, 512, 64, "int4", None))


@running_modes
@pytest.mark.parametrize("fmt", ["int8", "uint8"])
def test_every_code_and_offset_decodes_exactly(mode, fmt):
    codes = (np.arange(256)[:, None] + np.arange(256)) % 256 + np.iinfo(fmt).min
    offset = codes[:1, ::-1].astype(fmt)
    q = jq.QTensor.from_codes(codes, 1.0, offset, scheme=jq.Scheme(fmt, (None, 1)), dtype=F32)
    check = functools.partial(testing.assert_equal, expected=codes[77] - offset[0].astype(int))
    exercise(mode, check, jq.matmul, np.eye(256, dtype=F32)[77], q)


@running_modes
@pytest.mark.parametrize(("size", "weight"), [(1e-30, 0.01), (3e38, 1e-5), (1e-30, 1e38)])
@pytest.mark.parametrize("fmt", ["float8_e5m2", FP8, "int8", "uint8"])
def test_the_largest_codes_take_tiny_and_huge_activations(mode, fmt, size, weight):
    q = jq.quantize(jnp.full((16384, 8), weight), jq.Scheme(fmt, (None, 1)))
    x = np.full((1, 16384), size, F32)
    assert takes_it(jq.matmul, x, q)
    check_matmul(mode, x, q)


@every_mode
def test_imported_offsets_and_a_float32_result(mode):
    rng = np.random.default_rng(0)
    scale, offset = rng.normal(size=(1, 16)), rng.normal(128, 30, (1, 16))
    scale[0, 3], offset[0, 3] = 2**-14, -1e5
    codes, scheme = rng.integers(0, 256, (256, 16)), jq.Scheme("uint8", (None, 1))
    q = jq.QTensor.from_codes(codes, *np.float32([scale, offset]), scheme=scheme, dtype=BF16)
    check_matmul(mode, testing.make_array("normal", (1, 256), dtype=BF16), q, F32)


@every_mode
@pytest.mark.parametrize("block", [(None,), None])
def test_weight_stored_as_output_by_input(mode, block):
    x = testing.make_array("normal", (512,), dtype=BF16)
    q = testing.make_tensor("normal", (16, 512), jq.Scheme(FP8, block), dtype=BF16).quantized
    assert takes_it(jq.matmul, q, x)
    check = functools.partial(testing.assert_product, expected=oracle.matmul(q, x))
    exercise(mode, check, jq.matmul, q, x)


@running_modes
def test_nan_stays_in_its_column(mode):
    x, q = operands(1, 256, 16, FP8, None)
    q = dataclasses.replace(q, scale=q.scale.at[0, 5].set(np.nan))
    expected = np.arange(16)[None] == 5
    exercise(mode, lambda y: testing.assert_equal(np.isnan(y), expected), jq.matmul, x, q)


@every_mode
@pytest.mark.parametrize("way", ["batch", "mapped x", "mapped weights", "scan"])
def test_stacks(mode, way):
    x = testing.make_array("normal", (3, 1, 256), dtype=BF16)
    q = testing.make_tensor("normal", (3, 256, 8), jq.Scheme("int8", (1, None, 1)), dtype=BF16)
    fn, x, q = {
        "batch": (jq.matmul, x, q.quantized),
        "mapped x": (jax.vmap(jq.matmul, (0, None)), x, q.quantized[0]),
        "mapped weights": (jax.vmap(jq.matmul, (None, 0)), x[0], q.quantized),
        "scan": (lambda x, q: jax.lax.map(lambda layer: x @ layer, q), x[0], q.quantized),
    }[way]
    assert takes_it(fn, x, q) == (way != "mapped x")
    check = functools.partial(testing.assert_product, expected=oracle.matmul(x, q))
    exercise(mode, check, fn, x, q)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n", "fmt"), [(4096, 14336, FP8), (11008, 4096, "int8")])
def test_real_sizes_give_the_same_bits_on_every_run(k, n, fmt):
    x, q = operands(1, k, n, fmt, None)
    first = x @ q
    testing.assert_product(first, oracle.matmul(x, q))
    assert all(jnp.array_equal(x @ q, first) for _ in range(20))
