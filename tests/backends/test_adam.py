"""The optimizer's kernel, which must give XLA's codes and scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._backends.gpu import adam
from tests.backends.modes import every_mode, exercise, lowered


def gradients(shape, dtype, steps):
    """Gradients of every size, with idle rows, subnormals, and elements that are not finite."""
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-24, 12, (shape[0], 1)) * 10 ** rng.uniform(-3, 0, shape)
    values = rng.normal(size=(steps, *shape)) * sizes * (rng.random((steps, shape[0], 1)) < 0.7)
    values[0, 1, :5] = np.nan, np.inf, -np.inf, 1e-40, 1e30
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def final_state(optimizer, gradients):
    def step(state, gradient):
        return optimizer.update(gradient, state)[1], None

    return jax.lax.scan(step, optimizer.init(gradients[0]), gradients)[0]


@every_mode
@pytest.mark.parametrize(
    ("bits", "shape", "dtype"),
    [(8, (35, 128), "float32"), (4, (67, 64), "bfloat16")],
    ids=["8", "4"],
)
def test_it_gives_xlas_bits_also_in_the_rows_that_fill_no_tile(mode, bits, shape, dtype):
    compare(mode, bits, gradients(shape, jnp.dtype(dtype), 2))


@every_mode
def test_it_can_write_new_arrays_as_it_must_on_automatic_axes(mode, monkeypatch):
    advance = adam.advance
    monkeypatch.setattr(adam, "advance", lambda *args: advance(*args[:-2], False, args[-1]))
    compare(mode, 8, gradients((65, 64), np.float32, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1001, 576), "float32"), ((512, 96), "float16"), ((64, 1024), "bfloat16")]
)
def test_it_gives_the_bits_of_a_cpu_after_many_steps(bits, shape, dtype):
    compare("pallas", bits, gradients(shape, jnp.dtype(dtype), 30))


def compare(mode, bits, gradients):
    optimizer = jq.optim.adam(1e-3, bits=bits)

    def check(state):
        for device in {jax.devices()[0], jax.devices("cpu")[0]}:
            with jq.implementation("xla"):
                on_device = jax.device_put(gradients, device)
                expected = jax.jit(lambda g: final_state(optimizer, g))(on_device)
            jax.tree.map(np.testing.assert_array_equal, state, expected)

    exercise(mode, check, lambda g: final_state(optimizer, g), gradients)


@pytest.mark.slow
def test_vmap_takes_xla():
    run = jax.vmap(lambda g: final_state(jq.optim.adam(1e-3), g))
    assert "mosaic_gpu" not in lowered(run, jnp.ones((2, 1, 32, 128)))


def test_a_shape_without_a_kernel_is_refused_with_the_reason():
    optimizer = jq.optim.adam(1e-3)
    with pytest.raises(ValueError, match=r"does not apply.*shape \(64, 100\)"):
        lowered(lambda g: final_state(optimizer, g), jnp.ones((1, 64, 100)))
