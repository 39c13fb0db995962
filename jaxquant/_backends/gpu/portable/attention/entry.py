"""Which calls the attention kernel takes, and its launch."""

import functools
import math
from typing import cast

import jax
import jax.numpy as jnp

from jaxquant._backends.attention import Attention, AttentionKernel, Window
from jaxquant._backends.gpu import device
from jaxquant._backends.gpu.portable import emulation, ptx
from jaxquant._backends.gpu.portable import entry as products
from jaxquant._backends.gpu.portable.attention import merging, planning
from jaxquant._backends.gpu.portable.attention.block import Block
from jaxquant._backends.gpu.portable.thread import ADDRESSABLE
from jaxquant._backends.kernel import FLOAT_ACTIVATIONS
from jaxquant._tensor.parts import Parts, Stored, effective_scale
from jaxquant._tensor.writing import block_sizes

_MOST_QUERIES = 8
_DEPTHS = 64, 128, 256
_GROUPS = 32, 64, 128, 256


def _suits(call: Attention) -> bool:
    queries = call.query.shape[1]
    is_decoding = isinstance(queries, int) and queries <= _MOST_QUERIES
    return is_decoding and call.bias is None and call.mask is None


def _why_not(call: Attention) -> str | None:
    _, queries, _, depth = call.query.shape
    if call.bias is not None or call.mask is not None:
        return "the attention kernel takes lengths and windows, but no bias or mask"
    if queries > _MOST_QUERIES:
        return f"the attention kernel takes at most {_MOST_QUERIES} queries a sequence"
    if depth not in _DEPTHS:
        return f"the attention kernel takes heads of 64, 128 or 256, not {depth}"
    if any(reach is not None and reach < 0 for reach in call.window[:2]):
        return "the attention kernel takes no negative window"
    if 4 * call.query.size >= ADDRESSABLE or math.prod(call.key.shape[1:]) >= ADDRESSABLE:
        return "the queries, or one sequence's keys, are too many for the kernel's 32-bit addresses"
    return _why_not_cache("keys", call.key, call) or _why_not_cache("values", call.value, call)


def _why_not_cache(name: str, parts: Stored, call: Attention) -> str | None:
    if not isinstance(parts, Parts):
        return f"the {name} are not quantized"
    fmt = parts.layout.format
    if reason := KERNEL.why_not_format(fmt):
        return reason
    if parts.minor != (3,) or block_sizes(parts.shape, parts.block)[-1] not in _GROUPS:
        return (
            f"the {name} have blocks of {parts.block}, and the attention kernel needs a scale for "
            "each head of each token, or for each 32, 64 or 128 of its elements"
        )
    if parts.offset is not None and parts.offset.dtype != fmt.code_dtype:
        return f"the offsets of the {name} are not codes"
    if fmt.kind == "codebook" and call.query.dtype != jnp.bfloat16:
        return "the attention kernel takes a codebook only with bfloat16 queries"
    return None


def problem_of(call: Attention) -> planning.Problem:
    batch, queries, heads, depth = call.query.shape
    _, capacity, key_heads, _ = call.key.shape
    cache = cast(tuple[Parts, Parts], (call.key, call.value))
    keys, values = (
        planning.Codes(parts.layout.format, block_sizes(parts.shape, parts.block)[-1])
        for parts in cache
    )
    # A window that reaches past both ends hides nothing, and its size need not fit in a register.
    before, after = (n if n is None or n < capacity + queries else None for n in call.window[:2])
    return planning.Problem(
        batch=batch,
        queries=queries,
        heads=heads,
        key_heads=key_heads,
        capacity=capacity,
        depth=depth,
        keys=keys,
        values=values,
        dtype=call.query.dtype,
        scale=call.scale,
        window=Window(before, after, call.window.at_end),
        rotation=call.rotation,
        card=device.target(),
    )


def _arrays(parts: Parts) -> list[jax.Array]:
    scale = parts.scale
    if parts.tensor_scale is not None:
        scale = effective_scale(scale, parts.tensor_scale)
    return [array for array in (parts.packed, scale, parts.offset) if array is not None]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def launch(
    problem: planning.Problem, plan: planning.Plan, interpret: bool, call: Attention
) -> jax.Array:
    rows = problem.batch * problem.queries * problem.heads
    results = [jax.ShapeDtypeStruct(call.query.shape, problem.dtype)]
    if plan.split > 1:
        widths = problem.depth, 2
        results = [jax.ShapeDtypeStruct((plan.split, rows, n), jnp.float32) for n in widths]
    keys, values, layer = call.stack or (call.key, call.value, None)
    arrays = (_arrays(cast(Parts, parts)) for parts in (keys, values))
    found = (emulation if interpret else ptx).launch(
        lambda *buffers: Block(problem, plan, *buffers).start(),
        "attention",
        results,
        plan.blocks(problem),
        plan.warps,
        plan.shared_bytes(problem),
    )(call.query, *arrays, layer, call.query_lengths, call.key_lengths)
    if plan.split == 1:
        return found[0]
    return merging.merge(problem.dtype, interpret, *found).reshape(call.query.shape)


def _attend(call: Attention, interpret: bool) -> jax.Array:
    problem = problem_of(call)
    return launch(problem, planning.plan(problem), interpret, call)


KERNEL = AttentionKernel(
    name="portable attention kernel",
    generations=products.KERNEL.generations,
    formats=(
        *("int4", "uint4", "nf4", "float4_e2m1fn"),
        *("int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    ),
    activations=FLOAT_ACTIVATIONS,
    rules=(
        f"1 to {_MOST_QUERIES} queries a sequence, with no bias or mask; heads of 64, 128 or 256, "
        "whole or in groups of 32, 64 or 128; offsets that are codes; nf4 with bfloat16 alone"
    ),
    suits=_suits,
    why_not=_why_not,
    attend=_attend,
)
