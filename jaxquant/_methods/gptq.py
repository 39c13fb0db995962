"""GPTQ (Frantar et al., 2022): the rows that are still to be rounded make up for each row's error.

This is its LDL form (Chee et al., "QuIP", 2023), which needs no inverse. Rows go in the order of
their inputs' energy, under scales that are fixed beforehand, so the result has no permutation.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._core import blocks, codec
from jaxquant._core.formats import Format
from jaxquant._core.scheme import format_of
from jaxquant._methods.layer import Layer, element_grid
from jaxquant._methods.statistics import InputStats, relative
from jaxquant._ops.qtensor import QTensor
from jaxquant._tensor.base import parts_of

_PANEL = 32  # One matrix product brings this many rows up to date.
_DAMPING = 0.01
_SLAB = 2**26  # About this many weights are rounded at once, which takes several float32 copies.


def quantize(layer: Layer) -> QTensor:
    return with_feedback(regularized(layer))


def regularized(layer: Layer) -> Layer:
    """Give the layer a Hessian that is positive definite, and that carries over to other data."""
    return dataclasses.replace(layer, inputs=_shrunk(layer.inputs))


@jax.jit
def _shrunk(inputs: InputStats) -> InputStats:
    """Shrink the correlations between inputs towards zero.

    The correlations that few tokens show by chance grow with K / tokens, and with the part of an
    input that the others leave unexplained.
    """
    root, eye = jnp.sqrt(inputs.energy), jnp.eye(inputs.energy.shape[-1])
    inverse = jnp.where(root > 0, 1 / root, 0)
    correlation = jnp.where(eye, 1, inputs.gram * inverse[:, None] * inverse[..., None])
    pivots = jnp.diagonal(jax.vmap(_cholesky)(correlation + _DAMPING * eye), 0, 1, 2) ** 2
    unexplained = jnp.exp(jnp.log(pivots).mean(1))
    damping = (_DAMPING + 4 * unexplained * len(eye) / jnp.maximum(inputs.tokens, 1))[:, None, None]
    size = relative(root)
    gram = (correlation + damping * eye) / (1 + damping) * size[:, None] * size[..., None]
    return inputs._replace(energy=size**2, gram=gram)


def _cholesky(matrix: jax.Array) -> jax.Array:
    """Factor `matrix`, adding as much to its diagonal as float32's rounding makes necessary."""

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        extra = state[1] * jnp.diag(jnp.diagonal(matrix))
        return lax.linalg.cholesky(matrix + extra, symmetrize_input=False), 30 * state[1]

    def failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return ~(jnp.diagonal(state[0]) > 0).all() & (state[1] < 1e3)

    return lax.while_loop(failed, attempt, (jnp.zeros_like(matrix), jnp.float32(1e-6)))[0]


def _factor(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return an order of the rows, and a lower triangle `F` with `F.T @ F == gram` in it."""
    rising = jnp.argsort(jnp.diagonal(gram))
    return rising[::-1], _cholesky(gram[rising][:, rising])[::-1, ::-1].T


def expected_loss(errors: jax.Array, gram: jax.Array) -> jax.Array:
    """Predict the loss after feedback, from the sum of the squared rounding errors in each row."""
    order, factor = _factor(gram)
    return errors[order] @ jnp.diagonal(factor) ** 2


def with_feedback(layer: Layer) -> QTensor:
    """Quantize a layer that `regularized` has prepared, a large one in slabs of its outputs."""
    block = blocks.per_axis(layer.scheme.block, layer.shape)
    axes = [axis for axis in layer.axes.free if block[axis] == 1 and axis not in layer.stored_last]
    has_tensor_scale = layer.scheme.scale_dtype == jnp.float8_e4m3fn
    if layer.weight.size <= _SLAB or not axes or has_tensor_scale:
        return _with_feedback(layer)
    axis = max(axes, key=layer.shape.__getitem__)
    length = layer.shape[axis]
    width = math.ceil(length / math.ceil(layer.weight.size / _SLAB))
    slabs = []
    for start in range(0, length, width):
        weight = lax.dynamic_slice_in_dim(layer.weight, start, min(width, length - start), axis)
        slab = _with_feedback(dataclasses.replace(layer, weight=weight))
        slabs.append(jax.block_until_ready(slab))

    def joined(path: jax.tree_util.KeyPath, *arrays: jax.Array) -> jax.Array:
        is_codes = path[0].name == "packed"
        return jnp.concatenate(arrays, parts_of(slabs[0]).order.index(axis) if is_codes else axis)

    return jax.tree.map_with_path(joined, *slabs)


@jax.jit
def _with_feedback(layer: Layer) -> QTensor:
    order, factor = lax.map(_factor, layer.inputs.gram)
    # Once later rows have made up for what they can, a row's error costs its pivot's square.
    costs = jnp.take_along_axis(jnp.diagonal(factor, 0, 1, 2) ** 2, jnp.argsort(order), 1)
    params = dataclasses.replace(layer, inputs=layer.inputs._replace(energy=costs)).best_clipping()
    steps = element_grid(params, layer.scheme, layer.shape)
    operands = jax.tree.map(layer.as_matrices, (layer.weight, *steps))
    sweep = functools.partial(_sweep, format_of(layer.scheme))
    values = lax.map(lambda matrix: sweep(*matrix), (order, factor, *operands))
    return layer.encode(layer.from_matrices(values), params)


def _sweep(
    fmt: Format,
    order: jax.Array,
    factor: jax.Array,
    weight: jax.Array,
    step: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    """Round a (K, outputs) matrix row by row, and return the values that its codes stand for."""
    length, spare = len(order), -len(order) % _PANEL
    feedback = jnp.pad(jnp.tril(factor / jnp.diagonal(factor)[:, None], -1), (0, spare))
    # The spare rows come last, and so pass their errors to none.
    panels = jnp.pad(order, (0, spare)).reshape(-1, _PANEL)

    def panel(errors: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        weights, steps, offsets = jax.tree.map(lambda a: a[panels[index]], (weight, step, offset))
        shares = lax.dynamic_slice_in_dim(feedback, index * _PANEL, _PANEL)
        within = lax.dynamic_slice_in_dim(shares, index * _PANEL, _PANEL, 1)
        targets = weights + shares @ errors

        def row(i: jax.Array, new: jax.Array) -> jax.Array:
            # A masked or pruned weight stays 0, or a causal convolution would see the future.
            ratio = jnp.where(weights[i] == 0, 0, (targets[i] + within[i] @ new) / steps[i])
            nearest = codec.nearest(ratio, fmt, None if offset is None else offsets[i])
            return lax.dynamic_update_index_in_dim(new, weights[i] - steps[i] * nearest, i, 0)

        new = lax.fori_loop(0, _PANEL, row, jnp.zeros_like(weights))
        return lax.dynamic_update_slice_in_dim(errors, new, index * _PANEL, 0), None

    start = jnp.zeros((length + spare, weight.shape[1]), weight.dtype)
    errors, _ = lax.scan(panel, start, jnp.arange(len(panels)))
    return weight - errors[jnp.argsort(order)]
