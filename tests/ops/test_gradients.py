"""Gradients against the oracle's closed forms, and against cases worked out by hand."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings

import jaxquant as jq
from jaxquant.testing import assert_close, assert_equal, make_array, make_tensor, oracle
from tests import strategies
from tests.strategies import input_dtypes, layouts, seeds

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")

f32 = np.float32
AFFINE = jq.Scheme("int4", (4, 1), symmetric=False)
NVFP4 = jq.Scheme("float4_e2m1fn", (4,), scale_dtype=jnp.float8_e4m3fn)


def chained(x, scheme, **options):
    return jq.dequantize(jq.quantize(x, scheme, differentiable=True, **options))


def codes_of(x, scheme, **options):
    return jq.quantize(x, scheme, differentiable=True, **options).unpack()


both_ways = pytest.mark.parametrize("fake", [jq.fake_quantize, chained])


def pull_back(function, dy, arguments):
    """The gradient of each of `arguments`, a dict of keywords."""
    y, backward = jax.vjp(lambda arguments: function(**arguments), arguments)
    return backward(jnp.asarray(dy, y.dtype))[0]


@functools.cache
def compiled(function, scheme, **options):
    return jax.jit(
        functools.partial(pull_back, functools.partial(function, scheme=scheme, **options))
    )


def assert_gradients(actual, arguments, expected, sizes):
    """Each is right to a sum's rounding in the working dtype, and one rounding to its own."""
    work = np.float64 if any(a.dtype == np.float64 for a in arguments.values()) else f32
    for name, argument in arguments.items():
        assert actual[name].dtype == argument.dtype, name
        own = ml_dtypes.finfo(argument.dtype)
        atol = 16 * np.finfo(work).eps * sizes[name] + float(own.smallest_subnormal)
        with np.errstate(over="ignore"):
            overflowed = np.isinf(expected[name].astype(argument.dtype))
        wanted = np.where(overflowed, np.copysign(np.inf, expected[name]), expected[name])
        assert_close(actual[name], wanted, rtol=float(own.eps), atol=atol)


def assert_faked(actual, dy, arguments, scheme, fake=jq.fake_quantize):
    closed_form = functools.partial(oracle.fake_quantize_gradients, dy, scheme=scheme, **arguments)
    expected, sizes = closed_form()._asdict(), closed_form(absolute=True)._asdict()
    if fake is chained:
        # Here ds and dz are each the difference of two larger sums, which round apart.
        q = oracle.quantize(scheme=scheme, **arguments)
        halves = oracle.dequantize_gradients(dy, q, absolute=True)._asdict()
        for name in arguments.keys() - {"x"}:
            whole = halves[name] if halves[name].shape == sizes[name].shape else halves[name].sum()
            sizes[name] = sizes[name] + 2 * whole
    assert_gradients(actual, arguments, expected, sizes)


def learned(x, scheme):
    """Float scales and offsets that clip some of `x`, and that both need rounding."""
    params = oracle.calibrate(x, scheme)
    work = np.float64 if scheme.scale_dtype == np.float64 else f32
    arguments = {"x": x, "scale": np.asarray(params.scale.astype(work) * 0.7, work)}
    if params.offset is not None:
        toward_the_middle = np.where(params.offset > 0, -0.25, 0.25)
        arguments["offset"] = np.asarray(params.offset + toward_the_middle, work)
    if params.tensor_scale is not None:
        arguments["tensor_scale"] = params.tensor_scale
    return arguments


def cases(shape, scheme, dtype, seed):
    """Yield a cotangent and arguments for every kind of tensor, and for one with exact ties."""
    dy = make_array("normal", shape, dtype=dtype, seed=seed + 1)
    for kind in ("zeros", "ramp", "normal", "outliers"):
        yield dy, learned(make_array(kind, shape, dtype=dtype, seed=seed), scheme)
    arguments = learned(make_array("ramp", shape, dtype=dtype), scheme)
    ties = make_array("ties", shape, dtype=dtype, seed=seed)
    yield dy, arguments | {"x": ties, "scale": np.ones_like(arguments["scale"])}


