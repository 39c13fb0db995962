"""`x @ w` on a GPU: jaxquant beside XLA's bfloat16 and Qwix. Each result is checked, then timed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from timing import gpu_microseconds

import jaxquant as jq
from jaxquant import testing

SHAPES = ((4096, 14336), (14336, 4096))
TOKENS = (1, 16)
SCHEMES = {
    "int4": jq.Scheme("int4", (128, 1), scale_dtype=jnp.bfloat16),
    "int4 affine": jq.Scheme("int4", (128, 1), symmetric=False, scale_dtype=jnp.bfloat16),
    "int8": jq.Scheme("int8", (None, 1)),
}


def time_jaxquant(x: jax.Array, w: jax.Array, scheme: jq.Scheme) -> float:
    q = jq.quantize(w, scheme)
    testing.assert_product((x @ q)[:, ::61], testing.oracle.matmul(x, q[:, ::61]))
    return gpu_microseconds(jq.matmul, x, q)


def time_qwix(x: jax.Array, w: jax.Array, scheme: jq.Scheme) -> float:
    """The faster of the weight's two layouts."""

    def time_layout(stored: jax.Array, contracted: int) -> float:
        group = (scheme.block or (None,))[0]
        q = qwix.quantize(
            stored,
            jnp.dtype(str(scheme.format)),
            channelwise_axes=[1 - contracted],
            tiled_axes={contracted: group} if group else {},
            calibration_method="absmax" if scheme.symmetric else "minmax",
        )
        numbers: Any = ((1,), (contracted,)), ((), ())
        product = jax.jit(functools.partial(qwix.dot_general, dimension_numbers=numbers))
        values = jnp.moveaxis(qwix.dequantize(q), contracted, 0)[:, ::61]
        reference = testing.oracle.matmul(x, values)
        testing.assert_product(product(x, q)[:, ::61], reference, tolerance=1e-2)
        return gpu_microseconds(product, x, q)

    return min(time_layout(w, 0), time_layout(w.T, 1))


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; times in microseconds\n")
    print("| Weight | K x N | M | bfloat16 | Qwix | jaxquant | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for k, n in SHAPES:
        w = jax.random.normal(jax.random.key(0), (k, n), jnp.bfloat16)
        for m in TOKENS:
            x = jax.random.normal(jax.random.key(1), (m, k), jnp.bfloat16)
            base = gpu_microseconds(jnp.matmul, x, w)
            for name, scheme in SCHEMES.items():
                peer, ours = time_qwix(x, w, scheme), time_jaxquant(x, w, scheme)
                print(
                    f"| {name} | {k} x {n} | {m} | {base:.1f} | {peer:.1f} | {ours:.1f} "
                    f"| {base / ours:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
