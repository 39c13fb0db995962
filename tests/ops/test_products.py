import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxquant as jq
from jaxquant import testing
from jaxquant.testing import oracle
from tests import strategies

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")


def tensor(shape, scheme, seed=0, dtype=jnp.float32):
    """A QTensor, or a float array if `scheme` is None."""
    x = testing.make_array("normal", shape, dtype=dtype, seed=seed)
    return x if scheme is None else jq.quantize(x, scheme)


@st.composite
def contractions(draw, formats=strategies.formats, quantized=((0, 1), (1, 0), (1, 1))):
    """Two operands whose batch, free and contracted axes stand in any order."""
    lengths = st.sampled_from((5, 8, 32, 3, 1))
    batch, summed = (draw(st.lists(lengths, min_size=n, max_size=n + 1)) for n in (0, 1))
    operands, roles = [], []
    for seed, is_quantized in enumerate(draw(st.sampled_from(quantized))):
        sizes = batch + summed + draw(st.lists(st.sampled_from((4, 3)), max_size=2))
        order = draw(st.permutations(range(len(sizes))))
        scheme = draw(strategies.schemes(len(sizes), formats)) if is_quantized else None
        shape = tuple(sizes[i] for i in order)
        operands.append(tensor(shape, scheme, seed, draw(strategies.input_dtypes)))
        places = [order.index(i) for i in range(len(batch + summed))]
        roles.append((places[len(batch) :], places[: len(batch)]))
    return *operands, tuple(zip(*roles, strict=True))


