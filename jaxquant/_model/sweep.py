"""Taking all batches through a model one stage at a time, while its weights are being quantized.

Each stage runs twice on a batch. The first run sums the statistics of its inputs. The caller then
quantizes its weights, and the second run gives the next stage the inputs that those codes produce.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core.types import AnyArray, Axes, PyTree
from jaxquant._layer.weight_plan import Plan
from jaxquant._model import collect_stats, stages
from jaxquant._model.batches import Mask
from jaxquant._model.collect_stats import Leaves, Observation, Unpack, Wanted
from jaxquant._model.find_weights import Arrays, Function
from jaxquant._model.observers import Observed, StatisticLayout, narrow
from jaxquant._model.shelf import Kept, Shelf
from jaxquant._model.stages import Stage
from jaxquant._model.steps import Given, Piece, Slot
from jaxquant._tracing.views import ByIdentity

_IN_FLIGHT = 4  # This many batches' outputs travel to the host while the device works on the next.

type Programs = dict[Hashable, PyTree]  # What was compiled for each kind of stage.
type _Group = tuple[Piece, ...]  # The pieces of a group multiply the same inputs.


@jax.jit
def _picked(tree: PyTree, at: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda array: array[at], tree)


def layer_of(tree: PyTree, at: tuple[int, ...]) -> PyTree:
    """Index the leading axes of every array, with one compilation for all indices."""
    if isinstance(tree, np.ndarray) or not at:
        return tree[at] if at else tree
    return _picked(tree, at)


@dataclasses.dataclass
class _Route:
    """The stages for batches of one shape, each with its observation and that one's groups."""

    batch: list[Slot]
    stages: list[Stage]
    observations: list[tuple[Observation, list[_Group]]]


@dataclasses.dataclass
class _Waiting:
    """A batch between two stages."""

    route: _Route
    carried: dict[Slot, Kept]
    counted: AnyArray | None

    def fetch(self, slot: Slot, at_hand: Mapping[Slot, jax.Array] | None = None) -> PyTree:
        return at_hand[slot] if at_hand and slot in at_hand else self.carried[slot]()


class _Values:
    """The model's arrays as they are now, each of which is made once for all batches."""

    def __init__(self, quantized: Callable[[Piece], jax.Array | None]) -> None:
        self.quantized = quantized
        self.made: dict[Hashable, jax.Array] = {}

    def for_stage(self, stage: Stage, carried: Callable[[Slot], PyTree]) -> Leaves:
        return [*map(self._value, stage.givens), *map(carried, stage.inputs)]

    def _value(self, given: Given) -> PyTree:
        if given.piece is None and not given.at:
            return given.array
        key = given.piece or (ByIdentity(given.array), given.at)
        if key not in self.made:
            values = given.piece and self.quantized(given.piece)
            self.made[key] = (
                jnp.asarray(layer_of(given.array, given.at)) if values is None else values
            )
        return self.made[key]


