"""Quantizing a float weight as it is read, some rows at a time, so that its size does not matter.

Two things depend on all of a weight's rows: which inputs "search" and "hqq" take to be important,
and the factor on float8 scales. Both are found first, so the codes are those of the whole weight.
"""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks
from jaxquant._core.types import Axes, Shape
from jaxquant._files.tensor_file import TensorFile, aligned_empty
from jaxquant._layer import weight_plan
from jaxquant._layer.weight_plan import Learned, Plan
from jaxquant._methods.layer import Layer
from jaxquant._methods.registry import METHODS
from jaxquant._methods.statistics import InputStats
from jaxquant._model import apply_methods
from jaxquant._ops.qtensor import QTensor
from jaxquant._tensor import calibration
from jaxquant.interop._hf.float_weights import FloatWeight

type Rows = Callable[[slice], np.ndarray]  # It reads some of one weight's rows, as (outputs, ...).

# The weights in one step. A CPU is fastest within its caches, and an accelerator with few calls.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**19, 2**24
_MOST_THREADS = 16
SAMPLE = 2**26  # A larger weight's important inputs are guessed from this many of its elements.
_LAYER_ARRAYS = ("weight", "inputs")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=(*_LAYER_ARRAYS, "guess"),
    meta_fields=[f.name for f in dataclasses.fields(Layer) if f.name not in _LAYER_ARRAYS],
)
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _SomeRows(Layer):
    """Some rows of a layer, with the importance of each input that all its rows suggest."""

    guess: jax.Array

    def guessed_importance(self) -> jax.Array:
        return jnp.broadcast_to(self.guess, self.shape)


