"""calibrate, quantize and dequantize against the oracle, bit for bit.

Every expected value comes from NumPy, so passing on two devices shows that they agree.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxquant as jq
from jaxquant.testing import (
    assert_close,
    assert_equal,
    assert_quantized,
    make_array,
    make_tensor,
    oracle,
)
from tests import strategies
from tests.strategies import hostile_arrays, input_dtypes, layouts, seeds

TINY = 2.0**-126


def assert_dequantized(actual, q, dtype=None):
    expected = oracle.dequantize(q, dtype)
    assert actual.dtype == expected.dtype
    # A subnormal result counts as zero, whether or not the device flushes it.
    actual = np.asarray(actual).astype(np.float64)
    assert_equal(np.where((np.abs(actual) < TINY) & (expected == 0), 0, actual), expected)


def check_round_trip(shape, scheme, dtype, seed):
    for x in hostile_arrays(shape, scheme, dtype, seed):
        q = jq.quantize(x, scheme)
        assert (q.shape, q.ndim, q.dtype) == (shape, len(shape), dtype)
        assert_quantized(q, x, scheme)
        assert_dequantized(jq.dequantize(q), q)


@pytest.mark.parametrize("name", strategies.NAMED_FORMATS)
def test_every_format(name):
    check_round_trip((3, 43), jq.Scheme(name, (8,)), jnp.float32, seed=0)


@pytest.mark.parametrize(
    ("name", "scale_dtype"),
    [
        ("uint4", jnp.bfloat16),
        ("uint4", jnp.float16),
        ("uint4", jnp.float8_e4m3fn),
        ("float4_e2m1fn", jnp.float8_e8m0fnu),
        ("float4_e2m1fn", jnp.float8_e4m3fn),
    ],
)
def test_every_scale_dtype(name, scale_dtype):
    check_round_trip((36, 5), jq.Scheme(name, (4, 1), scale_dtype=scale_dtype), jnp.float32, seed=0)


@settings(max_examples=12)
@given(layouts(), input_dtypes, seeds)
def test_any_scheme(layout, dtype, seed):
    check_round_trip(*layout, dtype, seed)


@settings(max_examples=5)
@given(layouts(scale_dtypes=(jnp.float64, *strategies.SCALE_DTYPES)), seeds)
def test_float64(layout, seed):
    with jax.enable_x64(True):
        check_round_trip(*layout, jnp.float64, seed)


@settings(max_examples=2)
@given(layouts(), input_dtypes, seeds)
def test_64_bit_mode_changes_nothing_for_narrower_input(layout, dtype, seed):
    with jax.enable_x64(True):
        check_round_trip(*layout, dtype, seed)


@settings(max_examples=7)
@given(layouts(st.sampled_from([(), (0,), (0, 5), (3, 0), (2, 0, 3), (1,)])), input_dtypes, seeds)
def test_empty_and_0d_arrays(layout, dtype, seed):
    check_round_trip(*layout, dtype, seed)


@settings(max_examples=3)
@given(layouts(), input_dtypes, seeds)
def test_calibrate(layout, dtype, seed):
    shape, scheme = layout
    for x in hostile_arrays(shape, scheme, dtype, seed):
        params = jq.calibrate(x, scheme)
        for name, expected in oracle.calibrate(x, scheme)._asdict().items():
            actual = getattr(params, name)
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert actual.dtype == expected.dtype
                # A stack of matrices repeats its tensor scale.
                shape_of = actual if name == "tensor_scale" else expected
                assert_equal(actual, np.broadcast_to(expected, shape_of.shape))


@settings(max_examples=3)
@given(layouts(), input_dtypes, seeds)
def test_scales_calibrated_on_other_data(layout, dtype, seed):
    shape, scheme = layout
    params = oracle.calibrate(make_array("normal", shape, seed=seed), scheme)._asdict()
    for x in hostile_arrays(shape, scheme, dtype, seed):
        assert_quantized(jq.quantize(x, scheme, **params), x, scheme, **params)


@pytest.mark.parametrize("dtype", strategies.INPUT_DTYPES)
def test_dequantize_to_another_dtype(dtype):
    scheme = jq.Scheme("uint4", (8,))
    for x in hostile_arrays((3, 43), scheme, jnp.float32, seed=1):
        q = jq.quantize(x, scheme)
        assert_dequantized(jq.dequantize(q, dtype), q, dtype)


@pytest.mark.parametrize("name", strategies.INTEGER_FORMATS)
def test_values_come_back_within_half_a_step(name):
    # This holds the oracle, too, to what quantization is for.
    x, q = make_tensor("outliers", (3, 43), jq.Scheme(name, (8,)))
    step = np.repeat(np.asarray(q.scale), 8, axis=1)[:, :43]
    assert_close(jq.dequantize(q), x, rtol=2**-21, atol=step / 2)


class TestTransforms(chex.TestCase):
    SCHEMES = (
        jq.Scheme("int4", (8, 1), symmetric=False, scale_dtype=jnp.bfloat16),
        jq.Scheme("float4_e2m1fn", (16,), scale_dtype=jnp.float8_e4m3fn),
        jq.Scheme("int8"),
    )

    @chex.variants(with_jit=True, without_jit=True)
    def test_one_function_that_quantizes_and_dequantizes(self):
        # Fused, a compiler could skip the rounding to a narrow dtype between the two.
        for scheme in self.SCHEMES:

            @self.variant
            def round_trip(x, scheme=scheme):
                q = jq.quantize(x, scheme)
                return q, jq.dequantize(q)

            for x in hostile_arrays((19, 21), scheme, jnp.bfloat16, seed=0):
                q, y = round_trip(x)
                assert_quantized(q, x, scheme)
                assert_dequantized(y, q)

    def test_op_by_op(self):
        x = np.float32(45.5)
        with jax.disable_jit():
            q = jq.quantize(x, "int8", scale=7.0)
        assert_quantized(q, x, scale=7.0)

    def test_vmap_calibrates_each_example_alone(self):
        for scheme in self.SCHEMES:
            xs = np.stack(list(hostile_arrays((19, 21), scheme, jnp.bfloat16, seed=0)))
            qs = jax.vmap(lambda x, scheme=scheme: jq.quantize(x, scheme), in_axes=-1)(
                np.moveaxis(xs, 0, -1)
            )
            assert qs.shape == xs.shape
            expected = [oracle.quantize(x, scheme) for x in xs]
            assert_equal(qs.unpack(), np.stack([q.codes for q in expected]))
            assert_equal(qs.scale, np.stack([q.scale for q in expected]))
            values = np.stack([oracle.dequantize(q) for q in expected])
            assert_close(jq.dequantize(qs), values, atol=TINY)

    def test_new_values_and_an_equal_scheme_do_not_retrace(self):
        chex.clear_trace_counter()

        @chex.assert_max_traces(n=1)
        def quantize(x, scale, scheme):
            return jq.quantize(x, scheme, scale=scale)

        jitted = jax.jit(quantize, static_argnums=2)
        for seed in range(3):
            x, scale = make_array("normal", (6,), seed=seed), np.float32(0.1 + seed)
            assert_quantized(jitted(x, scale, jq.Scheme("int4", (2,))), x, scale=scale)


def near_half_steps(scale, count):
    """For each scale in a column, a row of `(k + 1/2) * s` and the floats on either side."""
    halves = np.random.default_rng(0).integers(-128, 127, (len(scale), count)) + 0.5
    with np.errstate(over="ignore"):
        x = (halves * scale).astype(np.float32)
    return np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)], axis=1)


def scales_of_every_exponent():
    exponents = np.repeat(np.arange(-126, 128), 8)
    mantissas = np.random.default_rng(0).uniform(1, 2, (254, 8)).astype(np.float32)
    mantissas[:, :4] = [1, 1.75, 1 + 2**-23, 2 - 2**-23]
    return np.ldexp(mantissas.ravel(), exponents)[:, None]


class TestDivisionIsExact:
    """Multiplying by `1 / s`, or dividing approximately, moves some of these codes."""

    @pytest.mark.parametrize("block", [(None,), (1,), (32,)])
    def test_by_given_scales(self, block):
        scale = scales_of_every_exponent()
        x, scheme = near_half_steps(scale, 32), jq.Scheme("int8", block)
        q = jax.jit(lambda x, s: jq.quantize(x, scheme, scale=s))(x, scale)
        assert_quantized(q, x, scale=scale)

    def test_by_a_constant_column(self):
        scale = scales_of_every_exponent()
        x = near_half_steps(scale, 32)
        q = jax.jit(lambda x: jq.quantize(x, jq.Scheme("int8", (None,)), scale=scale))(x)
        assert_quantized(q, x, scale=scale)

    @pytest.mark.parametrize("scale", [7.0, 0.1, 1.75 * 2.0**-126, 1.75 * 2.0**126])
    def test_by_a_constant_number(self, scale):
        x = near_half_steps(np.float32([[scale]]), 1024)
        q = jax.jit(lambda x: jq.quantize(x, "int8", scale=scale))(x)
        assert_quantized(q, x, scale=scale)

    def test_by_one_traced_number(self):
        quantize = jax.jit(lambda x, s: jq.quantize(x, "int8", scale=s))
        for scale in scales_of_every_exponent()[::13]:
            x = near_half_steps(scale[None], 1024)
            assert_quantized(quantize(x, scale[0]), x, scale=scale[0])

    def test_of_constants_by_constants(self):
        x = near_half_steps(np.float32([[7]]), 64)
        assert_quantized(jax.jit(lambda: jq.quantize(x, "int8", scale=7.0))(), x, scale=7.0)

    @pytest.mark.parametrize(
        "scheme",
        [
            jq.Scheme("int8", (None,)),
            jq.Scheme("uint8", (None,)),
            jq.Scheme("int4", (None,), calibration="full_range"),
            jq.Scheme("float8_e4m3fn", (None,)),
        ],
        ids=lambda scheme: scheme.format,
    )
    def test_of_a_range_by_its_number_of_steps(self, scheme):
        top = scales_of_every_exponent()
        x = np.concatenate([top, -top * make_array("uniform", top.shape), top / 2], axis=1)
        assert_quantized(jq.quantize(x, scheme), x)


class TestStochasticRounding:
    DRAWS = 4096

    @pytest.mark.parametrize(
        ("name", "offset", "points", "below", "above"),
        [
            ("int4", None, [0.25, -2.9, 3, 6.5, 9], [0, -3, 3, 6, 7], [1, -2, 3, 7, 7]),
            ("uint8", 3, [0.25, -2.9, 3, 251.5, -9], [0, -3, 3, 251, -3], [1, -2, 3, 252, -3]),
            (
                "float8_e4m3fn",
                None,
                [2**-11, -17.5, 3, 440, 500],
                [0, -18, 3, 416, 448],
                [2**-9, -16, 3, 448, 448],
            ),
            ((-2.0, 0.0, 1.0), None, [0.1, -0.5, 0, -3, 9], [0, -2, 0, -2, 1], [1, 0, 0, -2, 1]),
        ],
    )
    def test_picks_a_neighbour_without_bias(self, name, offset, points, below, above):
        x = np.tile(2 * np.float32(points), (self.DRAWS, 1))
        q = jq.quantize(x, jq.Scheme(name), scale=2.0, offset=offset, key=jax.random.key(0))
        drawn = oracle.values(q) / 2
        assert ((drawn == below) | (drawn == above)).all()
        five_sigma = 2.5 * np.subtract(above, below) / np.sqrt(self.DRAWS)
        assert_close(drawn.mean(axis=0), np.clip(points, below, above), atol=five_sigma)

    def test_never_moves_a_value_that_is_a_code(self):
        # Adding noise before flooring fails here, where float32 has few bits left for the noise.
        x = np.full((self.DRAWS, 5), 32766, np.float32)
        assert_equal(jq.quantize(x, "int16", scale=1.0, key=jax.random.key(0)).unpack(), x)

    def test_the_key_decides_the_codes_and_not_the_scales(self):
        x = make_array("normal", (256,))
        first, again, other = (jq.quantize(x, "int8", key=jax.random.key(i)) for i in (0, 0, 1))
        assert_equal(first.unpack(), again.unpack())
        assert (np.asarray(first.unpack()) != np.asarray(other.unpack())).any()
        assert_equal(first.scale, oracle.calibrate(x, "int8").scale)


class TestDifferentiation:
    X = np.float32([0.5, -1.0, 2.0])

    @staticmethod
    def total(x, scale=None):
        return jq.dequantize(jq.quantize(x, "int8", scale=scale)).sum()

    @pytest.mark.parametrize(
        "transform",
        [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f)), lambda f: jax.jit(jax.grad(f))],
        ids=["grad", "jacfwd", "grad_of_jit", "jit_of_grad"],
    )
    def test_raises_rather_than_giving_zeros(self, transform):
        with pytest.raises(Exception, match="stop_gradient"):
            transform(self.total)(self.X)

    def test_raises_for_a_given_scale_too(self):
        with pytest.raises(Exception, match="stop_gradient"):
            jax.grad(lambda scale: self.total(self.X, scale))(0.5)

    def test_stays_quiet_under_stop_gradient_and_unrelated_gradients(self):
        def loss(x, frozen):
            return x.sum() * self.total(jax.lax.stop_gradient(x), 0.5) * self.total(frozen, 0.5)

        assert_equal(jax.jit(jax.grad(loss))(self.X, self.X), [2.25] * 3)
