"""Putting weights that were made elsewhere into a model."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant._core import path_names, usage
from jaxquant._core.types import ArrayInput, PyTree, Shape
from jaxquant._layer import globs
from jaxquant._layer.activation_range import Range
from jaxquant._layer.globs import Rules
from jaxquant._layer.recipe import Recipe
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import placement
from jaxquant._pytree.served_qtensor import as_served, range_for
from jaxquant._pytree.slots import Path, Slot, Slots, is_abstract, is_array, is_empty
from jaxquant._pytree.weight_states import ServedWeight, Weight, is_quantized, main_part, why_chosen
from jaxquant._tensor.base import with_why
from jaxquant.nnx._fusing import watchers
from jaxquant.nnx._layers import hooks, kinds
from jaxquant.nnx._layers.ranges import RunningRange
from jaxquant.nnx._models import fitting, quantizing
from jaxquant.nnx._state import direct
from jaxquant.nnx._state.parameters import SHARED, Parameter, parameters_of, set_states
from jaxquant.nnx._state.variables import Quantized

_NO_WEIGHT = (
    "it is a QTensor, and biases, norms and statistics stay float. Pass jq.dequantize of it."
)


def load_weights[M: nnx.Module](
    model: M,
    weights: Mapping[Any, PyTree],
    *,
    recipe: Rules | None = None,
    input_scales: Mapping[str, ArrayInput] | None = None,
) -> M:
    """A copy of `model` that holds `weights`. A missing, unknown or misshapen one raises.

    A QTensor keeps its codes and scales, and makes its layer a quantized one. Floats are cast to
    the model's dtypes. Each weight goes from where it lies straight to the model's shards.

    Args:
        model: a real NNX model, or an abstract one from `nnx.eval_shape`; float or quantized.
            Abstract random streams get fixed keys, which `nnx.reseed` changes.
        weights: a dict from path, such as "layers/0/q_proj/kernel", to QTensor or array in the
            model's own shape. It needs every parameter and BatchStat. One path does for a tie.
        recipe: rules as in `quantize_model`, which say how the layers of QTensors quantize their
            inputs. Without one, a layer follows the recipe that an imported weight carries, and
            else does as it did: a float layer leaves them float.
        input_scales: for `static=True`, a dict from a weight's path to the scale of its input. It
            replaces any scale that the weight carries.

    Returns:
        A model with real values, in which each QTensor stands in a `Quantized` variable.

    >>> model = nnx.eval_shape(lambda: nnx.Linear(256, 64, rngs=nnx.Rngs(0)))
    >>> q = jq.quantize(jnp.ones((64, 256)), jq.Scheme("int4", (1, 128)))  # out x in
    >>> model = jq.nnx.load_weights(model, {"kernel": q.T, "bias": jnp.zeros(64)})
    >>> model(jnp.ones((1, 256))).shape
    (1, 64)
    """
    copy = quantizing.copy_of(model, "load_weights")
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights must be a dict from path to QTensor or array, got {type(weights).__name__}."
        )
    with copy as model:
        slots = Slots(model)
        ours = _own_state(slots)
        with_recipes = _match(slots, _flattened(weights), ours)
        given = {slot: main_part(value) for slot, value in with_recipes.items()}
        # These go in first, since the new hooks take over what the model has.
        state = [slot for slot in given if id(slot.variable) in ours]
        for slot in state:
            with usage.named(slot.name):
                slot.value = _fitted(given.pop(slot), slot.value, takes_codes=False)
        slots.rebuild()
        quantized = {id(s.variable): s for s, v in given.items() if isinstance(v, QTensor)}
        found = {
            p: quantized[id(p.variable)]
            for p in parameters_of(model)
            if id(p.variable) in quantized
        }
        paths = {slot.name: _paths_of([slot]) for slot in slots.slots}
        rules = {} if recipe is None else globs.match_shared(recipe, paths)
        _check_rules(rules, found)
        scales, states = dict(input_scales or {}), {}
        for parameter, slot in found.items():
            old = parameter.state()
            if old is None and isinstance(slot.value, QTensor):
                continue  # The model's own code multiplies by these codes.
            carried = with_recipes[slot]
            why = why_chosen(main_part(carried) if slot.name in rules else carried)
            given[slot] = with_why(main_part(carried), why)
            wanted = getattr(carried, "recipe", None) or getattr(old, "recipe", None)
            wanted = rules[slot.name].recipe if slot.name in rules else wanted
            names = scales.keys() & parameter.paths if wanted and wanted.static else ()
            scale = next(iter([scales.pop(name) for name in sorted(names)]), None)
            with usage.named(parameter.name):
                inputs = _static_range(wanted, scale, carried)
                if wanted and wanted.static and inputs is None:
                    _check_range(parameter, given[slot], state)
                if parameter.layers and not parameter.owners and parameter.obstacle != SHARED:
                    weight = _for_layers(parameter, given[slot], wanted, inputs)
                else:
                    parameter.layers = []
                    weight = _for_methods(given[slot], old, wanted, inputs)
                # Codes that were laid out anew go to their shards before the next ones are made.
                given[slot] = _fitted(weight.codes, slot.value, takes_codes=True)
                states[parameter] = dataclasses.replace(weight, codes=given[slot])
        if scales:
            raise ValueError(
                f"input_scales has {path_names.listed(scales)}, but those are no quantized weights "
                "whose recipe has static=True. Pass such a recipe=, or leave them out."
            )
        takers = set(found.values())
        for slot in slots.slots:
            with usage.named(slot.name):
                if slot in given:
                    slot.value = _fitted(given[slot], slot.value, slot in takers)
                elif _is_random(slot) and is_abstract(slot.value):
                    slot.value = placement.place(_seed(slot, slots), slot.value)
        slots.rebuild()
        for parameter, weight in states.items():
            _check_mask(parameter)
            states[parameter] = dataclasses.replace(weight, codes=found[parameter].value)
        set_states(model, states)
        watchers.watch(model, is_lasting=True)
    return model


def _flattened(weights: Mapping[Any, PyTree], above: Path = ()) -> dict[str, PyTree]:
    """The weights by joined paths, also from nested dicts, tuples as paths and `nnx.State`."""
    flat: dict[str, PyTree] = {}
    for key, value in weights.items():
        path = above + (key if isinstance(key, tuple) else (key,))
        value = value.get_value() if isinstance(value, nnx.Variable) else value
        own = {path_names.joined(path): as_served(value)}
        own = _flattened(value, path) if isinstance(value, Mapping) else own
        if twice := flat.keys() & own.keys():
            raise ValueError(f"weights has {path_names.listed(sorted(twice))} twice. Remove one.")
        flat.update(own)
    return flat


def _paths_of(slots: list[Slot]) -> list[str]:
    return [path_names.joined(path) for slot in slots for path in slot.paths]


def _is_random(slot: Slot) -> bool:
    return isinstance(slot.variable, nnx.RngState)


def _own_state(slots: Slots) -> set[int]:
    """The `id`s of our running ranges and learned scales, which no other tool's checkpoint has."""
    return {
        id(variable)
        for module, _ in slots.modules
        if isinstance(module, hooks.StatefulProduct | RunningRange | direct.DirectWeights)
        for variable in vars(module).values()
        if isinstance(variable, nnx.Variable)
    }


