"""`ragged_dot` on the weight-only kernel: each tile of rows is multiplied by its own expert."""

import dataclasses

import jax
import numpy as np

from jaxquant._backends.gpu import weight_only
from jaxquant._backends.gpu.portable import entry as portable
from jaxquant._backends.gpu.sm90.weight_only import entry, planning
from jaxquant._backends.kernel import EXPERT_AXES, RaggedKernel, TileProduct
from jaxquant._tensor.parts import Parts


def _plan(x_dtype: np.dtype, weight: Parts, height: int, busy: int, dtype: np.dtype) -> TileProduct:
    """The busy tiles are planned as one product with that many times the outputs."""
    rows, _ = jax.eval_shape(lambda parts: weight_only.weight_of(parts, EXPERT_AXES.right), weight)
    if entry.prefers_levels(height, rows):
        return portable.RAGGED_KERNEL.plan(x_dtype, weight, height, busy, dtype)
    problem = entry.problem_of(height, x_dtype, rows, dtype)
    problem = dataclasses.replace(problem, n=busy * problem.n, alone=False)
    plan = planning.plan(problem)
    return weight_only.ExpertTiles(entry.multiply, plan, plan.tokens, dtype)


KERNEL = RaggedKernel.like(entry.KERNEL, "ragged weight-only kernel", _plan)
