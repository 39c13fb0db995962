"""Quantizing Flax NNX models."""

from jaxquant.nnx._models import quantize_model
from jaxquant.nnx._variables import Quantized

__all__ = ["Quantized", "quantize_model"]
