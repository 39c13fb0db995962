"""compressed-tensors, the format of llm-compressor and vLLM."""

import dataclasses
import re
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxquant._core import blocks
from jaxquant._core.blocks import Block
from jaxquant._core.scheme import Scheme
from jaxquant._core.types import Shape
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop._building import Builder, signed_codes, unpack_fields
from jaxquant.interop._hf import activations
from jaxquant.interop._hf.activations import FloatInputs, Inputs, static_inputs
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.gptq import activation_order
from jaxquant.interop._hf.sharded_files import FLOATS, Shards, StoredWeight

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor-group", "block")


def weights(config: Config, shards: Shards) -> Iterator[StoredWeight]:
    config.part("sparsity_config").choice("format", ("dense",), None)
    _refuse_rotations(config.part("transform_config").part("config_groups"))
    listed = config.part("config_groups")
    groups = [listed.part(name) for name in listed.values]
    groups = [group for group in groups if group.part("weights").values]
    for group in groups:
        (group if group.values.get("format") else config).choice("format", _FORMATS, None)
    prefixes = shards.prefixes_of("weight_packed") + shards.prefixes_of("weight_scale")
    for prefix in dict.fromkeys(prefixes):
        if (layer_group := _group_of(prefix.removesuffix("."), groups)) is None:
            name = f"{prefix}weight_{'scale' if f'{prefix}weight_scale' in shards else 'packed'}"
            raise shards.error(name, f"belongs to no group of {listed.where}")
        weight = _weight(config, layer_group.part("weights"), shards, f"{prefix}weight")
        inputs = _inputs(layer_group.part("input_activations"), shards, prefix)
        yield dataclasses.replace(weight, inputs=inputs)


def _inputs(settings: Config, shards: Shards, prefix: str) -> Inputs | FloatInputs | None:
    if not settings.values:
        return None
    integer = settings.choice("type", ("int", "float"), "int") == "int"
    bits = settings.choice("num_bits", range(2, 17), 8)
    if bits > 8:
        return None
    group, dynamic = settings.size("group_size", None), settings.values.get("dynamic")
    strategy = settings.get("strategy", str, "group" if group else "tensor").lower()
    fmt = f"int{bits}" if integer else "float8_e4m3fn"
    if not integer and bits < 8:
        return activations.FP4
    if "uint8" in str(settings.values.get("scale_dtype")):
        return activations.POWERS_OF_TWO
    if not settings.get("symmetric", bool, True):
        return FloatInputs("with zero points")
    if dynamic and strategy in ("token", "group"):
        return Inputs(fmt, group)
    if not dynamic and strategy == "tensor":
        return static_inputs(fmt, shards.optional(f"{prefix}input_scale"))
    return FloatInputs(f"with {'dynamic' if dynamic else 'static'} scales by {strategy}")


def _refuse_rotations(transforms: Config) -> None:
    """Raise for a transform of activations. A transform folded into the weights does no harm."""
    for name in transforms.values:
        for use in transforms.part(name).get("apply", list, []):
            if not isinstance(use, dict) or not str(use.get("location")).startswith("weight_"):
                raise ValueError(
                    f"{transforms.where} has the transform {name!r}, which acts on activations "
                    "and is unsupported. Choose a checkpoint without it."
                )


def _group_of(layer: str, groups: list[Config]) -> Config | None:
    """Find the group that targets a layer by its name, else by a pattern, else by its class."""
    embeds = any(word in layer.rpartition(".")[2] for word in ("embed", "wte", "wpe"))

    def rank(group: Config, target: str) -> int | None:
        if target.startswith("re:"):
            return 1 if group.matches(target.removeprefix("re:"), layer) else None
        if target == layer:
            return 0
        # A file does not record classes. A wrong guess shows when shapes are checked.
        is_class = target.isidentifier() and target[0].isupper()
        return 2 + (("Embedding" in target) != embeds) if is_class else None

    targets = {str(target): group for group in groups for target in group.get("targets", list)}
    ranked = [(n, t) for t, group in targets.items() if (n := rank(group, t)) is not None]
    return targets[min(ranked)[1]] if ranked else None


def _block(settings: Config) -> Block:
    group = settings.size("group_size", None)
    implied = "group" if group else "channel" if settings.values.get("group_size") else "tensor"
    strategy = settings.choice("strategy", _STRATEGIES, implied)
    if strategy == "block":
        return settings.sizes("block_structure", 2)
    if strategy in ("tensor", "channel"):
        return (None if strategy == "tensor" else 1, None)
    return (1, settings.size("group_size"))


