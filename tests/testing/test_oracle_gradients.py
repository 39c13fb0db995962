"""The oracle's gradients against values worked out by hand or by finite differences."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxquant import Scheme
from jaxquant.testing import make_array, oracle

# With s = 0.5 and z = 2 in int4, r is 2, 7, 8, -8 and -9: inside, at each end, and just beyond.
X = [0.125, 2.625, 2.75, -5.25, -5.5]
DY = [1.0, 2.0, 4.0, 8.0, 16.0]
GIVEN = {"scale": 0.5, "offset": 2.0}


def test_fake_quantize_keeps_nan_and_saturates_infinities():
    y = oracle.fake_quantize(np.float16([np.nan, np.inf, -np.inf, 1.25]), "int4", scale=0.5)
    assert y.dtype == np.float16
    assert_array_equal(y, [np.nan, 3.5, -4, 1])


def test_fake_quantize_gradients():
    dx, ds, dz, dt = oracle.fake_quantize_gradients(DY, X, "int4", **GIVEN)
    assert_array_equal(dx, [1, 2, 0, 8, 0])
    assert ds == 1 * -0.25 + 2 * -0.25 + 4 * 5 + 8 * 0.5 + 16 * -10
    assert dz == -0.5 * (4 + 16)
    assert dt is None


def test_absolute_sums_add_magnitudes():
    _, ds, dz, _ = oracle.fake_quantize_gradients(DY, X, "int4", **GIVEN, absolute=True)
    assert (ds, dz) == (0.25 + 0.5 + 20 + 4 + 160, 10)


def test_quantize_gradients():
    dx, ds, dz, _ = oracle.quantize_gradients(DY, X, "int4", **GIVEN)
    assert_array_equal(dx, [2, 4, 0, 16, 0])
    assert ds == -(1 * 0.125 + 2 * 2.625 + 8 * -5.25) / 0.25
    assert dz == 1 + 2 + 8


@pytest.mark.parametrize(
    ("scheme", "x", "inside", "slopes"),
    [
        ("float4_e2m1fn", [2.25, 6, 6.25, -np.inf], [1, 1, 0, 0], [-0.25, 0, 6, -6]),
        ((0.5, 1.0, 4.0), [0.25, 0.5, 2, 5], [0, 1, 1, 0], [0.5, 0, -1, 4]),
    ],
)
def test_floats_and_codebooks_are_inside_within_their_values(scheme, x, inside, slopes):
    dx, ds, *_ = oracle.fake_quantize_gradients(np.ones(4), x, Scheme(scheme, (1,)), scale=[1] * 4)
    assert_array_equal(dx, inside)
    assert_array_equal(ds, slopes)


def test_a_calibrated_scale_leaves_every_element_inside():
    scheme = Scheme("int4", calibration="full_range")
    dx, *rest = oracle.fake_quantize_gradients([1, 2], [7.5, -1], scheme)
    assert_array_equal(dx, [1, 2])
    assert rest == [None] * 3


def test_gradients_are_taken_at_the_stored_scale_and_offset():
    scheme = Scheme("int4", scale_dtype=ml_dtypes.float8_e8m0fnu)
    rounded = oracle.fake_quantize_gradients(DY, X, scheme, scale=0.3, offset=2.5)
    for actual, expected in zip(
        rounded, oracle.fake_quantize_gradients(DY, X, "int4", **GIVEN), strict=True
    ):
        assert_array_equal(actual, expected)


def test_sums_run_over_ragged_blocks_and_over_what_was_broadcast():
    x, scheme = np.full((2, 5), 99.0), Scheme("int4", (1, 2))
    for shape, expected in [((2, 3), [[2, 2, 1]] * 2), ((3,), [4, 4, 2]), ((2, 1), [[5], [5]])]:
        ds = oracle.fake_quantize_gradients(np.ones_like(x), x, scheme, scale=np.ones(shape)).scale
        assert_array_equal(ds, 7.0 * np.array(expected), strict=True)


@pytest.mark.parametrize("field", ["codes", "scale", "offset", "tensor_scale"])
def test_dequantize_gradients_match_finite_differences(field):
    scheme = Scheme("uint4", (2, 3), scale_dtype=ml_dtypes.float8_e4m3fn)
    q, dy = oracle.quantize(make_array("normal", (3, 7)), scheme), make_array("uniform", (3, 7))
    gradient = getattr(oracle.dequantize_gradients(dy, q), field.replace("codes", "x"))
    value = getattr(q, field).astype(np.float64)
    direction = (1 + value) * make_array("normal", value.shape, seed=1)
    # The values are linear in each field, so a whole step is as good as a small one.
    moved = dataclasses.replace(q, **{field: value + direction})
    change = np.sum(dy * (oracle.values(moved) - oracle.values(q)))
    assert_allclose(np.sum(gradient * direction), change, rtol=1e-5)


def test_the_two_halves_chain_to_fake_quantize():
    q = oracle.quantize(X, "int4", **GIVEN)
    second = oracle.dequantize_gradients(DY, q)
    first = oracle.quantize_gradients(second.x, X, "int4", **GIVEN)
    whole = oracle.fake_quantize_gradients(DY, X, "int4", **GIVEN)
    assert_array_equal(first.x, whole.x)
    assert (first.scale + second.scale, first.offset + second.offset) == whole[1:3]


def test_nan_shows_in_the_gradient_of_its_scale():
    dx, ds, *_ = oracle.fake_quantize_gradients([1, 1], [np.nan, 1], "int4", scale=1.0)
    assert_array_equal([*dx, ds], [0, 1, np.nan])
