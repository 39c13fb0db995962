"""Rules that take weights into calls, loops, branches and `shard_map`.

Each builds its construct anew, with a body that closes over every weight that it need not slice.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor
from jaxquant._ops.sharding import meshes
from jaxquant._tensor import input_transform
from jaxquant._tensor.base import parts_of
from jaxquant._tracing import views
from jaxquant._tracing.views import Value, View

type Sources = list[int | None]  # For each result, the number of the operand that it is, if any.
type Arrays = list[jax.Array | None]  # None holds the place of a weight that stays outside.
type Carry = tuple[Arrays, PyTree]  # A body's results, and the replay's state.


class Replay(Protocol):
    """What the rules need of `replay.Replay`, which describes each member."""

    state: PyTree
    scope: object
    manual: dict[str, bool]

    def run(self, jaxpr: core.Jaxpr, arguments: Sequence[Value]) -> list[Value]: ...
    def leave(self, value: Value, reason: str | None, multiplied: bool = False) -> jax.Array: ...
    def mark_derived(self, result: Value, source: Value | None, reason: str) -> Value: ...
    def fall_back(self, view: View, reason: str) -> Value: ...


class _Bodies:
    """Runs the bodies of one equation, and keeps outside them the weights they only hand back."""

    def __init__(self, replay: Replay, equation: core.JaxprEqn, operands: Sequence[Value]) -> None:
        self.replay, self.name = replay, equation.primitive.name
        self.kept = {
            at: operands[source]
            for at, source in enumerate(handed_back(equation))
            if source is not None and isinstance(operands[source], View)
        }
        self.escaped: dict[int, View] = {}
        self.reason = f"a {self.name.removesuffix('2')} changes or chooses it"

    def run(self, jaxpr: core.Jaxpr, arguments: Sequence[Value], state: PyTree) -> Carry:
        replay = self.replay
        outside = replay.state, replay.scope
        replay.state, replay.scope = state, object()
        results = replay.run(jaxpr, arguments)
        self.escaped |= {
            at: r for at, r in enumerate(results) if isinstance(r, View) and at not in self.kept
        }
        arrays, state = self.as_arrays(results), replay.state
        replay.state, replay.scope = outside
        return arrays, state

    def as_arrays(self, values: Sequence[Value], entering: bool = False) -> Arrays:
        """Prepare a body's results, or the carry that is `entering` a loop, for JAX."""

        def array(value: Value) -> jax.Array:
            multiplied = entering and isinstance(value, View) and not value.lost
            return self.replay.leave(value, self.reason, multiplied)

        return [None if at in self.kept else array(value) for at, value in enumerate(values)]

    def restored(self, arrays: Arrays) -> list[Value]:
        return [self.kept[at] if array is None else array for at, array in enumerate(arrays)]

    def results(self, values: Arrays, state: PyTree) -> list[Value]:
        self.replay.state = state
        return [
            self.replay.mark_derived(value, self.escaped.get(at), self.reason)
            for at, value in enumerate(self.restored(values))
        ]


def handed_back(equation: core.JaxprEqn) -> Sources:
    """Find the results that are mere operands, as which Flax's transforms return every variable."""
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "remat2"):
        return _unchanged(params["jaxpr"])
    if name == "shard_map":
        pairs = zip(_unchanged(params["jaxpr"]), params["out_specs"], strict=True)
        return [
            at if at is not None and params["in_specs"][at] == spec else None for at, spec in pairs
        ]
    if name == "cond":
        options = zip(*map(_unchanged, params["branches"]), strict=True)
        return [
            at + 1 if at is not None and {at} >= set(others) else None for at, *others in options
        ]
    if name == "while":
        first, skipped = params["body_nconsts"], params["cond_nconsts"]
        sources = enumerate(_unchanged(params["body_jaxpr"]), first)
        return [place + skipped if at == place else None for place, at in sources]
    if name == "scan":
        constants, carried = scan_counts(equation)
        return [
            at
            if at is not None
            and (at == constants + i if i < carried else at >= constants + carried)
            else None
            for i, at in enumerate(_unchanged(params["jaxpr"]))
        ]
    return [None] * len(equation.outvars)


