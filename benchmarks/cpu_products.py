"""Quantized products beside float32 on a CPU: time, and temporary memory."""

import functools

import jax
import jax.numpy as jnp
from timing import wall_seconds

import jaxquant as jq
from jaxquant import testing

SIZE = 4096
SCHEMES = {
    "int4, groups of 128": jq.Scheme("int4", (128, 1), scale_dtype=jnp.bfloat16),
    "int4 affine, groups of 128": jq.Scheme(
        "int4", (128, 1), symmetric=False, scale_dtype=jnp.bfloat16
    ),
    "int8, per channel": jq.Scheme("int8", (None, 1)),
}


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    w = jnp.asarray(testing.make_array("normal", (SIZE, SIZE)))
    print("| Weight | M | float32, ms | jaxquant, ms | Ratio | Temporary, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, scheme in SCHEMES.items():
        q = jq.quantize(w, scheme)
        for m in (1, 16, 512):
            x = jnp.asarray(testing.make_array("normal", (m, SIZE), seed=1))
            ours = jax.jit(jq.matmul).lower(x, q).compile()
            testing.assert_product(ours(x, q), testing.oracle.matmul(x, q))
            calls = functools.partial(jax.jit(jnp.matmul), x, w), functools.partial(ours, x, q)
            base, seconds = wall_seconds(calls, rounds=51 if m < 512 else 9)
            temporary = ours.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
            print(
                f"| {name} | {m} | {1e3 * base:.1f} | {1e3 * seconds:.1f} | {seconds / base:.2f} "
                f"| {temporary / 1e6:.1f} |"
            )


if __name__ == "__main__":
    main()
