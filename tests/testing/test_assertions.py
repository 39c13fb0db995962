import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.testing import assert_close, assert_equal, assert_product, assert_quantized

SPECIAL = [np.nan, np.inf, -np.inf, 0.0]


def message_of(assertion, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("assertion", [assert_equal, assert_close, assert_product])
class TestEveryComparison:
    def test_reports_the_count_the_worst_and_the_extent(self, assertion):
        expected = np.ones((4, 5), np.float32)
        actual = expected.copy()
        actual[1, 2], actual[2, 4] = 1.5, -3
        message = message_of(assertion, actual, expected)
        assert "2 of 20 elements are off (10%)" in message
        assert "The worst is at (2, 4): got -3.0, expected 1.0." in message
        assert "within [1:3, 2:5] of shape (4, 5)" in message

    def test_does_not_broadcast(self, assertion):
        message = message_of(assertion, np.ones((2, 1)), np.ones((2, 3)))
        assert "got shape (2, 1), expected (2, 3)" in message

    def test_ranks_a_stray_nan_worst(self, assertion):
        assert "at (1,): got nan" in message_of(assertion, [1e30, np.nan], [1.0, 1.0])

    def test_takes_empty_and_0d_arrays(self, assertion):
        assertion(np.zeros((0, 3)), np.zeros((0, 3)))
        assertion(2.0, np.float32(2))
        assert "at (): got 1.0, expected 2.0" in message_of(assertion, 1.0, 2.0)

    def test_refuses_a_quantized_tensor(self, assertion):
        with pytest.raises(TypeError, match="dequantize"):
            assertion(jq.quantize(np.ones(4, np.float32), "int8"), np.ones(4))


def test_equal_compares_values_across_dtypes():
    assert_equal(np.array(SPECIAL, jnp.bfloat16), np.array(SPECIAL, np.float16))
    assert_equal(np.int8([-3]), [-3.0])
    assert "1 of 1" in message_of(assert_equal, np.float32([0.1]), np.float64([0.1]))
    assert "1 of 1" in message_of(assert_equal, [2**60], [2**60 + 1])
    assert "got -1, expected 255" in message_of(assert_equal, np.int8([-1]), np.uint8([255]))


def test_close_adds_its_tolerances():
    assert_close([10.0], [8.0], rtol=0.125, atol=1)
    message_of(assert_close, [10.01], [8.0], rtol=0.125, atol=1)
    assert "at (1,)" in message_of(assert_close, [9.0, 3.0], [0.0, 0.0], atol=np.array([8, 1]))


def test_close_matches_special_values_only_with_themselves():
    assert_close(SPECIAL, SPECIAL)
    assert "4 of 4" in message_of(assert_close, SPECIAL, np.roll(SPECIAL, 1), rtol=1, atol=1)


def test_product_bound_is_norm_wise_and_follows_the_dtype():
    reference, actual = np.array([256.0, 0.0]), np.float32([256, 1])
    assert "relative error is 0.00391, above 0.001" in message_of(assert_product, actual, reference)
    assert_product(actual.astype(jnp.bfloat16), reference)
    assert_product(actual, reference, tolerance=4e-3)
    message_of(assert_product, np.array([256, 2], jnp.bfloat16), reference)


def test_product_against_zeros_must_be_zeros():
    assert_product(np.zeros(3), np.zeros(3))
    message_of(assert_product, np.float32([0, 1e-30, 0]), np.zeros(3))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_product_that_is_not_finite_never_passes(value):
    assert "not finite" in message_of(assert_product, [value], [value], tolerance=np.inf)


def test_quantized_names_the_first_part_that_differs():
    x = np.float32([-128, 3, 5, 127])
    scheme = jq.Scheme("int8", symmetric=False)
    q = jq.quantize(x, scheme)
    assert_quantized(q, x)
    assert_quantized(q, x.astype(np.float64))
    assert_quantized(q, x, scale=1.0, offset=0)
    assert message_of(assert_quantized, q, 2 * x).startswith("Scales differ: 1 of 1")
    assert message_of(assert_quantized, q, x + 1).startswith("Offsets differ: 1 of 1")
    message = message_of(assert_quantized, q, np.float32([-128, 3, 7.25, 127]))
    assert message.startswith("Codes differ: 1 of 4")
    assert "at (2,): got 5, expected 7, for x = 7.25." in message
    message = message_of(assert_quantized, q, x, "int8", scale=1.0)
    assert message == "Offsets differ: got dtype int8, expected none."
    message = message_of(assert_quantized, q, x, jq.Scheme("int8", scale_dtype=jnp.bfloat16))
    assert message == "Scales differ: got dtype float32, expected dtype bfloat16."


def test_quantized_tells_the_two_zeros_apart():
    q = jq.quantize(np.float32([0, 1, 2, 3]), "float8_e4m3fn")
    assert "got 0.0, expected -0.0" in message_of(assert_quantized, q, [-0.0, 1, 2, 3])
