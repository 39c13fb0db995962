"""How a checkpoint's layers quantize their inputs, which then travels with their weights."""

import dataclasses
import math

import numpy as np

from jaxquant._core import blocks, path_names, warn
from jaxquant._core.types import Shape
from jaxquant._layer.recipe import Recipe
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.served_qtensor import ServedQTensor, range_for
from jaxquant._pytree.weight_states import ServedWeight

_WHY = "its checkpoint quantizes its inputs"


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """A symmetric scheme for a layer's inputs.

    Attributes:
        group: the number of a token's channels that share a scale, or None for all of them.
        scale: the static scale of each matrix, or None if each call finds its own.
    """

    format: str
    group: int | None = None
    scale: np.ndarray | None = None

    def carried_by(self, q: QTensor) -> ServedQTensor:
        """Return `q`, whose last two axes are outputs and inputs, with its recipe."""
        outputs, group = blocks.per_axis(q.scheme.block, q.shape)[-2:]
        recipe = Recipe(
            q.scheme.format,
            group=group if outputs == 1 and not self.group else None,
            block=(self.group, outputs) if self.group else None,
            symmetric=q.scheme.symmetric,
            scale_dtype=q.scale.dtype,
            activations=self.format,
            static=self.scale is not None,
            method="rtn",
            _why=_WHY,
        )
        inputs = None if self.scale is None else range_for(self.scale, recipe)
        return ServedQTensor.of(ServedWeight.of(q, recipe, inputs))


@dataclasses.dataclass(frozen=True)
class FloatInputs:
    """Inputs that stay float, because no recipe can quantize them `how` the checkpoint does."""

    how: str


FP4 = FloatInputs("to 4-bit floats, with 8-bit scales")
POWERS_OF_TWO = FloatInputs("with scales that are powers of two")


def static_inputs(format: str, scale: np.ndarray | None, stack: Shape = ()) -> Inputs | FloatInputs:
    """Return the scheme with the file's `scale`, which an expert that saw no data may lack."""
    if scale is not None and scale.size in (1, math.prod(stack)):
        scale = np.resize(scale.astype(np.float32), (*stack, 1, 1))
        if (np.isfinite(scale) & (scale > 0)).all():
            return Inputs(format, scale=scale)
    return FloatInputs("by a static scale that is missing, or is not one positive number")


def warn_of_float_inputs(where: str, inputs: dict[str, Inputs | FloatInputs | None]) -> None:
    for kind in dict.fromkeys(k for k in inputs.values() if isinstance(k, FloatInputs)):
        names = path_names.listed([name for name, own in inputs.items() if own == kind])
        warn.warn(
            f"{where} quantizes the inputs of {names} {kind.how}. No recipe does that, so they "
            "stay float, which is more accurate. activations=False does so without this warning."
        )
