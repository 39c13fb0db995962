"""A call of attention as the back ends see it, and what a kernel for it declares."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxquant._backends.kernel import Kernel
from jaxquant._tensor.parts import Parts, Stored


class Window(NamedTuple):
    """The keys that a query sees, counted from the query's own position.

    Attributes:
        before: how many earlier keys it sees, or None for all.
        after: how many later keys it sees, or None for all. A causal query sees 0.
        at_end: whether the last query has the position of the last key. Otherwise the first query
            has that of the first key.
    """

    before: int | None
    after: int | None
    at_end: bool


class Stack(NamedTuple):
    """The keys and values of several layers, and the int32 index of one layer, counted from 0."""

    keys: Parts
    values: Parts
    layer: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """Queries (batch, queries, heads, depth) over keys and values (batch, keys, key heads, depth).

    Attributes:
        bias: a term of four axes for the scores, which are (batch, heads, queries, keys).
        mask: true where a key counts, with the same axes.
        query_lengths: the int32 number of queries in each sequence.
        key_lengths: the int32 number of keys in each sequence.
        scale: the factor on the scores.
        rotation: the size of the Hadamard blocks in whose basis the keys are, or 1.
        stack: what `key` and `value` are slices of. A kernel reads that, since XLA would copy them.
    """

    query: jax.Array
    key: Stored
    value: Stored
    bias: jax.Array | None
    mask: jax.Array | None
    query_lengths: jax.Array | None
    key_lengths: jax.Array | None
    scale: float = dataclasses.field(metadata={"static": True})
    window: Window = dataclasses.field(metadata={"static": True})
    rotation: int = dataclasses.field(metadata={"static": True})
    stack: Stack | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionKernel(Kernel):
    """A kernel for `dot_product_attention`.

    Attributes:
        activations: the dtypes of the queries that it takes.
        suits: whether a call is of the kind that the kernel is meant for. Only then is the kernel's
            refusal worth a warning.
        why_not: the reason that a call breaks the kernel's `rules`, or None if it takes the call.
        attend: `attend(call, interpret)` gives the result.
    """

    activations: tuple[str, ...]
    suits: Callable[[Attention], bool]
    why_not: Callable[[Attention], str | None]
    attend: Callable[[Attention, bool], jax.Array]
