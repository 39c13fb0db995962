"""The values of fake_quantize, of differentiable tensors, and of stochastic rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxquant as jq
from jaxquant.testing import assert_close, assert_equal, make_array, oracle
from tests.strategies import hostile_arrays, input_dtypes, layouts, seeds

TINY = 2.0**-126
FAMILIES = (
    jq.Scheme("int4", (8, 1), symmetric=False, scale_dtype=jnp.bfloat16),
    jq.Scheme("float4_e2m1fn", (16,), scale_dtype=jnp.float8_e4m3fn),
    jq.Scheme("nf4", (None,)),
)


def name_of(scheme):
    return scheme.format


def bits(x):
    """With every NaN made the same, since devices differ in its payload."""
    x = np.asarray(x)
    return np.where(np.isnan(x), np.asarray(np.nan, x.dtype), x).view(f"u{x.dtype.itemsize}")


def assert_faked(actual, x, scheme, **params):
    expected = oracle.fake_quantize(x, scheme, **params)
    assert actual.dtype == expected.dtype
    # A subnormal result counts as zero, whether or not the device flushes it.
    actual = np.asarray(actual).astype(np.float64)
    assert_equal(np.where((np.abs(actual) < TINY) & (expected == 0), 0, actual), expected)


def check(shape, scheme, dtype, seed, calibrated):
    other_data = make_array("normal", shape, seed=seed)
    params = {} if calibrated else oracle.calibrate(other_data, scheme)._asdict()

    @jax.jit
    def both(x, params):
        round_trip = jq.dequantize(jq.quantize(x, scheme, **params))
        return jq.fake_quantize(x, scheme, **params), round_trip

    for x in hostile_arrays(shape, scheme, dtype, seed):
        y, round_trip = both(x, params)
        assert_faked(y, x, scheme, **params)
        assert_equal(bits(y), bits(np.where(np.isnan(x), x, round_trip)))


@settings(max_examples=5)
@given(layouts(), input_dtypes, seeds, st.booleans())
def test_it_is_the_round_trip_bit_for_bit(layout, dtype, seed, calibrated):
    check(*layout, dtype, seed, calibrated)


def test_float64():
    with jax.enable_x64(True):
        scheme = jq.Scheme("uint4", (4,), scale_dtype=jnp.float64)
        check((7,), scheme, jnp.float64, seed=0, calibrated=True)


def test_vmap_and_differentiation_change_no_value():
    scheme = FAMILIES[0]
    xs = np.stack(list(hostile_arrays((9, 21), scheme, jnp.bfloat16, seed=0)))
    mapped = jax.vmap(lambda x: jq.fake_quantize(x, scheme))
    for x, y in zip(xs, jax.jit(lambda xs: jax.vjp(mapped, xs)[0])(xs), strict=True):
        assert_faked(y, x, scheme)


@pytest.mark.parametrize(
    ("name", "ends"), [("int4", [-8, 7]), ("float8_e4m3fn", [-448, 448]), ("nf4", [-1, 1])]
)
def test_huge_values_saturate_and_nan_stays(name, ends):
    # x + stop_gradient(q - x) would give 0 for the first two.
    x = np.float32([-1e30, 1e30, -np.inf, np.inf, np.nan])
    assert_equal(jq.fake_quantize(x, name, scale=1.0), [*ends, *ends, np.nan])


def test_ties_go_to_even_before_the_offset_under_a_constant_scale():
    fake = jax.jit(lambda x: jq.fake_quantize(x, "int8", scale=7.0, offset=3))
    assert_equal(fake(np.float32([45.5, 17.5, -31.5, 3.5])), [42, 14, -28, 0])


def test_python_numbers_are_float32():
    y = jq.fake_quantize([0.3, 2], "int4", scale=0.25)
    assert y.dtype == jnp.float32
    assert_equal(y, [0.25, 1.75])


@pytest.mark.parametrize(
    ("x", "name", "options", "message"),
    [
        ([1.0], "int9", {}, "int8"),
        (np.arange(3), "int8", {}, "int"),
        ([1.0], "int8", {"scale": 0.0}, "positive"),
        ([1.0], "int8", {"scale": -1.0}, "positive"),
        ([1.0], "int8", {"scale": np.inf}, "finite"),
        ([1.0], "int8", {"scale": np.ones(3)}, "shape"),
        ([1.0], "int4", {"scale": 1.0, "offset": 8}, "offset"),
        ([1.0], "nf4", {"scale": 1.0, "offset": 0}, "offset"),
    ],
)
def test_bad_input(x, name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.fake_quantize(x, name, **options)


@pytest.mark.parametrize("scheme", FAMILIES, ids=name_of)
def test_a_differentiable_tensor_holds_the_same_numbers_as_floats(scheme):
    @jax.jit
    def quantize(x):
        q = jq.quantize(x, scheme, differentiable=True)
        return q, q.unpack(), jq.dequantize(q)

    x = make_array("outliers", (9, 21), dtype=jnp.bfloat16)
    (q, codes, y), expected = quantize(x), oracle.quantize(x, scheme)
    assert (q.shape, q.dtype) == (x.shape, x.dtype)
    assert {leaf.dtype for leaf in (codes, *jax.tree.leaves(q))} == {np.dtype(np.float32)}
    assert_equal(q.scale, expected.scale)
    assert_faked(y, x, scheme)
    # With those scales the codes give those values, so a codebook's are entries, not indices.
    assert_equal(oracle.values(q), oracle.values(expected))


class TestStochasticRounding:
    DRAWS = 20_000

    @pytest.mark.parametrize(
        ("name", "offset", "quotients", "below", "above"),
        [
            ("int4", None, [0.25, -2.9, 6.5, 3], [0, -3, 6, 3], [1, -2, 7, 3]),
            ("uint8", 3, [0.01, -2.5, 251.75, 0], [0, -3, 251, 0], [1, -2, 252, 0]),
            (
                "int16",
                None,
                [32000.25, -0.99, 4e4, -4e4],
                [32000, -1, 32767, -32768],
                [32001, 0, 32767, -32768],
            ),
            # In the subnormals, across a power of two, and in the last binade.
            (
                "float8_e4m3fn",
                None,
                [2**-11, 15.5, -17, 440],
                [0, 15, -18, 416],
                [2**-9, 16, -16, 448],
            ),
            (
                "float8_e5m2",
                None,
                [-(2**-18), 7.75, 9, 1e5],
                [-(2**-16), 7, 8, 57344],
                [0, 8, 10, 57344],
            ),
            ("float4_e2m1fn", None, [0.1, -1.9, 4.5, 6], [0, -2, 4, 6], [0.5, -1.5, 6, 6]),
            ((-3.0, 0.5, 2.0), None, [0, 1.75, 0.5, -9], [-3, 0.5, 0.5, -3], [0.5, 2, 0.5, -3]),
        ],
        ids=["int4", "uint8", "int16", "e4m3", "e5m2", "e2m1", "codebook"],
    )
    def test_is_unbiased_between_the_two_neighbours(self, name, offset, quotients, below, above):
        x = np.tile(np.float32(quotients) / 4, (self.DRAWS, 1))
        fake = jax.jit(lambda x, key: jq.fake_quantize(x, name, scale=0.25, offset=offset, key=key))
        y = fake(x, jax.random.key(0))
        y, below, above = 4 * np.asarray(y, np.float64), np.array(below), np.array(above)
        assert np.all((y == below) | (y == above))
        mean = np.clip(np.float32(quotients), below, above)
        deviation = np.sqrt((mean - below) * (above - mean) / self.DRAWS)
        assert_close(y.mean(axis=0), mean, atol=5 * deviation)

    def test_a_narrow_input_does_not_coarsen_the_odds(self):
        x = np.full(10 * self.DRAWS, 2**-10, jnp.bfloat16)
        ups = np.count_nonzero(jq.fake_quantize(x, "int8", scale=1.0, key=jax.random.key(0)))
        assert abs(ups - x.size / 1024) < 5 * np.sqrt(x.size / 1024)

    def test_what_lies_on_the_grid_never_moves(self):
        # Near 2**15, adding a uniform number in float32 would carry once in about 1000 draws.
        x = np.full(self.DRAWS, 32000, np.float32)
        assert_equal(jq.fake_quantize(x, "int16", scale=1.0, key=jax.random.key(0)), x)

    @pytest.mark.parametrize("name", ["int4", "float4_e2m1fn", "nf4"])
    def test_one_key_gives_one_rounding_on_every_path(self, name):
        @jax.jit
        def paths(x, key):
            options = {"scale": 0.5, "key": key}
            tensors = (jq.quantize(x, name, differentiable=d, **options) for d in (False, True))
            return jq.fake_quantize(x, name, **options), *map(jq.dequantize, tensors)

        x = make_array("normal", (9, 21))
        first, second = (paths(x, jax.random.key(seed)) for seed in (0, 1))
        assert np.any(first[0] != second[0])
        for y in (*first[1:], paths(x, jax.random.key(0))[0]):
            assert_equal(y, first[0])
