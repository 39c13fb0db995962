"""A thread's run of 32 stored codes, as 16 pairs of neighbouring values in 16-bit floats.

No integer is converted. Its bits are masked into the low byte of a float, where they read as a
subnormal, which is linear in them. One multiply-add then scales two codes up and subtracts their
zero, exactly. Small floats are shifted into place likewise, and a codebook is looked up by
permuting bytes.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable.thread import Buffer, Register, Thread, Value, at_most
from jaxquant._core import packing
from jaxquant._core.formats import Format
from jaxquant._tensor.packed_rows import Rows

RUN = packing.SPAN
PAIRS = RUN // 2
_LOADED = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu", "int8", "uint8")
ROUNDER = 1.5 * 2**23  # A float32 near this has no bits for a fraction.


def pair_of(low: float, high: float, dtype: DTypeLike) -> int:
    """The word that holds two constants."""
    return int(np.array([low, high], dtype).view(np.uint32)[0])


def to_float32(thread: Thread, word: Register, dtype: np.dtype) -> Register:
    """The value of a scale or an offset that was loaded into the low bits of `word`."""
    match dtype.name:
        case "float32":
            return thread.as_float(word)
        case "bfloat16":
            return thread.as_float(word << 16)
        case "float16":
            return thread.from_float16(word)
        case "float8_e4m3fn":  # Its bits fit into a float16 that is 256 times too small.
            value = thread.from_float16((word & 0x7F) << 7 | (word & 0x80) << 8) * 256.0
            return thread.select(word & 0x7F != 0x7F, value, np.nan)
        case "float8_e8m0fnu":  # It is an exponent alone, and 255 is NaN.
            return thread.as_float(word << 23 | (word + 1) >> 8)
    # As the last byte of 2 ** 23, an integer counts in ones. Flipping its sign adds 128.
    flip = 128 if dtype == np.int8 else 0
    return thread.as_float(word ^ 0x4B000000 + flip) - (2.0**23 + flip)


def load_float(thread: Thread, source: Buffer, index: Value) -> Register:
    """An element of a buffer of scales or offsets, in float32."""
    size = source.dtype.itemsize
    return to_float32(thread, thread.load(source, index * size, size)[0], source.dtype)


def super_group_of(rows: Rows) -> int | None:
    """The codes that share a factor, if the rows have two levels that `product.Block` can read."""
    size = rows.group * math.prod(rows.levels.ratios) if rows.levels else 0
    return size if rows.group in (16, 32) and size in (128, 256, 512) else None


def parameters_of(rows: Rows, groups_first: bool) -> list[jax.Array]:
    """The scales and any offsets, or the arrays of two levels, in dtypes for `to_float32`."""
    arrays = jax.tree.leaves(rows.levels if super_group_of(rows) else (rows.scale, rows.offset))
    arrays = [a if a.dtype.name in _LOADED else a.astype(jnp.float32) for a in arrays]
    return [array.mT if groups_first else array for array in arrays]


def read_run(load: Callable[[Value, int], list[Register]], at: Value, size: int) -> list[Register]:
    """The words of a run of `size` bytes, by the widest loads that every run is aligned for."""
    piece = math.gcd(size, 16)
    return [word for skipped in range(0, size, piece) for word in load(at + skipped, piece)]


class Decoder:
    """Decodes runs of one format to `dtype`. Make it outside of a loop, as it holds constants.

    Attributes:
        unit: what a value of 1 is decoded to. It is `2 ** headroom` times smaller than it need be,
            so that a sum of activations times codes cannot overflow where the result does not.
    """

    def __init__(self, thread: Thread, fmt: Format, dtype: np.dtype, headroom: int = 0) -> None:
        self.thread, self.format, self.dtype, self.headroom = thread, fmt, dtype, headroom
        self.unit = decoding.unit(fmt, dtype) / 2**headroom
        # Flipping a signed code's top bit makes it unsigned, and half its range too large.
        self.flip = 2 ** (fmt.bits - 1) if fmt.signed else 0
        bias = -self.flip * self.unit
        self.bias = thread.constant(pair_of(bias, bias, dtype))
        self.zero = thread.constant(0)
        entries = np.zeros(8 if len(fmt.table) <= 8 else 16, dtype)
        entries[: len(fmt.table)] = np.array(fmt.table) * self.unit
        # The entries' low bytes and their high bytes, each as two or four words.
        tables = entries.view(np.uint8).reshape(-1, 2).T.copy().view(np.uint32).tolist()
        self.tables = [list(map(thread.constant, table)) for table in tables if fmt.table]

    def decode(self, words: Sequence[Register], biases: Sequence[Register] = ()) -> list[Register]:
        """The pairs of the run in `words`, times `unit`.

        `biases` come from `bias_of`, one for each equal part of the run.
        """
        if self.format.kind == "codebook":
            return self._entries(words)
        if self.format.kind == "float":
            return self._floats(words)
        fields, bits, biases = self._fields(words), self.format.bits, biases or [self.bias]
        top, pairs = 2.0 ** (jnp.finfo(self.dtype).maxexp - 1 - self.headroom), []
        for i, (word, low, high) in enumerate(fields):
            places = 2**low + 2 ** (16 + high)
            codes = self.thread.mask_and_flip(word, (2**bits - 1) * places, self.flip * places)
            factors = pair_of(top / 2**low, top / 2**high, self.dtype)
            bias = biases[i * len(biases) // PAIRS]
            pairs.append(self.thread.multiply_add(codes, factors, bias, self.dtype))
        return pairs

    def bias_of(self, offset: Register) -> Register:
        """The bias with which `decode` subtracts a float32 offset, which must be a code."""
        return self.thread.to_pair((offset + float(self.flip)) * -self.unit, self.dtype)

    def scaled(
        self, words: Sequence[Register], groups: Sequence[Sequence[Register]], whole_offsets: bool
    ) -> list[Register]:
        """The run's values. Each equal part of it has a float32 scale, and perhaps an offset."""
        thread, biases, factors = self.thread, [], []
        for scale, *offset in groups:
            rest = self.zero
            if offset:
                # The nearest code is subtracted exactly, and the remainder after scaling.
                nearest = offset[0]
                if not whole_offsets:
                    nearest = self._nearest_code(nearest)
                    rest = thread.to_pair((nearest - offset[0]) * scale, self.dtype)
                biases.append(self.bias_of(nearest))
            factors.append((thread.to_pair(scale * (1 / self.unit), self.dtype), rest))
        return self._times(self.decode(words, biases), factors)

    def less_minimums(
        self, words: Sequence[Register], groups: Sequence[Sequence[Register]]
    ) -> list[Register]:
        """`scaled`, where each part has a scale and a minimum, which comes off after scaling."""
        thread, biases, factors = self.thread, [], []
        for scale, minimum in groups:
            nearest = self._nearest_code(minimum / scale)
            biases.append(self.bias_of(nearest))
            rest = thread.to_pair(nearest * scale - minimum, self.dtype)
            factors.append((thread.to_pair(scale * (1 / self.unit), self.dtype), rest))
        return self._times(self.decode(words, biases), factors)

    def _times(
        self, pairs: Sequence[Register], factors: Sequence[tuple[Register, Register]]
    ) -> list[Register]:
        """Multiply each equal part of a run by one pair, and add another."""
        return [
            self.thread.multiply_add(pair, *factors[i * len(factors) // PAIRS], self.dtype)
            for i, pair in enumerate(pairs)
        ]

    def _nearest_code(self, value: Register) -> Register:
        low, high = float(self.format.lo), float(self.format.hi)
        clipped = at_most(self.thread, self.thread.select(value > low, value, low), high)
        return clipped + ROUNDER - ROUNDER

    def _fields(self, words: Sequence[Register]) -> list[tuple[Register, int, int]]:
        """For each pair, a word with its codes inside bytes 0 and 2, and their places in those."""
        bits, shifted = self.format.bits, _shifter(words)

        def locate(code: int) -> tuple[tuple[int, int], int, int]:
            # A code that straddles two bytes is taken from a copy of the run that was shifted.
            start = 16 * (code % 8) + 4 * (code // 8) if bits == 4 else bits * code
            lag = next(lag for lag in (0, 4, 2, 6) if (start - lag) % 8 + bits <= 8)
            word, rest = divmod(start - lag, 32)
            return (word, lag), rest // 8, rest % 8

        @functools.cache
        def gather(a: tuple[int, int], a_byte: int, b: tuple[int, int], b_byte: int) -> Register:
            if a == b and (a_byte, b_byte) == (0, 2):
                return shifted(*a)
            return self.thread.permute(shifted(*a), shifted(*b), a_byte | 4 + b_byte << 8)

        located = [(locate(2 * i), locate(2 * i + 1)) for i in range(PAIRS)]
        return [(gather(*a[:2], *b[:2]), a[2], b[2]) for a, b in located]

    def _floats(self, words: Sequence[Register]) -> list[Register]:
        thread, fmt, info = self.thread, self.format, jnp.finfo(self.dtype)
        shift = int(info.nmant) - fmt.mantissa_bits
        magnitude, sign = 0x10001 * (2 ** (fmt.bits - 1) - 1) << shift, 0x80008000
        if fmt.bits == 4:
            pairs = [
                word << shift - place & magnitude | word << 12 - place & (sign)
                for word, place, _ in self._fields(words)
            ]
        else:
            # Each byte is extended by its sign, which is then still at the top after the shift.
            extended = [thread.permute(word, 0, s) for word in words for s in (0x9180, 0xB3A2)]
            pairs = [word << shift & (magnitude | sign) for word in extended]
            # A code that is not finite carries into its sign bit here, and makes the run NaN.
            least = 0x7C if fmt.has_inf else 0x7F
            carries = [(word & 0x01010101 * least) + 0x01010101 * (0x80 - least) for word in words]
            is_finite = functools.reduce(operator.or_, carries) & (0x80808080) == 0
            pairs[0] = thread.select(is_finite, pairs[0], (0x7FFF7FFF))
        factor = 2.0 ** (fmt.min_exponent - info.minexp - self.headroom)
        factors = pair_of(factor, factor, self.dtype)
        return [thread.multiply_add(pair, factors, self.bias, self.dtype) for pair in pairs]

    def _look_up(self, table: Sequence[Register], index: Register, choice: Register) -> Register:
        """Four bytes of a table of 8 or 16. `choice` says which half of 16 each comes from."""
        first = self.thread.permute(table[0], table[1], index)
        if len(table) == 2:
            return first
        return self.thread.permute(first, self.thread.permute(table[2], table[3], index), choice)

    def _entries(self, words: Sequence[Register]) -> list[Register]:
        permute, bits, shifted = self.thread.permute, self.format.bits, _shifter(words)
        pairs: dict[int, Register] = {}
        for i in range(4):
            # Each half of `nibbles` gets the four codes of two pairs.
            if bits == 4:
                nibbles, merges = permute(words[i], 0, 0x3120), (0x6240, 0x7351)
            else:
                nibbles, merges = (
                    _in_nibbles(shifted(*divmod(8 * bits * i, 32)), bits),
                    (0x5140, 0x7362),
                )
            within, upper = nibbles & 0x77777777, nibbles >> 1 & 0x44444444 | 0x32103210
            for half in (0, 1):
                index, choice = (word >> 16 if half else word for word in (within, upper))
                low, high = (self._look_up(table, index, choice) for table in self.tables)
                for j, merge in enumerate(merges, 2 * half):
                    pairs[4 * j + i if bits == 4 else 4 * i + j] = permute(low, high, merge)
        return [pairs[i] for i in range(PAIRS)]


def _shifter(words: Sequence[Register]) -> Callable[[int, int], Register]:
    """The function that gives 32 bits of a run, from a word's index and a bit within that word."""

    @functools.cache
    def shifted(word: int, lag: int) -> Register:
        if not lag:
            return words[word]
        return words[word] >> lag | (words[word + 1] << 32 - lag if word + 1 < len(words) else 0)

    return shifted


def _in_nibbles(word: Register, bits: int) -> Register:
    """The eight codes of fewer than 4 bits that a word begins with, in a nibble each."""
    for codes, repeat in ((4, 1), (2, 0x10001), (1, 0x1010101)):
        mask = (2 ** (codes * bits) - 1) * repeat
        word = word & mask | word << codes * (4 - bits) & mask << 4 * codes
    return word
