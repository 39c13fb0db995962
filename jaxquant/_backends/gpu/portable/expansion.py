"""Packed rows as a dense matrix, for products that have so many tokens that a second pass pays."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.gpu.portable import codes, emulation, ptx
from jaxquant._backends.gpu.portable.codes import PAIRS, RUN
from jaxquant._backends.gpu.portable.thread import (
    ADDRESSABLE,
    WARP,
    Buffer,
    Register,
    Thread,
    at_most,
    divide,
)
from jaxquant._tensor.packed_rows import Rows

_WARPS = 8
_THREADS = _WARPS * WARP
# A small integer plus this many units is a float16 whose low byte is that integer.
_BYTE_MAKER = 1536.0


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def expand(
    groups_first: bool, dtype: np.dtype, interpret: bool, rows: Rows, factor: jax.Array | None
) -> jax.Array:
    """The values of `rows` times `factor`, in bfloat16 or float32. For int8, `code - offset`."""
    rows = dataclasses.replace(rows, levels=None)
    count, run_bytes = len(rows.packed), RUN * dtype.itemsize
    if count * rows.length * dtype.itemsize >= ADDRESSABLE:
        cuts = np.s_[: count // 2], np.s_[count // 2 :]
        halves = (jax.tree.map(operator.itemgetter(cut), rows) for cut in cuts)
        return jnp.concatenate([expand(groups_first, dtype, interpret, h, factor) for h in halves])
    runs, groups = count * rows.length // RUN, rows.scale.shape[1]
    fmt, length, group = rows.format, rows.length, rows.group
    pitch = run_bytes + 16  # The gap keeps neighbouring threads in different banks.

    def program(
        thread: Thread, packed: Buffer, parameters: list[Buffer], factor: Buffer | None, y: Buffer
    ) -> None:
        first = thread.block * _THREADS
        run = at_most(thread, first + thread.index, runs - 1)
        words = codes.read_run(
            functools.partial(thread.load, packed), run * 4 * fmt.bits, 4 * fmt.bits
        )
        row, place = divide(run, length // RUN)
        of_groups = []
        for start in range(0, RUN, math.gcd(group, RUN)):
            index = (place * RUN + start) // group
            index = index * count + row if groups_first else row * groups + index
            scale, *offset = (codes.load_float(thread, source, index) for source in parameters)
            if factor is not None:
                scale = scale * codes.load_float(thread, factor, 0)
            of_groups.append([scale, *offset])
        decoder = codes.Decoder(thread, fmt, dtype if dtype == jnp.bfloat16 else np.dtype("f2"))
        if dtype == jnp.bfloat16:
            values = decoder.scaled(words, of_groups, parameters[-1].dtype.kind in "iu")
        else:
            values = (_bytes if dtype == np.int8 else _floats)(decoder, words, of_groups)
        # Runs pass through shared memory, so that neighbouring threads write neighbouring bytes.
        for i in range(0, len(values), 4):
            thread.store_shared(thread.index * pitch + 4 * i, values[i : i + 4])
        thread.meet()
        for skipped in range(0, _THREADS * run_bytes, _THREADS * 16):
            at = thread.index * 16 + skipped
            source, byte = divide(at, run_bytes)
            piece = thread.load_shared(source * pitch + byte, 16)
            thread.store(y, first * run_bytes + at, 16, piece, first + source < runs)

    result = jax.ShapeDtypeStruct((count, length), dtype)
    launch = (emulation if interpret else ptx).launch(
        program, "expand", result, math.ceil(runs / _THREADS), _WARPS, _THREADS * pitch
    )
    return launch(rows.packed, codes.parameters_of(rows, groups_first), factor)


def _bytes(
    decoder: codes.Decoder, words: Sequence[Register], groups: Sequence[Sequence[Register]]
) -> list[Register]:
    """A run's codes less their offsets, as words of four int8."""
    zero = decoder.thread.as_float(decoder.zero)
    biases = [
        decoder.bias_of((offset[0] if offset else zero) - _BYTE_MAKER) for _, *offset in groups
    ]
    pairs = decoder.decode(words, biases)
    return [decoder.thread.permute(pairs[i], pairs[i + 1], 0x6420) for i in range(0, PAIRS, 2)]


def _floats(
    decoder: codes.Decoder, words: Sequence[Register], groups: Sequence[Sequence[Register]]
) -> list[Register]:
    """A run's values in float32."""
    values = []
    for i, pair in enumerate(decoder.decode(words)):
        scale, *offset = groups[i * len(groups) // PAIRS]
        for half in (pair, pair >> 16):
            code = decoder.thread.from_float16(half) * (1 / decoder.unit)
            values.append((code - offset[0] if offset else code) * scale)
    return values
