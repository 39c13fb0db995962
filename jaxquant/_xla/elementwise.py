"""Quantizing and dequantizing."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _blocks, _codec, _exact
from jaxquant._parts import Parts, assemble
from jaxquant._scheme import QParams, Scheme, format_of
from jaxquant._xla.calibration import effective_scale


def quantize(
    x: jax.Array, scheme: Scheme, params: QParams, key: jax.Array | None, last: tuple[int, ...]
) -> Parts:
    """Codes for `x`, which is in its working dtype, with the blocked axes in `last` stored last."""
    block = _blocks.per_axis(scheme.block, x.shape)
    scale = effective_scale(params.scale, params.tensor_scale, x.dtype)
    ratio = _exact.divide(x, _blocks.expand(scale, x.shape, block))
    offset = None if params.offset is None else _blocks.expand(params.offset, x.shape, block)
    noise = None if key is None else jax.random.uniform(key, x.shape, x.dtype)
    codes = _codec.encode(ratio, format_of(scheme), offset, noise)
    return assemble(scheme, codes, params.scale, params.offset, params.tensor_scale, last)


def dequantize(parts: Parts, dtype: np.dtype) -> jax.Array:
    """`scale * (code - offset)`, rounded once to `dtype`."""
    working = _exact.working_dtype(dtype, parts.scale.dtype)
    shape, block = parts.shape, parts.block
    values = _codec.decode(parts.codes(), parts.layout.format).astype(working)
    if parts.offset is not None:
        values -= _blocks.expand(parts.offset.astype(working), shape, block)
    scale = _exact.flush(effective_scale(parts.scale, parts.tensor_scale, working))
    return _exact.narrow(
        _exact.flush(values * _blocks.expand(scale, shape, block)), dtype, keep=jnp.isinf(values)
    )
