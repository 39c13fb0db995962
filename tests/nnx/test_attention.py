"""`jq.nnx.MultiHeadAttention`, and models from `quantize_model` under `fuse`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from jaxquant import testing
from tests.ops.attention_cases import normal

X = normal((2, 6, 32))


def attention(kind=jq.nnx.MultiHeadAttention, **options):
    return kind(4, 32, num_kv_heads=2, rngs=nnx.Rngs(0), **options)


@nnx.jit
def decode(layer, x, mask=None):
    return layer(x, decode=True, mask=mask)


def test_decoding_equals_the_causal_float_layer():
    layer = attention(cache="int8")
    layer.init_cache((2, 8, 32))
    pieces = [decode(layer, X[:, :3]), decode(layer, X[:, 3:])]
    expected = jax.jit(lambda m: m(X, decode=False, is_causal=True))(
        attention(nnx.MultiHeadAttention)
    )
    testing.assert_product(jnp.concatenate(pieces, 1), expected, tolerance=0.02)
    assert layer.cache_index[...] == 6
    assert layer.cached_key.get_value().scheme == jq.Scheme("int8", (None,))


@pytest.mark.slow
@pytest.mark.parametrize("own_function", [False, True])
def test_a_mask_and_a_function_of_ones_own_act_as_in_flax(own_function):
    def sharper(query, *args, **kwargs):
        return nnx.dot_product_attention(2 * query, *args, **kwargs)

    options = {"attention_fn": sharper} if own_function else {}
    mask = (jnp.arange(4) != 1).astype(jnp.float32)[None, None, None]
    outputs = []
    for layer in (attention(cache="int8", **options), attention(nnx.MultiHeadAttention, **options)):
        layer.init_cache((2, 4, 32))
        outputs.append(jnp.stack([decode(layer, X[:, i : i + 1], mask) for i in range(3)]))
    testing.assert_product(*outputs, tolerance=0.03)


@pytest.mark.slow
def test_a_recipe_prepares_it_and_the_converted_layer_decodes_under_fuse(tmp_path):
    layer = jq.nnx.convert(attention(cache="int4", recipe="w8a16", decode=True))
    assert isinstance(layer.query.kernel, jq.nnx.Quantized)
    layer.init_cache((2, 8, 32))
    twin = nnx.clone(layer)
    step = nnx.jit_partial(jq.fuse(lambda layer, x: layer(x)), layer, graph=False)
    for x in (X[:, :1], X[:, 1:2]):
        testing.assert_product(step(x), decode(twin, x), tolerance=1e-5)
    jq.save(tmp_path / "layer.safetensors", layer)
    loaded = jq.load(tmp_path / "layer.safetensors", like=twin)
    testing.assert_product(jq.fuse(loaded)(X[:, 2:3]), step(X[:, 2:3]), tolerance=1e-5)
    assert loaded.cache_index[...] == 3


def test_misuse_is_refused():
    layer = attention(cache="int8", decode=True)
    with pytest.raises(ValueError, match="Call init_cache first"):
        jax.eval_shape(lambda layer: layer(X), layer)
    layer.init_cache((2, 4, 32))
    with pytest.raises(ValueError, match="room for all tokens"):
        jax.eval_shape(lambda layer: layer(X), layer)
    with pytest.raises(ValueError, match="Unknown format"):
        attention(cache="int9")


class Counting(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(32, 4, rngs=nnx.Rngs(0))
        self.count = self.alias = nnx.Variable(jnp.zeros(()))

    def counted(self, x):
        self.count[...] += 1
        return self.linear(x) * 0 + self.alias[...]

    def noted(self, x):
        self.outputs = nnx.Intermediate(self.linear(x))


def test_fuse_keeps_shared_variables_new_attributes_and_eager_calls():
    model, calls = jq.nnx.quantize_model(Counting(), "w8a16"), jax.new_ref(0)

    def noted(model, x):
        calls[...] += 1
        model.noted(x)

    np.testing.assert_array_equal(nnx.jit(jq.fuse(Counting.counted))(model, X), 1)
    assert model.count[...] == 1
    nnx.jit(jq.fuse(noted))(model, X)
    assert (model.outputs.shape, calls[...]) == ((2, 6, 4), 1)
    assert jq.fuse(lambda model, x: int(model.counted(x).max()))(model, X) == 2


def test_a_cache_that_is_overfilled_says_so():
    layer = attention(cache="int8")
    layer.init_cache((2, 8, 32))
    layer.cache_index[...] = 6
    with pytest.raises(ValueError, match="what is left of a cache"):
        layer(X[:, :3], decode=True)
    assert jnp.isnan(decode(layer, X[:, :3])).all()


def test_a_cache_is_no_weight():
    layer = attention(cache="int8", decode=True)
    layer.init_cache((2, 8, 32))
    assert isinstance(jq.dequantize_params(layer).cached_key.get_value(), jq.QTensor)
    small = jq.quantize_params(lambda m, x: m(x), layer, "w8a16", data=[X])
    assert isinstance(small.cached_value.get_value(), jq.QTensor)


def test_handing_a_quantized_model_to_jit_runs_no_more_python_than_a_float_one():
    def python_calls(model):
        step, events = jax.jit(lambda model: 0), []
        step(model)
        sys.setprofile(lambda frame, event, argument: events.append(event))
        step(model)
        sys.setprofile(None)
        return events.count("call")

    model = Counting()
    assert 0 < python_calls(jq.nnx.quantize_model(model, "w8a16")) <= python_calls(model)
