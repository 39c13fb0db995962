"""Finding the range of each layer's inputs by running the float model on data."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxquant import _ranges, _usage
from jaxquant._blocks import Shape
from jaxquant._ranges import Range
from jaxquant.nnx import _copying

type Forward = Callable[[Any, Any], Any]


class _Log:
    """The extremes that each layer of a stack has seen."""

    def __init__(self, name: str, stack: Shape) -> None:
        self.name, self.stack, self.reached = name, stack, False
        self.ends = np.zeros((3, math.prod(stack)), np.float32)
        self.lock = threading.Lock()

    def add(self, index: Any, batch: Range) -> None:
        low, high, seen = map(np.asarray, batch)
        with self.lock:
            self.reached = True
            if seen:
                self.ends[:, int(index)] = np.maximum(
                    self.ends[:, int(index)], np.stack([-low, high, seen])
                )

    def result(self) -> Range:
        low, high, seen = self.ends.reshape(3, *self.stack)
        return Range(jnp.array(-low), jnp.array(high), jnp.array(seen))


class _Observer(nnx.Module):
    """A `promote_dtype` that reports its layer's input to the host.

    A callback gets out of any scan, vmap or cond, which an updated variable does not. The index is
    mapped along with the weight, and so tells the layers of a stack apart.
    """

    def __init__(self, original: Callable[..., Any], log: _Log) -> None:
        self.original, self.log = original, log
        self.index = nnx.Param(jnp.arange(math.prod(log.stack)).reshape(log.stack))

    def __call__(self, args: Any, /, **kwargs: Any) -> Any:
        promoted = self.original(args, **kwargs)
        if len(args) > 1:  # An Embed's lookup passes only its table.
            if self.index.ndim:
                raise ValueError(
                    f"{self.log.name}: its layers are stacked and are not mapped, so their inputs "
                    "cannot be told apart. Call them under nnx.scan or nnx.vmap."
                )
            jax.debug.callback(self.log.add, self.index[...], _ranges.of_batch(promoted[0]))
        return promoted


def observe(
    model: nnx.Module,
    layers: Sequence[tuple[Any, str, Shape]],
    data: Iterable[Any],
    forward: Forward | None,
) -> dict[int, Range]:
    """The range of inputs, by `id`, of each (layer, name, stacked axes). `model` is unchanged."""
    if isinstance(data, Mapping | str) or not (
        hasattr(data, "__iter__") or hasattr(data, "__len__")
    ):
        raise TypeError(
            f"data must be an iterable of batches, got {type(data).__name__}. For one, pass [x]."
        )
    paths = {id(node): path for path, node in nnx.iter_graph(model)}
    probe = _copying.clone(model)
    probe.eval()
    copies: dict[Any, Any] = dict(nnx.iter_graph(probe))
    logs = [_Log(name, stack) for _, name, stack in layers]
    for (layer, _, _), log in zip(layers, logs, strict=True):
        copy = copies[paths[id(layer)]]
        copy.promote_dtype = nnx.data(_Observer(copy.promote_dtype, log))

    count = 0
    for batch in data:
        (forward or _call)(probe, batch)
        jax.effects_barrier()  # Else every batch could be in flight, and in memory, at once.
        count += 1
    if not count:
        raise ValueError(
            "data gave no batches. If it is an iterator that was used up, make a new one."
        )
    for (layer, name, _), log in zip(layers, logs, strict=True):
        with _usage.named(name):
            _check(layer, log)
    return {id(layer): log.result() for (layer, _, _), log in zip(layers, logs, strict=True)}


def _call(model: Any, batch: Any) -> Any:
    return model(batch)


def _check(layer: Any, log: _Log) -> None:
    if not log.reached and not isinstance(layer, nnx.Embed):
        raise ValueError(
            "data never reached its layer, so its input has no static scale. Pass a forward= that "
            "calls it, or give it a rule without static=True."
        )
    if log.reached and not log.ends[2].all():
        raise ValueError(
            "no finite input reached its layer, or one of its stack. Check data for NaN and Inf."
        )
