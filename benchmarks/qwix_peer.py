"""Qwix's product, for the formats that it shares with jaxquant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from product_cases import WEIGHTS, Case
from timing import gpu_timer

from jaxquant import testing


def prepare(case: Case, x: jax.Array, w: jax.Array) -> Callable[[], float]:
    """A timer for the faster of the weight's two layouts."""
    timers = [_in_layout(case, x, *layout) for layout in ((w, 0), (w.T, 1))]
    return lambda: min(timer() for timer in timers)


def _in_layout(case: Case, x: jax.Array, w: jax.Array, contracted: int) -> Callable[[], float]:
    scheme, both = WEIGHTS[case.work], " x " in case.work
    group = (scheme.block or (None,))[0]
    qtype = case.work if case.work in ("nf4", "mxfp4", "nvfp4") else jnp.dtype(str(scheme.format))
    q = qwix.quantize(
        w,
        qtype,
        channelwise_axes=[1 - contracted],
        tiled_axes={contracted: group} if group else {},
        calibration_method="absmax" if scheme.symmetric else "minmax",
    )

    @jax.jit
    def product(x: jax.Array, q: Any) -> jax.Array:
        left = qwix.quantize(x, qtype, channelwise_axes=[0]) if both else x
        return qwix.dot_general(left, q, (((1,), (contracted,)), ((), ())))

    values = jnp.moveaxis(qwix.dequantize(q), contracted, 0)[:, -256:]
    reference = testing.oracle.matmul(x[-32:], values)
    testing.assert_product(product(x, q)[-32:, -256:], reference, tolerance=5e-2 if both else 1e-2)
    return gpu_timer(product, x, q)
