"""What jaxquant must compute, written again in plain NumPy.

The oracle shares no arithmetic and no tables with the library, so a mistake in one shows as a
disagreement with the other. Codes, scales and offsets must match it bit for bit. It covers
rounding to nearest, and it assumes valid input. Gradients come from their closed forms, in float64.

The calibrations that clip are the exception. A mean or a percentile matches to float32's accuracy.
"mse" tries a fine grid of ranges, so the library's error, and not its scale, is near the oracle's.

>>> from jaxquant.testing import oracle
>>> oracle.quantize([0.4, -0.25, 0.1], "int8").codes
array([127, -79,  32], dtype=int8)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxquant._core.scheme import Scheme
from jaxquant.testing._blocks import grid_shape, reduce_blocks, spread
from jaxquant.testing._clipping import clipped_range
from jaxquant.testing._floats import as_float, flush, largest, round_up, snap, working_dtype
from jaxquant.testing._formats import Codebook, Integers, QuantizedLike, format_of
from jaxquant.testing._levels import in_two_levels
from jaxquant.testing._transforms import transformed

__all__ = [
    "Gradients",
    "Params",
    "Quantized",
    "calibrate",
    "dequantize",
    "dequantize_gradients",
    "dot_general",
    "einsum",
    "fake_quantize",
    "fake_quantize_gradients",
    "matmul",
    "quantize",
    "quantize_gradients",
    "values",
]

type _AxisPairs = tuple[Sequence[int], Sequence[int]]
type _Operand = ArrayLike | QuantizedLike
type _Given = ArrayLike | None

_SMALLEST_NORMAL = 2.0**-126
_E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
_UNCLIPPED = ("minmax", "full_range")


class Params(NamedTuple):
    """The oracle's `QParams`: NumPy arrays of the tensor's rank.

    >>> scale, offset, tensor_scale = jq.testing.oracle.calibrate([0.4, 7.0], "int4")
    """

    scale: np.ndarray
    offset: np.ndarray | None
    tensor_scale: np.ndarray | None


class Gradients(NamedTuple):
    """Gradients in float64, each in the shape of its argument, or None where none was given.

    For `dequantize`, `x` is the gradient of the codes.

    >>> found = jq.testing.oracle.fake_quantize_gradients([2], [20], "int4", scale=1.0)
    >>> found.x.item(), found.scale.item()
    (0.0, 14.0)
    """

    x: np.ndarray
    scale: np.ndarray | None
    offset: np.ndarray | None
    tensor_scale: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Quantized:
    """The oracle's `QTensor`, with unpacked codes. Every function here takes either kind.

    >>> q = jq.testing.oracle.quantize([0.4, 7.0], "int4")
    >>> q.shape, q.unpack().tolist()
    ((2,), [0, 7])
    """

    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None
    tensor_scale: np.ndarray | None
    scheme: Scheme
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the codes.

        >>> jq.testing.oracle.quantize([0.4, 7.0], "int4").shape
        (2,)
        """
        return self.codes.shape

    def unpack(self) -> np.ndarray:
        """One code per element, as `QTensor.unpack` gives them.

        >>> jq.testing.oracle.quantize([0.4, 7.0], "int4").unpack().tolist()
        [0, 7]
        """
        return self.codes


@np.errstate(all="ignore")
def calibrate(x: ArrayLike, scheme: Scheme | str) -> Params:
    """The scales and offsets that `jaxquant.calibrate` must give for `x`, one for each block.

    >>> jq.testing.oracle.calibrate([0.4, 14.0], "int4").scale.tolist()
    [2.0]
    """
    return _calibrate(_widen(x), _as_scheme(scheme), None)


@np.errstate(all="ignore")
def quantize(
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    scale: _Given = None,
    offset: _Given = None,
    tensor_scale: _Given = None,
) -> Quantized:
    """The codes, scales and offsets that `jaxquant.quantize` must give for the same arguments.

    A float64 array is worked on in float64, as the library does under `jax.enable_x64`.

    >>> jq.testing.oracle.quantize([2.5, -4.5], "int8", scale=1.0).codes.tolist()
    [2, -4]
    """
    scheme, x = _as_scheme(scheme), as_float(x)
    dtype, x = x.dtype, _widen(x)
    fmt, grid = format_of(scheme), grid_shape(x.shape, scheme.block)

    if tensor_scale is not None:
        tensor_scale = round_up(np.array(as_float(tensor_scale), ndmin=x.ndim), np.float32)
    if offset is None and scale is not None and not scheme.symmetric:
        offset = 0
    if offset is not None:
        assert isinstance(fmt, Integers), "Only integer formats have an offset."
        offset = np.broadcast_to(np.rint(np.asarray(offset, np.float64)), grid).astype(fmt.dtype)
    if scale is None:
        scale, calibrated_offset, tensor_scale = _calibrate(x, scheme, tensor_scale)
        offset = calibrated_offset if offset is None else offset
    else:
        scale = round_up(np.broadcast_to(as_float(scale), grid), scheme.scale_dtype)

    step = spread(_step(scale, tensor_scale, x.dtype), x.shape, scheme.block)
    zero = 0 if offset is None else spread(offset, x.shape, scheme.block)
    return Quantized(fmt.encode(flush(x / step), zero), scale, offset, tensor_scale, scheme, dtype)


