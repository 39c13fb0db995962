"""Running a float function on quantized weights: it is traced on stand-ins, and then replayed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.tree_util import KeyPath, PyTreeDef

from jaxquant._backends.gpu import device
from jaxquant._core import checks, exact, usage, warn
from jaxquant._core.types import PyTree
from jaxquant._layer import layer_products
from jaxquant._layer.recipe import Recipe
from jaxquant._layer.weight_plan import Learned, Master
from jaxquant._ops import kernel_choice, siblings
from jaxquant._ops.dequantization import dequantize
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import weight_leaves
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight, Weight, main_part
from jaxquant._tensor.base import is_written
from jaxquant._tracing import calls, merging, replay
from jaxquant._tracing.gathers import Gather
from jaxquant._tracing.sites import Site
from jaxquant._tracing.views import Value, View

TO_ROUND = "jaxquant master"  # The `checkpoint_name` of a kernel that its own layer quantizes.
_LARGEST_HEAD = 256


def fuse[R](fn: Callable[..., R], *, strict: bool = False) -> Callable[..., R]:
    """Let `fn` take QTensors, and trees from `quantize_params`, wherever it took arrays.

    Each product with such a weight runs on its codes, and a lookup dequantizes only its rows. Any
    other use dequantizes the weight, or raises if that would leave a product's input unquantized
    against its recipe. `jq.explain` lists what happens to each.

    On a GPU, the products of a few tokens that share an input run in one launch. Under `jax.jit`
    that goes for a model from `jq.nnx.quantize_model` too. Quantized caches stay QTensors.

    As under `jax.jit`, `fn` is traced once for each shape of its arrays. Other arguments stay
    Python values, and each new one is a new trace.

    Args:
        fn: any function. It may be a method, a partial or a model that holds the weights itself.
        strict: raise instead of dequantizing a weight.

    Returns:
        A function with the arguments and results of `fn`.

    >>> def model(params, x):
    ...     return jnp.einsum("btd,fd->btf", x, params["w"])
    >>> params = {"w": jq.quantize(jnp.full((8, 64), 7.0), jq.Scheme("int4", (32,)))}
    >>> jq.fuse(model, strict=True)(params, jnp.ones((1, 2, 64)))[0, 0, 0].item()
    448.0
    """
    if not callable(fn):
        raise TypeError(f"fuse takes a function, got {type(fn).__name__}. Use jq.fuse(fn)(params).")

    # A Linen module with a list cannot be hashed, and as an argument would be traced on each call.
    held = jax.tree.leaves(calls.as_call(fn, (), {}), _is_state)
    callee = fn if any(map(_is_state, held)) else lambda *args, **kwargs: fn(*args, **kwargs)

    @calls.jit
    def fused(call: calls.Call, method: calls.Function | None, places: tuple[int, ...]) -> PyTree:
        paths, leaves, tree = _flatten(call)

        def with_stand_ins(places: Sequence[int]) -> PyTree:
            names = calls.names([paths[at] for at in places])

            def in_float(floats: Mapping[str, jax.Array]) -> PyTree:
                stand_ins = dict(zip(places, map(floats.get, names), strict=True))
                new = dict(enumerate(leaves)) | stand_ins
                copy = calls.copy_of(jax.tree.unflatten(tree, new.values()))
                return calls.with_updates(copy, lambda: calls.invoke(copy, method))

            weights = {name: leaves[at] for name, at in zip(names, places, strict=True)}
            return _merged(lambda: evaluate(trace(in_float, weights), weights, strict=strict))()

        sure = [at for at in places if not _may_be_cache(leaves[at])]
        if len(sure) < len(places):
            with contextlib.suppress(TypeError, AttributeError):  # `fn` needs arrays for those.
                return with_stand_ins(sure)
        return with_stand_ins(places)

    def wrapper(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call, method = calls.as_call(callee, args, kwargs)
        leaves = _flatten(call)[1]
        places = tuple(
            at
            for at, leaf in enumerate(leaves)
            if weight_leaves.is_weight(leaf) and not is_written(leaf)
        )
        if places:
            result, updates = fused(call, method, places)
        elif merged := _merged_on_codes(call, method, leaves):
            result, updates = merged()
        else:
            return fn(*args, **kwargs)
        calls.update(call, updates)
        return result

    return functools.update_wrapper(wrapper, fn, updated=())


def _merged[R](fn: Callable[[], R]) -> Callable[[], R]:
    """Trace `fn`, and return a twin in which operations that can do so share their launches."""
    with siblings.offering():
        jaxpr, result_of = calls.trace(lambda _: fn(), ())
    return lambda: result_of(core.jaxpr_as_fun(merging.merged(jaxpr))())


def _merged_on_codes(
    call: calls.Call, method: calls.Function | None, leaves: Sequence[PyTree]
) -> Callable[[], PyTree] | None:
    """`_merged` for a call that takes its codes itself, or None where it has to run as it is.

    That is so outside of a transformation, and for whatever a traced copy cannot do in the model's
    place, such as gaining an attribute. An error of the function's own comes again when it runs.
    """
    has_codes = any(_takes_codes(leaf) or is_written(leaf) for leaf in leaves)
    if not has_codes or all(map(checks.is_concrete, jax.tree.leaves(call))):
        return None
    is_intact = []

    def on_copy() -> PyTree:
        copy = calls.copy_of(call)
        before = calls.outline(copy)
        found = calls.with_updates(copy, lambda: calls.invoke(copy, method))
        is_intact.append(calls.outline(copy) == before)
        return found

    try:
        merged = _merged(on_copy)
    except Exception:
        return None
    return merged if all(is_intact) else None


def _may_be_cache(weight: Weight) -> bool:
    """Whether a tensor has the form of keys or values, as one that was loaded from a file may."""
    if type(weight) is not QTensor or weight.ndim < 4:
        return False
    return weight._layout.minor == (-1,) and weight.shape[-1] <= _LARGEST_HEAD


def _is_state(node: object) -> bool:
    return weight_leaves.is_weight(node) or weight_leaves.is_variable(node)


def _takes_codes(node: PyTree) -> bool:
    """Whether `node` is the variable of a `jq.nnx` layer, which reads the codes itself."""
    if weight_leaves.is_variable(node, "Cache"):
        return isinstance(node.get_raw_value(), QTensor)
    return weight_leaves.is_variable(node) and node.has_metadata("quantized_from")


def _flatten(call: calls.Call) -> tuple[list[KeyPath], list[PyTree], PyTreeDef]:
    """Flatten `call`, but leave closed the variables of `jq.nnx` layers, which take codes."""

    def is_leaf(node: PyTree) -> bool:
        return weight_leaves.is_weight(node) or _takes_codes(node)

    pairs, tree = weight_leaves.flatten(call, is_leaf)
    return [path for path, _ in pairs], [leaf for _, leaf in pairs], tree


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function's jaxpr on float stand-ins, and what makes its result from the jaxpr's outputs."""

    jaxpr: core.Jaxpr
    stand_ins: list[jax.ShapeDtypeStruct]
    result_of: Callable[[Sequence[PyTree]], PyTree]


