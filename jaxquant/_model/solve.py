"""From plans and data to codes and static ranges, for NNX models and plain pytrees alike."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxquant._core import path_names, usage, warn
from jaxquant._core.types import PyTree
from jaxquant._layer.activation_range import Range
from jaxquant._layer.recipe import for_serving, for_training, has_default_method
from jaxquant._layer.weight_plan import Plan
from jaxquant._methods import statistics
from jaxquant._model import apply_methods, collect_stats, in_order
from jaxquant._model.batches import Batches, Mask
from jaxquant._model.find_weights import Arrays, Function
from jaxquant._model.observers import Observed, Statistic
from jaxquant._ops.qtensor import QTensor
from jaxquant._tensor.base import with_why

_NO_RANGE = "data gave it only zeros, which have no range, so each call finds its input's scales"


class Choice(NamedTuple):
    """What was chosen for one weight.

    Attributes:
        plan: the plan, with the method that was used, which may have replaced a default one.
        codes: the quantized weight, or None for a weight that is to be trained.
        inputs: its input's static range, if any, with the weight's stacked and batch axes.
    """

    plan: Plan
    codes: QTensor | None
    inputs: Range | None


def choose(
    fn: Function,
    arrays: Arrays,
    plans: Mapping[str, Plan],
    data: Iterable[PyTree] | None,
    *,
    frozen: bool,
    tables: Iterable[str] = (),
    mask: Mask | None = None,
) -> dict[str, Choice]:
    """Choose codes and static ranges for the weights of `fn(arrays, batch)` that have `plans`.

    Only `frozen` weights get codes. The weights that `tables` names need not reach a product.
    """
    wanted, tables, plans = {}, set(tables), dict(plans)
    for name, plan in plans.items():
        with usage.named(name):
            recipe = (for_serving if frozen else for_training)(plan.recipe)
            plans[name] = plan = dataclasses.replace(plan, recipe=recipe)
            is_optional = has_default_method(plan.recipe)
            if is_optional and (name in tables or _has_no_values(arrays[name])):
                plans[name] = plan = _without_data(plan)
            if statistic := apply_methods.statistic_of(plan):
                _require_values(arrays[name], plan, data)
                wanted[name] = plan, Statistic(statistic, statistics.merge, takes_total=True)
            elif plan.recipe.static:
                wanted[name] = plan, collect_stats.EXTREMES
    if optional := [name for name in wanted if has_default_method(plans[name].recipe)]:
        # A method observes one set of summed axes, and a static range has to cover every product.
        data = Batches(data)
        for name in collect_stats.summed_variously(fn, arrays, wanted, data.first, optional):
            plans[name] = _without_data(plans[name])
            wanted[name] = plans[name], collect_stats.EXTREMES
    if data is not None and (first := next((n for n in wanted if _has_no_values(arrays[n])), None)):
        if frozen or isinstance(arrays[first], jax.core.Tracer):
            raise TypeError(
                f"{first}: static=True runs the model on data, and this weight is abstract or "
                "traced. Pass real weights, outside jit. For an outline to load into, use the "
                "abstract float model, or prepare that outside eval_shape."
            )
        empty = collect_stats.empty_ranges(fn, arrays, wanted, data)
        return {name: Choice(plans[name], None, empty.get(name)) for name in plans}
    seen: dict[str, Observed | None] = {}
    informed = {name for name in wanted if apply_methods.statistic_of(plans[name])}
    jobs = {name: apply_methods.Job(arrays[name], plan) for name, plan in plans.items() if frozen}
    if wanted and data is not None and not informed:
        seen = collect_stats.observe(fn, arrays, wanted, data, mask)
    with apply_methods.progress_of(jobs.values()) as bar:
        blind = {name: job for name, job in jobs.items() if name not in informed}
        codes = apply_methods.quantize_all(blind, bar.update)
        if informed and data is not None:
            fit = in_order.Fit(fn, arrays, plans, wanted, tables, codes, bar.update)
            seen = fit.run(data, mask)
    seen = {name: found for name, found in seen.items() if found is not None or name not in tables}
    _warn_of_gaps(seen, plans)
    ranges = {}
    for name, found in seen.items():
        if not plans[name].recipe.static:
            continue
        if _is_blank(found):
            recipe = dataclasses.replace(plans[name].recipe, static=False, _why=_NO_RANGE)
            plans[name] = dataclasses.replace(plans[name], recipe=recipe)
            codes |= {name: with_why(codes[name], _NO_RANGE)} if frozen else {}
            continue
        if name in informed and found is not None:
            found = _as_transformed(found, codes[name], plans[name])
        ranges[name] = collect_stats.as_range(name, found)
    return {name: Choice(plans[name], codes.get(name), ranges.get(name)) for name in plans}


def _without_data(plan: Plan) -> Plan:
    """Put plain rounding in place of the plan's method, if that method reads data."""
    if apply_methods.statistic_of(plan) is None:
        return plan
    return dataclasses.replace(plan, recipe=dataclasses.replace(plan.recipe, method="rtn"))