def _match(slots: Slots, weights: dict[str, PyTree], ours: set[int]) -> dict[Slot, PyTree]:
    """The value for each slot that gets one."""
    names = _paths_of(slots.slots)
    given, missing = {}, []
    for slot in slots.slots:
        own = [name for name in _paths_of([slot]) if name in weights]
        if own:
            with usage.named(own[0]):
                given[slot] = _checked(weights[own[0]], slot.value)
            if other := next((n for n in own if not _same(weights[n], weights[own[0]])), None):
                raise ValueError(
                    f"{own[0]} and {other} are one weight in the model, and differ in weights. "
                    "Give one of the two, or build the model without the tie."
                )
        elif id(slot.variable) not in ours and not _is_random(slot):
            learned = isinstance(slot.variable, nnx.Param | Quantized | nnx.BatchStat)
            if (learned and not is_empty(slot.value)) or is_abstract(slot.value):
                missing.append(slot.name)
    problems = [f"weights lacks {path_names.listed(missing)}."] if missing else []
    if unknown := sorted(weights.keys() - set(names)):
        problems.append(
            f"The model has no {path_names.listed(unknown)}; the nearest to the first are "
            f"{path_names.nearest(unknown[0], names)}."
        )
    if problems:
        raise ValueError(" ".join(problems) + " Rename the weights to the model's own paths.")
    return given


def _check_rules(rules: dict[str, globs.Rule], quantized: Iterable[Parameter]) -> None:
    paths = [path for weight in quantized for path in weight.paths]
    for glob in sorted({rule.glob for rule in rules.values() if rule.recipe is not None}):
        if not any(globs.matches(glob, path) for path in paths):
            raise ValueError(
                f"recipe= has a rule for {glob!r}, which matches no QTensor in weights. Nothing "
                "is rounded here: load float weights without it, then call jq.nnx.quantize_model."
            )


def _checked(value: PyTree, like: PyTree) -> PyTree:
    if not is_quantized(value) and not is_array(value):
        raise TypeError(f"it must be a QTensor or an array, got {type(value).__name__}.")
    if is_abstract(value):
        raise TypeError("it is abstract, and has no values to load.")
    if value.shape != (shape := getattr(like, "shape", ())):
        hint = "Transpose it with .T" if value.shape[::-1] == shape else "Check the model's sizes"
        raise ValueError(f"it has shape {value.shape}, and the model needs {shape}. {hint}.")
    return value


