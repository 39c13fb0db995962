"""Finding a model's weights, and the recipe that the rules give each."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxquant import _recipe
from jaxquant._recipe import Recipe
from jaxquant.nnx._hooks import contents
from jaxquant.nnx._layers import Role, hook_of, is_hooked, mask_of, role_of
from jaxquant.nnx._variables import Quantized

_LARGE = 2**16
_KINDS = "Linear, LinearGeneral, Einsum, Conv or Embed"
_PREPARED = "it is already prepared, and jq.nnx.convert gives it its codes"


@dataclasses.dataclass
class Weight:
    """A variable, with every path that reaches it and every layer that multiplies by it."""

    variable: Any
    paths: list[str]
    layers: list[tuple[Any, Role]] = dataclasses.field(default_factory=list)
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return self.paths[0]

    @property
    def hooked(self) -> bool:
        return any(is_hooked(layer) for layer, _ in self.layers)


def select(model: nnx.Module, rules: _recipe.Rules) -> list[tuple[Weight, Recipe]]:
    """The weights to quantize. A shared one follows the first rule that matches any path to it."""
    weights = _weights(model)
    if not weights:
        raise ValueError(f"This {type(model).__name__} has no parameters to quantize.")
    matches = _recipe.match(rules, [path for weight in weights for path in weight.paths])
    chosen, left = [], []
    globs = set()
    for weight in weights:
        found = [matches[path] for path in weight.paths if path in matches]
        rule = min(found, key=lambda rule: rule.rank, default=None)
        if rule is None or rule.recipe is None:
            continue
        obstacle = weight.obstacle or (weight.hooked and _PREPARED)
        if obstacle:
            raise ValueError(
                f"{weight.name}: {obstacle}. To leave it as it is, put the rule "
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
                f"{glob!r} matches no weight of a {_KINDS} layer, so it would quantize nothing. "
                "Biases, norms and other parameters stay float."
            )
    if left:
        warnings.warn(
            f"These large parameters stay in float, because no {_KINDS} layer owns them: "
            f"{', '.join(left[:5])}{', ...' * (len(left) > 5)}. A rule that maps them to None "
            "silences this.",
            stacklevel=3,
        )
    return chosen


def prepared(model: nnx.Module) -> list[Weight]:
    """The float weights that are quantized on each use."""
    weights = [w for w in _weights(model) if w.hooked and not isinstance(w.variable, Quantized)]
    for weight in weights:
        hooks = [hook_of(layer) for layer, _ in weight.layers if is_hooked(layer)]
        settings = {(contents(hook)[0].plan, id(contents(hook)[1].scale)) for hook in hooks}
        if weight.obstacle is None and (len(hooks) < len(weight.layers) or len(settings) > 1):
            weight.obstacle = "the layers that share it do not quantize it alike"
        if weight.obstacle is not None:
            raise ValueError(
                f"{weight.name}: {weight.obstacle}, so no one set of codes stands for it. Build "
                "the model from float layers, and call jq.nnx.prepare on the whole."
            )
    return weights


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
        if not isinstance(node, nnx.Variable | jax.Array | np.ndarray):
            continue
        paths = every_path(path)
        weight = Weight(node, ["/".join(map(str, p)) for p in paths])
        holders = aliases.get(path, [path])
        for *parent, attribute in holders:
            layer = nodes.get(tuple(parent))
            if (role := role_of(layer)) and role.attribute == attribute:
                weight.layers.append((layer, role))
        if not weight.layers and not isinstance(node, nnx.Param | Quantized):
            continue
        above = [nodes.get(p[:i]) for p in paths for i in range(len(p))]
        if isinstance(node, Quantized):
            weight.obstacle = "it is already quantized, and only the float model can be quantized"
        elif not isinstance(node, nnx.Variable):
            weight.obstacle = "it is a plain array, and has to be in an nnx.Param"
        elif weight.layers and len(weight.layers) < len(holders):
            weight.obstacle = "it is shared with a module that would use it as a float array"
        elif weight.layers and any(isinstance(n, nnx.WeightNorm | nnx.SpectralNorm) for n in above):
            weight.obstacle = "WeightNorm or SpectralNorm rewrites it on each call"
        elif len(holders) > 1 and any(mask_of(layer) is not None for layer, _ in weight.layers):
            weight.obstacle = "it is shared, and one of its layers masks it"
        weights.append(weight)
    return weights
