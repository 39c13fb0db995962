"""A model's trace as a flat list of steps, in which each layer of a stack has steps of its own.

Calls are inlined and scans over stacked weights are unrolled, so the list can be cut between any
two layers. Only what a batch decides has to be *carried* across a cut. Any other value, such as a
transposed weight, is computed again wherever it is needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxquant._core.types import PyTree
from jaxquant._tracing import control_flow, replay, views
from jaxquant._tracing.gathers import Gather

# These only give hints to the compiler or to gradients, so a stack's layer can do without them.
_HINTS = ("copy", "name", "stop_gradient", "sharding_constraint")


class Piece(NamedTuple):
    """The weight `name`, or the part of its stack that `index` picks along the leading axes."""

    name: str
    at: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A value of the trace.

    Attributes:
        like: its type.
        step: the step that computes it, if one does.
        is_carried: whether each batch has its own, which is computed once.
        weights: the names of the weights that it is made from, with no product on the way.
    """

    like: jax.core.ShapedArray
    step: "Step | None" = None
    is_carried: bool = False
    weights: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Given(Slot):
    """`array[at]`, for one of the model's arrays or a constant. A literal is part of a program."""

    array: PyTree
    at: tuple[int, ...] = ()
    is_literal: bool = False

    @property
    def piece(self) -> Piece | None:
        return Piece(min(self.weights), self.at) if self.weights else None


@dataclasses.dataclass(eq=False)
class Step:
    """One operation.

    Attributes:
        run: computes the results from the operands.
        key: is equal for steps that do the same to their operands.
        number: orders the steps as the model runs them.
        multiplied: the names of the weights that it may multiply by.
    """

    run: Callable[..., Sequence[PyTree]]
    key: Hashable
    operands: Sequence[Slot]
    number: int
    equation: core.JaxprEqn | None = None
    multiplied: frozenset[str] = frozenset()
    results: Sequence[Slot] = ()


def flatten(jaxpr: core.Jaxpr, arguments: Sequence[Slot], stacks: Mapping[str, int]) -> list[Step]:
    """List the steps whose results are carried. `stacks` counts each weight's stacked axes."""
    flattener = _Flattener(stacks)
    flattener.inline(jaxpr, arguments)
    return flattener.carried


class _Flattener:
    def __init__(self, stacks: Mapping[str, int]) -> None:
        self.stacks, self.numbers = stacks, itertools.count()
        self.carried: list[Step] = []
        self.key_of = functools.cache(_equation_key)  # A scan's layers share their equations.
        self.layer = functools.cache(self._layer)  # A layer has one slot, however often it is read.

    def inline(self, jaxpr: core.Jaxpr, arguments: Sequence[Slot]) -> list[Slot]:
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            slots[variable] = Given(views.type_of(variable), array=array)

        def read(variable: core.Var | core.Literal) -> Slot:
            if isinstance(variable, core.Literal):
                return Given(views.type_of(variable), array=variable.val, is_literal=True)
            return slots[variable]

        for equation in jaxpr.eqns:
            results = self.visit(equation, list(map(read, equation.invars)))
            slots.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def visit(self, equation: core.JaxprEqn, operands: list[Slot]) -> list[Slot]:
        name, likes = equation.primitive.name, list(map(views.type_of, equation.outvars))
        if name in ("jit", "remat2") and any(operand.weights for operand in operands):
            return self.inline(equation.params["jaxpr"], operands)
        if picked := _picked_layers(equation, operands):
            stack, indices = picked
            if self.has_layers(stack):
                return [self.layer(stack, index, likes[0]) for index in indices]
        stacks = operands[sum(control_flow.scan_counts(equation)) :] if name == "scan" else []
        if any(stack.weights and self.has_layers(stack) for stack in stacks):
            results = self.unroll(equation, operands)
        else:
            results = self.add_equation(equation, operands, likes)
        pairs = zip(results, control_flow.handed_back(equation), strict=True)
        return [result if at is None else operands[at] for result, at in pairs]

    def add_equation(
        self, equation: core.JaxprEqn, operands: list[Slot], likes: list[jax.core.ShapedArray]
    ) -> list[Slot]:
        def run(*values: PyTree) -> Sequence[PyTree]:
            with equation.ctx.manager:
                results = views.bind(equation, *values)
            return results if equation.primitive.multiple_results else [results]

        step = Step(run, self.key_of(equation), operands, next(self.numbers), equation)
        if (weights := _weights_in(operands)) and replay.has_product(equation):
            step.multiplied = weights
        # Experts that a batch picks are still weights, which a product has to see as such.
        return self.add(step, likes, bool(weights and operands[0].weights) and _follows(equation))

    def add(
        self, step: Step, likes: Sequence[jax.core.ShapedArray], is_weight: bool = False
    ) -> list[Slot]:
        varies = any(operand.is_carried for operand in step.operands) and not is_weight
        if varies or step.multiplied:
            self.carried.append(step)
            step.results = [Slot(like, step, is_carried=True) for like in likes]
        else:
            step.results = [Slot(like, step, weights=_weights_in(step.operands)) for like in likes]
        return list(step.results)

    def unroll(self, equation: core.JaxprEqn, operands: list[Slot]) -> list[Slot]:
        constants, carried = control_flow.scan_counts(equation)
        body, direction = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
        first = constants + carried
        stacks = list(zip(operands[first:], map(views.type_of, body.invars[first:]), strict=True))
        carry, outputs = operands[constants:first], []
        for index in range(equation.params["length"])[::direction]:
            layers = [self.layer(stack, index, like) for stack, like in stacks]
            results = self.inline(body, [*operands[:constants], *carry, *layers])
            carry = results[:carried]
            outputs.append(results[carried:])
        for at, stacked in enumerate(equation.outvars[carried:]):
            step = Step(_stack, "stack", [o[at] for o in outputs[::direction]], next(self.numbers))
            carry += self.add(step, [views.type_of(stacked)])
        return carry

    def has_layers(self, slot: Slot) -> bool:
        """Whether an entry along the first axis of `slot` can be given to a program by itself."""
        if isinstance(slot, Given):
            return all(len(slot.at) < self.stacks[name] for name in slot.weights)
        if slot.step is None or (equation := slot.step.equation) is None:
            return False
        name = equation.primitive.name
        is_cast = name == "convert_element_type" and equation.params["sharding"] is None
        return (is_cast or name in _HINTS) and self.has_layers(slot.step.operands[0])

    def _layer(self, stack: Slot, index: int, like: jax.core.ShapedArray) -> Slot:
        """`stack[index]`, by steps that are the same for every index."""
        if not self.has_layers(stack):
            place = Given(jax.typeof(np.int32(index)), array=np.int32(index))
            return self.add(Step(_pick, "pick", [stack, place], next(self.numbers)), [like])[0]
        if isinstance(stack, Given):
            return dataclasses.replace(stack, like=like, at=(*stack.at, index), is_literal=False)
        assert stack.step is not None and stack.step.equation is not None
        equation, [source] = stack.step.equation, stack.step.operands
        layer = self.layer(source, index, like.update(dtype=source.like.dtype))
        if equation.primitive.name in _HINTS:
            return layer
        return self.add_equation(equation, [layer], [like])[0]


