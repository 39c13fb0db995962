"""Quantized tensors and models for JAX, with Pallas GPU kernels."""

from jaxquant._ops.quantization import calibrate, dequantize, quantize
from jaxquant._qtensor import QTensor, concatenate
from jaxquant._scheme import QParams, Scheme

__all__ = ["QParams", "QTensor", "Scheme", "calibrate", "concatenate", "dequantize", "quantize"]
