"""QTensors from a file's codes, a few rows at a time, so that no weight is ever unpacked whole."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxquant._core import checks, formats, packing
from jaxquant._core.scheme import Scheme, format_of
from jaxquant._core.types import PyTree, Shape
from jaxquant._files.tensor_file import aligned_empty
from jaxquant._ops.qtensor import QTensor, TwoLevelQTensor, from_parts
from jaxquant._pytree import placement
from jaxquant._tensor.base import with_transform
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.levels import Levels
from jaxquant._tensor.parts import Parts

type Tensor = QTensor | jax.Array | np.ndarray

CHUNK = 2**21  # About this many codes are unpacked at a time.
ROW_MULTIPLE = 8  # A chunk starts at a multiple of this row, so it never splits a file's word.

_pack = jax.jit(packing.pack, static_argnums=(1, 2))
_unpack = jax.jit(packing.unpack, static_argnums=(1, 2, 3))


def unpack_fields(words: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Read `length` fields of `bits` bits from each row, which is a little-endian bit stream."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    return np.asarray(_unpack(stream, formats.lookup(f"uint{bits}"), False, length))[..., :length]


def signed_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Recover signed codes that were stored with half their range added."""
    return (codes - np.uint8(2 ** (bits - 1))).view(np.int8)


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the tensors of one import, under the options that `load_huggingface` describes.

    `model_dtype` is what the checkpoint's model computes in, for a weight whose scales do not say.
    """

    dtype: DTypeLike | None
    widen: bool
    device: jax.Device | None = None
    model_dtype: DTypeLike = jnp.bfloat16

    def __post_init__(self) -> None:
        if self.dtype is not None:
            checks.as_float_dtype(self.dtype)

    def array(self, array: np.ndarray, cast: bool = True) -> Tensor:
        if cast and self.dtype is not None and jnp.issubdtype(array.dtype, jnp.floating):
            array = placement.cast(array, self.dtype)
        return self.placed(array)

    def placed(self, tree: PyTree) -> PyTree:
        """Move NumPy arrays to the device, without binding later operations to it."""
        with jax.default_device(self.device) if self.device else contextlib.nullcontext():
            return placement.place(tree, None)

    def quantized(
        self,
        scheme: Scheme,
        shape: Shape,
        dtype: DTypeLike,
        read: Callable[[slice], Sequence[np.ndarray]],
        *parameters: np.ndarray | None,
        permutation: np.ndarray | None = None,
        input_scale: np.ndarray | None = None,
    ) -> QTensor:
        """Build a QTensor that is packed along its last axis. All other axes count as its rows.

        `read(rows)` gives the codes of those rows. It also gives their scales and any offsets,
        unless `parameters` holds the whole scale, offset and tensor scale, in that order. Integers
        in place of the scales are the first of the arrays of `Levels`.
        """
        fmt = format_of(scheme)
        if self.widen and fmt.kind == "integer":
            name = f"{'int' if fmt.signed else 'uint'}{4 if fmt.bits <= 4 else 8}"
            scheme = dataclasses.replace(scheme, format=name)
        layout = Layout.of(scheme, shape, last=[len(shape) - 1])

        def stored(rows: slice) -> list[np.ndarray]:
            codes, *rest = read(rows)
            if permutation is not None:
                codes = codes.take(permutation, axis=1)
            if layout.packed:
                codes = np.asarray(_pack(codes, layout.format, layout.interleaved))
            return [codes, *rest]

        gathered = _gather(stored, shape)
        if len(gathered) > 1 and gathered[1].dtype.kind in "iu":
            return self._in_two_levels(layout, dtype, *gathered)
        packed, scale, offset, factor = [*gathered, *parameters, None, None][:4]
        assert packed is not None and scale is not None
        for name, array in (("its scale", scale), ("its offset", offset), ("its scale", factor)):
            if array is not None and array.dtype.kind not in "iu":
                checks.require(name, array, np.isfinite, "must be finite: the file is damaged")
        scheme = dataclasses.replace(layout.scheme, scale_dtype=scale.dtype)
        parts = Parts(packed, scale, offset, factor, dataclasses.replace(layout, scheme=scheme))  # type: ignore[arg-type]
        parts.check()
        q = from_parts(self.placed(parts), jnp.dtype(dtype if self.dtype is None else self.dtype))
        if permutation is None and input_scale is None:
            return q
        return with_transform(q, InputTransform(-1, scale=input_scale, permutation=permutation))

    def _in_two_levels(
        self, layout: Layout, dtype: DTypeLike, packed: np.ndarray, *arrays: np.ndarray
    ) -> QTensor:
        steps = [array for array in arrays if array.dtype.kind in "iu"]
        factors, ratio = arrays[len(steps) :], arrays[0].shape[-1] // arrays[-1].shape[-1]
        for factor in factors:
            checks.require("its scale", factor, np.isfinite, "must be finite: the file is damaged")
        fields: list[PyTree] = [*[*steps, None][:2], *[*factors, None][:2], (ratio,)]
        codes, levels = jax.device_put((packed, Levels(*fields)))
        dtype = jnp.dtype(dtype if self.dtype is None else self.dtype)
        return TwoLevelQTensor(codes, dtype, layout, levels=levels)


def _gather(read: Callable[[slice], list[np.ndarray]], shape: Shape) -> list[np.ndarray]:
    """Call `read` on each chunk of rows, and join its arrays under the leading axes of `shape`."""
    count = math.prod(shape[:-1])
    step = max(CHUNK // (shape[-1] * ROW_MULTIPLE), 1) * ROW_MULTIPLE
    wholes: list[np.ndarray] = []
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        pieces = read(rows)
        wholes = wholes or [aligned_empty((count, p.shape[1]), p.dtype) for p in pieces]
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[rows] = piece
    return [whole.reshape(*shape[:-1], -1) for whole in wholes]


def progress[T](items: Iterable[T]) -> Iterable[T]:
    return tqdm(items, desc="importing", unit="tensor", leave=False, disable=None, delay=2)