def check_fake_quantize(shape, scheme, dtype, seed, fake):
    gradients = compiled(fake, scheme)
    for dy, arguments in cases(shape, scheme, dtype, seed):
        assert_faked(gradients(dy, arguments), dy, arguments, scheme, fake)


def check_quantize(shape, scheme, dtype, seed):
    gradients = compiled(codes_of, scheme)
    for dy, arguments in cases(shape, scheme, dtype, seed):
        closed_form = functools.partial(oracle.quantize_gradients, dy, scheme=scheme, **arguments)
        expected, sizes = closed_form()._asdict(), closed_form(absolute=True)._asdict()
        assert_gradients(gradients(dy, arguments), arguments, expected, sizes)


class TestAgainstTheOracle:
    @settings(max_examples=6)
    @given(layouts(), input_dtypes, seeds)
    @example(((3, 13), NVFP4), jnp.bfloat16, 0)
    def test_fake_quantize(self, layout, dtype, seed):
        check_fake_quantize(*layout, dtype, seed, jq.fake_quantize)

    @settings(max_examples=2)
    @given(layouts(), input_dtypes, seeds)
    @example(((13, 3), AFFINE), jnp.float16, 0)
    def test_quantize(self, layout, dtype, seed):
        check_quantize(*layout, dtype, seed)

    @settings(max_examples=2)
    @given(layouts(), input_dtypes, seeds)
    @example(((3, 13), NVFP4), jnp.float32, 0)
    @example(((13, 3), AFFINE), jnp.bfloat16, 0)
    def test_dequantize_of_quantize_is_fake_quantize(self, layout, dtype, seed):
        check_fake_quantize(*layout, dtype, seed, chained)

    @pytest.mark.parametrize("name", ["uint4", "nf4"])
    def test_float64(self, name):
        scheme = jq.Scheme(name, (4,), scale_dtype=jnp.float64)
        with jax.enable_x64(True):
            check_fake_quantize((3, 7), scheme, jnp.float64, 0, jq.fake_quantize)
            assert codes_of(np.ones((3, 7)), scheme).dtype == jnp.float64

    def test_float64_codes(self):
        with jax.enable_x64(True):
            check_quantize((7,), jq.Scheme("uint4", scale_dtype=jnp.float64), jnp.float64, 0)

    @pytest.mark.parametrize(
        ("fake", "shape", "block"),
        [(jq.fake_quantize, (0, 3), (None, 1)), (chained, (3, 0), (2,)), (chained, (), None)],
    )
    def test_empty_and_0d_arrays(self, fake, shape, block):
        check_fake_quantize(shape, jq.Scheme("uint4", block), f32, 0, fake)

    @pytest.mark.parametrize("shape", [(), (3,), (4, 1)])
    def test_sums_run_over_whatever_was_broadcast(self, shape):
        x, dy = (make_array("normal", (13, 3), seed=seed) for seed in (0, 1))
        arguments = {"x": x, "scale": np.full(shape, 0.125, f32), "offset": np.full(shape, 2, f32)}
        assert_faked(compiled(jq.fake_quantize, AFFINE)(dy, arguments), dy, arguments, AFFINE)

    def test_a_tensor_scale_drops_out_of_calibrated_scales(self):
        x, dy = (make_array("normal", (6, 7), seed=seed) for seed in (0, 1))
        arguments = {"x": x, "tensor_scale": f32(0.01)}
        assert_faked(compiled(jq.fake_quantize, NVFP4)(dy, arguments), dy, arguments, NVFP4)

    @both_ways
    @pytest.mark.parametrize(
        "scheme",
        [
            # The largest element lies at 7.5, which rounds past the last code.
            jq.Scheme("int4", (4,), calibration="full_range"),
            AFFINE,
            NVFP4,
            jq.Scheme(strategies.CODEBOOKS[2]),
        ],
        ids=["full_range", "affine", "nvfp4", "positive_codebook"],
    )
    def test_a_calibrated_scale_passes_the_cotangent_through_untouched(self, fake, scheme):
        gradients, dy = compiled(fake, scheme), make_array("normal", (6, 7), seed=1)
        for kind in ("zeros", "ties", "outliers"):
            dx = gradients(dy, {"x": make_array(kind, dy.shape)})["x"]
            assert_close(dx, dy, rtol=2**-21 if fake is chained else 0)


