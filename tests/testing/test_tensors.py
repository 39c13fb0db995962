import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.testing import KINDS, assert_equal, assert_quantized, make_array, make_tensor, oracle


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_every_kind_has_the_shape_and_dtype_asked_for_and_repeats(kind, shape):
    x = make_array(kind, shape, dtype=jnp.bfloat16, seed=3)
    assert isinstance(x, np.ndarray)
    assert (x.shape, x.dtype) == (shape, jnp.bfloat16)
    assert_equal(x, make_array(kind, shape, dtype=jnp.bfloat16, seed=3))


@pytest.mark.parametrize("kind", ["uniform", "normal", "ties", "outliers"])
def test_the_seed_matters(kind):
    assert (make_array(kind, (64,), seed=0) != make_array(kind, (64,), seed=1)).any()


def test_each_kind_is_what_its_name_says():
    assert_equal(make_array("zeros", (2,)), [0, 0])
    assert_equal(make_array("eye", (2, 2, 3)), [np.eye(2, 3)] * 2)
    assert_equal(make_array("ramp", (1, 5)), [[-1, -0.5, 0, 0.5, 1]])
    assert 0.99 < np.abs(make_array("uniform", (1000,))).max() <= 1
    assert 0.9 < make_array("normal", (1000,)).std() < 1.1
    assert (make_array("ties", (100,)) % 1 == 0.5).all()
    assert (np.abs(make_array("outliers", (1000,))) >= 50).sum() == 10


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'gaussian'.*normal"):
        make_array("gaussian", (2,))


def test_the_original_stays_on_the_host_beside_its_qtensor():
    pair = make_tensor("normal", (4,), "int8", seed=2)
    assert isinstance(pair.original, np.ndarray)
    assert_equal(pair.original, make_array("normal", (4,), seed=2))
    assert_quantized(pair.quantized, pair.original, "int8")


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("int8", {}, jnp.float32),
        ("int8", {}, jnp.bfloat16),
        ("int16", {"scale_dtype": jnp.float16}, jnp.float32),
        ("int4", {"calibration": "full_range"}, jnp.float16),
        ("uint4", {"scale_dtype": jnp.float8_e8m0fnu}, jnp.bfloat16),
        ("float8_e5m2", {}, jnp.float16),
        ("float4_e2m1fn", {"scale_dtype": jnp.float8_e4m3fn}, jnp.float32),
        ("nf4", {}, jnp.float32),
    ],
)
def test_ties_lie_halfway_between_two_codes(name, options, dtype):
    scheme = jq.Scheme(name, (4, 3), **options)
    x = make_tensor("ties", (8, 7), scheme, dtype=dtype).original.astype(np.float64)
    params = oracle.calibrate(x.astype(dtype), scheme)._asdict()
    nudged = (oracle.quantize(x * (1 + e), scheme, **params) for e in (-1e-9, 1e-9))
    inner, outer = map(oracle.values, nudged)
    on_a_tie = (inner != outer) & (inner + outer == 2 * x)
    pinning = 6 * (1 if scheme.symmetric else 2)
    assert on_a_tie.sum() >= x.size - pinning
    assert len(np.unique(params["scale"].astype(np.float32))) > 1
