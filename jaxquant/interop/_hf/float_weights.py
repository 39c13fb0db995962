"""Which tensors of a float checkpoint are weights, what their axes do, and the recipe of each.

A checkpoint does not record how a tensor is used. So its name, its shape and the config decide, by
PyTorch's conventions, and `_layer/defaults.py` then chooses as it does for any model.
"""

import dataclasses
import re
from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp

from jaxquant._core.contraction import Side
from jaxquant._core.types import Axes
from jaxquant._layer import defaults
from jaxquant._layer.globs import Rules
from jaxquant._layer.recipe import Recipe, as_recipe, for_serving
from jaxquant._layer.weight_plan import Plan
from jaxquant._methods.registry import METHODS
from jaxquant._model import find_weights, selection
from jaxquant.interop._hf import orientation
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.sharded_files import Shards

_NOT_WEIGHTS = re.compile(r"norm|(^|_)ln(_|\d|$)", re.IGNORECASE)
_SCORE_BIASES = re.compile(r".*relative_attention_bias")
_EXPERTS = re.compile(r"expert|moe")
_OUT_OF_EXPERTS = re.compile(r"down|output|(^|[._])(w2|wo|fc2)([._]|$)")
_MASK_ROWS = 256
_DOTS_AND_SLASHES = str.maketrans("./", "/.")


@dataclasses.dataclass(frozen=True)
class FloatWeight:
    """A tensor that is a weight, or a stack of them along its first axis.

    Attributes:
        order: the transpose of the tensor after which each weight has its outputs first.
        candidate: the tensor after that transpose. Its name has slashes in place of dots.
        recipe: what it is quantized to, once that is chosen.
    """

    order: Axes
    candidate: defaults.Candidate
    recipe: Recipe | None = None

    @property
    def plan(self) -> Plan:
        assert self.recipe is not None
        axes = self.candidate.axes
        return Plan(self.recipe, self.candidate.array.shape[-len(axes.order) :], axes)


def require_no_data(rules: Rules) -> None:
    """Raise for a recipe that needs a model to run, before anything is downloaded."""
    for rule in rules.values() if isinstance(rules, Mapping) else [rules]:
        recipe = None if rule is None else as_recipe(rule)
        method = recipe and METHODS.get(recipe.method)
        if recipe and (recipe.static or (method and method.statistic)):
            needy = "static=True" if recipe.static else f"method={recipe.method!r}"
            raise ValueError(
                f"{needy} runs a model on data, and load_huggingface has only its tensors. Leave "
                "it out, or load the float model and call jq.nnx.quantize_model."
            )


def chosen(rules: Rules, model: Config, shards: Shards) -> dict[str, FloatWeight]:
    """Return the tensors that `rules` quantize, by name and with their recipes."""
    tensors = {name: shards.describe(name) for name in shards.files}
    matrices = {name: like for name, like in tensors.items() if find_weights.is_matrix(like)}
    found = {name: _weight(model, name, matrices) for name in matrices}
    weights = {name: own for name, own in found.items() if isinstance(own, FloatWeight)}
    weights = _with_ties(model, weights)

    def find(ruled: Container[str]) -> tuple[list[defaults.Candidate], dict[str, str]]:
        reasons = {name: why for name, why in found.items() if isinstance(why, str)}
        reasons = {name: why for name, why in reasons.items() if _as_path(name) in ruled}
        return [weight.candidate for weight in weights.values()], reasons

    paths = {_as_path(name): [name] for name in tensors}
    recipes = selection.select(rules, paths, dict(tensors), find)
    result = {}
    for name, weight in weights.items():
        recipe = recipes.get(_as_path(name))
        if recipe and recipe._why == defaults._UNSEEN:
            # The defaults tell a mask from a table by its values, of which some rows are enough.
            rows = jnp.asarray(shards.files[name].read(name, slice(_MASK_ROWS)))
            table = dataclasses.replace(weight.candidate, array=rows, is_multiplied=False)
            recipe = None if defaults.purposes([table]) else dataclasses.replace(recipe, _why="")
        if recipe:
            result[name] = dataclasses.replace(weight, recipe=for_serving(recipe))
    return result


def _as_path(name: str) -> str:
    """Spell a tensor's name as a parameter's path, in which the defaults find its layer."""
    return name.translate(_DOTS_AND_SLASHES)


def _weight(
    model: Config, name: str, matrices: Mapping[str, jax.ShapeDtypeStruct]
) -> FloatWeight | str:
    """Describe the weight that a float tensor of several axes is, or say why it is none."""
    like, layer = matrices[name], orientation.layer_of(name)
    is_stack = like.ndim == 3 and _EXPERTS.search(name) is not None
    order: Axes | None
    if not like.size or _NOT_WEIGHTS.search(layer) or ".lora_" in name:
        return "it is empty, or belongs to a norm or an adapter"
    if is_stack:
        if (order := _expert_order(model, name, matrices)) is None:
            return "the config's hidden_size does not show which axis of these experts is summed"
    elif not name.endswith("weight"):
        return "its name does not end in weight, so its use is not known"
    elif like.ndim > 2:
        order = (0, *range(2, like.ndim), 1)  # A convolution's channels come last, as in Flax.
    else:
        order = (1, 0) if orientation.is_conv1d(model, layer) else (0, 1)
    shape = tuple(like.shape[axis] for axis in order)
    is_bias = _SCORE_BIASES.fullmatch(layer) is not None
    is_table = like.ndim == 2 and (is_bias or orientation.is_table(name))
    candidate = defaults.Candidate(
        _as_path(name),
        jax.ShapeDtypeStruct(shape, like.dtype),  # type: ignore[arg-type]
        Side((), (0,), tuple(range(1, like.ndim - is_stack))),
        is_looked_up=is_table,
        is_multiplied=None if is_table else True,
        is_added_to_scores=is_bias,
    )
    return FloatWeight(order, candidate)


def _with_ties(model: Config, weights: dict[str, FloatWeight]) -> dict[str, FloatWeight]:
    """Mark the table of tokens as the output layer, and any copy of it alike, if they are tied."""
    ties = model.anywhere("tie_word_embeddings")
    tables = [w.candidate.array.shape for w in weights.values() if w.candidate.is_looked_up]
    if not ties or not tables:
        return weights
    marked = {}
    for name, weight in weights.items():
        own = weight.candidate
        if ties[0] and own.array.shape == max(tables) and not orientation.is_in_a_block(name):
            own = dataclasses.replace(own, is_looked_up=True, is_multiplied=True)
        elif own.is_looked_up and not ties[0]:
            own = dataclasses.replace(own, is_multiplied=False)
        marked[name] = dataclasses.replace(weight, candidate=own)
    return marked


def _expert_order(
    model: Config, name: str, matrices: Mapping[str, jax.ShapeDtypeStruct]
) -> Axes | None:
    """Models stack experts as (out, in) or as (in, out), but all of one block's stacks alike.

    The model's width is the input of each stack except the last. A square stack shows nothing.
    """
    block = name.removesuffix(".weight").rpartition(".")[0]
    widths, orders = model.anywhere("hidden_size") + model.anywhere("d_model"), set()
    for other, like in matrices.items():
        if like.ndim == 3 and other.startswith(block):
            first, second = (length in widths for length in like.shape[1:])
            if first != second:
                is_last = _OUT_OF_EXPERTS.search(other.removeprefix(block)) is not None
                orders.add((0, 1, 2) if first == is_last else (0, 2, 1))
    return orders.pop() if len(orders) == 1 else None
