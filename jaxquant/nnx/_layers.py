"""What we know of each of Flax's layers: where its weight is, how it is used, and its hooks."""

import dataclasses
from typing import Any, cast

import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxquant._blocks import Shape
from jaxquant._contraction import Side
from jaxquant._ops.einsum import einsum
from jaxquant._ops.products import dot_general
from jaxquant.nnx import _hooks


@dataclasses.dataclass(frozen=True)
class Role:
    """A layer's weight: its attribute, its shape without stacked axes, and what its axes do."""

    attribute: str
    shape: Shape
    axes: Side


def role_of(layer: Any) -> Role | None:
    if isinstance(layer, nnx.Linear):
        return Role("kernel", (layer.in_features, layer.out_features), Side((), (1,), (0,)))
    if isinstance(layer, nnx.Embed):
        return Role("embedding", (layer.num_embeddings, layer.features), Side((), (0,), (1,)))
    if isinstance(layer, nnx.LinearGeneral):
        shape = (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
        axes, batch = tuple(range(len(shape))), len(layer.batch_axis)
        split = batch + len(layer.in_features)
        return Role("kernel", shape, Side(axes[:batch], axes[split:], axes[batch:split]))
    if isinstance(layer, nnx.Einsum):
        side = _einsum_axes(layer.einsum_str, len(layer.kernel_shape))
        return Role("kernel", tuple(layer.kernel_shape), side) if side.contracted else None
    return None


def _einsum_axes(subscripts: str, rank: int) -> Side:
    operands, output = subscripts.split("->")
    inputs, weight = operands.split(",")
    weight = weight.replace("...", "." * (rank - len(weight) + 3))
    summed = tuple(i for i, c in enumerate(weight) if c in inputs and c not in output)
    batch = tuple(i for i, c in enumerate(weight) if c in inputs and c in output)
    return Side(batch, tuple(i for i in range(rank) if i not in summed + batch), summed)


def install_hooks(layer: Any, name: str, role: Role) -> None:
    """Make `layer` take a QTensor as its weight."""
    layer.promote_dtype = _hooks.PromoteDtype(layer.promote_dtype)
    if isinstance(layer, nnx.Embed):
        object.__setattr__(layer, "__class__", _hooks.embed_class(type(layer)))
        cast(_hooks.QuantizedEmbed, layer).product = _hooks.Product(dot_general, 2, name)
        return
    hook, default, ours = (
        ("einsum_op", jnp.einsum, einsum)
        if isinstance(layer, nnx.Einsum)
        else ("dot_general", lax.dot_general, dot_general)
    )
    if getattr(layer, hook) not in (None, default, ours) or getattr(layer, "dot_general_cls", None):
        raise ValueError(
            f"its layer has its own {hook}, which quantizing would replace. Remove that, or keep "
            "this weight in float with a rule that maps it to None."
        )
    setattr(layer, hook, _hooks.Product(ours, len(role.shape), name))
