"""The attention kernel, and the kernel that writes a cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends.gpu import device
from tests.backends.modes import as_on, every_mode, exercise, running_modes
from tests.ops.attention_cases import expected_attention, filled, normal, poisoned

ROW = (None,)
CAUSAL = {"is_causal": True, "align": "end"}


@dataclasses.dataclass(frozen=True)
class Case:
    keys: object
    dtype: str = "bfloat16"
    depth: int = 128
    queries: int = 1
    heads: tuple[int, int] = (8, 2)
    capacity: int = 150
    values: object = None
    rotates: bool = True
    options: dict = dataclasses.field(default_factory=dict)


CASES = {
    "int8": Case("int8", capacity=300, options=CAUSAL),
    "int4, three heads": Case("int4", "float32", 64, 3, (6, 3), 260, options=CAUSAL),
    "groups, a window": Case(
        jq.Scheme("uint8", (32,), scale_dtype="bfloat16"),
        "float16",
        256,
        2,
        (2, 1),
        options={"local_window_size": (20, 0), "align": "end"},
    ),
    "many rows, from the start": Case(
        jq.Scheme("int4", (32,), symmetric=False),
        queries=8,
        heads=(5, 1),
        options={"local_window_size": 3, "query_seq_lengths": jnp.array([8, 3, 8]), "scale": 0.2},
    ),
    "fp8 and nf4": Case("fp8", depth=64, heads=(2, 2), values="nf4", rotates=False),
    "two levels": Case(
        jq.Scheme("float4_e2m1fn", (64,), scale_dtype="float8_e4m3fn"),
        "float32",
        256,
        heads=(1, 1),
        values="float8_e5m2",
    ),
}


@every_mode
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_equals_attention_on_the_values_and_reads_nothing_beyond_a_length(mode, case):
    shape = 3, case.capacity, case.heads[1], case.depth
    lengths = jnp.array([case.capacity, 37, 0])
    keys = filled(shape, case.keys, case.dtype, 1)[0 if case.rotates else 1]
    values = filled(shape, case.values or case.keys, case.dtype, 2)[1]
    query = normal((3, case.queries, case.heads[0], case.depth), case.dtype)

    def attend(query, keys, values, lengths):
        return jq.dot_product_attention(
            query, keys, values, key_value_seq_lengths=lengths, **case.options
        )

    def check(y):
        assert y.dtype == query.dtype
        expected = expected_attention(query, keys, values, lengths, **case.options)
        testing.assert_product(y, expected)
        assert not y[2].any()

    exercise(mode, check, attend, query, *poisoned((keys, values), lengths), lengths)


@running_modes
def test_huge_scores_lengths_out_of_range_and_vmap(mode):
    keys, values = filled((2, 70, 1, 64), "int8", "float32", 1)
    queries, lengths = 300 * normal((2, 2, 1, 2, 64), "float32"), jnp.array([900, -4])

    def attend(query):
        return jq.dot_product_attention(query, keys, values, key_value_seq_lengths=lengths)

    def check(y):
        expected = [expected_attention(q, keys, values, np.array([70, 0])) for q in queries]
        testing.assert_product(y, np.stack(expected))

    exercise(mode, check, jax.vmap(attend), queries)


@running_modes
def test_a_layer_of_a_stack_is_read_under_scan(mode):
    keys, values = filled((3, 2, 20, 1, 64), "int4", "float32", 1)
    query, lengths = normal((2, 1, 2, 64), "float32"), jnp.array([20, 5])

    def layers(indices):
        options = {"key_value_seq_lengths": lengths}
        return jax.lax.map(
            lambda i: jq.dot_product_attention(query, keys, values, layer=i, **options), indices
        )

    def check(y):
        expected = [expected_attention(query, keys[i], values[i], lengths) for i in (1, 0, 2)]
        testing.assert_product(y, np.stack(expected))

    exercise(mode, check, layers, jnp.array([1, -3, 8]))


@pytest.mark.gpu
@pytest.mark.parametrize("card", [device.H100, device.CARDS[0]], ids=lambda card: card.name)
@pytest.mark.parametrize(("batch", "capacity", "key_heads"), [(1, 40000, 1), (70, 1000, 8)])
def test_long_and_ragged_caches(card, batch, capacity, key_heads):
    keys, values = filled((batch, capacity, key_heads, 128), "int8", "bfloat16", 1)
    query = normal((batch, 2, 4 * key_heads, 128), "bfloat16")
    lengths = jnp.asarray(np.random.default_rng(0).integers(capacity // 9, capacity, batch))
    with as_on(card):
        y = jq.dot_product_attention(
            query, keys, values, key_value_seq_lengths=lengths, implementation="portable", **CAUSAL
        )
    testing.assert_product(y, expected_attention(query, keys, values, lengths, **CAUSAL))


WRITES = {
    "int8": (jq.Scheme("int8", ROW), "bfloat16", 128),
    "affine int4": (jq.Scheme("int4", ROW, symmetric=False), "float32", 64),
    "uint8 in groups": (jq.Scheme("uint8", (32,)), "float16", 256),
    "full range": (jq.Scheme("int4", ROW, calibration="full_range"), "float32", 256),
    "fp8": (jq.Scheme("float8_e4m3fn", ROW), "float32", 32),
    "fp4": (jq.Scheme("float4_e2m1fn", (64,)), "bfloat16", 128),
}


def awkward_rows(depth, dtype):
    """Ordinary rows, ties, zeros of both signs, the dtype's extremes, and what is not finite."""
    rows, info = np.array(normal((12, depth), "float32")), jnp.finfo(dtype)
    rows[1] = np.arange(depth) % 30 / 2 - 7
    rows[2], rows[3], rows[4] = 0, -0.0, np.abs(rows[4])
    rows[5, :2] = float(info.max), -float(info.max)
    rows[6] *= float(info.tiny)
    rows[7, 3], rows[8, 5], rows[9, 0] = np.nan, np.inf, -np.inf
    return jnp.asarray(rows, dtype)


