"""The replays that add each product's input to its weight's statistic."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxquant._core.types import AnyArray, Axes, PyTree, Shape
from jaxquant._layer.weight_plan import Plan
from jaxquant._model import find_weights
from jaxquant._tracing import replay
from jaxquant._tracing.sites import Convolution, RaggedDot, Site
from jaxquant._tracing.views import ByIdentity, Value

# An input as (batch, tokens, K), each token's expert if it is ragged, and each batch's entries.
type _Rows = tuple[jax.Array, jax.Array | None, jax.Array]


@dataclasses.dataclass(frozen=True)
class Statistic:
    """What to keep of a weight's inputs.

    Attributes:
        of: computes a pytree from one layer's float32 input of shape (tokens, K). Rows of zeros
            must not count.
        merge: joins two such pytrees, element by element. Zeros must change nothing.
        by_column: False says that `of` ignores which column a value is in. It then sees every
            input, also that of a product which uses the weight transposed.
        takes_total: whether `of` gets the value so far as its second argument.
    """

    of: Callable[..., PyTree]
    merge: Callable[[PyTree, PyTree], PyTree]
    by_column: bool = True
    takes_total: bool = False


class Observed(NamedTuple):
    """One weight's statistic, in arrays that start with the weight's stacked and batch axes.

    `tokens` counts the rows in `value`, and `skipped` the inputs that were left out as not finite.
    `along` has the contracted axes of one layer along which every product can take an input
    transform. It is None if a product sums over other axes, and so was not observed.
    """

    value: PyTree
    tokens: jax.Array
    skipped: jax.Array
    along: Axes | None = None


class StatisticLayout:
    """The axes of a weight that have a statistic each (`entries`), and that are its `columns`."""

    def __init__(self, plan: Plan, statistic: Statistic, array: AnyArray) -> None:
        stack = len(plan.stack_of(array))
        self.statistic, self.shape, self.stack = statistic, array.shape, stack
        self.entries: Axes = (*range(stack), *(stack + axis for axis in plan.axes.batch))
        self.columns: Axes = tuple(stack + axis for axis in plan.axes.contracted)

    def sizes(self, axes: Axes) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def zeros(self) -> Observed:
        rows = jax.ShapeDtypeStruct((1, math.prod(self.sizes(self.columns))), jnp.float32)
        count = jnp.zeros((), jnp.float32)  # Convolutions soon see 2**31 patches.
        one = Observed(jax.eval_shape(self.statistic.of, rows), count, count)
        return jax.tree.map(lambda a: jnp.zeros(self.sizes(self.entries) + a.shape, a.dtype), one)

    def merge(self, a: Observed, b: Observed) -> Observed:
        value = self.statistic.merge(a.value, b.value)
        return Observed(value, a.tokens + b.tokens, a.skipped + b.skipped)

    def fits(self, site: Site) -> bool:
        """Whether the product sums over the weight's own columns, or need not."""
        view, axes = site.view, site.axes
        summed = set(find_weights.varying(view, axes.contracted))
        others = set(find_weights.varying(view, axes.batch + axes.free))
        if not self.statistic.by_column:
            return not summed & set(self.entries)
        return summed <= set(self.columns) and not others & set(self.columns)

    def transformable(self, site: Site) -> Axes | None:
        """Find what this product alone allows for `Observed.along`."""
        if not self.fits(site):
            return None
        # Whole axes may come in any order, as they do in an einsum. Merged ones may not.
        summed = sorted(site.axes.contracted, key=lambda a: find_weights.varying(site.view, (a,)))
        axes = self.columns if self.reads_in_order(site, summed) else ()
        if axes and isinstance(site, Convolution):
            whole = site.equation.params["feature_group_count"] == 1
            axes = find_weights.varying(site.view, site.axes.contracted[:1]) if whole else ()
        return tuple(axis - self.stack for axis in axes)

    def reads_in_order(self, site: Site, summed: Sequence[int]) -> bool:
        """Whether the product's axes `summed` run through all the weight's columns in order."""
        order = [site.axes.order.index(a) for a in (*site.axes.batch, *site.axes.free, *summed)]
        columns = self.flat_index(site, self.columns).transpose(order).reshape(-1)
        expected = np.arange(math.prod(self.sizes(self.columns)))
        return isinstance(columns, np.ndarray) and np.array_equal(columns, expected)

    def flat_index(self, site: Site, axes: Axes) -> AnyArray:
        """Give each element of the view its flat index among the weight's `axes`.

        The result's axes are the product's batch, output and summed axes, in that order.
        """
        index = np.zeros((1,) * len(site.view.shape), np.int32)
        for axis in axes:
            index = index * self.shape[axis] + site.view.companions[axis]
        return index.transpose(site.axes.order)


