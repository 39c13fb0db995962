"""Quantizing the parameters of any function, at once or by way of training."""

import dataclasses
from collections.abc import Callable, Container, Iterable

import jax
import jax.numpy as jnp

from jaxquant._core import usage
from jaxquant._core.types import PyTree
from jaxquant._layer import defaults
from jaxquant._layer.activation_range import Range
from jaxquant._layer.globs import Rules
from jaxquant._layer.weight_plan import Plan
from jaxquant._model import find_weights, fusing, selection, solve
from jaxquant._model.batches import Batches, Mask, require_mask
from jaxquant._model.find_weights import Role
from jaxquant._ops.dequantization import dequantize
from jaxquant._pytree import linen_collection, weight_leaves, weight_states
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight, Weight, main_part
from jaxquant._tracing.calls import Forward


def quantize_params(
    fn: Forward, params: PyTree, recipe: Rules, *, data: Iterable[PyTree], mask: Mask | None = None
) -> PyTree:
    """`params` with quantized weights, for `jq.fuse(fn)` or any other fused function of them.

    A weight is a float array that `fn` multiplies by, convolves with or looks rows up in. A trace
    finds those and their axes. Biases and norms stay float, as do Linen's other collections.

    Args:
        fn: `fn(params, batch)` runs the model, and has to be one that `jax.jit` can trace.
        params: any pytree, such as Linen's variables or an Equinox model. It is left as it was.
        recipe: a `Recipe`, its name, or a dict from glob to either or to None. Globs match whole
            paths such as "params/Dense_0/kernel". The first match wins, and the rest stays float.
            A bare recipe, or the glob "*", gives an output layer over a vocabulary 8 bits, and
            leaves routers, position tables and masks float. Other globs are taken at their word.
        data: batches, which are read once. The first gives the trace its shapes, and only a recipe
            that needs data reads on.
        mask: `mask(batch)` is a boolean array over the batch's leading axes, true where a token
            counts. The default is a Mapping's "attention_mask".

    Returns:
        `params`, where each quantized weight is a QTensor of its float shape. If the weight's
        inputs are quantized too, it is a leaf that also holds the recipe.

    >>> def model(params, x):
    ...     return x @ params["w"].T + params["b"]
    >>> params, x = {"w": jnp.ones((64, 256)), "b": jnp.zeros(64)}, jnp.ones((1, 256))
    >>> small = jq.quantize_params(model, params, "w4a16", data=[x])
    >>> small["w"].nbytes, small["w"].scale.shape, jq.fuse(model)(small, x).shape
    (8704, (64, 2), (1, 64))
    """
    return _install(fn, params, recipe, data, mask, frozen=True)


def prepare_params(
    fn: Forward, params: PyTree, recipe: Rules, *, data: Iterable[PyTree], mask: Mask | None = None
) -> PyTree:
    """`params` to train under `jq.fuse`, whose float weights are quantized on each use.

    The arguments are `quantize_params`'s. `jax.grad` and Optax take the result as it is, and then
    `convert_params` gives it codes. Static scales stay as `data` sets them.

    Returns:
        `params`, where each chosen weight is a leaf of its float shape that holds its recipe.

    >>> model, x = (lambda params, x: (x @ params["w"]).sum()), jnp.ones((1, 256))
    >>> training = jq.prepare_params(model, {"w": jnp.ones((256, 64))}, "w4a16", data=[x])
    >>> jax.grad(jq.fuse(model))(training, x)["w"].shape
    (256, 64)
    """
    return _install(fn, params, recipe, data, mask, frozen=False)


def convert_params(params: PyTree) -> PyTree:
    """Prepared parameters, with real codes for exactly the values that they compute with.

    Args:
        params: what `prepare_params` gave, or all the variables of a model of `jq.linen` layers.

    Returns:
        A tree like that of `quantize_params`, or variables that the same module's `apply` takes.
        Running ranges no longer move.

    >>> layer = jq.linen.Dense(8, recipe="w4a16")
    >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 128)))
    >>> small = jq.convert_params(variables)
    >>> small["params"]["kernel"].nbytes, layer.apply(small, jnp.ones((1, 128))).shape
    (536, (1, 8))
    """
    leaves = jax.tree.leaves(params, weight_leaves.is_weight)
    if not any(isinstance(leaf, PreparedWeight) for leaf in leaves):
        if weight_leaves.is_variable(params, "Module"):
            raise TypeError(
                f"This {type(params).__name__} has no weight from prepare_params. For a model from "
                "jq.nnx.prepare, call jq.nnx.convert."
            )
        return linen_collection.convert_variables(params)
    return map_weights(_converted, params)


