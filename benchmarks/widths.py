"""The portable kernel, each width of code, and "w4a8", beside XLA's bfloat16.

Each result is checked before it is timed. The portable rows are lowered as for an A100.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import products
import runner
from runner import Timers, normal
from timing import gpu_timer

import jaxquant as jq
from jaxquant import testing
from jaxquant.interop._building import Builder
from jaxquant.interop._gguf.block_types import QUANTIZED

SHAPES = (4096, 14336), (14336, 4096)
WORKS = (
    *("int4", "w4a16", "portable int4", "portable w4a16", "portable int8"),
    *("int2", "int3", "int5", "int6"),
)
BLOCK_BYTES = {"Q2_K": 84, "Q4_K": 144, "Q6_K": 210}
CASES = [
    *((work, m, k, n) for work in WORKS for m in (1, 16) for k, n in SHAPES),
    *((work, m, *SHAPES[0]) for work in ("Q2_K", "Q4_K") for m in (1, 16)),
    *(("Q6_K", m, k, n) for m in (1, 16) for k, n in SHAPES),
    *(("w4a8", m, k, n) for m in (16, 4096) for k, n in SHAPES),
    ("int8", 3, 3584, 18944),
]


@dataclasses.dataclass(frozen=True, repr=False)
class _Ampere(jax.sharding.AbstractDevice):
    """This card, but with the instructions of compute capability 8.0."""

    core_count: int
    shared_memory_per_block_optin: int
    compute_capability: str = "8.0"


def as_ampere() -> contextlib.AbstractContextManager[None]:
    real = jax.devices()[0]
    sizes = real.core_count, real.shared_memory_per_block_optin
    card = _Ampere("Ampere", real.core_count, "cuda", *sizes)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card))


def imported(kind: str, k: int, n: int) -> jq.QTensor:
    """What `load_gguf` gives for random bytes. Those below 48 make small, finite factors."""
    scheme, decode = QUANTIZED[kind]

    def read(rows: slice) -> list[np.ndarray]:
        count = rows.stop - rows.start
        size = count * k // 256, BLOCK_BYTES[kind]
        blocks = np.random.default_rng(rows.start).integers(48, size=size, dtype=np.uint8)
        return [array.reshape(count, -1) for array in decode(blocks)]

    return Builder(jnp.bfloat16, widen=False).quantized(scheme, (n, k), jnp.bfloat16, read)


def weight_for(name: str, floats: jax.Array) -> jq.QTensor:
    if name.startswith("w4"):
        weight = jq.quantize_params(lambda w, x: x @ w, floats, name, data=[floats[:, 0]])
        return weight if isinstance(weight, jq.QTensor) else weight.codes
    if name in BLOCK_BYTES:
        return imported(name, *floats.shape).T
    if name == "int8":
        return jq.quantize(floats, jq.Scheme(name, (None, 1)))
    return jq.quantize(floats, jq.Scheme(name, (128, 1), scale_dtype=jnp.bfloat16))


def prepare(work: str, m: int, k: int, n: int) -> Timers:
    x, portable = normal((m, k), 1), work.startswith("portable")
    with jq.implementation("xla"):
        weight = weight_for(work.split()[-1], normal((k, n), 0))

    def as_input(x: jax.Array) -> jax.Array | jq.QTensor:
        return jq.quantize(x, jq.Scheme("int8", (None,))) if work == "w4a8" else x

    def multiply(x: jax.Array, weight: jq.QTensor) -> jax.Array:
        return jq.matmul(as_input(x), weight, implementation="portable" if portable else "pallas")

    expected = testing.oracle.matmul(as_input(x[-32:]), weight[:, -256:])
    with as_ampere() if portable else contextlib.nullcontext():
        testing.assert_product(jax.jit(multiply)(x, weight)[-32:, -256:], expected)
        return {"jaxquant": gpu_timer(multiply, x, weight)}


def main() -> None:
    options = runner.options(__doc__)
    sizes = sorted({case[1:] for case in CASES})
    jobs = [functools.partial(prepare, *case) for case in CASES]
    jobs += [functools.partial(products.prepare_bfloat16, k, n, m) for m, k, n in sizes]
    measured = runner.run(jobs, options.workers)
    baselines = dict(zip(sizes, measured[len(CASES) :], strict=True))
    rows = []
    for (work, m, k, n), result in zip(CASES, measured, strict=False):
        base, ours = baselines[m, k, n]["bfloat16"], result.get("jaxquant")
        rows.append([work, m, f"{k} x {n}", base, ours, ours and f"{base / ours:.2f}"])
    table = runner.table(["Work", "M", "K x N", "bfloat16", "jaxquant", "Speed-up"], rows)
    note = (
        "Times are in microseconds. Integers are in groups of 128, and int8 has a scale for each "
        'channel. The portable rows are lowered as for an A100. "w4a8" has groups of 256, and '
        "its time includes quantizing x."
    )
    runner.write(options.out / "widths.md", measured[0], note, table)


if __name__ == "__main__":
    main()
