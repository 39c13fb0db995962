"""One thread's view of the keys or the values: copying their codes, and decoding them."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxquant._backends.gpu.portable import codes
from jaxquant._backends.gpu.portable.attention.planning import KEYS, Codes
from jaxquant._backends.gpu.portable.thread import WARP, Buffer, Register, Thread, at_most, divide
from jaxquant._backends.gpu.portable.tiles import Tile

BFLOAT16 = np.dtype(jnp.bfloat16)
# The selectors that zip two words, for each width of code, so that pairs span two tokens.
_ZIPS = {8: (0x5140, 0x7362), 4: (0x5410, 0x7632)}

# For the scales and any offsets, the registers in which a warp holds those of its step.
type Parameters = list[list[Register]]


class Reader:
    """Reads one head of one sequence, up to the token `end`.

    `arrays` are the codes (batch, tokens, heads, bytes), the scales (batch, tokens, heads, groups),
    and any offsets.
    """

    def __init__(
        self,
        thread: Thread,
        kind: Codes,
        tile: Tile,
        arrays: Sequence[Buffer],
        sequence: Register,
        head: Register,
        end: Register,
    ) -> None:
        self.thread, self.kind, self.tile, self.head, self.end = thread, kind, tile, head, end
        packed, *self.parameters = (thread.entry(array, sequence) for array in arrays)
        _, self.heads, self.groups = self.parameters[0].shape
        self.packed = dataclasses.replace(packed, shape=(end, self.heads * tile.width))
        warp, self.lane = divide(thread.index, WARP)
        self.first_row = KEYS * warp
        self.decoder = codes.Decoder(thread, kind.format, BFLOAT16)

    def fetch(self, first: Register, stage: Register) -> None:
        """Start to copy the tokens of a step. Those from `end` on become zeros."""
        threads, corner = self.tile.rows // KEYS * WARP, (first, self.head * self.tile.width)
        self.tile.fetch(self.thread, threads, self.packed, corner, stage, (False, True))

    def load_parameters(self, first: Register) -> Parameters:
        """Start to load a step's parameters. Each half of a warp takes a group of each token."""
        thread, (half, token) = self.thread, divide(self.lane, KEYS)
        token = first + self.first_row + token
        row = thread.select(token < self.end, token, 0) * self.heads + self.head
        groups = [at_most(thread, half + i, self.groups - 1) for i in range(0, self.groups, 2)]
        return [
            [
                thread.load(array, (row * self.groups + group) * size, size)[0]
                for group in groups
                for size in [array.dtype.itemsize]
            ]
            for array in self.parameters
        ]

    def as_floats(self, loaded: Parameters) -> Parameters:
        pairs = zip(loaded, self.parameters, strict=True)
        return [[codes.to_float32(self.thread, w, a.dtype) for w in words] for words, a in pairs]

    def scale(self, parameters: Parameters, token: Register, group: int) -> Register:
        """The scale of a group of one of this warp's tokens."""
        return self._of_token(parameters[0], token, group)

    def _of_token(self, values: Sequence[Register], token: Register, group: int) -> Register:
        return self.thread.shuffle(values[group // 2], token + group % 2 * KEYS)

    def _biases(self, parameters: Parameters, token: Register, group: int) -> list[Register]:
        """The bias with which the decoder subtracts that group's offset, if it has one."""
        return [self.decoder.bias_of(self._of_token(p, token, group)) for p in parameters[1:]]

    def _decode(self, words: Sequence[Register], biases: Sequence[Register]) -> list[Register]:
        """The pairs of each of `words` in turn, which need not fill the decoder's runs."""
        count, pairs = self.kind.format.bits, []
        per_word = codes.PAIRS // count
        for first in range(0, len(words), count):
            own = list(words[first : first + count])
            run = self.decoder.decode(own * (count // len(own)), biases)
            for i in range(len(own)):
                pairs += run[i::count] if count == 4 else run[i * per_word : (i + 1) * per_word]
        return pairs

    def key_pairs(
        self, stage: Register, parameters: Parameters, below: int, group: int
    ) -> list[Register]:
        """A quarter of a group's codes, of the token that lies `below` that of this lane's quad."""
        quad, place_in_quad = divide(self.lane, 4)
        row, run = self.first_row + quad, 4 * group + place_in_quad
        words = self.tile.read(self.thread, stage, row, run, below)
        return self._decode(words, self._biases(parameters, quad + below, group))

    def key_elements(self, group: int) -> list[int]:
        """Where in a head each of the first lane's `key_pairs` begins."""
        kind, first = self.kind, group * self.kind.group_bytes
        in_word = [(0, 0), (2, 0)] if kind.format.bits == 8 else [(0, code) for code in range(4)]
        words = range(first, first + self.tile.run, 4)
        return [kind.element(word + byte, code) for word in words for byte, code in in_word]

    def value_pairs(
        self, stage: Register, parameters: Parameters, token: Register, group: int
    ) -> list[Register]:
        """An eighth of a group's elements, each as the pair of `token`'s code and the next's."""
        thread, tile = self.thread, self.tile
        bytes_ = [
            (8 * group + self.lane // 4) * tile.run + i for i in range(0, tile.run, tile.load)
        ]

        def read(row: Register) -> list[Register]:
            places = (tile.place(self.first_row + row, byte) + stage for byte in bytes_)
            return [word for at in places for word in thread.load_shared(at, tile.load)]

        selectors = _ZIPS[self.kind.format.bits][: tile.run // 2]
        both = zip(read(token), read(token + 1), strict=True)
        words = [thread.permute(a, b, selector) for a, b in both for selector in selectors]
        biases = zip(*(self._biases(parameters, token + i, group) for i in (0, 1)), strict=True)
        return self._decode(words, [thread.permute(a, b, 0x5410) for a, b in biases])

    def value_element(self, pair: Register) -> Register:
        """The place in a head of one of this lane's `value_pairs`, counted over all groups."""
        kind = self.kind
        group, within = divide(pair, kind.group // 8)
        half, code = divide(within, 16 // kind.format.bits)
        return kind.element((8 * group + self.lane // 4) * self.tile.run + 2 * half, code)
