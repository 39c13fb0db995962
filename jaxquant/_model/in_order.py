"""Quantizing a model's layers in the order in which they run, with methods that read data.

Only one stage's statistics exist at a time, and they are those of the inputs that the layers before
it give once they are quantized.
"""

import collections
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import jax
import numpy as np

from jaxquant._core import usage
from jaxquant._core.types import PyTree
from jaxquant._layer import weight_plan
from jaxquant._layer.weight_plan import Plan
from jaxquant._methods import statistics
from jaxquant._methods.layer import Solver
from jaxquant._model import apply_methods, collect_stats
from jaxquant._model.apply_methods import Job
from jaxquant._model.batches import Batches, Mask
from jaxquant._model.collect_stats import Wanted
from jaxquant._model.find_weights import Arrays, Function
from jaxquant._model.observers import Observed
from jaxquant._model.steps import Piece
from jaxquant._model.sweep import Programs, Sweep, layer_of
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.qtensor import QTensor
from jaxquant._ops.sharding import meshes

# A method that decides for a whole stack sees the layers still to come on this many batches.
_PREVIEWED = 4


class Fit:
    """Gives codes to the `wanted` weights whose methods read data, and adds those to `codes`.

    Args:
        tables: the weights that need not reach a product.
        codes: the other weights' codes.
        advance: is told how many more elements have codes.
    """

    def __init__(
        self,
        fn: Function,
        arrays: Arrays,
        plans: Mapping[str, Plan],
        wanted: Wanted,
        tables: Container[str],
        codes: dict[str, QTensor],
        advance: Callable[[int], object],
    ) -> None:
        self.fn, self.arrays, self.plans, self.wanted = fn, arrays, plans, wanted
        self.tables, self.codes, self.advance = tables, codes, advance
        self.programs: Programs = {}
        self.solvers: dict[str, Solver] = {}
        self.layers: dict[Piece, QTensor] = {}  # The codes of stacks that are not yet complete.
        self.preview: tuple[list[PyTree], Mask | None] = [], None

    def run(self, data: Iterable[PyTree], mask: Mask | None) -> dict[str, Observed | None]:
        """Read `data` once, and return each wanted weight's statistic, less any Gram matrix."""
        if any(self.plans[name].stack_of(self.arrays[name]) for name in self.wanted):
            data = Batches(data)
            self.preview = data.peek(_PREVIEWED), mask
        sweep = Sweep(self.fn, self.arrays, self.plans, self.wanted, self._values, self.programs)
        seen: dict[str, Observed | None] = {}
        pieces: dict[str, dict[Piece, Observed]] = collections.defaultdict(dict)
        for piece, found in sweep.run(data, mask):
            name, is_informed = piece.name, apply_methods.statistic_of(self.plans[piece.name])
            with usage.named(name):
                found = self._quantize(piece, found) if is_informed else found
                if found is None:
                    seen[name] = None
                    continue
                pieces[name][piece] = found
                if len(pieces[name]) == math.prod(self.arrays[name].shape[: len(piece.at)]):
                    seen[name] = self._join(pieces.pop(name))
        return {name: seen[name] for name in self.wanted}

    def _quantize(self, piece: Piece, found: Observed | None) -> Observed | None:
        """Give the piece its codes, and return the part of its statistic that is still needed."""
        name, plan = piece.name, self.plans[piece.name]
        if found is None and name in self.tables:
            self.codes[name] = apply_methods.quantize(Job(self.arrays[name], plan), self.advance)
            return None
        if found is None or not piece.at:  # Data may miss some of a stack's layers.
            found = _require_reached(found, plan)
        job = self._job(piece, found)
        _require_usable(job, found)
        if piece.at:
            if name not in self.solvers:
                self.solvers[name] = apply_methods.solver_for(
                    plan, lambda: itertools.chain([job], self._previewed(piece))
                )
            job = job._replace(solver=self.solvers[name])
        self.layers[piece] = apply_methods.quantize(job, self.advance)
        assert job.inputs is not None
        return found._replace(value=job.inputs._replace(gram=None))

    def _job(self, piece: Piece, found: Observed) -> Job:
        weight = layer_of(self.arrays[piece.name], piece.at)
        inputs = statistics.completed(found.value, found.tokens)
        return Job(weight, self.plans[piece.name], inputs, found.along or ())

    def _previewed(self, known: Piece) -> Iterator[Job]:
        """Make a job for each other piece of a stack, from the float model on the first batches."""
        wanted = {known.name: self.wanted[known.name]}
        sweep = Sweep(self.fn, self.arrays, self.plans, wanted, lambda _: None, self.programs)
        for piece, found in sweep.run(*self.preview):
            if piece != known and found is not None:
                yield self._job(piece, found)

    def _join(self, pieces: Mapping[Piece, Observed]) -> Observed:
        """Stack the statistics of all of a weight's pieces, and also any codes that they have."""
        order = sorted(pieces)
        name, at = order[0]
        stack = self.arrays[name].shape[: len(at)]
        found = apply_methods.stacked([pieces[p]._replace(along=None) for p in order], stack)
        if order[0] in self.layers:
            _require_reached(found, self.plans[name])
            q = apply_methods.stacked([self.layers.pop(piece) for piece in order], stack)
            self.codes[name] = weight_plan.placed(q, meshes.placement(self.arrays[name]))
        return found._replace(along=pieces[order[0]].along)

    def _values(self, piece: Piece) -> jax.Array | None:
        """Dequantize the piece, if it has codes, to an array that lies where the float one does."""
        name, at = piece
        if name in self.codes:
            q = layer_of(self.codes[name], at)
        elif (q := self.layers.get(piece)) is None:
            return None
        values, sharding = dequantize(q, implementation="xla"), meshes.placement(self.arrays[name])
        if sharding is None:
            return values
        return jax.device_put(values, sharding.update(spec=jax.P(*sharding.spec[len(at) :])))


def _require_reached(found: Observed | None, plan: Plan) -> Observed:
    consequence = f"method={plan.recipe.method!r} knows nothing of its input"
    rule = 'with method="search" or "hqq", and without static=True'
    return collect_stats.require_reached(found, consequence, rule)


def _require_usable(job: Job, found: Observed) -> None:
    method = f"method={job.plan.recipe.method!r}"
    if job.inputs is not None and not np.isfinite(job.inputs.energy).all():
        raise ValueError(
            f"the squares of its inputs overflow float32, and {method} sums them. Check the "
            'scale of data, or give it a rule with method="search" or "rtn".'
        )
    if found.along is None and job.plan.recipe.static:
        raise ValueError(
            f"its products sum over different axes, and {method} observes only one, which "
            'static=True cannot do with. Give it a rule without static, or with method="rtn".'
        )
