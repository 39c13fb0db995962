"""A model cut into stages of a few layers, at the places where the least has to be carried on.

In a transformer those are the two places of each block where only the residual stream is alive.
Stages that do the same have equal keys, so a model compiles once for each kind of stage.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from jaxquant._core.types import PyTree
from jaxquant._model import steps
from jaxquant._model.collect_stats import Leaves, Unpack
from jaxquant._model.find_weights import Arrays, Function
from jaxquant._model.steps import Given, Slot, Step
from jaxquant._tracing import calls, views

_MOST_PRODUCTS = 8  # A stage has at most this many, which bounds the statistics that exist at once.


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A part of a model, as a function of what it is given and of what a batch carries to it.

    Attributes:
        outputs: the values that it computes for later stages.
        kept: all the carried values that later stages need, whichever stage computed them.
    """

    steps: Sequence[Step]
    givens: Sequence[Given]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    kept: frozenset[Slot]

    def run(self, arguments: Sequence[PyTree]) -> list[jax.Array]:
        """Compute the outputs from the values of the givens and of the inputs, in that order."""
        values = dict(zip([*self.givens, *self.inputs], arguments, strict=True))

        def read(slot: Slot) -> PyTree:
            return slot.array if isinstance(slot, Given) and slot.is_literal else values[slot]

        for step in self.steps:
            values.update(zip(step.results, step.run(*map(read, step.operands)), strict=True))
        return [values[slot] for slot in self.outputs]

    @functools.cached_property
    def keys(self) -> tuple[Hashable, Hashable]:
        """What the stage computes, and which of that it returns, in terms that stages share."""
        arguments = [*self.givens, *self.inputs]
        results = (slot for step in self.steps for slot in step.results)
        numbers = {slot: at for at, slot in enumerate([*arguments, *results])}

        def key(slot: Slot) -> Hashable:
            if isinstance(slot, Given) and slot.is_literal:
                return slot.like, steps.value_key(slot.array)
            return numbers[slot]

        body = tuple((step.key, *map(key, step.operands)) for step in self.steps)
        return (tuple(slot.like for slot in arguments), body), tuple(map(key, self.outputs))


def trace(
    fn: Function,
    arrays: Arrays,
    unpack: Unpack,
    leaves: Leaves,
    stacks: Mapping[str, int],
    wanted: Collection[str],
) -> tuple[list[Slot], list[Stage]]:
    """Cut `fn(arrays, batch)` into the stages that lead to the products of the `wanted` weights.

    The batch is `unpack(leaves)[1]`, and the first result has a slot for each of those leaves.
    `stacks` counts the stacked axes of every weight that is being quantized.
    """
    packed = [calls.Packed.of(array) for array in arrays.values()]

    def call(packed: list[calls.Packed], leaves: Leaves) -> None:
        fn(dict(zip(arrays, (each.tree() for each in packed), strict=True)), unpack(leaves)[1])

    jaxpr = jax.make_jaxpr(call)(packed, leaves)
    likes = map(views.type_of, jaxpr.invars)
    givens = [
        Given(next(likes), array=array, weights=frozenset({name} & stacks.keys()))
        for name, each in zip(arrays, packed, strict=True)
        for array in each.arrays
    ]
    batch = [Slot(like, is_carried=True) for like in likes]
    if jaxpr.effects:  # What one stage wrote to a mutable array would not reach the next.
        whole = Step(core.jaxpr_as_fun(jaxpr), views.ByIdentity(jaxpr), [*givens, *batch], 0)
        return batch, [Stage([whole], givens, batch, [], frozenset())]
    return batch, _cut(_needed(steps.flatten(jaxpr, [*givens, *batch], stacks), wanted), batch)


def _behind(start: Iterable[Step], through_carried: bool) -> list[Step]:
    """List `start` and the steps that compute its operands, in the order in which they run."""
    found = set(start)
    waiting = list(found)
    while waiting:
        for slot in waiting.pop().operands:
            if slot.step and slot.step not in found and (through_carried or not slot.is_carried):
                found.add(slot.step)
                waiting.append(slot.step)
    return sorted(found, key=lambda step: step.number)


def _needed(carried: list[Step], wanted: Collection[str]) -> list[Step]:
    """Drop the steps whose results reach no product of a wanted weight."""
    products = (step for step in carried if any(name in wanted for name in step.multiplied))
    needed = set(_behind(products, through_carried=True))
    return [step for step in carried if step in needed]


def _cut(carried: list[Step], batch: list[Slot]) -> list[Stage]:
    # Place `i` lies before step `i`. A value is alive from its first place to its last.
    firsts = dict.fromkeys(batch, 0)
    firsts |= {slot: at + 1 for at, step in enumerate(carried) for slot in step.results}
    lasts = {
        slot: at
        for at, step in enumerate(carried)
        for each in _behind([step], through_carried=False)
        for slot in each.operands
        if slot.is_carried
    }
    changes = np.zeros(len(carried) + 1)
    for slot, last in lasts.items():
        size = math.prod(slot.like.shape) * slot.like.dtype.itemsize
        changes[[firsts[slot], last + 1]] += size, -size
    products = [at for at, step in enumerate(carried) if step.multiplied]
    ends = [*_places(np.cumsum(changes), products), len(carried)]
    kept: list[set[Slot]] = [set() for _ in ends]
    for slot, last in lasts.items():
        for each in kept[bisect.bisect_left(ends, firsts[slot]) : bisect.bisect_right(ends, last)]:
            each.add(slot)
    bounds = zip(itertools.pairwise([0, *ends]), kept, strict=True)
    return [_stage(carried[start:end], frozenset(each)) for (start, end), each in bounds]


def _places(alive: np.ndarray, products: list[int]) -> list[int]:
    """Choose where to cut, given the bytes that are `alive` at each place.

    Between two products, the best place is the one with the fewest bytes. It is cut if those on
    either side have no fewer.
    """
    best = [a + 1 + int(alive[a + 1 : b + 1].argmin()) for a, b in itertools.pairwise(products)]
    costs, cuts = alive[best], [-1]
    for gap, cost in enumerate(costs):
        if cost <= costs[max(gap - 1, 0) : gap + 2].min():
            cuts.append(gap)
        elif gap - cuts[-1] == _MOST_PRODUCTS:
            cuts.append(min(range(gap, cuts[-1], -1), key=costs.__getitem__))
    return [best[gap] for gap in cuts[1:]]


def _stage(carried: list[Step], kept: frozenset[Slot]) -> Stage:
    every = _behind(carried, through_carried=False)
    results = dict.fromkeys(slot for step in every for slot in step.results)
    operands = dict.fromkeys(s for step in every for s in step.operands if s not in results)
    givens = [slot for slot in operands if isinstance(slot, Given) and not slot.is_literal]
    inputs = [slot for slot in operands if slot.is_carried]
    return Stage(every, givens, inputs, [slot for slot in results if slot in kept], kept)
