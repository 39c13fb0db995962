"""`ragged_dot` over 8 experts of 4096 x 14336 in int4, beside `lax.ragged_dot` in bfloat16.

Each token goes to two experts: either all to the same two, or each to two at random.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import runner
from product_cases import WEIGHTS
from runner import Timers, normal
from timing import gpu_timer

import jaxquant as jq
from jaxquant import testing

EXPERTS, K, N = 8, 4096, 14336
CASES = [(tokens, routing) for routing in ("same", "random") for tokens in (1, 4, 16)]


def prepare(tokens: int, routing: str) -> Timers:
    rng = np.random.default_rng(0)
    chosen = [
        rng.permutation(EXPERTS)[:2] if routing == "random" else (2, 5) for _ in range(tokens)
    ]
    sizes = np.bincount(np.concatenate(chosen), minlength=EXPERTS)
    x, w = normal((2 * tokens, K), 1), normal((EXPERTS, K, N), 0)
    q = jax.lax.map(lambda expert: jq.quantize(expert, WEIGHTS["int4"]), w)
    call, given = jax.jit(jq.ragged_dot), jnp.asarray(sizes, jnp.int32)
    y, ends = call(x, q, given), np.cumsum(sizes)
    for expert in np.flatnonzero(sizes):
        rows = slice(ends[expert] - sizes[expert], ends[expert])
        testing.assert_product(y[rows, -256:], testing.oracle.matmul(x[rows], q[expert, :, -256:]))
    return {
        "jaxquant": gpu_timer(call, x, q, given),
        "bfloat16": lambda: gpu_timer(jax.lax.ragged_dot, x, w, given)(),
    }


def main() -> None:
    options = runner.options(__doc__)
    results = runner.run([functools.partial(prepare, *case) for case in CASES], options.workers)
    rows = [
        [*case, r["bfloat16"], r["jaxquant"], f"{r['bfloat16'] / r['jaxquant']:.2f}"]
        for case, r in zip(CASES, results, strict=True)
    ]
    table = runner.table(["Tokens", "Experts", "bfloat16", "jaxquant", "Speed-up"], rows)
    runner.write(options.out / "experts.md", results[0], "Times are in microseconds.", table)


if __name__ == "__main__":
    main()
