"""Finding a model's methods that read a weight directly, and so bypass its quantization."""

import ast
import functools
import inspect
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from jaxquant.nnx._selection import Weight

_METADATA = {"shape", "dtype", "ndim", "size", "sharding"}


def warn_of_direct_reads(model: nnx.Module, weights: Sequence[Weight]) -> None:
    """It sees `self.layer.kernel` in a method's source, and no read through another name."""
    names = {id(weight.variable): weight.name for weight in weights}
    # A layer's own methods hand the weight to its hook.
    layers = {id(layer) for weight in weights for layer, _ in weight.layers}
    for _, module in nnx.iter_graph(model):
        if not isinstance(module, nnx.Module) or id(module) in layers:
            continue
        for method, chain in _reads(type(module)):
            value: Any = module
            for attribute in chain:
                value = getattr(value, "__dict__", {}).get(attribute)
                if name := names.pop(id(value), None):
                    warnings.warn(
                        f"{method} reads {name} directly, so it trains with the float weight and "
                        "is served with the quantized one. Call the layer instead (Embed.attend "
                        "for a tied output), or map this weight to None in the rules.",
                        stacklevel=3,
                    )


@functools.lru_cache(maxsize=256)
def _reads(cls: type) -> list[tuple[str, tuple[str, ...]]]:
    """Each method's name, with each chain of attributes of `self` that it loads."""
    found: list[tuple[str, tuple[str, ...]]] = []
    for name, method in inspect.getmembers_static(cls, inspect.isfunction):
        if name == "__init__" or str(method.__module__).startswith(("flax.", "jaxquant.")):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError, TypeError):
            continue
        found += [(f"{cls.__name__}.{name}", chain) for chain in _chains(tree)]
    return found


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return
    chain: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute):
        if node.attr in _METADATA:
            return
        chain = (node.attr, *chain)
        node = node.value
    if isinstance(node, ast.Name) and node.id == "self":
        yield chain
    for child in ast.iter_child_nodes(node):
        yield from _chains(child)