class TestDequantize:
    @staticmethod
    def dequantized(scheme, dtype, x, **params):
        q = jq.QTensor.from_codes(x, scheme=scheme, dtype=dtype, differentiable=True, **params)
        return jq.dequantize(q)

    @settings(max_examples=2)
    @given(layouts(), input_dtypes, seeds)
    @example(((3, 13), NVFP4), jnp.float32, 0)
    @example(((13, 3), AFFINE), jnp.bfloat16, 0)
    def test_any_scale_and_offset(self, layout, dtype, seed):
        shape, scheme = layout
        q = oracle.quantize(make_array("normal", shape, seed=seed), scheme)
        levels = oracle.Quantized(q.codes, np.ones_like(q.scale), None, None, scheme, q.dtype)
        # Imported tensors have negative and zero scales, and fractional offsets.
        signs = np.resize(f32([1, -1, 0]), q.scale.shape)
        arguments = {"x": oracle.values(levels).astype(f32), "scale": q.scale.astype(f32) * signs}
        if q.offset is not None:
            arguments["offset"] = q.offset + f32(0.375)
        if q.tensor_scale is not None:
            arguments["tensor_scale"] = q.tensor_scale
        q = oracle.Quantized(*map(arguments.get, oracle.Gradients._fields), scheme, dtype)

        dy = make_array("normal", shape, dtype=dtype, seed=seed + 1)
        expected, sizes = (oracle.dequantize_gradients(dy, q, absolute=a) for a in (False, True))
        actual = compiled(self.dequantized, scheme, dtype=dtype)(dy, arguments)
        assert_gradients(actual, arguments, expected._asdict(), sizes._asdict())

    def test_a_zero_scale_under_a_tensor_scale_has_a_gradient(self):
        arguments = {"x": f32([1, 2]), "scale": f32(0), "tensor_scale": f32(0.5)}
        assert compiled(self.dequantized, NVFP4, dtype=f32)([1, 1], arguments)["scale"] == 1.5

    def test_packed_codes_pass_gradients_to_their_scale_and_offset(self):
        def dequantized(scale, offset):
            return jq.dequantize(jq.QTensor.from_codes([7, -8, 1], scale, offset, scheme="int4"))

        gradients = pull_back(dequantized, [1, 2, 4], {"scale": -0.5, "offset": 0.25})
        assert gradients == {"scale": 6.75 - 16.5 + 3, "offset": 3.5}

    @pytest.mark.parametrize("name", strategies.FLOAT_FORMATS)
    def test_float_codes_receive_a_float32_cotangent(self, name):
        # In fp8 it would be 0.
        q = jq.quantize(f32([1, 2]), name, scale=1.0, differentiable=True)
        dq = jax.jit(jax.grad(lambda q: jq.dequantize(q).sum() * 1e-4))(q)
        assert_equal(dq.unpack(), f32([1e-4, 1e-4]))

    def test_shape_operations_carry_gradients(self):
        def moved(x, scale, offset):
            q = jq.quantize(x, AFFINE, scale=scale, offset=offset, differentiable=True)
            return jq.dequantize(jq.concatenate([q[:, 1:], q[:, :1]], 1).T)

        dy, arguments = make_array("normal", (3, 8)), learned(make_array("normal", (8, 3)), AFFINE)
        actual = jax.jit(functools.partial(pull_back, moved))(dy, arguments)
        assert_faked(actual, np.roll(dy.T, 1, axis=1), arguments, AFFINE, chained)


