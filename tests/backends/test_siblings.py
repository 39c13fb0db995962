"""Under `fuse`, products that share an input run in one launch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend import core

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends.gpu import device
from tests.backends.modes import as_on, exercise, running_modes
from tests.ops.attention_cases import normal

K, WIDTHS = 256, (96, 32, 40)
GROUPS = jq.Scheme("int4", (128, 1), symmetric=False)


def weights(scheme=GROUPS):
    return [jq.quantize(normal((K, n), "bfloat16", n), scheme) for n in WIDTHS]


def layers(recipe):
    linear = [nnx.Linear(K, n, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(n)) for n in WIDTHS]
    return jq.nnx.quantize_model(nnx.List(linear), jq.Recipe.named(recipe, method="rtn"))


def project(weights, x):
    return [x @ w for w in weights]


def call(layers, x):
    return [layer(x) for layer in layers]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for body in core.jaxprs_in_params(equation.params):
            yield from equations(body)


def launches(fn, *args, card=device.H100):
    """The names of the kernels that `fn` launches on a card."""
    with as_on(card):
        jaxpr = jax.make_jaxpr(fn)(*args)
    names = (getattr(mesh, "kernel_name", None) for e in equations(jaxpr) for mesh in _meshes(e))
    return [name.removeprefix("jaxquant_") for name in names if name]


def applications(fn, *args):
    """How often `fn` rounds an array or applies a transform to it, whichever path that takes."""
    with as_on(device.H100):
        jaxpr = jax.make_jaxpr(fn)(*args)
    return [equation.params.get("name") for equation in equations(jaxpr)].count("_apply")


def _meshes(equation):
    return equation.params.get("meshes") or [equation.params.get("mesh")]


X = normal((3, K), "bfloat16")


def test_only_products_that_wait_for_nothing_share_a_launch():
    def block(weights, square, x):
        q, k, _ = project(weights, x)
        return q, k, (x @ square) @ weights[0]

    square = jq.quantize(normal((K, K), "bfloat16"), GROUPS)
    found = launches(jq.fuse(block), weights(), square, X, card=device.CARDS[0])
    assert found == ["siblings", "portable"]
    many = jax.ShapeDtypeStruct((64, K), X.dtype)
    assert launches(jq.fuse(project), weights(), many, card=device.CARDS[0]) == ["portable"] * 3


@pytest.mark.slow
def test_a_scanned_model_quantizes_its_input_once():
    def scanned(layers, xs):
        return jax.lax.map(lambda x: call(layers, x), xs)

    xs = normal((2, 16, K), "bfloat16")
    model = layers("w8a8")
    assert launches(jq.fuse(scanned), model, xs) == ["siblings"]
    assert (applications(scanned, model, xs), applications(jq.fuse(scanned), model, xs)) == (3, 1)


def test_an_input_is_rotated_once():
    def rotated(q):
        return dataclasses.replace(q, input_transform=jq.InputTransform((-2,), rotation=64))

    assert applications(jq.fuse(project), [*map(rotated, weights())], X) == 1


def test_keys_and_values_are_written_in_one_launch_and_stay_quantized():
    def write(cache, new):
        return [q.at[0, 3].set(new) for q in cache]

    cache, new = jq.kv_cache((1, 8, 2, 64)), normal((2, 64))
    assert launches(jq.fuse(write), cache, new) == ["write"]
    jax.tree.map(np.testing.assert_array_equal, jq.fuse(write)(cache, new), write(cache, new))


@running_modes
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("w4a16", "bfloat16"), ("nvfp4", "float32"), ("w8a8", "bfloat16"), ("fp8", "bfloat16")],
)
def test_a_shared_launch_gives_each_product(mode, recipe, dtype):
    model, x = layers(recipe), X.astype(dtype)

    def check(ys):
        for y, expected in zip(ys, nnx.jit(call)(model, x), strict=True):
            testing.assert_product(y, expected, tolerance=5e-3)

    assert launches(jq.fuse(call), model, x).count("siblings") == 1
    exercise(mode, check, jq.fuse(call), model, x)


@running_modes
def test_grad_and_vmap_pass_through_a_shared_launch(mode):
    def both(fn, weights, x):
        gradient = jax.grad(lambda x: sum(jnp.square(y).sum() for y in fn(weights[:2], x)))(x)
        return gradient, *jax.vmap(fn, (None, 0))(weights[:2], x)

    def check(found):
        with jq.implementation("xla"):
            expected = jax.jit(both, static_argnums=0)(project, weights(), X)
        jax.tree.map(lambda a, b: testing.assert_product(a, b, tolerance=1e-2), found, expected)

    with as_on(device.CARDS[0]):
        exercise(mode, check, lambda *args: both(jq.fuse(project), *args), weights(), X)


def test_fuse_tells_a_cache_from_a_weight_of_its_shape_by_its_use():
    q = jax.eval_shape(lambda: jq.quantize(jnp.ones((1, 8, 2, 64)), jq.Scheme("int8", (None,))))
    assert isinstance(jax.eval_shape(jq.fuse(lambda q: q.at[0, 3].set(1.0)), q), jq.QTensor)
    assert jax.eval_shape(jq.fuse(lambda q: jnp.dot(q, jnp.ones(64))), q).shape == (1, 8, 2)
