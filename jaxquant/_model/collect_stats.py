"""Gathering statistics of the inputs that weights are multiplied by, over a stream of batches."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import usage, warn
from jaxquant._core.types import Axes, PyTree
from jaxquant._layer import activation_range
from jaxquant._layer.activation_range import Range
from jaxquant._layer.weight_plan import Plan
from jaxquant._model import find_weights
from jaxquant._model.batches import Batches, Mask, counted_tokens, with_progress
from jaxquant._model.find_weights import Arrays, Function
from jaxquant._model.observers import (
    Observed,
    Observer,
    Sharing,
    Statistic,
    StatisticLayout,
    narrow,
)
from jaxquant._tracing import calls, replay

type Leaves = list[jax.Array]
type Unpack = Callable[[Leaves], tuple[Arrays, PyTree, jax.Array | None]]
type Wanted = Mapping[str, tuple[Plan, Statistic]]

_PROGRAMS = 4  # This many programs are kept for batches that differ in more than their arrays.
_RECOMPILED = (
    "The model is compiled again for each batch, because the batches differ in values that are no "
    "JAX or NumPy arrays, such as texts, Python numbers or objects that are no pytrees. Give each "
    "batch as an array, or a dict or tuple of arrays."
)


def with_programs[T](
    arrays: Arrays, data: Iterable[PyTree], build: Callable[[Unpack], T], mask: Mask | None = None
) -> Iterator[tuple[T, Leaves]]:
    """Yield the program `build(unpack)` for each batch, and the leaves to call it with.

    `unpack(leaves)` gives `arrays`, the batch and its `counted_tokens`. It closes over the values
    that are no arrays, because as static arguments they would stay in JAX's caches.
    """

    @functools.lru_cache(_PROGRAMS)
    def program(rest: calls.Skeleton) -> T:
        if program.cache_info().misses == _PROGRAMS + 1:
            warn.warn(_RECOMPILED, warn.SpeedWarning)
        return build(lambda leaves: calls.Packed(leaves, rest).tree())

    for batch in with_progress(data):
        packed = calls.Packed.of((dict(arrays), batch, counted_tokens(batch, mask)))
        yield program(packed.rest), packed.arrays


class Observation:
    """`fn(arrays, batch)` for inputs of one shape, compiled to add to the wanted statistics.

    `unpack(inputs)` gives the arrays, the batch and its `counted_tokens`. `like` is such inputs.

    Attributes:
        groups: the weights that products reach. Those of a group multiply the same inputs.
        along: each weight's `Observed.along`.
    """

    def __init__(
        self,
        fn: Function,
        wanted: Wanted,
        unpack: Callable[[PyTree], tuple[Arrays, PyTree, jax.Array | None]],
        like: PyTree,
    ) -> None:
        arrays = unpack(like)[0]
        layouts = {name: StatisticLayout(*wanted[name], arrays[name]) for name in wanted}

        def replayed(engine: replay.Replay, inputs: PyTree) -> None:
            find_weights.run(engine, find_weights.without_result(fn), *unpack(inputs)[:2], wanted)

        sharing = Sharing(layouts)
        jax.eval_shape(functools.partial(replayed, sharing), like)
        self.groups, self.along = sharing.groups(), sharing.along
        self._leaders = leaders = {group[0]: layouts[group[0]] for group in self.groups}

        @functools.partial(jax.jit, donate_argnums=0)
        def step(totals: list[Observed], inputs: PyTree) -> list[Observed]:
            engine = Observer(layouts, dict(zip(leaders, totals, strict=True)), unpack(inputs)[2])
            replayed(engine, inputs)
            return [engine.state[name] for name in leaders]

        self._step = step

    def add(self, totals: Sequence[Observed | None], inputs: PyTree) -> list[Observed]:
        """Add a batch to each group's total, which is used up. None starts a total."""
        pairs = zip(totals, self._leaders.values(), strict=True)
        return self._step([total or layout.zeros() for total, layout in pairs], inputs)