def _stack(*layers: jax.Array) -> list[jax.Array]:
    return [jnp.stack(layers)]


def _pick(stack: jax.Array, index: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(stack, index, keepdims=False)]


def _weights_in(slots: Sequence[Slot]) -> frozenset[str]:
    return frozenset().union(*(slot.weights for slot in slots))


def _follows(equation: core.JaxprEqn) -> bool:
    """Whether a replay still takes the result for a weight, if the first operand is one."""
    if equation.primitive.name != "gather":
        return equation.primitive.name in views.RULES
    try:
        return not Gather(equation, cast(jax.Array, None)).is_lookup
    except ValueError:
        return False


def _picked_layers(equation: core.JaxprEqn, operands: list[Slot]) -> tuple[Slot, range] | None:
    """The stack and the indices, if the equation ends a `stack[i]` or a loop over a stack."""
    name, params = equation.primitive.name, equation.params
    if name == "unstack" and params["axis"] == 0:
        return operands[0], range(len(equation.outvars))
    step = operands[0].step if name == "squeeze" and params["dimensions"] == (0,) else None
    if step is None or step.equation is None or step.equation.primitive.name != "slice":
        return None
    [stack], start = step.operands, step.equation.params["start_indices"][0]
    is_whole = stack.like.shape[1:] == operands[0].like.shape[1:]
    return (stack, range(start, start + 1)) if is_whole else None


def value_key(value: PyTree) -> Hashable:
    """A key for a literal or for an equation's parameter, which is equal for equal programs."""
    if isinstance(value, core.Jaxpr):
        return _jaxpr_key(value)
    if type(value) in (tuple, list):
        return tuple(map(value_key, value))
    if isinstance(value, int | float | complex | np.generic) or hasattr(value, "__array__"):
        is_small = not isinstance(value, jax.Array | type) and np.size(value) < 2**10
        if not is_small:
            return views.ByIdentity(value)
        return (array := np.asarray(value)).dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else views.ByIdentity(value)


def _equation_key(equation: core.JaxprEqn) -> Hashable:
    params = equation.params
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        params = {"call_jaxpr": params["call_jaxpr"]}  # Its rules are new objects in each call.
    results = tuple(variable.aval for variable in equation.outvars)
    return equation.primitive, results, *((name, value_key(params[name])) for name in params)


def _jaxpr_key(jaxpr: core.Jaxpr) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    results = (variable for equation in jaxpr.eqns for variable in equation.outvars)
    numbers = {variable: at for at, variable in enumerate([*inputs, *results])}

    def keys(variables: Sequence[core.Var | core.Literal]) -> Hashable:
        return tuple(
            (v.aval, value_key(v.val)) if isinstance(v, core.Literal) else numbers[v]
            for v in variables
        )

    body = tuple((_equation_key(equation), keys(equation.invars)) for equation in jaxpr.eqns)
    types = tuple(variable.aval for variable in inputs)
    return types, value_key(list(jaxpr.consts)), body, keys(jaxpr.outvars)