def quantize(
    file: TensorFile, name: str, weight: FloatWeight, advance: Callable[[int], object]
) -> QTensor:
    """Quantize the tensor `name`, after the transpose `weight.order`, into NumPy arrays.

    `advance` is told how many elements each step has finished.
    """
    plan, shape = weight.plan, weight.candidate.array.shape
    stack, count = plan.stack_of(weight.candidate.array), plan.shape[0]
    tile = blocks.per_axis(plan.scheme.block, plan.shape)[0] or count
    # Each array of the result has one entry along its first axis for this many rows.
    rows_per_entry = {"packed": 1, "scale": tile, "offset": tile, "tensor_scale": count}
    [device] = jnp.zeros(()).devices()
    chunks = _chunks(plan, tile, CPU_CHUNK if device.platform == "cpu" else ACCELERATOR_CHUNK)
    wholes: dict[str, Any] = {}
    for index in np.ndindex(stack):
        read, done = _reader(file, name, weight.order, index), 0
        for rows, q in _fitted_chunks(read, plan, chunks, device, index):
            for field, each in rows_per_entry.items():
                if (part := getattr(q, field)) is None:
                    continue
                if field not in wholes:
                    own = *stack, -(-count // each), *part.shape[1:]
                    wholes[field] = aligned_empty(own, part.dtype)
                target = wholes[field][index][rows.start // each : -(-rows.stop // each)]
                target[...] = part[: len(target)]
            advance((rows.stop - done) * math.prod(plan.shape[1:]))
            done = rows.stop
    layout = q._layout.with_block(blocks.per_axis(plan.scheme.block, plan.shape), shape)
    return dataclasses.replace(q, **wholes, _layout=layout)


def _fitted_chunks(
    read: Rows, plan: Plan, chunks: list[slice], device: jax.Device, expert: tuple[int, ...]
) -> Iterator[tuple[slice, QTensor]]:
    """Yield each chunk with its codes. XLA spreads one chunk over few cores, so several run."""
    fit, reading = _fitter(read, plan, chunks), threading.Lock()

    def work(rows: slice) -> tuple[slice, QTensor]:
        with reading:
            values = read(rows)
        try:
            # A thread does not inherit JAX's settings.
            with jax.default_device(device), apply_methods._default_numerics():
                return rows, jax.device_get(fit(values))
        except ValueError as error:
            within = "".join(f" of expert {i}" for i in expert)
            raise ValueError(f"counted from output {rows.start}{within}, {error}") from None

    count = min(os.cpu_count() or 1, _MOST_THREADS) if device.platform == "cpu" else 1
    with ThreadPoolExecutor(count) as pool:
        yield from pool.map(work, chunks)


def _reader(file: TensorFile, name: str, order: Axes, expert: tuple[int, ...]) -> Rows:
    """Return a reader of the tensor after the transpose `order`, or of one expert in it."""
    if expert:
        return file.read(name, slice(expert[0], expert[0] + 1)).transpose(order)[0].__getitem__
    if order[0]:  # The outputs are the file's columns.
        return file.read(name).transpose(order).__getitem__
    return lambda rows: file.read(name, rows).transpose(order)


def _has_tensor_scale(plan: Plan) -> bool:
    return plan.scheme.scale_dtype == jnp.float8_e4m3fn


def _chunks(plan: Plan, tile: int, size: int) -> list[slice]:
    """Cut the rows into whole tiles. The last chunk reaches back, so that all have one shape."""
    count, scheme = plan.shape[0], plan.scheme
    pieces = -(-math.prod(plan.shape) // size)
    step = min(-(-count // (pieces * tile)) * tile, count)
    if _has_tensor_scale(plan) and (tile > 1 or scheme.calibration != "minmax"):
        step = count  # No single row decides the factor on these scales.
    starts = (min(start, -(-(count - step) // tile) * tile) for start in range(0, count, step))
    return [slice(start, min(start + step, count)) for start in starts]


def _fitter(read: Rows, plan: Plan, chunks: list[slice]) -> Callable[[np.ndarray], QTensor]:
    """Return a function that quantizes one chunk, and may add a row of its own at the end."""
    widest = None
    if _has_tensor_scale(plan) and len(chunks) > 1:
        # Each chunk gets the row with the widest block, which decides the factor on the scales.
        widths = [np.asarray(_widths(read(rows), plan)) for rows in chunks]
        at = int(np.argmax([width.max() for width in widths]))
        row = chunks[at].start + int(widths[at].argmax())
        widest = read(slice(row, row + 1))
    method = METHODS.get(plan.recipe.method)
    guess = None if method is None else _guess(_sample(read, plan.shape), plan)

    def fit(rows: np.ndarray) -> QTensor:
        weight = jnp.asarray(rows if widest is None else np.concatenate([rows, widest]))
        own = dataclasses.replace(plan, shape=weight.shape)
        if guess is None:
            return weight_plan.quantize_weight(weight, own, Learned())
        return weight_plan.checked(_by_method(weight, guess, own), weight, own)

    return fit


def _sample(read: Rows, shape: Shape, runs: int = 64) -> np.ndarray:
    """Read the whole weight, or if that is large, runs of its rows that are evenly spread."""
    if math.prod(shape) <= SAMPLE:
        return read(slice(None))
    length = max(SAMPLE // (math.prod(shape[1:]) * runs), 1)
    starts = np.unique(np.linspace(0, shape[0] - length, runs, dtype=int)).tolist()
    return np.concatenate([read(slice(start, start + length)) for start in starts])


@functools.partial(jax.jit, static_argnums=1)
def _widths(rows: jax.Array, plan: Plan) -> jax.Array:
    """Return the range of each row's widest finite block."""
    low, high = calibration.extremes(rows, plan.scheme)
    return jnp.where(high - low < jnp.inf, high - low, 0).max(plan.axes.contracted)


def _layer(weight: jax.Array, plan: Plan) -> Layer:
    ones = jnp.ones((1, math.prod(weight.shape[1:])), jnp.float32)
    settings = plan.scheme, plan.axes, plan.stored_last, plan.recipe.activations, False, ()
    return Layer(weight.astype(jnp.float32), InputStats(ones, ones, -ones, ones), *settings)


@functools.partial(jax.jit, static_argnums=1)
def _guess(weight: jax.Array, plan: Plan) -> jax.Array:
    return _layer(weight, plan).guessed_importance()[:1]


@functools.partial(jax.jit, static_argnums=2)
def _by_method(weight: jax.Array, guess: jax.Array, plan: Plan) -> QTensor:
    layer = _SomeRows(**vars(_layer(weight, plan)), guess=guess)
    solver = METHODS[plan.recipe.method].solver_for(lambda: iter([layer]))
    return solver(layer).astype(weight.dtype)
