"""Cases that other libraries got wrong, and bad input, each with the rest of its kind."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.testing import assert_close, assert_equal, assert_quantized, make_array, oracle
from tests.strategies import FLOAT_FORMATS, INPUT_DTYPES, SCALE_DTYPES

f32 = np.float32
TINY = 2.0**-126
AFFINE = jq.Scheme("int8", symmetric=False)


def codes(x, scheme="int8", scale=1.0, offset=None):
    return jq.quantize(x, scheme, scale=scale, offset=offset).unpack()


def round_trip(x, scheme="int8", **params):
    return jq.dequantize(jq.quantize(x, scheme, **params))


class TestCalibration:
    @pytest.mark.parametrize(
        "scheme",
        [
            "int8",
            AFFINE,
            "nf4",
            "float8_e4m3fn",
            *(jq.Scheme("int8", scale_dtype=dtype) for dtype in SCALE_DTYPES[1:]),
        ],
    )
    def test_zeros_get_a_scale_of_one(self, scheme):
        for x in (f32([0, 0]), f32([-0.0, 1e-40])):
            q = jq.quantize(x, scheme)
            assert_equal(q.scale, [1])
            assert_equal(jq.dequantize(q), [0, 0])

    def test_float16_is_worked_on_in_float32(self):
        assert_equal(codes(np.float16([0.4, -0.25, 0.1]), scale=None), [127, -79, 32])

    @pytest.mark.parametrize(
        ("dtype", "values"),
        [
            (jnp.bfloat16, [2.0**-8, 2.0**-100, 3e38]),
            (jnp.float16, [2.0**-24, 1e-4, 65504]),
            (jnp.float32, [1e-20, 127 * TINY, 3.4e38]),
        ],
    )
    def test_the_largest_value_gets_the_largest_code_at_any_magnitude(self, dtype, values):
        for value in values:
            assert_equal(codes(np.array([value], dtype), scale=None), [127])

    def test_the_smallest_scale_is_the_smallest_normal_float32(self):
        q = jq.quantize(f32([3 * TINY, -TINY]), "int8")
        assert_equal(q.scale, [TINY])
        assert_equal(q.unpack(), [3, -1])

    @pytest.mark.parametrize(
        ("dtype", "value"), [(jnp.float16, 4e4), (jnp.float32, 3e38), (jnp.bfloat16, 3e38)]
    )
    def test_a_range_wider_than_the_dtype_comes_back_finite(self, dtype, value):
        info = ml_dtypes.finfo(dtype)
        for end in (value, float(info.max)):
            x = np.array([-end, end], dtype)
            q = jq.quantize(x, AFFINE)
            assert_close(jq.dequantize(q), x, atol=np.asarray(q.scale) / 2, rtol=float(info.eps))

    def test_an_unsigned_range_is_widened_to_hold_zero(self):
        for x, expected, offset in [([4, 5.1], [200, 255], 0), ([-4, -5.1], [55, 0], 255)]:
            q = jq.quantize(x, "uint8")
            assert_equal(q.scale, f32([0.02]))
            assert_equal(q.offset, [offset])
            assert_equal(q.unpack(), expected)

    @pytest.mark.parametrize("scheme", [AFFINE, jq.Scheme("uint3", scale_dtype=jnp.bfloat16)])
    def test_zero_comes_back_as_exactly_zero(self, scheme):
        for low, high in [(-1, 2.3), *make_array("outliers", (50, 2))]:
            assert np.asarray(round_trip(f32([low, 0, high]), scheme))[1] == 0

    def test_a_last_block_is_calibrated_on_its_own_elements(self):
        scale = jq.calibrate([1, 2, 3, 4, 0.5], jq.Scheme("int8", (4,))).scale
        assert_equal(scale, f32([4, 0.5]) / f32(127))

    def test_a_block_longer_than_its_axis_is_the_whole_axis(self):
        x = f32([[1, -2], [3, 1]])
        assert_equal(jq.calibrate(x, jq.Scheme("int2", (128, 1))).scale, [[3, 2]])

    def test_full_range_uses_the_lowest_code(self):
        q = jq.quantize(f32([-15, 15]), jq.Scheme("int4", calibration="full_range"))
        assert_equal(q.scale, [2])
        assert_equal(q.unpack(), [-8, 7])

    @pytest.mark.parametrize("scale_dtype", SCALE_DTYPES[1:4])
    def test_a_narrow_scale_rounds_up_so_nothing_clips(self, scale_dtype):
        q = jq.quantize(f32([127.01, 0]), jq.Scheme("int8", scale_dtype=scale_dtype))
        assert_equal(q.scale, [1 + float(ml_dtypes.finfo(scale_dtype).eps)])

    def test_nvfp4(self):
        scheme = jq.Scheme("float4_e2m1fn", (2,), scale_dtype=jnp.float8_e4m3fn)
        q = jq.quantize(f32([6 * 448 * 2, 0, 6 * 17 * 2, -36, 0, 0]), scheme)
        assert_equal(q.tensor_scale, [2])
        assert_equal(q.scale, [448, 18, 1])
        assert_equal(q.unpack(), [6, 0, 6, -1, 0, 0])


class TestGivenScales:
    @pytest.mark.parametrize(
        ("scheme", "lo", "hi"),
        [
            ("int8", -128, 127),
            ("int3", -4, 3),
            ("int16", -32768, 32767),
            ("uint16", 0, 65535),
            (jq.Scheme("int2", narrow=True), -1, 1),
            ("float8_e4m3fn", -448, 448),
            ("float8_e5m2", -57344, 57344),
            ("float4_e2m1fn", -6, 6),
            ("nf4", 0, 15),
        ],
    )
    def test_saturation(self, scheme, lo, hi):
        for value in (np.inf, 3e38, 2.0**31, 70000):
            assert_equal(codes(f32([value, -value]), scheme, scale=0.5), [hi, lo])

    def test_the_lowest_code_is_used(self):
        assert_equal(codes(-100.0, scale=0.5), -128)

    def test_fp8_saturates_where_a_cast_gives_nan(self):
        assert_equal(codes(f32([600, 465]), "float8_e4m3fn"), [448, 448])

    def test_ties_go_to_even(self):
        assert_equal(codes(f32([2.5, -4.5])), [2, -4])
        assert_equal(codes(f32([0.49999997, 3.5])), [0, 4])
        assert_equal(codes(f32([2.5, -3.5]), "float4_e2m1fn"), [2, -4])

    def test_codebook_ties_go_to_the_lower_entry(self):
        assert_equal(codes(f32([-1, 0.5, 0.50000006]), jq.Scheme((-2.0, 0.0, 1.0))), [0, 1, 2])

    @pytest.mark.parametrize("name", ["nf4", (-1e-30, 1.0, 1.0000001, 1.0000002)])
    def test_codebook_midpoints_that_are_not_floats(self, name):
        scheme, count = jq.Scheme(name), 16 if name == "nf4" else len(name)
        table = oracle.Quantized(np.arange(count), f32([1]), None, None, scheme, np.dtype(f32))
        entries = oracle.values(table)
        middle = f32((entries[1:] + entries[:-1]) / 2)
        x = np.concatenate([middle, np.nextafter(middle, f32(-9)), np.nextafter(middle, f32(9))])
        assert_quantized(jq.quantize(x, scheme, scale=1.0), x, scale=1.0)

    @pytest.mark.parametrize("name", FLOAT_FORMATS)
    def test_float_formats_round_once_at_and_beside_every_tie(self, name):
        bits = np.arange(2**16, dtype=np.uint32) << 16
        x = np.concatenate([bits, bits + 1, bits - 1]).view(f32)
        assert_quantized(jq.quantize(x, name, scale=1.0), x, scale=1.0)

    def test_the_offset_is_added_after_rounding(self):
        assert_equal(codes(f32([0.5, 1.5]), offset=3), [3, 5])
        assert_equal(codes(f32([0.5, 1.5]), offset=-3), [-3, -1])

    @pytest.mark.parametrize(
        ("name", "dtype"), [("int4", "int8"), ("uint8", "uint8"), ("uint16", "uint16")]
    )
    def test_a_float_offset_is_rounded_and_stored_narrow(self, name, dtype):
        q = jq.quantize(f32([0, 0]), jq.Scheme(name, (1,)), scale=1.0, offset=f32([2.5, 3.5]))
        assert q.offset.dtype == dtype
        assert_equal(q.offset, [2, 4])
        assert_equal(q.unpack(), [2, 4])

    def test_an_affine_scheme_given_only_a_scale_has_an_offset_of_zero(self):
        x = f32([-3, 200])
        q = jq.quantize(x, AFFINE, scale=1.0)
        assert_equal(q.offset, [0])
        assert_quantized(q, x, scale=1.0)

    def test_code_minus_offset_does_not_wrap(self):
        assert_equal(round_trip(f32([255, 0]), scale=1.0, offset=-128), [255, 0])
        assert_equal(round_trip(f32([-255, 0]), scale=1.0, offset=127), [-255, 0])

    def test_a_constant_scale_under_jit(self):
        assert_equal(jax.jit(lambda x: codes(x, scale=7.0))(45.5), 6)

    def test_codes_come_from_the_stored_scale(self):
        q = jq.quantize(f32([12, 0]), jq.Scheme("int8", scale_dtype=jnp.float8_e8m0fnu), scale=2.1)
        assert_equal(q.scale, [4])
        assert_equal(q.unpack(), [3, 0])

    @pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 3)])
    def test_scales_and_offsets_broadcast_to_one_per_block(self, shape):
        x = make_array("normal", (4, 3))
        count = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        params = {"scale": np.asarray(0.1 + count, f32), "offset": count}
        assert_quantized(jq.quantize(x, jq.Scheme("int4", (2, 1)), **params), x, **params)

    @pytest.mark.parametrize("dtype", INPUT_DTYPES)
    def test_a_value_that_rounds_past_its_dtype_saturates(self, dtype):
        top = float(ml_dtypes.finfo(dtype).max)
        x = np.array([top, -top], dtype)
        assert_equal(round_trip(x, scale=top / 1.6), x)


class TestNaNAndInf:
    @pytest.mark.parametrize(
        "scheme",
        [
            jq.Scheme("int8", (2,)),
            jq.Scheme("uint4", (2,), scale_dtype=jnp.float8_e8m0fnu),
            jq.Scheme("nf4", (2,)),
            jq.Scheme("float4_e2m1fn", (2,), scale_dtype=jnp.float8_e4m3fn),
        ],
        ids=lambda scheme: scheme.format,
    )
    def test_spoil_their_own_block_only(self, scheme):
        clean = np.asarray(round_trip(f32([1, -2, 0, 0, 3, 0.5]), scheme))
        for bad in (np.nan, np.inf, -np.inf):
            q = jq.quantize(f32([1, -2, 1e30, bad, 3, 0.5]), scheme)
            assert_equal(np.isnan(np.asarray(q.scale).astype(f32)), [False, True, False])
            assert_equal(jq.dequantize(q), [*clean[:2], np.nan, np.nan, *clean[4:]])

    def test_one_nan_is_found_anywhere_in_a_long_block(self):
        # A vectorized maximum may drop a NaN, depending on its lane.
        x = np.where(np.eye(67, 4099, dtype=bool), f32(np.nan), f32(1))
        for scheme in (jq.Scheme("int8", (None,)), jq.Scheme("uint8", (None,))):
            for rows in (x, x[:, ::-1]):
                assert np.isnan(jq.calibrate(rows, scheme).scale).all()

    def test_a_scale_that_overflows_its_dtype_is_nan(self):
        scheme = jq.Scheme("int2", (1,), scale_dtype=jnp.float16)
        assert_equal(round_trip(f32([65504, 65505]), scheme), [65504, np.nan])

    @pytest.mark.parametrize(
        ("name", "offset", "value"),
        [
            ("int8", 3, 0),
            ("nf4", None, 0),
            ("float4_e2m1fn", None, 0),
            ("float8_e4m3fn", None, np.nan),
            ("float8_e5m2", None, np.nan),
        ],
    )
    def test_under_a_given_scale_only_fp8_keeps_nan(self, name, offset, value):
        assert_equal(round_trip(f32([np.nan, 0.5]), name, scale=0.5, offset=offset), [value, 0.5])


class TestInput:
    @pytest.mark.parametrize("x64", [False, True])
    def test_python_numbers_and_lists_are_float32(self, x64):
        with jax.enable_x64(x64):
            for x in (3, 0.1, [1, 2], [0.1, 2]):
                q = jq.quantize(x, "int8")
                assert q.dtype == f32
                assert_quantized(q, x)

    def test_numpy_arrays_of_any_layout_and_precision(self):
        x = make_array("normal", (4, 3), dtype=np.float64)[::-2].T
        assert_quantized(jq.quantize(x, "int8"), x)

    def test_a_format_name_stands_for_its_default_scheme(self):
        x = f32([1, 2])
        by_name, by_scheme = jq.quantize(x, "int8"), jq.quantize(x, jq.Scheme("int8"))
        assert jax.tree.structure(by_name) == jax.tree.structure(by_scheme)
        assert by_name.scheme.block == (None,)


class TestBadInput:
    X = np.ones((4, 6), f32)
    GROUPS = jq.Scheme("int4", (2, 1))

    @pytest.mark.parametrize("function", [jq.quantize, jq.calibrate])
    def test_an_unknown_format(self, function):
        with pytest.raises(ValueError, match=r"(?s)int9.*nf4"):
            function(self.X, "int9")

    @pytest.mark.parametrize("function", [jq.quantize, jq.calibrate])
    @pytest.mark.parametrize("shape", [(), (4,)])
    def test_a_block_of_more_axes_than_the_array(self, function, shape):
        with pytest.raises(ValueError, match=r"\(2, 1\)"):
            function(np.ones(shape, f32), self.GROUPS)

    @pytest.mark.parametrize("function", [jq.quantize, jq.calibrate])
    @pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "complex64"])
    def test_an_array_that_is_not_float(self, function, dtype):
        for call in (function, jax.jit(function, static_argnums=1)):
            with pytest.raises(TypeError, match=dtype):
                call(self.X.astype(dtype), "int8")

    @pytest.mark.parametrize("dtype", ["int32", "bool", "complex64"])
    def test_dequantizing_to_a_dtype_that_is_not_float(self, dtype):
        with pytest.raises(TypeError, match=dtype):
            jq.dequantize(jq.quantize(f32([1, 2]), "int8"), dtype)

    @pytest.mark.parametrize("name", ["scale", "offset"])
    @pytest.mark.parametrize("shape", [(4, 6), (6, 2), (2,), (1, 2, 6), (0,)])
    def test_a_scale_or_offset_of_the_wrong_shape(self, name, shape):
        with pytest.raises(ValueError, match=name) as caught:
            jq.quantize(self.X, self.GROUPS, **{"scale": 1.0, name: np.ones(shape, f32)})
        assert str(shape) in str(caught.value)
        assert "(2, 6)" in str(caught.value)

    @pytest.mark.parametrize("name", [*FLOAT_FORMATS, "nf4", (-1.0, 1.0)])
    def test_an_offset_for_a_format_that_has_none(self, name):
        with pytest.raises(ValueError, match="offset"):
            jq.quantize(self.X, jq.Scheme(name), scale=1.0, offset=0)

    @pytest.mark.parametrize("bad", [0.0, -1.5, np.nan, np.inf, -np.inf])
    def test_a_concrete_scale_that_is_not_positive_and_finite(self, bad):
        one_of_many = f32([1, 1, 1, bad, 1, 1])
        for scale in (bad, one_of_many, one_of_many.astype(jnp.bfloat16)):

            def call(x, scale=scale):
                return jq.quantize(x, self.GROUPS, scale=scale)

            # A constant is still concrete when the array is traced.
            for function in (call, jax.jit(call)):
                with pytest.raises(ValueError, match=rf"(?s)scale.*{bad:g}"):
                    function(self.X)

    @pytest.mark.parametrize(
        ("scheme", "bad"),
        [
            ("int4", 8),
            ("int4", -9),
            ("int8", 256),
            ("int8", np.int64(2**32)),
            ("uint8", -1),
            ("int8", np.nan),
            ("int8", np.inf),
            (jq.Scheme("int4", narrow=True), -8),
        ],
    )
    def test_a_concrete_offset_outside_the_codes(self, scheme, bad):
        with pytest.raises(ValueError, match=rf"(?s)offset.*{bad}"):
            jq.quantize(self.X, scheme, scale=1.0, offset=bad)

    @pytest.mark.parametrize("name", ["scale", "offset"])
    @pytest.mark.parametrize("jit", [False, True])
    def test_a_jax_array_is_concrete_even_when_jit_closes_over_it(self, name, jit):
        params = {"scale": 1.0, name: jnp.full(6, -9.0)}

        def call(x):
            return jq.quantize(x, self.GROUPS, **params)

        with pytest.raises(ValueError, match=rf"(?s){name}.*-9"):
            (jax.jit(call) if jit else call)(self.X)

    @pytest.mark.parametrize("bad", [0.0, -1.0, np.nan, np.ones(2, f32)])
    def test_a_bad_tensor_scale(self, bad):
        scheme = jq.Scheme("float4_e2m1fn", (2,), scale_dtype=jnp.float8_e4m3fn)
        with pytest.raises(ValueError, match="tensor_scale"):
            jq.quantize(self.X, scheme, scale=1.0, tensor_scale=bad)
