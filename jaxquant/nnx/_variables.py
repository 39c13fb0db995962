"""The variable that holds a quantized weight."""

from typing import Any, NoReturn

from flax import nnx

from jaxquant._qtensor import QTensor


class Quantized(nnx.Variable[QTensor]):
    """A frozen quantized weight. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by.

    Name it beside `nnx.Param` in a filter that has to reach every weight:

    >>> axes = nnx.StateAxes({(nnx.Param, jq.nnx.Quantized): 0, ...: None})
    """

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            "This weight is quantized, and the model uses it as an array outside its layer. Write "
            "x @ weight[...] or jq.einsum, or keep it in float with a rule that maps it to None."
        )


def plain_metadata(variable: nnx.Variable[Any]) -> dict[str, Any]:
    """A float variable's metadata, without what acts on its array: hooks and sharding."""
    return {
        key: value
        for key, value in variable.get_metadata().items()
        if not key.startswith("on_") and "sharding" not in key and key not in ("mesh", "layout")
    }