def _unchanged(jaxpr: core.Jaxpr) -> Sources:
    sources: dict[core.Var, int | None] = {var: at for at, var in enumerate(jaxpr.invars)}

    def source(variable: core.Var | core.Literal) -> int | None:
        return None if isinstance(variable, core.Literal) else sources.get(variable)

    for equation in jaxpr.eqns:
        if equation.primitive.name in RULES:
            for result, at in zip(equation.outvars, handed_back(equation), strict=True):
                sources[result] = None if at is None else source(equation.invars[at])
    return [source(variable) for variable in jaxpr.outvars]


def _jit(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    """Inline the call, so that a weight can come out of it as well."""

    def constrained(value: Value, sharding: object) -> Value:
        if not isinstance(sharding, jax.sharding.NamedSharding) or not sharding.mesh.auto_axes:
            return value
        if isinstance(value, View):
            return views.placed(value, lax.with_sharding_constraint, sharding)
        return lax.with_sharding_constraint(value, sharding)

    params = equation.params
    results = replay.run(params["jaxpr"], list(map(constrained, operands, params["in_shardings"])))
    return list(map(constrained, results, params["out_shardings"]))


def _remat(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    bodies, params = _Bodies(replay, equation, operands), equation.params
    body = functools.partial(bodies.run, params["jaxpr"], operands)
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
    rematted = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])
    return bodies.results(*rematted(replay.state))


def _cond(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    bodies = _Bodies(replay, equation, operands)
    branches = [functools.partial(bodies.run, b, operands[1:]) for b in equation.params["branches"]]
    return bodies.results(*lax.switch(operands[0], branches, replay.state))


def _while(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    bodies, params = _Bodies(replay, equation, operands), equation.params
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]

    def goes_on(carry: Arrays) -> PyTree:
        state = replay.state
        [answer] = replay.run(params["cond_jaxpr"], [*operands[:first], *bodies.restored(carry)])
        replay.state = state
        return answer

    def step(both: Carry) -> Carry:
        old, state = both
        arguments = [*operands[first:second], *bodies.restored(old)]
        new, state = bodies.run(params["body_jaxpr"], arguments, state)
        if params["cond_jaxpr"].outvars[0].aval.shape:  # Under vmap, each example has its own end.
            live = goes_on(old)
            masks = jax.tree.map(
                lambda a: lax.broadcast_in_dim(live, a.shape, range(live.ndim)), new
            )
            new = jax.tree.map(lax.select, masks, new, old)
        return new, state

    start = bodies.as_arrays(operands[second:], entering=True), replay.state
    return bodies.results(*lax.while_loop(lambda both: jnp.any(goes_on(both[0])), step, start))


def scan_counts(equation: core.JaxprEqn) -> tuple[int, int]:
    """Count a scan's constants and carried values, whose shapes are the same inside and outside."""

    def count_equal(outer: Sequence[core.Var | core.Literal], inner: Sequence[core.Var]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "shape", ()) == getattr(b.aval, "shape", ()) for a, b in pairs)

    body = equation.params["jaxpr"]
    carried = count_equal(equation.outvars, body.outvars)
    return count_equal(equation.invars, body.invars) - carried, carried