@np.errstate(all="ignore")
def dequantize(q: QuantizedLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """The array that `jaxquant.dequantize` must give: saturated, and rounded once to `dtype`.

    >>> jq.testing.oracle.dequantize(jq.quantize([0.4, 7.0], "int4")).tolist()
    [0.0, 7.0]
    """
    dtype = np.dtype(q.dtype if dtype is None else dtype)
    step, level = _factors(q, working_dtype(q.dtype, dtype))
    product = in_two_levels(q, _entries(q, step.dtype)) if hasattr(q, "levels") else step * level
    product = transformed(q, flush(product), transposed=True)
    saturated = np.clip(product, -largest(dtype), largest(dtype))
    product = np.where(np.isfinite(level), saturated, product)
    if product.dtype == np.float64 and dtype != np.float64:
        product = snap(product, dtype, np.rint)
    return np.asarray(product, dtype)


@np.errstate(all="ignore")
def fake_quantize(x: ArrayLike, scheme: Scheme | str, **given: _Given) -> np.ndarray:
    """The array that `jaxquant.fake_quantize` must give: the round trip of `x`, with NaN kept.

    `given` holds any of the keywords `scale`, `offset` and `tensor_scale` of `quantize`.

    >>> jq.testing.oracle.fake_quantize([0.4, 7.0], "int4").tolist()
    [0.0, 7.0]
    """
    y = dequantize(quantize(x, scheme, **given))
    return np.asarray(np.where(np.isnan(_widen(x)), np.asarray(np.nan, y.dtype), y))


@np.errstate(all="ignore")
def fake_quantize_gradients(
    dy: ArrayLike, x: ArrayLike, scheme: Scheme | str, *, absolute: bool = False, **given: _Given
) -> Gradients:
    """The gradients of `fake_quantize(x, scheme, **given)` for a cotangent `dy` shaped like `x`.

    They are evaluated at the stored scale and offset. With `absolute=True` each sum adds up the
    magnitudes of its terms, and a float32 sum's rounding error is a small share of that.

    >>> jq.testing.oracle.fake_quantize_gradients([1, 1, 2], [7, 7.25, 20], "int4", scale=1.0)[:2]
    (array([1., 1., 0.]), array(13.75))
    """
    q = quantize(x, scheme, **given)
    inside, quotient = _position(x, q, calibrated=given.get("scale") is None)
    step, level = _factors(q, quotient.dtype)
    by_step = np.where(inside | np.isnan(quotient), level - quotient, level)  # NaN stays NaN.
    slopes = np.where(inside, 1.0, 0.0), by_step, np.where(inside, 0.0, -step)
    return _pull_back(dy, slopes, q, given, absolute)


@np.errstate(all="ignore")
def quantize_gradients(
    dcodes: ArrayLike,
    x: ArrayLike,
    scheme: Scheme | str,
    *,
    absolute: bool = False,
    **given: _Given,
) -> Gradients:
    """The gradients of `jaxquant.quantize(..., differentiable=True).unpack()`.

    `dcodes` is the cotangent, and the rest is as in `fake_quantize_gradients`.

    >>> jq.testing.oracle.quantize_gradients([1, 1], [3, 20], "int4", scale=2.0).x.tolist()
    [0.5, 0.0]
    """
    q = quantize(x, scheme, **given)
    inside, quotient = _position(x, q, calibrated=given.get("scale") is None)
    step, _ = _factors(q, quotient.dtype)
    slopes = [np.where(inside, slope, 0.0) for slope in (1 / step, -quotient / step, 1.0)]
    return _pull_back(dcodes, slopes, q, given, absolute)


@np.errstate(all="ignore")
def dequantize_gradients(dy: ArrayLike, q: QuantizedLike, *, absolute: bool = False) -> Gradients:
    """The gradients of `jaxquant.dequantize` for the codes (as `x`), scales and offsets of `q`.

    `dy` is the cotangent, of shape `q.shape`, and `absolute` is as in `fake_quantize_gradients`.

    >>> q = jq.testing.oracle.quantize([0.4, 7.0], "int4")
    >>> jq.testing.oracle.dequantize_gradients([1, 2], q).scale.tolist()
    [14.0]
    """
    step, level = _factors(q, np.dtype(np.float64))
    dy = transformed(q, np.asarray(dy))
    return _pull_back(dy, (step, level, -step), q, vars(q), absolute)


@np.errstate(all="ignore")
def values(q: _Operand) -> np.ndarray:
    """The unrounded `scale * (code - offset)` of `q` in float64. An array is only converted.

    >>> jq.testing.oracle.values(jq.quantize([0.4, 7.0], "int4")).tolist()
    [0.0, 7.0]
    """
    if not hasattr(q, "unpack"):
        return as_float(q).astype(np.float64)
    tensor, wide = cast(QuantizedLike, q), np.dtype(np.float64)
    step, level = _factors(tensor, wide)
    product = in_two_levels(q, _entries(tensor, wide)) if hasattr(q, "levels") else step * level
    return transformed(q, np.asarray(product), transposed=True)


def matmul(a: _Operand, b: _Operand) -> np.ndarray:
    """`a @ b` in float64, on the `values` of the operands.

    >>> jq.testing.oracle.matmul([1.0, 2.0], jq.quantize([0.4, 7.0], "int4")).item()
    14.0
    """
    return np.asarray(values(a) @ values(b))


def dot_general(
    lhs: _Operand, rhs: _Operand, dimension_numbers: tuple[_AxisPairs, _AxisPairs]
) -> np.ndarray:
    """`jax.lax.dot_general` in float64, on the `values` of the operands.

    >>> q = jq.testing.oracle.quantize([0.4, 7.0], "int4")
    >>> jq.testing.oracle.dot_general(q, q, (((0,), (0,)), ((), ()))).item()
    49.0
    """
    a, b = values(lhs), values(rhs)
    (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
    a_labels, b_labels = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*a_contracted, *a_batch), (*b_contracted, *b_batch), strict=True):
        b_labels[j] = a_labels[i]
    free = sorted(set(a_labels) ^ set(b_labels))
    output = [a_labels[i] for i in a_batch] + free
    return np.asarray(np.einsum(a, a_labels, b, b_labels, output, optimize=True))


