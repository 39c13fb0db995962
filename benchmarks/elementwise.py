"""The elementwise kernels on a GPU, beside a copy, jaxquant's own XLA path and Qwix.

Each kernel's result is compared with the XLA path's, which the tests hold to the oracle.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import runner
from runner import Timers, normal
from timing import gpu_timer

import jaxquant as jq
from jaxquant import testing

SHAPE = (8192, 8192)
WORKS = 8
SCHEMES = {
    "int8 by token": jq.Scheme("int8", (None,)),
    "fp8 by token": jq.Scheme("float8_e4m3fn", (None,)),
    "int4 groups": jq.Scheme("int4", (128,), scale_dtype=jnp.bfloat16),
    "int4 affine groups of K": jq.Scheme(
        "int4", (128, 1), symmetric=False, scale_dtype=jnp.bfloat16
    ),
    "int8 by channel": jq.Scheme("int8", (None, 1)),
    "uint8 by tensor": jq.Scheme("uint8"),
}


@dataclasses.dataclass(frozen=True)
class Work:
    """A call, and the bytes that it has to read a second time."""

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    reread: int = 0


def works(scheme: jq.Scheme) -> Iterator[Work]:
    x, dy = normal(SHAPE, 0), normal(SHAPE, 1)
    with jq.implementation("xla"):
        q, held = jq.quantize(x, scheme), jq.quantize(x, scheme, differentiable=True)
    given = {"scale": held.scale * 0.8, "offset": held.offset}
    # A block that spans every row cannot be held on chip.
    reread = x.nbytes if scheme.block in (None, (None, 1)) else 0

    def quantize(x: jax.Array, given: Any, differentiable: bool = False) -> jq.QTensor:
        return jq.quantize(x, scheme, differentiable=differentiable, **given)

    def fake(x: jax.Array, given: Any) -> jax.Array:
        return jq.fake_quantize(x, scheme, **given)

    def backward(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda cotangent, *args: jax.vjp(fn, *args)[1](cotangent)

    def with_scale(scale: jax.Array, q: jq.QTensor) -> jax.Array:
        return jq.dequantize(dataclasses.replace(q, scale=scale))

    yield Work("calibrate and quantize", quantize, (x, {}), reread)
    yield Work("calibrate and fake_quantize", fake, (x, {}), reread)
    yield Work("quantize", quantize, (x, given))
    yield Work("fake_quantize", fake, (x, given))
    yield Work("dequantize", jq.dequantize, (q,))
    yield Work("fake_quantize, backward", backward(fake), (dy, x, given))
    yield Work(
        "quantize, backward",
        backward(functools.partial(quantize, differentiable=True)),
        (held, x, given),
    )
    yield Work(
        "dequantize, backward", lambda dy, q: backward(with_scale)(dy, q.scale, q)[0], (dy, q)
    )


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def prepare(name: str, index: int) -> Timers:
    work = list(works(SCHEMES[name]))[index]
    results, timers = [], []
    for implementation in ("pallas", "xla"):
        with jq.implementation(implementation):
            results.append(jax.jit(work.fn)(*work.args))
            timers.append(gpu_timer(work.fn, *work.args))
    for ours, expected in zip(*map(jax.tree.leaves, results), strict=True):
        if "backward" in work.name and ours.size < np.prod(SHAPE):
            testing.assert_product(ours, np.float64(expected), tolerance=5e-3)
        elif not jnp.array_equal(ours, expected):
            testing.assert_equal(ours, expected)
    moved = nbytes((work.args, results[0])) + work.reread
    return {
        "work": lambda: work.name,
        "bytes": lambda: moved,
        "call": timers[0],
        # Given scales are first rounded, and partial sums last added, by kernels of a few us.
        "kernel": functools.partial(timers[0], longer_than=15),
        "xla": timers[1],
        **(prepare_qwix(SCHEMES[name], work.args[0]) if index == 0 else {}),
    }


def prepare_qwix(scheme: jq.Scheme, x: jax.Array) -> Timers:
    if not runner.has("qwix"):
        return {}
    import qwix

    block = (1, 1, *(scheme.block or (None, None)))[-2:]
    quantize = functools.partial(
        qwix.quantize,
        qtype=jnp.dtype(str(scheme.format).lstrip("u")),
        channelwise_axes=[axis for axis, size in enumerate(block) if size == 1],
        tiled_axes={axis: size for axis, size in enumerate(block) if size and size > 1},
        calibration_method="absmax" if scheme.symmetric else "minmax",
    )
    return {"qwix": gpu_timer(quantize, x)}


def prepare_copy() -> Timers:
    x = normal(SHAPE, 0)
    timer = gpu_timer(lambda x: x + 1, x)
    return {"rate": lambda: 2 * x.nbytes / timer()}


def main() -> None:
    options = runner.options(__doc__)
    cases = [(name, index) for name in SCHEMES for index in range(WORKS)]
    jobs: list[Callable[[], Timers]] = [
        prepare_copy,
        *(functools.partial(prepare, *case) for case in cases),
    ]
    copy, *results = runner.run(jobs, options.workers)
    rows = [
        [
            name,
            r["work"],
            r["kernel"],
            f"{r['bytes'] / r['kernel'] / copy['rate']:.0%}",
            r["call"],
            r["xla"],
            r.get("qwix"),
        ]
        for (name, _), r in zip(cases, results, strict=True)
        if r
    ]
    header = ["Scheme", "Work", "Kernel", "Of a copy's rate", "Whole call", "On XLA", "Qwix"]
    note = f"8192 x 8192 in bfloat16, in microseconds. A copy moves {copy['rate'] / 1e6:.2f} TB/s."
    runner.write(options.out / "elementwise.md", copy, note, runner.table(header, rows))


if __name__ == "__main__":
    main()
