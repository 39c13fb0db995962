"""A change of basis along a weight's contracted axes, which travels with the weight."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._core import blocks, checks, exact
from jaxquant._core.types import AnyArray, Axes, Shape
from jaxquant._tensor import indexing, reshaping
from jaxquant._tensor.regions import Region

_LARGEST_FACTOR = 128  # A larger Hadamard matrix is applied as a product of smaller ones.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class InputTransform:
    """What a product does to the other operand, `x`, before it multiplies by a weight's codes.

    That is `hadamard((x * scale)[permutation])` along the contracted axis. `dequantize` undoes it,
    and so gives the weight that the untouched `x` is multiplied by.

    Attributes:
        axis: The weight's contracted axis, or a tuple of them, which count as one of length K.
        scale: K factors. Stacked weights may have their leading axes in front of those.
        permutation: The numbers from 0 to K - 1, with the same choice of shapes as `scale`.
        rotation: The size of orthonormal Hadamard blocks: a power of two that divides K.

    >>> transform = jq.InputTransform(0, scale=[1.0, 10.0], permutation=[1, 0])
    >>> q = jq.QTensor.from_codes([[2], [3]], 1.0, scheme="int4", input_transform=transform)
    >>> jq.dequantize(q).tolist(), (jnp.array([1.0, 1.0]) @ q).tolist()
    ([[3.0], [20.0]], [23.0])
    """

    # Users give an integer and lists. `fitted` makes them a tuple and arrays, so no one type holds.
    axis: Any = dataclasses.field(metadata=_STATIC)
    _: dataclasses.KW_ONLY
    scale: Any = None
    permutation: Any = None
    rotation: int | None = dataclasses.field(default=None, metadata=_STATIC)
    # This is K if there is a permutation, whose indices would be wrong for a part of the axis.
    _length: int | None = dataclasses.field(default=None, repr=False, metadata=_STATIC)


def fitted(transform: object, shape: Shape) -> InputTransform:
    """Check a user's transform, and give it negative axes and arrays of the tensor's rank."""
    if not isinstance(transform, InputTransform):
        raise TypeError(
            f"input_transform must be a jq.InputTransform, got {type(transform).__name__}."
        )
    given = transform.axis if isinstance(transform.axis, tuple | list) else (transform.axis,)
    if not given or not all(map(blocks.is_integer, given)):
        raise TypeError(f"An input transform's axis is an integer or several, got {given!r}.")
    axes = tuple(checks.axis_index(axis, len(shape)) for axis in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"An input transform's axes {given} name an axis twice.")
    length = math.prod(shape[axis] for axis in axes)
    scale, permutation, rotation = transform.scale, transform.permutation, transform.rotation
    if rotation is not None and not (
        blocks.is_integer(rotation) and rotation > 0 and int(rotation).bit_count() == 1
    ):
        raise ValueError(f"An input transform's rotation must be a power of two, got {rotation!r}.")
    with jax.ensure_compile_time_eval():  # Under jit, a concrete array has to stay checkable.
        if scale is not None:
            scale = _with_rank("scale", scale, axes, shape)
            checks.require("The input transform's scale", scale, np.isfinite, "must be finite")
            scale = jnp.asarray(scale, exact.working_dtype(scale.dtype))
        if permutation is not None:
            permutation = _with_rank("permutation", permutation, axes, shape)
            check_permutation(permutation, axes, length)
            permutation = jnp.asarray(permutation, jnp.int32)
    result = InputTransform(
        tuple(axis - len(shape) for axis in axes),
        scale=scale,
        permutation=permutation,
        rotation=None if rotation is None else int(rotation),
        _length=None if permutation is None else length,
    )
    check(result, shape)
    return result


def _with_rank(name: str, value: object, axes: Axes, shape: Shape) -> AnyArray:
    array = checks.as_real_array(f"The input transform's {name}", value)
    sizes, leading = [shape[axis] for axis in axes], array.shape[:-1]
    if _fits(array.shape, axes, shape):
        return array
    if array.shape != (*shape[: min(len(leading), *axes)], math.prod(sizes)):
        raise ValueError(
            f"The input transform's {name} has shape {array.shape}, and axes {axes} of shape "
            f"{shape} need ({math.prod(sizes)},). Stacked weights may put their axes in front."
        )
    array = array.reshape(*leading, *[1] * (len(shape) - len(leading) - len(axes)), *sizes)
    order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
    return array.transpose(np.argsort(order).tolist())


def _fits(array_shape: Shape, axes: Axes, shape: Shape) -> bool:
    """Whether an array broadcasts to the tensor's `shape`, and has its full length along `axes`."""
    pairs = enumerate(zip(array_shape, shape, strict=False))
    lengths_fit = all(m == n or (m == 1 and axis not in axes) for axis, (m, n) in pairs)
    return len(array_shape) == len(shape) and lengths_fit


