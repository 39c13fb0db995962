"""A Linen model under `jq.fuse` beside its NNX twin.

`--tiny` works on a CPU. It takes the clock's times at small sizes, and that of tracing by depth.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import runner
import timing
from flax import linen as nn
from flax import nnx
from runner import Timers

import jaxquant as jq
from jaxquant import testing

RECIPES = ("w4a16", "w8a16", "w8a8", "fp8")
SIZES = {False: (2, 4096, 14336), True: (1, 128, 256)}  # Depth, width and hidden, by `--tiny`.
LAYER: dict[str, Any] = {"use_bias": False, "dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


class LinenBlock(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = (nn.Dense(self.hidden, name=name, **LAYER)(x) for name in ("gate", "up"))
        return x + nn.Dense(x.shape[-1], name="down", **LAYER)(nn.silu(gate) * up)


class Block(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.gate = nnx.Linear(width, hidden, rngs=rngs, **LAYER)
        self.up = nnx.Linear(width, hidden, rngs=rngs, **LAYER)
        self.down = nnx.Linear(hidden, width, rngs=rngs, **LAYER)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = self.gate(x), self.up(x)
        return x + self.down(nnx.silu(gate) * up)


def twins(recipe: str, depth: int, hidden: int, x: Any) -> list[tuple[Callable[..., Any], Any]]:
    """`(fn, weights)` for NNX and for Linen, which are quantized apart from the same floats."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(x.shape[-1], hidden, rngs) for _ in range(depth)))
    linen = nn.Sequential([LinenBlock(hidden) for _ in range(depth)])
    layers = nnx.to_pure_dict(nnx.state(model))["layers"]
    variables = {"params": {f"layers_{index}": layer for index, layer in layers.items()}}
    return [
        (jq.fuse(lambda model, x: model(x)), jq.nnx.quantize_model(model, recipe)),
        (
            jq.fuse(linen.apply, strict=True),
            jq.quantize_params(linen.apply, variables, recipe, data=[x]),
        ),
    ]


def tracing_seconds(depth: int) -> list[float]:
    """The CPU time to trace each twin, and then for a second call of the fused one."""
    x = jax.ShapeDtypeStruct((1, 128), jnp.bfloat16)
    seconds = []
    pairs = twins("w4a16", depth, 256, x)
    for fn, weights in [*pairs, pairs[1]]:
        start = time.process_time()
        jax.make_jaxpr(functools.partial(fn))(weights, x)
        seconds.append(time.process_time() - start)
    return seconds


def prepare(recipe: str, tokens: int, tiny: bool) -> Timers:
    depth, width, hidden = SIZES[tiny]
    x = runner.normal((tokens, width), 0)
    pairs = dict(zip(("NNX", "Linen"), twins(recipe, depth, hidden, x), strict=True))
    calls = {name: functools.partial(jax.jit(fn), w, x) for name, (fn, w) in pairs.items()}
    testing.assert_product(calls["Linen"](), calls["NNX"](), tolerance=5e-3)

    def by_the_clock(name: str) -> float:
        return 1e6 * timing.wall_seconds([calls[name]], 9)[0]

    if tiny:
        return {name: functools.partial(by_the_clock, name) for name in pairs}
    return {name: timing.gpu_timer(fn, weights, x) for name, (fn, weights) in pairs.items()}


def main() -> None:
    options = runner.options(__doc__, tiny=True)
    cases = [(r, tokens) for r in RECIPES for tokens in ((1,) if options.tiny else (1, 16, 2048))]
    jobs = [functools.partial(prepare, *case, options.tiny) for case in cases]
    results = runner.run(jobs, options.workers)
    rows = [
        [*case, r["NNX"], r["Linen"], f"{r['Linen'] / r['NNX']:.3f}"]
        for case, r in zip(cases, results, strict=True)
    ]
    table = runner.table(["Recipe", "Tokens", "NNX", "Linen under fuse", "Ratio"], rows)
    note = "{} gated blocks of {} x {}, in microseconds:".format(*SIZES[options.tiny])
    if not options.tiny:
        return runner.write(options.out / "fused.md", results[0], note, table)
    tracing_seconds(1)  # The products' own traces are shared by all that follow.
    traces = [[n, *(f"{s:.3f}" for s in tracing_seconds(n))] for n in (10, 100)]
    print(note, table, "Tracing, in seconds of CPU time:", sep="\n\n", end="\n\n")
    print(runner.table(["Blocks", "NNX", "Linen under fuse", "Its second call"], traces))


if __name__ == "__main__":
    main()
