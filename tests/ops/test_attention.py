"""`dot_product_attention` and `kv_cache`, on the path that a CPU takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends.gpu import device
from tests.backends.modes import as_on
from tests.ops.attention_cases import expected_attention, filled, normal, poisoned

SHAPE = 2, 9, 2, 64
QUERY, LENGTHS = normal((2, 3, 4, 64), seed=5), jnp.array([9, 4])


@pytest.fixture(scope="module")
def cache():
    return filled(SHAPE, "int8", seed=1)[0], filled(SHAPE, "int8", seed=2)[1]


def beside_jax(query, keys, values, **options):
    floats = (jq.dequantize(q) if isinstance(q, jq.QTensor) else q for q in (keys, values))
    ours = jq.dot_product_attention(query, keys, values, **options)
    return ours, jax.nn.dot_product_attention(query, *floats, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 1, "query_seq_lengths": jnp.array([1, 3])},
        {"key_value_seq_lengths": LENGTHS, "scale": jnp.float32(0.3), "bias": normal((4, 1, 9))},
        {"mask": np.arange(27).reshape(3, 9) % 20 > 9},  # One query has every key masked.
    ],
    ids=["windows", "lengths", "mask"],
)
def test_it_equals_jax_on_the_dequantized_cache(cache, options):
    found = jax.jit(functools.partial(beside_jax, **options))(QUERY, *cache)
    testing.assert_product(*found, tolerance=1e-5)


@pytest.mark.slow
def test_any_transform_any_blocks_floats_and_no_batch_axis():
    def written(**transform):
        basis = jq.InputTransform(-1, **transform)
        empty = jq.zeros(SHAPE[1:], jq.Scheme("int8", (None,)), input_transform=basis)
        return empty.at[:].set(normal(SHAPE[1:]))

    gains = np.linspace(0.5, 2, 64)
    by_token = written(scale=np.broadcast_to(gains, (9, 64)) * np.arange(1, 10)[:, None])
    for keys, values in [
        (written(scale=gains, rotation=16), written(permutation=np.arange(64)[::-1], rotation=64)),
        (by_token, by_token),
        (jq.quantize(normal(SHAPE[1:]), jq.Scheme("int3", (4, 1, 1))), normal(SHAPE[1:])),
    ]:
        testing.assert_product(*jax.jit(beside_jax)(QUERY[0], keys, values), tolerance=1e-5)


def test_queries_at_the_end_see_nothing_beyond_a_length_nor_does_their_gradient(cache):
    options = {"is_causal": True, "local_window_size": 2, "align": "end"}
    lengths = jnp.array([7, 2])  # The second sequence's first query lies before every key.

    @jax.jit
    def with_gradient(*cache):
        attend = functools.partial(
            jq.dot_product_attention, key_value_seq_lengths=lengths, **options
        )
        y, pull = jax.vjp(lambda query: attend(query, *cache), QUERY)
        return y, pull(jnp.ones_like(y))[0]

    y, gradient = with_gradient(*poisoned(cache, lengths))
    testing.assert_product(y, expected_attention(QUERY, *cache, lengths, **options), tolerance=1e-5)
    step = 1e-4 * np.asarray(normal(QUERY.shape, seed=7), np.float64)
    ends = [
        expected_attention(np.float64(QUERY) + s, *cache, lengths, **options) for s in (step, -step)
    ]
    assert (gradient * step).sum() == pytest.approx((ends[0] - ends[1]).sum() / 2, rel=1e-3)


def test_the_default_cache_keeps_small_channels_beside_huge_ones():
    new = normal((64, 1, 64)).at[..., 3].add(60)

    @jax.jit
    def errors(cache):
        return [jnp.linalg.norm(jq.dequantize(q.at[:].set(new)) - new) for q in cache]

    rotated, plain = errors(jq.kv_cache(new.shape))
    assert rotated < plain / 4


def test_explain_names_the_kernel_or_the_reason(cache):
    def paths(query, **options):
        attend = functools.partial(jq.dot_product_attention, **options)
        with as_on(device.CARDS[0]):
            return {(use.path, use.reason) for use in jq.explain(attend, query, *cache)}

    assert paths(QUERY) == {("pallas", "portable attention kernel")}
    [(path, reason)] = paths(jnp.ones((2, 9, 4, 64)))
    assert (path, "at most 8 queries" in reason) == ("xla", True)
    with pytest.raises(ValueError, match="no bias or mask"):
        paths(QUERY, mask=np.ones(9, bool), implementation="pallas")


def test_decoding_that_misses_the_kernel_warns():
    keys, values = jax.eval_shape(lambda: jq.kv_cache((1, 4, 1, 80)))
    with as_on(device.H100), pytest.warns(jq.SpeedWarning, match="not 80"):
        jax.eval_shape(jq.dot_product_attention, jnp.ones((1, 1, 1, 80)), keys, values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": np.ones((2, 3, 3, 64))}, "3 query heads are no multiple of the 2"),
        ({"query": np.ones((1, 3, 4, 64))}, "differ in batch or depth"),
        ({"query": np.ones((4, 64))}, r"needs the axes \(batch, length"),
        ({"value": np.ones((2, 8, 2, 64))}, "need the same one"),
        ({"mask": np.ones(9)}, "mask must be boolean"),
        ({"bias": np.ones((3, 8))}, r"does not broadcast to \(2, 4, 3, 9\)"),
        ({"key_value_seq_lengths": 3}, "an integer for each sequence"),
        ({"local_window_size": (1, 2, 3)}, "a Python integer or a pair"),
        ({"layer": 0}, r"one shape \(layers, batch"),
        ({"align": "right"}, '"start" or "end"'),
    ],
)
def test_bad_arguments_are_refused(cache, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.dot_product_attention(**{"query": QUERY, "key": cache[0], "value": cache[1]} | changes)


def test_a_cache_whose_tokens_share_scales_is_refused():
    with pytest.raises(ValueError, match="written a token at a time"):
        jq.kv_cache(SHAPE, jq.Scheme("int8", (None, 1, 1)))
