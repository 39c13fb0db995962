"""Flax's attention layer, with quantized projections and a quantized cache."""

import copy
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxquant._core import checks
from jaxquant._core.formats import FormatName
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import PyTree, Shape
from jaxquant._layer.globs import Rules
from jaxquant._ops import kernel_choice
from jaxquant._ops.attention import dot_product_attention
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.kv_cache import cache_scheme, kv_cache
from jaxquant._ops.qtensor import QTensor
from jaxquant._ops.updates import dynamic_update_slice
from jaxquant.nnx._models import quantizing


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, prepared by `recipe` as `prepare` would, with a quantized cache.

    `cache` is a format's name or a Scheme, as `jq.kv_cache` takes it. With None for both, this is
    the float layer. The other arguments are Flax's.

    With a quantized cache, a call under `decode=True` may bring several tokens, such as a prompt.
    Each sees the cache up to itself. Dropout, `sow_weights` and an `attention_fn` of your own get
    the cache dequantized. A call that overfills the cache raises, or under jit gives NaN.

    >>> layer = jq.nnx.MultiHeadAttention(2, 128, cache="int8", decode=True, rngs=nnx.Rngs(0))
    >>> layer.init_cache((1, 256, 128))
    >>> layer(jnp.ones((1, 5, 128))).shape, layer.cache_index[...].item()
    ((1, 5, 128), 5)
    """

    def __init__(
        self,
        *args: Any,
        recipe: Rules | None = None,
        cache: Scheme | FormatName | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.cache_scheme = None if cache is None else cache_scheme(cache)
        if recipe is not None:
            quantizing.install(self, recipe)

    def init_cache(self, input_shape: Shape, dtype: DTypeLike = jnp.float32) -> None:  # type: ignore[override]
        """Make an empty cache for inputs of `input_shape`, which is (*batch, capacity, features).

        >>> layer = jq.nnx.MultiHeadAttention(2, 128, cache="int4", rngs=nnx.Rngs(0))
        >>> layer.init_cache((1, 256, 128))
        >>> layer.cached_value.get_value().nbytes
        18944
        """
        if self.cache_scheme is None:
            return super().init_cache(input_shape, dtype)
        shape = *input_shape[:-1], self.num_kv_heads, self.head_dim
        empty: Any = kv_cache(shape, self.cache_scheme, dtype)
        self.cached_key, self.cached_value = map(nnx.Cache, empty)
        self.cache_index = nnx.Cache(jnp.zeros((), jnp.int32))

    def __call__(self, *args: Any, decode: bool | None = None, **kwargs: Any) -> jax.Array:
        if self.cache_scheme is None or not (self.decode if decode is None else decode):
            return super().__call__(*args, decode=decode, **kwargs)
        # Flax's own call does all but the cache, in a copy that shares this layer's variables.
        uncached = copy.copy(self)
        uncached.attention_fn = self._attend_to_cache
        y = nnx.MultiHeadAttention.__call__(uncached, *args, decode=False, **kwargs)
        index, keys = cast(Any, (self.cache_index, self.cached_key))
        return jnp.where(index[...] <= keys.get_value().shape[-3], y, jnp.nan)

    def _attend_to_cache(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: PyTree, **options: Any
    ) -> jax.Array:
        keys, values, length = self._append(key, value)
        (*batch, capacity, _, _), tokens = keys.shape, query.shape[-3]
        drops = options["dropout_rate"] and not options["deterministic"]
        if drops or options["module"] or self.attention_fn is not nnx.dot_product_attention:
            is_filled = jnp.arange(capacity) <= jnp.arange(-tokens, 0)[:, None] + length
            is_filled = jnp.broadcast_to(is_filled, (*batch, 1, tokens, capacity))
            path = kernel_choice.lenient()
            key, value = (dequantize(q, query.dtype, implementation=path) for q in (keys, values))
            options |= {"is_causal": False, "module": options["module"] and self}
            mask = nnx.combine_masks(mask, is_filled)
            return self.attention_fn(query, key, value, mask=mask, **options)

        if mask is not None:
            mask = jnp.broadcast_to(mask.astype(bool), (*batch, self.num_heads, tokens, capacity))
        operands: Any = [
            None if each is None else each.reshape(-1, *each.shape[-3:])
            for each in (query, keys, values, None, mask)
        ]
        lengths = jnp.full(len(operands[0]), length)
        y = dot_product_attention(
            *operands, key_value_seq_lengths=lengths, is_causal=True, align="end"
        )
        return y.reshape(query.shape)

    def _append(self, key: jax.Array, value: jax.Array) -> tuple[QTensor, QTensor, jax.Array]:
        """Write new tokens. Return all keys, all values, and how many tokens they hold."""
        variables: Any = self.cached_key, self.cached_value
        if self.cache_index is None or not isinstance(variables[0].get_value(), QTensor):
            raise ValueError("The quantized cache does not exist yet. Call init_cache first.")
        shape, index = variables[0].get_value().shape, self.cache_index[...]
        held = int(index) if checks.is_concrete(index) else 0
        if key.shape[:-3] != shape[:-3] or held + key.shape[-3] > shape[-3]:
            raise ValueError(
                f"Keys of shape {key.shape} do not fit into what is left of a cache of shape "
                f"{shape}. Call init_cache with the inputs' batch axes, and room for all tokens."
            )
        start: Any = [0] * (key.ndim - 3) + [index, 0, 0]
        for variable, new in zip(variables, (key, value), strict=True):
            variable.set_value(dynamic_update_slice(variable.get_value(), new, start))
        self.cache_index[...] = length = index + key.shape[-3]
        return variables[0].get_value(), variables[1].get_value(), length