def observe(
    fn: Function, arrays: Arrays, wanted: Wanted, data: Iterable[PyTree], mask: Mask | None = None
) -> dict[str, Observed | None]:
    """Run `fn(arrays, batch)` on `data`, and return the statistic of each wanted weight.

    That is None for a weight that no product reaches. Weights that multiply the same input share
    one value.
    """
    layouts = {name: StatisticLayout(*wanted[name], arrays[name]) for name in wanted}

    def build(unpack: Unpack) -> tuple[Unpack, dict[Hashable, Observation]]:
        return unpack, {}

    totals: dict[tuple[str, ...], Observed] = {}
    along: dict[str, Axes | None] = {}
    for (unpack, known), leaves in with_programs(arrays, data, build, mask):
        signature = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in known:
            known[signature] = Observation(fn, wanted, unpack, leaves)
            for name, axes in known[signature].along.items():
                narrow(along, name, axes)
        groups = known[signature].groups
        after = known[signature].add([totals.pop(group, None) for group in groups], leaves)
        # Without waiting, every batch could be in flight, and in memory, at once.
        totals.update(zip(groups, jax.block_until_ready(after), strict=True))

    results: dict[str, Observed | None] = dict.fromkeys(wanted)
    for group, total in totals.items():
        for name in group:
            earlier = results[name]
            results[name] = total if earlier is None else layouts[name].merge(earlier, total)
    return {name: found and found._replace(along=along[name]) for name, found in results.items()}


def summed_variously(
    fn: Function, arrays: Arrays, wanted: Wanted, batch: PyTree, names: Iterable[str]
) -> list[str]:
    """Find the weights among `names` whose products do not all sum over the same axes."""
    inputs, chosen = calls.Packed.of((dict(arrays), batch, None)), {n: wanted[n] for n in names}
    along = Observation(fn, chosen, calls.Packed.tree, inputs).along
    return [name for name, axes in along.items() if axes is None]


def empty_ranges(
    fn: Function, arrays: Arrays, wanted: Wanted, data: Iterable[PyTree]
) -> dict[str, Range]:
    """Make empty ranges for abstract weights, in the shapes that `data` would give real ones."""

    def counts(packed: calls.Packed) -> dict[str, PyTree]:
        traced, batch = packed.tree()
        return {n: seen.tokens for n, seen in observe(fn, traced, wanted, [batch]).items() if seen}

    shapes = jax.eval_shape(counts, calls.Packed.of((dict(arrays), Batches(data).first)))
    return {name: activation_range.empty((), count.shape) for name, count in shapes.items()}


def _extremes(x: jax.Array) -> jax.Array:
    low, high, _ = activation_range.of_batch(x)
    return jnp.stack([-low, high])


EXTREMES = Statistic(_extremes, jnp.maximum, by_column=False)


def require_reached(observed: Observed | None, consequence: str, rule: str) -> Observed:
    """Raise unless finite inputs reached the weight. `rule` describes one that needs none."""
    if observed is None or not (observed.tokens + observed.skipped).any():
        raise ValueError(
            f"data never reached its layer, so {consequence}. Pass data, a forward= and a mask= "
            f"that let tokens reach it, or give it a rule {rule}."
        )
    if ((observed.skipped > 0) & (observed.tokens == 0)).any():
        raise ValueError(
            "no finite input reached its layer, or one of its stack. Check data for NaN and Inf."
        )
    return observed


def as_range(name: str, observed: Observed | None) -> Range:
    """Make the static range of each stacked layer. One that saw only zeros takes the widest."""
    with usage.named(name):
        reached = require_reached(observed, "its input has no static scale", "without static=True")
    ends = np.asarray(reached.value)
    ends = np.where(ends.any(-1, keepdims=True), ends, ends.reshape(-1, 2).max(0))
    low, high = jnp.array(-ends[..., 0]), jnp.array(ends[..., 1])
    return Range(low, high, jnp.ones(low.shape, jnp.float32))
