"""What Flax's layers call in place of their defaults, once their weight is quantized."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant import _usage
from jaxquant._ops import products, quantization
from jaxquant._qtensor import QTensor


@dataclasses.dataclass(frozen=True)
class Product:
    """A product function that names its weight in errors, and checks that it is one layer's."""

    function: Callable[..., jax.Array]
    rank: int
    # Left out of comparisons, so that layers that are alike share one trace and can be stacked.
    name: str = dataclasses.field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        with _usage.named(self.name):
            for weight in args:
                if isinstance(weight, QTensor):
                    _check_rank(weight, self.rank)
            return self.function(*args, **kwargs)


def _check_rank(weight: QTensor, rank: int) -> None:
    if len(weight.shape) != rank:
        raise ValueError(
            f"this layer's weight should have {rank} axes, and has shape {weight.shape}. If layers "
            "are stacked, map it with the other parameters: a quantized weight is no nnx.Param, so "
            "name jq.nnx.Quantized beside that in nnx.StateAxes and nnx.split."
        )


@dataclasses.dataclass(frozen=True)
class PromoteDtype:
    """A layer's own `promote_dtype`, extended to QTensors."""

    original: Callable[..., Any]

    def __call__(self, args: Any, /, **kwargs: Any) -> tuple[Any, ...]:
        stand_ins = tuple(jnp.zeros((), x.dtype) if isinstance(x, QTensor) else x for x in args)
        promoted = self.original(stand_ins, **kwargs)
        return tuple(
            x.astype(new.dtype) if isinstance(x, QTensor) else new
            for x, new in zip(args, promoted, strict=True)
        )


class QuantizedEmbed(nnx.Embed):
    """`nnx.Embed` over a quantized table. It needs a class because Embed has no hooks."""

    product: Product

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"{self.product.name}: ids must be integers, got {inputs.dtype}.")
        [table] = self.promote_dtype((self.embedding[...],), dtype=self.dtype, inexact=False)
        assert isinstance(table, QTensor)
        with _usage.named(self.product.name):
            _check_rank(table, 2)
            _usage.record(table, "lookup", "only the rows that are asked for are dequantized")
        return products.placed(quantization.take_rows(table, inputs), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        query, table = self.promote_dtype((query, self.embedding[...]), dtype=self.dtype)
        numbers = ((query.ndim - 1,), (1,)), ((), ())
        return self.product(query, table, numbers, out_sharding=out_sharding)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds classes by name, and those that `embed_class` makes have none."""
        return _new_embed, type(self).__bases__[:1], *super().__reduce_ex__(2)[2:]


@functools.cache
def embed_class(original: type[nnx.Embed]) -> type[nnx.Embed]:
    """`original` with its own methods intact, and ours wherever they would reach Embed's."""
    if original is nnx.Embed:
        return QuantizedEmbed
    return types.new_class(f"Quantized{original.__name__}", (original, QuantizedEmbed))


def _new_embed(original: type[nnx.Embed]) -> nnx.Embed:
    return object.__new__(embed_class(original))
