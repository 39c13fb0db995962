"""From plans and data to codes and static ranges, for NNX models and plain pytrees alike."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxquant import _usage, _weights
from jaxquant._qtensor import QTensor
from jaxquant._ranges import Range
from jaxquant._tracing import observing
from jaxquant._tracing.survey import Arrays, Function
from jaxquant._weights import Learned, Plan


class Choice(NamedTuple):
    """`codes` is None for a weight that is to be trained, and `inputs` without a static range.

    The arrays of `inputs` have the weight's stacked axes, and then its batch axes.
    """

    codes: QTensor | None
    inputs: Range | None


def choose(
    fn: Function,
    arrays: Arrays,
    plans: Mapping[str, Plan],
    data: Iterable[Any] | None,
    *,
    frozen: bool,
    tables: Iterable[str] = (),
) -> dict[str, Choice]:
    """For the weights of `fn(arrays, batch)` that have `plans`. `tables` need reach no product."""
    static = {
        name: (plan, observing.EXTREMES) for name, plan in plans.items() if plan.recipe.static
    }
    ranges, tables = {}, set(tables)
    if static and data is not None:
        for name, observed in observing.observe(fn, arrays, static, data).items():
            if observed is not None or name not in tables:
                ranges[name] = observing.as_range(name, observed)
    choices = {}
    for name, plan in plans.items():
        with _usage.named(name):
            codes = _weights.quantize_weight(arrays[name], plan, Learned()) if frozen else None
        choices[name] = Choice(codes, ranges.get(name))
    return choices