def check_permutation(permutation: AnyArray, axes: Axes, length: int) -> None:
    if not checks.is_concrete(permutation) or not permutation.size:
        return
    rows = np.moveaxis(np.asarray(permutation), axes, range(-len(axes), 0)).reshape(-1, length)
    if (np.sort(rows) != np.arange(length)).any():
        raise ValueError(
            f"The input transform's permutation must hold each number from 0 to {length - 1} once."
        )


def axes_of(transform: InputTransform, ndim: int) -> Axes:
    return tuple(axis + ndim for axis in transform.axis)


def check(transform: InputTransform, shape: Shape) -> None:
    """Raise unless the transform fits `shape`, which slicing or mapping the leaves can undo."""
    axes = axes_of(transform, len(shape))
    fits = min(axes) >= 0 and all(_fits(a.shape, axes, shape) for a in jax.tree.leaves(transform))
    if not fits or transform._length not in (None, length := math.prod(shape[a] for a in axes)):
        raise ValueError(
            f"This QTensor's input transform does not fit its shape {shape}. The axes "
            f"{transform.axis} cannot be mapped over, and with a permutation they cannot be split."
        )
    if length % (transform.rotation or 1):
        raise ValueError(
            f"An input transform's rotation of {transform.rotation} does not divide the length "
            f"{length} of axes {transform.axis} of shape {shape}. Use a smaller one."
        )


def needed_axes(transform: InputTransform, ndim: int) -> set[int]:
    """The transformed axes, and those along which the transform itself varies."""
    shapes = [array.shape for array in jax.tree.leaves(transform)]
    return {*axes_of(transform, ndim), *(a for s in shapes for a in range(ndim) if s[a] != 1)}


def rotation_alone(transform: InputTransform | None) -> int | None:
    """The size of a transform that only rotates the last axis, 1 for no transform, or else None."""
    if transform is None:
        return 1
    is_plain = transform.axis == (-1,) and not jax.tree.leaves(transform)
    return (transform.rotation or 1) if is_plain else None


def apply(
    transform: InputTransform,
    x: jax.Array,
    ndim: int,
    places: Mapping[int, int] | None = None,
    *,
    transposed: bool = False,
    precision: lax.PrecisionLike = "highest",
) -> jax.Array:
    """Apply to `x` the transform of a weight that has `ndim` axes.

    `places` maps each of the weight's `needed_axes` to an axis of `x`, by default to the same one.
    With `transposed`, the transform's transpose is applied, which turns codes into the weight.
    """
    at = {axis: axis if places is None else places[axis] for axis in needed_axes(transform, ndim)}
    axes = [at[axis] for axis in axes_of(transform, ndim)]
    order = [axis for axis in range(x.ndim) if axis not in axes] + axes

    def as_rows(array: jax.Array) -> jax.Array:
        array = array.transpose(order)
        return array.reshape(*array.shape[: -len(axes)], math.prod(array.shape[-len(axes) :]))

    def aligned(array: jax.Array) -> jax.Array:
        """One of the transform's arrays, as rows that broadcast against those of `x`."""
        matched = sorted(at, key=at.__getitem__)
        sizes = {at[axis]: array.shape[axis] for axis in matched}
        array = array.transpose(matched + [axis for axis in range(ndim) if axis not in at])
        return as_rows(array.reshape([sizes.get(axis, 1) for axis in range(x.ndim)]))

    steps: list[Callable[[jax.Array], jax.Array]] = []
    if transform.scale is not None:
        steps.append(lambda rows: rows * aligned(transform.scale).astype(rows.dtype))
    if transform.permutation is not None:
        index = aligned(transform.permutation)
        steps.append(functools.partial(_permute, jnp.argsort(index) if transposed else index))
    if transform.rotation is not None:
        steps.append(functools.partial(hadamard, size=transform.rotation, precision=precision))
    rows = as_rows(x)
    for step in reversed(steps) if transposed else steps:
        rows = step(rows)
    return rows.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _permute(index: jax.Array, rows: jax.Array) -> jax.Array:
    if index.size == index.shape[-1]:
        return jnp.take(rows, index.reshape(-1), -1, mode="clip", unique_indices=True)
    return jnp.take_along_axis(rows, index, -1, mode="clip")


