"""Checking what was saved against `like`, before any of it is read."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._core import blocks, path_names, usage
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import PyTree, Shape
from jaxquant._files import values
from jaxquant._files.arrays import Stored
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.served_qtensor import as_served
from jaxquant._pytree.slots import Path, Slot, is_array, is_empty
from jaxquant._pytree.weight_leaves import is_weight
from jaxquant._pytree.weight_states import (
    PreparedWeight,
    Weight,
    is_quantized,
    main_part,
    why_chosen,
)


class Entry(NamedTuple):
    """A saved value, with a `Stored` in place of each array."""

    paths: list[Path]
    value: PyTree
    boxed: bool = False

    @property
    def name(self) -> str:
        return path_names.joined(self.paths[0]) or "the root"


def match(entries: list[Entry], slots: list[Slot]) -> dict[Slot, Entry]:
    """The entry for each slot. None and empty containers count as absent on either side."""
    saved = {p: e for e in entries if not is_empty(e.value) for p in e.paths}
    found, missing, used = {}, [], set()
    moved = _frozen_in_file(entries, slots)
    for slot in slots:
        if slot in moved:
            used.update(slot.paths)
            continue
        if is_empty(slot.value) or values.is_code(slot.value):
            continue
        own = [saved[path] for path in slot.paths if path in saved]
        if not own:
            missing.append(slot.name)
            continue
        if other := next((entry for entry in own if entry is not own[0]), None):
            raise ValueError(
                f"{own[0].name} and {other.name} were saved apart, and like ties them. Pass a "
                "model without that tie."
            )
        found[slot] = own[0]
        # Flax's own states have one path to a shared variable.
        used.update(slot.paths if slot.variable is None else own[0].paths)
    extra = [path_names.joined(path) or "the root" for path in saved if path not in used]
    problems = [f"it lacks {path_names.listed(missing)}, which like has"] * bool(missing)
    problems += [f"it has {path_names.listed(extra)}, which like lacks"] * bool(extra)
    if problems:
        raise ValueError(
            f"{'; and '.join(problems)}. Pass a like that is built as the saved one was, or load "
            "without like."
        )
    for slot, entry in found.items():
        with usage.named(slot.name):
            check(entry.value, slot.value)
    return found | moved


def _frozen_in_file(entries: list[Entry], slots: list[Slot]) -> dict[Slot, Entry]:
    """The slots that `jq.partition` filled otherwise, because only the file has a weight's codes.

    The trainable half and its optimizer's state then have None in the file and an array in `like`,
    and the frozen half has codes in the file and None in `like`.
    """
    saved = {path: entry for entry in entries for path in entry.paths}
    pairs = [(slot, saved[slot.paths[0]]) for slot in slots if slot.paths[0] in saved]
    codes = {
        slot: (slot.paths[0][-1:], entry.value.shape)
        for slot, entry in pairs
        if is_quantized(entry.value) and not is_weight(slot.value)
    }
    absent = {
        slot: (slot.paths[0][-1:], slot.value.shape)
        for slot, entry in pairs
        if entry.value is None and is_array(slot.value)
    }
    both = {*codes.values()} & {*absent.values()}
    moved = absent | {slot: kind for slot, kind in codes.items() if slot.value is None}
    return {slot: saved[slot.paths[0]] for slot, kind in moved.items() if kind in both}


def mismatch(saved: object, like: object) -> ValueError:
    return ValueError(f"it was saved as {saved}, and like has {like}. Change like to match.")


def check(saved: PyTree, like: PyTree) -> None:
    """Raise unless the saved value can take the place of `like`.

    Where the library chose the recipe of `like`, any saved recipe can.
    """
    saved, like = as_served(saved), as_served(like)
    if isinstance(saved, Stored):
        saved = values.abstract(saved)
    has_shape = [is_weight(value) or is_array(value) for value in (saved, like)]
    if not all(has_shape):
        # A step count may start as a Python number, and come out of jit as an array.
        numeric = [
            value.shape == () and not is_weight(value)
            if shaped
            else isinstance(value, numbers.Number)
            for value, shaped in zip((saved, like), has_shape, strict=True)
        ]
        if not all(numeric) and type(saved) is not type(like):
            raise mismatch(_described(saved), _described(like))
    elif saved.shape != like.shape:
        raise mismatch(f"shape {saved.shape}", f"shape {like.shape}")
    elif is_weight(saved) and not is_weight(like):
        if not jnp.issubdtype(like.dtype, jnp.floating):
            raise mismatch(_described(saved), _described(like))
    elif like.dtype not in (saved.dtype, jax.dtypes.canonicalize_dtype(saved.dtype, True)):
        raise mismatch(saved.dtype, like.dtype)
    elif is_weight(like) and not why_chosen(like) and not _follows(saved, like):
        raise ValueError(
            f"it was saved as {_described(saved)}, and like has {_described(like)}. Pass float "
            "weights as like, which take any recipe."
        )


def _follows(saved: PyTree, like: Weight) -> bool:
    """Whether `saved` has the recipe of `like`. How its codes were chosen does not matter."""
    if isinstance(saved, PreparedWeight):
        return isinstance(like, PreparedWeight) and saved.recipe == like.recipe
    return is_weight(saved) and _served(saved) == _served(like)


def _meaning(scheme: Scheme, shape: Shape) -> Scheme:
    """The part of a scheme that says what codes mean."""
    sizes = zip(blocks.per_axis(scheme.block, shape), shape, strict=True)
    block = tuple(max(min(size or length, length), 1) for size, length in sizes)
    while block[:1] == (1,):
        block = block[1:]
    return dataclasses.replace(scheme, block=block, calibration="minmax")


def _served(weight: Any) -> tuple[object, ...]:
    """What `weight` computes with, or will once it is converted."""
    if isinstance(weight, PreparedWeight):
        plan, recipe = weight.plan, weight.recipe
        return _meaning(plan.scheme, plan.shape), recipe.activations, recipe.static, False
    q = main_part(weight)
    inputs = (None, False) if q is weight else (weight.recipe.activations, weight.recipe.static)
    return _meaning(q.scheme, q.shape), *inputs, q._layout.held


def _described(value: PyTree) -> str:
    if isinstance(value, QTensor):
        return f"a {'differentiable ' * value._layout.held}QTensor in {value.scheme}"
    if is_weight(value):
        return (
            f"{value.recipe} ({'prepared' if isinstance(value, PreparedWeight) else 'quantized'})"
        )
    if is_array(value):
        return f"an array of {value.dtype} with shape {value.shape}"
    return f"a {type(value).__name__}"
