"""Which products Hopper's weight-only kernel takes, and how it plans them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends import batching
from jaxquant._backends.gpu import device, weight_only
from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable import codes, one_token
from jaxquant._backends.gpu.portable import entry as portable
from jaxquant._backends.gpu.sm90.weight_only import launch, planning
from jaxquant._backends.gpu.sm90.weight_only.block import Config
from jaxquant._backends.kernel import Product, ProductKernel
from jaxquant._core.types import PyTree
from jaxquant._tensor.packed_rows import Rows

# With fewer weights than this, one token's product is so short that a kernel's start counts.
_SHORT = 2**27
_MOST_TOKENS_ON_LEVELS = 32


def _why_not(product: Product) -> str | None:
    along_rows = weight_only.why_not_along_rows(product)
    return along_rows or decoding.why_not(product.weight, product.axes.right)


def problem_of(m: int, x_dtype: np.dtype, rows: Rows, dtype: np.dtype) -> planning.Problem:
    return planning.Problem(
        m=m,
        n=rows.packed.shape[-2],
        k=rows.length,
        bits=rows.format.bits,
        group=rows.group,
        float16=x_dtype != jnp.bfloat16,
        wide_offsets=decoding.has_wide_offsets(rows.format, rows.offset),
        out_bytes=max(dtype.itemsize, x_dtype.itemsize),
        card=device.target(),
    )


def prefers_levels(tokens: int, rows: Rows) -> bool:
    """Whether the portable kernel, which reads two levels, beats multiplying those out first.

    Minimums would become float32 offsets, on which this kernel is the slower for any tokens.
    """
    is_few = tokens <= _MOST_TOKENS_ON_LEVELS
    return codes.super_group_of(rows) is not None and (is_few or rows.offset is not None)


def multiply(
    groups_first: bool,
    dtype: np.dtype,
    interpret: bool,
    x: jax.Array | Rows,
    weight: weight_only.Weight,
    experts: jax.Array | None = None,
    plan: planning.Plan | None = None,
) -> jax.Array:
    """Multiply two matrices. With `experts`, each tile of `plan` names one weight of a stack."""
    rows, factor = weight
    if experts is None and one_token.takes(x, rows):
        return one_token.multiply(dtype, interpret, x, rows, factor)
    if experts is None and prefers_levels(len(x.packed if isinstance(x, Rows) else x), rows):
        return portable.multiply(groups_first, dtype, interpret, x, weight)
    x, token_scale = weight_only.in_16_bits(x)
    if token_scale is not None:
        y = multiply(groups_first, np.dtype(np.float32), interpret, x, weight, experts, plan)
        return (y * token_scale).astype(dtype)
    problem = problem_of(len(x), x.dtype, rows, dtype)
    is_bound_by_start = problem.m == 1 and problem.bits == 4 and problem.n * problem.k < _SHORT
    is_bound_by_start = is_bound_by_start and not portable.pads_parameters(rows, groups_first)
    is_portable_faster = is_bound_by_start or planning.leaves_cores_idle(problem)
    if experts is None and portable.takes_integers(rows) and is_portable_faster:
        # The portable kernel's blocks are smaller, and so start sooner and spread more evenly.
        return portable.multiply(groups_first, dtype, interpret, x, weight)
    arrays = x, rows.packed, decoding.parameters(rows, groups_first), factor
    single = plan or planning.plan(problem)
    # Under vmap, all entries share the multiprocessors, and their teams would share semaphores.
    mapped = plan or planning.plan(dataclasses.replace(problem, alone=False))

    def follow(plan: planning.Plan, *arrays: PyTree) -> jax.Array:
        config = Config(problem, plan, rows.format, groups_first, dtype, interpret)
        return launch.multiply(config, *arrays)

    if single == mapped:
        return follow(single, *arrays, experts)
    launches = (functools.partial(follow, each) for each in (single, mapped))
    return batching.unless_mapped(*launches)(*arrays, experts)


KERNEL = ProductKernel(
    name="weight-only kernel",
    generations=(9,),
    formats=decoding.FORMATS,
    codebook_sizes=decoding.CODEBOOK_SIZES,
    activations=weight_only.ACTIVATIONS,
    rules=f"packed along K, which is {decoding.RULES}",
    suits=weight_only.suits,
    why_not=_why_not,
    multiply=functools.partial(weight_only.multiply, multiply),
)
