"""Inputs on which the methods have something to gain, and the error that they are to lower."""

import jax
import numpy as np

import jaxquant as jq

K, N = 64, 24
INT4 = {"weights": "int4", "group": 32, "symmetric": False}
WEIGHT = np.random.default_rng(0).normal(size=(K, N)).astype(np.float32) / 8


def inputs(seed, *tokens, width=K):
    """Correlated channels, a few of them large. Every seed draws from the same distribution."""
    fixed, own = np.random.default_rng(width), np.random.default_rng(100 + seed)
    mixing, sizes = fixed.normal(size=(8, width)), np.exp(1.2 * fixed.normal(size=width))
    x = own.normal(size=(*tokens, 8)) @ mixing + own.normal(size=(*tokens, width))
    return (x * sizes).astype(np.float32)


DATA, HELD_OUT = [inputs(seed, 128) for seed in range(4)], inputs(9, 128)


def linear(params, x):
    return x @ params["w"]


def quantized(method, fn=linear, weight=WEIGHT, data=DATA, **options):
    recipe = jq.Recipe(**(options or INT4), method=method)
    return jq.quantize_params(fn, {"w": weight}, recipe, data=data)


def relative_error(y, expected):
    y, expected = (np.asarray(a, np.float64) for a in (y, expected))
    return np.sum((y - expected) ** 2) / np.sum(expected**2)


def output_error(small, fn=linear, weight=WEIGHT, x=HELD_OUT):
    return relative_error(jq.fuse(fn)(small, x), fn({"w": weight}, x))


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)
