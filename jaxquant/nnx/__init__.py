"""Quantizing Flax NNX models, and training them for it."""

from jaxquant.nnx import _restoring  # noqa: F401  It extends jq.dequantize_params.
from jaxquant.nnx._loading import load_weights
from jaxquant.nnx._models import convert, prepare, quantize_model
from jaxquant.nnx._modules import Conv, Embed, Linear
from jaxquant.nnx._planning import plan
from jaxquant.nnx._running import FakeQuantize
from jaxquant.nnx._variables import Quantized

__all__ = [
    "Conv",
    "Embed",
    "FakeQuantize",
    "Linear",
    "Quantized",
    "convert",
    "load_weights",
    "plan",
    "prepare",
    "quantize_model",
]