class _InputFinder(replay.Replay):
    """Calls `take` for each product whose input is new to its weight."""

    enters_custom_rules = True

    def __init__(self, layouts: Mapping[str, StatisticLayout], state: PyTree = None) -> None:
        super().__init__(state)
        self.layouts = layouts
        self.origins: dict[ByIdentity, Hashable] = {}
        self.seen: dict[str, dict[Hashable, None]] = collections.defaultdict(dict)

    def take(self, site: Site, layout: StatisticLayout) -> None:
        pass

    def other(self, equation: core.JaxprEqn, operands: Sequence[Value]) -> PyTree:
        """Note where a cast or a reshape came from, since each layer does its own on one input."""
        result = super().other(equation, operands)
        name = equation.primitive.name
        if name in ("convert_element_type", "reshape", "squeeze", "transpose", "pvary"):
            self.origins[ByIdentity(result)] = (
                name,
                repr(equation.params),
                self._origin(operands[0]),
            )
        return result

    def _origin(self, value: Value) -> Hashable:
        return self.origins.get(ByIdentity(value), ByIdentity(value))

    def product(self, site: Site) -> jax.Array:
        layout = self.layouts[site.view.name]
        if layout.fits(site):
            places = [layout.flat_index(site, axes) for axes in (layout.entries, layout.columns)]
            key = (
                self.scope,
                site.rows_key(),
                *(self._origin(o) for o in site.operands if o is not site.view),
                *(p.tobytes() if isinstance(p, np.ndarray) else site.view.picks for p in places),
            )
            if key not in self.seen[site.view.name]:
                self.seen[site.view.name][key] = None
                self.take(site, layout)
        return super().product(site)


def narrow(along: dict[str, Axes | None], name: str, axes: Axes | None) -> None:
    """Reduce a weight's `Observed.along` to what one more product allows, which is `axes`."""
    if (earlier := along.setdefault(name, axes)) != axes:
        along[name] = None if None in (earlier, axes) else ()


class Sharing(_InputFinder):
    """Finds the weights with the same inputs, and narrows `along` to what each product takes."""

    def __init__(self, layouts: Mapping[str, StatisticLayout]) -> None:
        super().__init__(layouts)
        self.along: dict[str, Axes | None] = {}

    def product(self, site: Site) -> jax.Array:
        narrow(self.along, site.view.name, self.layouts[site.view.name].transformable(site))
        return super().product(site)

    def groups(self) -> list[tuple[str, ...]]:
        """Group the weights that were reached, so that those of a group have equal statistics."""
        groups = collections.defaultdict(list)
        for name, keys in self.seen.items():
            layout = self.layouts[name]
            sizes = layout.sizes(layout.entries), math.prod(layout.sizes(layout.columns))
            groups[layout.statistic, sizes, frozenset(keys)].append(name)
        return [tuple(names) for names in groups.values()]