@pytest.mark.parametrize("examples", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_dot_general_matches_the_oracle(examples):
    @settings(max_examples=examples)
    @given(contractions())
    def check(case):
        a, b, numbers = case
        y = jq.dot_general(a, b, numbers, "highest")
        assert y.dtype == jnp.result_type(a.dtype, b.dtype)
        testing.assert_product(y, oracle.dot_general(a, b, numbers))

    check()


@pytest.mark.parametrize("examples", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_integer_operands_match_the_oracle_closely(examples):
    @settings(max_examples=examples)
    @given(contractions(st.sampled_from(strategies.INTEGER_FORMATS), quantized=((1, 1),)))
    def check(case):
        a, b, numbers = case
        y = jq.dot_general(a, b, numbers, "highest", jnp.float32)
        testing.assert_product(y, oracle.dot_general(a, b, numbers), tolerance=1e-5)

    check()


@pytest.mark.parametrize("fmt", ["int8", "uint8", "int4", "int16", "uint16"])
def test_integer_sums_cancel_exactly(fmt):
    # Huge terms cancel and leave 1, which float32 accumulation would lose.
    bits = int(fmt.lstrip("uint"))
    low = 0 if fmt[0] == "u" else -(2 ** (bits - 1))
    high, k = low + 2**bits - 1, 6000
    a = np.r_[np.full(2 * k, high), low + 1]
    b = np.r_[np.full(k, high - 1), np.full(k, low), low + 2 ** (bits - 1)]
    qa = jq.QTensor.from_codes(a, 1.0, low, scheme=fmt)
    qb = jq.QTensor.from_codes(b, 1.0, low + 2 ** (bits - 1) - 1, scheme=fmt)
    assert qa @ qb == 1


@pytest.mark.parametrize(
    "scheme", ["int8", "uint8", "int16", "float8_e4m3fn", jq.Scheme("int8", (70_000,))], ids=str
)
def test_long_sums_do_not_overflow(scheme):
    ones = jq.quantize(jnp.ones(140_000), scheme)
    testing.assert_close(ones @ ones, 140_000.0, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize(
    "scheme",
    [
        jq.Scheme("int4", (128, 1), symmetric=False),
        jq.Scheme("int8", (None, 1)),
        jq.Scheme("int4"),
        jq.Scheme("int4", (48, 50)),
        jq.Scheme("int2", (1, 20)),
        jq.Scheme("int3", (7, 1)),
        jq.Scheme("float4_e2m1fn", (16, 1), scale_dtype=jnp.float8_e4m3fn),
    ],
    ids=str,
)
def test_weights_large_enough_for_tiles(scheme, m):
    x, q = tensor((m, 1184), None), tensor((1184, 1984), scheme)
    y = jq.matmul(x, q, precision="highest")
    testing.assert_product(y, oracle.matmul(x, q), tolerance=1e-5)


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("block", [(128, 1), (None, 1), None])
@pytest.mark.parametrize("fmt", ["int4", "int8"])
def test_a_cpu_product_never_holds_the_float_weight(fmt, block, m):
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    q = jax.eval_shape(lambda w: jq.quantize(w, jq.Scheme(fmt, block)), w)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(jq.matmul).lower(jax.ShapeDtypeStruct((m, 4096), w.dtype), q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4 / 8


def test_imported_scales_and_offsets():
    rng = np.random.default_rng(0)
    scale, offset = np.float32([[-2.0], [0.0], [0.5]]), np.float32([[0.25], [3.0], [-700.5]])
    codes, scheme = rng.integers(0, 16, (12, 5)), jq.Scheme("uint4", (4, 1))
    q = jq.QTensor.from_codes(codes, scale, offset, scheme=scheme)
    for a in (tensor((2, 12), None), tensor((2, 12), "int8")):
        testing.assert_product(a @ q, oracle.matmul(a, q))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((6,), (6,)),
        ((6,), (2, 6, 3)),
        ((2, 3, 6), (6,)),
        ((2, 1, 3, 6), (4, 6, 5)),
        ((1, 3, 6), (2, 1, 6, 5)),
        ((2, 3, 6), (2, 6, 5)),
        ((0, 6), (6, 5)),
        ((3, 0), (0, 5)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(left, right):
    a, b = tensor(left, None), tensor(right, None, 1)
    qa, qb = jq.quantize(a, jq.Scheme("int4", (4,))), jq.quantize(b, "nf4")
    for x, y in [(a, qb), (qa, b), (jnp.asarray(a), qb)]:
        testing.assert_product(x @ y, oracle.matmul(x, y))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("btd,dhk->bhtk", [(2, 3, 8), (8, 2, 4)]),
        ("...hk, hkd -> ...d", [(2, 3, 2, 4), (2, 4, 5)]),
        ("ij,kj", [(3, 8), (4, 8)]),
        ("bij,bjk->bik", [(1, 3, 8), (2, 8, 4)]),
        ("ij,jk,kl->li", [(3, 8), (8, 4), (4, 2)]),
        ("iij,jk->k", [(3, 3, 8), (8, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,ij->ij", [(3, 4), (3, 4)]),
        ("ij->j", [(3, 4)]),
    ],
)
def test_einsum(subscripts, shapes):
    floats = [tensor(shape, None, seed) for seed, shape in enumerate(shapes)]
    for i in {0, len(shapes) - 1}:
        operands = [*floats[:i], jq.quantize(floats[i], jq.Scheme("int4", (3,))), *floats[i + 1 :]]
        y = jq.einsum(subscripts, *operands, precision="highest")
        testing.assert_product(y, oracle.einsum(subscripts, *operands))


def test_einsum_takes_lists_of_axes():
    x, q = tensor((3, 8), None), tensor((8, 4), "int8")
    testing.assert_product(jq.einsum(x, [0, 1], q, [1, 2], [2, 0]), oracle.matmul(x, q).T)


def test_float_operands_go_to_jax():
    a, b = jnp.arange(6).reshape(2, 3), jnp.arange(3)
    for y in (
        jq.matmul(a, b),
        jq.einsum("ij,j", a, b),
        jq.dot_general(a, b, (([1], [0]), ([], []))),
    ):
        testing.assert_equal(y, np.array([5, 14]))


def test_result_dtype():
    x, q = tensor((2, 8), None, dtype=jnp.bfloat16), tensor((8, 3), "int8")
    assert (x @ q).dtype == jnp.float32
    assert (x @ q.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert jq.matmul(x, q, preferred_element_type=jnp.float16).dtype == jnp.float16
    with jax.enable_x64():
        wide = x.astype(np.float64)
        testing.assert_product(wide @ q, oracle.matmul(wide, q), tolerance=1e-14)


class TestTransforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_and_scan_over_stacked_weights(self):
        x, q = tensor((2, 8), None), tensor((3, 8, 8), jq.Scheme("int4", (4, 1)))
        mapped = self.variant(jax.vmap(jq.matmul, (None, 0)))(x, q)
        _, scanned = self.variant(lambda x, q: jax.lax.scan(lambda x, w: (x, x @ w), x, q))(x, q)
        for y in (mapped, scanned):
            testing.assert_product(y, oracle.matmul(x, q))


def test_new_values_do_not_retrace():
    chex.clear_trace_counter()
    multiply = jax.jit(chex.assert_max_traces(lambda x, q: x @ q, n=1))
    for seed in range(2):
        x, q = tensor((2, 8), None, seed), tensor((8, 3), jq.Scheme("int4", (4, 1)), seed)
        testing.assert_product(multiply(x, q), oracle.matmul(x, q))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: jnp.ones((2, 7)) @ q, ValueError, r"contracted sizes differ.*\[7\].*\[8\]"),
        (lambda q: jq.einsum("ij,jk", jnp.ones((2, 7)), q), ValueError, r"\(2, 7\), \(8, 3\)"),
        (lambda q: jnp.ones((2, 8), int) @ q, TypeError, "int32.*astype"),
        (lambda q: jnp.ones((2, 8), bool) @ q, TypeError, "bool"),
        (lambda q: jnp.ones((2, 8), complex) @ q, TypeError, "complex"),
        (lambda q: jq.matmul(2.0, q), ValueError, "at least one axis"),
        (lambda q: jnp.ones((2, 1, 4)) @ q.reshape(3, 4, 2), ValueError, "do not broadcast"),
        (lambda q: jq.dot_general(q, q, ((0,), (0,))), ValueError, "dimension_numbers must be"),
        (lambda q: jq.dot_general(q, q, (([2], [0]), ([], []))), ValueError, "out of range"),
        (lambda q: jq.dot_general(q, q, (([0], [0]), ([0], [0]))), ValueError, "twice"),
        (lambda q: jq.matmul(q.T, q, preferred_element_type=int), TypeError, "int"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor((8, 3), "int8"))


def test_one_token_times_a_weight_that_is_quantized_in_the_same_program():
    def operands(x, w):
        return jq.quantize(x, jq.Scheme("int8", (None,))), jq.quantize(
            w, jq.Scheme("int8", (None, 1))
        )

    arrays = testing.make_array("normal", (1, 32)), testing.make_array("normal", (32, 16))
    y = jax.jit(lambda *arrays: jq.matmul(*operands(*arrays)))(*arrays)
    testing.assert_product(y, oracle.matmul(*operands(*arrays)))
