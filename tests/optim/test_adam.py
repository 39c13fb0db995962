import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from jaxquant._backends import moments
from tests.optim.runs import SHAPE, assert_same, error, nbytes, normal, run

both_widths = pytest.mark.parametrize("bits", [8, 4])


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_the_arguments_are_optaxs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (jq.optim, optax))
    defaults = [(name, parameter.default) for name, parameter in theirs.items()]
    assert [(name, p.default) for name, p in ours.items()] == [*defaults, ("bits", 8)]


@pytest.mark.parametrize(("bits", "share"), [(8, 0.27), (4, 0.15)])
def test_the_state_is_small_for_any_shape(bits, share):
    shapes = (768, 50257), (576, 576), (999, 65), (4096, 8), (3, 3, 64, 32), (5001,), (8192, 1)
    for shape in shapes:
        state = jax.eval_shape(jq.optim.adam(1e-3, bits=bits).init, np.empty(shape, np.float32))
        assert nbytes(state) <= share * 8 * np.prod(shape), shape


def test_it_follows_optax_with_every_argument():
    def optimizer(module):
        schedule, mask = optax.linear_schedule(0.1, 0.05, 20), {"w": True, "b": False}
        return module.adamw(schedule, 0.8, 0.99, 1e-2, 1e-3, None, 0.3, mask, nesterov=True)

    gradients = {"w": normal(20, *SHAPE), "b": normal(20, 8)}
    found, state = run(optimizer(jq.optim), gradients)
    expected, floats = run(optimizer(optax), gradients)
    assert error(found["w"][0], expected["w"][0]) < 1e-5
    assert error(found["w"], expected["w"]) < 0.03
    np.testing.assert_allclose(found["b"], expected["b"], rtol=1e-5)
    assert error(jq.dequantize(state[0].mu["w"]), floats[0].mu["w"]) < 0.04
    assert error(jq.dequantize(state[0].nu["w"]), floats[0].nu["w"]) < 0.06


@pytest.mark.parametrize("levels", [*moments.SIGNED.values(), *moments.UNSIGNED.values()])
def test_each_code_decodes_as_its_table_says(levels):
    values = np.asarray(jax.jit(levels.decode)(np.arange(2**levels.bits, dtype=np.int32)))
    assert values[:-1].tolist() == list(levels.table)
    assert not np.isfinite(values[-1])


@pytest.fixture(scope="module", params=[8, 4])
def hard_cases(request):
    """The bits, our updates and state, and Optax's. Each group of rows has its own trouble."""
    gradients = normal(1500, *SHAPE)
    gradients[:, :4] *= np.where(np.arange(128) % 32, 10.0 ** -(np.arange(128) % 7), 1)
    gradients[:, 16:] = np.where(np.arange(128) % 32, 0.1, 1)
    gradients[:500, 16:] = 1
    gradients[:, 8:12] *= (np.arange(1500) % 700 == 0)[:, None, None]
    gradients[:, 12] = 0
    gradients[3, 13, :3], gradients[3, 15, 0] = (np.nan, np.inf, -np.inf), 1e30
    gradients[1400, 14, 0] = 1e6
    ours = run(jq.optim.adam(1.0, bits=request.param), gradients)
    return request.param, *ours, *run(optax.adam(1.0), gradients)


def test_a_tiny_second_moment_never_gives_a_huge_update(hard_cases):
    _, updates, state, expected, _ = hard_cases
    assert (jq.dequantize(state[0].nu)[:4] > 0).all()
    assert np.sqrt(np.mean(updates[:, :4] ** 2)) < 1.5 * np.sqrt(np.mean(expected[:, :4] ** 2))
    assert np.nanmax(abs(updates)) < 7.3  # Exact Adam reaches 7.27 at most.


def test_a_slow_average_moves_beside_one_that_stays(hard_cases):
    _, _, state, _, floats = hard_cases
    fell = np.arange(128) % 32 != 0
    found, expected = jq.dequantize(state[0].nu)[16:, fell], floats[0].nu[16:, fell]
    assert expected.mean() < 0.2 * floats[0].nu[16, 0]
    assert found.mean() == pytest.approx(expected.mean(), rel=0.05)


def test_rows_that_rarely_get_a_gradient_decay_and_rest(hard_cases):
    bits, updates, _, expected, _ = hard_cases
    assert error(updates[:, 8:12], expected[:, 8:12]) < {8: 0.03, 4: 0.4}[bits]
    assert abs(updates[300:700, 8:12]).max() < 1e-9
    assert not updates[:, 12].any()


