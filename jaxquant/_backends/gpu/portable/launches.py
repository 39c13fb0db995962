"""Running several thread programs in one launch, each in blocks of its own."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxquant._backends.gpu.portable import emulation, ptx
from jaxquant._backends.gpu.portable.thread import Program, Register, Thread
from jaxquant._core.types import PyTree


@dataclasses.dataclass(frozen=True)
class Task:
    """A program with its arrays, as `ptx.launch` takes them, and the blocks that it needs."""

    program: Program
    inputs: Sequence[PyTree]
    result: PyTree
    blocks: int


def side_by_side(
    tasks: Sequence[Task],
    name: str,
    interpret: bool,
    warps: int,
    shared_bytes: int,
    in_place: bool = False,
) -> list[PyTree]:
    """The result of each of `tasks`. Each program counts its own blocks from 0."""

    def program(thread: Thread, inputs: Sequence[PyTree], results: Sequence[PyTree]) -> None:
        def run(index: int, block: Register) -> None:
            thread.block = block
            tasks[index].program(thread, *inputs[index], results[index])

        block = thread.block
        if len(tasks) == 1:
            return run(0, block)
        for index, task in enumerate(tasks):
            # The number of an earlier task's block has wrapped around to a large one.
            thread.when(block < task.blocks, functools.partial(run, index, block))
            block = block - task.blocks

    results, blocks = [task.result for task in tasks], sum(task.blocks for task in tasks)
    launch = (emulation if interpret else ptx).launch
    call = launch(program, name, results, blocks, warps, shared_bytes, in_place)
    return call([task.inputs for task in tasks])
