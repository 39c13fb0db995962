import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from tests.optim.runs import SHAPE, error, nbytes, normal, run

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("optimizer", "tolerance"),
    [
        pytest.param(optax.sgd(0.1, momentum=0.9), 0.04, id="sgd"),
        pytest.param(optax.lion(0.1), 0.2, id="lion", marks=slow),
        pytest.param(optax.contrib.muon(0.1), 0.06, id="muon", marks=slow),
        pytest.param(optax.adagrad(0.1), 0.04, id="adagrad", marks=slow),
    ],
)
def test_it_follows_the_float_optimizer_in_a_quarter_of_the_bytes(optimizer, tolerance):
    gradients = normal(20, *SHAPE)
    found, state = run(jq.optim.quantize_state(optimizer), gradients)
    expected, floats = run(optimizer, gradients)
    assert error(found, expected) < tolerance
    assert nbytes(state) < 0.27 * nbytes(floats)


@slow
def test_a_sum_of_squares_of_the_users_own_never_rounds_to_zero():
    def update(gradient, total, params):
        return gradient / jnp.sqrt(total), total + gradient**2

    optimizer = optax.GradientTransformation(lambda p: jnp.full_like(p, 1e-12), update)
    gradients = normal(5, *SHAPE) * 10.0 ** -(np.arange(128, dtype=np.float32) % 7)
    updates, state = run(jq.optim.quantize_state(optimizer, bits=4), gradients)
    assert np.isfinite(updates).all()
    assert (jq.dequantize(state.inner_state) > 0).all()


@slow
def test_a_bfloat16_state_that_is_left_alone_does_not_drift():
    gradients = np.zeros((300, *SHAPE), jnp.bfloat16)
    gradients[0] = normal(*SHAPE)
    updates, _ = run(jq.optim.quantize_state(optax.trace(1.0)), gradients)
    assert error(updates[-1], updates[1]) < 0.01


@slow
def test_momentum_does_not_push_small_elements_beside_a_large_one():
    gradients = np.full((50, *SHAPE), 1e-4, np.float32)
    gradients[..., ::64] = 1
    updates, _ = run(jq.optim.quantize_state(optax.trace(0.9), bits=4), gradients)
    assert np.mean(updates[25:, :, 1:64]) == pytest.approx(1e-3, rel=0.3)


def test_only_moments_are_quantized_and_second_ones_have_no_sign():
    def kinds(optimizer):
        params = {"w": jnp.ones((256, 128)), "b": jnp.ones(128)}
        state = jax.eval_shape(jq.optim.quantize_state(optimizer).init, params)
        leaves = jax.tree.leaves(state, lambda node: isinstance(node, jq.QTensor))
        large = [leaf for leaf in leaves if leaf.size >= 4096]
        return [isinstance(x, jq.QTensor) and np.sign(x.scheme.format[0]) for x in large]

    assert kinds(optax.adam(0.1)) == [-1, 1]
    assert kinds(optax.contrib.schedule_free_adamw(0.1)) == [1, False]  # `z` is the weights.
    assert kinds(optax.scale_by_lbfgs()) == [False] * 4
    assert kinds(optax.rmsprop(0.1, centered=True)) == [False] * 2
    assert kinds(optax.adafactor(0.1, factored=False)) == [1]
    assert not any(kinds(optax.lbfgs()) + kinds(optax.contrib.dog()))


def test_extra_arguments_are_passed_on():
    optimizer = jq.optim.quantize_state(optax.polyak_sgd())
    updates, _ = optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)), value=1.0)
    assert updates.tolist() == [-0.5, -0.5]


def test_an_optimizer_that_was_not_called_is_refused():
    with pytest.raises(TypeError, match=r"such as optax\.lion\(1e-4\)"):
        jq.optim.quantize_state(optax.lion)
