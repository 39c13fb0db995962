"""Weights of 8-bit or 4-bit floats, which several tools store alike under different names."""

import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks
from jaxquant._core.blocks import Block
from jaxquant._core.scheme import Scheme
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop._building import Builder, unpack_fields
from jaxquant.interop._hf.activations import FloatInputs, Inputs
from jaxquant.interop._hf.sharded_files import FLOATS, Shards, StoredWeight

FP8 = ("float8_e4m3fn", "float8_e5m2")
POWERS_OF_TWO = ("uint8", "float8_e8m0fnu")


def stored_weight(
    shards: Shards,
    name: str,
    *,
    bits: int,
    block: Block,
    scale: str,
    scale_dtypes: tuple[str, ...] = FLOATS,
    codes: str | None = None,
    factor: str | None = None,
    divisor: str | None = None,
    inputs: Inputs | FloatInputs | None = None,
) -> StoredWeight:
    """Claim the weight `name`, a matrix or a stack of them, whose scales multiply its codes.

    Args:
        bits: 8, or 4 for two codes in a byte, of which the first is in the low bits.
        block: the block of one matrix.
        scale: the tensor with an entry for each block. It may have further axes of length 1.
        scale_dtypes: what `scale` may have. A byte is a power of two.
        codes: the tensor of codes, if that is not `name`. It may have an axis for each block.
        factor, divisor: a tensor with one number, which multiplies or divides every scale.
    """
    codes = codes or name
    shards.expect(codes, FP8 if bits == 8 else ("uint8",))
    stored = shards.describe(codes)
    if not 2 <= stored.ndim <= (3 if bits == 8 else 4) or not stored.size:
        raise shards.error(codes, f"has shape {stored.shape}, which is no matrix or stack of them")
    rows = stored.shape[: min(stored.ndim - 1, 2)]
    shape = *rows, stored.size * 8 // bits // int(np.prod(rows))
    grid = blocks.grid(shape, blocks.per_axis(block, shape))
    found = shards.describe(scale).shape
    is_alike = [n for n in found if n != 1] == [n for n in grid if n != 1]
    shards.expect(scale, scale_dtypes, found if is_alike else grid)
    if top := factor or divisor:
        shards.expect(top, ("float32",), (), (1,))

    def build(builder: Builder) -> QTensor:
        data = shards.read(codes).view(np.uint8).reshape(-1, shape[-1] * bits // 8)
        scales, number = shards.read(scale).reshape(grid), None
        if top:
            number = shards.read(top).reshape((1,) * len(shape))
            with np.errstate(divide="ignore"):
                number = 1 / number if divisor else number
        return builder.quantized(
            Scheme(stored.dtype.name if bits == 8 else "float4_e2m1fn", block),
            shape,
            builder.model_dtype,
            lambda rows: [data[rows] if bits == 8 else unpack_fields(data[rows], 4, shape[-1])],
            scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales,
            None,
            number,
        )

    return StoredWeight(name, codes, build, inputs)