def _has_no_values(weight: object) -> bool:
    return isinstance(weight, jax.ShapeDtypeStruct | jax.core.Tracer)


def _require_values(weight: object, plan: Plan, data: object) -> None:
    method = f"method={plan.recipe.method!r}"
    if data is None:
        raise ValueError(
            f"{method} needs data=, an iterable of batches that are like the model's real inputs. "
            'Without any, use method="search" or "hqq".'
        )
    if _has_no_values(weight):
        raise TypeError(
            f"{method} needs the weight's values, and it is abstract or traced. Quantize the real "
            "model, outside jit and eval_shape. jq.load(path, like=) takes an abstract float model."
        )


def _zero_inputs(found: Observed) -> np.ndarray:
    """Mark the stacked layers or experts that had tokens, all of which were 0."""
    sizes = found.value
    if isinstance(sizes, statistics.InputStats):
        sizes = sizes.energy
    return ~np.asarray(sizes).any(-1) & (np.asarray(found.tokens) > 0)


def _is_blank(found: Observed | None) -> bool:
    """Whether tokens reached the weight, and nothing but zeros did."""
    if found is None or not found.tokens.any():
        return False
    return bool((_zero_inputs(found) == (np.asarray(found.tokens) > 0)).all())


def _warn_of_gaps(seen: Mapping[str, Observed | None], plans: Mapping[str, Plan]) -> None:
    """Warn where data fell short. A weight that no token reached raises later, and is left out."""
    reached = {name: found for name, found in seen.items() if found and found.tokens.any()}
    gaps = {
        "Inputs that held NaN or Inf were left out for {}. Check data.": [
            name for name, found in reached.items() if found.skipped.any()
        ],
        "data never reached some of the experts or stacked layers of {}, which are therefore "
        "rounded without it. Pass more data.": [
            name
            for name, found in reached.items()
            if apply_methods.statistic_of(plans[name]) and not found.tokens.all()
        ],
        "On data, every input of {} was 0, which tells a method nothing and gives no static "
        "scale. Pass batches that are like the model's real inputs.": [
            name for name, found in reached.items() if _zero_inputs(found).any()
        ],
    }
    for message, names in gaps.items():
        if names:
            warn.warn(message.format(path_names.listed(names)))


def _as_transformed(found: Observed, q: QTensor, plan: Plan) -> Observed:
    """Reduce each channel's extremes to those of the whole input, after the codes' transform."""
    ends = np.stack([-found.value.low, found.value.high], -1)
    if q.input_transform is not None:
        stack = len(plan.stack_of(q))
        shape = [1 if a - stack in plan.axes.free else n for a, n in enumerate(q.shape)]
        order = (*range(stack), *(stack + axis for axis in plan.axes.order))
        scale = np.broadcast_to(q.input_transform.scale, shape).transpose(order)
        ends = ends * scale.reshape(*ends.shape[:-1], 1)
    return found._replace(value=ends.max(-2))