def _codes(shards: Shards, name: str, integer: bool, bits: int) -> tuple[str, Shape]:
    """Return the name of the tensor that holds a weight's codes, and the weight's shape."""
    packed = f"{name}_packed"
    if packed not in shards and (integer or bits == 8):
        shards.expect(name, ("int8",) if integer else ("float8_e4m3fn", "float8_e5m2"))
        return name, shards.matrix(name)
    rows, columns = shards.matrix(packed)
    if not integer:
        shards.expect(packed, ("uint8",) if bits == 4 else ("float8_e4m3fn",))
        return packed, (rows, 8 * columns // bits)
    shards.expect(f"{name}_shape", ("int32", "int64"), (2,))
    shape = tuple(shards.read(f"{name}_shape").tolist())
    widths = (_words(shape[1], bits, is_padded) for is_padded in (False, True))
    shards.expect(packed, ("int32",), *((shape[0], width) for width in widths))
    return packed, shape


def _words(length: int, bits: int, is_padded: bool) -> int:
    return -(-length // (32 // bits)) if is_padded else -(-length * bits // 32)


def _is_padded(config: Config, bits: int, length: int, words: int) -> bool:
    """Whether each word ends in spare bits, as before version 0.18. Later codes span words."""
    if 32 % bits == 0 or _words(length, bits, True) != _words(length, bits, False):
        return words != _words(length, bits, False)
    if not (version := re.match(r"(\d+)\.(\d+)", str(config.values.get("version")))):
        raise config.error("version", f"the writer's, which decides how it packed {bits} bits")
    return tuple(map(int, version.groups())) < (0, 18)


def _unpack(words: np.ndarray, bits: int, length: int, is_padded: bool) -> np.ndarray:
    if not is_padded:
        return unpack_fields(words, bits, length)
    fields = unpack_fields(words.reshape(-1, 1), bits, 32 // bits)
    return fields.reshape(len(words), -1)[:, :length]


def _weight(config: Config, settings: Config, shards: Shards, name: str) -> StoredWeight:
    integer = settings.choice("type", ("int", "float"), "int") == "int"
    bits = settings.choice("num_bits", range(2, 9) if integer else (4, 8), 8)
    codes, shape = _codes(shards, name, integer, bits)
    stored = shards.describe(codes).dtype.name
    fmt = f"int{bits}" if integer else "float4_e2m1fn" if bits == 4 else stored
    is_padded = stored == "int32" and _is_padded(config, bits, shape[1], shards.matrix(codes)[1])
    block = _block(settings)
    grid = blocks.grid(shape, block)
    grids = (grid, (1,), ()) if grid == (1, 1) else (grid,)

    scale, zero, global_scale = f"{name}_scale", f"{name}_zero_point", f"{name}_global_scale"
    narrow_scales = ("float8_e4m3fn",) if global_scale in shards else ("uint8", *FLOATS)
    shards.expect(scale, FLOATS if integer else narrow_scales, *grids)
    if global_scale in shards and not integer:
        shards.expect(global_scale, ("float32",), (1,), ())
    affine = integer and not settings.get("symmetric", bool, True)
    zero_is_packed = zero in shards and shards.describe(zero).dtype == np.int32
    if zero_is_packed:
        shards.expect(zero, ("int32",), (_words(grid[0], bits, is_padded), grid[1]))
    elif affine or zero in shards:  # Early versions store a symmetric weight's zeros.
        shards.expect(zero, ("int8",) if integer else ("int8", "float8_e4m3fn", *FLOATS), *grids)
    permutation = _permutation(settings, shards, f"{name}_g_idx", shape[1], block[1])

    def build(builder: Builder) -> QTensor:
        data, scales = shards.read(codes), shards.read(scale).reshape(grid)
        dtype = scales.dtype if scales.dtype.name in FLOATS else jnp.bfloat16
        offset = shards.read(zero) if zero in shards else None
        if offset is not None and zero_is_packed:
            offset = signed_codes(_unpack(offset.T, bits, grid[0], is_padded), bits).T
        if offset is not None and not affine and offset.astype(np.float32).any():
            raise ValueError(f"{zero!r} is not all zeros, and {settings.where} says symmetric.")
        if stored == "int8":
            _check_range(data, bits, settings)
        if offset is not None and affine:
            _check_range(offset, bits, settings)

        def read(rows: slice) -> list[np.ndarray]:
            if stored not in ("int32", "uint8"):
                return [data[rows] if integer else data[rows].view(np.uint8)]
            unpacked = _unpack(data[rows], bits, shape[1], is_padded)
            return [signed_codes(unpacked, bits) if integer else unpacked]

        factor = None
        if global_scale in shards.claimed:
            with np.errstate(divide="ignore"):  # The tool divides by its global scale.
                factor = 1 / shards.read(global_scale).reshape(1, 1)
        return builder.quantized(
            Scheme(fmt, block, symmetric=not affine),
            shape,
            dtype,
            read,
            scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales,
            offset.reshape(grid) if offset is not None and affine else None,
            factor,
            permutation=permutation,
        )

    return StoredWeight(name, codes, build)


def _permutation(
    settings: Config, shards: Shards, name: str, inputs: int, group: int | None
) -> np.ndarray | None:
    if group and str(settings.values.get("actorder")).lower() in ("true", "group", "dynamic"):
        shards.describe(name)  # This raises if the order is missing.
    if name in shards:
        shards.expect(name, ("int32", "int64"), (inputs,))
        if (shards.read(name) == -1).all():  # The tool never filled in the order.
            return None
    return activation_order(shards, name, inputs, group)


def _check_range(values: np.ndarray, bits: int, settings: Config) -> None:
    if bits < 8 and not -(2 ** (bits - 1)) <= values.min() <= values.max() < 2 ** (bits - 1):
        raise ValueError(
            f"it has codes from {values.min()} to {values.max()}, and {settings.where} gives it "
            f"{bits} bits."
        )
