"""A gather of whole rows or matrices of a weight, rewritten as indexing that codes can follow."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxquant._core.types import Axes
from jaxquant._ops import dequantization, products
from jaxquant._ops.qtensor import QTensor
from jaxquant._tracing.views import View, bind, type_of


class Gather:
    """A gather that takes one element along the axes `picked`, and all along the axes `kept`."""

    def __init__(self, equation: core.JaxprEqn, indices: jax.Array) -> None:
        self.equation, self.indices = equation, indices
        self.numbers = numbers = equation.params["dimension_numbers"]
        self.shape, self.sizes = type_of(equation.invars[0]).shape, equation.params["slice_sizes"]
        self.dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        axes = range(len(self.shape))
        self.kept: Axes = tuple(
            a for a in axes if self.sizes[a] == self.shape[a] and a not in self.dropped
        )
        self.picked: Axes = tuple(a for a in axes if a not in self.kept)
        if not self.picked or any(self.sizes[a] != 1 for a in self.picked):
            raise ValueError("a gather takes windows of it, and not whole rows")

    @property
    def is_lookup(self) -> bool:
        """Whether it takes rows, which are a layer's output, and not matrices such as experts."""
        return sum(self.shape[axis] > 1 for axis in self.kept) < 2

    def rows(self, view: View) -> jax.Array:
        """Return the float result of a lookup, for which only the picked rows are dequantized."""
        if not isinstance(view.value, QTensor):
            return bind(self.equation, view.value, self.indices).astype(view.dtype)
        table = view.value.astype(view.dtype).transpose(self.picked + self.kept)
        key = [self._indices_along(axis) for axis in self.picked]
        if len(key) == 1 and table.ndim == 2:
            rows = dequantization.take_rows(table, key[0])
        else:
            rows = dequantization.dequantize(table[tuple(key)], implementation="xla")
        if self._fills:
            rows = jnp.where(self._in_range(), rows, self.equation.params["fill_value"])
        sharding = type_of(self.equation.outvars[0]).sharding
        return products.placed(self._arranged(rows), sharding if any(sharding.spec) else None)

    def matrices(self, view: View) -> View:
        """Return the picked matrices, which are still weights."""
        view = view.transpose(self.picked + self.kept)
        view = view.index([self._indices_along(axis) for axis in self.picked])
        if self._fills:
            view = self._filled(view)
        return self._arranged(view)

    def _filled(self, view: View) -> View:
        """Fill the matrices whose index is out of range. Codes can take only NaN, as a scale."""
        fill, inside = self.equation.params["fill_value"], self._in_range()

        def codes(q: QTensor) -> QTensor:
            q = q._in_one_level()
            has_own_scales = np.broadcast_shapes(q.scale.shape, inside.shape) == q.scale.shape
            if not (math.isnan(fill) and has_own_scales):
                raise ValueError(
                    'a gather fills it where an index is out of range: use mode="clip"'
                )
            return dataclasses.replace(q, scale=jnp.where(inside, q.scale, jnp.nan))

        return view.mapped(codes, lambda array: jnp.where(inside, array, fill))

    @property
    def _fills(self) -> bool:
        return self.equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    def _in_range(self) -> jax.Array:
        limits = np.array([self.shape[a] - self.sizes[a] for a in self.numbers.start_index_map])
        inside = ((self.indices >= 0) & (self.indices <= limits.astype(np.int32))).all(-1)
        return inside.reshape(inside.shape + (1,) * len(self.kept))

    def _indices_along(self, axis: int) -> jax.Array:
        numbers, batch = self.numbers, self.indices.shape[:-1]
        if axis in numbers.operand_batching_dims:
            along = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
            return lax.broadcasted_iota(jnp.int32, batch, along)
        if axis not in numbers.start_index_map:
            return jnp.zeros(batch, jnp.int32)
        ids = jnp.asarray(self.indices)[..., numbers.start_index_map.index(axis)]
        return jnp.clip(ids.astype(jnp.int32), 0, self.shape[axis] - 1)

    def _arranged[T: View | jax.Array](self, taken: T) -> T:
        """Reorder the axes from (those of the indices, those kept) to the gather's own order."""
        offsets = self.numbers.offset_dims
        sizes = [size for axis, size in enumerate(self.sizes) if axis not in self.dropped]
        shape = (*self.indices.shape[:-1], *sizes)
        places = [axis for axis in range(len(shape)) if axis not in offsets] + list(offsets)
        return cast(T, taken.reshape(shape).transpose(np.argsort(places).tolist()))
