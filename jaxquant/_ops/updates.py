"""`dynamic_update_slice` and `q.at[...].set`, which quantize an update and write it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant._core import checks, exact
from jaxquant._core.scheme import QParams
from jaxquant._core.types import PyTree, Shape
from jaxquant._ops import elementwise_dispatch, kernel_choice, row_writes
from jaxquant._ops.products import OperandLike, as_operand
from jaxquant._ops.sharding import meshes
from jaxquant._tensor import indexing, writing
from jaxquant._tensor import input_transform as transforms
from jaxquant._tensor.base import BaseOperand, BaseQTensor, parts_of
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts
from jaxquant._tensor.regions import Region, RowWrite, ScatterOptions
from jaxquant._tensor.straight_through import Rounding


def dynamic_update_slice[Q: BaseOperand](
    q: Q, update: OperandLike, start_indices: Sequence[ArrayLike] | jax.Array
) -> Q:
    """`jax.lax.dynamic_update_slice` for a QTensor. It works in place where that one does.

    Args:
        q: A QTensor. An array goes to lax's function.
        update: Floats, which get the codes that `quantize` gives them, or a QTensor of the same
            format and blocks. It has as many axes as `q`, and must cover whole blocks.
        start_indices: An integer for each axis. As in lax, a negative one counts from the end, and
            each is clamped so that the update fits. Along an axis that has several blocks of more
            than one element, it has to be concrete.

    Returns:
        A QTensor with the shape, scheme and dtype of `q`.

    >>> q = jq.zeros((3, 2), jq.Scheme("int8", (None,)))
    >>> jq.dequantize(jq.dynamic_update_slice(q, jnp.array([[1.2, 127.0]]), (1, 0))).tolist()
    [[0.0, 0.0], [1.0, 127.0], [0.0, 0.0]]
    """
    tensor, new = as_operand("q", q), as_operand("update", update)
    if not isinstance(tensor, BaseQTensor):
        if isinstance(new, BaseQTensor):
            raise TypeError("The update is a QTensor and q is not. Call jq.dequantize on it first.")
        return cast(Q, lax.dynamic_update_slice(tensor, new, start_indices))
    return cast(Q, _write(tensor, new, _window(parts_of(tensor), new.shape, list(start_indices))))


def _window(parts: Parts, sizes: Shape, starts: Sequence[ArrayLike]) -> Region:
    shape = parts.shape
    if len(sizes) != len(shape) or any(m > n for m, n in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"An update of shape {sizes} does not fit into shape {shape}. It needs as many axes, "
            "and none that is longer."
        )
    if len(starts) != len(shape) or any(np.ndim(start) for start in starts):
        raise ValueError(f"start_indices needs one integer for each axis of shape {shape}.")
    indices: list[jax.Array | None] = []
    spans: list[range | None] = []
    for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
        if not jnp.issubdtype(dtype := jnp.result_type(start), jnp.integer):
            raise TypeError(f"start_indices must be integers, got {dtype} for axis {axis}.")
        # Other starts stay values, so that a new position compiles nothing.
        is_known = size == length or (axis in parts.minor and checks.is_concrete(start))
        first = int(np.asarray(start)) if is_known and size < length else 0
        first = min(max(first + length * (first < 0), 0), length - size)
        indices.append(None if is_known else jnp.asarray(start))
        spans.append(range(first, first + size) if is_known else None)
    return Region(tuple(indices), tuple(spans), sizes)


@dataclasses.dataclass(frozen=True)
class At[Q: BaseQTensor]:
    """What `q.at` gives. Indexing it says which elements `set` replaces."""

    q: Q
    key: indexing.Key = ...

    def __getitem__(self, key: indexing.Key) -> "At[Q]":
        return At(self.q, key)

    def set(
        self,
        update: OperandLike,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | lax.GatherScatterMode | None = None,
        wrap_negative_indices: bool = True,
    ) -> Q:
        """A copy of the tensor with `update`, which broadcasts, in place of those elements."""
        shape, new = self.q.shape, as_operand("update", update)
        picked = indexing.Selection(self.key, shape, (1,) * len(shape), in_range=False)
        extra = new.ndim - len(picked.shape)  # JAX ignores leading axes of length 1.
        sizes = (1,) * -extra + new.shape[max(extra, 0) :]
        fits = all(m in (1, n) for m, n in zip(sizes, picked.shape, strict=True))
        if not fits or any(n != 1 for n in new.shape[: max(extra, 0)]):
            raise ValueError(
                f"An update of shape {new.shape} does not broadcast to {picked.shape}, the shape "
                "that the index selects."
            )
        kept = [a for a, s in enumerate(picked.sources) if s is not None or a in picked.gathered]
        order = sorted(range(len(kept)), key=lambda at: kept[at] not in picked.gathered)
        new = new.reshape([sizes[axis] for axis in kept]).transpose(order)
        options = ScatterOptions(indices_are_sorted, unique_indices, mode, wrap_negative_indices)
        return _write(self.q, new, Region.selected(picked, shape, options))


def _write[Q: BaseQTensor](q: Q, update: BaseOperand, region: Region) -> Q:
    """Write an update that has the axes of `region.shape`, and broadcasts to it."""
    if 0 in region.shape:
        return q
    parts = parts_of(q := q._in_one_level())
    writing.check_whole_blocks(parts, region)
    transform = q.input_transform and transforms.in_region(q.input_transform, q.shape, region)
    if isinstance(update, BaseQTensor):
        _check_same_basis(transform, update.input_transform)
        writing.check_alike(parts, new := parts_of(update), region)
        written = _write_parts(parts, new, region)
    else:
        x, rotation = jnp.broadcast_to(update, region.shape), transforms.rotation_alone(transform)
        has_whole_rows = parts.ndim and region.spans[-1] == range(parts.shape[-1])
        if has_whole_rows and rotation and transforms.rotation_alone(q.input_transform):
            written = row_writes.write(_write_rows, RowWrite(parts, x, region, rotation))
        else:
            written = _write_parts(parts, _quantized(parts, x, region, transform), region)
    return dataclasses.replace(
        q,
        packed=written.packed,
        scale=written.scale,
        offset=written.offset,
        tensor_scale=written.tensor_scale,
    )


def _write_rows(rows: RowWrite) -> Parts:
    basis = InputTransform((-1,), rotation=rows.rotation) if rows.rotation > 1 else None
    new = _quantized(rows.parts, rows.update, rows.region, basis)
    return _write_parts(rows.parts, new, rows.region)


def _quantized(parts: Parts, x: jax.Array, region: Region, basis: InputTransform | None) -> Parts:
    """The update in the tensor's basis and blocks, with its codes stored as the tensor's are."""
    if basis is not None:
        x = _in_basis(basis, x)
    scheme = dataclasses.replace(parts.layout.scheme, block=writing.block_of_update(parts, region))
    last = [region.places[axis] for axis in parts.minor if axis in region.places]
    rounding = Rounding(Layout.of(scheme, x.shape, last, parts.layout.held))
    calibrated = QParams(cast(jax.Array, None))
    return cast(
        Parts, elementwise_dispatch.apply(rounding, x, calibrated, None, kernel_choice.lenient())
    )


@jax.jit
def _in_basis(transform: InputTransform, x: jax.Array) -> jax.Array:
    """The values to which `dequantize`, by undoing the transform, gives `x` again."""
    if transform.scale is not None:
        transform = dataclasses.replace(transform, scale=1 / transform.scale)
    apply = functools.partial(transforms.apply, ndim=x.ndim)
    return meshes.left_to_xla(apply, lambda: meshes.spec_of(x), transform, exact.widen(x))


def _check_same_basis(own: InputTransform | None, given: InputTransform | None) -> None:
    def is_equal(a: jax.Array, b: jax.Array) -> bool:
        return checks.is_concrete(a) and checks.is_concrete(b) and bool(np.all(a == b))

    is_alike = len({jax.tree.structure(own), jax.tree.structure(given)}) == 1
    if not is_alike or not jax.tree.all(jax.tree.map(is_equal, own, given)):
        raise ValueError(
            "Cannot write a QTensor into one whose input transform differs, or is traced and so "
            "cannot be compared. Write jq.dequantize(update) instead."
        )


@jax.jit
def _write_parts(parts: Parts, new: Parts, region: Region) -> Parts:
    def specs() -> PyTree:
        """Each array keeps its sharding, and one that the write adds gets that of the scales."""
        written = jax.eval_shape(writing.write, *meshes.shapes_of((parts, new, region)))
        scale = meshes.split_of(parts.scale)

        def per_block(leaf: jax.Array) -> jax.P:
            return meshes.as_spec(
                tuple(s * (n > 1) for s, n in zip(scale, leaf.shape, strict=True))
            )

        codes: PyTree = meshes.spec_of(parts.packed)
        return dataclasses.replace(jax.tree.map(per_block, written), packed=codes)

    return meshes.left_to_xla(writing.write, specs, parts, new, region)
