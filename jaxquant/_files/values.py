"""Each kind of leaf as a record: arrays, keys, Python values, and weights with their recipes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core.types import AnyArray, PyTree
from jaxquant._files import fields, tensors
from jaxquant._files.arrays import Reader, Stored, Writer
from jaxquant._files.fields import NULL, Record
from jaxquant._layer.recipe import Recipe
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import slots
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight

_RANGE = ("low", "high")
_PREPARED = ("learned_scale", "learned_offset", *_RANGE, "unit")


def is_code(value: object) -> bool:
    """A function, class or dtype, such as Equinox keeps among its leaves. It holds no state."""
    named = callable(value) and hasattr(value, "__name__") and not slots.is_array(value)
    return named or isinstance(value, functools.partial | np.dtype)


def write(value: PyTree, name: str, writer: Writer) -> Record:
    def some(names: tuple[str, ...]) -> Record:
        return {field: writer.add(f"{name}.{field}", getattr(value, field)) for field in names}

    if isinstance(value, ServedQTensor):
        return write(value.served, name, writer) | {"kind": "served_tensor"}
    if isinstance(value, QTensor):
        return {"kind": "quantized", **tensors.write(value, name, writer)}
    if isinstance(value, ServedWeight):
        weight = tensors.write(value.codes, name, writer)
        recipe = fields.write_settings(value.recipe)
        return {"kind": "served", "weight": weight, "recipe": recipe, **some(_RANGE)}
    if isinstance(value, PreparedWeight):
        return {
            "kind": "prepared",
            "weight": writer.add(name, value.array),
            "recipe": fields.write_settings(value.recipe),
            "axes": [list(role) for role in value.axes],
            **some(_PREPARED),
        }
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = writer.add(name, jax.random.key_data(value))
        return {"kind": "key", "generator": str(jax.random.key_impl(value)), "array": data}
    if slots.is_array(value):
        weak = getattr(value, "weak_type", False)
        return {"kind": "weak" if weak else "array", "array": writer.add(name, value)}
    if type(value) is complex or (type(value) is float and not math.isfinite(value)):
        return {"kind": "number", "text": repr(value)}  # JSON has no such numbers.
    if type(value) in fields.SCALARS or slots.is_empty(value):
        return {"kind": "value", "value": [] if value == () else value}
    raise TypeError(
        f"a {type(value).__name__} cannot be saved, since files hold no pickles. Register its "
        "class as a pytree, or replace it with arrays, numbers and strings."
    )


def read(record: Record, reader: Reader) -> PyTree:
    """The value, with a `Stored` in place of each array."""
    record = dict(record)
    match record.pop("kind", None):
        case "quantized":
            return tensors.read(record, reader)
        case "served":
            return _read_served(record, reader)
        case "served_tensor":
            return ServedQTensor.of(_read_served(record, reader))
        case "prepared":
            return _read_prepared(record, reader)
        case "array":
            return reader.take(fields.checked(record, array=dict)["array"])
        case "weak":
            stored = reader.take(fields.checked(record, array=dict)["array"])
            stored.finish = _weakly_typed
            return stored
        case "key":
            stored = reader.take(fields.checked(record, array=dict, generator=str)["array"])
            stored.finish = functools.partial(jax.random.wrap_key_data, impl=record["generator"])
            abstract(stored)  # Raises unless this generator has such keys.
            return stored
        case "number":
            text = fields.checked(record, text=str)["text"]
            return complex(text) if "j" in text else float(text)
        case "value":
            value = fields.checked(record, value=(*fields.SCALARS, list, dict))["value"]
            if type(value) in fields.SCALARS or not value:
                return value
            raise ValueError("a value cannot hold others.")
        case kind:
            raise ValueError(f"it is of the unknown kind {kind!r}.")


def abstract(stored: Stored) -> jax.ShapeDtypeStruct:
    """What `stored` will be, which for a key is not what its data is."""
    like = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
    is_key = getattr(stored.finish, "func", None) is jax.random.wrap_key_data
    return jax.eval_shape(stored.finish, like) if is_key else like


def _weakly_typed(array: AnyArray) -> AnyArray:
    """A weakly typed array gives way to the dtype of what it meets, so outputs depend on this."""
    if not isinstance(array, jax.Array):
        return array
    weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
    if weak.dtype != array.dtype or not array.is_fully_replicated:
        return array
    return weak.at[...].set(array)


def _read_served(record: Record, reader: Reader) -> ServedWeight:
    fields.checked(record, weight=dict, recipe=dict, **dict.fromkeys(_RANGE, (dict, NULL)))
    codes, recipe = tensors.read(record["weight"], reader), _recipe(record)
    ends = [reader.optional(record[name]) for name in _RANGE]
    _check_range(ends, recipe, codes.shape)
    return ServedWeight(codes, ends[0], ends[1], recipe)


def _read_prepared(record: Record, reader: Reader) -> PreparedWeight:
    optional = dict.fromkeys(_PREPARED, (dict, NULL))
    fields.checked(record, weight=dict, recipe=dict, axes=list, **optional)
    array: Any = reader.take(record["weight"])
    rank = sum(len(role) for role in record["axes"] if type(role) is list)
    axes: Any = tuple(fields.read_integers(role, -rank, 0) for role in record["axes"])
    if len(axes) != 3 or not axes[2] or len(set(sum(axes, ()))) != rank:
        raise ValueError(f"{axes} are no batch, free and contracted axes.")
    others = {name: reader.optional(record[name]) for name in _PREPARED}
    weight = PreparedWeight(array, **others, recipe=_recipe(record), axes=axes)
    ends = [weight.low, weight.high] + ([] if weight.unit is None else [weight.unit])
    _check_range(ends, weight.recipe, array.shape)
    plan = weight.plan
    needed = jax.eval_shape(lambda: plan.initial(plan.stack_of(array)))
    for learned, like in zip(weight.learned, needed, strict=True):
        if learned is not None and (like is None or learned.shape != like.shape):
            raise ValueError(f"tensor {learned.tensor!r} does not fit {weight.recipe}.")
    return weight


def _recipe(record: Record) -> Recipe:
    return fields.read_settings(Recipe, record["recipe"])


def _check_range(ends: list[Any], recipe: Recipe, shape: tuple[int, ...]) -> None:
    if len({end and (end.shape, end.dtype) for end in ends}) > 1:
        raise ValueError("the tensors of its range differ in shape or dtype.")
    if ends[0] is None and recipe.static:
        raise ValueError(f"{recipe} needs the range of its input, and there is none.")
    if ends[0] is not None and (not recipe.static or ends[0].ndim > len(shape)):
        raise ValueError(f"tensor {ends[0].tensor!r} does not fit {recipe} of shape {shape}.")
