"""The places in a pytree or an NNX model that hold a value, each with every path to it."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxquant._core import path_names
from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import weight_leaves
from jaxquant._pytree.weight_leaves import is_weight

type Path = tuple[Any, ...]
# The slots and NNX objects in a pytree, with their paths from there.
type _Contents = list[tuple[Path, object]]


def is_array(value: object) -> bool:
    """Whether `value` has a shape and a dtype to store, as NumPy's scalars and texts have too."""
    return weight_leaves.is_array(value) or isinstance(value, np.ndarray | np.generic)


def is_abstract(value: PyTree) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value))


def is_empty(value: object) -> bool:
    return value is None or (type(value) in (dict, list, tuple) and not value)


def is_nnx(value: object) -> bool:
    return weight_leaves.is_variable(value) or weight_leaves.is_variable(value, "Pytree")


def _is_box(value: object) -> bool:
    """Whether `value` is a box such as Linen's `Partitioned`, which adds nothing to a path."""
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(value, meta.AxisMetadata)


@dataclasses.dataclass(eq=False)
class Slot:
    """An array, a QTensor or another leaf.

    Attributes:
        variable: the NNX variable that holds it, if any.
        boxed: whether it stands in a box of Linen's. Clear this, and it takes the box's place.
    """

    value: PyTree
    variable: Any = None
    paths: list[Path] = dataclasses.field(default_factory=list)
    boxed: bool = False

    @property
    def name(self) -> str:
        return path_names.joined(self.paths[0]) or "the root"


class Slots:
    """A tree's slots and NNX modules. Set a slot's `value`, and `rebuild` puts it in its place.

    Attributes:
        slots: a shared variable has one slot, with several paths.
        modules: each NNX module, with its paths.
    """

    def __init__(self, tree: PyTree) -> None:
        self.slots: list[Slot] = []
        self.modules: list[tuple[Any, list[Path]]] = []
        self._paths: dict[int, list[Path]] = {}
        self._contents: dict[int, _Contents] = {}
        self._writers: list[Callable[[], PyTree]] = []
        contents, self._root = self._open(tree, None, static=False)
        self._visit(contents, (), ())

    def rebuild(self) -> PyTree:
        """The tree with its slots' values. NNX objects are changed in place."""
        for write in self._writers:
            write()
        return self._root()

    def _visit(self, contents: _Contents, at: Path, above: tuple[int, ...]) -> None:
        for inner, item in contents:
            if isinstance(item, Slot):
                item.paths.append(at + inner)
            elif id(item) not in above:  # A module may refer to its parent.
                if id(item) not in self._contents:
                    self._paths[id(item)] = []
                    self._contents[id(item)] = self._open_object(item)
                self._paths[id(item)].append(at + inner)
                self._visit(self._contents[id(item)], at + inner, (*above, id(item)))

    def _open_object(self, node: Any) -> _Contents:
        nnx = sys.modules["flax.nnx"]
        if isinstance(node, nnx.Variable):
            contents, build = self._open(node.get_raw_value(), node, static=False)
            self._writers.append(lambda: node.set_raw_value(build()))
            return contents
        self.modules.append((node, self._paths[id(node)]))
        contents, builds = [], {}
        for name, value in vars(node).items():
            own, build = self._open(value, None, static=True)
            key = int(name) if isinstance(node, nnx.List) and name.isdigit() else name
            contents += [((key, *inner), item) for inner, item in own]
            if any(isinstance(item, Slot) for _, item in own):
                builds[name] = build
        self._writers.append(lambda: vars(node).update({k: b() for k, b in builds.items()}))
        return contents

    def _open(
        self, tree: PyTree, variable: object, static: bool
    ) -> tuple[_Contents, Callable[[], PyTree]]:
        """The slots and NNX objects in a pytree, and a function that builds it again.

        A module's attributes are `static`: all but their arrays belong to its definition.
        """
        if is_nnx(tree):
            return [((), tree)], lambda: tree
        if _is_box(tree):
            return self._open_box(tree, variable)
        if isinstance(tree, QTensor) and weight_leaves.is_variable(tree.packed):
            return self._open_variables(tree)
        # An optimizer's state for a prepared weight has a QTensor in place of the float array.
        is_whole = is_weight(tree) and not isinstance(getattr(tree, "array", None), QTensor)
        if not (is_whole or is_empty(tree) or jax.tree_util.all_leaves([tree])):
            keys, children, assemble = _children(tree)
            opened = [self._open(child, variable, static) for child in children]
            contents = [
                ((key, *inner), item)
                for key, (own, _) in zip(keys, opened, strict=True)
                for inner, item in own
            ]
            return contents, lambda: assemble([build() for _, build in opened])
        is_ref = isinstance(tree, jax.Ref)
        holds_numbers = is_ref or is_weight(tree) or is_array(tree)
        if static and (not holds_numbers or isinstance(tree, np.generic)):
            return [], lambda: tree
        slot = Slot(tree[...] if is_ref else tree, variable)
        self.slots.append(slot)
        return [((), slot)], lambda: jax.new_ref(slot.value) if is_ref else slot.value

    def _open_variables(self, q: Any) -> tuple[_Contents, Callable[[], PyTree]]:
        """One slot for a QTensor whose arrays `nnx.Optimizer` has each put in a variable."""
        variables, structure = jax.tree.flatten(q, weight_leaves.is_variable)
        slot = Slot(jax.tree.unflatten(structure, [own.get_raw_value() for own in variables]))
        self.slots.append(slot)

        def build() -> PyTree:
            for variable, array in zip(variables, jax.tree.leaves(slot.value), strict=True):
                variable.set_raw_value(array)
            return q

        return [((), slot)], build

    def _open_box(self, box: Any, variable: object) -> tuple[_Contents, Callable[[], PyTree]]:
        contents, build = self._open(_children(box)[1][0], variable, static=False)
        own = [item for path, item in contents if isinstance(item, Slot) and not path]
        for slot in own:
            slot.boxed = True
        return (
            contents,
            lambda: box.replace_boxed(build()) if all(slot.boxed for slot in own) else build(),
        )


def key_of(entry: object) -> object:
    """The key, index or attribute name in one entry of a JAX key path."""
    return next((getattr(entry, a) for a in ("key", "idx", "name") if hasattr(entry, a)), entry)


def _children(node: PyTree) -> tuple[list[object], list[PyTree], Callable[[list[PyTree]], PyTree]]:
    """A pytree node's keys and children, and a function that makes one from other children."""
    if type(node) is dict:  # JAX sorts keys, which changes their order, or fails.
        return list(node), list(node.values()), lambda new: dict(zip(node, new, strict=True))
    pairs, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    keys = [key_of(entry) for (entry,), _ in pairs]
    return keys, [child for _, child in pairs], functools.partial(jax.tree.unflatten, structure)
