"""Adam and AdamW with quantized moments."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._backends import moments
from jaxquant._backends.batching import unless_mapped
from jaxquant._backends.moments import Place, Rates
from jaxquant._backends.xla import moments as xla
from jaxquant._core.types import PyTree
from jaxquant._ops import kernel_choice
from jaxquant._ops.kernel_choice import Implementation
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._ops.sharding import meshes
from jaxquant._ops.sharding.shards import Shards
from jaxquant._tensor.base import parts_of
from jaxquant.optim import _sharded, _state, _trees
from jaxquant.optim._sharded import Leaf
from jaxquant.optim._state import DEFAULT_BITS


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bits: int = DEFAULT_BITS,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`, with both moments held as QTensors of 8 or 4 `bits`.

    The other arguments are Optax's. Leaves of fewer than 4096 elements keep float moments, and
    `mu_dtype` is the dtype in which their first moment is held.

    Returns:
        A transformation whose state has the structure of `optax.adam`'s.

    >>> state = jq.optim.adam(1e-3).init({"w": jnp.zeros((64, 128)), "b": jnp.zeros(128)})
    >>> state[0].mu["w"].nbytes, state[0].mu["b"].nbytes
    (8448, 512)
    """
    return optax.chain(
        _scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, bits),
        optax.scale_by_learning_rate(learning_rate),
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    *,
    nesterov: bool = False,
    bits: int = DEFAULT_BITS,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, with both moments held as in `adam`.

    Returns:
        A transformation whose state has the structure of `optax.adamw`'s.

    >>> import optax
    >>> params, optimizer = jnp.ones((64, 64)), jq.optim.adamw(0.25, weight_decay=1.0, bits=4)
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> round(float(optax.apply_updates(params, updates)[0, 0]), 3)
    0.5
    """
    return optax.chain(
        _scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, bits),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


class _Scalars(NamedTuple):
    """The numbers of one step, which all quantized leaves share."""

    step: jax.Array
    rates: tuple[Rates, ...]
    # What the two moments and the gradient count for in the update, after bias correction.
    first: jax.Array
    second: jax.Array
    gradient: jax.Array
    bound: jax.Array  # The most that the first moment's part of an exact update can be.
    eps: jax.Array
    eps_root: jax.Array


def _scalars(
    b1: PyTree, b2: PyTree, eps: ArrayLike, eps_root: ArrayLike, nesterov: bool, count: jax.Array
) -> _Scalars:
    def floats(*values: ArrayLike) -> list[jax.Array]:
        return [jnp.asarray(value, jnp.float32) for value in values]

    rates = tuple(Rates(*floats(b, 1 - b)) for b in (b1, b2))
    (b1, new1), (b2, new2) = rates
    steps = count.astype(jnp.float32)
    first, second, gradient = 1 / (1 - b1**steps), 1 / (1 - b2**steps), 0.0
    if nesterov:
        first, gradient = b1 / (1 - b1 ** (steps + 1)), new1 * first
    # By Cauchy and Schwarz, m**2 / v is at most new1**2 / (new2 * (1 - b1**2 / b2)).
    has_bound = b1**2 < b2
    ratio = new1 * jnp.sqrt(jnp.where(has_bound, b2 / (second * new2 * (b2 - b1**2)), 1))
    bound = jnp.where(has_bound, first * ratio, jnp.inf)
    numbers = floats(first, second, gradient, bound, eps, eps_root)
    return _Scalars(count.astype(jnp.uint32), rates, *numbers)


def _scale_by_adam(
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    bits: int,
) -> optax.GradientTransformation:
    plain = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    if not isinstance(bits, jax.core.Tracer):  # Only `init` reads it.
        _state.checked_bits(bits)

    def init(params: PyTree) -> optax.ScaleByAdamState:
        def zeros(codebooks: dict[int, moments.Levels], dtype: DTypeLike | None) -> PyTree:
            def of_leaf(_: object, leaf: PyTree) -> PyTree:
                if not _state.is_worth_quantizing(leaf):
                    return optax.tree.zeros_like(leaf, dtype)
                own = jax.dtypes.canonicalize_dtype(leaf.dtype if dtype is None else dtype)
                return _state.zeros_like(leaf, own, codebooks, _state.checked_bits(bits))

            return _trees.with_moments(of_leaf, params)

        mu, nu = zeros(moments.SIGNED, mu_dtype), zeros(moments.UNSIGNED, None)
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), mu, nu)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByAdamState]:
        count, wanted = optax.safe_increment(state.count), kernel_choice.resolve(None)
        scalars = _scalars(b1, b2, eps, eps_root, nesterov, count)

        def of_leaf(gradient: PyTree, mu: PyTree, nu: PyTree) -> tuple[PyTree, PyTree, PyTree]:
            if gradient is not None and _trees.is_moment(mu):
                return _quantized_step(wanted, gradient, mu, nu, scalars)
            if gradient is None:
                return None, mu, nu
            update, new = plain.update(gradient, optax.ScaleByAdamState(state.count, mu, nu))
            return update, new.mu, new.nu

        new_updates, mu, nu = _trees.map_updates(of_leaf, updates, state.mu, state.nu)
        return new_updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(init, update)


@functools.partial(jax.jit, static_argnums=0)
def _quantized_step(
    wanted: Implementation, gradient: jax.Array, mu: QTensor, nu: QTensor, scalars: _Scalars
) -> tuple[jax.Array, QTensor, QTensor]:
    """One leaf's update, from moments that are not rounded yet, and those moments rounded."""
    if not gradient.shape == mu.shape == nu.shape:
        raise ValueError(
            f"A gradient has shape {gradient.shape}, and its moments have {mu.shape}. Call the "
            "optimizer's init on the parameters that are being trained."
        )
    dtype = jnp.result_type(gradient.dtype, mu.dtype, nu.dtype)
    mesh = meshes.mesh_of(gradient, mu)

    def step(shards: Shards, leaf: Leaf, scalars: _Scalars) -> Leaf:
        [gradient], state = leaf
        wide = gradient.astype(jnp.float32)
        first, second = (
            rate.old * xla.dequantize(moment) + rate.new * term
            for rate, moment, term in zip(scalars.rates, state, (wide, wide**2), strict=True)
        )
        inverse = 1 / (jnp.sqrt(second * scalars.second + scalars.eps_root) + scalars.eps)
        update = jnp.clip(first * scalars.first * inverse, -scalars.bound, scalars.bound)
        update += scalars.gradient * wide * inverse
        new = _advance(wanted, mesh, shards, scalars.rates, state, gradient, scalars.step)
        return Leaf((update.astype(dtype),), new)

    leaf = Leaf((gradient,), (parts_of(mu), parts_of(nu)))
    [update], (first, second) = _sharded.run(step, f"adam {wanted} {dtype}", leaf, scalars, (1, 2))
    return meshes.alike(update, gradient), from_parts(first, mu.dtype), from_parts(second, nu.dtype)


