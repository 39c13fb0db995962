"""The states of a weight, which every way into a model shares.

| State | Type |
|---|---|
| Float | An array |
| Prepared: float, and quantized on each use | `PreparedWeight` |
| Quantized | `ServedWeight`, or the bare `QTensor` if its products leave their inputs float |

An importer gives a `ServedQTensor`, which is a `ServedWeight` in the form of a QTensor.

A pytree holds these as its leaves. NNX parameters and Linen collections store the same parts in
their own ways, and are read into these types whenever a weight changes its state.
"""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import exact
from jaxquant._core.contraction import Side
from jaxquant._core.types import Axes, PyTree, Shape
from jaxquant._layer.activation_range import Range
from jaxquant._layer.recipe import Recipe, for_serving
from jaxquant._layer.weight_plan import Learned, Plan, quantize_weight
from jaxquant._ops.qtensor import QTensor
from jaxquant._tensor.base import bytes_of


class _WithRecipe:
    """A weight with its recipe, which only a function under `fuse` can multiply by."""

    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        return main_part(self).shape

    @property
    def dtype(self) -> np.dtype:
        return main_part(self).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return bytes_of(self)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} is no array. Wrap the function that takes these parameters "
            "in jq.fuse, or call jq.dequantize_params."
        )

    __array__ = __matmul__ = __rmatmul__ = __getitem__ = __mul__ = __rmul__ = _refuse
    astype = reshape = transpose = _refuse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ServedWeight(_WithRecipe):
    """A quantized weight with its recipe, which says how its products quantize their inputs.

    A static recipe has the inputs' range in `low` and `high`. Those have the weight's rank, with
    one entry for each layer of a stack.
    """

    codes: QTensor
    low: jax.Array | None
    high: jax.Array | None
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, codes: QTensor, recipe: Recipe, inputs: Range | None = None) -> "ServedWeight":
        low, high, _ = inputs or (None, None, None)
        return cls(codes, low, high, for_serving(recipe))

    @property
    def inputs(self) -> Range | None:
        return None if self.low is None else Range(self.low, self.high, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PreparedWeight(_WithRecipe):
    """A float weight that is quantized on each use.

    `low` and `high` count in `unit`s, so that weight decay, which shrinks all three alike, leaves
    the range as it is. `axes` are one layer's batch, free and contracted axes, from the right.
    """

    array: jax.Array
    learned_scale: jax.Array | None
    learned_offset: jax.Array | None
    low: jax.Array | None
    high: jax.Array | None
    unit: jax.Array | None
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    axes: tuple[Axes, Axes, Axes] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, array: Any, plan: Plan, inputs: Range | None = None, learned: Learned | None = None
    ) -> "PreparedWeight":
        """Without `learned`, any corrections to the scales start at zero."""
        rank = len(plan.shape)
        axes: Any = tuple(tuple(a - rank for a in role) for role in vars(plan.axes).values())
        ends: Any = (None,) * 3 if inputs is None else (*inputs[:2], jnp.ones_like(inputs.low))
        (scale, offset), (low, high, unit) = learned or plan.initial(plan.stack_of(array)), ends
        return cls(array, scale, offset, low, high, unit, plan.recipe, axes)

    @property
    def plan(self) -> Plan:
        """`vmap` may have taken leading axes away, as long as they were not summed over."""
        if min(self.axes[2]) < -self.ndim:
            raise ValueError(
                f"it has lost an axis that its product sums over, and has shape {self.shape}. "
                "Map over it inside jq.fuse."
            )
        rank = min(sum(map(len, self.axes)), self.ndim)
        roles = (tuple(a + rank for a in role if a >= -rank) for role in self.axes)
        return Plan(self.recipe, self.shape[-rank:], Side(*roles))

    @property
    def learned(self) -> Learned:
        return Learned(self.learned_scale, self.learned_offset)

    @property
    def inputs(self) -> Range | None:
        if self.low is None:
            return None
        ends: Any = self.low, self.high
        low, high = (end if self.unit is None else exact.divide(end, self.unit) for end in ends)
        return Range(low, high, None)


type Weight = QTensor | ServedWeight | PreparedWeight


def main_part(value: PyTree) -> PyTree:
    """A weight's array or codes, without its recipe, ranges and learned scales."""
    if isinstance(value, PreparedWeight):
        return value.array
    return value.codes if isinstance(value, ServedWeight) else value


def convert(weight: PreparedWeight) -> ServedWeight:
    """The quantized state, with codes for exactly the values that `weight` computes with."""
    codes = quantize_weight(weight.array, weight.plan, weight.learned)
    return ServedWeight.of(codes, weight.recipe, weight.inputs)


def bare(weight: Weight) -> Weight:
    """`weight`, or its codes alone if a product needs nothing else."""
    if isinstance(weight, ServedWeight) and weight.recipe.activations is None:
        return weight.codes
    return weight


def is_quantized(value: object) -> bool:
    return isinstance(value, QTensor | ServedWeight)


def why_chosen(value: object) -> str:
    """Why the library gave this weight another recipe than was asked for, or "" if it did not."""
    if isinstance(value, QTensor):
        return value._why.text
    return value.recipe._why if isinstance(value, ServedWeight | PreparedWeight) else ""
