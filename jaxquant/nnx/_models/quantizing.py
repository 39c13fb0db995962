"""Quantizing a whole model, at once or by way of training."""

import contextlib
from collections.abc import Iterable, Mapping

from flax import nnx

from jaxquant._core import path_names, usage
from jaxquant._core.types import PyTree
from jaxquant._layer import activation_range
from jaxquant._layer.activation_range import Range
from jaxquant._layer.globs import Rules
from jaxquant._layer.recipe import Recipe
from jaxquant._layer.weight_plan import Plan
from jaxquant._model import params, solve
from jaxquant._model.batches import Batches, Mask, require_mask
from jaxquant._model.find_weights import Role
from jaxquant._pytree import weight_states
from jaxquant._pytree.weight_states import PreparedWeight, ServedWeight
from jaxquant._tracing.calls import Forward
from jaxquant.nnx._fusing import watchers
from jaxquant.nnx._graph import copying
from jaxquant.nnx._layers import hooks, kinds
from jaxquant.nnx._layers.ranges import FakeQuantize
from jaxquant.nnx._models import observing, selection
from jaxquant.nnx._state.parameters import Parameter, parameters_of, set_states


def quantize_model[M: nnx.Module](
    model: M,
    recipe: Rules,
    *,
    data: Iterable[PyTree] | None = None,
    forward: Forward | None = None,
    mask: Mask | None = None,
    methods: watchers.Methods | None = None,
) -> M:
    """A copy of `model` with quantized weights, which is called as the original is.

    It covers the weights of Linear, LinearGeneral, Einsum, Conv, ConvTranspose and Embed layers,
    and so attention and recurrent cells, also where they are shared or stacked. Given `data`, it
    also covers the parameters that the model's own methods multiply by. Biases and norms stay
    float.

    Args:
        model: an NNX model. It is left as it was.
        recipe: a `Recipe`, its name, or a dict from glob to either or to None. Globs match whole
            paths such as "layers/0/q_proj/kernel". The first match wins, and the rest stays float.
            A bare recipe, or the glob "*", gives an output layer over a vocabulary 8 bits, and
            leaves routers, position tables and masks float. Other globs are taken at their word.
        data: batches, which are read once, one at a time, by the model in evaluation mode
            under jit. The first shows how parameters are used, and all show a `method` or
            `static=True` what each layer's input is like.
        forward: `forward(model, batch)` runs the model. The default is `model(batch)`.
        mask: `mask(batch)` is a boolean array over the batch's leading axes, true where a token
            counts. The default is a Mapping's "attention_mask".
        methods: methods to run under `fuse` from their start, each as "name", "Class.name" or the
            function. Given this or `data`, any other method is fused once it reads a weight.

    Returns:
        A model with the same paths. Each quantized weight is a `Quantized` of its float shape.

    >>> model = nnx.Sequential(nnx.Linear(256, 64, rngs=nnx.Rngs(0)), nnx.relu)
    >>> small = jq.nnx.quantize_model(model, "w4a16")
    >>> small.layers[0].kernel.nbytes, small(jnp.ones((1, 256))).shape
    (8704, (1, 64))
    """
    with copy_of(model, "quantize_model") as model:
        install(model, recipe, data, forward, mask, methods, frozen=True)
    return model


def prepare[M: nnx.Module](
    model: M,
    recipe: Rules,
    *,
    data: Iterable[PyTree] | None = None,
    forward: Forward | None = None,
    mask: Mask | None = None,
    methods: watchers.Methods | None = None,
) -> M:
    """A copy of `model` to train, whose float weights are quantized on each use. Then `convert` it.

    The arguments are `quantize_model`'s. Static scales follow a running range, which `data` sets
    if it is given, and else the first batch in training mode. The ranges start in evaluation mode
    if the model's own layers, such as BatchNorm and Dropout, are all in it.

    Returns:
        A model whose weights are float `nnx.Param`s, beside any learned scales and running ranges.

    >>> model = nnx.Linear(256, 64, rngs=nnx.Rngs(0))
    >>> training = jq.nnx.prepare(model, "w4a16")
    >>> gradients = nnx.grad(lambda m: m(jnp.ones((1, 256))).sum())(training)
    >>> gradients["kernel"].shape
    (256, 64)
    """
    with copy_of(model, "prepare") as model:
        install(model, recipe, data, forward, mask, methods)
    return model


def convert[M: nnx.Module](model: M) -> M:
    """A copy of a prepared model, with real codes for exactly the values that it computes with.

    Args:
        model: a model from `prepare`, or one with this module's layers. It is left as it was.

    Returns:
        A model like that of `quantize_model`, whose running ranges no longer move.

    >>> training = jq.nnx.Linear(256, 64, recipe="w4a16", rngs=nnx.Rngs(0))
    >>> jq.nnx.convert(training).kernel.nbytes
    8576
    """
    with copy_of(model, "convert") as model:
        weights = prepared(model)
        ranges = [
            (path, node) for path, node in nnx.iter_graph(model) if isinstance(node, FakeQuantize)
        ]
        if not weights and not ranges:
            raise ValueError(
                f"This {type(model).__name__} has no prepared layer to convert. Call "
                "jq.nnx.prepare first, or jq.nnx.quantize_model to quantize without training."
            )
        watchers.stop_rounding_reads(model)
        states = {}
        for parameter, weight in weights.items():
            with usage.named(parameter.name):
                states[parameter] = weight_states.convert(weight)
                _fix_ranges(parameter)
        set_states(model, states)
        for path, layer in ranges:
            with usage.named(path_names.joined(path) or "FakeQuantize"):
                layer.seen = activation_range.final(layer.current()).seen
    return model


