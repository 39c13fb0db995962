"""Small models, and ways to compare what was saved with what was loaded."""

import jax
import numpy as np
from flax import nnx

import jaxquant as jq

TOKENS = np.array([[1, 5, 39], [7, 0, 2]])
X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
RECIPE = jq.Recipe.named("w4a16", group=32)
INT4 = jq.Scheme("int4", (32, 1))


def drawn(key, shape, dtype):
    return (
        jax.random.normal(key, (3, 64, 64), dtype).reshape(-1)[: np.prod(shape)].reshape(shape) / 8
    )


class Tiny(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(40, 64, embedding_init=drawn, rngs=rngs)
        self.twin = nnx.Embed(40, 64, embedding_init=drawn, rngs=rngs)
        self.twin.embedding = self.embed.embedding
        self.layers = nnx.List([nnx.Linear(64, 64, kernel_init=drawn, bias_init=drawn, rngs=rngs)])
        self.out = nnx.Linear(64, 64, kernel_init=drawn, bias_init=drawn, rngs=rngs)

    def __call__(self, tokens):
        return self.twin.attend(self.out(self.layers[0](self.embed(tokens))))


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.Linear(64, 64, use_bias=False, kernel_init=drawn, rngs=nnx.Rngs(0))
        self.layers.kernel = nnx.Param(drawn(jax.random.key(0), (3, 64, 64), np.float32))

    def __call__(self, x):
        step = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(x, self.layers)


def abstract(make):
    return nnx.eval_shape(make)


def weights_of(model):
    flat = nnx.to_flat_state(nnx.state(model))
    return {"/".join(map(str, path)): variable.get_value() for path, variable in flat}


def assert_identical(a, b):
    """The same pytree structure, static fields included, and the same bits."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if not hasattr(x, "dtype"):
            assert type(x) is type(y) and repr(x) == repr(y)
            continue
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


def codes(scheme=INT4, shape=(64, 8), **options):
    generator = np.random.default_rng(0)
    return jq.QTensor.from_codes(generator.integers(0, 8, shape), 0.5, scheme=scheme, **options)


def linear():
    return nnx.Linear(64, 64, use_bias=False, kernel_init=drawn, rngs=nnx.Rngs(0))


def assert_same_model(a, b):
    assert_identical(nnx.state(a), nnx.state(b))
    assert nnx.graphdef(a) == nnx.graphdef(b)


class Direct(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(drawn(jax.random.key(0), (64, 64), np.float32))

    def __call__(self, x):
        return x @ self.w
