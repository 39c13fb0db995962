"""Several products of a few tokens in one launch, which reads each weight where it lies."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.gpu import weight_only
from jaxquant._backends.gpu.mosaic import decoding
from jaxquant._backends.gpu.portable import codes, entry, integer_product, launches, planning
from jaxquant._backends.gpu.portable import product as program
from jaxquant._backends.gpu.portable.thread import Thread
from jaxquant._backends.kernel import Product
from jaxquant._core.types import PyTree
from jaxquant._tensor.packed_rows import rows_of

# With more tokens, a product takes long enough that its launch does not count.
MOST_TOKENS = planning.MOST_COLUMNS
# On a weight larger than this, with more columns of sums than that, Hopper's own kernels gain more
# than a launch costs.
_SMALL_WEIGHT, _FEW_COLUMNS = 2**24, 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Member:
    """One of the products, as `product.Block` takes it."""

    block: type[program.Block] = dataclasses.field(metadata={"static": True})
    problem: planning.Problem = dataclasses.field(metadata={"static": True})
    arrays: tuple[PyTree, ...]


def _member(product: Product) -> _Member:
    axes, groups_first = product.axes, decoding.groups_come_first(product.axes.right)

    def matrix(stack: PyTree) -> PyTree:
        return jax.tree.map(operator.itemgetter(0), stack)

    rows, factor = matrix(weight_only.weight_of(product.weight, axes.right))
    block = program.Block
    token_scale: jax.Array | None
    if integer_product.takes(product):
        tokens, block = matrix(rows_of(product.x, axes.left)), integer_product.Block
        x, [token_scale] = tokens.packed, codes.parameters_of(tokens, groups_first=False)
    else:
        x, token_scale = weight_only.in_16_bits(matrix(weight_only.activations_of(product)))
    parameters = codes.parameters_of(entry.in_powers_of_two(rows), groups_first)
    problem = entry.problem_of(len(x), x.dtype, rows, groups_first)
    if problem.group:
        parameters = list(map(program.in_whole_words, parameters))
    return _Member(block, problem, (x, rows.packed, parameters, factor, token_scale, None))


def kind_of(product: Product, has_faster: bool) -> Hashable:
    """What products must have in common to share a launch, or None if this one cannot share it.

    The portable weight-only kernel must be able to take the product. `has_faster` says that a
    kernel for this very card takes it too.
    """
    batch, tokens, _ = product.axes.left.sizes(product.x.shape)
    if batch != 1 or tokens > MOST_TOKENS:
        return None
    member = jax.eval_shape(
        lambda x, weight: _member(dataclasses.replace(product, x=x, weight=weight)),
        product.x,
        product.weight,
    )
    problem = member.problem
    is_wide = problem.m * problem.groups_in_step > _FEW_COLUMNS or problem.scales_weights
    if has_faster and is_wide and problem.n * problem.k > _SMALL_WEIGHT:
        return None
    return member.block, dataclasses.replace(problem, n=0)


def multiply(products: Sequence[Product], interpret: bool) -> list[jax.Array]:
    """The results of products that are of one kind."""
    members = list(map(_member, products))
    whole = dataclasses.replace(members[0].problem, n=sum(each.problem.n for each in members))
    plan = planning.plan(whole)

    def task(member: _Member, product: Product) -> launches.Task:
        problem = member.problem
        dtype = product.dtype if plan.split == 1 else np.dtype(jnp.float32)

        def run(thread: Thread, *buffers: PyTree) -> None:
            member.block(problem, plan, dtype, thread, *buffers).start()

        result = jax.ShapeDtypeStruct((plan.split, problem.m, problem.n), dtype)
        return launches.Task(run, member.arrays, result, math.prod(plan.grid(problem)))

    tasks, size = list(map(task, members, products)), plan.shared_bytes(whole)
    results = launches.side_by_side(tasks, "siblings", interpret, plan.warps, size)
    sums = (functools.reduce(operator.add, list(parts)) for parts in results)
    return [
        product.axes.unflatten(y.astype(product.dtype), product.x.shape, product.weight.shape)
        for product, y in zip(products, sums, strict=True)
    ]
