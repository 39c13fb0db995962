"""Which of GGUF's block types a QTensor is, and its blocks. This is the inverse of `block_types`.

Each function that packs takes one block's codes in each row, and returns those codes' bytes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._core import blocks
from jaxquant._core.formats import FormatName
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


class _BlockType(NamedTuple):
    """A type whose block holds one scale, then any minimum, and then `_GROUP` codes."""

    format: FormatName
    pack: Callable[[np.ndarray], np.ndarray]
    has_minimum: bool = False
    scale_dtype: DTypeLike = np.float16


_TYPES = {
    "Q4_0": _BlockType("int4", lambda codes: _four_bits(codes + 8)),
    "Q4_1": _BlockType("uint4", _four_bits, has_minimum=True),
    "Q5_0": _BlockType("int5", lambda codes: _five_bits(codes + 16)),
    "Q5_1": _BlockType("uint5", _five_bits, has_minimum=True),
    "Q8_0": _BlockType("int8", lambda codes: codes),
    "IQ4_NL": _BlockType(QUANTIZED["IQ4_NL"][0].format, _four_bits),
    "MXFP4": _BlockType("float4_e2m1fn", _four_bits, scale_dtype=jnp.float8_e8m0fnu),
}


def encode(q: QTensor) -> tuple[str, Iterator[np.ndarray]]:
    """Return the name of the type that holds `q` unchanged, and its blocks, made on demand."""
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
    found = (name for name, own in _TYPES.items() if own.format == q.scheme.format)
    if (name := next(found, None)) is None:
        raise _refusal(q, f"{format_of(q.scheme).name} codes")
    kind, headers = _TYPES[name], _headers(q, name)

    def pieces() -> Iterator[np.ndarray]:
        for rows, codes in _exporting.code_rows(q):
            packed = kind.pack(codes.view(np.uint8).reshape(-1, _GROUP))
            yield np.hstack([headers[rows].reshape(len(packed), -1), packed])

    return name, pieces()


def _headers(q: QTensor, name: str) -> np.ndarray:
    """Return the bytes that precede each block's codes, with a row for each row of `q`."""
    kind, block = _TYPES[name], blocks.per_axis(q.scheme.block, q.shape)
    if (q.offset is not None) != kind.has_minimum:
        raise _refusal(q, f"{format_of(q.scheme).name} codes with offsets")
    if blocks.run_length(q.shape, block) != _GROUP:
        raise _refusal(q, f"blocks of {block}, since {name} has groups of {_GROUP}")
    if q.tensor_scale is not None:
        raise _refusal(q, f"two levels of scale in {name}")
    scale = _exporting.exactly(_exporting.finite("its scale", q.scale), kind.scale_dtype)
    if scale is None:
        dtype = jnp.dtype(kind.scale_dtype)
        raise _refusal(q, f"its {q.scale.dtype} scales, which {name} would round to {dtype}")
    fields = [scale]
    if q.offset is not None:
        offset = _exporting.finite("its offset", q.offset).astype(np.float32)
        with np.errstate(all="ignore"):
            minimum = (-offset * scale).astype(np.float16)
            if not np.array_equal(-minimum.astype(np.float32) / scale, offset):
                raise _refusal(q, f"its offsets, which {name} would round to float16 minimums")
        fields.append(minimum)
    return np.stack(fields, -1).view(np.uint8).reshape(q.size // q.shape[-1], -1)


def _refusal(q: QTensor, fault: str) -> ValueError:
    """The error that names the recipe of about the same size, among those that always fit."""
    fmt = format_of(q.scheme)
    if fmt.name == "float4_e2m1fn":
        recipe = f'"{fmt.name}", group={_GROUP}, scale_dtype="float8_e8m0fnu"'
    else:
        bits = 4 if fmt.bits <= 4 else 5 if fmt.bits == 5 else 8
        recipe = f'"int{bits}", group={_GROUP}, scale_dtype="float16"'
    return _exporting.refusal("GGUF", fault, recipe + ', method="search"' * (fmt.bits <= 5))
