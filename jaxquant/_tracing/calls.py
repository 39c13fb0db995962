"""A call's arguments as one pytree, and jit for a function whose arguments need not be arrays."""

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from jaxquant._core.types import PyTree
from jaxquant._pytree import weight_leaves
from jaxquant._pytree.weight_leaves import is_array

type Function = Callable[..., PyTree]
type Call = tuple[PyTree, tuple[PyTree, ...], dict[str, PyTree]]  # The callee, args and kwargs.
type Forward = Callable[[PyTree, PyTree], PyTree]  # It takes a model or parameters, and a batch.


def as_call(
    fn: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[Call, Function | None]:
    """Return `(owner, args, kwargs)`, and the method of `owner` to call or None to call `owner`.

    That makes leaves of the weights that a partial holds, or that a method's model does.
    """
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    owner, method = (fn.__self__, fn.__func__) if isinstance(fn, types.MethodType) else (fn, None)
    return (owner, args, kwargs), method


def invoke(call: Call, method: Function | None) -> PyTree:
    owner, args, kwargs = call
    return owner(*args, **kwargs) if method is None else method(owner, *args, **kwargs)


def names(paths: Sequence[jax.tree_util.KeyPath]) -> list[str]:
    """Name the leaves of a `Call` by their paths, with the argument's name where those clash."""
    found = []
    for root, *keys in paths:
        argument = "fn" if root.idx == 0 else jax.tree_util.keystr((keys.pop(0),), simple=True)
        prefix = f"argument {argument}" if root.idx == 1 else argument
        found.append((prefix, weight_leaves.name_of(keys)))
    counts = collections.Counter(path for _, path in found)
    return [
        path if path and counts[path] == 1 else f"{argument}/{path}".rstrip("/")
        for argument, path in found
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """A leaf that is no array. One that cannot be hashed equals only itself."""

    value: object

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return id(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant) or hash(self) != hash(other):
            return False
        a, b = self.value, other.value
        return a is b or (type(a) is type(b) and (a == b) is True)


type Skeleton = tuple[jax.tree_util.PyTreeDef, tuple[_Constant | None, ...]]  # None marks an array.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree that any transform takes, because the leaves that are no arrays are static."""

    arrays: list[jax.Array]
    rest: Skeleton = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        constants = tuple(None if is_array(leaf) else _Constant(leaf) for leaf in leaves)
        return cls(list(filter(is_array, leaves)), (structure, constants))

    def tree(self) -> PyTree:
        (structure, constants), arrays = self.rest, iter(self.arrays)
        return structure.unflatten([next(arrays) if c is None else c.value for c in constants])


def jit(fn: Function) -> Function:
    """Compile `fn` as `jax.jit` does, but keep static every leaf, in or out, that is no array."""

    def on_packed(packed: Packed) -> Packed:
        return Packed.of(fn(*packed.tree()))

    on_packed.__name__ = on_packed.__qualname__ = fn.__name__
    jitted = jax.jit(on_packed)
    return lambda *args: jitted(Packed.of(args)).tree()


def trace(fn: Function, types: PyTree) -> tuple[core.Jaxpr, Callable[[Sequence[PyTree]], PyTree]]:
    """Return the jaxpr of `fn(types)`, and a function from its outputs to the result of `fn`."""
    jaxpr, result = jax.make_jaxpr(lambda x: Packed.of(fn(x)), return_shape=True)(types)
    return jaxpr, lambda outputs: Packed(list(outputs), result.rest).tree()


def with_updates(tree: PyTree, fn: Callable[[], PyTree]) -> tuple[PyTree, dict[int, PyTree]]:
    """Return the result of `fn()`, and the values that it gave to the NNX variables in `tree`."""
    variables = _variables(tree)
    before = [jax.tree.leaves(variable.get_raw_value()) for variable in variables]
    result = fn()
    return result, {
        at: new
        for at, (variable, old) in enumerate(zip(variables, before, strict=True))
        if list(map(id, jax.tree.leaves(new := variable.get_raw_value()))) != list(map(id, old))
    }


def update(tree: PyTree, updates: dict[int, PyTree]) -> None:
    """Give the variables of `tree` what `with_updates` found for those of its copy."""
    variables = _variables(tree) if updates else []
    for at, value in updates.items():
        variables[at].set_raw_value(value)


def copy_of[T](tree: T) -> T:
    """`tree` with new containers and variables, since NNX ties those to the trace that made them.

    A variable that `tree` holds twice is one variable in the copy too.
    """
    copies: dict[int, PyTree] = {}

    def copied(node: PyTree) -> PyTree:
        return copies.setdefault(id(node), jax.tree.map(lambda leaf: leaf, node))

    return jax.tree.map(copied, tree, is_leaf=weight_leaves.is_variable)


def outline(tree: PyTree) -> tuple[object, ...]:
    """What changes with any mutation of `tree`, other than a new value in one of its variables."""
    nodes, structure = jax.tree.flatten(tree, weight_leaves.is_variable)
    metadata = [dict(variable.get_metadata()) for variable in _variables(tree)]
    return structure, list(map(id, nodes)), metadata


def _variables(tree: PyTree) -> list[PyTree]:
    return list(filter(weight_leaves.is_variable, jax.tree.leaves(tree, weight_leaves.is_variable)))
