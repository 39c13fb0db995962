"""Giving a model's layers the hooks of weights that already exist."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from jaxquant import _slots
from jaxquant._recipe import Recipe
from jaxquant._weights import Learned, Plan
from jaxquant.nnx import _copying, _layers, _variables
from jaxquant.nnx._running import RunningRange
from jaxquant.nnx._selection import Weight


@contextlib.contextmanager
def copy_of(tree: Any) -> Iterator[Any]:
    """`tree`, with copies of its NNX objects that are there to be changed. Ties are kept."""
    leaves, structure = jax.tree.flatten(tree, _slots.is_nnx)
    original = nnx.List(filter(_slots.is_nnx, leaves))
    copy = _copying.clone(original)
    before, copies = _copying.nodes(copy), iter(copy)
    yield jax.tree.unflatten(structure, [next(copies) if _slots.is_nnx(x) else x for x in leaves])
    _copying.rebind(copy, before)
    _copying.separate_arrays(copy, original)


def plan_of(weight: Weight, recipe: Recipe) -> Plan:
    # A table that is also a Linear's kernel is laid out for that product.
    _, role = min(weight.layers, key=lambda use: isinstance(use[0], nnx.Embed))
    shape = weight.variable.shape
    return Plan(recipe, shape if len(shape) == len(role.shape) else role.shape, role.axes)


def hook(
    weight: Weight, recipe: Recipe, inputs_of: Callable[[Any], RunningRange | None], frozen: bool
) -> None:
    """Make the layers of `weight` follow `recipe`, whether or not they had one."""
    plan = plan_of(weight, recipe)
    initial = plan.initial(plan.stack_of(weight.variable))
    learned = Learned(*(None if value is None else nnx.Param(value) for value in initial))
    for layer, _ in weight.layers:
        running = inputs_of(layer)
        if not _layers.is_hooked(layer):
            _layers.make_ready(layer, plan, weight.variable.dtype)
        _layers.set_hook(layer, weight.name, plan, learned, running, frozen)


def freeze(weight: Weight) -> None:
    """Move the QTensor that `weight` now holds into a variable that optimizers pass by."""
    variable = _variables.in_place_of(weight.variable, weight.variable.get_raw_value(), weight.name)
    for layer, role in weight.layers:
        setattr(layer, role.attribute, variable)
        if _layers.mask_of(layer) is not None:
            layer.mask = None  # It is in the codes.
