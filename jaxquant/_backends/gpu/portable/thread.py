"""The instructions of one GPU thread, for kernels that are written as one thread's program.

`ptx.py` turns such a program into a Pallas kernel, and `emulation.py` runs it in NumPy.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jax.typing import DTypeLike

from jaxquant._core.types import Shape

WARP = 32
ADDRESSABLE = 2**32  # An address within a buffer is a uint32, so a buffer has fewer bytes.

# A uint32, a float32 or a truth value, of which each thread has its own. Python's arithmetic,
# bitwise and comparison operators work on it. Its class is up to the `Thread`, and `+=` and
# its like may change it in place.
type Register = Any
# An operand may also be a constant.
type Value = Register | int | float


@dataclasses.dataclass(frozen=True)
class Buffer[Memory]:
    """An array in global memory, which instructions address in bytes."""

    memory: Memory
    shape: Shape
    dtype: np.dtype


class Thread(Protocol):
    """What a kernel's program can do. A *pair* is two 16-bit floats in a uint32, low half first.

    Attributes:
        index: the thread's place in its block.
        block: the block's place in the grid.
    """

    index: Register
    block: Register

    def loop[State](
        self, count: Value, body: Callable[[Register, State], State], state: State
    ) -> State:
        """As `lax.fori_loop` from 0, on a pytree of registers. The block must agree on `count`."""

    def when(self, condition: Register, body: Callable[[], None]) -> None:
        """Run `body` if `condition` holds, on which the whole block must agree."""

    def select(self, condition: Register, a: Register, b: Value) -> Register:
        """`a` if `condition` holds, and else `b`."""

    def as_float(self, word: Register) -> Register:
        """The float32 that has the bits of `word`."""

    def as_word(self, value: Register) -> Register:
        """The inverse of `as_float`."""

    def quotient(self, a: Register, b: Value) -> Register:
        """`a / b` for float32, as IEEE 754 rounds it. The operator multiplies by a reciprocal."""

    def exp2(self, value: Register) -> Register:
        """Two to the power of a float32, to 22 bits, with zero for a subnormal result."""

    def shuffle(self, value: Register, lane: Register) -> Register:
        """The float32 `value` of another lane of this warp. All lanes must ask together."""

    def constant(self, value: int) -> Register:
        """A uint32 that stays in a register, where a literal would be loaded for each use."""

    def entry(self, stack: Buffer, index: Register) -> Buffer:
        """One entry along the first axis of a buffer. The whole block must give the same index."""

    def permute(self, a: Value, b: Value, selector: Value) -> Register:
        """The four of the eight bytes of `a` and `b` that the selector's low nibbles name.

        A nibble with its top bit set gives eight copies of its byte's sign.
        """

    def mask_and_flip(self, word: Register, mask: int, flip: int) -> Register:
        """`word & mask ^ flip`, in one instruction."""

    def multiply_add(self, a: Value, b: Value, c: Value, dtype: DTypeLike) -> Register:
        """`a * b + c` for pairs, rounded once, and with subnormals kept."""

    def to_pair(self, value: Register, dtype: DTypeLike, high: Register = None) -> Register:
        """A float32, rounded into both halves of a pair, unless `high` is given for the second."""

    def from_float16(self, word: Register) -> Register:
        """The float16 in the low half of a word, as a float32."""

    def mma(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register], dtype: DTypeLike
    ) -> list[Register]:
        """A warp's `sums + a @ b`, for a of (16, 16) and b of (16, 8), on the tensor core.

        Lane `4 * g + t` gives four pairs of `a`, from rows g, g + 8, g and g + 8, and two pairs of
        `b`, from column g. The first two of `a` meet the first of `b` in the lanes with the same t.
        The lane holds the sums of columns 2 * t and 2 * t + 1, for row g and then for row g + 8.
        """

    def mma_of_bytes(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register]
    ) -> list[Register]:
        """`mma` with four uint8 of `a`, or four int8 of `b`, for each pair. The sums are words."""

    def load(self, source: Buffer, at: Value, size: int) -> list[Register]:
        """The words that hold `size` bytes. `size` is a power of two up to 16, and divides `at`."""

    def store(
        self, target: Buffer, at: Value, size: int, words: Sequence[Register], active: Value
    ) -> None:
        """Write `size` bytes, if this thread is `active`."""

    def load_shared(self, at: Value, size: int) -> list[Register]:
        """`load` from the block's shared memory."""

    def store_shared(self, at: Value, words: Sequence[Register]) -> None:
        """Write one, two or four words to shared memory."""

    def copy(
        self, source: Buffer, at: Value, to: Value, size: int, inside: Value, active: Value
    ) -> None:
        """If `active`, start to copy 4, 8 or 16 bytes to shared memory: zeros, unless `inside`."""

    def end_batch(self) -> None:
        """Make the copies that were started since the last call a batch."""

    def meet(self, unfinished: int | None = None) -> None:
        """Wait for the whole block, and for all but its latest `unfinished` batches of copies."""


# A program takes the thread, then Buffers in place of the input arrays, and last of the results.
type Program = Callable[..., None]


def at_most(thread: Thread, value: Register, limit: Value) -> Register:
    return thread.select(value < limit, value, limit)


def at_least(thread: Thread, value: Register, limit: Value) -> Register:
    return thread.select(value > limit, value, limit)


def divide(value: Register, divisor: int) -> tuple[Register, Register]:
    """`divmod` for a register."""
    return value // divisor, value % divisor