def trace(fn: Callable[[dict[str, jax.Array]], PyTree], weights: Mapping[str, Weight]) -> Traced:
    """Trace `fn(floats)`, with a float stand-in under the name of each of `weights`."""
    names = list(weights)
    types = [_stand_in(name, weights[name]) for name in names]
    jaxpr, result_of = calls.trace(lambda floats: fn(dict(zip(names, floats, strict=True))), types)
    return Traced(jaxpr, types, result_of)


def evaluate(
    traced: Traced,
    weights: Mapping[str, Weight],
    *,
    strict: bool = False,
    tables: Collection[str] = (),
) -> PyTree:
    """Run the traced function on `weights`. One that it returns unchanged comes back as it is.

    `tables` names the weights of which a slice may be added to a product's input.
    """
    _refuse_inner_gradient(traced.jaxpr, weights)
    views = [_view(name, weight) for name, weight in weights.items()]
    fuser = _Fuser(weights, strict, tables)
    whole = {id(view): weights[view.name] for view in views}
    results = [
        whole[id(value)] if id(value) in whole else fuser.leave(value, "the function returns it")
        for value in fuser.run(traced.jaxpr, views)
    ]
    return traced.result_of(results)


def _stand_in(name: str, weight: Weight) -> jax.ShapeDtypeStruct:
    held = main_part(weight)
    stored = jax.typeof(held.packed if isinstance(held, QTensor) else held)
    spec = stored.sharding.spec
    with usage.named(name):
        if isinstance(held, QTensor):
            order = held._layout.order(held.ndim)
            spec = jax.P(*(spec[order.index(axis)] for axis in range(held.ndim)))
        return jax.ShapeDtypeStruct(
            weight.shape,
            weight.dtype,
            sharding=None if stored.sharding.mesh.empty else stored.sharding.update(spec=spec),
            manual_axis_type=stored.manual_axis_type,
        )


