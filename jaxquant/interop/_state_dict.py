"""The way from an NNX model to the `weights` that the exporters take."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax

from jaxquant._core import path_names, usage
from jaxquant._ops.qtensor import QTensor

if TYPE_CHECKING:
    from flax import nnx


class _OnDemand(Mapping[str, QTensor | jax.Array]):
    """Makes each tensor when it is looked up, so that no second copy of a model builds up."""

    def __init__(self, makers: Mapping[str, Callable[[], QTensor | jax.Array]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> QTensor | jax.Array:
        with usage.named(name):
            return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<state_dict of {path_names.listed(self)}>"


def state_dict(
    model: "nnx.Module",
    *,
    rename: Callable[[str], str | None] | None = None,
    stacked: str | Sequence[str] = (),
) -> Mapping[str, QTensor | jax.Array]:
    """An NNX model's weights as PyTorch has them, for `save_huggingface` and `save_gguf`.

    Paths are joined by dots. A kernel, a table and a norm's scale are each called `weight`, and a
    kernel becomes (out, in), or (out, in, *window) in a convolution. The parameters of other
    modules, and of `nnx.ConvTranspose`, keep their names and shapes.

    Args:
        model: a float or quantized model.
        rename: gives the checkpoint's name for each of these names, or None to leave one out.
        stacked: the paths of modules whose layers are stacked, as under `nnx.scan`. Each layer then
            gets its own weights, so "layers" gives "layers.0.up.weight" and so on.

    Returns:
        A read-only mapping, which rearranges a weight only when it is looked up. A quantized one is
        a QTensor that carries how its layer quantizes its inputs.

    >>> model = nnx.Sequential(nnx.Linear(256, 64, rngs=nnx.Rngs(0)))
    >>> model = jq.nnx.quantize_model(model, "w8a8")
    >>> weights = jq.interop.state_dict(model, rename=lambda name: f"model.{name}")
    >>> {name: weight.shape for name, weight in weights.items()}
    {'model.layers.0.bias': (64,), 'model.layers.0.weight': (64, 256)}
    """
    from jaxquant.nnx._models import torch_layout  # NNX is slow to import.

    paths = [stacked] if isinstance(stacked, str) else stacked
    stacks = {f"{path.replace('/', '.')}.": set[int]() for path in paths}
    makers: dict[str, Callable[[], QTensor | jax.Array]] = {}
    for weight in torch_layout.weights_of(model):
        own = ".".join(map(str, weight.keys))
        layers: dict[str, int | None] = {own: None}
        if stack := next(filter(own.startswith, stacks), None):
            least = sum(map(len, weight.axes))
            stacks[stack].add(count := len(weight.value) if weight.value.ndim > least else 0)
            layers = {f"{stack}{i}.{own.removeprefix(stack)}": i for i in range(count)}
        for name, layer in layers.items():
            if (new := name if rename is None else rename(name)) in makers:
                raise ValueError(f"{name} and another weight are both named {new!r}. Rename one.")
            if new is not None:
                makers[new] = functools.partial(weight.arranged, layer)
    for stack, counts in stacks.items():
        if len(counts) != 1 or 0 in counts:
            raise ValueError(
                f"stacked= names {stack[:-1]!r}, which is no module whose weights all have the "
                "same leading axis of layers. Give the path of such a module, or leave it out."
            )
    return _OnDemand(makers)