@every_mode
@pytest.mark.parametrize(("scheme", "dtype", "depth"), WRITES.values(), ids=WRITES)
def test_a_write_has_the_codes_of_quantize(mode, scheme, dtype, depth):
    rows = awkward_rows(depth, dtype)

    def check(q):
        testing.assert_quantized(q[1, 2:14], rows)
        assert not jq.dequantize(q[0]).any()

    def write(q, rows, start):
        return jq.dynamic_update_slice(q, rows[None], (1, start, 0))

    exercise(mode, check, write, jq.zeros((2, 15, depth), scheme, dtype), rows, 2)


@running_modes
def test_a_write_lands_where_it_does_on_xla(mode):
    index, new = jnp.array([-1, 9, 2]), normal((3, 2, 64), "float32")
    empty = jq.zeros((3, 5, 2, 64), jq.Scheme("int8", ROW))

    def writes(q):
        return [
            q.at[jnp.arange(3), index].set(new),
            q.at[jnp.arange(3), index].set(new, mode="clip"),
            q.at[jnp.arange(3), index].set(new, wrap_negative_indices=False),
            q.at[jnp.array([[2], [0]]), ::-2, jnp.array([1, 0])].set(new[:, 0]),
            jq.dynamic_update_slice(q, new[None], (-1, index[1], 0, 0)),
            jax.vmap(lambda own, at, row: own.at[at].set(row))(q, index, new),
        ]

    def check(written):
        with jq.implementation("xla"):
            jax.tree.map(np.testing.assert_array_equal, written, jax.jit(writes)(empty))

    exercise(mode, check, writes, empty)


@running_modes
@pytest.mark.parametrize(("name", "depth"), [("int8", 256), ("int4", 64)])
def test_a_write_rotates_keys(mode, name, depth):
    new = normal((5, 2, depth), "float32")

    def write(keys):
        return jq.dequantize(keys.at[:].set(new))

    def check(values):
        with jq.implementation("xla"):
            testing.assert_product(values, jax.jit(write)(keys), tolerance=1e-5)

    keys, _ = jq.kv_cache(new.shape, name)
    exercise(mode, check, write, keys)


@pytest.mark.gpu
def test_a_donated_cache_is_held_once():
    def step(cache, new, positions):
        keys, values = (each.at[jnp.arange(4), positions].set(new) for each in cache)
        y = jq.dot_product_attention(
            new[:, None], keys, values, key_value_seq_lengths=positions + 1
        )
        return (keys, values), y

    cache, new = jq.kv_cache((4, 8192, 8, 128)), normal((4, 8, 128), "bfloat16")
    for fn in (step, jq.fuse(step)):
        program = jax.jit(fn, donate_argnums=0).lower(cache, new, jnp.arange(4)).compile()
        assert program.memory_analysis().temp_size_in_bytes < cache[0].nbytes / 10
        assert " copy(" not in program.as_text()
