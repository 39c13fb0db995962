"""Which of GGUF's block types a QTensor is, and its blocks. This is the inverse of `block_types`.

Each function that packs takes one block's codes in each row, and returns those codes' bytes.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._core import blocks, formats
from jaxquant._core.scheme import format_of
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop import _exporting
from jaxquant.interop._gguf.block_types import QUANTIZED

_GROUP = 32


def _planes(fields: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Fill each `run` bytes, first the lowest `bits` of every byte, then the next, and so on."""
    planes = fields.reshape(-1, 8 // bits, run) & 2**bits - 1
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(planes << shifts, 1).reshape(len(fields), -1)


def _four_bits(codes: np.ndarray) -> np.ndarray:
    return _planes(codes, 4, 16)


def _five_bits(codes: np.ndarray) -> np.ndarray:
    return np.hstack([np.packbits(codes & 16, axis=1, bitorder="little"), _four_bits(codes)])


def _trits(digits: np.ndarray, run: int) -> np.ndarray:
    """Fill `run` bytes with first digits in base 3, then the next. A byte is a fraction of 256."""
    places = digits.reshape(len(digits), -1, run).astype(np.int32)
    numbers = (places * 3 ** np.arange(4, -1, -1)[: places.shape[1], None]).sum(1)
    return (-(-numbers * 256 // 243)).astype(np.uint8)


def _tq1_0(codes: np.ndarray) -> np.ndarray:
    runs = np.split(codes + 1, [160, 240], axis=1)
    return np.hstack(list(map(_trits, runs, (32, 16, 4))))


class _BlockType(NamedTuple):
    """A type whose block holds `length` codes, with their groups' scales and any minimums."""

    pack: Callable[[np.ndarray], np.ndarray]
    length: int = _GROUP
    scale_dtype: DTypeLike = np.float16
    ends_in_scale: bool = False


_TYPES = {
    "Q4_0": _BlockType(lambda codes: _four_bits(codes + 8)),
    "Q4_1": _BlockType(_four_bits),
    "Q5_0": _BlockType(lambda codes: _five_bits(codes + 16)),
    "Q5_1": _BlockType(_five_bits),
    "Q8_0": _BlockType(lambda codes: codes),
    "IQ4_NL": _BlockType(_four_bits),
    "MXFP4": _BlockType(_four_bits, scale_dtype=jnp.float8_e8m0fnu),
    "NVFP4": _BlockType(lambda codes: _planes(codes, 4, 8), 64, jnp.float8_e4m3fn),
    "TQ2_0": _BlockType(lambda codes: _planes(codes + 1, 2, 32), 256, ends_in_scale=True),
    "TQ1_0": _BlockType(_tq1_0, 256, ends_in_scale=True),
}


class Encoded(NamedTuple):
    """A weight's type, its blocks, which are made on demand, and NVFP4's factor for each matrix."""

    kind: str
    pieces: Iterable[np.ndarray]
    factor: np.ndarray | None = None


def encode(q: QTensor, preferred: str) -> Encoded:
    """Return the blocks that hold `q` unchanged. Of two types that do, `preferred` wins."""
    _exporting.check_orientation(q)
    if not q.size or not q.ndim or q.shape[-1] % _GROUP:
        raise ValueError(
            f"it has shape {q.shape}, and GGUF's quantized rows are multiples of {_GROUP}. Keep it "
            "float, with the rule None for its path."
        )
    if fault := _exporting.obstacle(q):
        raise _refusal(q, fault)
    if activations := _exporting.activations_of(q):
        raise _refusal(q, f"{activations} activations, since llama.cpp chooses its own")
    name = _type_of(q, preferred)
    kind, scales = _TYPES[name], _scales(q, name)

    def pieces() -> Iterator[np.ndarray]:
        for rows, codes in _exporting.code_rows(q):
            packed = kind.pack(codes.view(np.uint8).reshape(-1, kind.length))
            fields = scales[rows].reshape(len(packed), -1), packed
            yield np.hstack(fields[::-1] if kind.ends_in_scale else fields)

    return Encoded(name, pieces(), _factor(q, name))


def _type_of(q: QTensor, preferred: str) -> str:
    """Return the type with the format and the groups of `q`."""
    fmt, block = format_of(q.scheme), blocks.per_axis(q.scheme.block, q.shape)
    schemes = {name: QUANTIZED[name][0] for name in _TYPES}
    names = [
        name
        for name, scheme in schemes.items()
        if format_of(scheme) in (fmt, formats.lookup(q.scheme.format))
        and scheme.symmetric == (q.offset is None)
    ]
    if not names:
        offsets = " with offsets" * (q.offset is not None)
        raise _refusal(q, f"{fmt.name} codes{offsets}")
    group = blocks.run_length(q.shape, block)
    fitting = [name for name in names if schemes[name].block == (group,)]
    if not fitting:
        sizes = [f"{name} has groups of {(schemes[name].block or ())[0]}" for name in names]
        raise _refusal(q, f"blocks of {block}, since {' and '.join(sizes)}")
    name = preferred if preferred in fitting else fitting[0]
    if q.shape[-1] % (length := _TYPES[name].length):
        raise _refusal(q, f"rows of {q.shape[-1]}, since {name} has blocks of {length}")
    return name


def _scales(q: QTensor, name: str) -> np.ndarray:
    """Return the bytes of each group's scale and any minimum, with a row for each row of `q`."""
    dtype = jnp.dtype(_TYPES[name].scale_dtype)
    scale = _exporting.exactly(_exporting.finite("its scale", q.scale), dtype)
    if scale is None:
        raise _refusal(q, f"its {q.scale.dtype} scales, which {name} would round to {dtype}")
    if name == "NVFP4" and (scale < 0).any():
        raise _refusal(q, f"negative scales in {name}")
    fields = [scale]
    if q.offset is not None:
        offset = _exporting.finite("its offset", q.offset).astype(np.float32)
        with np.errstate(all="ignore"):
            minimum = (-offset * scale).astype(np.float16)
            if not np.array_equal(-minimum.astype(np.float32) / scale, offset):
                raise _refusal(q, f"its offsets, which {name} would round to float16 minimums")
        fields.append(minimum)
    in_order = np.ascontiguousarray(np.stack(fields, -1))
    return in_order.view(np.uint8).reshape(q.size // q.shape[-1], -1)


def _factor(q: QTensor, name: str) -> np.ndarray | None:
    """Return the tensor scale of each matrix, which only NVFP4 has."""
    if q.tensor_scale is None:
        return None
    factor = _exporting.finite("its tensor scale", q.tensor_scale).astype(np.float32)
    stack = q.shape[:-2]
    first = factor[(..., *[slice(1)] * (q.ndim - len(stack)))]
    if name != "NVFP4" or (factor != first).any():
        raise _refusal(q, f"these two levels of scale in {name}")
    return np.broadcast_to(first.reshape(first.shape[:-2] or 1), stack or 1)


def _refusal(q: QTensor, fault: str) -> ValueError:
    """The error that names the recipe of about the same size, among those that always fit."""
    fmt = format_of(q.scheme)
    if fmt.name == "float4_e2m1fn":
        recipe = f'"{fmt.name}", group={_GROUP}, scale_dtype="float8_e8m0fnu"'
    else:
        bits = 4 if fmt.bits <= 4 else 5 if fmt.bits == 5 else 8
        recipe = f'"int{bits}", group={_GROUP}, scale_dtype="float16"'
    return _exporting.refusal("GGUF", fault, recipe + ', method="search"' * (fmt.bits <= 5))
