"""Quantized tensors and models for JAX, with Pallas GPU kernels."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxquant._core.scheme import QParams, Scheme
from jaxquant._core.warn import QuantizationWarning, SpeedWarning
from jaxquant._dequantizing import dequantize_params
from jaxquant._files.loading import load
from jaxquant._files.saving import save
from jaxquant._layer.recipe import Recipe
from jaxquant._model.explain import explain
from jaxquant._model.fusing import fuse
from jaxquant._model.params import (
    convert_params,
    prepare_params,
    quantize_params,
)
from jaxquant._ops.attention import dot_product_attention
from jaxquant._ops.convolution import conv_general_dilated
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.einsum import einsum
from jaxquant._ops.empty import zeros
from jaxquant._ops.kernel_choice import implementation
from jaxquant._ops.kv_cache import kv_cache
from jaxquant._ops.products import dot_general, matmul
from jaxquant._ops.qtensor import QTensor, concatenate
from jaxquant._ops.quantization import calibrate, fake_quantize, quantize
from jaxquant._ops.ragged import ragged_dot
from jaxquant._ops.updates import dynamic_update_slice
from jaxquant._pytree import flax_serialization  # noqa: F401  It tells Flax the weights' types.
from jaxquant._pytree.partition import combine, partition
from jaxquant._report.measuring import report
from jaxquant._report.result import Report
from jaxquant._tensor.input_transform import InputTransform

if TYPE_CHECKING:
    from jaxquant import checkpoint, interop, linen, nnx, optim, testing  # noqa: F401

__version__ = "0.2.0"

__all__ = [
    "InputTransform",
    "QParams",
    "QTensor",
    "QuantizationWarning",
    "Recipe",
    "Report",
    "Scheme",
    "SpeedWarning",
    "calibrate",
    "combine",
    "concatenate",
    "conv_general_dilated",
    "convert_params",
    "dequantize",
    "dequantize_params",
    "dot_general",
    "dot_product_attention",
    "dynamic_update_slice",
    "einsum",
    "explain",
    "fake_quantize",
    "fuse",
    "implementation",
    "kv_cache",
    "load",
    "matmul",
    "partition",
    "prepare_params",
    "quantize",
    "quantize_params",
    "ragged_dot",
    "report",
    "save",
    "zeros",
]

# Pickles and reprs then use the public name, which stays when a private file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__

# These load on first use, so that `import jaxquant` imports no NNX, Optax or Orbax.
_SUBMODULES = ("checkpoint", "interop", "linen", "nnx", "optim", "testing")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
