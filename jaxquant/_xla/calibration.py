"""Scales and offsets from data."""

import jax
import jax.numpy as jnp

from jaxquant import _blocks, _exact
from jaxquant._parts import effective_scale
from jaxquant._scheme import QParams, Scheme, format_of

_E4M3_MAX = 448.0


def calibrate(x: jax.Array, scheme: Scheme, tensor_scale: jax.Array | None = None) -> QParams:
    """Parameters for `x`, which is in its working dtype, under `tensor_scale` if one is given."""
    fmt, block = format_of(scheme), _blocks.per_axis(scheme.block, x.shape)
    # Reductions do not carry NaN on every back end, and all of them carry Inf.
    x = jnp.where(jnp.isfinite(x), x, jnp.inf)
    if scheme.symmetric:
        extent, halved = _blocks.reduce(jnp.max, jnp.abs(x), block), jnp.zeros((), bool)
        steps = (fmt.hi - fmt.lo) / 2 if scheme.calibration == "full_range" else fmt.largest
    else:
        low, high = _blocks.reduce(jnp.min, x, block), _blocks.reduce(jnp.max, x, block)
        halved = jnp.isinf(high - low)
        extent, steps = jnp.where(halved, high / 2 - low / 2, high - low), fmt.hi - fmt.lo
    finite = jnp.isfinite(extent)

    def per_step(steps: float) -> jax.Array:
        return jnp.maximum(_exact.divide(extent, steps) * jnp.where(halved, 2, 1), _exact.TINY)

    scale = per_step(steps)
    if scheme.scale_dtype == jnp.float8_e4m3fn and tensor_scale is None:
        counted = finite & (extent > 0)
        largest = jnp.max(per_step(steps * _E4M3_MAX), where=counted, initial=0, keepdims=True)
        tensor_scale = _exact.round_up(jnp.where(largest == 0, 1, largest), jnp.float32)
        tensor_scale = tensor_scale.astype(jnp.float32)
    if tensor_scale is not None:
        # The two roundings can put the largest block's scale just past 448.
        scale = _exact.divide(scale, tensor_scale)
        scale = jnp.clip(scale, _exact.TINY, _E4M3_MAX)
    scale = _exact.round_up(jnp.where(extent == 0, 1, scale), scheme.scale_dtype)
    scale = jnp.where(finite, scale, jnp.nan).astype(scheme.scale_dtype)
    if scheme.symmetric:
        return QParams(scale, None, tensor_scale)

    step = effective_scale(scale, tensor_scale, x.dtype)
    offset = jnp.clip(fmt.lo - jnp.round(_exact.divide(low, step)), fmt.lo, fmt.hi)
    offset = jnp.where(step != step, 0, offset).astype(fmt.code_dtype)
    return QParams(scale, offset, tensor_scale)