def prepared(model: nnx.Module) -> dict[Parameter, PreparedWeight]:
    """The float weights that are quantized on each use."""
    states = {parameter: parameter.state() for parameter in parameters_of(model)}
    found = {own: state for own, state in states.items() if isinstance(state, PreparedWeight)}
    for own in (own for own in found if own.hooked):
        parts = [hooks.contents(kinds.hook_of(layer)) for layer in own.hooked]
        settings = {(product.plan, id(learned.scale)) for product, learned, _ in parts}
        if own.obstacle or len(parts) < len(own.layers) or len(settings) > 1:
            obstacle = own.obstacle or "the layers that share it do not quantize it alike"
            raise ValueError(
                f"{own.name}: {obstacle}, so no one set of codes stands for it. Build the model "
                "from float layers, and call jq.nnx.prepare on the whole."
            )
    return found


def install(
    model: nnx.Module,
    rules: Rules,
    data: Iterable[PyTree] | None = None,
    forward: Forward | None = None,
    mask: Mask | None = None,
    methods: watchers.Methods | None = None,
    *,
    frozen: bool = False,
) -> None:
    """Prepare the weights that `rules` choose, in place, or with `frozen` give them codes."""
    require_mask(mask)
    listed = [] if methods is None else watchers.find_methods(model, methods)
    batches = None if data is None else Batches(data)
    chosen = selection.select(model, rules, batches, forward)
    for parameter, recipe in chosen.items():
        if frozen and recipe.static and batches is None:
            raise ValueError(
                f"{parameter.name}: static=True needs data=, an iterable of batches on which to "
                "find the range of its input. Without static, each call finds its own scales."
            )
    plans = {parameter.name: plan_of(parameter, recipe) for parameter, recipe in chosen.items()}
    # Codes whose inputs stay float give the right product wherever they are read.
    needy = [
        own for own, recipe in chosen.items() if own.role and (recipe.activations or not frozen)
    ]
    if needy and batches is not None:
        modules = [module for module, _ in listed]
        _refuse_outside_products(observing.survey(model, needy, batches.first, forward, modules))
    fn, arrays = observing.as_function(model, list(chosen), forward)
    tables = [parameter.name for parameter in chosen if _is_table(parameter)]
    choices = solve.choose(fn, arrays, plans, batches, frozen=frozen, tables=tables, mask=mask)
    fixed = (any(p.recipe.static for p in plans.values()) and _is_evaluating(model)) or None
    states = {}
    for parameter in chosen:
        plan, codes, inputs = choice = choices[parameter.name]
        if parameter.role:
            states[parameter] = params.as_leaf(arrays[parameter.name], choice)
            continue
        with usage.named(parameter.name):
            inputs = inputs and _per_layer(inputs, plan.stack_of(parameter.variable))
            parameter.hook(plan.recipe, frozen, inputs, fixed)
            if codes is not None:
                states[parameter] = ServedWeight.of(codes, plan.recipe)
                _fix_ranges(parameter)
    set_states(model, states)
    watchers.watch(model, listed, is_lasting=data is not None or methods is not None)


def _refuse_outside_products(roles: Mapping[str, Role | str]) -> None:
    if names := [
        n for n, role in roles.items() if isinstance(role, Role) and role.is_multiplied_outside
    ]:
        raise ValueError(
            f"A product reads {path_names.listed(sorted(names))} outside the methods of the "
            "modules above it, where its input cannot be quantized, nor a prepared weight rounded. "
            "Call the layer (Embed.attend for a tied output), or move the product into a method of "
            "the model. If it is in another module's method, list that in methods=."
        )


def plan_of(parameter: Parameter, recipe: Recipe) -> Plan:
    """The parameter's plan, unless one of its layers could not follow that plan."""
    plan, array = parameter.plan(recipe), parameter.variable.get_value()
    with usage.named(parameter.name):
        if parameter.layers:
            kinds.check_stack(parameter.leader[0], plan, array)
        for layer, _ in parameter.layers:
            kinds.check_hooks(layer, plan, array.dtype)
    return plan


def _is_table(parameter: Parameter) -> bool:
    if parameter.role:
        return parameter.role.is_table
    return all(isinstance(layer, nnx.Embed) for layer, _ in parameter.layers)


def _per_layer(inputs: Range, stack: tuple[int, ...]) -> Range:
    """A layer has one scale for all the entries of its batch axes."""
    low, high, seen = (end.reshape(*stack, -1) for end in inputs)
    return Range(low.min(-1), high.max(-1), seen.max(-1))


def _is_evaluating(model: nnx.Module) -> bool:
    """`eval()` leaves no mark but these attributes, on the layers that have them."""
    modes = [
        mode
        for _, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Module)
        for name in ("deterministic", "use_running_average")
        if isinstance(mode := getattr(node, name, None), bool)
    ]
    return bool(modes) and all(modes)


def _fix_ranges(parameter: Parameter) -> None:
    """Stop the running ranges of the parameter's layers from moving."""
    for layer in parameter.hooked:
        if running := kinds.range_of(layer):
            # A table that is only looked up in has no inputs. Its `attend` raises.
            if not isinstance(layer, nnx.Embed) or activation_range.is_seen(running.current()):
                running.seen = activation_range.final(running.current()).seen
            running.use_running_average = True


def require_module(model: object, function: str) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"{function} takes an nnx.Module, got {type(model).__name__}.")


def copy_of[M: nnx.Module](model: M, function: str) -> contextlib.AbstractContextManager[M]:
    require_module(model, function)
    return copying.to_change(model)
