"""A quantized layer in compressed-tensors' format. This is the inverse of `compressed_tensors`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks, codec, formats, packing
from jaxquant._core.blocks import Block
from jaxquant._core.scheme import Scheme, format_of
from jaxquant._core.types import Shape
from jaxquant._files.fields import Record
from jaxquant._ops.qtensor import QTensor, from_parts
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant._tensor.base import parts_of
from jaxquant._tensor.layout import Layout
from jaxquant._tensor.parts import Parts, effective_scale
from jaxquant.interop import _exporting

_FP8, _FP4, _POWER_OF_TWO = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
_FLOATS = ("float16", "bfloat16", "float32")
_SMALLEST_GROUP = 32  # A group is never split into smaller ones than this, whose scales cost a bit.
_GROUPS = (128, 64, 32)  # A refusal suggests the first of these that divides the weight's rows.

_pack = jax.jit(packing.pack, static_argnums=(1, 2))


class Piecewise(NamedTuple):
    """A tensor of a file, whose `pieces` follow each other and may be made as they are read."""

    shape: Shape
    dtype: np.dtype
    pieces: Iterable[np.ndarray]

    @classmethod
    def of(cls, array: jax.Array | np.ndarray) -> "Piecewise":
        return cls(array.shape, array.dtype, map(_exporting.on_host, [array]))


@dataclasses.dataclass
class Layer:
    """A layer's tensors by the ends of their names, and its config group but for the targets."""

    tensors: dict[str, Piecewise]
    group: Record


def encode(q: QTensor, is_table: bool) -> Layer:
    """Return the layer that holds `q` unchanged, or raise with a recipe that fits.

    A table has no inputs to quantize. Its codes get a byte each, since Transformers cannot load
    them packed.
    """
    if q.ndim != 2 or not q.size:
        raise ValueError(
            f"it has shape {q.shape}, and compressed-tensors holds only matrices. Give each layer "
            "of a stack its own name, as jq.interop.state_dict(model, stacked=...) does. Keep "
            "any other weight float, with the rule None for its path."
        )
    _exporting.check_orientation(q)
    if fault := _exporting.obstacle(q):
        raise _refusal(q, fault)
    fmt = format_of(q.scheme)
    if not (fmt.name in (_FP8, _FP4) or (fmt.kind == "integer" and fmt.bits <= 8)):
        raise _refusal(q, f"{fmt.name} codes")
    inputs, input_tensors = (None, {}) if is_table else _inputs(q)
    if is_table and fmt.name == _FP4:
        q = _in_eight_bits(q)
    layer = _integers(q, inputs, is_table) if fmt.kind == "integer" else _floats(q, inputs)
    layer.tensors |= input_tensors
    layer.group["input_activations"] = inputs
    return layer


def _in_eight_bits(q: QTensor) -> QTensor:
    """Return 4-bit floats as the same numbers in 8 bits, with one level of scale."""
    parts, fp4, fp8 = parts_of(q), formats.lookup(_FP4), formats.lookup(_FP8)
    same = codec.encode(codec.decode(jnp.arange(16, dtype=jnp.uint8), fp4), fp8)
    scale = q.scale if q.tensor_scale is None else effective_scale(q.scale, q.tensor_scale)
    layout = Layout.of(Scheme(_FP8, parts.block, scale_dtype=scale.dtype), q.shape)
    codes = jax.jit(lambda parts: layout.store(same[parts.codes()]))(parts)
    return from_parts(Parts(codes, scale, None, None, layout), q.dtype)


def _settings(fmt: formats.Format, symmetric: bool = True, dynamic: bool = False) -> Record:
    kind = "int" if fmt.kind == "integer" else "float"
    return {"num_bits": fmt.bits, "type": kind, "symmetric": symmetric, "dynamic": dynamic}


def _inputs(q: QTensor) -> tuple[Record | None, dict[str, Piecewise]]:
    """Return the settings of the layer's inputs, and any static scale."""
    if not isinstance(q, ServedQTensor) or q.recipe.activations is None:
        return None, {}
    fmt = formats.lookup(q.recipe.activations)
    if not _fits_inputs(fmt):
        raise _refusal(q, f"{fmt.name} activations")
    if (scale := q.input_scale) is not None:
        if scale.size != 1:
            raise _refusal(q, f"{scale.size} static scales for one layer's inputs")
        stored = Piecewise.of(_exporting.finite("its input scale", scale).reshape(1))
        return _settings(fmt) | {"strategy": "tensor"}, {"input_scale": stored}
    group = q.recipe.block and q.recipe.block[0]
    if not group or group > q.shape[1]:
        return _settings(fmt, dynamic=True) | {"strategy": "token"}, {}
    if q.shape[1] % group:
        raise _refusal(q, f"activations in groups of {group}, which do not divide {q.shape[1]}")
    return _settings(fmt, dynamic=True) | {"strategy": "group", "group_size": group}, {}


