"""How far low-bit Adam's updates are from float32's, here and in torchao, on the same gradients.

    python benchmarks/optimizer_errors.py [--steps 2000]

The gradients are those of the small Llama in training_loss.py while `optax.adamw` trains it. This
runs on a CPU, and needs PyTorch and torchao.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import runner
import torch
import torchao
import training_loss
from flax import nnx
from optimizers import loss_of
from torchao.optim import AdamW4bit, AdamW8bit

import jaxquant as jq

# From one step's gradients to its updates at a learning rate of 1.
type Follower = Callable[[list[np.ndarray]], list[np.ndarray]]


def on_jax(optimizer: optax.GradientTransformation, params: list[np.ndarray]) -> Follower:
    state, update = optimizer.init(params), jax.jit(optimizer.update)

    def follow(gradients: list[np.ndarray]) -> list[np.ndarray]:
        nonlocal state
        updates, state = update(gradients, state)
        return jax.device_get(updates)

    return follow


def on_torch(cls: Any, params: list[np.ndarray]) -> Follower:
    tensors = [torch.zeros(p.shape, requires_grad=True) for p in params]
    optimizer = cls(tensors, lr=1.0, weight_decay=0.0)

    def follow(gradients: list[np.ndarray]) -> list[np.ndarray]:
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.data.zero_()
            tensor.grad = torch.tensor(gradient)
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        return [tensor.detach().numpy() for tensor in tensors]

    return follow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    model = training_loss.Llama(
        training_loss.CONFIG, dtype=jnp.float32, scan=True, rngs=nnx.Rngs(0)
    )
    graph, params = nnx.split(model)
    trainer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps))

    def matrices(tree: nnx.State) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(tree) if leaf.size >= 4096]

    @jax.jit
    def step(params: nnx.State, state: optax.OptState, tokens: jax.Array) -> tuple:
        gradients = jax.grad(functools.partial(loss_of, graph))(params, tokens)
        updates, state = trainer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, matrices(gradients)

    like = jax.device_get(matrices(params))
    exact = on_jax(optax.adam(1.0), like)
    followers = {
        "jaxquant, 8 bits": on_jax(jq.optim.adam(1.0), like),
        f"torchao {torchao.__version__}, 8 bits": on_torch(AdamW8bit, like),
        "jaxquant, 4 bits": on_jax(jq.optim.adam(1.0, bits=4), like),
        f"torchao {torchao.__version__}, 4 bits": on_torch(AdamW4bit, like),
    }
    errors, largest = np.zeros((len(followers), steps)), np.zeros(len(followers) + 1)
    state, (training, _) = trainer.init(params), training_loss.windows(0)
    for i, tokens in enumerate(
        np.resize(training, (steps, training_loss.BATCH, training.shape[1]))
    ):
        params, state, gradients = step(params, state, tokens)
        gradients = jax.device_get(gradients)
        updates = [np.concatenate(f(gradients), None) for f in (*followers.values(), exact)]
        errors[:, i] = [np.linalg.norm(u - updates[-1]) for u in updates[:-1]]
        errors[:, i] /= np.linalg.norm(updates[-1])
        largest = np.maximum(largest, [abs(u).max() for u in updates])
    rows = [
        [name, f"{np.median(own):.1%}", f"{own.max():.1%}", f"{size:.1f}"]
        for name, own, size in zip(followers, errors, largest, strict=False)
    ]
    rows.append(["float32", "", "", f"{largest[-1]:.1f}"])
    print(runner.table(["State", "Median step's error", "Worst step's", "Largest update"], rows))


if __name__ == "__main__":
    main()
