"""A thread's program as a Pallas Mosaic GPU kernel, with its instructions in PTX.

A register is a Mosaic array of shape (), which is one value in each thread.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from jaxquant._backends.gpu.mosaic import launching
from jaxquant._backends.gpu.portable.thread import Buffer, Program, Register, Value
from jaxquant._core.types import PyTree

# JAX 0.12 has to be told that a kernel does not write to an input, and JAX 0.11 cannot be.
_INPUT = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
_NAMES = {"bfloat16": "bf16", "float16": "f16"}
_WIDTHS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def launch(
    program: Program,
    name: str,
    result: PyTree,
    blocks: int,
    warps: int,
    shared_bytes: int,
    in_place: bool = False,
) -> Callable[..., PyTree]:
    """The function from input arrays to `result` that runs `program` in each thread of a grid.

    `result` is a pytree of shapes and dtypes. With `in_place` it holds arrays, which the program
    writes into.
    """
    outputs, structure = jax.tree.flatten(result)

    def body(*refs: PyTree, shared: PyTree) -> None:
        first = len(refs) - len(outputs)
        refs = *refs[:first], jax.tree.unflatten(structure, refs[first:])
        leaves, tree = jax.tree.flatten(refs, lambda node: hasattr(node, "shape"))
        types = [(ref.shape, ref.dtype) for ref in leaves]
        written = [plgpu.RefType()] * len(outputs)
        kinds = plgpu.RefType(), *[_INPUT] * (len(leaves) - len(outputs)), *written

        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()), *kinds))
        def run(
            _: mgpu.LaunchContext, block: Register, shared: ir.Value, *memories: ir.Value
        ) -> None:
            pairs = zip(memories, types, strict=True)
            buffers = [Buffer(_pointer(memory, 64), *described) for memory, described in pairs]
            program(
                _PtxThread(block.registers.item(), _pointer(shared, 32)),
                *jax.tree.unflatten(tree, buffers),
            )

        run(lax.axis_index("block"), shared, *leaves)

    kernel = launching.kernel(
        body,
        name,
        interpret=False,
        out_type=[] if in_place else outputs,
        scratch_types={"shared": plgpu.SMEM((shared_bytes,), jnp.uint8)},
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warps // 4,
        thread_name="warpgroup",
    )

    def call(*inputs: PyTree) -> PyTree:
        if not in_place:
            return jax.tree.unflatten(structure, kernel(*inputs))

        def write(refs: Sequence[PyTree]) -> None:
            kernel(*inputs, *refs)

        # Unlike `jax.new_ref`, this leaves no effect for the program around it to handle.
        return jax.tree.unflatten(structure, pl.run_state(write)(outputs))

    return call


class _PtxThread:
    """The `Thread` that emits instructions into the kernel that is being lowered."""

    def __init__(self, block: ir.Value, shared: ir.Value) -> None:
        self.index, self.block = _register(mgpu.thread_idx()), _register(block)
        self._shared = _register(shared)
        # The assembler cannot see that this is 1.
        [self._one] = _ptx("mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;", "r")

    def loop[State](
        self, count: Value, body: Callable[[Register, State], State], state: State
    ) -> State:
        leaves, tree = jax.tree.flatten(state)

        @mgpu.fori(_operand(count), leaves)
        def run(i: ir.Value, leaves: list[Register]) -> list[Register]:
            return jax.tree.leaves(body(_register(i), jax.tree.unflatten(tree, leaves)))

        return jax.tree.unflatten(tree, run.results)

    def when(self, condition: Register, body: Callable[[], None]) -> None:
        with mgpu.when(condition.registers.item()):
            body()

    def select(self, condition: Register, a: Register, b: Value) -> Register:
        return _register(arith.select(condition.registers.item(), _operand(a), _operand(b)))

    def as_float(self, word: Register) -> Register:
        return _register(arith.bitcast(ir.F32Type.get(), _operand(word)))

    def as_word(self, value: Register) -> Register:
        return _register(arith.bitcast(_integer(32), _operand(value)))

    def quotient(self, a: Register, b: Value) -> Register:
        return _ptx("div.rn.f32 $0, $1, $2;", "f", a, b)[0]

    def exp2(self, value: Register) -> Register:
        return _ptx("ex2.approx.ftz.f32 $0, $1;", "f", value)[0]

    def shuffle(self, value: Register, lane: Register) -> Register:
        return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "f", value, lane, ordered=True)[0]

    def constant(self, value: int) -> Register:
        return _ptx("mul.lo.u32 $0, $1, $2;", "r", self._one, value)[0]

    def entry(self, stack: Buffer, index: Register) -> Buffer:
        size = mgpu.c(math.prod(stack.shape[1:]) * stack.dtype.itemsize, _integer(64))
        skipped = arith.muli(arith.extui(_integer(64), _operand(index)), size)
        return Buffer(arith.addi(stack.memory, skipped), stack.shape[1:], stack.dtype)

    def permute(self, a: Value, b: Value, selector: Value) -> Register:
        return _ptx("prmt.b32 $0, $1, $2, $3;", "r", a, b, selector)[0]

    def mask_and_flip(self, word: Register, mask: int, flip: int) -> Register:
        return _ptx("lop3.b32 $0, $1, $2, $3, 0x6a;", "r", word, mask, flip)[0]

    def multiply_add(self, a: Value, b: Value, c: Value, dtype: DTypeLike) -> Register:
        return _ptx(f"fma.rn.{_name(dtype)}x2 $0, $1, $2, $3;", "r", a, b, c)[0]

    def to_pair(self, value: Register, dtype: DTypeLike, high: Register = None) -> Register:
        high = value if high is None else high
        return _ptx(f"cvt.rn.{_name(dtype)}x2.f32 $0, $1, $2;", "r", high, value)[0]

    def from_float16(self, word: Register) -> Register:
        text = ".reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low;"
        return _ptx(text, "f", word)[0]

    def mma(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register], dtype: DTypeLike
    ) -> list[Register]:
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{_name(dtype)}.{_name(dtype)}.f32"
        text = f"{name} {_run(0, 4)}, {_run(4, 4)}, {_run(8, 2)}, {_run(10, 4)};"
        return _ptx(text, "f" * 4, *a, *b, *sums, ordered=True)

    def mma_of_bytes(
        self, sums: Sequence[Register], a: Sequence[Value], b: Sequence[Register]
    ) -> list[Register]:
        name = "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"
        text = f"{name} {_run(0, 4)}, {_run(4, 4)}, {_run(8, 2)}, {_run(10, 4)};"
        return _ptx(text, "r" * 4, *a, *b, *sums, ordered=True)

    def load(self, source: Buffer, at: Value, size: int) -> list[Register]:
        count = -(-size // 4)
        text = f"{_address(count)} ld.global.nc.{_WIDTHS[size]} {_run(0, count)}, [address];"
        return _ptx(text, "r" * count, at, buffer=source, ordered=True)

    def store(
        self, target: Buffer, at: Value, size: int, words: Sequence[Register], active: Value
    ) -> None:
        store = f"@active st.global.{_WIDTHS[size]} [address], {_run(3, len(words))};"
        _ptx(f"{_address(0)} {_active(2)} {store}", "", at, active, *words, buffer=target)

    def load_shared(self, at: Value, size: int) -> list[Register]:
        count = -(-size // 4)
        text = f"ld.shared.{_WIDTHS[size]} {_run(0, count)}, [${count}];"
        return _ptx(text, "r" * count, at + self._shared, ordered=True)

    def store_shared(self, at: Value, words: Sequence[Register]) -> None:
        text = f"st.shared.{_WIDTHS[4 * len(words)]} [$0], {_run(1, len(words))};"
        _ptx(text, "", at + self._shared, *words)

    def copy(
        self, source: Buffer, at: Value, to: Value, size: int, inside: Value, active: Value
    ) -> None:
        # Only copies of 16 bytes can pass by the L1 cache.
        name = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B"
        outside = ".reg .pred outside; setp.eq.u32 outside, $4, 0;"
        copy = f"@active {name} [$3], [address], {size}, outside;"
        text = f"{_address(0)} {_active(2)} {outside} {copy}"
        _ptx(text, "", at, active, to + self._shared, inside, buffer=source)

    def end_batch(self) -> None:
        _ptx("cp.async.commit_group;", "")

    def meet(self, unfinished: int | None = None) -> None:
        wait = "" if unfinished is None else f"cp.async.wait_group {unfinished};"
        _ptx(f"{wait} bar.sync 0;", "")


def _name(dtype: DTypeLike) -> str:
    return _NAMES[jnp.dtype(dtype).name]


def _run(first: int, count: int) -> str:
    """That many operands in a row, as a PTX vector."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _address(buffer: int) -> str:
    """PTX that sets `address` to the operand `buffer` plus the next operand."""
    offset = f"cvt.u64.u32 address, ${buffer + 1};"
    return f".reg .u64 address; {offset} add.u64 address, address, ${buffer};"


