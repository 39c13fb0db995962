"""Quantized state for any Optax transformation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Var

from jaxquant._backends import moments
from jaxquant._backends.xla import moments as xla
from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._ops.sharding.shards import Shards
from jaxquant._tensor.base import parts_of
from jaxquant.optim import _fields, _sharded, _state, _trees
from jaxquant.optim._sharded import Leaf
from jaxquant.optim._state import DEFAULT_BITS


class QuantizedState(NamedTuple):
    """The state of `quantize_state`: a count of steps, and the transformation's own state.

    >>> import optax
    >>> state = jq.optim.quantize_state(optax.lion(1e-4)).init(jnp.zeros((64, 64)))
    >>> jq.dequantize(state.inner_state[0].mu).shape
    (64, 64)
    """

    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState


def quantize_state(
    tx: optax.GradientTransformation, *, bits: int = DEFAULT_BITS
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with its state held as QTensors of 8 or 4 `bits` between steps.

    That goes for each float array of a parameter's shape with at least 4096 elements. One that
    starts from the parameters' values, as a copy of the weights does, stays float. So do the states
    of L-BFGS, line searches and centered RMSProp, which subtract nearly equal values.

    Returns:
        A transformation whose state is a `QuantizedState`.

    >>> import optax
    >>> optimizer = jq.optim.quantize_state(optax.sgd(0.1, momentum=0.9), bits=4)
    >>> optimizer.init(jnp.zeros((64, 64))).inner_state[0].trace.nbytes
    2304
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"quantize_state takes an Optax transformation, such as optax.lion(1e-4), got {tx!r}."
        )
    inner = optax.with_extra_args_support(tx)
    if not isinstance(bits, jax.core.Tracer):  # Only `init` reads it.
        _state.checked_bits(bits)

    def init(params: PyTree) -> QuantizedState:
        state, count = inner.init(params), jnp.zeros((), jnp.int32)
        shapes = {jnp.shape(leaf) for leaf in jax.tree.leaves(params)}
        copies, exact = _paths_of_copies(inner, params), _fields.paths_in(state, _fields.EXACT)
        magnitudes = _fields.paths_in(state, _fields.MAGNITUDES)
        means = _fields.paths_in(state, _fields.MEANS)

        def of_leaf(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
            stays_float = path in copies or _fields.lies_in(path, exact)
            if stays_float or not _state.is_worth_quantizing(leaf) or leaf.shape not in shapes:
                return leaf
            codebooks = moments.UNSIGNED if _fields.lies_in(path, magnitudes) else moments.SIGNED
            zeros = _state.zeros_like(leaf, leaf.dtype, codebooks, _state.checked_bits(bits))
            return _store(zeros, leaf, count, _fields.lies_in(path, means))

        return QuantizedState(count, _trees.with_moments(of_leaf, state))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, QuantizedState]:
        count, old = optax.safe_increment(state.count), state.inner_state
        updates, new = inner.update(updates, _trees.as_floats(_load, old), params, **extra)
        means = _fields.paths_in(old, _fields.MEANS)

        def store(path: jax.tree_util.KeyPath, like: QTensor, x: jax.Array) -> QTensor:
            return _store(like, x, count, _fields.lies_in(path, means))

        return updates, QuantizedState(count, _trees.from_floats(store, old, new))

    return optax.GradientTransformationExtraArgs(init, update)


def _paths_of_copies(
    tx: optax.GradientTransformation, params: PyTree
) -> set[jax.tree_util.KeyPath]:
    """The paths of the state's arrays that start from the parameters' values."""
    with jax.disable_jit():  # An inner jit would hide which of its results read which arguments.
        closed, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    reached = set(closed.jaxpr.invars)

    def is_reached(value: object) -> bool:
        return isinstance(value, Var) and value in reached

    for equation in closed.jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    pairs = zip(jax.tree.leaves_with_path(state), closed.jaxpr.outvars, strict=True)
    return {path for (path, _), value in pairs if is_reached(value)}


@jax.jit
def _load(q: QTensor) -> jax.Array:
    """The moment's values in its own dtype. Unlike `dequantize`, it keeps an infinite magnitude."""

    def step(shards: Shards, leaf: Leaf, scalars: tuple[()]) -> Leaf:
        return Leaf((xla.dequantize(leaf.state[0]).astype(q.dtype),), ())

    return _sharded.run(step, f"load {q.dtype}", Leaf((), (parts_of(q),)), (), (1, 0)).floats[0]


@functools.partial(jax.jit, static_argnums=3)
def _store(like: QTensor, x: jax.Array, count: jax.Array, is_mean: bool) -> QTensor:
    """A moment that is laid out and sharded as `like`, and holds `x`."""

    def step(shards: Shards, leaf: Leaf, count: jax.Array) -> Leaf:
        rewrite, place = (
            xla.storing(count.astype(jnp.uint32), like.dtype, is_mean),
            _sharded.place_of(shards),
        )
        return Leaf((), _sharded.on_xla(rewrite, shards, leaf.state, leaf.floats[0], place))

    leaf = Leaf((x,), (parts_of(like),))
    return from_parts(
        _sharded.run(step, f"store {like.dtype} {is_mean}", leaf, count, (0, 1)).state[0],
        like.dtype,
    )