@both_ways
class TestByHand:
    @staticmethod
    def slopes(fake, name, x, dy=1.0, **params):
        """The gradients for a scale and an offset of each element's own."""
        # Repeated to one length, so that the cases of a format share a compilation.
        arguments = {key: np.resize(f32(value), 128) for key, value in (params | {"x": x}).items()}
        scheme = jq.Scheme(name, (1,)) if isinstance(name, str) else name
        gradients = compiled(fake, scheme)(np.full(128, dy, f32), arguments)
        return {key: np.asarray(gradient)[: len(x)] for key, gradient in gradients.items()}

    def test_the_rounded_value_decides_and_a_bound_has_a_whole_gradient(self, fake):
        # jnp.clip would give 0.5 at 7 and -8. Ties go to even: 7.5 to 8, and -8.5 to -8.
        x = [7, 7.4, 7.5, 7.6, -8, -8.5, -8.6]
        assert_equal(self.slopes(fake, "int4", x, scale=1, offset=0)["x"], [1, 1, 0, 0, 1, 1, 0])

    def test_outside_only_the_scale_and_offset_learn(self, fake):
        x = [20, -20, 1e30, np.inf, -np.inf, 0.625]
        gradients = self.slopes(fake, "int4", x, dy=2, scale=0.5, offset=3)
        assert_equal(gradients["x"], [0, 0, 0, 0, 0, 2])
        assert_equal(gradients["scale"], [8, -22, 8, 8, -22, -0.5])
        assert_equal(gradients["offset"], [-1, -1, -1, -1, -1, 0])

    def test_python_numbers(self, fake):
        assert compiled(fake, "int4")(2.0, {"x": 20.0, "scale": 1.0}) == {"x": 0, "scale": 14}

    def test_the_narrow_range_ends_one_code_sooner(self, fake):
        scheme = jq.Scheme("int2", (1,), narrow=True)
        gradients = self.slopes(fake, scheme, [-2, -1.25, 0.5], scale=1)
        assert_equal(gradients["x"], [0, 1, 1])
        assert_equal(gradients["scale"], [-1, 0.25, -0.5])

    @pytest.mark.parametrize(("name", "top"), [("float8_e4m3fn", 448), ("nf4", 1)])
    def test_floats_and_codebooks_end_at_their_last_value(self, fake, name, top):
        beyond = np.nextafter(f32(top), f32(np.inf))
        gradients = self.slopes(fake, name, [top, beyond, -top, -beyond, np.inf], scale=1)
        assert_equal(gradients["x"], [1, 0, 1, 0, 0])
        assert_equal(gradients["scale"], [0, top, 0, -top, top])

    def test_a_tiny_or_huge_scale_is_never_squared(self, fake):
        scale = f32([2.0**-100, 2.0**100])
        gradients = self.slopes(fake, "int4", 2.25 * scale, scale=scale, offset=0)
        assert_close(gradients["x"], [1, 1], rtol=1e-6)
        assert_close(gradients["scale"], [-0.25, -0.25], rtol=1e-5)

    def test_a_nan_harms_no_other_block(self, fake):
        gradients = self.slopes(fake, "int4", [np.nan, 1.25], scale=1, offset=0)
        assert {name: g[1] for name, g in gradients.items()} == {
            "x": 1,
            "scale": -0.25,
            "offset": 0,
        }

    @pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
    def test_sums_are_in_float32(self, fake, dtype):
        # float16 ends at 65504, and bfloat16 cannot count past 256.
        x = np.full(1001, 1000, dtype)
        gradients = compiled(fake, "int8")(np.ones_like(x), {"x": x, "scale": f32(1)})
        assert gradients["scale"] == 127 * 1001

    def test_an_integer_offset_and_a_fixed_scale_need_no_gradient(self, fake):
        gradients = compiled(fake, "uint2", scale=0.5, offset=1)([1, 1], {"x": f32([1, 1.5])})
        assert_equal(gradients["x"], [1, 0])

    def test_stochastic_gradients_follow_the_rounding_that_was_made(self, fake):
        x, key = np.repeat(f32([2.25, 7.25]), 64), jax.random.key(0)
        rounded = functools.partial(fake, key=key)
        # The same draws, in a format that clips none of them.
        unclipped = np.asarray(jq.fake_quantize(x, jq.Scheme("int8", (1,)), scale=1.0, key=key))
        assert set(unclipped) == {2, 3, 7, 8}
        gradients = self.slopes(rounded, "int4", x, scale=1, offset=0)
        assert_equal(gradients["x"], unclipped <= 7)
        assert_equal(gradients["scale"], np.where(unclipped <= 7, unclipped - x, 7))
        assert_equal(gradients["offset"], np.where(unclipped <= 7, 0, -1))


