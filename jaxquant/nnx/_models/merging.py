"""Folding Flax's LoRA adapters into the weights that they adapt."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxquant._core import exact, path_names, usage
from jaxquant._ops.sharding import meshes
from jaxquant.nnx._graph import copying
from jaxquant.nnx._layers import kinds
from jaxquant.nnx._models.dequantizing import dequantize_model


def merge_lora(model: nnx.Module) -> Any:
    """A float copy of `model`, with each adapter's product added to its layer's kernel.

    An `nnx.LoRA` gives way to its `base_module`, so the layers have their paths from before the
    adapters again. An `nnx.LoRALinear`, and an `nnx.LoRA` without a base, become an `nnx.Linear`.
    Quantized and prepared weights become the values that they compute with, in their own dtype.
    A kernel takes its adapter's dtype if that is wider, as bfloat16 would lose a small update.
    An adapted kernel that was tied to another is no longer tied.

    Args:
        model: an NNX model, or one adapted layer. It is left as it was.

    Returns:
        A model without adapters, which any recipe or exporter takes.

    >>> base = jq.nnx.quantize_model(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), "nf4")
    >>> merged = jq.nnx.merge_lora(nnx.LoRA(64, 2, 8, base_module=base, rngs=nnx.Rngs(1)))
    >>> type(merged).__name__, merged.kernel.dtype
    ('Linear', dtype('float32'))
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"merge_lora takes an NNX model, got {type(model).__name__}. For a state, call "
            "nnx.merge first."
        )
    holder = nnx.List([dequantize_model(model)])  # The model may itself be an adapter.
    before = copying.nodes(holder)
    successors: dict[int, Any] = {}
    for path, node in before.items():
        is_inner = path[-1:] == ("lora",) and isinstance(before.get(path[:-1]), nnx.LoRALinear)
        if isinstance(node, nnx.LoRA | nnx.LoRALinear) and not is_inner:
            with usage.named(path_names.joined(path[1:]) or "the model"):
                successors[id(node)] = _merged(node, successors)
    copying.replace(holder, successors)
    copying.rebind(holder, before)
    for path, node in copying.nodes(holder).items():
        if isinstance(node, nnx.LoRAParam):
            raise ValueError(
                f"{path_names.joined(path[1:])} is a LoRAParam outside any nnx.LoRA, so how the "
                "model uses it is not known. Add it to its kernel and delete it, or use nnx.LoRA."
            )
    return holder[0]


def _merged(adapted: Any, successors: dict[int, Any]) -> nnx.Module:
    """The float layer that computes what `adapted` does. Flax lists inner adapters first."""
    _require_flaxs(adapted, nnx.LoRA, nnx.LoRALinear)
    if isinstance(adapted, nnx.LoRALinear):
        _require_flaxs(adapter := adapted.lora, nnx.LoRA)
        base = adapted
    else:
        adapter = adapted
        base = successors.get(id(adapted.base_module), adapted.base_module)
    a, b = adapter.lora_a[...], adapter.lora_b[...]
    if base is None:
        return _alone(adapter, a, b)
    if base is not adapted:
        _require_flaxs(base, nnx.Linear, nnx.LinearGeneral)
    shape = (*a.shape[:-1], b.shape[-1])
    if base.kernel.shape != shape or tuple(getattr(base, "axis", (-1,))) != (-1,):
        raise ValueError(
            f"its adapter stands for a matrix of shape {shape} on the input's last axis, and its "
            f"base has a kernel of shape {base.kernel.shape}. Adapt an nnx.Linear of that shape."
        )
    if kinds.has_own_hook(base):
        raise ValueError(
            "its base multiplies with a dot_general of its own, which the adapter does not pass "
            "through. Give the base Flax's default."
        )
    layer = copying.clone(base)
    if base is adapted:
        del layer.lora
        object.__setattr__(layer, "__class__", nnx.Linear)
    kernel = base.kernel.get_raw_value()
    layer.kernel.set_raw_value(
        jax.device_put(_plus_product(kernel, a, b), meshes.placement(kernel))
    )
    copying.separate_arrays(layer, base)
    return layer


def _require_flaxs(module: object, *classes: type) -> None:
    """Raise unless calling `module` runs the code of one of these classes of Flax's."""
    if not any(isinstance(module, c) and type(module).__call__ is c.__call__ for c in classes):
        names = " or ".join(f"nnx.{c.__name__}" for c in classes)
        raise ValueError(
            f"its {type(module).__name__} does not compute as {names} does, so the adapter cannot "
            "be folded into a kernel. Use Flax's own __call__, with any factor put into lora_b."
        )


def _alone(adapter: nnx.LoRA, a: jax.Array, b: jax.Array) -> nnx.Linear:
    """The layer for an adapter that has no base."""
    options: dict[str, Any] = {"dtype": adapter.dtype, "param_dtype": adapter.param_dtype}
    sizes = adapter.in_features, adapter.out_features
    layer = nnx.eval_shape(lambda: nnx.Linear(*sizes, use_bias=False, rngs=nnx.Rngs(0), **options))
    layer.kernel = nnx.Param(jnp.matmul(a, b, precision="highest"))
    return layer


@jax.jit
def _plus_product(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`kernel + a @ b`, rounded once to their common dtype and sharded as the kernel is."""

    def plus_product(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = jnp.result_type(kernel, a, b)
        wide, a, b = map(exact.at_least_float32, (kernel, a, b))
        return (wide + jnp.matmul(a, b, precision="highest")).astype(dtype)

    return meshes.left_to_xla(plus_product, lambda: meshes.spec_of(kernel), kernel, a, b)
