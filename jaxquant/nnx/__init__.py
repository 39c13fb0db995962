"""Quantizing Flax NNX models, and training them for it."""

# Each folder here imports only those before it: _graph, _layers, _state, _fusing, _models.

from jaxquant.nnx._layers.ranges import FakeQuantize
from jaxquant.nnx._models.attention import MultiHeadAttention
from jaxquant.nnx._models.loading import load_weights
from jaxquant.nnx._models.merging import merge_lora
from jaxquant.nnx._models.modules import Conv, Embed, Linear
from jaxquant.nnx._models.planning import plan
from jaxquant.nnx._models.quantizing import convert, prepare, quantize_model
from jaxquant.nnx._state.variables import Quantized

__all__ = [
    "Conv",
    "Embed",
    "FakeQuantize",
    "Linear",
    "MultiHeadAttention",
    "Quantized",
    "convert",
    "load_weights",
    "merge_lora",
    "plan",
    "prepare",
    "quantize_model",
]

# Pickles and reprs then use the public name, which stays when a private file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
