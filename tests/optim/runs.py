"""Running an optimizer over a sequence of gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SHAPE = 32, 128


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run(optimizer, gradients, params=None):
    """The update of each step, and the last state."""

    def step(carried, gradient):
        params, state = carried
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), updates

    @jax.jit
    def every_step(params, gradients):
        (_, state), updates = jax.lax.scan(step, (params, optimizer.init(params)), gradients)
        return updates, state

    if params is None:
        params = jax.tree.map(lambda g: jnp.ones_like(g[0]), gradients)
    return jax.device_get(every_step(params, gradients))


def error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
