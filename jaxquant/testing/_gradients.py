"""The closed forms of the gradients: a slope for each element, then sums over blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant.testing._blocks import Block, sum_blocks
from jaxquant.testing._formats import Format, Integers


class Gradients(NamedTuple):
    """Gradients in float64, each in the shape of its argument, or None where none was given.

    For `dequantize`, `x` is the gradient of the codes.

    >>> found = jq.testing.oracle.fake_quantize_gradients([2], [20], "int4", scale=1.0)
    >>> found.x.item(), found.scale.item()
    (0.0, 14.0)
    """

    x: np.ndarray
    scale: np.ndarray | None
    offset: np.ndarray | None
    tensor_scale: np.ndarray | None


class Slopes(NamedTuple):
    """The derivative of each output element by its input, its step `s` and its offset `z`."""

    x: Any
    step: Any
    offset: Any


def is_inside(fmt: Format, quotient: np.ndarray, offset: Any) -> np.ndarray:
    """Where clamping leaves an element alone. Both ends count as inside, and NaN does not."""
    position = np.rint(quotient) + offset if isinstance(fmt, Integers) else quotient
    levels = fmt.levels()
    return np.asarray((levels[0] <= position) & (position <= levels[-1]))


def fake_quantize_slopes(inside: Any, quotient: Any, step: Any, level: Any) -> Slopes:
    """`level` is `code - z`, which is `rne(x / s)` inside and `b - z` outside. NaN stays NaN."""
    return Slopes(
        x=np.where(inside, 1.0, 0.0),
        step=np.where(inside | np.isnan(quotient), level - quotient, level),
        offset=np.where(inside, 0.0, -step),
    )


def quantize_slopes(inside: Any, quotient: Any, step: Any) -> Slopes:
    return Slopes(*(np.where(inside, slope, 0.0) for slope in (1 / step, -quotient / step, 1.0)))


def dequantize_slopes(step: Any, level: Any) -> Slopes:
    return Slopes(x=step, step=level, offset=-step)


def pull_back(
    cotangent: Any, slopes: Slopes, stored: Any, given: Sequence[Any], absolute: bool
) -> Gradients:
    """Apply the chain rule at the scales of the tensor `stored`.

    `given` is the scale, offset and tensor scale as the caller had them, which fixes the shapes.
    """
    block: Block = stored.scheme.block
    size = np.abs if absolute else np.asarray
    dx, dstep, doffset = (size(np.asarray(cotangent).astype(np.float64) * s) for s in slopes)
    dstep, doffset = sum_blocks(dstep, block), sum_blocks(doffset, block)
    # The step is scale * tensor_scale, so each factor's gradient carries the other.
    first, second = (
        size(np.asarray(1.0 if factor is None else factor).astype(np.float64))
        for factor in (stored.scale, stored.tensor_scale)
    )
    if given[0] is None:
        # Calibration divides by a given tensor scale, which therefore drops out of the step.
        dstep = np.zeros_like(dstep)
    sums = (dstep * second, doffset, dstep * first)
    return Gradients(np.asarray(dx), *map(_sum_like, sums, given))


def _sum_like(gradient: np.ndarray, argument: Any) -> np.ndarray | None:
    """Undo the broadcasting of `argument`."""
    if argument is None:
        return None
    shape = np.shape(argument)
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    return np.asarray(gradient.sum(axes)).reshape(shape)