def einsum(subscripts: str, *operands: _Operand) -> np.ndarray:
    """`numpy.einsum` in float64, on the `values` of the operands.

    >>> q = jq.testing.oracle.quantize([0.4, 7.0], "int4")
    >>> jq.testing.oracle.einsum("k,k->", q, q).item()
    49.0
    """
    return np.asarray(np.einsum(subscripts, *map(values, operands), optimize=True))


def _as_scheme(scheme: Scheme | str) -> Scheme:
    return scheme if isinstance(scheme, Scheme) else Scheme(scheme)


def _widen(x: ArrayLike) -> np.ndarray:
    x = as_float(x)
    return flush(x.astype(working_dtype(x.dtype), copy=False))


def _calibrate(x: np.ndarray, scheme: Scheme, tensor_scale: np.ndarray | None) -> Params:
    low = reduce_blocks(np.minimum, x, scheme.block)
    high = reduce_blocks(np.maximum, x, scheme.block)
    if scheme.calibration not in _UNCLIPPED and x.size:
        if scheme.calibration == "mse":
            tensor_scale = _from_range(low, high, scheme, tensor_scale).tensor_scale

        def rounded(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            found = _from_range(low, high, scheme, tensor_scale)
            return values(quantize(x, scheme, **found._asdict()))

        low, high = clipped_range(x, low, high, scheme, rounded)
    return _from_range(low, high, scheme, tensor_scale)


def _from_range(
    low: np.ndarray, high: np.ndarray, scheme: Scheme, tensor_scale: np.ndarray | None
) -> Params:
    fmt = format_of(scheme)
    finite = np.isfinite(low) & np.isfinite(high)

    # Every rule spreads the range [low, high] over some number of steps.
    steps = fmt.hi
    if scheme.symmetric:
        low, high = np.zeros_like(low), np.maximum(high, -low)
    if isinstance(fmt, Integers) and not scheme.symmetric:
        steps = fmt.hi - fmt.lo
    elif isinstance(fmt, Integers) and scheme.calibration == "full_range":
        steps = (fmt.hi - fmt.lo) / 2
    scale = _range_over(low, high, steps)

    if np.dtype(scheme.scale_dtype) == _E4M3:
        if tensor_scale is None:
            needed = _range_over(low, high, steps * largest(_E4M3))[finite & (high > low)]
            top = round_up(needed.max() if needed.size else np.ones(()), np.float32)
            tensor_scale = top.reshape((1,) * low.ndim)
        least = float(ml_dtypes.finfo(_E4M3).smallest_subnormal)
        scale = np.clip(scale / tensor_scale, least, largest(_E4M3))
    scale = np.where(finite, np.where(high > low, scale, 1), np.nan)
    scale = round_up(scale, scheme.scale_dtype)

    offset = None
    if isinstance(fmt, Integers) and not scheme.symmetric:
        step = _step(scale, tensor_scale, low.dtype)
        zero = np.clip(fmt.lo - np.rint(low / step), fmt.lo, fmt.hi)
        offset = np.where(np.isnan(zero), 0, zero).astype(fmt.dtype)
    return Params(scale, offset, tensor_scale)


def _range_over(low: np.ndarray, high: np.ndarray, steps: float) -> np.ndarray:
    divisor = high.dtype.type(steps)
    width = high - low
    step = np.where(np.isinf(width), (high / 2 - low / 2) / divisor * 2, width / divisor)
    return np.asarray(np.maximum(step, _SMALLEST_NORMAL))


def _step(scale: ArrayLike, tensor_scale: _Given, dtype: np.dtype) -> np.ndarray:
    """The distance between neighbouring integer codes in each block, in `dtype`."""
    scale = flush(np.asarray(scale).astype(dtype))
    if tensor_scale is None:
        return scale
    # Two float32 factors multiply exactly in float64, so a zero here is a true one.
    exact = scale.astype(np.float64) * np.asarray(tensor_scale, np.float64)
    magnitude = np.maximum(np.abs(exact).astype(np.float32), _SMALLEST_NORMAL)
    return np.where(exact == 0, exact, np.copysign(magnitude, exact)).astype(dtype)


def _entries(q: QuantizedLike, dtype: np.dtype) -> np.ndarray:
    """The number that each code stands for, before its scale and offset."""
    fmt, codes = format_of(q.scheme), np.asarray(q.unpack())
    # The codes of a differentiable tensor are a codebook's entries, and not their indices.
    is_index = isinstance(fmt, Codebook) and codes.dtype.kind != "f"
    return np.asarray(fmt.levels()[codes] if is_index else codes, dtype)


def _factors(q: QuantizedLike, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The step and the level `code - offset` of each element, whose product is its value."""
    level, block = _entries(q, dtype), q.scheme.block
    if q.offset is not None:
        level = level - spread(np.asarray(q.offset).astype(dtype), level.shape, block)
    return spread(_step(q.scale, q.tensor_scale, dtype), level.shape, block), level


def _position(x: ArrayLike, q: Quantized, *, calibrated: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which elements were not clipped, and in float64 the `x / scale` that made the codes."""
    x, block = _widen(x), q.scheme.block
    step = spread(_step(q.scale, q.tensor_scale, x.dtype), x.shape, block)
    quotient = flush(x / step).astype(np.float64)
    offset = 0 if q.offset is None else spread(q.offset, x.shape, block)
    unclipped = calibrated and q.scheme.calibration in _UNCLIPPED
    fmt = format_of(q.scheme)
    position = np.rint(quotient) + offset if isinstance(fmt, Integers) else quotient
    # Both ends of the range count as inside, and NaN does not.
    return unclipped | (fmt.levels()[0] <= position) & (position <= fmt.levels()[-1]), quotient


def _pull_back(
    cotangent: ArrayLike,
    slopes: Sequence[np.ndarray],
    q: QuantizedLike,
    given: Mapping[str, _Given],
    absolute: bool,
) -> Gradients:
    """Apply the chain rule at the scales of `q`.

    `slopes` holds the derivative of each output element by its input, its step and its offset.
    `given` has the scale, offset and tensor scale as the caller had them, which fixes the shapes.
    """
    size = np.abs if absolute else np.asarray
    dx, dstep, doffset = (size(np.asarray(cotangent).astype(np.float64) * s) for s in slopes)
    dstep, doffset = (reduce_blocks(np.add, terms, q.scheme.block) for terms in (dstep, doffset))
    if given.get("scale") is None:
        # Calibration divides by a given tensor scale, which therefore drops out of the step.
        dstep = np.zeros_like(dstep)
    # The step is scale * tensor_scale, so each factor's gradient carries the other.
    scale, factor = (size(values(1.0 if s is None else s)) for s in (q.scale, q.tensor_scale))
    sums = dstep * factor, doffset, dstep * scale
    return Gradients(np.asarray(dx), *map(_sum_like, sums, map(given.get, Params._fields)))


def _sum_like(gradient: np.ndarray, argument: _Given) -> np.ndarray | None:
    """Undo the broadcasting of `argument`."""
    if argument is None:
        return None
    shape = np.shape(argument)
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    return np.asarray(gradient.sum(axes)).reshape(shape)
