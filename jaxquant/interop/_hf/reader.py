"""Checkpoints in Hugging Face's layout: config.json beside safetensors files."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant._core import usage
from jaxquant._files.tensor_file import PathName
from jaxquant._layer.globs import Rules
from jaxquant._model import apply_methods
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree import placement
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant._pytree.weight_states import ServedWeight, why_chosen
from jaxquant._tensor.base import with_why
from jaxquant.interop._building import Builder, Tensor, progress
from jaxquant.interop._hf import (
    auto_round,
    bitsandbytes,
    compressed_tensors,
    float_weights,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    quantizing,
)
from jaxquant.interop._hf.activations import Inputs, warn_of_float_inputs
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.float_weights import FloatWeight
from jaxquant.interop._hf.hub import checkpoint_folder
from jaxquant.interop._hf.orientation import is_transposed
from jaxquant.interop._hf.sharded_files import FLOATS, Shards, StoredWeight

_METHODS = {
    "gptq": gptq.gptq_weights,
    "awq": gptq.awq_weights,
    "compressed-tensors": compressed_tensors.weights,
    "bitsandbytes": bitsandbytes.weights,
    "fp8": fp8.weights,
    "mxfp4": mxfp4.weights,
    "modelopt": modelopt.weights,
    "auto-round": auto_round.weights,
    "intel/auto-round": auto_round.weights,
}
# Early checkpoints of these methods have their settings in files of their own.
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_QUANTIZED_PART = re.compile(
    r"(.*[._])?(qweight|qzeros|g_idx|weight_(scale.*|global_scale|zero_point))|.*_packed"
    r"|(.*\.)?(SCB|absmax|nested_absmax|quant_map|quant_state\..*|(act|gelu_impl)\.scales)"
    r"|.*(_scale_inv|\.pre_quant_scale|\.svdquant_lora_[ab])"
)
_OF_ACTIVATIONS = re.compile(r"(.*\.)?(input|output|q|k|v)_(scale|zero_point)")


def load_huggingface(
    path: PathName,
    *,
    recipe: Rules | None = None,
    dtype: DTypeLike | None = None,
    activations: bool = True,
    device: jax.Device | None = None,
    widen: bool = False,
    revision: str | None = None,
) -> dict[str, Tensor]:
    """Read the tensors of a quantized or a float checkpoint, and with `recipe` quantize the floats.

    Args:
        path: a folder, or a name on the Hugging Face Hub.
        recipe: rules as in `jq.nnx.quantize_model`, whose globs match the checkpoint's names. Each
            weight is quantized as it is read, so the float model is never in memory. The recipes
            must need no data.
        dtype: what QTensors dequantize to, and float arrays are cast to. By default QTensors give
            the dtype that their tool does, and arrays stay as they are.
        activations: False leaves the inputs of every layer float.
        device: where the tensors are kept, if not on the default device, which does the work. A
            CPU keeps them in host memory, for a model that only several devices hold together.
        widen: store a file's codes of 2 or 3 bits in 4, and of 5 to 7 bits in 8, as in `load_gguf`.
        revision: a branch, tag or commit on the hub.

    Returns:
        The tensors, with the names and shapes of the float checkpoint. A quantized layer gives one
        QTensor, `<layer>.weight`, with the file's own codes. All other tensors are arrays.
        If the layer quantizes its inputs, its QTensor carries their scheme and any static scale,
        which `jq.nnx.load_weights` and `jq.fuse` follow.

    >>> weights = jq.interop.load_huggingface("owner/model", recipe="w4a16")  # doctest: +SKIP
    >>> y = x @ weights["model.layers.0.mlp.up_proj.weight"].T  # doctest: +SKIP
    """
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(
            f"device must be a JAX device, such as jax.devices('cpu')[0]; got {device!r}."
        )
    builder = Builder(dtype, widen, device)
    if recipe is not None:
        float_weights.require_no_data(recipe)
    fetch = functools.partial(checkpoint_folder, path, revision=revision)
    # An unsupported method is refused before its weights are downloaded.
    folder = fetch(["config.json", *_SIDE_FILES])
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give the checkpoint's own folder.")
    model = Config.read(folder / "config.json")
    method, config = _quantization(model, folder)
    named = [n for n in model.anywhere("dtype") + model.anywhere("torch_dtype") if n in FLOATS]
    builder = dataclasses.replace(builder, model_dtype=named[0]) if named else builder
    if method and recipe is not None:
        raise ValueError(
            f"{path} is already quantized, as {method}. Leave out recipe=, or give the float "
            "checkpoint that it was made from."
        )
    with contextlib.ExitStack() as stack, placement.without_mesh():
        shards = Shards(fetch, stack)
        found = _METHODS[method](config, shards) if method else ()
        weights = {weight.codes: weight for weight in found}
        names = [name for name in shards.files if name in weights or name not in shards.claimed]
        _check_unclaimed(shards, weights, method, config)
        inputs = {weight.name: weight.inputs for weight in weights.values() if activations}
        warn_of_float_inputs(str(folder), inputs)
        floats = {} if recipe is None else float_weights.chosen(recipe, model, shards)

        def nbytes(name: str) -> int:
            return (like := shards.describe(name)).size * like.dtype.itemsize

        tensors = _quantized(floats, shards, builder, activations)
        # The largest tensor is read first, when its temporary copy adds least to peak memory.
        for name in progress(
            sorted((n for n in names if n not in floats), key=nbytes, reverse=True)
        ):
            with usage.named(shards.place(name)):
                if name in weights:
                    q = weights[name].build(builder)
                    if isinstance(own := inputs.get(weights[name].name), Inputs):
                        q = own.carried_by(q)
                    flips = is_transposed(model, method, weights[name].name, q.shape)
                    tensors[name] = _transposed(q, (*range(q.ndim - 2), -1, -2)) if flips else q
                else:
                    # A cast would round the static scales of activations and of a KV cache.
                    cast = not name.endswith("_scale")
                    tensors[name] = builder.array(shards.read(name), cast)
    return {weights[name].name if name in weights else name: tensors[name] for name in names}


def _quantized(
    floats: dict[str, FloatWeight], shards: Shards, builder: Builder, activations: bool
) -> dict[str, Tensor]:
    """Read and quantize each of `floats`, under one progress bar."""
    tensors: dict[str, Tensor] = {}
    total = sum(weight.candidate.size for weight in floats.values())
    with apply_methods.progress("quantizing", total=total, unit=" weights", unit_scale=True) as bar:
        for name, weight in floats.items():
            with usage.named(shards.place(name)), apply_methods._default_numerics():
                q = quantizing.quantize(shards.files[name], name, weight, bar.update)
            q = builder.placed(q if builder.dtype is None else q.astype(builder.dtype))
            q = _transposed(q, np.argsort(weight.order).tolist())
            if activations and weight.plan.recipe.activations is not None:
                q = ServedQTensor.of(ServedWeight.of(q, weight.plan.recipe))
            tensors[name] = q
    return tensors


def _transposed(q: QTensor, order: Sequence[int]) -> QTensor:
    with placement.beside(q) as own:
        return with_why(own.transpose(order), why_chosen(q))


def _quantization(model: Config, folder: Path) -> tuple[str | None, Config]:
    """Find the quantization method, which is None for a float checkpoint, and its settings."""
    if model.values.get("quantization"):
        raise ValueError(
            f"{model.where} is MLX's, which is unsupported. Choose another checkpoint."
        )
    places = [model.part("quantization_config"), model.part("compression_config")]
    places.append(model.part("text_config").part("quantization_config"))
    config = next((place for place in places if place.values), None)
    implied = None
    for file, method in _SIDE_FILES.items():
        if (folder / file).is_file():
            side = Config.read(folder / file)
            side = side.part("quantization") if method == "modelopt" else side
            implied = method if config is None or method == "modelopt" else implied
            # The side file may be the only one that says how zero points are stored.
            config = side if config is None else Config(config.where, side.values | config.values)
    if config is None:
        return None, model
    if config.values.get("load_in_4bit") or config.values.get("load_in_8bit"):
        implied = "bitsandbytes"
    default = () if implied is None else (implied,)
    return config.choice("quant_method method", _METHODS, *default).removeprefix("intel/"), config


def _holds_codes(shards: Shards, name: str) -> bool:
    """Whether a tensor has one-byte numbers that mean nothing without their scales."""
    tensor = shards.describe(name)
    if tensor.dtype.itemsize > 1 or tensor.dtype == bool or _OF_ACTIVATIONS.fullmatch(name):
        return False
    if name.endswith("weight") or tensor.dtype.name.startswith("float8"):
        return True
    # Older models keep their attention masks as bytes of 0 and 1.
    return tensor.ndim > 1 and shards.read(name).view("uint8").max(initial=0) > 1


def _check_unclaimed(
    shards: Shards, weights: dict[str, StoredWeight], method: str | None, config: Config
) -> None:
    """Raise if codes or scales that no weight has claimed would come back as plain arrays."""
    quantized = {weight.name for weight in weights.values()}
    for name in shards.files:
        if name in shards.claimed:
            continue
        if name in quantized:
            raise shards.error(name, "is stored both as it is and as packed codes")
        if _QUANTIZED_PART.fullmatch(name) or _holds_codes(shards, name):
            if method and shards.describe(name).ndim > 2 and "expert" in name:
                raise ValueError(
                    f"{shards.place(name)} is quantized in a fused stack of experts, whose layout "
                    f"is unsupported for {method}. Choose a checkpoint with separate experts."
                )
            raise shards.error(
                name,
                f"is quantized, and not as part of a whole {method} weight in a supported layout"
                if method
                else f"is quantized, and {config.where} has no quantization_config",
            )
    if method and not weights and not config.values.get("kv_cache_scheme"):
        raise ValueError(
            f"{config.where} says {method}, and no tensor beside it is stored that way. If the "
            "weights are floats, remove the quantization_config."
        )
