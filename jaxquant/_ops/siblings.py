"""How an operation offers to share its launch with others, such as q, k and v's products.

An operation cannot see the ones that follow it. So inside `offering`, it runs alone and leaves a
mark on its result, and `_tracing/merging.py` later replaces marked operations in the jaxpr. The
mark is the identity, and `vmap` and differentiation remove it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._backends.batching import unless_mapped
from jaxquant._core.types import PyTree
from jaxquant._ops.autodiff import differentiated_as

# A function of an operation's settings and its operands. Under `jax.jit`, the settings are static.
type Alone = Callable[[PyTree, PyTree], PyTree]
# The same for a tuple of settings and a list of operands, which gives a list of results.
type Together = Callable[[tuple[PyTree, ...], list[PyTree]], list[PyTree]]

_offering = jax.make_user_context(False)


def offering() -> contextlib.AbstractContextManager[None]:
    """Let the operations in this block mark their results. It is part of jit's cache key."""
    return _offering(True)


def is_offering() -> bool:
    return _offering.value and not jax.config.jax_disable_jit


@dataclasses.dataclass(frozen=True)
class Offer:
    """The parameter of a mark, whose operands are the operation's results and then its operands.

    Attributes:
        kind: operations can share a launch if this and `together` are equal.
        operands: the structure of the operation's operands.
    """

    alone: Alone
    together: Together
    kind: Hashable
    settings: Hashable
    operands: jax.tree_util.PyTreeDef

    def __repr__(self) -> str:
        return self.together.__name__


def run(
    alone: Alone, together: Together, kind: Hashable, settings: Hashable, operands: PyTree
) -> PyTree:
    """`alone(settings, operands)` as one equation, with a mark on its result."""
    with _offering(False):
        results, structure = jax.tree.flatten(_alone(alone, settings, operands))
    leaves, tree = jax.tree.flatten(operands)
    offer = Offer(alone, together, kind, settings, tree)
    return jax.tree.unflatten(structure, MARK.bind(*results, *leaves, offer=offer))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _alone(alone: Alone, settings: Hashable, operands: PyTree) -> PyTree:
    return alone(settings, operands)


@functools.partial(jax.jit, static_argnums=0)
def shared_launch(offers: tuple[Offer, ...], leaves: Sequence[Sequence[jax.Array]]) -> PyTree:
    """The results of several offers' operations. Under `vmap` and `grad`, each runs alone again."""
    operands = [offer.operands.unflatten(own) for offer, own in zip(offers, leaves, strict=True)]

    def apart(operands: list[PyTree]) -> list[PyTree]:
        pairs = zip(offers, operands, strict=True)
        return [offer.alone(offer.settings, own) for offer, own in pairs]

    together = functools.partial(offers[0].together, tuple(offer.settings for offer in offers))
    with _offering(False):
        return differentiated_as(apart, unless_mapped(together, apart), operands)


def _results[T](*values: T, offer: Offer) -> Sequence[T]:
    return values[: len(values) - offer.operands.num_leaves]


def _unmarked(values: Sequence[PyTree], beside: Sequence[PyTree], offer: Offer) -> PyTree:
    """The rule for `jvp` and `vmap`, where tangents or mapped axes stand `beside` the values."""
    return _results(*values, offer=offer), _results(*beside, offer=offer)


MARK = Primitive("offer_to_share")
MARK.multiple_results = True
MARK.def_impl(_results)
MARK.def_abstract_eval(_results)
ad.primitive_jvps[MARK] = _unmarked
batching.primitive_batchers[MARK] = _unmarked
mlir.register_lowering(MARK, lambda _, *values, offer: _results(*values, offer=offer))
