"""Tensor-parallel inference and a data-parallel training step, as two jax.distributed processes.

    python examples/sharded_mlp.py

That starts both processes on this machine, each with two simulated CPU devices. On a cluster, run
it on every host with --coordinator HOST:PORT --processes N --process I instead. Each result is
checked against one device's.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P

import jaxquant as jq

WIDTH, HIDDEN, TOKENS = 256, 1024, 128


class MLP(nnx.Module):
    """With `axis`, the first weight is split by column along that mesh axis, the second by row."""

    def __init__(self, axis: str | None = None) -> None:
        def split(*names: str | None) -> dict[str, Any]:
            return {"kernel_metadata": {"out_sharding": names}} if axis else {}

        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs, **split(None, axis))
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs, **split(axis, None))
        self.result = P() if axis else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.relu(self.up(x)), out_sharding=self.result)


def serve(x: jax.Array, axis: str | None = None) -> tuple[jax.Array, str]:
    """The quantized model's output, and its compiled program."""
    model = jq.nnx.quantize_model(MLP(axis), "w4a16")
    compiled = jax.jit(MLP.__call__).lower(model, x).compile()
    return compiled(model, x), str(compiled.as_text())


def train(x: jax.Array) -> jax.Array:
    """The loss before and after one step, whose three products are in 8 bits."""
    model = jq.nnx.prepare(MLP(), jq.Recipe("int8", activations="int8", gradients="int8"))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def step(model: MLP, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(x) - x) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    return jnp.stack([step(model, optimizer, x) for _ in range(2)])


def work(coordinator: str, processes: int, process: int) -> None:
    jax.distributed.initialize(
        coordinator, processes, process, coordinator_bind_address=coordinator
    )
    batch = np.random.default_rng(0).normal(size=(TOKENS, WIDTH)).astype(np.float32)
    expected_y = np.asarray(serve(jnp.asarray(batch))[0])
    expected_losses = np.asarray(train(jnp.asarray(batch)))

    def mesh(name: str) -> Any:
        return jax.make_mesh((jax.device_count(),), (name,), (jax.sharding.AxisType.Explicit,))

    with jax.set_mesh(mesh("model")):
        y, program = serve(jax.device_put(batch, P()), "model")
    with jax.set_mesh(mesh("data")):
        losses = np.asarray(train(jax.device_put(batch, P("data"))))

    error = np.linalg.norm(np.asarray(y) - expected_y) / np.linalg.norm(expected_y)
    gathers = program.count(" all-gather")
    if process == 0:
        print(f"{processes} processes, {jax.device_count()} devices")
        print(f"tensor-parallel w4a16: {gathers} all-gathers, {error:.1e} from one device's result")
        print(f"data-parallel int8 step: loss {losses[0]:.4f} -> {losses[1]:.4f}")
        print(f"on one device:           loss {expected_losses[0]:.4f} -> {expected_losses[1]:.4f}")
    if gathers or not error < 1e-3 or not np.allclose(losses, expected_losses, 1e-3):
        sys.exit("The sharded run gathers an array, or differs from one device's.")


def launch(processes: int) -> int:
    """Start the workers on the loopback address. If one fails, the others would wait for it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--coordinator={coordinator}", f"--processes={processes}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    # One thread for each device. With many more, a CPU's collectives have been seen to hang.
    environment["PJRT_NPROC"] = "2"
    workers = [
        subprocess.Popen([*command, f"--process={i}"], env=environment) for i in range(processes)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return int(any(codes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--process", type=int, help="this process's number")
    args = parser.parse_args()
    if (args.coordinator is None) != (args.process is None):
        parser.error("--coordinator and --process go together")
    if args.coordinator is None:
        sys.exit(launch(args.processes))
    work(args.coordinator, args.processes, args.process)


if __name__ == "__main__":
    main()
