"""Tiles of a matrix on their way into shared memory, copied by all threads of a block together."""

import dataclasses
import math

from jaxquant._backends.gpu.portable.thread import Buffer, Register, Thread, Value, divide

LINE = 128  # The bytes of a cache line, which are also those that shared memory serves at once.
_SECTOR = 32  # The least that the L2 cache sends.
_LONGEST_LOAD = 16


@dataclasses.dataclass(frozen=True)
class Tile:
    """The place in shared memory for `rows` rows of `width` bytes.

    A copy is slow if it spreads a cache line over two lines of shared memory. So rows take whole
    lines, and the pieces of each line are swapped so that a warp reads from different banks.

    Attributes:
        start: where the tile begins within a stage.
        run: the bytes of a row that each of four neighbouring lanes reads.
    """

    start: int
    rows: int
    width: int
    run: int

    @property
    def pitch(self) -> int:
        """The distance between two rows."""
        return self.width if self.width <= _SECTOR else self.width + -self.width % LINE

    @property
    def end(self) -> int:
        """Where the next tile may begin."""
        size = self.rows * self.pitch
        return self.start + size + -size % LINE

    @property
    def load(self) -> int:
        """The widest load that every run is aligned for."""
        return math.gcd(self.run, _LONGEST_LOAD)

    def place(self, row: Register, byte: Register) -> Register:
        """Where a byte of a row lies within a stage. Eight rows on, it is eight pitches later."""
        if self.pitch >= LINE:
            # The banks serve this many rows at once, each of which gets another of their parts.
            turn = row & LINE // (4 * self.load) - 1
            if self.run % (2 * self.load):
                byte = byte ^ turn * 4 * self.load
            elif self.run == 2 * self.load:
                byte = byte ^ turn * self.load
            else:  # Four such runs take two lines, which must differ too.
                byte = byte ^ (2 * turn + (byte // LINE & 1)) * self.load
        return byte + row * self.pitch + self.start

    def read(
        self, thread: Thread, stage: Register, row: Register, run: Register, below: int = 0
    ) -> list[Register]:
        """The words of a run, in the row that lies a multiple of eight rows `below` `row`."""
        places = (self.place(row, run * self.run + i) for i in range(0, self.run, self.load))
        skipped = below * self.pitch
        return [
            word for at in places for word in thread.load_shared(at + stage + skipped, self.load)
        ]

    def fetch(
        self,
        thread: Thread,
        threads: int,
        source: Buffer,
        corner: tuple[Value, Value],
        stage: Value,
        is_whole: tuple[bool, bool],
    ) -> None:
        """Start to copy the tile at the `corner` (row, byte) of `source` to the given stage.

        What lies outside of `source` becomes zeros. `is_whole` says, for rows and for bytes, that
        no tile reaches that far. The source's rows must be multiples of 4 bytes.
        """
        height, row_bytes = source.shape[0], source.shape[1] * source.dtype.itemsize
        size = math.gcd(_LONGEST_LOAD, row_bytes, self.width)
        # Neighbouring threads take a line, or more where the tile has too few rows for them all.
        most = threads // (min(self.pitch, LINE) // size)
        down = math.gcd(1 << (self.rows - 1).bit_length(), most)
        across = threads // down
        row, byte = divide(thread.index, across)
        for skipped in range(0, self.width, across * size):
            column = byte * size + skipped
            at = (corner[0] + row) * row_bytes + corner[1] + column
            in_row = is_whole[1] or corner[1] + column < row_bytes
            in_tile = skipped + across * size <= self.width or column < self.width
            for first in range(0, self.rows, down):
                inside = in_row & (is_whole[0] or row + corner[0] + first < height)
                active = in_tile & (first + down <= self.rows or row < self.rows - first)
                to = self.place(row + first % 8, column) + stage + first // 8 * 8 * self.pitch
                thread.copy(source, at + first * row_bytes, to, size, inside, active)
