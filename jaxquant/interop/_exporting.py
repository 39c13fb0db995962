"""What both exporters do with a weight: check it, and read its codes a few rows at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxquant._core import blocks, checks, packing
from jaxquant._core.formats import FormatName
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import weight_leaves
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant._pytree.slots import is_abstract, is_array
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight
from jaxquant._tensor.base import parts_of

type Exported = QTensor | ServedWeight | jax.Array | np.ndarray

CHUNK = 2**21  # About this many codes are unpacked at a time.

_unpack = jax.jit(packing.unpack, static_argnums=(1, 2, 3))


def names_of(weights: Mapping[str, Exported]) -> list[str]:
    """Return the names in `weights`, which must be a flat mapping."""
    if not isinstance(weights, Mapping) or weight_leaves.is_variable(weights, "State"):
        raise TypeError(
            f"weights must be a dict from name to QTensor or array, got {type(weights).__name__}. "
            "For an NNX model, pass jq.interop.state_dict(model)."
        )
    if not weights:
        raise ValueError("weights is empty, so there is nothing to export.")
    for name in weights:
        if not isinstance(name, str) or not name:
            raise TypeError(f"Each key of weights must be a tensor's name, got {name!r}.")
    return list(weights)


def checked(value: object) -> QTensor | jax.Array | np.ndarray:
    """Return `value`, if it is an array or a quantized weight whose numbers can be read here."""
    if isinstance(value, PreparedWeight):
        raise TypeError("it is prepared for training, and has no codes yet. Convert it first.")
    value = ServedQTensor.of(value) if isinstance(value, ServedWeight) else value
    if not isinstance(value, QTensor) and not is_array(value):
        raise TypeError(f"it must be a QTensor or an array, got {type(value).__name__}.")
    if is_abstract(value):
        raise TypeError("it is abstract, and has no values to export.")
    if not all(map(checks.is_concrete, jax.tree.leaves(value))):
        raise TypeError(
            "it is traced, or spread over other hosts. Export outside jit, from a process that "
            "holds all of it."
        )
    return value  # type: ignore[return-value]


def obstacle(q: QTensor) -> str | None:
    """Say what no other tool's format can hold of `q`, if there is such a thing."""
    if (transform := q.input_transform) is not None:
        kinds = "rotation", "scale", "permutation"
        found = [kind for kind in kinds if getattr(transform, kind) is not None]
        return f"an input transform ({' and '.join(found)})"
    return "differentiable codes" if parts_of(q).layout.held else None


def activations_of(q: QTensor) -> FormatName | None:
    """Return the format to which the layer of `q` quantizes its inputs, if it does."""
    return q.recipe.activations if isinstance(q, ServedQTensor) else None


def check_orientation(q: QTensor) -> None:
    """Raise if the groups of `q` run across its rows, as those of a Flax kernel do."""
    *_, rows, columns = 1, *blocks.per_axis(q.scheme.block, q.shape)
    if columns == 1 and rows != 1 and min(q.shape[-2:]) > 1:
        raise ValueError(
            f"it has shape {q.shape} and blocks of {q.scheme.block}, so it seems to be (in, out). "
            "Transpose it with .T, or let jq.interop.state_dict do that."
        )


def on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """Return an array's values. JAX would keep them with a device's array, so a copy is read."""
    if isinstance(array, jax.Array) and [d.platform for d in array.devices()] != ["cpu"]:
        array = jax.device_put(array, may_alias=False)
    return np.asarray(array)


def finite(name: str, array: jax.Array) -> np.ndarray:
    """Return scales or offsets on the host, if none is NaN or Inf."""
    values = on_host(array)
    checks.require(name, values, np.isfinite, "must be finite. Check the float weight for NaN")
    return values


def exactly(values: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
    """Return `values` in `dtype`, or None if that would change any of them."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        return cast if np.array_equal(cast.astype(values.dtype), values) else None


def code_rows(q: QTensor) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield runs of rows with their raw codes. All axes but the last count as rows."""
    parts = parts_of(q)
    layout, length = parts.layout, q.shape[-1]
    is_in_order = parts.order == tuple(range(q.ndim))
    stored = on_host(parts.packed if is_in_order else parts.codes())
    stored = stored.reshape(math.prod(q.shape[:-1]), -1)
    step = max(CHUNK // length, 1)
    for start in range(0, len(stored), step):
        codes = stored[rows := slice(start, start + step)]
        if is_in_order and layout.packed:
            codes = np.asarray(_unpack(codes, layout.format, layout.interleaved, length))
        yield rows, codes


def as_bytes(array: np.ndarray) -> memoryview:
    """Return an array's elements in C order and little-endian, as both formats store them."""
    ordered = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return ordered.reshape(-1).view(np.uint8).data


def progress[T](items: Iterable[T]) -> Iterable[T]:
    return tqdm(items, desc="exporting", unit="tensor", leave=False, disable=None, delay=2)
