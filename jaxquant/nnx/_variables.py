"""The variable that holds a quantized weight."""

import dataclasses
from typing import Any

from flax import nnx

from jaxquant._ops import choice
from jaxquant._ops.dequantization import dequantize
from jaxquant._qtensor import QTensor


@dataclasses.dataclass(frozen=True)
class _Path:
    # Left out of comparisons, so that layers that are alike share one trace and can be stacked.
    text: str = dataclasses.field(compare=False)


class Quantized(nnx.Variable[QTensor]):
    """A frozen quantized weight. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by.

    `variable[...]` is its QTensor, and any other index gives float values.
    Name it beside `nnx.Param` in a filter that has to reach every weight:

    >>> axes = nnx.StateAxes({(nnx.Param, jq.nnx.Quantized): 0, ...: None})
    """

    def get_value(self, **options: Any) -> Any:
        value, path = super().get_value(**options), self.get_metadata().get("quantized_from")
        if path is None or not isinstance(value, QTensor):
            return value
        return dataclasses.replace(value, _name=path.text)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_value().__array__(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        """The QTensor for `...`. Any other index gives those elements, dequantized."""
        value = self.get_value()
        if key is ... or not isinstance(value, QTensor):
            return value[key]
        try:
            return dequantize(value[key], implementation=choice.lenient())
        except ValueError:  # The index cuts across blocks. Under jit, XLA reads only what it needs.
            return dequantize(value, implementation="xla")[key]


def in_place_of(variable: nnx.Variable[Any], q: QTensor, name: str) -> Quantized:
    """With the float variable's metadata, except what acts on its array."""
    kept: dict[str, Any] = {
        key: value
        for key, value in variable.get_metadata().items()
        if not key.startswith("on_") and "sharding" not in key and key not in ("mesh", "layout")
    }
    kept.update(ref=False, hijax=False, quantized_from=_Path(name))
    return Quantized(q, **kept)