class Observer(_InputFinder):
    """Adds each input to its weight's total in `state`, without the tokens that do not count."""

    def __init__(
        self,
        layouts: Mapping[str, StatisticLayout],
        state: PyTree,
        counted: jax.Array | None = None,
    ) -> None:
        super().__init__(layouts, state)
        self.counted = counted

    def take(self, site: Site, layout: StatisticLayout) -> None:
        name = site.view.name
        if name not in self.state:
            return
        share: jax.Array | float = 1.0
        if self.counted is not None and site.has_token_axes(self.counted.shape):
            site, share = site.masked(self.counted), self.counted.mean(dtype=jnp.float32)
        rows, owners, ids = self._all_rows(site, layout)
        shape = layout.sizes(layout.entries)

        def add(total: Observed, at: int | jax.Array) -> tuple[Observed, None]:
            x, count = rows[at if owners is None else 0], jnp.float32(rows.shape[1])
            if owners is not None:
                x, count = jnp.where((owners == at)[:, None], x, 0), (owners == at).sum()
            finite = jnp.isfinite(x).all()
            index = jnp.unravel_index(ids[at], shape) if shape else None
            old = jax.tree.map(lambda array: array[index], total)
            earlier = jax.tree.map(lambda array: array[0], old.value)
            arguments = (earlier,) if layout.statistic.takes_total else ()
            value = layout.statistic.of(jnp.where(finite, x, 0).astype(jnp.float32), *arguments)
            taken = finite.astype(jnp.float32)
            new = Observed(value, taken * jnp.round(share * jnp.float32(count)), 1 - taken)
            if not shape:
                return layout.merge(total, new), None
            merged = layout.merge(old, jax.tree.map(lambda array: array[None], new))
            return jax.tree.map(lambda array, part: array.at[index].set(part), total, merged), None

        total = self.state[name]
        total = add(total, 0)[0] if len(ids) == 1 else lax.scan(add, total, jnp.arange(len(ids)))[0]
        self.state = self.state | {name: total}

    def _all_rows(self, site: Site, layout: StatisticLayout) -> _Rows:
        """Collect the product's input from every device, with columns in the weight's order."""
        site = site.replicated()
        rows = site.rows() if layout.statistic.by_column else site.elements()
        ids = layout.flat_index(site, layout.entries)
        owners = site.owners() if isinstance(site, RaggedDot) else None
        batch = tuple(site.view.shape[axis] for axis in site.axes.batch)
        if owners is None and ids.shape[: len(batch)] == (1,) * len(batch):
            rows, batch = rows.reshape(1, -1, rows.shape[-1]), (1,) * len(batch)
        ids = jnp.broadcast_to(ids, batch + ids.shape[len(batch) :]).reshape(math.prod(batch), -1)

        summed_axes = []
        if layout.statistic.by_column:
            if not layout.reads_in_order(site, site.axes.contracted):
                columns = layout.flat_index(site, layout.columns).reshape(-1)
                length = math.prod(layout.sizes(layout.columns))
                rows = jnp.zeros((*rows.shape[:2], length), rows.dtype).at[..., columns].set(rows)
            summed_axes = [axis for axis, cut in site.view.split if set(cut) & set(layout.columns)]
            rows = lax.psum(rows, tuple(summed_axes)) if summed_axes else rows
        for axis, checked in self.manual.items():
            varies = any(
                axis in jax.typeof(a).manual_axis_type.varying
                for a in jax.tree.leaves((rows, owners, ids))
            )
            if varies or not (checked or axis in summed_axes):
                rows, owners, ids = _gathered(rows, owners, ids, axis, checked)
        return rows, owners, ids


def _gathered(
    rows: jax.Array, owners: jax.Array | None, ids: jax.Array, axis: str, checked: bool
) -> _Rows:
    def gather(array: jax.Array, along: int = 0) -> jax.Array:
        if checked and axis not in jax.typeof(array).manual_axis_type.varying:
            array = lax.pcast(array, axis, to="varying")
        to = "invarying" if checked else "varying"
        return lax.all_gather(array, axis, axis=along, tiled=True, to=to)

    if owners is None:
        return gather(rows), None, gather(ids)
    owners = jnp.where(owners < len(ids), owners + len(ids) * lax.axis_index(axis), -1)
    return gather(rows, 1), gather(owners), gather(ids)
