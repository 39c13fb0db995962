"""A QTensor as stored tensors and their record."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks, checks
from jaxquant._core.scheme import Scheme, format_of
from jaxquant._core.types import Shape
from jaxquant._files import arrays, fields
from jaxquant._files.arrays import Reader, Stored, Writer
from jaxquant._files.fields import NULL, Record
from jaxquant._ops.qtensor import QTensor, TwoLevelQTensor
from jaxquant._tensor import input_transform
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.levels import Levels
from jaxquant._tensor.parts import Parts

_LEVELS = "scale_steps", "minimum_steps", "scale_factor", "minimum_factor"


def write(q: QTensor, name: str, writer: Writer) -> Record:
    layout, transform = q._layout, q.input_transform
    tensors: Record = {"codes": writer.add(f"{name}.codes", q.packed, layout.interleaved)}
    if isinstance(q, TwoLevelQTensor):
        levels = {
            field: writer.add(f"{name}.{field}", getattr(q.levels, field)) for field in _LEVELS
        }
        tensors["levels"] = levels | {"ratios": list(q.levels.ratio_by_axis)}
    else:
        for field in ("scale", "offset", "tensor_scale"):
            tensors[field] = writer.add(f"{name}.{field}", getattr(q, field))
        Parts(q.packed, q.scale, q.offset, q.tensor_scale, layout).check()
    return {
        "shape": list(q.shape),
        "dtype": q.dtype.name,
        "scheme": fields.write_settings(layout.scheme),
        "last_axes": [axis + q.ndim for axis in layout.minor],
        "differentiable": layout.held,
        **tensors,
        "input_transform": transform
        and {
            "axes": list(input_transform.axes_of(transform, q.ndim)),
            "scale": writer.add(f"{name}.input_scale", transform.scale),
            "permutation": writer.add(f"{name}.input_permutation", transform.permutation),
            "rotation": transform.rotation,
        },
    }


def read(record: Record, reader: Reader) -> QTensor:
    """A QTensor of `Stored` arrays that fit each other."""
    optional = dict, NULL
    kinds: dict[str, Any] = {"scale": dict, "offset": optional, "tensor_scale": optional}
    kinds = {"levels": dict} if "levels" in record else kinds
    kinds |= {"scheme": dict, "codes": dict, "differentiable": bool, "input_transform": optional}
    fields.checked(record, shape=list, dtype=str, last_axes=list, **kinds)
    shape = fields.read_shape(record["shape"])
    scheme = fields.read_settings(Scheme, record["scheme"])
    layout = _layout(scheme, shape, record["last_axes"], record["differentiable"])
    codes: Any = reader.take(record["codes"], layout.interleaved)
    dtype = checks.as_float_dtype(arrays.read_dtype(record["dtype"]))
    transform = _read_transform(record["input_transform"], shape, reader)
    if "levels" in record:
        levels = _read_levels(record["levels"], reader)
        q: QTensor = TwoLevelQTensor(codes, dtype, layout, input_transform=transform, levels=levels)
    else:
        scale, offset, top = (
            reader.optional(record[f]) for f in ("scale", "offset", "tensor_scale")
        )
        q = QTensor(codes, scale, offset, top, dtype, layout, input_transform=transform)
    _check_arrays(q, shape)
    return q


def _read_levels(record: Record, reader: Reader) -> Levels:
    kinds: dict[str, Any] = dict(zip(_LEVELS, [dict, (dict, NULL)] * 2, strict=True))
    fields.checked(record, ratios=list, **kinds)
    stored = {field: reader.optional(record[field]) for field in _LEVELS}
    found = [array and array.dtype.name for array in stored.values()]
    if found not in (
        ["int8", None, "float16", None],
        ["uint8", None, "float16", "float16"],
        ["uint8", "uint8", "float16", "float16"],
    ):
        raise ValueError(f"two levels of scale cannot have the dtypes {found}.")
    return Levels(**stored, ratios=fields.read_integers(record["ratios"], 1, 2**56))


def _layout(scheme: Scheme, shape: Shape, last_axes: object, held: bool) -> Layout:
    last = fields.read_integers(last_axes, 0, len(shape))
    # A tensor that `vmap` or `scan` took from a stack still has the stack's axes in its block.
    lost = max(len(scheme.block or ()) - len(shape), 0)
    layout = Layout.of(scheme, (1,) * lost + shape, [axis + lost for axis in last], held)
    if layout.minor != tuple(axis - len(shape) for axis in last) or len(set(last)) < len(last):
        raise ValueError(f"{scheme} cannot have the axes {last} of shape {shape} stored last.")
    return layout


def _check_arrays(q: Any, shape: Shape) -> None:
    layout, scheme = q._layout, q._layout.scheme
    stored = [shape[axis] for axis in layout.order(len(shape))]
    if layout.packed:
        stored[-1] = -(-stored[-1] * layout.format.bits // 8)
    codes = layout.stored_dtype
    grid = blocks.grid(shape, layout.block(len(shape)))

    def require(holds: bool, array: Stored, needed: str) -> None:
        if not holds:
            raise ValueError(
                f"{scheme} of shape {shape} needs {needed}, and tensor {array.tensor!r} is "
                f"{array.dtype} of shape {array.shape}."
            )

    right_dtype = _is_float(q.packed) if layout.held else q.packed.dtype == codes
    needed = f"{'float' if layout.held else codes} codes of shape {tuple(stored)}"
    require(right_dtype and q.packed.shape == tuple(stored), q.packed, needed)
    if isinstance(q, TwoLevelQTensor):
        if scheme.symmetric != (q.levels.minimum_factor is None):
            raise ValueError(f"{scheme} needs {'no ' * scheme.symmetric}minimums.")
        return q.levels.check(grid)
    require(_is_float(q.scale) and q.scale.shape == grid, q.scale, f"float scales of shape {grid}")
    if q.offset is not None:
        fmt = format_of(scheme)
        require(fmt.kind == "integer", q.offset, "no offsets")
        fits = q.offset.shape == grid and (_is_float(q.offset) or q.offset.dtype == fmt.code_dtype)
        require(fits, q.offset, f"{fmt.code_dtype} or float offsets of shape {grid}")
    elif not scheme.symmetric:
        raise ValueError(f"{scheme} needs offsets, and there are none.")
    if (top := q.tensor_scale) is not None:
        fits = top.ndim == len(grid) and all(
            n in (1, m) for n, m in zip(top.shape, grid, strict=True)
        )
        require(fits and _is_float(top), top, f"a float tensor_scale that broadcasts to {grid}")


def _is_float(array: Stored) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _read_transform(record: Record | None, shape: Shape, reader: Reader) -> InputTransform | None:
    if record is None:
        return None
    optional = dict.fromkeys(("scale", "permutation"), (dict, NULL))
    fields.checked(record, axes=list, rotation=(int, NULL), **optional)
    axes = fields.read_integers(record["axes"], 0, len(shape))
    scale, permutation = reader.optional(record["scale"]), reader.optional(record["permutation"])
    if (scale and not _is_float(scale)) or (permutation and permutation.dtype != np.int32):
        raise ValueError("its input transform needs a float scale and an int32 permutation.")
    bare = input_transform.fitted(InputTransform(axes, rotation=record["rotation"]), shape)
    length = permutation and math.prod(shape[axis] for axis in axes)
    transform = dataclasses.replace(bare, scale=scale, permutation=permutation, _length=length)
    input_transform.check(transform, shape)
    if permutation:
        permutation.finish = functools.partial(_checked_permutation, axes, length)
    return transform


def _checked_permutation(axes: tuple[int, ...], length: int, permutation: jax.Array) -> jax.Array:
    input_transform.check_permutation(permutation, axes, length)
    return permutation
