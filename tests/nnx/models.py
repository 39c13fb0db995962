"""Small models that know nothing of quantization, and their float twins."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxquant as jq

TOKENS = jnp.array([[1, 5, 39], [7, 0, 2]])


class ScaledEmbed(nnx.Embed):
    def __call__(self, tokens):
        return super().__call__(tokens) * 2


class Zoo(nnx.Module):
    """One of each layer."""

    def __init__(self, dtype=jnp.float32):
        options = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
        self.embed = ScaledEmbed(40, 64, **options)
        self.norm = nnx.LayerNorm(64, **options)
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, **options)
        self.up = nnx.Einsum("btd,hdf->bthf", (2, 64, 32), (2, 32), **options)
        self.down = nnx.LinearGeneral((2, 32), 64, axis=(-2, -1), **options)
        self.out = nnx.Linear(64, 64, bias_init=nnx.initializers.ones, **options)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.norm(x))
        return self.embed.attend(self.out(self.down(self.up(x))))


class Stack(nnx.Module):
    def __init__(self, axis=0):
        self.axis = axis
        make = nnx.vmap(
            lambda key: nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(key)), out_axes=axis
        )
        self.layers = make(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        step = nnx.scan(
            lambda x, layer: layer(x), in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry
        )
        return step(x, self.layers)

    def ensemble(self, x):
        return nnx.vmap(lambda layer: layer(x), in_axes=self.axis)(self.layers)


def quantized_weights(model):
    state = nnx.to_flat_state(nnx.state(model, jq.nnx.Quantized))
    return {"/".join(map(str, path)): variable.get_value() for path, variable in state}


def dequantized_twin(model, small):
    """The float model, holding the values that the quantized one's weights stand for."""
    twin, weights = nnx.clone(model), quantized_weights(small)
    for path, variable in nnx.to_flat_state(nnx.state(twin, nnx.Param)):
        if (name := "/".join(map(str, path))) in weights:
            variable.set_value(jq.dequantize(weights[name]))
    return twin
