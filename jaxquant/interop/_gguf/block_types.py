"""GGUF's block types. Each function takes one block's bytes in each row.

It returns the codes, the scales and any offsets, again with a row for each block. The K types and
IQ4_XS have 256 codes, in groups whose small integer scales share a float16 factor. For those, the
codes are followed by the arrays of `Levels`.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxquant._core.scheme import Scheme
from jaxquant.interop._building import signed_codes

type Decoded = tuple[np.ndarray, ...]

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _planes(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split each `run` bytes into the lowest `bits` of every byte, then the next, and so on."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    planes = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, 1).reshape(len(data), -1)


def _float16(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _affine(codes: np.ndarray, scale: np.ndarray, minimum: np.ndarray) -> Decoded:
    """Rewrite `scale * code + minimum` as `scale * (code - offset)`."""
    flat = scale == 0
    codes.reshape(*scale.shape, -1)[flat] = 0
    scale = np.where(flat, 1, scale)
    return codes, scale, -minimum.astype(np.float32) / scale


def _five_bits(data: np.ndarray) -> np.ndarray:
    top = np.unpackbits(data[:, :4], axis=1, bitorder="little")
    return _planes(data[:, 4:], 4, 16) | top << 4


def _q4_0(blocks: np.ndarray) -> Decoded:
    return signed_codes(_planes(blocks[:, 2:], 4, 16), 4), _float16(blocks, 0)


def _q4_1(blocks: np.ndarray) -> Decoded:
    return _affine(_planes(blocks[:, 4:], 4, 16), _float16(blocks, 0), _float16(blocks, 2))


def _q5_0(blocks: np.ndarray) -> Decoded:
    return signed_codes(_five_bits(blocks[:, 2:]), 5), _float16(blocks, 0)


def _q5_1(blocks: np.ndarray) -> Decoded:
    return _affine(_five_bits(blocks[:, 4:]), _float16(blocks, 0), _float16(blocks, 2))


def _q8_0(blocks: np.ndarray) -> Decoded:
    return blocks[:, 2:].view(np.int8), _float16(blocks, 0)


def _q2_k(blocks: np.ndarray) -> Decoded:
    codes = _planes(blocks[:, 16:80], 2, 32)
    return codes, blocks[:, :16], _float16(blocks, 80), _float16(blocks, 82)


def _q3_k(blocks: np.ndarray) -> Decoded:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    steps = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    return signed_codes(codes, 3), signed_codes(steps, 6), _float16(blocks, 108)


def _q4_k(blocks: np.ndarray, fifth_bit: bool = False) -> Decoded:
    codes = _planes(blocks[:, -128:], 4, 32)
    if fifth_bit:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    # Four scales and four minimums of 6 bits have a byte each. The other eight have their top two
    # bits in what those bytes leave, and their low four in the next four bytes.
    first = blocks[:, 4:12] & 63
    last = _planes(blocks[:, 12:16], 4, 4) | blocks[:, 4:12] >> 6 << 4
    scales, minimums = (np.hstack([first[:, half], last[:, half]]) for half in np.s_[:4, 4:])
    return codes, scales, minimums, _float16(blocks, 0), _float16(blocks, 2)


def _q6_k(blocks: np.ndarray) -> Decoded:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return signed_codes(codes, 6), blocks[:, 192:208].view(np.int8), _float16(blocks, 208)


def _iq4_nl(blocks: np.ndarray) -> Decoded:
    return _planes(blocks[:, 2:], 4, 16), _float16(blocks, 0)


def _iq4_xs(blocks: np.ndarray) -> Decoded:
    steps = _planes(blocks[:, 4:8], 4, 1) | _planes(blocks[:, 2:4], 2, 1) << 4
    return _planes(blocks[:, 8:], 4, 16), signed_codes(steps, 6), _float16(blocks, 0)


def _mxfp4(blocks: np.ndarray) -> Decoded:
    return _planes(blocks[:, 1:], 4, 16), blocks[:, :1].view(jnp.float8_e8m0fnu)


def _nvfp4(blocks: np.ndarray) -> Decoded:
    # llama.cpp ignores a scale's sign, and reads the bits of NaN as zero.
    scale = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F)
    return _planes(blocks[:, 4:], 4, 8), scale.view(jnp.float8_e4m3fn)


def _trits(data: np.ndarray, count: int) -> np.ndarray:
    """Read each byte as a fraction of 256. Give all first digits in base 3, then the next."""
    shifted = [data * np.uint8(3**place) for place in range(count)]  # Earlier digits overflow.
    return (np.hstack(shifted).astype(np.uint16) * 3 >> 8).astype(np.int8)


def _tq1_0(blocks: np.ndarray) -> Decoded:
    runs = _trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)
    return np.hstack(runs) - 1, _float16(blocks, 52)


def _tq2_0(blocks: np.ndarray) -> Decoded:
    fields = _planes(blocks[:, :64], 2, 32)
    if (fields == 3).any():
        raise ValueError("it has the code 2, and TQ2_0 has only -1, 0 and 1: the file is damaged.")
    return fields.view(np.int8) - 1, _float16(blocks, 64)


QUANTIZED: dict[str, tuple[Scheme, Callable[[np.ndarray], Decoded]]] = {
    "Q4_0": (Scheme("int4", (32,)), _q4_0),
    "Q4_1": (Scheme("uint4", (32,)), _q4_1),
    "Q5_0": (Scheme("int5", (32,)), _q5_0),
    "Q5_1": (Scheme("uint5", (32,)), _q5_1),
    "Q8_0": (Scheme("int8", (32,)), _q8_0),
    "Q2_K": (Scheme("uint2", (16,)), _q2_k),
    "Q3_K": (Scheme("int3", (16,)), _q3_k),
    "Q4_K": (Scheme("uint4", (32,)), _q4_k),
    "Q5_K": (Scheme("uint5", (32,)), functools.partial(_q4_k, fifth_bit=True)),
    "Q6_K": (Scheme("int6", (16,)), _q6_k),
    # llama.cpp falls back on IQ4_NL in a Q2_K or Q3_K file, for rows that 256 does not divide.
    "IQ4_NL": (Scheme(_NONLINEAR, (32,)), _iq4_nl),
    "IQ4_XS": (Scheme(_NONLINEAR, (32,)), _iq4_xs),
    "MXFP4": (Scheme("float4_e2m1fn", (32,)), _mxfp4),
    "NVFP4": (Scheme("float4_e2m1fn", (16,)), _nvfp4),
    "TQ1_0": (Scheme("int2", (256,), narrow=True), _tq1_0),
    "TQ2_0": (Scheme("int2", (256,), narrow=True), _tq2_0),
}

# What the other types are, for the error that refuses them.
REFUSED = {
    **dict.fromkeys(
        ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
        "in which one code picks several weights from a table of vectors",
    ),
    **dict.fromkeys(("Q8_1", "Q8_K"), "which llama.cpp uses for activations"),
    "Q1_0": "which keeps only the sign of each weight",
}