@both_ways
class TestTransforms:
    DY = make_array("normal", (2, 7, 3), seed=1)
    ARGUMENTS = learned(make_array("normal", (2, 7, 3)), AFFINE)

    @staticmethod
    def scan(f):
        return lambda *xs: jax.lax.scan(lambda _, x: (None, f(*x)), None, xs)[1]

    def check(self, fake, transform, arguments=ARGUMENTS):
        f = transform(lambda x, scale, offset: fake(x, AFFINE, scale=scale, offset=offset))
        gradients = functools.partial(pull_back, lambda x, scale, offset: f(x, scale, offset))
        assert_faked(jax.jit(gradients)(self.DY, arguments), self.DY, arguments, AFFINE, fake)

    def test_eager(self, fake):
        actual = pull_back(functools.partial(fake, scheme=AFFINE), self.DY, self.ARGUMENTS)
        assert_faked(actual, self.DY, self.ARGUMENTS, AFFINE, fake)

    def test_vmap(self, fake):
        self.check(fake, jax.vmap)

    def test_vmap_with_shared_scales(self, fake):
        shared = self.ARGUMENTS | {name: self.ARGUMENTS[name][0] for name in ("scale", "offset")}
        self.check(fake, lambda f: jax.vmap(f, (0, None, None)), shared)

    def test_vmap_of_the_gradient(self, fake):
        actual = jax.vmap(compiled(fake, AFFINE))(self.DY, self.ARGUMENTS)
        assert_faked(actual, self.DY, self.ARGUMENTS, AFFINE, fake)

    def test_scan(self, fake):
        self.check(fake, self.scan)

    def test_remat(self, fake):
        self.check(fake, lambda f: jax.checkpoint(jax.jit(f)))