def hadamard(x: jax.Array, size: int, precision: lax.PrecisionLike = "highest") -> jax.Array:
    """Multiply each `size` elements of the last axis by Sylvester's orthonormal Hadamard matrix."""
    shape, done = x.shape, 1
    while done < size:  # The matrix is a Kronecker product of smaller ones.
        factor = min(size // done, _LARGEST_FACTOR)
        numbers = np.arange(factor)
        signs = np.where(np.bitwise_count(numbers[:, None] & numbers) % 2, -1, 1).astype(x.dtype)
        x = x.reshape(*shape[:-1], shape[-1] // (factor * done), factor, done)
        x, done = jnp.einsum("...ik,ij->...jk", x, signs, precision=precision), done * factor
    return x.reshape(shape) * size**-0.5


def _moved(
    transform: InputTransform, axes: Sequence[int], ndim: int, fn: Callable[..., jax.Array]
) -> InputTransform:
    """The transform along `axes` of a rearranged tensor. `fn` rearranges each of its arrays."""
    return dataclasses.replace(jax.tree.map(fn, transform), axis=tuple(a - ndim for a in axes))


def _refuse(what: str, transform: InputTransform) -> ValueError:
    return ValueError(
        f"Cannot {what}: the QTensor has an input transform along axes {transform.axis}, which "
        "have to stay whole and in their order. Call jq.dequantize first."
    )


def transpose(transform: InputTransform, order: Axes) -> InputTransform:
    axes = [order.index(axis) for axis in axes_of(transform, len(order))]
    return _moved(transform, axes, len(order), lambda array: array.transpose(order))


def reshape(transform: InputTransform, old: Shape, new: Shape) -> InputTransform | None:
    if not math.prod(old):
        return None
    segments = list(reshaping.segments(old, new))
    rest = [axis for axis in axes_of(transform, len(old)) if old[axis] > 1]
    axes: list[int] = []
    while rest:
        before, after = next(pair for pair in segments if rest[0] < pair[0].stop)
        merged = [axis for axis in range(len(old))[before] if old[axis] > 1]
        if rest[: len(merged)] != merged:
            raise _refuse(f"reshape {old} to {new}", transform)
        rest, axes = rest[len(merged) :], [*axes, *range(len(new))[after]]
    if not axes:
        raise _refuse(f"reshape {old} to {new}", transform)
    return _moved(transform, axes, len(new), lambda a: reshaping.regrid(a, segments, old, new))


def index(transform: InputTransform, shape: Shape, key: indexing.Key) -> InputTransform:
    selection = indexing.Selection(key, shape, (1,) * len(shape))
    axes = axes_of(transform, len(shape))
    if not all(map(selection.takes_whole, axes)):
        raise _refuse(f"index shape {shape} with {key}", transform)
    sources = selection.sources
    return _moved(transform, [sources.index(a) for a in axes], len(sources), selection.of_blocks)


def in_region(transform: InputTransform, shape: Shape, region: Region) -> InputTransform:
    """The transform of an update that is written into `region` of a tensor of `shape`."""
    axes = axes_of(transform, len(shape))
    if any(region.spans[axis] != range(shape[axis]) for axis in axes):
        raise _refuse(f"write part of axes {axes} of shape {shape}", transform)
    return _moved(transform, [region.places[a] for a in axes], len(region.shape), region.take)


def concatenate(
    transforms: Sequence[InputTransform | None], shapes: Sequence[Shape], axis: int
) -> InputTransform | None:
    first = next((transform for transform in transforms if transform is not None), None)
    if first is None or len(transforms) == 1:
        return first
    if axis in axes_of(first, len(shapes[0])):
        raise _refuse(f"concatenate along axis {axis}", first)
    differing = ValueError(
        "Cannot concatenate QTensors whose input transforms differ, since one product would have "
        "to apply them all. Multiply by each apart, or call jq.dequantize first."
    )

    def join(*arrays: jax.Array) -> jax.Array:
        if all(a.shape[axis] == shape[axis] for a, shape in zip(arrays, shapes, strict=True)):
            return jnp.concatenate(arrays, axis)  # Each matrix of a stack has its own transform.
        others = [array for array in arrays if array is not arrays[0]]
        is_known = all(map(checks.is_concrete, arrays))
        if all(is_known and np.array_equal(array, arrays[0]) for array in others):
            return arrays[0]
        raise differing

    if len({jax.tree.structure(transform) for transform in transforms}) > 1:
        raise differing
    return jax.tree.map(join, *transforms)
