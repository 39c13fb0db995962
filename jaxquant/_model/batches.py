"""Reading `data`: an iterable of batches, each of which may say which of its tokens count."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._core.types import AnyArray, ArrayInput, PyTree
from jaxquant._model.apply_methods import progress
from jaxquant._pytree import weight_leaves

type Mask = Callable[[PyTree], ArrayInput]


class _Fields(dict[Any, PyTree]):
    """The items of a Mapping that is no pytree. They are attributes too, as a tokenizer's are."""

    def __getattr__(self, name: str) -> PyTree:
        if name not in self:
            raise AttributeError(f"This batch has no {name!r}. It has {list(self)}.")
        return self[name]


jax.tree_util.register_pytree_node(
    _Fields,
    lambda fields: (list(fields.values()), tuple(fields)),
    lambda keys, values: _Fields(zip(keys, values, strict=True)),
)


def _as_pytree(batch: PyTree) -> PyTree:
    """Convert each Mapping in `batch` to a pytree, since JAX sees only the arrays of a dict."""

    def opened(leaf: PyTree) -> PyTree:
        return _as_pytree(_Fields(leaf)) if isinstance(leaf, Mapping) else leaf

    has_mapping = any(isinstance(leaf, Mapping) for leaf in jax.tree.leaves(batch))
    return jax.tree.map(opened, batch) if has_mapping else batch


def _kept(batch: PyTree) -> PyTree:
    """`batch` with copies of its NumPy arrays, which an iterator may fill with the next batch."""
    leaves = jax.tree.leaves(batch)
    if not any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return batch
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)


class Batches(Iterator[PyTree]):
    """The batches of `data`, which is read once.

    Attributes:
        first: the first batch. Iterating starts with it all the same.
    """

    def __init__(self, data: Iterable[PyTree] | None) -> None:
        is_iterable = hasattr(data, "__iter__") or hasattr(data, "__len__")
        if data is None or isinstance(data, Mapping | str) or not is_iterable:
            raise TypeError(
                f"data must be an iterable of batches, got {type(data).__name__}. "
                "For one, pass [x]."
            )
        self._count, self._rest = operator.length_hint(data), map(_as_pytree, data)
        try:
            self._waiting = [_kept(next(self._rest))]
        except StopIteration:
            raise ValueError(
                "data gave no batches. If it is an iterator that was used up, make a new one."
            ) from None
        self.first = self._waiting[0]

    def peek(self, count: int) -> list[PyTree]:
        """Return up to `count` of the next batches, which iterating still gives."""
        more = itertools.islice(self._rest, max(count - len(self._waiting), 0))
        self._waiting += map(_kept, more)
        return self._waiting[:count]

    def __next__(self) -> PyTree:
        return self._waiting.pop(0) if self._waiting else next(self._rest)

    def __length_hint__(self) -> int:
        return self._count


def with_progress(data: Iterable[PyTree]) -> Iterable[PyTree]:
    every = Batches(data)
    total = operator.length_hint(every) or None
    return progress("reading data", iterable=every, total=total, unit=" batches")


def require_mask(mask: object) -> None:
    if mask is not None and not callable(mask):
        raise TypeError(
            f"mask must be a function of a batch, got {type(mask).__name__}. For padding with id "
            "0, pass mask=lambda ids: ids != 0."
        )


def counted_tokens(batch: PyTree, mask: Mask | None) -> AnyArray | None:
    """Mark the tokens that count, over the batch's leading axes. None means that all count."""
    given: PyTree = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if mask is not None:
        given = mask(batch)
    elif given is None:
        return None
    given = given if weight_leaves.is_array(given) else np.asarray(given)
    if mask is None:
        # A float mask is either multiplied by or added. In both, its greatest value keeps a token.
        return given != 0 if given.dtype.kind in "biu" else given == given.max()
    if given.dtype.kind not in "biu" or not given.ndim:
        raise TypeError(
            "mask(batch) must return a boolean array over the batch's leading axes, such as "
            f"(sequences, tokens), and returned {given.dtype} of shape {given.shape}."
        )
    return given != 0
