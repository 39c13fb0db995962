"""Quantizing a whole model, at once or by way of training."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx

from jaxquant import _ranges, _usage, _weights
from jaxquant._ranges import Range
from jaxquant._recipe import Recipe, Rules, for_serving
from jaxquant._weights import Learned, Plan
from jaxquant.nnx import _copying, _hooks, _layers, _observing, _reading, _selection, _variables
from jaxquant.nnx._observing import Forward
from jaxquant.nnx._running import FakeQuantize, RunningRange
from jaxquant.nnx._selection import Weight


def quantize_model[M: nnx.Module](
    model: M, recipe: Rules, *, data: Iterable[Any] | None = None, forward: Forward | None = None
) -> M:
    """A copy of `model` with quantized weights, which is called as the original is.

    It covers the weights of Linear, LinearGeneral, Einsum, Conv and Embed layers, and so attention
    and recurrent cells, also where they are shared or stacked. Biases and norms stay float.

    Args:
        model: an NNX model. It is left as it was.
        recipe: a `Recipe`, its name, or a dict from glob to either or to None. Globs match whole
            paths such as "layers/0/q_proj/kernel". The first match wins, and the rest stays float.
        data: batches, on which a recipe with `static=True` finds the range of each layer's input.
            They are read once, one at a time, by the float model in evaluation mode.
        forward: `forward(model, batch)` runs the model. The default is `model(batch)`.

    >>> model = nnx.Sequential(nnx.Linear(256, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> small = jq.nnx.quantize_model(model, "w4a16")
    >>> small.layers[0].kernel.nbytes, small(jnp.ones((1, 256))).shape
    (8576, (1, 64))
    """
    with _copy_of(model, "quantize_model") as model:
        chosen = _selection.select(model, recipe)
        for weight, rule in chosen:
            if rule.static and data is None:
                raise ValueError(
                    f"{weight.name}: static=True needs data=, an iterable of batches on which to "
                    "find the range of its input. Without static, each call finds its own scales."
                )
        fixed = [(weight, for_serving(rule)) for weight, rule in chosen]
        install(model, fixed, data, forward)
        for weight, _ in chosen:
            _freeze(weight)
    return model


def prepare[M: nnx.Module](
    model: M, recipe: Rules, *, data: Iterable[Any] | None = None, forward: Forward | None = None
) -> M:
    """A copy of `model` to train, whose float weights are quantized on each use. Then `convert` it.

    The arguments are `quantize_model`'s. Static scales follow a running range, which `data` sets
    if it is given, and else the first batch in training mode. The ranges start in evaluation mode
    if the model's own layers, such as BatchNorm and Dropout, are all in it.

    >>> model = nnx.Linear(256, 64, rngs=nnx.Rngs(0))
    >>> training = jq.nnx.prepare(model, "w4a16")
    >>> gradients = nnx.grad(lambda m: m(jnp.ones((1, 256))).sum())(training)
    >>> gradients["kernel"].shape
    (256, 64)
    """
    with _copy_of(model, "prepare") as model:
        chosen = _selection.select(model, recipe)
        _reading.warn_of_direct_reads(model, [weight for weight, _ in chosen])
        install(model, chosen, data, forward)
    return model


def convert[M: nnx.Module](model: M) -> M:
    """A copy of a prepared model, with real codes for exactly the values that it computes with.

    The result is like that of `quantize_model`. Its running ranges no longer move.

    >>> training = jq.nnx.Linear(256, 64, recipe="w4a16", rngs=nnx.Rngs(0))
    >>> jq.nnx.convert(training).kernel.nbytes
    8576
    """
    with _copy_of(model, "convert") as model:
        weights = _selection.prepared(model)
        ranges = [
            (path, node) for path, node in nnx.iter_graph(model) if isinstance(node, FakeQuantize)
        ]
        if not weights and not ranges:
            raise ValueError(
                f"This {type(model).__name__} has no prepared layer to convert. Call "
                "jq.nnx.prepare first, or jq.nnx.quantize_model to quantize without training."
            )
        for weight in weights:
            _freeze(weight)
        for path, layer in ranges:
            with _usage.named("/".join(map(str, path)) or "FakeQuantize"):
                layer.seen = _ranges.final(layer.current()).seen
    return model


def install(
    model: nnx.Module,
    chosen: list[tuple[Weight, Recipe]],
    data: Iterable[Any] | None = None,
    forward: Forward | None = None,
) -> None:
    """Prepare the layers of the chosen weights, in place."""
    plans = []
    for weight, recipe in chosen:
        # A table that is also a Linear's kernel is laid out for that product.
        layer, role = min(weight.layers, key=lambda use: isinstance(use[0], nnx.Embed))
        array = weight.variable.get_value()
        # Flax goes by the array too, which may have been replaced by one of another size.
        plan = Plan(recipe, array.shape if array.ndim == len(role.shape) else role.shape, role.axes)
        with _usage.named(weight.name):
            stack = plan.stack_of(array)
            _layers.check_stack(layer, weight.name, plan, stack)
        plans.append((weight, plan, stack))
    static = [
        (layer, weight.name, stack)
        for weight, plan, stack in plans
        for layer, _ in weight.layers
        if plan.recipe.static
    ]
    ranges: dict[int, Range] = {id(layer): _ranges.empty((), stack) for layer, _, stack in static}
    if static and data is not None:
        ranges = _observing.observe(model, static, data, forward)
    fixed = True if static and _is_evaluating(model) else None
    for weight, plan, stack in plans:
        learned = Learned(*(None if v is None else nnx.Param(v) for v in plan.initial(stack)))
        for layer, _ in weight.layers:
            running = None
            if plan.recipe.static:
                running = RunningRange(ranges[id(layer)], use_running_average=fixed)
            with _usage.named(weight.name):
                _layers.make_ready(layer, plan, weight.variable.dtype)
            _layers.set_hook(layer, weight.name, plan, learned, running, frozen=False)


def _is_evaluating(model: nnx.Module) -> bool:
    """`eval()` leaves no mark but these attributes, on the layers that have them."""
    modes = [
        mode
        for _, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Module)
        for name in ("deterministic", "use_running_average")
        if isinstance(mode := getattr(node, name, None), bool)
    ]
    return bool(modes) and all(modes)


def _freeze(weight: Weight) -> None:
    """Give the prepared layers of `weight` its codes in its place."""
    first = weight.layers[0][0]
    product, learned, _ = _hooks.contents(_layers.hook_of(first))
    plan = product.plan
    mask = _layers.mask_of(first)
    with _usage.named(weight.name):
        q = _weights.quantize_weight(weight.variable.get_value(), plan, learned, mask)
        variable = _variables.in_place_of(weight.variable, q, weight.name)
        plan = dataclasses.replace(plan, recipe=for_serving(plan.recipe))
        for layer, role in weight.layers:
            running = _hooks.contents(_layers.hook_of(layer))[2]
            if running is not None:
                inputs = running.current()
                # A table that is only looked up in has no inputs. Its `attend` raises.
                if not isinstance(layer, nnx.Embed) or _ranges.is_seen(inputs):
                    inputs = _ranges.final(inputs)
                running = RunningRange(inputs, use_running_average=True)
            _layers.set_hook(layer, weight.name, plan, Learned(), running, frozen=True)
            setattr(layer, role.attribute, variable)
            if mask is not None:
                layer.mask = None


@contextlib.contextmanager
def _copy_of[M: nnx.Module](model: M, function: str) -> Iterator[M]:
    """A copy to change, which afterwards shares nothing with `model`."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"{function} takes an nnx.Module, got {type(model).__name__}.")
    copy = _copying.clone(model)
    before = _copying.nodes(copy)
    yield copy
    _copying.rebind(copy, before)
    _copying.separate_arrays(copy, model)
