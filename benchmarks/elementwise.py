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
from timing import gpu_microseconds

import jaxquant as jq
from jaxquant import testing

SHAPE = (8192, 8192)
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


def works(scheme: jq.Scheme, x: jax.Array, dy: jax.Array) -> Iterator[Work]:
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


def measure(work: Work) -> tuple[int, float, float]:
    """The bytes moved, and the microseconds on the kernel and on XLA."""
    results, times = [], []
    for implementation in ("pallas", "xla"):
        with jq.implementation(implementation):
            results.append(jax.jit(work.fn)(*work.args))
            times.append(gpu_microseconds(work.fn, *work.args))
    for ours, expected in zip(*map(jax.tree.leaves, results), strict=True):
        if "backward" in work.name and ours.size < work.args[0].size:
            testing.assert_product(ours, np.float64(expected), tolerance=5e-3)
        elif not jnp.array_equal(ours, expected):
            testing.assert_equal(ours, expected)
    return nbytes((work.args, results[0])) + work.reread, times[0], times[1]


def time_qwix(scheme: jq.Scheme, x: jax.Array) -> float:
    import qwix

    block = (1, 1, *(scheme.block or (None, None)))[-2:]
    quantize = functools.partial(
        qwix.quantize,
        qtype=jnp.dtype(str(scheme.format).lstrip("u")),
        channelwise_axes=[axis for axis, size in enumerate(block) if size == 1],
        tiled_axes={axis: size for axis, size in enumerate(block) if size and size > 1},
        calibration_method="absmax" if scheme.symmetric else "minmax",
    )
    return gpu_microseconds(quantize, x)


def main() -> None:
    x, dy = (jax.random.normal(jax.random.key(seed), SHAPE, jnp.bfloat16) for seed in (0, 1))
    copy_rate = 2 * x.nbytes / gpu_microseconds(lambda x: x + 1, x)
    print(f"{jax.devices()[0].device_kind}: a copy moves {copy_rate / 1e6:.2f} TB/s\n")
    print("| Scheme | Work | Kernel, us | Of a copy's rate | XLA, us | Qwix, us |")
    print("|---|---|--:|--:|--:|--:|")
    for name, scheme in SCHEMES.items():
        for work in works(scheme, x, dy):
            moved, ours, xla = measure(work)
            peer = f"{time_qwix(scheme, x):.1f}" if work.name == "calibrate and quantize" else ""
            share = moved / ours / copy_rate
            print(
                f"| {name} | {work.name} | {ours:.1f} | {share:.0%} | {xla:.1f} | {peer} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
