"""Applying each recipe's method to a model's weights, one layer at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jaxquant._core import checks, formats, usage
from jaxquant._core.types import Axes, Shape
from jaxquant._layer import weight_plan
from jaxquant._layer.weight_plan import Learned, Plan
from jaxquant._methods import awq, statistics
from jaxquant._methods.layer import Layer, Solver
from jaxquant._methods.registry import METHODS
from jaxquant._methods.statistics import InputStatistic, InputStats
from jaxquant._ops.qtensor import QTensor
from jaxquant._ops.sharding import meshes

type FloatWeight = jax.Array | jax.ShapeDtypeStruct

_TIMING = {"delay": 2, "mininterval": 0.5}


class Job(NamedTuple):
    """A weight to quantize, or a stack of them. `inputs` and `transform_axes` are `Layer`'s.

    The arrays of `inputs` start with the stacked and the batch axes. It is None for a method that
    needs no data, and for a table that no product uses. A `solver` is given if the job is only a
    part of a stack, for all of which it was chosen.
    """

    weight: FloatWeight
    plan: Plan
    inputs: InputStats | None = None
    transform_axes: Axes = ()
    solver: Solver | None = None


def statistic_of(plan: Plan) -> InputStatistic | None:
    """Return the statistic that the plan's method needs, or None if it needs no data."""
    method = METHODS.get(plan.recipe.method)
    statistic = None if method is None else method.statistic
    if statistic is statistics.gram and plan.recipe.static:
        return statistics.with_extremes
    has_wide_codes = formats.lookup(plan.recipe.weights).bits >= 8
    if statistic is statistics.gram and (plan.recipe.activations or has_wide_codes):
        return statistics.gram_of_ordinary
    return statistic


def progress(description: str, **options: Any) -> tqdm:
    """Make a bar that appears once the work has taken two seconds. TQDM_DISABLE=1 hides it."""
    return tqdm(desc=description, smoothing=0.05, leave=False, **_TIMING, **options)


def progress_of(jobs: Iterable[Job]) -> tqdm:
    """Make the bar whose `update` these jobs are to be quantized with."""
    total = sum(math.prod(job.weight.shape) for job in jobs if _has_method(job))
    return progress("quantizing", total=total, unit=" weights", unit_scale=True)


def quantize_all(jobs: Mapping[str, Job], advance: Callable[[int], object]) -> dict[str, QTensor]:
    codes = {}
    # The largest layers need the most room to work in, and so come first.
    for name in sorted(jobs, key=lambda name: -math.prod(jobs[name].plan.shape)):
        with usage.named(name):
            codes[name] = quantize(jobs[name], advance)
    return codes


def solver_for(plan: Plan, jobs: Callable[[], Iterable[Job]]) -> Solver:
    """Choose one solver for the parts of a stack. `jobs` runs only as far as the method reads."""
    has_x64 = jax.config.jax_enable_x64

    def layers() -> Iterator[Layer]:
        rest = iter(jobs())
        while True:
            with jax.enable_x64(has_x64):  # Making a job may run the model.
                job = next(rest, None)
            if job is None:
                return
            yield from _layers(job)

    with _default_numerics():
        return METHODS[plan.recipe.method].solver_for(layers)


def _has_method(job: Job) -> bool:
    return job.plan.recipe.method != "rtn" and math.prod(job.weight.shape) > 0