def test_a_gradient_that_is_not_finite_spoils_what_it_does_in_optax(hard_cases):
    bits, updates, state, expected, floats = hard_cases
    np.testing.assert_array_equal(np.isnan(updates), np.isnan(expected))
    assert not updates[3:, 15, 0].any()  # Its square overflowed.
    assert error(updates[:, 13, 3:], expected[:, 13, 3:]) < {8: 0.15, 4: 0.9}[bits]
    np.testing.assert_array_equal(*map(np.isfinite, (jq.dequantize(state[0].nu), floats[0].nu)))


def test_it_works_inside_optaxs_wrappers():
    def wrapped(adamw):
        inner = optax.inject_hyperparams(adamw)(learning_rate=optax.linear_schedule(1, 0.5, 4))
        clipped = optax.chain(optax.clip_by_global_norm(1.0), inner)
        return optax.apply_if_finite(optax.MultiSteps(clipped, 2).gradient_transformation(), 3)

    gradients = normal(9, *SHAPE)
    gradients[2, 0, 0] = np.nan
    found, state = run(wrapped(jq.optim.adamw), gradients)
    assert error(found, run(wrapped(optax.adamw), gradients)[0]) < 0.03
    assert state.total_notfinite == 1
    assert isinstance(state.inner_state.inner_opt_state[1].inner_state[0].mu, jq.QTensor)


def test_injected_bits_work_unless_init_is_traced():
    optimizer, params = optax.inject_hyperparams(jq.optim.adam)(0.1, bits=4), jnp.ones(SHAPE)
    state = jax.eval_shape(optimizer.update, params, optimizer.init(params), params)[1]
    assert state.inner_state[0].mu.nbytes == 2304
    with pytest.raises(TypeError, match='static_args="bits"'):
        jax.eval_shape(optimizer.init, params)


def test_dtypes_are_optaxs():
    def dtypes(module, dtype, mu_dtype):
        optimizer, params = module.adam(0.1, mu_dtype=mu_dtype), jnp.zeros(SHAPE, dtype)
        updates, (state, _) = jax.eval_shape(
            lambda p: optimizer.update(p, optimizer.init(p)), params
        )
        return updates.dtype, state.mu.dtype, state.nu.dtype

    for case in ("bfloat16", None), ("bfloat16", "float32"), ("float32", "bfloat16"), ("c8", None):
        assert dtypes(jq.optim, *case) == dtypes(optax, *case)


def test_bad_arguments_are_refused():
    for bits in 16, 8.0, "8", True:
        with pytest.raises(ValueError, match="bits must be 8 or 4"):
            jq.optim.adam(1e-3, bits=bits)
    optimizer = jq.optim.adam(1e-3)
    state = optimizer.init({"w": jnp.ones(SHAPE)})
    with pytest.raises(ValueError, match=r"gradient has shape \(128,\)"):
        optimizer.update({"w": jnp.ones(128)}, state)
    with pytest.raises(ValueError, match="key"):
        optimizer.update({"v": jnp.ones(SHAPE)}, state)


@pytest.mark.slow
@both_widths
def test_odd_shapes_follow_optax_and_eager_steps_give_the_same_codes(bits):
    gradients = [normal(3, *shape) for shape in ((33, 131), (700, 6))]
    optimizer = jq.optim.adam(1.0, bits=bits)
    found, state = run(optimizer, gradients)
    for own, expected in zip(found, run(optax.adam(1.0), gradients)[0], strict=True):
        assert error(own, expected) < {8: 0.02, 4: 0.3}[bits]
    eager = optimizer.init([g[0] for g in gradients])
    for step in range(3):
        eager = optimizer.update([g[step] for g in gradients], eager)[1]
    assert_same(eager, state)


@pytest.mark.slow
@both_widths
def test_a_step_holds_no_float_moments(bits):
    def peak(optimizer):
        def step(params, state, gradients):
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        params = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
        arguments = params, jax.eval_shape(optimizer.init, params), params
        memory = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile().memory_analysis()
        return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / params.size

    # Parameters and gradients take 8 bytes. A CPU also copies the codes.
    assert peak(jq.optim.adamw(1e-3, bits=bits)) < 8 + 2 * (bits / 4 + 0.2)
    assert peak(optax.adamw(1e-3)) >= 16


@pytest.mark.slow
def test_each_run_under_vmap_has_the_codes_that_it_has_alone():
    optimizer, gradients = jq.optim.adam(1.0), normal(2, *SHAPE)

    def state(gradient):
        return optimizer.update(gradient, optimizer.init(gradient))[1][0].nu

    assert_same(jax.jit(jax.vmap(state))(gradients)[1].packed, jax.jit(state)(gradients[1]).packed)


def test_differentiating_through_a_step_is_refused():
    optimizer, params = jq.optim.adam(1.0), jnp.ones(SHAPE)
    slope = jax.grad(lambda g: optimizer.update(g, optimizer.init(params))[0].sum())
    with pytest.raises(TypeError, match="has no gradient"):
        jax.eval_shape(slope, params)