def _refuse_inner_gradient(jaxpr: core.Jaxpr, weights: Mapping[str, Weight]) -> None:
    """Refuse a traced backward pass, which would round cotangents as inputs and skip scales."""
    name = next((name for name, leaf in weights.items() if not isinstance(leaf, QTensor)), None)
    inner = (inner for equation in jaxpr.eqns for inner in replay.equations(equation))
    if name is not None and any("transpose(" in str(e.source_info.name_stack) for e in inner):
        raise ValueError(
            f"{name}: its recipe has gradients of its own, and the function takes those of the "
            "float model. Fuse first, and differentiate that: jax.grad(jq.fuse(loss))."
        )


def _view(name: str, weight: Weight) -> View:
    if isinstance(weight, QTensor):
        return View(name, weight, weight.dtype)
    if isinstance(weight, ServedWeight):
        return View(name, weight.codes, weight.dtype, companions=weight.inputs)
    with usage.named(name), usage.under(weight.recipe):
        plan = weight.plan
        if weight.recipe.gradients is not None:
            codes = Master(weight.array, weight.dtype, plan, weight.learned).codes()
            return View(name, codes, weight.dtype, weight.array, weight.inputs)
        usage.record_prepared(weight.array, plan.scheme)
        wide = exact.working_dtype(weight.dtype)  # The view is cast once, where it is used.
        return View(name, rounded(weight, wide), weight.dtype, companions=weight.inputs)


def rounded(weight: PreparedWeight, dtype: np.dtype) -> jax.Array:
    """Return the fake-quantized values that a prepared weight computes with."""
    plan = weight.plan

    def one_layer(array: jax.Array, learned: Learned) -> jax.Array:
        return Master(array, dtype, plan, learned).astype(dtype)

    for _ in plan.stack_of(weight.array):
        one_layer = jax.vmap(one_layer)
    return one_layer(weight.array, weight.learned)


class _Fuser(replay.Replay):
    def __init__(
        self, weights: Mapping[str, Weight], strict: bool, tables: Collection[str]
    ) -> None:
        super().__init__()
        self.recipes = {name: getattr(weight, "recipe", None) for name, weight in weights.items()}
        self.strict, self.tables = strict, tables

    def step(self, equation: core.JaxprEqn, operands: list[Value]) -> PyTree:
        if equation.params.get("name") == TO_ROUND and isinstance(operands[0], View):
            raise ValueError(
                f"{operands[0].name}: its jq.linen layer takes codes itself, and under fuse would "
                "round their values again. Call it without fuse, or build it with recipe=None."
            )
        return super().step(equation, operands)

    def product(self, site: Site) -> jax.Array:
        view, recipe = site.view, self.recipes[site.view.name]
        weight = view.value.astype(view.dtype)
        if view.master is not None:
            weight = layer_products.Coded(view.master, weight)
        with usage.named(view.name), usage.under(recipe):
            return site.in_layer(recipe, view.companions, weight).astype(site.dtype)

    def lookup(self, view: View, gather: Gather) -> jax.Array:
        if view.master is not None:
            return gather.rows(View(view.name, self.as_array(view, None), view.dtype))
        with usage.named(view.name), usage.under(self.recipes[view.name]):
            if isinstance(view.value, QTensor):
                usage.record(view.value, "lookup", usage.LOOKUP)
            with usage.muted():
                return gather.rows(view)

    def as_array(self, view: View, reason: str | None) -> jax.Array:
        q = view.value
        if reason is not None and self.strict:
            raise ValueError(
                f"{view.name} would be dequantized, because {reason}. Keep it float with the rule "
                f"{view.name!r}: None, or allow this with strict=False."
            )
        if not isinstance(q, QTensor):
            return q.astype(view.dtype)
        if reason is not None and device.has_kernels() and not usage.is_recording():
            warn.warn_of_speed(
                (q.scheme, q.shape, reason),
                f"{view.name} is dequantized on each call, which is slower than a kernel, because "
                f"{reason}. jq.explain lists every weight's path.",
            )
        with usage.named(view.name), usage.under(self.recipes[view.name]):
            usage.record(q, *(("dequantize", reason) if reason else ("lookup", usage.LOOKUP)))
            with usage.muted():
                values = dequantize(q, view.dtype, implementation=kernel_choice.lenient())
        if view.master is None:
            return values
        return values + (view.master - lax.stop_gradient(view.master)).astype(view.dtype)

    def is_guarded(self, view: View) -> bool:
        return is_guarded(view, self.recipes[view.name], self.tables)


def is_guarded(view: View, recipe: Recipe | None, tables: Collection[str]) -> bool:
    """Whether a product with an array that is computed from `view` would go against the recipe."""
    is_rows = view.name in tables and any(pick != "scan" for pick in view.picks)
    return recipe is not None and recipe.activations is not None and not is_rows