def quantize(job: Job, advance: Callable[[int], object]) -> QTensor:
    """The job's codes. `advance` is told the size of each layer that a method has finished."""
    if not _has_method(job):
        return weight_plan.quantize_weight(job.weight, job.plan, Learned())
    stack, sharding = job.plan.stack_of(job.weight), meshes.placement(job.weight)
    if isinstance(job.weight, jax.ShapeDtypeStruct):
        q = jax.eval_shape(lambda w: quantize(job._replace(weight=w), advance), job.weight)
        return weight_plan.placed(q, sharding)
    weight = checks.as_float_array("the weight", job.weight)
    if isinstance(weight, jax.core.Tracer) and any((own := jax.typeof(weight).sharding).spec):
        # A loop over layers cannot cut an explicitly sharded axis.
        in_layers = jax.P(*[None] * len(stack), *own.spec[len(stack) :])
        sharding, weight = own, jax.reshard(weight, own.update(spec=in_layers))
    job = job._replace(weight=weight)
    method = METHODS[job.plan.recipe.method]
    if stack and isinstance(job.weight, jax.core.Tracer):  # Unrolled, a stack would compile slowly.
        q = lax.map(lambda one: quantize(job._replace(weight=one), advance), job.weight)
        return weight_plan.placed(q, sharding)
    if method.statistic is not None and job.inputs is None:
        solver: Solver = awq.quantize  # With no inputs to scale, AWQ only searches for a range.
    else:
        solver = job.solver or solver_for(job.plan, lambda: [job])
    results = []
    for layer in _layers(job):
        with _default_numerics():
            q = jax.block_until_ready(solver(layer))
        results.append(q.astype(job.weight.dtype))
        advance(layer.weight.size)
    q = stacked(results, stack)
    return weight_plan.placed(weight_plan.checked(q, weight, job.plan), sharding)


def stacked[T](layers: Sequence[T], stack: Shape) -> T:
    """Join pytrees, of which there is one for each index of `stack`, along new leading axes."""
    if not stack:
        return layers[0]
    return jax.tree.map(lambda *each: jnp.stack(each).reshape(stack + each[0].shape), *layers)


@contextlib.contextmanager
def _default_numerics() -> Iterator[None]:
    """The methods compute in float32 and broadcast freely, whatever the model's own code wants."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _layers(job: Job) -> Iterator[Layer]:
    plan, recipe = job.plan, job.plan.recipe
    batch, _, length = plan.axes.sizes(plan.shape)
    settings = plan.scheme, plan.axes, plan.stored_last, recipe.activations, recipe.static
    for index in np.ndindex(job.plan.stack_of(job.weight)):
        weight, inputs = _pick((job.weight, job.inputs), index)
        if sharding := meshes.placement(weight):  # Its many small steps would wait for each other.
            weight, inputs = jax.device_put((weight, inputs), sharding.update(spec=jax.P()))
        if inputs is None:
            ones = np.ones((batch, length), np.float32)
            inputs = InputStats(ones, ones, -ones, ones)
        yield Layer(weight, inputs, *settings, job.transform_axes)


@jax.jit
def _pick(
    arrays: tuple[jax.Array, InputStats | None], index: tuple[int, ...]
) -> tuple[jax.Array, InputStats | None]:
    """Take one layer's weight and statistics from a stack, and merge the latter's batch axes."""
    mesh = meshes.mesh_of(arrays)

    def pick(array: jax.Array) -> jax.Array:
        if not any(jax.typeof(array).sharding.spec):
            return array[index]
        if not index:
            return jax.reshard(array, jax.NamedSharding(mesh, jax.P()))
        # A scalar index would become a slice, which cannot cut a sharded axis.
        places = tuple(jnp.reshape(place, 1) for place in index)
        return array.at[places].get(out_sharding=jax.NamedSharding(mesh, jax.P()))[0]

    weight, inputs = jax.tree.map(lambda array: pick(array).astype(jnp.float32), arrays)
    if inputs is not None:
        rank = inputs.tokens.ndim
        inputs = jax.tree.map(lambda array: array.reshape(-1, *array.shape[rank:]), inputs)
    return weight, inputs


def most_bytes(weight: FloatWeight, plan: Plan) -> int:
    """Count the quantized weight's bytes, with an input transform if the method may add one."""
    like = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    method = METHODS.get(plan.recipe.method)
    if method is not None and method.statistic is not None:
        plan = dataclasses.replace(plan, recipe=dataclasses.replace(plan.recipe, method="rtn"))
    outputs = plan.axes.sizes(plan.shape)[1]
    transform = 4 * like.size // max(outputs, 1) if method and method.scales_inputs else 0
    return quantize(Job(like, plan), lambda _: None).nbytes + transform
