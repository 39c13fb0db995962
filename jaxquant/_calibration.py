"""Scales and offsets from data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _blocks, _exact
from jaxquant._parts import effective_scale
from jaxquant._scheme import QParams, Scheme, format_of

_E4M3_MAX = 448.0


def calibrate(x: jax.Array, scheme: Scheme, tensor_scale: jax.Array | None = None) -> QParams:
    """Parameters for `x`, under `tensor_scale` if one is given."""
    block = _blocks.per_axis(scheme.block, x.shape)
    # Reductions do not carry NaN on every back end, and all of them carry Inf.
    x = jnp.where(x == x, x, jnp.inf)
    if scheme.symmetric:
        high = _exact.widen(_blocks.reduce(jnp.max, jnp.abs(x), block))
        return from_range(-high, high, scheme, tensor_scale)
    low, high = (_exact.widen(_blocks.reduce(extreme, x, block)) for extreme in (jnp.min, jnp.max))
    return from_range(low, high, scheme, tensor_scale)


def from_range(
    low: jax.Array,
    high: jax.Array,
    scheme: Scheme,
    tensor_scale: jax.Array | None = None,
    divide: Callable[..., jax.Array] = _exact.divide,
) -> QParams:
    """Parameters for blocks whose values span `low` to `high`. Kernels pass their own `divide`."""
    fmt = format_of(scheme)
    factor: jax.Array | float = 1.0
    if scheme.symmetric:
        extent = jnp.maximum(-low, high)
        steps = (fmt.hi - fmt.lo) / 2 if scheme.calibration == "full_range" else fmt.largest
    else:
        overflows = high - low == np.inf
        extent = jnp.where(overflows, high * 0.5 - low * 0.5, high - low)
        factor, steps = jnp.where(overflows, 2, 1).astype(extent.dtype), fmt.hi - fmt.lo
    finite = extent < np.inf

    def per_step(steps: float) -> jax.Array:
        return jnp.maximum(divide(extent, steps) * factor, _exact.TINY)

    scale = per_step(steps)
    if scheme.scale_dtype == jnp.float8_e4m3fn and tensor_scale is None:
        counted = finite & (extent > 0)
        largest = jnp.max(per_step(steps * _E4M3_MAX), where=counted, initial=0, keepdims=True)
        tensor_scale = _exact.round_up(jnp.where(largest == 0, 1, largest), jnp.float32)
        tensor_scale = tensor_scale.astype(jnp.float32)
    if tensor_scale is not None:
        # The two roundings can put the largest block's scale just past 448.
        scale = jnp.clip(divide(scale, tensor_scale), _exact.TINY, _E4M3_MAX)
    scale = _exact.round_up(jnp.where(extent == 0, 1, scale), scheme.scale_dtype)
    scale = jnp.where(finite, scale, np.nan).astype(scheme.scale_dtype)
    if scheme.symmetric:
        return QParams(scale, None, tensor_scale)

    step = effective_scale(scale, tensor_scale, low.dtype)
    offset = jnp.clip(fmt.lo - jnp.round(divide(low, step)), fmt.lo, fmt.hi)
    return QParams(scale, jnp.where(step == step, offset, 0).astype(fmt.code_dtype), tensor_scale)
