"""Quantized and prepared weights in `flax.serialization`.

Flax looks types up in a table, and takes any other object for a leaf that it returns unchanged. So
the types have to be in that table before its first call, and importing this module puts them there.

A weight's state is a dict of its arrays, as they lie in memory, and of a text that says what they
mean. Restoring compares that text with the target's.
"""

import json
from collections.abc import Mapping

import jax
import numpy as np
from flax import serialization

from jaxquant._core import usage
from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor, TwoLevelQTensor
from jaxquant._pytree.served_qtensor import ServedQTensor, as_served
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight, Weight

_MEANING = "meaning"
# The fields of a recipe that decide how a prepared weight is rounded.
_ROUNDING = "weights", "group", "block", "symmetric", "narrow", "calibration", "scale_dtype"


def _meaning(weight: Weight) -> dict[str, object]:
    """What decides the weight's products, beside its arrays. It is as JSON would give it back."""
    weight = as_served(weight)
    if isinstance(weight, QTensor):
        transform = weight.input_transform
        meaning: dict[str, object] = {
            "layout": weight._layout.meaning,
            "spare bits": weight._layout.spare_bits,
            "dtype": np.dtype(weight.dtype).name,
            "input transform": transform and [transform.axis, transform.rotation],
        }
    else:
        recipe = weight.recipe
        meaning = {"activations": recipe.activations, "static": recipe.static}
        if isinstance(weight, ServedWeight):
            meaning |= _meaning(weight.codes)
        else:
            meaning |= {field: getattr(recipe, field) for field in _ROUNDING}
            meaning["axes"] = weight.axes
    return json.loads(json.dumps(meaning, default=str))


def _arrays(weight: Weight) -> dict[str, jax.Array]:
    """The weight's arrays by their names, in the order of its leaves."""
    pairs = jax.tree.leaves_with_path(weight)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}


def _to_state(weight: Weight) -> dict[str, object]:
    # As an array of bytes, the text passes through whatever maps over a state's leaves.
    text = json.dumps(_meaning(weight)).encode()
    return {**_arrays(weight), _MEANING: np.frombuffer(text, np.uint8)}


def _from_state(target: Weight, state: PyTree) -> Weight:
    with usage.named(serialization.current_path().removeprefix("./")):
        if not isinstance(state, Mapping) or _MEANING not in state:
            raise ValueError(
                f"the target has a {type(target).__name__}, and no quantized or prepared weight "
                "was saved here. Restore into float weights, and quantize or prepare those."
            )
        saved = json.loads(np.asarray(state[_MEANING]).astype(np.uint8).tobytes())
        _require_same(saved, _meaning(target))
        own, arrays = _arrays(target), {k: v for k, v in state.items() if k != _MEANING}
        _require_same(*({k: np.shape(v) for k, v in side.items()} for side in (arrays, own)))
    return jax.tree.unflatten(jax.tree.structure(target), [arrays[name] for name in own])


def _require_same(saved: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    for key in {**saved, **wanted}:
        if saved.get(key) != wanted.get(key):
            raise ValueError(
                f"it was saved with {key} = {saved.get(key)}, and the target has "
                f"{wanted.get(key)}. Quantize or prepare the target as the saved tree was, or use "
                "jq.save and jq.load, which restore any scheme into float weights."
            )


for _kind in (QTensor, ServedQTensor, ServedWeight, PreparedWeight):
    serialization.register_serialization_state(_kind, _to_state, _from_state)
serialization.register_serialization_state(TwoLevelQTensor, _to_state, _from_state)
