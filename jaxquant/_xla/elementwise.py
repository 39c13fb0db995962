"""Quantizing and dequantizing."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _blocks, _codec, _exact
from jaxquant._parts import Parts, assemble, effective_scale
from jaxquant._scheme import QParams, Scheme, format_of


def quantize(
    x: jax.Array, scheme: Scheme, params: QParams, key: jax.Array | None, last: tuple[int, ...]
) -> Parts:
    """Codes for `x`, which is in its working dtype, with the axes `last` stored last."""
    block = _blocks.per_axis(scheme.block, x.shape)
    scale = effective_scale(params.scale, params.tensor_scale, x.dtype)
    ratio = _exact.divide(x, _blocks.expand(scale, x.shape, block))
    offset = None if params.offset is None else _blocks.expand(params.offset, x.shape, block)
    noise = None if key is None else jax.random.uniform(key, x.shape, x.dtype)
    codes = _codec.encode(ratio, format_of(scheme), offset, noise)
    return assemble(scheme, codes, params.scale, params.offset, params.tensor_scale, last)


def dequantize(parts: Parts, dtype: np.dtype) -> jax.Array:
    """`scale * (code - offset)`, rounded once to `dtype`."""
    steps, scale = factors(parts, _exact.working_dtype(dtype, parts.scale.dtype))
    return _exact.narrow(_exact.flush(steps * _exact.flush(scale)), dtype, keep=jnp.isinf(steps))


def factors(parts: Parts, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """`code - offset` for each element, and a scale that broadcasts against it."""
    shape, block = parts.shape, parts.block
    steps = _codec.decode(parts.codes(), parts.layout.format).astype(dtype)
    if parts.offset is not None:
        steps -= _blocks.expand(parts.offset.astype(dtype), shape, block)
    scale = effective_scale(parts.scale, parts.tensor_scale, dtype)
    return steps, _blocks.expand(scale, shape, block)
