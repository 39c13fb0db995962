"""The part of a tensor that a write covers, and how to write that part of a plain array."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._core.types import AnyArray, Axes, Shape
from jaxquant._tensor.indexing import Selection
from jaxquant._tensor.parts import Parts

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class ScatterOptions:
    """The keywords of JAX's `x.at[...].set`."""

    indices_are_sorted: bool = False
    unique_indices: bool = False
    mode: str | lax.GatherScatterMode | None = None
    wrap_negative_indices: bool = True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Each axis of the tensor is covered by a span that is known while tracing, or by an index.

    Attributes:
        indices: The integers that pick along each axis, or None where the axis has a span. In a
            window, an index is the start of a run.
        spans: The elements that are covered along each axis, or None where it has an index.
        shape: The update's shape: first the axes that index arrays give, then the sliced ones.
        scatter: How the indices scatter, or None for the window of a `dynamic_update_slice`.
    """

    indices: tuple[AnyArray | None, ...]
    spans: tuple[range | None, ...] = dataclasses.field(metadata=_STATIC)
    shape: Shape = dataclasses.field(metadata=_STATIC)
    scatter: ScatterOptions | None = dataclasses.field(default=None, metadata=_STATIC)

    @classmethod
    def selected(cls, selection: Selection, shape: Shape, options: ScatterOptions) -> Self:
        """The region that a key selects of a tensor of `shape`."""
        terms = [selection.term(axis) for axis in range(len(shape))]
        indices = tuple(None if isinstance(t, slice) else jnp.asarray(t) for t in terms)
        pairs = zip(terms, shape, strict=True)
        spans = tuple(range(n)[t] if isinstance(t, slice) else None for t, n in pairs)
        gathered = [selection.shape[axis] for axis in selection.gathered]
        return cls(indices, spans, (*gathered, *(len(s) for s in spans if s is not None)), options)

    @property
    def places(self) -> dict[int, int]:
        """The update's axis for each of the tensor's axes that has one."""
        kept = [a for a, span in enumerate(self.spans) if span is not None or not self.scatter]
        return {axis: place for place, axis in enumerate(kept, len(self.shape) - len(kept))}

    def with_span(self, axis: int, span: range) -> Self:
        """The region of an array that has other entries along `axis`, such as blocks or bytes."""
        spans, shape = list(self.spans), list(self.shape)
        spans[axis], shape[self.places[axis]] = span, len(span)
        return dataclasses.replace(self, spans=tuple(spans), shape=tuple(shape))

    def put(self, array: jax.Array, update: jax.Array, order: Axes | None = None) -> jax.Array:
        """Write `update` into `array`, which holds the tensor's axes in `order`."""
        order = tuple(range(array.ndim)) if order is None else order
        update, places = jnp.broadcast_to(update.astype(array.dtype), self.shape), self.places
        axes = [places[axis] for axis in order if axis in places]
        if self.scatter is None:
            return lax.dynamic_update_slice(array, update.transpose(axes), self._starts(order))
        at = self._gathered_at(order)
        axes[at:at] = range(update.ndim - len(axes))
        picked = array.at[tuple(self._term(axis) for axis in order)]
        return picked.set(update.transpose(axes), **vars(self.scatter))

    def take(self, array: jax.Array) -> jax.Array:
        """The region of an array that broadcasts to the tensor. It broadcasts to the update."""
        axes = range(array.ndim)
        if self.scatter is None:
            return lax.dynamic_slice(
                array, self._starts(axes), tuple(map(min, array.shape, self.shape))
            )
        whole = [
            n == 1 and span is not None for n, span in zip(array.shape, self.spans, strict=True)
        ]
        key = tuple(slice(None) if whole[axis] else self._term(axis) for axis in axes)
        at, count = self._gathered_at(axes), len(self.shape) - len(self.places)
        return jnp.moveaxis(array.at[key].get(mode="clip"), range(at, at + count), range(count))

    def rows_in(self, shape: Shape) -> jax.Array:
        """For each row of the update, its number among the rows of a tensor of `shape`.

        Rows lie along the last axis, which the region must span. A row that is dropped gets -1.
        """
        options, places, rank = self.scatter or ScatterOptions(), self.places, len(self.shape) - 1
        clips = lax.GatherScatterMode.from_any(options.mode) == lax.GatherScatterMode.CLIP
        row, is_inside = jnp.zeros(self.shape[:-1], jnp.int32), jnp.array(True)
        for axis, length in enumerate(shape[:-1]):
            if (span := self.spans[axis]) is not None:
                index = jnp.arange(span.start, span.stop, span.step, jnp.int32)
            else:
                index = jnp.asarray(self.indices[axis]).astype(jnp.int32)
                if options.wrap_negative_indices:
                    index = jnp.where(index < 0, index + length, index)
                if self.scatter is None:
                    size = self.shape[places[axis]]
                    index = jnp.clip(index, 0, length - size) + jnp.arange(size, dtype=jnp.int32)
                elif clips:
                    index = jnp.clip(index, 0, length - 1)
            later = rank - 1 - places[axis] if axis in places else len(places) - 1
            index = index.reshape(index.shape + (1,) * later)
            row, is_inside = row * length + index, is_inside & (index >= 0) & (index < length)
        return jnp.where(is_inside, row, -1)

    def _term(self, axis: int) -> slice | AnyArray | None:
        if (span := self.spans[axis]) is None:
            return self.indices[axis]
        return slice(span.start, None if span.stop < 0 else span.stop, span.step)

    def _starts(self, order: Sequence[int]) -> list[jax.Array]:
        starts = [self.indices[a] if (s := self.spans[a]) is None else s.start for a in order]
        return [jnp.asarray(start).astype(jnp.int32) for start in starts]

    def _gathered_at(self, order: Sequence[int]) -> int:
        """NumPy puts the gathered axes first, unless the index arrays stand side by side."""
        picked = [at for at, axis in enumerate(order) if self.spans[axis] is None]
        return picked[0] if picked and picked[-1] - picked[0] == len(picked) - 1 else 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RowWrite:
    """Floats of `region.shape` that are to replace whole rows along a tensor's last axis.

    `rotation` is the size of the Hadamard blocks in whose basis the tensor's rows are, or 1.
    """

    parts: Parts
    update: jax.Array
    region: Region
    rotation: int = dataclasses.field(metadata=_STATIC)
