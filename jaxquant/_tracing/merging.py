"""Rewriting a jaxpr so that operations which do not wait for each other share a launch.

`_ops/siblings.py` marks the operations that can. Each gets a level, which is the length of the
longest chain of marked operations before it, so that those of one level are independent.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence

import jax
from jax.extend import core

from jaxquant._core.types import PyTree
from jaxquant._ops import siblings
from jaxquant._tracing import replay

type _Equations = list[core.JaxprEqn]

# The primitives whose bodies keep their meaning under any rewriting that keeps their values.
_ENTERED = ("jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map", "closed_call")
# Casts, input transforms and the quantizing of activations consist of these.
_SHARED = ("jit", "convert_element_type", "stop_gradient", "transpose", "reshape")
# Each operation of a launch brings its own code, and its pointers must fit among the arguments.
_MOST_IN_A_LAUNCH = 4


def merged(jaxpr: core.Jaxpr, done: dict[int, core.Jaxpr] | None = None) -> core.Jaxpr:
    """`jaxpr` with its marked operations merged. `done` has the bodies that were met before."""
    done = {} if done is None else done
    if id(jaxpr) not in done:
        equations = [_entered(equation, done) for equation in jaxpr.eqns]
        outputs = list(jaxpr.outvars)
        if any(map(_is_mark, equations)):
            equations, outputs = _without_repeats(equations, outputs)
            equations = _merged_by_level(equations, outputs)
        is_same = [*map(id, equations)] == [*map(id, jaxpr.eqns)]
        done[id(jaxpr)] = jaxpr if is_same else jaxpr.replace(eqns=equations, outvars=outputs)
    return done[id(jaxpr)]


def _is_mark(equation: core.JaxprEqn) -> bool:
    return equation.primitive is siblings.MARK


def _entered(equation: core.JaxprEqn, done: dict[int, core.Jaxpr]) -> core.JaxprEqn:
    def rewritten(value: PyTree) -> PyTree:
        if type(value) is tuple:
            return tuple(map(rewritten, value))
        return merged(value, done) if isinstance(value, core.Jaxpr) else value

    if equation.primitive.name not in _ENTERED:
        return equation
    if all(merged(body, done) is body for body in core.jaxprs_in_params(equation.params)):
        return equation
    return equation.replace(params={name: rewritten(v) for name, v in equation.params.items()})


def _variables(atoms: Iterable[core.Var | core.Literal]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_repeatable(equation: core.JaxprEqn) -> bool:
    """Whether the equation's variables alone decide its results. `lax.rng_uniform` has no key."""
    if equation.effects or equation.invars != _variables(equation.invars):
        return False
    return all(inner.primitive.name != "rng_uniform" for inner in replay.equations(equation))


def _without_repeats(
    equations: _Equations, outputs: Sequence[PyTree]
) -> tuple[_Equations, list[PyTree]]:
    """Drop each equation that repeats an earlier one, as two layers do that round one input."""
    replaced: dict[core.Var, core.Var] = {}
    seen: dict[Hashable, core.JaxprEqn] = {}
    kept = []

    def current(atoms: Sequence[PyTree]) -> list[PyTree]:
        return [a if isinstance(a, core.Literal) else replaced.get(a, a) for a in atoms]

    for equation in equations:
        equation = equation.replace(invars=current(equation.invars))
        has_all_results = not any(isinstance(v, core.DropVar) for v in equation.outvars)
        if equation.primitive.name in _SHARED and has_all_results and _is_repeatable(equation):
            key = equation.primitive, equation.ctx, *equation.params.items(), *equation.invars
            if (first := seen.setdefault(key, equation)) is not equation:
                replaced.update(zip(equation.outvars, first.outvars, strict=True))
                continue
        kept.append(equation)
    return kept, current(outputs)


def _merged_by_level(equations: _Equations, outputs: Sequence[PyTree]) -> _Equations:
    producers: dict[object, core.JaxprEqn] = {
        v: equation for equation in equations for v in equation.outvars
    }
    runs_alone = {id(producers[e.invars[0]]) for e in equations if _is_mark(e)}
    equations = _live([e for e in equations if id(e) not in runs_alone], outputs)

    # An even rank has the plain equations of a level, and the next odd one has its marks.
    ranks: dict[int, _Equations] = collections.defaultdict(list)
    ready: dict[core.Var, int] = {}
    floor = 0
    for equation in equations:
        if equation.effects:  # Nothing moves past an effect.
            floor = max(floor, *ready.values(), 0)
        rank = max([floor, *(ready.get(v, 0) for v in _variables(equation.invars))])
        ranks[rank + _is_mark(equation)].append(equation)
        ready.update(dict.fromkeys(equation.outvars, rank + 2 * _is_mark(equation)))

    result: _Equations = []
    for rank, own in sorted(ranks.items()):
        if rank % 2 == 0:
            result += own
            continue
        for marks in _groups(own):
            alone = producers[marks[0].invars[0]].replace(outvars=marks[0].outvars)
            result.append(_shared_launch(marks) if len(marks) > 1 else alone)
    return result


def _live(equations: _Equations, outputs: Sequence[PyTree]) -> _Equations:
    """The equations that count. XLA could not drop an unused product from a shared launch."""
    needed, kept = set(_variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _groups(marks: _Equations) -> list[tuple[core.JaxprEqn, ...]]:
    by_kind = collections.defaultdict(list)
    for mark in marks:
        by_kind[mark.params["offer"].together, mark.params["offer"].kind].append(mark)
    return [g for alike in by_kind.values() for g in itertools.batched(alike, _MOST_IN_A_LAUNCH)]


def _shared_launch(marks: Sequence[core.JaxprEqn]) -> core.JaxprEqn:
    offers = tuple(mark.params["offer"] for mark in marks)
    operands = [mark.invars[len(mark.outvars) :] for mark in marks]
    types = [[atom.aval for atom in own] for own in operands]
    with marks[0].ctx.manager:
        [call] = jax.make_jaxpr(lambda leaves: siblings.shared_launch(offers, leaves))(types).eqns
    return call.replace(
        invars=[atom for own in operands for atom in own],
        outvars=[variable for mark in marks for variable in mark.outvars],
        source_info=marks[0].source_info,
    )