def _same(a: PyTree, b: PyTree) -> bool:
    if a is b:
        return True
    alike = placement.same_structure(a, b)
    return alike and all(map(jnp.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


def _fitted(value: PyTree, like: PyTree, takes_codes: bool) -> PyTree:
    """`value` in the dtype of `like`, and where that lies."""
    if isinstance(value, QTensor) and not (takes_codes or isinstance(like, QTensor)):
        raise TypeError(_NO_WEIGHT)
    if isinstance(like, QTensor) and not isinstance(value, QTensor):
        raise TypeError(
            "it is quantized in the model, and an array in weights. Load float weights into the "
            "float model, and quantize that again."
        )
    dtype = getattr(like, "dtype", value.dtype)
    if value.dtype != dtype:
        if jnp.issubdtype(dtype, jnp.floating) != jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"it has dtype {value.dtype}, and the model needs {dtype}. Cast it, or use "
                "QTensor.from_codes if it holds codes."
            )
        with placement.beside(value) as own:
            value = own.astype(dtype) if isinstance(own, QTensor) else placement.cast(own, dtype)
    return placement.place(value, like)


def _seed(slot: Slot, slots: Slots) -> jax.Array:
    like = slot.value
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    return jax.random.split(jax.random.key(slots.slots.index(slot), dtype=like.dtype), like.shape)


def _static_range(wanted: Recipe | None, scale: ArrayInput | None, carried: Weight) -> Range | None:
    """The range that gives the user's `scale`, or else the one that the weight carries."""
    if wanted is None or not wanted.static:
        return None
    return getattr(carried, "inputs", None) if scale is None else range_for(scale, wanted)


def _check_range(parameter: Parameter, q: QTensor, loaded: list[Slot]) -> None:
    """Raise unless the model has a static range for the inputs of the new codes `q`.

    A range is that of the transformed input, so one that was not `loaded` fits one transform only.
    """
    ranges = [kinds.range_of(layer) for layer, _ in parameter.layers if not parameter.owners]
    ends = [running and running.current().high for running in ranges]
    ends = ends if parameter.hooked else [getattr(parameter.state(), "high", None)]
    if any(end is None for end in ends) or is_abstract(ends):
        raise ValueError(
            "static=True needs the scale of its input in input_scales=. Without static, each call "
            "finds its own scales."
        )
    old = parameter.variable.get_raw_value()
    if is_abstract(old) or all(any(end is slot.value for slot in loaded) for end in ends):
        return
    transforms = [getattr(value, "input_transform", None) for value in (old, q)]
    # A permutation changes no range.
    a, b = ([getattr(t, name, None) for name in ("scale", "rotation")] for t in transforms)
    if not _same(a, b):
        raise ValueError(
            "it has another input transform than the weight that the model's static range was "
            "found for. Give the scale of its transformed input in input_scales=."
        )


def _for_layers(
    parameter: Parameter, q: QTensor, wanted: Recipe | None, inputs: Range | None
) -> ServedWeight:
    """The state with `q` laid out as the layers' kernels read it. The layers get any new range."""
    if parameter.obstacle and not isinstance(parameter.variable, Quantized):
        raise ValueError(f"{parameter.obstacle}. Pass jq.dequantize of it.")
    plan = parameter.plan(Recipe(q.scheme.format))
    stack = plan.stack_of(q)
    with placement.beside(q) as q:
        q = with_why(fitting.laid_out(q, plan), why_chosen(q))
    recipe = fitting.recipe_for(q, plan, wanted)
    weight = ServedWeight.of(q, dataclasses.replace(recipe, _why=why_chosen(q) or recipe._why))
    if inputs is not None:
        parameter.hook(weight.recipe, True, _per_layer(inputs, stack), fixed=True)
    return weight


def _for_methods(
    q: QTensor, old: Weight | None, wanted: Recipe | None, inputs: Range | None
) -> ServedWeight:
    """The state of a parameter that the model's own methods multiply by."""
    if q.ndim < 2:
        raise TypeError(_NO_WEIGHT)
    recipe = wanted or Recipe(q.scheme.format)
    if inputs is None:
        inputs = getattr(old, "inputs", None) if recipe.static else None
    elif inputs.low.ndim != q.ndim or any(n > 1 for n in inputs.low.shape[-2:]):
        layers = q.shape[: inputs.low.size > 1]
        inputs = _per_layer(inputs, layers + (1,) * (q.ndim - len(layers)))
    return ServedWeight.of(q, recipe, inputs)


def _check_mask(weight: Parameter) -> None:
    mask = weight.mask
    if mask is not None and (dequantize(weight.variable.get_raw_value()) * (mask != 1)).any():
        raise ValueError(
            f"{weight.name}: its layer has a mask, which cannot be applied to codes. Quantize "
            "weight * mask."
        )


def _per_layer(inputs: Range, stack: Shape) -> Range:
    """The range in the shape `stack`. It has one entry for each layer, or one for all."""
    if inputs.low.size not in (1, math.prod(stack)):
        raise ValueError(
            f"its input scale must be one positive number per layer, got {inputs.low.size} numbers."
        )
    return jax.tree.map(lambda end: jnp.resize(end, stack), inputs)
