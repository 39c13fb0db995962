"""A QTensor that carries its recipe, as the importers give it where a layer quantizes its inputs.

It holds what a `ServedWeight` does. But it is also a QTensor, so that it can be transposed, stacked
and multiplied by on its way from a checkpoint into a model.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import checks, formats
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import ArrayInput, PyTree
from jaxquant._layer import activation_range
from jaxquant._layer.activation_range import Range
from jaxquant._layer.recipe import Recipe
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.weight_states import ServedWeight
from jaxquant._tensor import indexing, reshaping

_QTENSOR_FIELDS = [field.name for field in dataclasses.fields(QTensor)]
_STATIC_FIELDS = ("dtype", "_layout", "_why")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        n for n in (*_QTENSOR_FIELDS, "low", "high") if n not in (*_STATIC_FIELDS, "_name")
    ],
    meta_fields=(*_STATIC_FIELDS, "recipe"),
    drop_fields=("_name",),
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ServedQTensor(QTensor):
    """A QTensor whose layer quantizes its inputs, in `jq.nnx.load_weights` and under `jq.fuse`.

    Its own products, such as `x @ q`, take `x` as it is given, as those of any QTensor do.

    Attributes:
        recipe: its `activations`, `static` and `block` say how the inputs are quantized.
        low, high: the inputs' static range, as in `ServedWeight`.
    """

    recipe: Recipe
    low: jax.Array | None = None
    high: jax.Array | None = None

    @classmethod
    def of(cls, weight: ServedWeight) -> Self:
        fields = {name: getattr(weight.codes, name) for name in _QTENSOR_FIELDS}
        return cls(**fields, recipe=weight.recipe, low=weight.low, high=weight.high)

    @property
    def served(self) -> ServedWeight:
        """The same weight, with its codes in a plain QTensor."""
        codes = QTensor(**{name: getattr(self, name) for name in _QTENSOR_FIELDS})
        return ServedWeight(codes, self.low, self.high, self.recipe)

    @property
    def input_scale(self) -> jax.Array | None:
        """The inputs' static scale, with the weight's rank, or None if each call finds its own."""
        if self.low is None or self.recipe.activations is None:
            return None
        scheme = Scheme(self.recipe.activations)
        return activation_range.parameters(Range(self.low, self.high, None), scheme).scale

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        axes = tuple(tuple(axis) if isinstance(axis, Iterator) else axis for axis in axes)
        codes = self.served.codes.transpose(*axes)
        return self._holding(codes, lambda end: end.transpose(*axes))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        codes = self.served.codes.reshape(*shape)
        runs = list(reshaping.segments(self.shape, codes.shape))
        return self._holding(codes, lambda e: reshaping.regrid(e, runs, self.shape, codes.shape))

    def __getitem__(self, key: indexing.Key) -> Self:
        codes = self.served.codes[key]
        return self._holding(codes, indexing.Selection(key, self.shape, (1,) * self.ndim).of_blocks)

    def __repr__(self) -> str:
        kind = "static " * self.recipe.static + str(self.recipe.activations)
        return f"{super().__repr__().removesuffix(')')}, {kind} inputs)"

    def _carried_over(self, joined: QTensor, qs: Sequence[QTensor], axis: int) -> Self:
        """`joined`, which concatenates `qs`, with their recipe. One matrix has one range."""

        def inputs_of(recipe: Recipe) -> tuple[object, ...]:
            return recipe.activations, recipe.static, recipe.block and recipe.block[0]

        own = [q for q in qs if isinstance(q, ServedQTensor)]
        if len(own) < len(qs) or len({inputs_of(q.recipe) for q in own}) > 1:
            raise ValueError(
                "Cannot concatenate weights whose layers quantize their inputs differently. "
                "Multiply by each apart, or import them with activations=False."
            )

        def join(widest: Callable[..., jax.Array], *ends: jax.Array) -> jax.Array:
            if axis >= self.ndim - 2:
                return functools.reduce(widest, ends)
            each = zip(ends, qs, strict=True)
            return jnp.concatenate(
                [jnp.broadcast_to(e, (*q.shape[:-2], 1, 1)) for e, q in each], axis
            )

        low = jax.tree.map(functools.partial(join, jnp.minimum), *(q.low for q in own))
        high = jax.tree.map(functools.partial(join, jnp.maximum), *(q.high for q in own))
        return self.of(ServedWeight(joined, low, high, self.recipe))

    def _holding(self, codes: QTensor, move: Callable[[jax.Array], jax.Array]) -> Self:
        """The rearranged `codes` with this recipe. `move` rearranges each end of the range."""
        low, high = jax.tree.map(move, (self.low, self.high))
        return self.of(ServedWeight(codes, low, high, self.recipe))


def as_served(value: PyTree) -> PyTree:
    """The `ServedWeight` that a `ServedQTensor` stands for. Any other value stays as it is."""
    return value.served if isinstance(value, ServedQTensor) else value


def range_for(scale: ArrayInput, recipe: Recipe) -> Range:
    """The static range under which `recipe` gives its inputs `scale`, in the shape of that."""
    assert recipe.activations is not None
    scale = np.asarray(checks.as_real_array("its input scale", scale), np.float32)
    high = scale * np.float32(formats.lookup(recipe.activations).largest)
    if not (np.isfinite(high) & (high > 0)).all():
        raise ValueError(f"its input scale must be one positive number per layer, got {scale}.")
    return Range(jnp.zeros(high.shape, jnp.float32), jnp.asarray(high), None)