def _advance(
    wanted: Implementation,
    mesh: jax.sharding.AbstractMesh,
    shards: Shards,
    rates: tuple[Rates, ...],
    state: xla.State,
    gradient: jax.Array,
    count: jax.Array,
) -> xla.State:
    """The new moments of one shard, from the kernel or from XLA."""
    origin, strides = _sharded.place_of(shards)

    def on_xla(state: xla.State, x: jax.Array, scalars: PyTree) -> PyTree:
        rates, origin, count = scalars
        return _sharded.on_xla(
            xla.advancing(rates, count), shards, state, x, Place(origin, strides)
        )

    arguments = state, gradient, (rates, origin, count)
    if kernel_choice.choose(wanted, None)[0] == "xla":
        return on_xla(*arguments)
    from jaxquant._backends.gpu import adam as kernel  # It imports Pallas, which is slow.

    def on_kernel(*arguments: PyTree, interpret: bool) -> PyTree:
        def single(state: xla.State, x: jax.Array, scalars: PyTree) -> PyTree:
            rates, origin, count = scalars
            place, in_place = Place(origin, strides), not meshes.is_automatic(mesh)
            return kernel.advance(rates, state, x, place, count, in_place, interpret)

        return unless_mapped(single, on_xla)(*arguments)

    obstacle = meshes.why_not(mesh, wanted)
    if shards.cut:
        obstacle = f"shards of shape {shards.local_shape} cut the blocks of the optimizer's state"
    obstacle = obstacle or kernel.why_not(state[0], gradient.dtype)
    path, _ = kernel_choice.choose(wanted, obstacle)
    return kernel_choice.run(path, on_xla, on_kernel, *arguments)
