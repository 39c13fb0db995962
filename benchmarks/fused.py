"""A Linen model under `jq.fuse` beside its NNX twin, and the time that tracing takes by depth.

`--tiny` checks the values at small sizes and takes the clock's times, which works on a CPU.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import jaxquant as jq
from jaxquant import testing

RECIPES = ("w4a16", "w8a16", "w8a8", "fp8")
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
        (lambda model, x: model(x), jq.nnx.quantize_model(model, recipe)),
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


def main() -> None:
    import runner
    import timing

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "measured")
    options = parser.parse_args()
    depth, width, hidden = (1, 128, 256) if options.tiny else (2, 4096, 14336)

    rows = []
    for recipe in RECIPES:
        pairs = twins(recipe, depth, hidden, runner.normal((1, width), 0))
        for tokens in (1,) if options.tiny else (1, 16, 2048):
            x = runner.normal((tokens, width), 0)
            calls = [functools.partial(jax.jit(fn), weights, x) for fn, weights in pairs]
            testing.assert_product(calls[1](), calls[0](), tolerance=5e-3)
            if options.tiny:
                times = [1e6 * seconds for seconds in timing.wall_seconds(calls, 9)]
            else:
                times = [timing.gpu_timer(fn, weights, x)() for fn, weights in pairs]
            rows.append([recipe, tokens, *times, f"{times[1] / times[0]:.3f}"])

    tracing_seconds(1)  # The products' own traces are shared by all that follow.
    traces = [[n, *(f"{s:.3f}" for s in tracing_seconds(n))] for n in (10, 100)]
    paragraphs = (
        f"{depth} gated blocks of {width} x {hidden}, in microseconds:",
        runner.table(["Recipe", "Tokens", "NNX", "Linen under fuse", "Ratio"], rows),
        "Tracing, in seconds of CPU time:",
        runner.table(["Blocks", "NNX", "Linen under fuse", "Its second call"], traces),
    )
    if options.tiny:
        print(*paragraphs, sep="\n\n")
    else:
        runner.write(
            options.out / "fused.md", {"device": jax.devices()[0].device_kind}, *paragraphs
        )


if __name__ == "__main__":
    main()