def _fits_inputs(fmt: formats.Format) -> bool:
    return fmt.name == _FP8 or (fmt.signed and fmt.bits <= 8)


def _block(q: QTensor) -> Block:
    """Return the block of the file's scales.

    Readers need groups that divide a row. So where the last group of a row is short, all groups are
    split into equal ones that repeat their scale, which changes no code and no value.
    """
    rows, columns = blocks.per_axis(q.scheme.block, q.shape)
    if rows != 1 or columns is None or q.shape[1] % columns == 0:
        return rows, columns
    if columns > q.shape[1]:
        return 1, None
    if (divisor := math.gcd(columns, q.shape[1])) < _SMALLEST_GROUP:
        raise _refusal(q, f"groups of {columns}, which do not divide its rows of {q.shape[1]}")
    return 1, divisor


def _strategy(q: QTensor) -> Record:
    rows, columns = block = _block(q)
    if columns is None and rows in (1, None):
        return {"strategy": "channel" if rows else "tensor"}
    if rows == 1:
        return {"strategy": "group", "group_size": columns}
    sizes = [size or length for size, length in zip(block, q.shape, strict=True)]
    return {"strategy": "block", "block_structure": sizes}


def _for_each_block(q: QTensor, values: np.ndarray) -> np.ndarray:
    """Return the scales or offsets `values` in the shape that the file has them."""
    own, block = blocks.per_axis(q.scheme.block, q.shape), _block(q)
    if block == (None, None):
        return values.reshape(1)
    if own[1] and block[1] and own != block:
        return values.repeat(own[1] // block[1], 1)[:, : q.shape[1] // block[1]]
    return values


def _plain_scale(q: QTensor) -> Piecewise:
    """Return the scales of a format with one level of them."""
    if q.tensor_scale is not None:
        raise _refusal(q, "two levels of scale in any format but NVFP4")
    scale = _exporting.finite("its scale", q.scale)
    stored = scale if scale.dtype.name in _FLOATS else _exporting.exactly(scale, np.float32)
    if stored is None:
        raise _refusal(q, f"{scale.dtype} scales")
    return Piecewise.of(_for_each_block(q, stored))


def _integers(q: QTensor, inputs: Record | None, is_table: bool) -> Layer:
    fmt, strategy = format_of(q.scheme), _strategy(q)
    half = 2 ** (fmt.bits - 1)
    # The format's codes are signed. Unsigned ones move down by half their range, with their offset.
    shift = 0 if fmt.signed else half
    tensors = {"weight_scale": _plain_scale(q)}
    is_w8a8 = fmt.bits == 8 and inputs and (inputs["type"], inputs["num_bits"]) == ("int", 8)
    is_packed = not is_w8a8 and not is_table

    zero = None
    if q.offset is not None:
        offset = _exporting.finite("its offset", q.offset).astype(np.float64) - shift
        if (offset != np.rint(offset)).any():
            raise _refusal(q, 'fractional offsets, as the methods "search" and "hqq" give them')
        if not -half <= offset.min() <= offset.max() < half:
            raise _refusal(q, "offsets outside the range of the codes")
        # GPTQ's symmetric weights are unsigned with a constant offset, and get faster kernels so.
        if fmt.signed or offset.any():
            zero = _for_each_block(q, offset.astype(np.int8))
    if zero is not None:
        if is_packed and strategy["strategy"] in ("group", "channel"):
            zero = _words(zero.T.view(np.uint8) + np.uint8(half), fmt.bits).T
        tensors["weight_zero_point"] = Piecewise.of(zero)

    def pieces() -> Iterator[np.ndarray]:
        for _, codes in _exporting.code_rows(q):
            signed = codes.view(np.uint8) - np.uint8(shift)
            yield _words(signed + np.uint8(half), fmt.bits) if is_packed else signed.view(np.int8)

    if is_packed:
        shape = q.shape[0], -(-q.shape[1] * fmt.bits // 32)
        tensors["weight_packed"] = Piecewise(shape, np.dtype(np.int32), pieces())
        tensors["weight_shape"] = Piecewise.of(np.array(q.shape, np.int64))
    else:
        tensors["weight"] = Piecewise(q.shape, np.dtype(np.int8), pieces())
    name = "pack-quantized" if is_packed else "int-quantized" if is_w8a8 else "naive-quantized"
    return Layer(tensors, {"format": name, "weights": _settings(fmt, zero is None) | strategy})


def _words(fields: np.ndarray, bits: int) -> np.ndarray:
    """Pack each row as a little-endian bit stream, with zeros up to a whole int32."""
    stream = np.asarray(_pack(fields, formats.lookup(f"uint{bits}"), False))
    return np.ascontiguousarray(np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)])).view(np.int32)


