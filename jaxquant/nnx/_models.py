"""Quantizing a whole model."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant import _inputs, _usage, _weights
from jaxquant._recipe import Rules
from jaxquant.nnx import _layers, _selection
from jaxquant.nnx._variables import Quantized, plain_metadata


def quantize_model[M: nnx.Module](model: M, recipe: Rules) -> M:
    """A copy of `model` with quantized weights, which is called as the original is.

    It covers the weights of Linear, LinearGeneral, Einsum and Embed layers, and so attention and
    recurrent cells, also where they are shared or stacked. Biases and norms stay float.

    Args:
        model: an NNX model. It is left as it was.
        recipe: a `Recipe`, its name, or a dict from glob to either or to None. Globs match whole
            paths such as "layers/0/q_proj/kernel". The first match wins, and the rest stays float.

    >>> model = nnx.Sequential(nnx.Linear(256, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> small = jq.nnx.quantize_model(model, "w4a16")
    >>> small.layers[0].kernel.nbytes, small(jnp.ones((1, 256))).shape
    (8576, (1, 64))
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"quantize_model takes an nnx.Module, got {type(model).__name__}.")
    model = nnx.clone(model)
    for weight, rule in _selection.select(model, recipe):
        with _usage.named(weight.name):
            # A table that is also a Linear's kernel is laid out for that product.
            _, role = min(weight.layers, key=lambda use: isinstance(use[0], nnx.Embed))
            q = _weights.quantize_weight(weight.variable.get_value(), rule, role.shape, role.axes)
            variable = Quantized(q, **plain_metadata(weight.variable))
            for layer, role in weight.layers:
                _layers.install_hooks(layer, weight.name, role)
                setattr(layer, role.attribute, variable)
    _own_arrays(model)
    return model


def _own_arrays(model: nnx.Module) -> None:
    """Copy what stayed float, so that donating one model's arrays cannot delete the other's."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable):
            value = node.get_raw_value()
            if isinstance(value, jax.Array) and _inputs.is_concrete(value):
                node.set_raw_value(jnp.copy(value))