class TestProducts:
    @pytest.mark.parametrize("differentiable", [False, True], ids=["packed", "float_codes"])
    @pytest.mark.parametrize(
        ("subscripts", "shapes", "block", "product"),
        [
            ("mk,kn->mn", [(5, 13), (13, 3)], (4, 1), lambda x, q: x @ q),
            ("kn,mk->mn", [(13, 5), (3, 13)], (None,), lambda x, q: q @ x),
            ("bmk,nk->bmn", [(2, 5, 8), (6, 8)], (4, 4), lambda x, q: jq.matmul(x, q.T)),
            (
                "bmk,bkn->bmn",
                [(2, 5, 13), (2, 13, 3)],
                (4, 1),
                lambda x, q: jq.dot_general(x, q, (((2,), (1,)), ((0,), (0,)))),
            ),
            (
                "mbk,kbn->nmb",
                [(5, 2, 7), (7, 2, 3)],
                None,
                lambda x, q: jq.einsum("kbn,mbk->nmb", q, x),
            ),
        ],
        ids=["right", "left", "transposed", "batched", "batched_left"],
    )
    def test_they_are_the_float_products(self, subscripts, shapes, block, product, differentiable):
        scheme = jq.Scheme("uint4", block)
        x, w = (make_array("normal", shape, seed=seed) for seed, shape in enumerate(shapes))
        q = oracle.quantize(w, scheme)
        arguments = {"x": x, "scale": q.scale, "offset": q.offset + f32(0.375)}
        if differentiable:
            arguments["codes"] = q.codes.astype(f32)
        q = oracle.Quantized(q.codes, q.scale, arguments["offset"], None, scheme, q.dtype)

        def multiply(x, codes=q.codes, **params):
            options = {"scheme": scheme, "differentiable": differentiable}
            return product(x, jq.QTensor.from_codes(codes, **params, **options))

        dy = make_array("normal", oracle.einsum(subscripts, x, q).shape, seed=2)
        with jax.default_matmul_precision("highest"):
            actual = jax.jit(functools.partial(pull_back, multiply))(dy, arguments)

        xs, ws, ys = subscripts.replace("->", ",").split(",")
        dq = oracle.dequantize_gradients(oracle.einsum(f"{ys},{xs}->{ws}", dy, x), q)
        expected = dq._asdict() | {"codes": dq.x, "x": oracle.einsum(f"{ys},{ws}->{xs}", dy, q)}
        for name in arguments:
            assert_close(actual[name], expected[name], atol=1e-4 * np.abs(expected[name]).max())

    def test_two_differentiable_operands(self):
        schemes = jq.Scheme("int8", (None,)), jq.Scheme("nf4", (None, 1))
        a, b, dy = (make_array("normal", shape) for shape in [(5, 8), (8, 3), (5, 3)])
        quantize = functools.partial(jq.quantize, differentiable=True)

        def multiply(a, b):
            return quantize(a, schemes[0]) @ quantize(b, schemes[1])

        with jax.default_matmul_precision("highest"):
            actual = jax.jit(functools.partial(pull_back, multiply))(dy, {"a": a, "b": b})
        qa, qb = map(oracle.quantize, (a, b), schemes)
        assert_close(actual["a"], oracle.einsum("mn,kn->mk", dy, qb), atol=1e-4)
        assert_close(actual["b"], oracle.einsum("mn,mk->kn", dy, qa), atol=1e-4)

    def test_the_backward_pass_keeps_the_packed_weight_alone(self):
        q = make_tensor("normal", (256, 128), jq.Scheme("int4", (64, 1))).quantized
        kept = jax.eval_shape(lambda x, q: jax.vjp(lambda x: x @ q, x)[1], jnp.ones((2, 256)), q)
        assert sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(kept)) < 2 * q.nbytes


class TestRefusals:
    X = f32([[1, 2], [3, 4]])

    @pytest.mark.parametrize("name", ["int8", "float8_e4m3fn", "nf4"])
    @pytest.mark.parametrize("key", [None, 0], ids=["nearest", "stochastic"])
    def test_plain_quantize_names_the_ways_out(self, name, key):
        key = None if key is None else jax.random.key(key)
        with pytest.raises(Exception, match=r"(?s)(?=.*fake_quantize)(?=.*stop_gradient)"):
            jax.grad(lambda x: jq.dequantize(jq.quantize(x, name, key=key)).sum())(self.X)

    @pytest.mark.parametrize("transform", [jax.vmap, jax.checkpoint, TestTransforms.scan])
    @pytest.mark.parametrize("argument", range(3), ids=["x", "scale", "offset"])
    def test_no_transform_turns_that_into_zeros(self, transform, argument):
        scheme = jq.Scheme("int8", (1,))
        f = transform(lambda x, s, z: jq.dequantize(jq.quantize(x, scheme, scale=s, offset=z)))
        with pytest.raises(Exception, match="fake_quantize"):
            jax.grad(lambda *a: f(*a).sum(), argument)(self.X, self.X, self.X)

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: jq.fake_quantize(x, "int8"),
            lambda x: codes_of(x, "int8"),
            lambda x: jq.dequantize(jq.QTensor.from_codes([1, 2], x[0, 0], scheme="int8")),
            lambda x: x @ jq.QTensor.from_codes([1, 2], 1.0, scheme="int8"),
        ],
        ids=["fake_quantize", "quantize", "dequantize", "product"],
    )
    def test_forward_mode_raises(self, function):
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(function, (self.X,), (self.X,))
