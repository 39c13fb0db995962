"""`dot_product_attention` over quantized keys and values: its arguments, path and shards."""

import dataclasses
import functools
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant._backends.attention import Attention, Stack, Window
from jaxquant._backends.gpu import device
from jaxquant._backends.kernel import Absence
from jaxquant._backends.xla import attention as xla
from jaxquant._core import blocks, checks, exact, usage, warn
from jaxquant._core.types import PyTree, Shape
from jaxquant._ops import kernel_choice, transformed_products
from jaxquant._ops.autodiff import differentiated_as, varying_together
from jaxquant._ops.kernel_choice import Implementation
from jaxquant._ops.products import OperandLike, any_quantized, as_operand
from jaxquant._ops.sharding import meshes, sharded_attention
from jaxquant._tensor import input_transform
from jaxquant._tensor.base import BaseOperand, BaseQTensor, parts_of
from jaxquant._tensor.input_transform import InputTransform
from jaxquant._tensor.parts import Stored

_ALONG_HEAD = {3: 3}  # A head of the keys or the values meets the last axis of queries and results.


def dot_product_attention(
    query: OperandLike,
    key: OperandLike,
    value: OperandLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation | None = None,
    align: Literal["start", "end"] = "start",
    layer: ArrayLike | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, where the keys and the values may be QTensors.

    What lies beyond a sequence's length never reaches the result, even if it is NaN. A query that
    the lengths and windows leave no key gets zeros.

    Args:
        query: Floats of shape (batch, queries, heads, depth). The batch axis may be left out.
        key: Floats or a QTensor of shape (batch, keys, key heads, depth). Each key head serves the
            same number of neighbouring heads.
        value: Floats or a QTensor with the shape of `key`.
        bias: A term for the scores, which broadcasts to (batch, heads, queries, keys).
        mask: Booleans that broadcast likewise, and are true where a key counts.
        scale: The factor on the scores. The default is `depth ** -0.5`.
        is_causal: Whether a query sees no key after its own position.
        query_seq_lengths: The number of queries in each sequence, as integers of shape (batch,).
        key_value_seq_lengths: The number of keys in each sequence, likewise.
        local_window_size: How many keys a query sees before and after its own position, as one
            number for both or as a pair.
        implementation: Whether a kernel or XLA runs. See `jq.implementation`.
        align: Where the queries lie among the keys. With "start", as in JAX, the first query is at
            the first key. With "end", each sequence's last query is at its last key, which suits
            new tokens at the end of a cache.
        layer: An index into keys and values that have an axis of layers in front. It stands for
            `key[layer]` and `value[layer]`, which XLA would copy for the kernel under `scan`.

    Returns:
        An array with the shape and the dtype of `query`.

    >>> keys, values = jq.kv_cache((1, 16, 2, 64), "int8")
    >>> values = values.at[0, 0].set(3.0)
    >>> query, lengths = jnp.ones((1, 1, 4, 64)), jnp.array([2])
    >>> y = jq.dot_product_attention(query, keys, values, key_value_seq_lengths=lengths)
    >>> y.shape, round(y.mean().item(), 3)
    ((1, 1, 4, 64), 1.5)
    """
    is_quantized = any_quantized(implementation, key, value)
    given = transformed_products.in_float(as_operand("query", query))
    x = _with_batch("query", given)
    cache = as_operand("key", key), as_operand("value", value)
    index = None if layer is None else _layer_index(layer, cache[0].shape, cache[1].shape)
    keys, values = cache if index is None else (stack[index] for stack in cache)
    keys, values = _with_batch("key", keys), _with_batch("value", values)
    _check_shapes(x.shape, keys.shape, values.shape)
    scores = x.shape[0], x.shape[2], x.shape[1], keys.shape[1]
    if scale is None:
        scale = max(x.shape[3], 1) ** -0.5
    elif not isinstance(scale, numbers.Real):
        x, scale = exact.at_least_float32(x) * scale, 1.0

    of_keys, of_values = _transform_of(keys), _transform_of(values)
    rotation = input_transform.rotation_alone(of_keys)
    if of_keys is not None and rotation is None:
        x = transformed_products.on_input(of_keys, exact.at_least_float32(x), 4, _ALONG_HEAD)
    call = Attention(
        x,
        _stored(keys, of_keys),
        _stored(values, of_values),
        _for_scores("bias", bias, scores),
        _for_scores("mask", mask, scores),
        _lengths("query_seq_lengths", query_seq_lengths, len(x)),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, len(x)),
        float(scale),
        _window(is_causal, local_window_size, align),
        rotation or 1,
    )
    division = sharded_attention.on_explicit_axes(call)
    path: Implementation = "xla"
    if is_quantized:
        wanted = kernel_choice.resolve(implementation)
        shard = division.abstract(call) if division else call
        path, reason = _choose_path(wanted, shard, meshes.mesh_of(call))
        for operand in (keys, values):
            if isinstance(operand, BaseQTensor):
                usage.record(operand, kernel_choice.as_explained(path), reason)
    if index is not None and path != "xla":
        call = _with_stack(call, cache, index)
    if division:
        per_shard = division.per_shard(functools.partial(_attend, path), call)
        y = meshes.run(per_shard, meshes.mesh_of(call), call)
    else:
        y = _attend(path, call)
    if of_values is not None:
        y = transformed_products.on_result(of_values, y, 4, _ALONG_HEAD, given.dtype)
    return y.astype(given.dtype).reshape(given.shape)


def _layer_index(layer: ArrayLike, key: Shape, value: Shape) -> jax.Array:
    """`layer` as an index that is in range. As in JAX, a traced one is clamped."""
    dtype = jnp.result_type(layer)
    if np.ndim(layer) or not jnp.issubdtype(dtype, jnp.integer) or len(key) != 5 or key != value:
        raise ValueError(
            "layer= is one integer, for keys and values of one shape (layers, batch, length, "
            f"heads, depth). Got {dtype}{list(np.shape(layer))}, and shapes {key} and {value}."
        )
    if checks.is_concrete(layer) and not -key[0] <= int(np.asarray(layer)) < key[0]:
        raise IndexError(f"layer={layer} is out of range for a cache of {key[0]} layers.")
    index = jnp.asarray(layer, jnp.int32)
    return jnp.clip(jnp.where(index < 0, index + key[0], index), 0, key[0] - 1)


def _with_stack(call: Attention, cache: tuple[PyTree, PyTree], index: jax.Array) -> Attention:
    """`call` with the stacks that its keys and values come from, if a kernel can read those."""
    mesh, (keys, values) = meshes.mesh_of(call), map(parts_of, cache)
    if mesh.explicit_axes or meshes.is_automatic(mesh) or not keys.minor == values.minor == (4,):
        return call
    return dataclasses.replace(call, stack=Stack(keys, values, index[None]))


def _with_batch[T: BaseOperand](name: str, operand: T) -> T:
    if operand.ndim not in (3, 4):
        raise ValueError(
            f"{name} needs the axes (batch, length, heads, depth), or the last three of them, and "
            f"has shape {operand.shape}. Merge other leading axes into the batch, or use vmap."
        )
    return operand if operand.ndim == 4 else operand[None]  # type: ignore[return-value]


def _check_shapes(query: Shape, key: Shape, value: Shape) -> None:
    if key != value:
        raise ValueError(f"key has shape {key} and value has {value}. They need the same one.")
    if (query[0], query[3]) != (key[0], key[3]):
        raise ValueError(f"query of shape {query} and key of shape {key} differ in batch or depth.")
    if not key[2] or query[2] % key[2]:
        raise ValueError(f"The {query[2]} query heads are no multiple of the {key[2]} key heads.")


def _for_scores(name: str, given: ArrayLike | None, scores: Shape) -> jax.Array | None:
    if given is None:
        return None
    array = jnp.asarray(given)
    if name == "mask" and array.dtype != bool:
        raise TypeError(f"mask must be boolean, got {array.dtype}. Pass terms to add as bias.")
    shape = (1,) * (4 - array.ndim) + array.shape
    if array.ndim > 4 or any(m not in (1, n) for m, n in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} of shape {array.shape} does not broadcast to {scores}, which is (batch, "
            "heads, queries, keys)."
        )
    return array.reshape(shape)


def _lengths(name: str, given: ArrayLike | None, batch: int) -> jax.Array | None:
    if given is None:
        return None
    array = jnp.asarray(given)
    if array.shape != (batch,) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} needs an integer for each sequence, in shape ({batch},). It has "
            f"{array.dtype} in shape {array.shape}."
        )
    return array.astype(jnp.int32)


def _window(is_causal: bool, size: int | tuple[int, int] | None, align: str) -> Window:
    if align not in ("start", "end"):
        raise ValueError(f'align is "start" or "end", not {align!r}.')
    if size is None:
        return Window(None, 0 if is_causal else None, align == "end")
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(blocks.is_integer, sides)):
        raise TypeError(f"local_window_size is a Python integer or a pair of them, not {size!r}.")
    before, after = map(int, sides)
    return Window(before, min(after, 0) if is_causal else after, align == "end")


def _transform_of(operand: BaseOperand) -> InputTransform | None:
    """The operand's transform, if it acts alike within every head, and so can move elsewhere."""
    if not isinstance(operand, BaseQTensor) or (transform := operand.input_transform) is None:
        return None
    return transform if input_transform.needed_axes(transform, 4) == {3} else None


def _stored(operand: BaseOperand, moved: InputTransform | None) -> Stored:
    """The operand as the back ends take it. `moved` is its transform, if that is applied apart."""
    if not isinstance(operand, BaseQTensor):
        return operand
    if operand.input_transform is not moved:
        with usage.muted():
            return transformed_products.in_float(operand)
    return parts_of(operand)


def _choose_path(
    wanted: Implementation, call: Attention, mesh: jax.sharding.AbstractMesh
) -> tuple[Implementation, str]:
    """The path for one device's `call`, and the kernel's name or the reason that XLA runs."""
    from jaxquant._backends import registry  # It imports Pallas, which is slow.

    obstacle = registry.why_not_attention(call, wanted) or meshes.why_not(mesh, wanted)
    path, why_xla = kernel_choice.choose(wanted, obstacle)
    can_be_mended = (
        obstacle and not isinstance(obstacle, Absence) and registry.ATTENTION.suits(call)
    )
    if wanted == "auto" and can_be_mended and device.has_kernels() and not usage.is_recording():
        warn.warn_of_speed(
            ("attention", obstacle),
            f"Attention over a quantized cache of shape {call.key.shape} runs on XLA, which is "
            f'slower than a kernel: {obstacle}. implementation="xla" silences this.',
        )
    return path, why_xla or registry.ATTENTION.name


@functools.partial(jax.jit, static_argnums=0)
def _attend(path: Implementation, call: Attention) -> jax.Array:
    [call] = varying_together(call)
    if path == "xla":
        return xla.attend(call)
    from jaxquant._backends import registry

    def on_kernel(call: Attention, interpret: bool) -> jax.Array:
        attend = functools.partial(registry.attend, interpret)
        if meshes.is_automatic(meshes.mesh_of(call)):
            return sharded_attention.partitioned(attend, "attention", call)
        return attend(call)

    fast = functools.partial(kernel_choice.run, path, xla.attend, on_kernel)
    return differentiated_as(xla.attend, fast, call)
