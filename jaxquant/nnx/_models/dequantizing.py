"""From a quantized or prepared model back to a float one, for `jq.dequantize_params`."""

from flax import nnx

from jaxquant._core import path_names, usage
from jaxquant._model.params import values_of
from jaxquant._pytree.slots import Slots
from jaxquant._pytree.weight_leaves import is_weight
from jaxquant.nnx._fusing import subclasses
from jaxquant.nnx._graph import copying
from jaxquant.nnx._models.quantizing import prepared
from jaxquant.nnx._state.parameters import parameters_of, set_states
from jaxquant.nnx._state.variables import Quantized


def dequantize_model[M: nnx.Module](model: M) -> M:
    """A copy of `model` with its layers' own products, and the values that its weights have."""
    with copying.to_change(model) as model:
        prepared(model)  # It raises if layers that share a weight round it differently.
        for node in copying.nodes(model).values():
            if isinstance(node, nnx.Module):
                subclasses.unwatch(node)
        values = {}
        for parameter in parameters_of(model):
            weight = parameter.state()
            if weight is None and isinstance(parameter.variable, Quantized):
                weight = parameter.variable.get_raw_value()
            if weight is not None:
                with usage.named(parameter.name):
                    values[parameter] = values_of(weight)
            if parameter.hooked:
                parameter.drop_masks()
        set_states(model, values)
        slots = Slots(model)  # Any variable or attribute may hold a weight from `quantize_params`.
        cached = nnx.to_flat_state(nnx.state(model, nnx.Cache))
        caches = {path_names.joined(path) for path, _ in cached}
        for slot in (own for own in slots.slots if is_weight(own.value) and own.name not in caches):
            with usage.named(slot.name):
                slot.value = values_of(slot.value)
        slots.rebuild()
    return model
