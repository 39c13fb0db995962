"""Quantized tensors and models for JAX, with Pallas GPU kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxquant._ops.choice import implementation
from jaxquant._ops.convolution import conv_general_dilated
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.einsum import einsum
from jaxquant._ops.products import dot_general, matmul
from jaxquant._ops.quantization import calibrate, fake_quantize, quantize
from jaxquant._ops.ragged import ragged_dot
from jaxquant._params import convert_params
from jaxquant._qtensor import QTensor, concatenate
from jaxquant._recipe import Recipe
from jaxquant._scheme import QParams, Scheme
from jaxquant._tracing.explain import explain
from jaxquant._transform import InputTransform
from jaxquant._trees import combine, partition

if TYPE_CHECKING:
    from jaxquant import linen as linen
    from jaxquant import nnx as nnx
    from jaxquant import testing as testing

__all__ = [
    "InputTransform",
    "QParams",
    "QTensor",
    "Recipe",
    "Scheme",
    "calibrate",
    "combine",
    "concatenate",
    "conv_general_dilated",
    "convert_params",
    "dequantize",
    "dot_general",
    "einsum",
    "explain",
    "fake_quantize",
    "implementation",
    "matmul",
    "partition",
    "quantize",
    "ragged_dot",
]

# Loaded on first use, so that `import jaxquant` does not import Flax.
_SUBMODULES = ("linen", "nnx", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
