"""Empty keys and values for attention, in the schemes that keep a model's quality."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant._core.formats import FormatName
from jaxquant._core.scheme import Scheme, as_scheme, format_of
from jaxquant._core.types import OutSharding
from jaxquant._ops.empty import zeros
from jaxquant._ops.qtensor import QTensor
from jaxquant._tensor.input_transform import InputTransform


def kv_cache(
    shape: Sequence[int],
    scheme: Scheme | FormatName = "int8",
    dtype: DTypeLike = jnp.float32,
    *,
    out_sharding: OutSharding = None,
) -> tuple[QTensor, QTensor]:
    """Keys and values of zeros, to be filled token by token and read by `dot_product_attention`.

    Real keys have a few huge channels, which would leave the others few codes. So the keys are
    held in a Hadamard basis, which writing, attention and `dequantize` all take into account.

    Args:
        shape: (batch, capacity, key heads, depth), perhaps with further axes in front.
        scheme: A format's name, "fp8" or a Scheme. Unless it names blocks, each head of each token
            has a scale. A name of integers under 8 bits also gives each an offset.
        dtype: The dtype that the tensors dequantize to.
        out_sharding: A NamedSharding for `shape`, or a spec on the mesh that is set.

    Returns:
        The keys and the values, as two QTensors of `shape`.

    >>> keys, values = jq.kv_cache((2, 1024, 8, 128), "int4", jnp.bfloat16)
    >>> values.scheme, keys.input_transform.rotation
    (Scheme('int4', (None,), symmetric=False), 128)
    """
    scheme = cache_scheme(scheme)
    values = zeros(shape, scheme, dtype, out_sharding=out_sharding)
    if values.ndim < 3:
        raise ValueError(f"A cache needs the axes (capacity, key heads, depth), got {shape}.")
    depth = values.shape[-1]
    basis = InputTransform(-1, rotation=depth & -depth) if depth and depth % 2 == 0 else None
    return zeros(shape, scheme, dtype, input_transform=basis, out_sharding=out_sharding), values


def cache_scheme(given: Scheme | FormatName) -> Scheme:
    """The scheme that `kv_cache` uses. It raises for one whose tokens cannot be written singly."""
    scheme = as_scheme("float8_e4m3fn" if isinstance(given, str) and given == "fp8" else given)
    fmt = format_of(scheme)
    if scheme.block is None:
        has_offsets = not isinstance(given, Scheme) and fmt.kind == "integer" and fmt.bits < 8
        symmetric = scheme.symmetric and not has_offsets
        return dataclasses.replace(scheme, block=(None,), symmetric=symmetric)
    if any(size != 1 for size in scheme.block[:-2]):
        raise ValueError(
            f"A cache is written a token at a time, and the blocks {scheme.block} would let "
            "tokens share a scale. Use (None,) for a scale for each head, or groups such as (32,)."
        )
    return scheme
