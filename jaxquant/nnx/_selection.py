"""Finding a model's weights, and the recipe that the rules give each."""

import dataclasses
import math
import warnings
from typing import Any

from flax import nnx

from jaxquant import _recipe
from jaxquant._recipe import Recipe
from jaxquant.nnx._layers import Role, role_of
from jaxquant.nnx._variables import Quantized

_LARGE = 2**16


@dataclasses.dataclass
class Weight:
    """A variable, with every path that reaches it and every layer that multiplies by it."""

    variable: nnx.Variable[Any]
    paths: list[str]
    layers: list[tuple[nnx.Module, Role]] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return self.paths[0]


def select(model: nnx.Module, rules: _recipe.Rules) -> list[tuple[Weight, Recipe]]:
    """The weights to quantize. A shared one follows the first rule that matches any path to it."""
    weights = _weights(model)
    matches = _recipe.match(rules, [path for weight in weights for path in weight.paths])
    chosen, left = [], []
    globs = set()
    for weight in weights:
        found = [matches[path] for path in weight.paths if path in matches]
        rule = min(found, key=lambda rule: rule.rank, default=None)
        if rule is None or rule.recipe is None:
            continue
        if weight.obstacle is not None:
            raise ValueError(
                f"{weight.name}: {weight.obstacle}. To leave it as it is, put the rule "
                f"{weight.name!r}: None first."
            )
        globs.add(rule.glob)
        if weight.layers:
            chosen.append((weight, rule.recipe))
        elif _is_large_matrix(weight):
            left.append(weight.name)

    for glob in sorted(globs):
        if not any(_recipe.matches(glob, path) for w in weights if w.layers for path in w.paths):
            raise ValueError(
                f"{glob!r} matches no weight of a Linear, LinearGeneral, Einsum or Embed layer, so "
                "it would quantize nothing. Biases, norms and other parameters stay float."
            )
    if left:
        warnings.warn(
            f"These large parameters stay in float, because no Linear, LinearGeneral, Einsum or "
            f"Embed layer owns them: {', '.join(left[:5])}{', ...' * (len(left) > 5)}. A rule that "
            "maps them to None silences this.",
            stacklevel=3,
        )
    return chosen


def _is_large_matrix(weight: Weight) -> bool:
    shape = getattr(weight.variable, "shape", ())
    exempt = isinstance(weight.variable, nnx.LoRAParam) or weight.name.endswith(("bias", "scale"))
    return len(shape) > 1 and math.prod(shape) >= _LARGE and not exempt


def _weights(model: nnx.Module) -> list[Weight]:
    nodes = dict(nnx.iter_graph(model))
    aliases = {paths[0]: paths for paths in nnx.find_duplicates(model)}

    def every_path(path: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """Flax gives a shared node one path, and does not look inside it a second time."""
        if not path:
            return [()]
        return [(*up, own[-1]) for own in aliases.get(path, [path]) for up in every_path(own[:-1])]

    weights = []
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param | Quantized):
            continue
        paths = every_path(path)
        weight = Weight(node, ["/".join(map(str, p)) for p in paths])
        holders = aliases.get(path, [path])
        for *parent, attribute in holders:
            layer = nodes.get(tuple(parent))
            if (role := role_of(layer)) and role.attribute == attribute:
                weight.layers.append((layer, role))  # type: ignore[arg-type]
        above = [nodes.get(p[:i]) for p in paths for i in range(len(p))]
        if isinstance(node, Quantized):
            weight.obstacle = "it is already quantized, and only the float model can be quantized"
        elif weight.layers and len(weight.layers) < len(holders):
            weight.obstacle = "it is shared with a module that would use it as a float array"
        elif weight.layers and any(isinstance(n, nnx.WeightNorm | nnx.SpectralNorm) for n in above):
            weight.obstacle = "WeightNorm or SpectralNorm rewrites it on each call"
        weights.append(weight)
    if not weights:
        raise ValueError(f"This {type(model).__name__} has no parameters to quantize.")
    return weights