class Sweep:
    """One pass over data, which gathers the statistics of the `wanted` weights.

    Args:
        plans: the plan of every weight that is being quantized.
        quantized: gives the values of a piece's codes, or None while it has none.
        programs: a cache that sweeps of one model may share.
    """

    def __init__(
        self,
        fn: Function,
        arrays: Arrays,
        plans: Mapping[str, Plan],
        wanted: Wanted,
        quantized: Callable[[Piece], jax.Array | None],
        programs: Programs,
    ) -> None:
        self.fn, self.arrays, self.wanted = fn, arrays, wanted
        self.quantized, self.programs = quantized, programs
        self.stacks = {name: len(plan.stack_of(arrays[name])) for name, plan in plans.items()}
        self.totals: dict[_Group, Observed] = {}
        self.along: dict[str, Axes | None] = {}
        # For each weight, the last stage that multiplies by each of its pieces.
        self.lasts: dict[str, dict[tuple[int, ...], int]] = collections.defaultdict(dict)

    def run(
        self, data: Iterable[PyTree], mask: Mask | None
    ) -> Iterator[tuple[Piece, Observed | None]]:
        """Yield each piece with its statistic, as soon as that is complete. Data is read once.

        The pieces of a weight are equally deep in its stack. None is the statistic of a weight
        that no product reaches.
        """
        with Shelf() as shelf:
            waiting = self._read(data, mask, shelf)
            yield from ((Piece(name), None) for name in self.wanted if name not in self.lasts)
            due, ends = self._schedule()
            for number in range(max(due, default=-1) + 1):
                if number:
                    waiting = [each for each in waiting if len(each.route.stages) > number]
                    self._advance(waiting, number, shelf)
                for piece in due[number]:
                    yield piece, self._statistic(piece)
                self.totals = {
                    group: total
                    for group, total in self.totals.items()
                    if any(ends[piece] > number for piece in group)
                }

    def _read(self, data: Iterable[PyTree], mask: Mask | None, shelf: Shelf) -> list[_Waiting]:
        """Observe the first stage, and keep each batch for the stages that follow."""

        def build(unpack: Unpack) -> tuple[Unpack, dict[Hashable, _Route]]:
            return unpack, {}

        waiting, values = [], _Values(self.quantized)
        for (unpack, routes), leaves in collect_stats.with_programs({}, data, build, mask):
            signature = tuple(map(jax.typeof, leaves))
            if signature not in routes:
                routes[signature] = self._route(unpack, leaves)
            route, counted = routes[signature], unpack(leaves)[2]
            live, first = dict(zip(route.batch, leaves, strict=True)), route.stages[0]
            self._observe(route, 0, values.for_stage(first, live.__getitem__), counted)
            if len(route.stages) > 1:
                needed = {*first.inputs, *first.kept}
                carried = {slot: shelf.keep(live[slot]) for slot in live if slot in needed}
                waiting.append(_Waiting(route, carried, counted))
            # Without waiting, every batch could be in flight, and in memory, at once.
            jax.block_until_ready(list(self.totals.values()))
        return waiting

    def _advance(self, waiting: list[_Waiting], number: int, shelf: Shelf) -> None:
        """Take each batch through the stage before `number`, and observe stage `number`."""
        values = _Values(self.quantized)
        leaving: collections.deque[tuple[_Waiting, dict[Slot, jax.Array]]] = collections.deque()

        def shelve(batch: _Waiting, new: dict[Slot, jax.Array]) -> None:
            batch.carried |= {slot: shelf.keep(array) for slot, array in new.items()}

        for batch in waiting:
            done, stage = batch.route.stages[number - 1 : number + 1]
            if done.keys not in self.programs:
                self.programs[done.keys] = jax.jit(done.run)
            results = self.programs[done.keys](values.for_stage(done, batch.fetch))
            new = dict(zip(done.outputs, results, strict=True))
            jax.copy_to_host_async(results)
            arguments = values.for_stage(stage, functools.partial(batch.fetch, at_hand=new))
            self._observe(batch.route, number, arguments, batch.counted)
            batch.carried = {s: kept for s, kept in batch.carried.items() if s in done.kept}
            leaving.append((batch, new))
            if len(leaving) > _IN_FLIGHT:
                shelve(*leaving.popleft())
            if not new:  # Waiting for outputs is what else keeps the batches from piling up.
                jax.block_until_ready(list(self.totals.values()))
        while leaving:
            shelve(*leaving.popleft())

    def _observe(
        self, route: _Route, number: int, arguments: Leaves, counted: AnyArray | None
    ) -> None:
        observation, groups = route.observations[number]
        if groups:
            totals = [self.totals.pop(group, None) for group in groups]
            self.totals.update(
                zip(groups, observation.add(totals, (arguments, counted)), strict=True)
            )

    def _route(self, unpack: Unpack, leaves: Leaves) -> _Route:
        batch, every = stages.trace(self.fn, self.arrays, unpack, leaves, self.stacks, self.wanted)
        observations = []
        for number, stage in enumerate(every):
            # A program names each weight by its place among the arguments.
            pieces = {
                str(at): slot.piece
                for at, slot in enumerate(stage.givens)
                if slot.piece is not None and slot.piece.name in self.wanted
            }
            observation = self._observation(
                stage, {k: self.wanted[p.name] for k, p in pieces.items()}
            )
            groups = [tuple(map(pieces.__getitem__, group)) for group in observation.groups]
            observations.append((observation, groups))
            for place, axes in observation.along.items():
                narrow(self.along, pieces[place].name, axes)
            for name, at in itertools.chain(*groups):
                self.lasts[name][at] = max(self.lasts[name].get(at, 0), number)
        return _Route(batch, every, observations)

    def _observation(self, stage: Stage, wanted: Wanted) -> Observation:
        key = stage.keys[0], frozenset(wanted.items())
        if key not in self.programs:

            def unpack(inputs: tuple[Leaves, jax.Array | None]) -> tuple[Arrays, None, PyTree]:
                return {str(at): array for at, array in enumerate(inputs[0])}, None, inputs[1]

            def run(arguments: Arrays, _: None) -> None:
                stage.run([arguments[str(at)] for at in range(len(arguments))])

            likes = [slot.like for slot in (*stage.givens, *stage.inputs)]
            self.programs[key] = Observation(run, wanted, unpack, (likes, None))
        return self.programs[key]

    def _schedule(self) -> tuple[dict[int, list[Piece]], dict[Piece, int]]:
        """List the pieces that each stage completes. Also say until when each total is needed."""
        due, ends = collections.defaultdict(list), dict[Piece, int]()
        for name, lasts in self.lasts.items():
            for at in np.ndindex(self.arrays[name].shape[: max(map(len, lasts))]):
                observed = [at[:depth] for depth in range(len(at) + 1) if at[:depth] in lasts]
                number = max(lasts[each] for each in observed or lasts)
                due[number].append(Piece(name, at))
                for piece in (Piece(name, each) for each in observed):
                    ends[piece] = max(ends.get(piece, 0), number)
        return due, ends

    def _statistic(self, piece: Piece) -> Observed:
        """Merge the totals of the piece, and its share of those of the stacks that it is in."""
        array = self.arrays[piece.name]
        like: PyTree = jax.ShapeDtypeStruct(array.shape[len(piece.at) :], array.dtype)
        layout = StatisticLayout(*self.wanted[piece.name], like)
        totals = [
            layer_of(total, piece.at[len(at) :])
            for group, total in self.totals.items()
            for name, at in group
            if name == piece.name and piece.at[: len(at)] == at
        ]
        total = functools.reduce(layout.merge, totals) if totals else layout.zeros()
        return total._replace(along=self.along[piece.name])
