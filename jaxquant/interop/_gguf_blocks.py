"""GGUF's block types. Each function takes one block's bytes in each row.

It returns the codes, the scales and any offsets, again with a row for each block. The K types have
256 codes, in groups whose small integer scales share a float16 factor. That product needs float32.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxquant._scheme import Scheme
from jaxquant.interop._building import centered

type Decoded = tuple[np.ndarray, ...]

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _planes(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Of each `run` bytes: the lowest `bits` of every byte, then the next `bits`, and so on."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    planes = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, 1).reshape(len(data), -1)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _times(factor: np.ndarray, integers: np.ndarray) -> np.ndarray:
    return factor.astype(np.float32) * integers


def _affine(codes: np.ndarray, scale: np.ndarray, minimum: np.ndarray) -> Decoded:
    """`scale * code + minimum` as `scale * (code - offset)`."""
    flat = scale == 0
    codes.reshape(*scale.shape, -1)[flat] = 0
    scale = np.where(flat, 1, scale)
    return codes, scale, -minimum.astype(np.float32) / scale


def _five_bits(data: np.ndarray) -> np.ndarray:
    top = np.unpackbits(data[:, :4], axis=1, bitorder="little")
    return _planes(data[:, 4:], 4, 16) | top << 4


def _q4_0(b: np.ndarray) -> Decoded:
    return centered(_planes(b[:, 2:], 4, 16), 4), _half(b, 0)


def _q4_1(b: np.ndarray) -> Decoded:
    return _affine(_planes(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: np.ndarray) -> Decoded:
    return centered(_five_bits(b[:, 2:]), 5), _half(b, 0)


def _q5_1(b: np.ndarray) -> Decoded:
    return _affine(_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))


def _q8_0(b: np.ndarray) -> Decoded:
    return b[:, 2:].view(np.int8), _half(b, 0)


def _q2_k(b: np.ndarray) -> Decoded:
    scale, minimum = _times(_half(b, 80), b[:, :16] & 15), _times(-_half(b, 82), b[:, :16] >> 4)
    return _affine(_planes(b[:, 16:80], 2, 32), scale, minimum)


def _q3_k(b: np.ndarray) -> Decoded:
    codes = _planes(b[:, 32:96], 2, 32) | _planes(b[:, :32], 1, 32) << 2
    steps = _planes(b[:, 96:104], 4, 8) | _planes(b[:, 104:108], 2, 4) << 4
    return centered(codes, 3), _times(_half(b, 108), centered(steps, 6))


def _q4_k(b: np.ndarray, fifth_bit: bool = False) -> Decoded:
    codes = _planes(b[:, -128:], 4, 32)
    if fifth_bit:
        codes |= _planes(b[:, 16:48], 1, 32) << 4
    # Four scales and four minimums of 6 bits have a byte each. The other eight have their top two
    # bits in what those bytes leave, and their low four in the next four bytes.
    first = b[:, 4:12] & 63
    last = _planes(b[:, 12:16], 4, 4) | b[:, 4:12] >> 6 << 4
    scale = _times(_half(b, 0), np.hstack([first[:, :4], last[:, :4]]))
    return _affine(codes, scale, _times(-_half(b, 2), np.hstack([first[:, 4:], last[:, 4:]])))


def _q6_k(b: np.ndarray) -> Decoded:
    codes = _planes(b[:, :128], 4, 64) | _planes(b[:, 128:192], 2, 32) << 4
    return centered(codes, 6), _times(_half(b, 208), b[:, 192:208].view(np.int8))


def _iq4_nl(b: np.ndarray) -> Decoded:
    return _planes(b[:, 2:], 4, 16), _half(b, 0)


def _iq4_xs(b: np.ndarray) -> Decoded:
    steps = _planes(b[:, 4:8], 4, 1) | _planes(b[:, 2:4], 2, 1) << 4
    return _planes(b[:, 8:], 4, 16), _times(_half(b, 0), centered(steps, 6))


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
}
