"""Which path each quantized weight takes, and why."""

import collections
import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant import _usage
from jaxquant._qtensor import QTensor
from jaxquant._tracing import sources
from jaxquant._usage import Use


class Explanation(Sequence[Use]):
    """The uses of each quantized weight. It prints as a table, and `summary` folds that.

    Each item has a `name`, `shape`, `scheme`, `path`, `reason` and `is_weight`.
    """

    def __init__(self, uses: Sequence[Use]) -> None:
        self._uses = tuple(uses)

    def __getitem__(self, index: Any) -> Any:
        return self._uses[index]

    def __len__(self) -> int:
        return len(self._uses)

    def __repr__(self) -> str:
        rows = [(u.name, str(u.shape), str(u.scheme), u.path, u.reason) for u in self._uses]
        return _table([("weight", "shape", "scheme", "path", "why"), *rows]) if rows else _NONE

    def summary(self) -> str:
        """One line for each path and reason, with the number of weights that share it."""
        names = collections.defaultdict(set)
        for use in self._uses:
            if use.is_weight:
                names[use.path, use.reason].add(use.name)
        lines = [
            f"{path}: {min(group) if len(group) == 1 else f'{len(group)} weights'} ({reason})"
            for (path, reason), group in names.items()
        ]
        return "\n".join(lines) or _NONE


_NONE = "No quantized weight is passed or used."


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """For each quantized weight in `fn(*args, **kwargs)`: which kernel it takes, or why none.

    `fn` is traced and not run, so arrays may be `jax.ShapeDtypeStruct`s. It may be a model, or a
    method of one. Arguments that are not arrays stay Python values.

    >>> params = {"w": jq.quantize(jnp.ones((64, 8)), jq.Scheme("int3", (32, 1)))}
    >>> [use] = jq.explain(lambda p, x: x @ p["w"], params, jnp.ones((1, 64)))
    >>> use.name, use.path
    ('w', 'xla')
    """
    # A model has to be rebuilt inside the trace, or it could not update its state there.
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    owner, method = (fn.__self__, fn.__func__) if isinstance(fn, types.MethodType) else (fn, None)
    paths_and_leaves, tree = jax.tree.flatten_with_path(
        (owner, args, kwargs), lambda node: isinstance(node, QTensor)
    )
    found = [(path, leaf) for path, leaf in paths_and_leaves if isinstance(leaf, QTensor)]
    weights: dict[int, tuple[str, QTensor]] = {}
    for name, (_, q) in zip(_names([path for path, _ in found]), found, strict=True):
        weights.setdefault(id(q), (name, q))
    leaves = dict(enumerate(leaf for _, leaf in paths_and_leaves))
    kinds = QTensor | jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {i: leaf for i, leaf in leaves.items() if isinstance(leaf, kinds)}

    def call(arrays: dict[int, Any]) -> None:
        owner, args, kwargs = jax.tree.unflatten(tree, (leaves | arrays).values())
        (owner if method is None else types.MethodType(method, owner))(*args, **kwargs)

    with _on_their_device(arrays), _usage.recording() as notes:
        jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    inputs = [
        (weights[id(array)][0],) if i == 0 and isinstance(array, QTensor) else ()  # The codes.
        for array in arrays.values()
        for i, _ in enumerate(jax.tree.leaves(array))
    ]
    uses = _named(notes, jaxpr, inputs)
    used = {use.name for use in uses}
    for name, q in weights.values():
        if name not in used:
            uses.append(Use(name, q.shape, q.scheme, "unused", "no operation reads it"))
    return Explanation(list(dict.fromkeys(uses)))


def _named(notes: list[Use], jaxpr: Any, inputs: Sequence[sources.Names]) -> list[Use]:
    """The notes, once for each weight that reaches them. One that none reaches keeps its name."""
    found: list[tuple[int, sources.Names]] = []
    sources.follow(jaxpr, inputs, found)
    # A mark is lost in a trace that JAX discards, and most of those it repeats.
    seen = {notes[index] for index, _ in found}
    found += [(index, ()) for index, note in enumerate(notes) if note not in seen]
    uses = []
    for at, (index, names) in enumerate(found):
        note = notes[index]
        if _usage.INPUT in names:
            # A product notes its weight right after its input.
            others = next((own for i, own in found[at:] if i == index + 1), ())
            weight = next((name for name in others if name != _usage.INPUT), note.name)
            uses.append(dataclasses.replace(note, name=f"input of {weight}", is_weight=False))
        else:
            uses += [dataclasses.replace(note, name=name) for name in names or [note.name]]
    return uses


def _names(paths: Sequence[Any]) -> list[str]:
    """Paths within an argument, with the argument in front only where that tells them apart."""
    names = []
    for root, *keys in paths:
        argument = "fn" if root.idx == 0 else jax.tree_util.keystr((keys.pop(0),), simple=True)
        argument = f"argument {argument}" if root.idx == 1 else argument
        if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
            keys.pop()  # The value inside a Flax variable.
        names.append((argument, jax.tree_util.keystr(tuple(keys), simple=True, separator="/")))
    counts = collections.Counter(path for _, path in names)
    return [
        path if path and counts[path] == 1 else f"{argument}/{path}".rstrip("/")
        for argument, path in names
    ]


@contextlib.contextmanager
def _on_their_device(arrays: Any) -> Iterator[None]:
    """Tracing forgets where arrays are, and CPU arrays on a GPU host take no kernel."""
    devices = [
        min(leaf.devices(), key=lambda device: device.id)
        for leaf in jax.tree.leaves(arrays)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
    ]
    with jax.default_device(devices[0]) if devices else contextlib.nullcontext():
        yield