def _active(operand: int) -> str:
    return f".reg .pred active; setp.ne.u32 active, ${operand}, 0;"


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _pointer(memory: ir.Value, bits: int) -> ir.Value:
    return llvm.ptrtoint(_integer(bits), mgpu.utils.memref_ptr(memory))


def _register(value: ir.Value) -> Register:
    is_signed = False if isinstance(value.type, ir.IntegerType) else None
    return mgpu.FragmentedArray.splat(value, (), is_signed=is_signed)


def _operand(value: Value | float) -> ir.Value:
    """A constant or a register as 32 bits."""
    if isinstance(value, float):
        return mgpu.c(value, ir.F32Type.get())
    if isinstance(value, int):
        return mgpu.c(int(np.uint32(value).view(np.int32)), _integer(32))
    held = value.registers.item()
    return arith.extui(_integer(32), held) if held.type == _integer(1) else held


def _ptx(
    text: str, results: str, *operands: Value, buffer: Buffer | None = None, ordered: bool = False
) -> list[Register]:
    """Run PTX whose operands are the results, then the address of any `buffer`, then `operands`.

    `results` has an "r" for each uint32 and an "f" for each float32. An instruction without
    results, or an `ordered` one, keeps its place among the others of that kind.
    """
    values = list(map(_operand, operands))
    letters = ["f" if isinstance(value.type, ir.F32Type) else "r" for value in values]
    if buffer is not None:
        values, letters = [buffer.memory, *values], ["l", *letters]
    types = [ir.F32Type.get() if letter == "f" else _integer(32) for letter in results]
    whole = llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
    output = llvm.inline_asm(
        types[0] if len(types) == 1 else whole,
        values,
        f"{{{text}}}",
        ",".join([f"={letter}" for letter in results] + letters),
        has_side_effects=ordered or not types,
    )
    if len(types) == 1:
        return [_register(output)]
    return [_register(llvm.extractvalue(kind, output, [i])) for i, kind in enumerate(types)]
