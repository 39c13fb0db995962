"""AdamW with 8-bit and 4-bit state on a GPU: a step's time and memory, and a training run's loss.

    python benchmarks/optimizers.py

The model is a small Llama, which learns the bytes of Python's own help topics from scratch.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import runner
import training_loss
from flax import nnx
from jax.experimental.mosaic.gpu import profiler
from timing import wall_seconds

import jaxquant as jq

type Factory = Callable[..., optax.GradientTransformation]

OPTIMIZERS: dict[str, Factory] = {
    "optax.adamw": optax.adamw,
    "8 bits": jq.optim.adamw,
    "4 bits": functools.partial(jq.optim.adamw, bits=4),
}
# Each has 2**26 parameters.
TREES = {"One matrix": [(8192, 8192)], "16 matrices": [(1024, 4096)] * 16}
CONFIG = dataclasses.replace(
    training_loss.CONFIG, hidden_size=128, intermediate_size=384, head_dim=64
)
STEPS, BATCH, SEEDS, WARM_UP, RUN = 2000, 16, (0, 1, 2), 100, 50


@dataclasses.dataclass
class Steps:
    """Steps that each take what the last one gave, since that was donated."""

    compiled: jax.stages.Compiled
    carried: tuple[Any, Any]
    gradients: Any
    # The profiler would jit anything that lacks these.
    lower = trace = NotImplemented

    def __call__(self) -> Any:
        for _ in range(RUN):
            self.carried = self.compiled(*self.carried, self.gradients)
        return self.carried

    def kernel_microseconds(self) -> float:
        profile = profiler.Cupti(finalize=False).measure(self)
        return statistics.median(1e3 * profile()[1] / RUN for _ in range(3))


def prepare_step(name: str, tree: str, implementation: Any = "auto") -> runner.Timers:
    """An update and `apply_updates`, which write over the parameters and the state."""
    optimizer = OPTIMIZERS[name](1e-3)

    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    shapes = TREES[tree]
    gradients = [runner.normal(shape, i).astype(jnp.float32) for i, shape in enumerate(shapes)]
    params = jax.tree.map(jnp.zeros_like, gradients)
    carried = params, optimizer.init(params)
    with jq.implementation(implementation):
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carried, gradients).compile()
    run = Steps(compiled, carried, gradients)
    # Under a constant gradient, Adam moves each parameter by the learning rate on each step.
    moved = -run()[0][0] * jnp.sign(gradients[0]) / (1e-3 * RUN)
    assert abs(float(jnp.median(moved)) - 1) < 0.1
    memory, count = compiled.memory_analysis(), sum(map(math.prod, shapes))
    assert memory is not None
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "clock": lambda: 1e6 * wall_seconds([run], 3)[0] / RUN,
        "kernels": run.kernel_microseconds,
        "state": lambda: sum(leaf.nbytes for leaf in jax.tree.leaves(run.carried[1])) / count,
        "peak": lambda: peak / count,
    }


def prepare_training(name: str) -> runner.Timers:
    """For each seed, the held-out loss, and over all seeds the largest spike."""
    optimizer = OPTIMIZERS[name](optax.warmup_cosine_decay_schedule(0, 2e-3, WARM_UP, STEPS))

    def train(key: jax.Array, batches: jax.Array, held_out: jax.Array) -> Any:
        model = training_loss.Llama(CONFIG, dtype=jnp.float32, scan=True, rngs=nnx.Rngs(key))

        def step(carried: Any, tokens: jax.Array) -> Any:
            params, state = carried
            value, gradients = jax.value_and_grad(loss)(params, tokens)
            updates, state = optimizer.update(gradients, state, params)
            return (optax.apply_updates(params, updates), state), value

        graph, params = nnx.split(model)
        loss = functools.partial(loss_of, graph)
        (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), batches)
        return loss(params, held_out), losses

    training, held_out = map(np.array, zip(*map(training_loss.windows, SEEDS), strict=True))
    batches = np.array([np.resize(own, (STEPS, BATCH, own.shape[1])) for own in training])
    keys = jax.vmap(jax.random.key)(np.array(SEEDS))
    held_out_losses, losses = jax.device_get(jax.jit(jax.vmap(train))(keys, batches, held_out))
    windows = np.lib.stride_tricks.sliding_window_view(losses[:, WARM_UP:], 51, axis=1)
    spikes = windows[..., -1] - np.median(windows[..., :-1], -1)
    return {"held out": held_out_losses.tolist, "spike": lambda: float(spikes.max())}


def loss_of(graph: nnx.GraphDef, params: nnx.State, tokens: jax.Array) -> jax.Array:
    logits = nnx.merge(graph, params)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def loss_row(name: str, results: runner.Results, baseline: runner.Results) -> list[str]:
    ratios = np.divide(results["held out"], baseline["held out"])
    each = ", ".join(f"{loss:.4f}" for loss in results["held out"])
    return [
        name,
        each,
        ", ".join(f"{r:.3f}" for r in ratios),
        f"{ratios.mean():.3f}",
        f"{results['spike']:.3f}",
    ]


def main() -> None:
    options = runner.options(__doc__)
    cases = [(name, tree, "auto") for tree in TREES for name in OPTIMIZERS]
    cases += [(name, "One matrix", "xla") for name in list(OPTIMIZERS)[1:]]
    jobs: list[Any] = [functools.partial(prepare_step, *case) for case in cases]
    jobs += [functools.partial(prepare_training, name) for name in OPTIMIZERS]
    results = runner.run(jobs, options.workers)
    steps, runs = dict(zip(cases, results, strict=False)), results[len(cases) :]
    rows = []
    for (name, tree, implementation), own in steps.items():
        baseline, figures = steps["optax.adamw", tree, "auto"], []
        for way in ("kernels", "clock"):
            figures += [f"{own[way]:.0f}", f"{own[way] / baseline[way]:.2f}"]
        figures += [f"{own['state']:.2f}", f"{own['peak']:.2f}"]
        rows.append([tree, name + " on XLA" * (implementation == "xla"), *figures])
    runner.write(
        options.out / "optimizers.md",
        results[0],
        "A step over 67M float32 parameters with `apply_updates`, in microseconds. The clock adds "
        "what the host takes to launch a step that does nothing else. Memory is in bytes for each "
        "parameter, and the peak is XLA's count with parameters and gradients.",
        runner.table(
            ["Parameters", "Optimizer", "Kernels", "Ratio", "Clock", "Ratio", "State", "Peak"], rows
        ),
        f"A Llama of {CONFIG.num_hidden_layers} layers and width {CONFIG.hidden_size}, trained "
        f"for {STEPS} steps on Python's help topics, without clipping, from three seeds. Losses "
        "are in nats per byte. A spike is a step's loss above the median of the 50 before it.",
        runner.table(
            ["Optimizer", "Held-out loss", "Ratio", "Mean ratio", "Largest spike"],
            [loss_row(name, own, runs[0]) for name, own in zip(OPTIMIZERS, runs, strict=True)],
        ),
    )


if __name__ == "__main__":
    main()
