"""calibrate, quantize and dequantize."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _blocks, _exact, _inputs, _usage
from jaxquant._formats import FormatName
from jaxquant._layout import Layout
from jaxquant._parts import Parts, per_matrix
from jaxquant._qtensor import QTensor, from_parts, parts_of
from jaxquant._scheme import QParams, Scheme, as_scheme, format_of
from jaxquant._xla import calibration, elementwise


def calibrate(x: Any, scheme: Scheme | FormatName) -> QParams:
    """The scale and offset of each block of `x`, as `quantize` would choose them.

    They pass no gradient back to `x`.

    >>> jq.calibrate(jnp.array([[127.0, 1.0], [254.0, 2.0]]), jq.Scheme("int8", (None,))).scale
    Array([[1.],
           [2.]], dtype=float32)
    """
    return _calibrate(_as_input(x), as_scheme(scheme))


@functools.partial(jax.jit, static_argnums=1)
def _calibrate(x: jax.Array, scheme: Scheme) -> QParams:
    params = calibration.calibrate(_exact.widen(jax.lax.stop_gradient(x)), scheme)
    if params.tensor_scale is None:
        return params
    tensor_scale = per_matrix(params.tensor_scale, Layout.of(scheme, x.shape), params.scale.shape)
    return QParams(params.scale, params.offset, tensor_scale)


def quantize(
    x: Any,
    scheme: Scheme | FormatName,
    *,
    scale: Any = None,
    offset: Any = None,
    tensor_scale: Any = None,
    key: jax.Array | None = None,
) -> QTensor:
    """Quantize `x`: `code = clamp(round(x / scale) + offset)`, with ties to even.

    Args:
        x: a float array.
        scheme: a Scheme, or a format's name for one symmetric scale over the tensor.
        scale: broadcasts to one entry per block, and rounds up to the scheme's `scale_dtype`.
            By default it is calibrated on `x`.
        offset: likewise, rounded to a code. It counts even if the scheme is symmetric. By default
            an affine scheme calibrates it along with the scale, or uses 0 if the scale is given.
        tensor_scale: the factor on float8_e4m3fn scales. By default it is calibrated along with
            the scale, or absent if the scale is given.
        key: a PRNG key makes the rounding stochastic, and unbiased.

    >>> jq.quantize(jnp.array([2.5, -4.5, 300.0]), "int8", scale=1.0).unpack().tolist()
    [2, -4, 127]
    """
    x, scheme = _as_input(x), as_scheme(scheme)
    fmt = format_of(scheme)
    grid = _blocks.grid(x.shape, _blocks.per_axis(scheme.block, x.shape))
    if scale is not None:
        scale = _as_scale("scale", scale, grid, scheme.scale_dtype)
    if tensor_scale is not None:
        if scheme.scale_dtype != jnp.float8_e4m3fn:
            raise ValueError(
                f"tensor_scale goes with float8_e4m3fn scales, and {scheme} has "
                f"{scheme.scale_dtype} ones. Multiply it into scale, or change scale_dtype."
            )
        tensor_scale = _as_scale("tensor_scale", tensor_scale, grid, np.dtype(np.float32))
    if offset is not None:
        offset = _inputs.as_offset(offset, grid, fmt)
        _inputs.require(
            "offset",
            offset,
            lambda z: (np.rint(z) >= fmt.lo) & (np.rint(z) <= fmt.hi),
            f"must be a code of {fmt.name}, from {fmt.lo} to {fmt.hi}",
        )
    return from_parts(_quantize(scheme, (), x, scale, offset, tensor_scale, key), x.dtype)


def quantize_contracted(x: jax.Array, scheme: Scheme, contracted: tuple[int, ...]) -> QTensor:
    """`quantize`, with the axes that a product will contract stored last."""
    return from_parts(_quantize(scheme, contracted, x, None, None, None, None), x.dtype)


def _as_input(x: Any) -> jax.Array:
    if isinstance(x, QTensor):
        raise TypeError(f"x is already quantized: {x}. Call jq.dequantize on it first.")
    return _inputs.as_float_array("x", x)


def _as_scale(name: str, value: Any, grid: _blocks.Shape, dtype: np.dtype) -> Any:
    scale = _inputs.as_per_block(name, value, grid)
    largest = float(jnp.finfo(dtype).max)
    _inputs.require(
        name,
        scale,
        lambda s: (s >= np.float64(_exact.TINY)) & (s <= np.float64(largest)),
        f"must be positive and finite in {dtype}, from {_exact.TINY:.3g} to {largest:.6g}. "
        "Leave it out to calibrate, or use QTensor.from_codes for existing codes",
    )
    return scale if jnp.issubdtype(scale.dtype, jnp.floating) else scale.astype(np.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _round(
    scheme: Scheme,
    last: tuple[int, ...],
    x: jax.Array,
    scale: jax.Array | None,
    offset: jax.Array | None,
    tensor_scale: jax.Array | None,
    key: jax.Array | None,
) -> Parts:
    fmt, x = format_of(scheme), _exact.widen(x)
    if tensor_scale is not None:
        tensor_scale = _stored_scale(tensor_scale, np.dtype(np.float32))
    if scale is None:
        params = calibration.calibrate(x, scheme, tensor_scale)
    else:
        zero = None if scheme.symmetric else jnp.zeros((1,) * x.ndim, fmt.code_dtype)
        params = QParams(_stored_scale(scale, scheme.scale_dtype), zero, tensor_scale)
    if offset is not None:
        offset = jnp.clip(jnp.round(_exact.widen(offset.astype(x.dtype))), fmt.lo, fmt.hi)
        params = QParams(params.scale, offset.astype(fmt.code_dtype), params.tensor_scale)
    return elementwise.quantize(x, scheme, params, key, last)


@_round.defjvp
def _refuse_gradient(*_: Any) -> NoReturn:
    raise TypeError(
        "jq.quantize has no gradient, because its codes are integers. To train through rounding, "
        "use fake_quantize; to treat the result as a constant, pass jax.lax.stop_gradient(x)."
    )


_quantize = jax.jit(_round, static_argnums=(0, 1))


def _stored_scale(scale: jax.Array, dtype: np.dtype) -> jax.Array:
    """A given scale rounded up to `dtype`. A traced one that is not positive shows as NaN."""
    scale = _exact.widen(scale)
    return jnp.where(scale > 0, _exact.round_up(scale, dtype), jnp.nan).astype(dtype)


def dequantize(q: QTensor, dtype: Any = None) -> jax.Array:
    """The values `scale * (code - offset)`, rounded once to `dtype`, which defaults to `q.dtype`.

    >>> jq.dequantize(jq.quantize(jnp.array([0.0, 0.5, 7.0]), "int4")).tolist()
    [0.0, 0.0, 7.0]
    """
    if not isinstance(q, QTensor):
        raise TypeError(f"dequantize takes a QTensor, got {type(q).__name__}. See jq.quantize.")
    dtype = _inputs.as_float_dtype(q.dtype if dtype is None else dtype)
    _usage.record(q, "dequantize", "dequantized, and not an operand of a product")
    return _dequantize(parts_of(q), jax.dtypes.canonicalize_dtype(dtype))


_dequantize = jax.jit(elementwise.dequantize, static_argnums=1)


@jax.jit
def take_rows(q: QTensor, ids: jax.Array) -> jax.Array:
    """`jnp.take(dequantize(q), ids, axis=0)`, which gives NaN for an id out of range."""
    rows = _dequantize(parts_of(q[ids]), q.dtype)
    ids, count = ids.astype(jnp.int32), q.shape[0]
    inside = (ids >= -count) & (ids < count) | (count == 1)  # Flax ignores ids for a single row.
    return jnp.where(inside[..., None], rows, jnp.nan)