def _scan(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    bodies, params = _Bodies(replay, equation, operands), equation.params
    constants, carried = scan_counts(equation)
    layered = [_layers(replay, value) for value in operands[constants + carried :]]

    def step(both: Carry, slices: list[PyTree]) -> tuple[Carry, Arrays]:
        layers = [layer(part) for (_, layer), part in zip(layered, slices, strict=True)]
        arguments = [*operands[:constants], *bodies.restored(both[0]), *layers]
        results, state = bodies.run(params["jaxpr"], arguments, both[1])
        return (results[:carried], state), results[carried:]

    start = bodies.as_arrays(operands[constants : constants + carried], entering=True), replay.state
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (carry, state), stacked = lax.scan(step, start, [xs for xs, _ in layered], **options)
    return bodies.results([*carry, *stacked], state)


def _layers(replay: Replay, value: Value) -> tuple[PyTree, Callable[[PyTree], Value]]:
    """Return the arrays to scan over for `value`, and a function from their slices to its slice."""
    if not isinstance(value, View):
        return value, lambda layer: layer
    q = value.value
    if isinstance(q, QTensor):
        if q.input_transform and 0 in input_transform.axes_of(q.input_transform, q.ndim):
            return _layers(replay, replay.fall_back(value, "a scan runs along its input transform"))
        if q._layout.rank == q.ndim:  # Its layers share scales, or do not lie one after another.
            return jnp.arange(len(q)), lambda index: value.index([index])
    leaves, tree = jax.tree.flatten(value.arrays)

    def layer(slices: Arrays) -> View:
        pairs = zip(leaves, slices, strict=True)
        arrays = jax.tree.unflatten(
            tree, [leaf[0] if part is None else part for leaf, part in pairs]
        )
        return dataclasses.replace(value.with_arrays(arrays), picks=(*value.picks, "scan"))

    return [None if len(leaf) == 1 else leaf for leaf in leaves], layer


def _shard_map(replay: Replay, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    bodies, params = _Bodies(replay, equation, operands), equation.params
    axes, checks = params["newly_manual_axes"], params["check_vma"]
    mapped = functools.partial(
        jax.shard_map, mesh=params["mesh"], axis_names=axes, check_vma=checks
    )
    pairs = zip(operands, params["in_specs"], strict=True)
    arrays, specs, makers = zip(*(_shards(replay, mapped, *pair) for pair in pairs), strict=True)

    def body(shards: tuple[PyTree, ...], state: PyTree) -> Carry:
        triples = zip(makers, shards, params["jaxpr"].invars, strict=True)
        arguments = [make(shard, variable.aval) for make, shard, variable in triples]
        outside = replay.manual
        replay.manual = outside | dict.fromkeys(sorted(axes, key=str), checks)
        results = bodies.run(params["jaxpr"], arguments, state)
        replay.manual = outside
        return results

    whole = PartitionSpec()
    run = mapped(body, in_specs=(specs, whole), out_specs=(list(params["out_specs"]), whole))
    return bodies.results(*run(arrays, replay.state))


def _shards(
    replay: Replay, mapped: functools.partial[PyTree], value: Value, spec: PartitionSpec
) -> tuple[PyTree, PyTree, Callable[[PyTree, jax.core.ShapedArray], Value]]:
    """Return the arrays to map for `value`, their specs, and a function that makes its shard."""
    if not isinstance(value, View):
        return value, spec, lambda shard, _: shard
    try:
        specs = views.specs(value, spec)
        if isinstance(value.value, QTensor):
            check = mapped(lambda q: parts_of(q) and None, in_specs=specs[:1], out_specs=None)
            jax.eval_shape(check, value.value)
    except ValueError:
        reason = f"shard_map's {spec} cuts it inside a block, a byte or a transform"
        return _shards(replay, mapped, replay.fall_back(value, reason), spec)

    # A NumPy array that is not split is closed over, so that it stays one.
    companions, tree = jax.tree.flatten(value.companions)
    mesh = mapped.keywords["mesh"].abstract_mesh
    leaf_specs = [
        leaf_spec if any(leaf_spec) or isinstance(leaf, jax.Array) else None
        for leaf, leaf_spec in zip(companions, jax.tree.leaves(specs[2]), strict=True)
    ]
    parts = [
        None if leaf_spec is None else _split_by(leaf_spec, leaf, mesh)
        for leaf, leaf_spec in zip(companions, leaf_specs, strict=True)
    ]
    split = tuple(
        (name, tuple(i for i, leaf in enumerate(companions) if leaf.shape[axis] != 1))
        for axis, names in enumerate(spec)
        for name in jax.tree.leaves(names)
    )

    def shard(arrays: PyTree, like: jax.core.ShapedArray) -> View:
        pairs = zip(companions, arrays[2], strict=True)
        leaves = [leaf if part is None else part for leaf, part in pairs]
        view = value.with_arrays((*arrays[:2], jax.tree.unflatten(tree, leaves)))
        view = dataclasses.replace(view, picks=(*value.picks, spec), split=value.split + split)
        return views.varying(view, like.manual_axis_type.varying)

    return (value.value, value.master, parts), (*specs[:2], leaf_specs), shard


def _split_by(spec: PartitionSpec, array: jax.Array, mesh: jax.sharding.AbstractMesh) -> jax.Array:
    """Split a companion along the explicit mesh axes, where `shard_map` splits nothing itself."""
    split = meshes.as_split(spec, array.ndim)
    explicit = tuple(tuple(n for n in names if n in mesh.explicit_axes) for names in split)
    return meshes.reshard(array, meshes.as_spec(explicit), mesh) if any(explicit) else array


RULES: dict[str, Callable[[Replay, core.JaxprEqn, list[Value]], list[Value]]] = {
    "jit": _jit,
    "remat2": _remat,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "shard_map": _shard_map,
}
