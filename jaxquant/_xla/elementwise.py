"""Quantizing and dequantizing, and their gradients.

`scale` and `offset` have one entry per block. A `scale` of None means: calibrate both on `x`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import _blocks, _calibration, _codec, _exact, _rounding
from jaxquant._blocks import Block
from jaxquant._parts import Parts, effective_scale
from jaxquant._rounding import Gradients, Rounding
from jaxquant._scheme import QParams


class _Rounded:
    """`x` on its way to codes."""

    def __init__(self, how: Rounding, x: jax.Array, params: QParams, key: jax.Array | None) -> None:
        x, block = _exact.widen(x), how.layout.block(x.ndim)
        self.scale, self.offset = (
            _blocks.expand(p.astype(x.dtype), x.shape, block)
            for p in (
                params.scale,
                jnp.zeros((1,) * x.ndim) if params.offset is None else params.offset,
            )
        )
        self.ratio = _exact.divide(x, self.scale)
        self.noise = None if key is None else jax.random.uniform(key, x.shape, x.dtype)
        self.codes = _codec.encode(self.ratio, how.format, self.offset, self.noise)
        self.values = _codec.decode(self.codes, how.format).astype(x.dtype)
        self.steps = jnp.where(x == x, self.values - self.offset, x)


def forward(
    how: Rounding, x: jax.Array, params: QParams | None, key: jax.Array | None
) -> tuple[jax.Array, QParams | None]:
    """Stored codes or fake-quantized values, and the parameters if they had to be calibrated."""
    used = params or _calibration.calibrate(x, how.layout.scheme)
    rounded = _Rounded(how, x, used, key)
    if how.fake:
        result = _scaled(rounded.steps, rounded.scale, x.dtype)
    else:
        result = how.layout.store(rounded.values if how.layout.held else rounded.codes)
    return result, None if params else used


def backward(
    how: Rounding,
    clips: bool,
    wanted: Gradients,
    x: jax.Array,
    params: QParams,
    key: jax.Array | None,
    cotangent: jax.Array,
) -> Gradients:
    """The gradients of `forward`. Unless `clips`, every element counts as inside."""
    r = _Rounded(how, x, params, key)
    unclipped = _codec.round_steps(r.ratio, r.noise) + r.offset
    inside = _rounding.is_inside(r.ratio, unclipped, how.format) | (not clips)
    if how.fake:
        terms = _rounding.fake_terms(
            cotangent.astype(r.ratio.dtype), r.ratio, r.steps, r.scale, inside
        )
    else:
        dcode = how.layout.to_logical_order(cotangent)
        terms = _rounding.quantize_terms(dcode, _exact.divide(dcode, r.scale), r.ratio, inside)
    return _summed(
        terms._replace(input=terms.input.astype(x.dtype)), wanted, how.layout.block(x.ndim)
    )


def dequantize(parts: Parts, dtype: np.dtype) -> jax.Array:
    """`scale * (code - offset)`, rounded once to `dtype`."""
    return _scaled(*factors(parts, _working_dtype(parts, dtype)), dtype)


def dequantize_backward(wanted: Gradients, parts: Parts, dy: jax.Array) -> Gradients:
    working = _working_dtype(parts, dy.dtype)
    terms = _rounding.dequantize_terms(dy.astype(working), *factors(parts, working))
    return _summed(
        terms._replace(input=parts.layout.to_stored_order(terms.input)), wanted, parts.block
    )


def factors(parts: Parts, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """`code - offset` for each element, and a scale that broadcasts against it."""
    shape, block = parts.shape, parts.block
    steps = _codec.decode(parts.codes(), parts.layout.format).astype(dtype)
    if parts.offset is not None:
        steps -= _blocks.expand(parts.offset.astype(dtype), shape, block)
    scale = effective_scale(parts.scale, parts.tensor_scale, dtype)
    return steps, _blocks.expand(scale, shape, block)


def _working_dtype(parts: Parts, dtype: np.dtype) -> np.dtype:
    return _exact.working_dtype(dtype, parts.scale.dtype, parts.packed.dtype)


def _scaled(steps: jax.Array, scale: jax.Array, dtype: np.dtype) -> jax.Array:
    return _exact.narrow(_exact.flush(steps * _exact.flush(scale)), dtype, keep=jnp.isinf(steps))


def _summed(terms: Gradients, wanted: Gradients, block: Block) -> Gradients:
    return Gradients(
        terms.input if wanted.input else None,
        _blocks.reduce(jnp.sum, terms.scale, block) if wanted.scale else None,
        _blocks.reduce(jnp.sum, terms.offset, block) if wanted.offset else None,
    )