def _converted(weight: Weight) -> Weight:
    if isinstance(weight, PreparedWeight):
        return weight_states.bare(weight_states.convert(weight))
    return weight


def map_weights(
    fn: Callable[[Weight], Weight | jax.Array], params: PyTree, above: jax.tree_util.KeyPath = ()
) -> PyTree:
    """`params` with `fn` of each weight. Errors name a weight by its path, after `above`."""
    caches = weight_leaves.cache_names(params)

    def visit(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if weight_leaves.name_of(path) in caches:
            return leaf
        with usage.named(weight_leaves.name_of(above + path) or "the weight"):
            return fn(leaf) if weight_leaves.is_weight(leaf) else leaf

    return jax.tree.map_with_path(visit, params, is_leaf=weight_leaves.is_weight)


def values_of(weight: Weight) -> jax.Array:
    """The float values that `weight` computes with."""
    if isinstance(weight, PreparedWeight):
        return fusing.rounded(weight, weight.dtype)
    return dequantize(main_part(weight))


def as_leaf(array: jax.Array, choice: solve.Choice) -> Weight:
    """What stands for `array` in a tree. Without a range, it is a table that no product reached."""
    plan = choice.plan
    if choice.inputs is None and plan.recipe.static:
        plan = dataclasses.replace(plan, recipe=dataclasses.replace(plan.recipe, static=False))
    inputs = choice.inputs and _broadcast_range(choice.inputs, plan, array.shape)
    if choice.codes is None:
        return PreparedWeight.of(array, plan, inputs)
    return weight_states.bare(ServedWeight.of(choice.codes, plan.recipe, inputs))


def _broadcast_range(inputs: Range, plan: Plan, shape: tuple[int, ...]) -> Range:
    """The range with the weight's rank, and those leading axes that `vmap` or `scan` could map."""
    stack = len(shape) - len(plan.shape)
    entries = (*range(stack), *(stack + axis for axis in plan.axes.batch))
    mappable = min(stack + min(plan.axes.contracted), len(shape) - 2)
    own = [length if axis in entries else 1 for axis, length in enumerate(shape)]
    full = (*shape[:mappable], *own[mappable:])
    low, high = (jnp.broadcast_to(end.reshape(own), full) for end in inputs[:2])
    return Range(low, high, None)


def _install(
    fn: Forward,
    params: PyTree,
    rules: Rules,
    data: Iterable[PyTree],
    mask: Mask | None,
    frozen: bool,
) -> PyTree:
    if not callable(fn):
        raise TypeError(
            f"The first argument is the function fn(params, batch), got {type(fn).__name__}."
        )
    leaves, tree = weight_leaves.by_name(params)
    if not leaves:
        raise ValueError(f"This {type(params).__name__} has no parameters to quantize.")
    caches = weight_leaves.cache_names(params)
    for name, leaf in leaves.items():
        if weight_leaves.is_weight(leaf) and name not in caches:
            raise ValueError(
                f"{name} is already quantized or prepared. Start from the float parameters, with a "
                "dict of rules for several recipes, or from jq.dequantize_params of these."
            )

    def function(own: find_weights.Arrays, batch: PyTree) -> PyTree:
        return fn(jax.tree.unflatten(tree, map(own.__getitem__, leaves)), batch)

    require_mask(mask)
    data = Batches(data)
    state = {weight_leaves.name_of(path) for path in weight_leaves.state_paths(params)}
    matrices = [
        name for name in leaves if find_weights.is_matrix(leaves[name]) and name not in state
    ]
    roles = find_weights.survey(function, leaves, matrices, data.first)
    found = {name: role for name, role in roles.items() if isinstance(role, Role)}

    def find(ruled: Container[str]) -> tuple[list[defaults.Candidate], dict[str, str]]:
        reasons = {n: why for n, why in roles.items() if n in ruled and isinstance(why, str)}
        return [role.candidate(name, leaves[name]) for name, role in found.items()], reasons

    recipes = selection.select(rules, {name: [name] for name in leaves}, leaves, find)
    plans = {name: found[name].plan(recipe, leaves[name].shape) for name, recipe in recipes.items()}
    tables = [name for name, role in found.items() if role.is_table]
    choices = solve.choose(function, leaves, plans, data, frozen=frozen, tables=tables, mask=mask)
    new = {name: as_leaf(leaves[name], choice) for name, choice in choices.items()}
    return jax.tree.unflatten(tree, (leaves | new).values())
