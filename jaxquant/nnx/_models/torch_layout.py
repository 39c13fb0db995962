"""An NNX model's weights, with the names and the order of axes that PyTorch's layers give them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
from flax import nnx

from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight, bare
from jaxquant.nnx._layers import kinds
from jaxquant.nnx._state import direct
from jaxquant.nnx._state.direct import Keys
from jaxquant.nnx._state.parameters import Parameter, parameters_of

type Value = QTensor | jax.Array

_NORMS = nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm
_STATISTICS = {"mean": "running_mean", "var": "running_var"}


class TorchWeight(NamedTuple):
    """A weight that is yet to be rearranged.

    Attributes:
        keys: its path, which ends in PyTorch's name for it.
        value: its value in the model, with any axes of a stack in front.
        axes: for each axis of PyTorch's weight, the last axes of `value` that it is made of.
    """

    keys: Keys
    value: Value
    axes: tuple[tuple[int, ...], ...] = ()

    def arranged(self, layer: int | None = None) -> Value:
        """The weight in PyTorch's layout, or that of one `layer` of its stack."""
        value = self.value if layer is None else self.value[layer]
        order = [axis for merged in self.axes for axis in merged]
        stack = value.ndim - len(order)
        sizes = [math.prod(value.shape[stack + axis] for axis in merged) for merged in self.axes]
        if order != sorted(order):
            value = value.transpose(*range(stack), *(stack + axis for axis in order))
        return value.reshape(*value.shape[:stack], *sizes) if len(sizes) < len(order) else value


def weights_of(model: nnx.Module) -> Iterator[TorchWeight]:
    """Yield each parameter under each of its paths, and the statistics of batch norms."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"state_dict takes an nnx.Module, got {type(model).__name__}.")
    for parameter in parameters_of(model):
        if (value := _value(parameter)) is not None:
            for keys in parameter.keys:
                yield _in_layer(direct.along(model, keys)[-2], keys, value)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, nnx.BatchNorm):
            for own, name in _STATISTICS.items():
                yield TorchWeight((*path, name), getattr(module, own).get_value())


def _value(parameter: Parameter) -> Value | None:
    variable, state = parameter.variable, parameter.state()
    if isinstance(state, PreparedWeight):
        raise ValueError(
            f"{parameter.name} is prepared for training, and has no codes yet. Export "
            "jq.nnx.convert(model)."
        )
    if isinstance(variable, nnx.LoRAParam):
        raise ValueError(
            f"{parameter.name} is an adapter, for which a checkpoint has no place. Export "
            "jq.nnx.merge_lora(model), or quantize that first."
        )
    if state is None:
        value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
        return value if parameter.mask is None else value * parameter.mask
    weight = bare(state)
    return ServedQTensor.of(weight) if isinstance(weight, ServedWeight) else weight  # type: ignore[return-value]


def _in_layer(layer: object, keys: Keys, value: Value) -> TorchWeight:
    *path, attribute = keys
    weight, own = (*path, "weight"), kinds.weight_of(layer)
    if isinstance(layer, _NORMS) and attribute == "scale":
        return TorchWeight(weight, value)
    if isinstance(layer, nnx.LinearGeneral) and attribute == "bias":
        return TorchWeight(keys, value, (tuple(range(len(layer.out_features))),))
    if own is None or attribute != own.attribute or isinstance(layer, nnx.ConvTranspose):
        return TorchWeight(keys, value)
    batch, outputs, inputs = own.axes.roles
    if isinstance(layer, nnx.Conv):
        *taps, channels = inputs
        return TorchWeight(weight, value, (outputs, *((axis,) for axis in (channels, *taps))))
    return TorchWeight(weight, value, (*((axis,) for axis in batch), outputs, inputs))
