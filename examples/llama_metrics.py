"""Measures a Llama: its size, its speed, and how far it has moved from a reference model."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from llama import Generator, Llama
from tqdm import tqdm

import jaxquant as jq

_NO_TARGET = -1


class Score(NamedTuple):
    perplexity: float
    kl: float  # KL(reference || model), in nats per token.


def true_bytes(model: nnx.Module) -> int:
    """The bytes of every array that the model holds."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model)))


def weight_count(model: nnx.Module) -> int:
    """The number of weights, float or quantized."""
    leaves = jax.tree.leaves(nnx.state(model), lambda node: isinstance(node, jq.QTensor))
    return sum(leaf.size for leaf in leaves)


def tokens_per_second(generator: Generator, prompt: Sequence[int], count: int) -> float:
    """The speed of decoding `count` tokens at batch 1, apart from compilation and the prompt.

    The generator needs room for the prompt and `count + 1` tokens more.
    """
    if len(prompt) + count + 1 > generator.max_length:
        raise ValueError(
            f"Timing {count} tokens after {len(prompt)} needs a max_length of at least "
            f"{len(prompt) + count + 1}, not {generator.max_length}."
        )
    # The first token comes from the prompt's pass, and the second compiles the decoding step.
    generator.generate(prompt, 2)
    stream = generator.stream(np.array([prompt], np.int32))
    jax.block_until_ready(next(stream))
    start = time.perf_counter()
    jax.block_until_ready(list(itertools.islice(stream, count)))
    return count / (time.perf_counter() - start)


class Scorer:
    """Scores models on one text, and against one reference model.

    The text is cut into windows of `window` tokens, each read afresh after the tokens `start`.
    Only one window's logits exist at a time. Between models it keeps the reference's hidden
    states, which are far smaller, so that the reference's layers run once.
    """

    def __init__(
        self,
        reference: Llama,
        tokens: Sequence[int],
        *,
        window: int = 512,
        start: Sequence[int] = (),
    ) -> None:
        self._reference = reference
        self._windows = _cut(tokens, window, start)
        self._hidden = [
            np.asarray(_hidden_states(reference, inputs))
            for inputs, _ in tqdm(self._windows, desc="reading the text", leave=False, disable=None)
        ]

    def __call__(self, model: Llama) -> Score:
        totals = np.zeros(2)
        windows = tqdm(self._windows, desc="scoring", leave=False, disable=None)
        for (inputs, targets), expected in zip(windows, self._hidden, strict=True):
            hidden = expected if model is self._reference else _hidden_states(model, inputs)
            totals += np.asarray(_sums(model, hidden, self._reference, expected, targets))
        loss, kl = totals / sum(np.sum(targets != _NO_TARGET) for _, targets in self._windows)
        return Score(perplexity=float(np.exp(loss)), kl=float(kl))


def _cut(
    tokens: Sequence[int], window: int, start: Sequence[int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Inputs and targets of shape (1, width), in which each token but the first is a target once.

    The last window is padded, so that one compilation serves them all.
    """
    stride = min(window - len(start), len(tokens) - 1)
    if stride < 1:
        raise ValueError(f"Cannot score {len(tokens)} tokens in windows of {window}: too few.")
    windows = []
    for first in range(0, len(tokens) - 1, stride):
        piece = list(tokens[first : first + stride + 1])
        padding = stride + 1 - len(piece)
        inputs = [*start, *piece[:-1]] + [0] * padding
        targets = [_NO_TARGET] * len(start) + piece[1:] + [_NO_TARGET] * padding
        windows.append((np.array([inputs], np.int32), np.array([targets], np.int32)))
    return windows


@jax.jit
def _hidden_states(model: Llama, tokens: jax.Array) -> jax.Array:
    return model.hidden_states(tokens)


@jax.jit
def _sums(
    model: Llama, hidden: jax.Array, reference: Llama, expected: jax.Array, targets: jax.Array
) -> jax.Array:
    """The negative log-likelihood and the KL divergence, each summed over one window."""
    log_q = jax.nn.log_softmax(model.head(hidden).astype(jnp.float32))
    log_p = jax.nn.log_softmax(reference.head(expected).astype(jnp.float32))
    loss = -jnp.take_along_axis(log_q, targets[..., None], axis=-1)[..., 0]
    kl = jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)
    scored = targets != _NO_TARGET
    return jnp.stack([jnp.sum(loss, where=scored), jnp.sum(kl, where=scored)])
