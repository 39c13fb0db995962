"""`x @ w` on a GPU, beside XLA's bfloat16, the memory floor, and Qwix, PyTorch and GemLite.

Each result is checked before it is timed. A peer that is not installed is left out.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import runner
from product_cases import CASES, WEIGHTS, Case
from runner import Results, Timers, normal
from timing import gpu_timer

import jaxquant as jq
from jaxquant import testing

PEERS = ("Qwix", "PyTorch", "GemLite")
FAST = jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM


def prepare_bfloat16(k: int, n: int, m: int) -> Timers:
    # Compiled when its turn comes, so that XLA tunes it on an idle GPU.
    return {"bfloat16": lambda: gpu_timer(jnp.matmul, normal((m, k), 1), normal((k, n), 0))()}


def prepare(case: Case) -> Timers:
    x, w = normal((case.m, case.k), 1), normal((case.k, case.n), 0)
    scheme = WEIGHTS[case.work]
    if "blocks" in case.work:  # Packed along K, as a recipe does it.
        q = jq.quantize(w.T, scheme, implementation="xla").T
    else:
        q = jq.quantize(w, scheme, implementation="xla")
    x = x.astype(jnp.float32) if "float32" in case.work else x
    by_token = jq.Scheme(scheme.format, (128 if "blocks" in case.work else None,))
    left = jq.quantize(x, by_token) if " x " in case.work else x
    multiply = functools.partial(jq.matmul, precision=FAST if "fast" in case.work else None)

    def quantizing(x: jax.Array, q: jq.QTensor) -> jax.Array:
        return multiply(jq.quantize(x, by_token), q)

    on_the_fly = " x " in case.work and "alone" not in case.work
    call: Any = (jax.jit(quantizing), x, q) if on_the_fly else (jax.jit(multiply), left, q)
    reference = testing.oracle.matmul(left[-32:], q[:, -256:])
    testing.assert_product(call[0](*call[1:])[-32:, -256:], reference)
    timers = {"jaxquant": gpu_timer(*call)}
    if case.m == 1:
        words = jax.lax.bitcast_convert_type(q.packed.reshape(-1, 2048, 4), jnp.int32)
        timers["floor"] = gpu_timer(lambda words: words.sum(1), words)
    qwix_does_it = not any(word in case.work for word in ("alone", "fast", "blocks"))
    if case.with_peers and qwix_does_it and runner.has("qwix"):
        import qwix_peer

        if timer := runner.attempt(lambda: qwix_peer.prepare(case, x, w)):
            timers["Qwix"] = timer
    return timers


def prepare_torch(case: Case) -> Timers:
    import torch_peers

    return torch_peers.prepare(case)


def plot(results: dict[Case, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    works = ("int4", "int8", "fp8", "int8 x int8", "fp8 x fp8")
    cases = [c for c in results if c.with_peers and c[:2] == (4096, 14336) and c.work in works]
    cases = [c for c in cases if c.m in (1, 16, 128, 4096)]
    figure = Figure(figsize=(11.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for i, name in enumerate(("jaxquant", *PEERS)):
        shown = [(j, results[c]) for j, c in enumerate(cases) if results[c].get(name)]
        heights = [r["bfloat16"] / r[name] for _, r in shown]
        bars = axes.bar([j + 0.2 * i - 0.3 for j, _ in shown], heights, 0.2, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(cases)), [f"{c.work}\nM = {c.m}" for c in cases], fontsize=9)
    axes.set(
        ylabel="times as fast as bfloat16", title=f"4096 x 14336, {results[cases[0]]['device']}"
    )
    axes.legend(ncols=4, frameon=False)
    axes.margins(y=0.2)
    figure.savefig(path, dpi=110)


def main() -> None:
    options = runner.options(__doc__)
    sizes = sorted({case[:3] for case in CASES})
    # Jobs with peers take longest, so they share a round.
    cases = sorted(CASES, key=lambda case: not case.with_peers)
    jobs = [functools.partial(prepare, case) for case in cases]
    measured = runner.run(
        jobs + [functools.partial(prepare_bfloat16, *s) for s in sizes], options.workers
    )
    base = dict(zip(sizes, measured[len(cases) :], strict=True))
    results = {c: r | base[c[:3]] for c, r in sorted(zip(cases, measured, strict=False)) if r}
    if runner.has("torch"):
        cases = [c for c in results if c.with_peers and c.work not in ("nf4", "fp8 x fp8")]
        # GemLite takes longest to tune for many tokens, so those jobs share the last round.
        cases.sort(key=lambda case: 0 if "alone" in case.work else case.m)
        jobs = [functools.partial(prepare_torch, case) for case in cases]
        for case, peers in zip(cases, runner.run(jobs, options.workers), strict=True):
            results[case] |= peers

    header = ["K x N", "M", "Work", "bfloat16", "jaxquant", "Speed-up", *PEERS, "Floor"]
    rows = [
        [
            f"{c.k} x {c.n}",
            c.m,
            c.work,
            r["bfloat16"],
            r["jaxquant"],
            f"{r['bfloat16'] / r['jaxquant']:.2f}",
            *map(r.get, (*PEERS, "floor")),
        ]
        for c, r in results.items()
    ]
    runner.write(
        options.out / "products.md",
        measured[0],
        "Times are in microseconds.",
        runner.table(header, rows),
    )
    if runner.has("matplotlib"):
        plot(results, options.out / "products.png")


if __name__ == "__main__":
    main()
