"""A thread's program in NumPy, which is how `implementation="interpret"` runs these kernels.

A register is an array with one element for each thread of a block, and blocks run one after
another. A misaligned access raises, and so does one outside of an array. Shared memory reads as NaN
until it is written, and from the start of a copy until the wait for that copy.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant._backends.gpu.portable.thread import WARP, Buffer, Program, Register, Value
from jaxquant._core.types import PyTree

_UNWRITTEN = 0xFF


def launch(
    program: Program,
    name: str,
    result: PyTree,
    blocks: int,
    warps: int,
    shared_bytes: int,
    in_place: bool = False,
) -> Callable[..., PyTree]:
    """`ptx.launch`, for any device."""
    types = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), result)

    def as_buffer(array: np.ndarray) -> Buffer:
        return Buffer(
            np.ascontiguousarray(array).reshape(-1).view(np.uint8), array.shape, array.dtype
        )

    def unwritten(like: jax.ShapeDtypeStruct) -> np.ndarray:
        memory = np.full(like.size * like.dtype.itemsize, _UNWRITTEN, np.uint8)
        return memory.view(like.dtype).reshape(like.shape)

    def on_host(given: PyTree, *inputs: PyTree) -> PyTree:
        outputs = jax.tree.map(np.array, given) if in_place else jax.tree.map(unwritten, types)
        buffers = jax.tree.map(as_buffer, (*inputs, outputs))
        with np.errstate(all="ignore"):
            for block in range(blocks):
                program(_EmulatedThread(block, warps, shared_bytes), *buffers)
        return outputs

    def run(*inputs: PyTree) -> PyTree:
        given = result if in_place else None
        return jax.pure_callback(on_host, types, given, *inputs, vmap_method="sequential")

    return jax.named_call(run, name=name)


class _EmulatedThread:
    """The `Thread` that stands for all threads of a block at once."""

    def __init__(self, block: int, warps: int, shared_bytes: int) -> None:
        self.index = np.arange(warps * WARP, dtype=np.uint32)
        self.block = self.constant(block)
        self._shared = np.full(shared_bytes, _UNWRITTEN, np.uint8)
        # The places and the bytes of the copies that have not landed, by batch.
        self._batches: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]

    def loop[State](
        self, count: Value, body: Callable[[Register, State], State], state: State
    ) -> State:
        for i in range(np.unique(count).item()):
            state = body(self.constant(i), state)
        return state

    def when(self, condition: Register, body: Callable[[], None]) -> None:
        if np.unique(condition).item():
            body()

    def select(self, condition: Register, a: Register, b: Value) -> Register:
        return np.where(condition, a, b)

    def as_float(self, word: Register) -> Register:
        return word.view(np.float32)

    def as_word(self, value: Register) -> Register:
        return value.view(np.uint32)

    def quotient(self, a: Register, b: Value) -> Register:
        return a / b

    def exp2(self, value: Register) -> Register:
        return np.exp2(value)

    def shuffle(self, value: Register, lane: Register) -> Register:
        return value[self.index // WARP * WARP + lane]

    def constant(self, value: Value) -> Register:
        return np.full(self.index.shape, value, np.uint32)

    def entry(self, stack: Buffer, index: Register) -> Buffer:
        memory = stack.memory.reshape(stack.shape[0], -1)[np.unique(index).item()]
        return Buffer(memory, stack.shape[1:], stack.dtype)

    def permute(self, a: Value, b: Value, selector: Value) -> Register:
        nibbles = self.constant(selector)[:, None] >> np.uint32([0, 4, 8, 12])
        chosen = np.take_along_axis(_bytes([self.constant(a), self.constant(b)]), nibbles & 7, 1)
        return _words(np.where(nibbles & 8, (chosen >> 7) * 255, chosen))[0]

    def mask_and_flip(self, word: Register, mask: int, flip: int) -> Register:
        return word & mask ^ flip

    def _halves(self, pair: Value, dtype: DTypeLike) -> np.ndarray:
        """The two values of each thread's pair, exactly, even if the CPU flushes subnormals."""
        info, bits = jax.numpy.finfo(dtype), self.constant(pair).view(np.uint16)
        steps = (bits & 0x7FFF) * np.where(bits >> 15, -1.0, 1.0)
        subnormal = steps * float(info.smallest_normal) * float(info.eps)
        values = np.where(abs(steps) < 2**info.nmant, subnormal, bits.view(dtype).astype(float))
        return values.reshape(-1, 2)

    def multiply_add(self, a: Value, b: Value, c: Value, dtype: DTypeLike) -> Register:
        exact = self._halves(a, dtype) * self._halves(b, dtype) + self._halves(c, dtype)
        return exact.astype(dtype).view(np.uint32)[:, 0]

    def to_pair(self, value: Register, dtype: DTypeLike, high: Register = None) -> Register:
        halves = np.stack([value, value if high is None else high], 1)
        return halves.astype(dtype).view(np.uint32)[:, 0]

    def from_float16(self, word: Register) -> Register:
        return self._halves(word, np.float16)[:, 0].astype(np.float32)

    def mma(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register], dtype: DTypeLike
    ) -> list[Register]:
        left, right = (np.array([self._halves(pair, dtype) for pair in side]) for side in (a, b))
        return list((np.array(sums) + _tile_products(left, right)).astype(np.float32))

    def mma_of_bytes(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register]
    ) -> list[Register]:
        left, right = (np.array([_bytes([self.constant(w)]) for w in side]) for side in (a, b))
        products = _tile_products(left.astype(int), right.view(np.int8))
        return list((np.array(sums) + products).astype(np.uint32))

    def _places(self, at: Value, size: int, active: Value = True) -> np.ndarray:
        """The index of each byte that the active threads access."""
        starts = self.constant(at)[self.constant(active) != 0]
        if (starts % size).any():
            raise IndexError(f"A kernel accessed {size} bytes at an address that is not aligned.")
        return starts[:, None] + np.arange(size)

    def load(self, source: Buffer, at: Value, size: int) -> list[Register]:
        return _words(source.memory[self._places(at, size)])

    def store(
        self, target: Buffer, at: Value, size: int, words: Sequence[Register], active: Value
    ) -> None:
        data = _bytes(words)[self.constant(active) != 0, :size]
        target.memory[self._places(at, size, active)] = data

    def load_shared(self, at: Value, size: int) -> list[Register]:
        return _words(self._shared[self._places(at, size)])

    def store_shared(self, at: Value, words: Sequence[Register]) -> None:
        self._shared[self._places(at, 4 * len(words))] = _bytes(words)

    def copy(
        self, source: Buffer, at: Value, to: Value, size: int, inside: Value, active: Value
    ) -> None:
        data = np.zeros((len(self.index), size), np.uint8)
        reads = self.constant(inside) & self.constant(active)
        data[reads != 0] = source.memory[self._places(at, size, reads)]
        places = self._places(to, size, active)
        self._shared[places] = _UNWRITTEN
        self._batches[-1].append((places, data[self.constant(active) != 0]))

    def end_batch(self) -> None:
        self._batches.append([])

    def meet(self, unfinished: int | None = None) -> None:
        while unfinished is not None and len(self._batches) > unfinished + 1:
            for places, data in self._batches.pop(0):
                self._shared[places] = data


def _tile_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The four sums of each thread, from operands of shape (registers, threads, elements)."""
    length = 4 * a.shape[-1]
    a, b = a.reshape(2, 2, -1, 8, length), b.reshape(2, -1, 8, length)
    # The axes are a lane's register, the half of the rows, the warp, the row or column, and K.
    y = np.einsum("phwrk,pwck->hwrc", a, b)
    return y.reshape(2, -1, 2).transpose(0, 2, 1).reshape(4, -1)


def _bytes(words: Sequence[Register]) -> np.ndarray:
    """Each thread's words as one row of bytes."""
    return np.stack([word.view(np.uint32) for word in words], 1).view(np.uint8)


def _words(data: np.ndarray) -> list[Register]:
    """The inverse of `_bytes`. A last word that is not full is filled with zeros."""
    padded = np.pad(data, ((0, 0), (0, -data.shape[1] % 4))) if data.shape[1] % 4 else data
    return list(padded.view(np.uint32).T.copy())
