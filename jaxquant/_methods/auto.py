"""The best combination: GPTQ, in whichever basis suits the recipe and the weight.

A gain balances each channel's inputs against its weights, and a Hadamard rotation then spreads the
outliers of both (Tseng et al., "QuIP#", 2024). Each costs time in every product, so each is kept
only where it pays. The layers of a stack share their structure, and so decide together.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._methods import gptq, smoothquant
from jaxquant._methods.layer import Layer, rebased, with_basis
from jaxquant._methods.statistics import relative
from jaxquant._qtensor import QTensor
from jaxquant._scheme import format_of

_ROTATIONS = (128, 64, 32, 16, 8)
_WORTHWHILE = 0.95  # Each further part has to cut the loss to this share.


class Basis(NamedTuple):
    scaled: bool = False
    rotation: int | None = None


def _bases(layer: Layer) -> list[Basis]:
    """Those that may suit the layer, the cheapest first."""
    plan = layer.plan
    if not layer.along or (format_of(plan.scheme).bits >= 8 and not layer.rounds_inputs):
        return [Basis()]
    length = math.prod(plan.shape[axis] for axis in layer.along)
    size = next((size for size in _ROTATIONS if length % size == 0), None)
    # NVFP4's scales are fine enough to follow outliers, and it does worse once those are spread.
    if plan.scheme.scale_dtype == jnp.float8_e4m3fn and not layer.rounds_inputs:
        size = None
    # The extremes of rotated inputs, which a static scale needs, would take a second pass.
    if size is None or layer.along != plan.axes.contracted or plan.recipe.static:
        options = [Basis(), Basis(True)]
    else:
        options = [Basis(), Basis(True), Basis(True, size)]
    return options[-1:] if layer.rounds_inputs else options


def solver_for(layers: Callable[[], Iterator[Layer]]) -> Callable[[Layer], QTensor]:
    """The function that quantizes each layer of a stack, in the basis that suits them best."""
    options, best = _bases(next(layers())), 0
    if len(options) > 1:
        losses = np.array([_losses(layer, options) for layer in layers()])
        shares = np.mean((losses + 1e-30) / (losses.min(1, keepdims=True) + 1e-30), 0)
        best = int(np.argmin(np.nan_to_num(shares / _WORTHWHILE ** np.arange(len(options)))))
    return functools.partial(_quantize, options[best])


def _losses(layer: Layer, options: list[Basis]) -> list[float]:
    layer = gptq.regularized(layer)
    gain = _balance(layer)
    moved = (rebased(layer, gain, basis.rotation) if basis.scaled else layer for basis in options)
    return [float(gptq.expected_loss(option)) for option in moved]


def _quantize(basis: Basis, layer: Layer) -> QTensor:
    layer = gptq.regularized(original := layer)
    if not basis.scaled:
        return gptq.with_feedback(layer)
    smooths = layer.rounds_inputs and basis.rotation is None
    gain = smoothquant.smoothing(original) if smooths else _balance(layer)
    q = gptq.with_feedback(rebased(layer, gain, basis.rotation))
    return with_basis(q, layer, gain, basis.rotation)


@jax.jit
def _balance(layer: Layer) -> jax.Array:
    """Equal powers would suit plain rounding. Feedback repairs much of what large inputs cost."""
    weight = jnp.abs(layer.weight)
    # Each output has scales of its own, so its size says nothing about the channels.
    weight /= jnp.maximum(weight.mean(layer.plan.axes.contracted, keepdims=True), 1e-30)
    inputs, weights = (
        relative(jnp.sqrt(layer.by_channel(jnp.mean, squares)))
        for squares in (layer.by_input(layer.inputs.energy), weight**2)
    )
    return inputs**0.3 / weights**0.7