def _floats(q: QTensor, inputs: Record | None) -> Layer:
    fmt, block = format_of(q.scheme), blocks.per_axis(q.scheme.block, q.shape)
    settings = _settings(fmt) | _strategy(q)
    codes = (rows for _, rows in _exporting.code_rows(q))
    if fmt.name == _FP8:
        tensors = {"weight": Piecewise(q.shape, jnp.dtype(_FP8), codes)}
    else:
        pairs = (rows[:, ::2] | rows[:, 1::2] << 4 for rows in codes)
        shape = q.shape[0], q.shape[1] // 2
        tensors = {"weight_packed": Piecewise(shape, np.dtype(np.uint8), pairs)}

    scaling = q.scale.dtype.name, block if q.shape[1] % (block[1] or 1) == 0 else None
    if scaling == (_POWER_OF_TWO, (1, 32)) and q.tensor_scale is None:
        name = "mxfp8-quantized" if fmt.name == _FP8 else "mxfp4-pack-quantized"
        scale = _exporting.finite("its scale", q.scale)
        tensors["weight_scale"] = Piecewise.of(scale.view(np.uint8))
        settings["scale_dtype"] = "torch.uint8"
    elif fmt.name == _FP8:
        has_fp8_inputs = inputs and inputs["type"] == "float"
        name = "float-quantized" if has_fp8_inputs else "naive-quantized"
        tensors["weight_scale"] = _plain_scale(q)
    elif scaling == (_FP8, (1, 16)):
        name = "nvfp4-pack-quantized"
        tensors["weight_scale"] = Piecewise.of(_exporting.finite("its scale", q.scale))
        tensors["weight_global_scale"] = Piecewise.of(_global_scale(q))
        settings |= {"strategy": "tensor_group", "scale_dtype": f"torch.{_FP8}"}
    else:
        raise _refusal(q, f"{_FP4} rows of {q.shape[1]} with {scaling[0]} scales for each {block}")
    return Layer(tensors, {"format": name, "weights": settings})


def _global_scale(q: QTensor) -> np.ndarray:
    """Return the number that readers divide NVFP4's scales by, which is 1 / `tensor_scale`."""
    if q.tensor_scale is None:
        return np.ones(1, np.float32)
    factors = np.unique(_exporting.finite("its tensor scale", q.tensor_scale))
    with np.errstate(divide="ignore", over="ignore"):
        divisor = 1 / factors.astype(np.float32)
    if divisor.size != 1 or not np.isfinite(divisor).all():
        raise _refusal(q, f"the tensor scales {factors!s:.60}, since NVFP4 divides by one number")
    return divisor


def _refusal(q: QTensor, fault: str) -> ValueError:
    """The error that names the recipe which is nearest to that of `q`, among those that fit."""
    fmt, length = format_of(q.scheme), q.shape[1]
    if fmt.name == _FP4 and length % 16 == 0:
        arguments = [f'"{_FP4}", group=16, scale_dtype="{_FP8}", method="search"']
    elif fmt.kind == "float" and fmt.bits == 8:
        arguments = [f'"{_FP8}"']
    else:
        arguments = [f'"int{min(fmt.bits, 8)}"']
        own = blocks.per_axis(q.scheme.block, q.shape)[1]
        if own is not None:
            sizes = (own, *_GROUPS, 16) if own >= 16 else (*_GROUPS, 16)
            if math.gcd(sizes[0], length) >= _SMALLEST_GROUP:
                arguments.append(f"group={sizes[0]}")
            else:
                arguments += [f"group={size}" for size in sizes if length % size == 0][:1]
        arguments += ["symmetric=False"] * (q.offset is not None)
    if isinstance(q, ServedQTensor) and q.recipe.activations:
        inputs = formats.lookup(q.recipe.activations)
        nearest = _FP8 if inputs.kind == "float" else "int8"
        arguments.append(f'activations="{inputs.name if _fits_inputs(inputs) else nearest}"')
    return ValueError(
        f"compressed-tensors cannot hold {fault}. Quantize it with "
        f'jq.Recipe({", ".join(arguments)}). With data=, method="gptq" fits too, and loses less.'
    )
