"""The bytes of GGUF's block types. Each function is the inverse of one in `block_types`.

It takes the bytes of the codes, and then those of the scales and any minimums, or of the arrays of
`Levels`, with a row for each block. It returns the block's fields in order.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

type Fields = Sequence[np.ndarray]


def _planes(fields: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Fill each `run` bytes, first the lowest `bits` of every byte, then the next, and so on."""
    planes = fields.reshape(-1, 8 // bits, run) & 2**bits - 1
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(planes << shifts, 1).reshape(len(fields), -1)


def _four_bits(codes: np.ndarray, *scales: np.ndarray) -> Fields:
    return *scales, _planes(codes, 4, 16)


def _five_bits(codes: np.ndarray, *scales: np.ndarray) -> Fields:
    return *scales, np.packbits(codes & 16, axis=1, bitorder="little"), _planes(codes, 4, 16)


def _q2_k(codes: np.ndarray, steps: np.ndarray, *factors: np.ndarray) -> Fields:
    return steps, _planes(codes, 2, 32), *factors


def _q3_k(codes: np.ndarray, steps: np.ndarray, factor: np.ndarray) -> Fields:
    codes, steps = codes + 4, steps + 32
    of_steps = _planes(steps, 4, 8), _planes(steps >> 4, 2, 4)
    return _planes(codes >> 2, 1, 32), _planes(codes, 2, 32), *of_steps, factor


def _q4_k(
    codes: np.ndarray,
    scales: np.ndarray,
    minimums: np.ndarray,
    *factors: np.ndarray,
    fifth_bit: bool = False,
) -> Fields:
    first, last = (np.hstack([scales[:, half], minimums[:, half]]) for half in np.s_[:4, 4:])
    top = [_planes(codes >> 4, 1, 32)] if fifth_bit else []
    return *factors, first | last >> 4 << 6, _planes(last, 4, 4), *top, _planes(codes, 4, 32)


def _q6_k(codes: np.ndarray, steps: np.ndarray, factor: np.ndarray) -> Fields:
    return _planes(codes + 32, 4, 64), _planes(codes + 32 >> 4, 2, 32), steps, factor


def _iq4_xs(codes: np.ndarray, steps: np.ndarray, factor: np.ndarray) -> Fields:
    return factor, _planes(steps + 32 >> 4, 2, 1), _planes(steps + 32, 4, 1), _planes(codes, 4, 16)


def _trits(digits: np.ndarray, run: int) -> np.ndarray:
    """Fill `run` bytes with first digits in base 3, then the next. A byte is a fraction of 256."""
    places = digits.reshape(len(digits), -1, run).astype(np.int32)
    numbers = (places * 3 ** np.arange(4, -1, -1)[: places.shape[1], None]).sum(1)
    return (-(-numbers * 256 // 243)).astype(np.uint8)


def _tq1_0(codes: np.ndarray, scale: np.ndarray) -> Fields:
    return *map(_trits, np.split(codes + 1, [160, 240], axis=1), (32, 16, 4)), scale


# Where two types have one scheme, the first is the default.
ONE_LEVEL: dict[str, Callable[..., Fields]] = {
    "Q4_0": lambda codes, scale: _four_bits(codes + 8, scale),
    "Q4_1": _four_bits,
    "Q5_0": lambda codes, scale: _five_bits(codes + 16, scale),
    "Q5_1": _five_bits,
    "Q8_0": lambda codes, scale: (scale, codes),
    "IQ4_NL": _four_bits,
    "MXFP4": _four_bits,
    "NVFP4": lambda codes, scales: (scales, _planes(codes, 4, 8)),
    "TQ2_0": lambda codes, scale: (_planes(codes + 1, 2, 32), scale),
    "TQ1_0": _tq1_0,
}
TWO_LEVELS: dict[str, Callable[..., Fields]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": functools.partial(_q4_k, fifth_bit=True),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
