"""Loads a Llama from a Hugging Face checkpoint or a GGUF file, without PyTorch or transformers.

model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=jnp.bfloat16)
model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", recipe="w4a16")
model = load_model("SmolLM2-135M-Instruct-Q4_0.gguf")
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llama_gguf
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from llama import Config, Llama
from llama_files import CheckpointError, fetch, read_json, reading

import jaxquant as jq

type Source = str | os.PathLike[str]
type Rules = jq.Recipe | str | Mapping[str, jq.Recipe | str | None]

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
# Rope's frequencies follow from the config. A weight carries the scale of its input, and the
# cache stays float.
_UNUSED = (
    "inv_freq",
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "k_scale",
    "v_scale",
)


def _settings(source: Source) -> dict[str, Any]:
    if llama_gguf.is_gguf(source):
        return llama_gguf.read_config(source)
    return read_json(fetch(source, ["config.json"]) / "config.json")


def load_config(source: Source) -> Config:
    """The sizes of the Llama in a folder, on the hub or in a GGUF file. Downloads no weights."""
    settings = _settings(source)
    model_type = settings.get("model_type")
    if str(model_type).lower() != "llama":
        raise CheckpointError(
            f"{source} is not a Llama: its model type is {model_type!r}. Choose a model of type "
            "'llama', such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    try:
        return Config.from_dict(settings)
    except ValueError as error:
        raise CheckpointError(f"In the config of {source}, {error}") from error


def abstract_model(config: Config, dtype: DTypeLike, scan: bool) -> Llama:
    """The float model's shapes, with no time or memory spent on random weights."""
    return nnx.eval_shape(lambda: Llama(config, dtype=dtype, scan=scan, rngs=nnx.Rngs(0)))


def is_quantized(model: Llama) -> bool:
    return bool(nnx.state(model, jq.nnx.Quantized))


def load_model(
    source: Source,
    *,
    recipe: Rules | None = None,
    dtype: DTypeLike = jnp.float32,
    scan: bool = False,
) -> Llama:
    """The Llama in a folder, on the hub or in a GGUF file. `dtype` and `scan` are as for `Llama`.

    Weights that are quantized there keep their codes, and quantize their inputs as it says. A
    `recipe` quantizes a float checkpoint while it is read, and its globs match the tensors' names.
    """
    config = load_config(source)
    model = abstract_model(config, dtype, scan)
    parameters = dict(nnx.to_flat_state(nnx.state(model)))
    names = {path: tensor_names(path, config) for path in parameters}
    shapes: dict[str, tuple[int, ...]] = {}
    for path, parameter in parameters.items():
        shape = parameter.shape[1:] if _is_stacked(path) else parameter.shape
        shapes |= dict.fromkeys(names[path], shape[::-1] if path[-1] == "kernel" else shape)

    tensors = _read_tensors(source, config, dtype, recipe)
    if config.tie_word_embeddings:
        _tie(source, tensors)
    _check(source, tensors, shapes)
    weights = {}
    for path in parameters:
        layers = [tensors.pop(name) for name in names[path]]
        if path[-1] == "kernel":  # PyTorch stores (out, in), and Flax (in, out).
            layers = [layer.T for layer in layers]
        weights[path] = _stack(source, names[path], layers) if _is_stacked(path) else layers[0]
    with reading():
        return jq.nnx.load_weights(model, weights)


def tensor_names(path: Sequence[Any], config: Config) -> list[str]:
    """A parameter's name in a checkpoint, or one name for each layer of a stacked parameter."""
    *modules, leaf = map(str, path)
    name = ".".join([*modules, "bias" if leaf == "bias" else "weight"])
    if _is_stacked(path):
        rest = name.removeprefix("layers.")
        return [f"model.layers.{layer}.{rest}" for layer in range(config.num_hidden_layers)]
    return [name if name == _HEAD else f"model.{name}"]


def _is_stacked(path: Sequence[Any]) -> bool:
    return path[0] == "layers" and not isinstance(path[1], int)


def _read_tensors(
    source: Source, config: Config, dtype: DTypeLike, recipe: Rules | None
) -> dict[str, Any]:
    # The GPU kernels take codes of 4 and 8 bits, while a CPU takes any.
    options: dict[str, Any] = {"dtype": dtype, "widen": jax.default_backend() == "gpu"}
    with reading():
        if llama_gguf.is_gguf(source):
            if recipe is not None:
                raise ValueError(f"{source} is a GGUF file, and recipe= takes safetensors.")
            return llama_gguf.read_tensors(source, config.head_dim, **options)
        tensors = jq.interop.load_huggingface(source, recipe=recipe, **options)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED)}


def _alike(a: Any, b: Any) -> bool:
    """Whether both are arrays, or both QTensors of one scheme."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _stack(source: Source, names: Sequence[str], layers: Sequence[Any]) -> Any:
    for name, layer in zip(names, layers, strict=True):
        if not _alike(layer, layers[0]):
            raise CheckpointError(
                f"In {source}, {name} is quantized differently from {names[0]}, so the layers "
                "cannot be stacked. Do without scan, or choose a file of one type, such as Q8_0."
            )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def _tie(source: Source, tensors: dict[str, Any]) -> None:
    """Leaves one embedding, which a tied checkpoint may store under either name or both."""
    if _HEAD not in tensors:
        return
    head = tensors.pop(_HEAD)
    embedding = tensors.setdefault(_EMBEDDING, head)
    if not (
        _alike(head, embedding) and jax.tree.all(jax.tree.map(np.array_equal, head, embedding))
    ):
        raise CheckpointError(
            f"In {source}, {_HEAD} differs from {_EMBEDDING}, but config.json ties them. "
            "Set tie_word_embeddings to false."
        )


def _check(
    source: Source, tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises, in the checkpoint's own names, unless it holds just these tensors."""
    advice = "Check that the config and the weights come from the same model."
    if missing := sorted(shapes.keys() - tensors.keys()):
        raise CheckpointError(f"{source} lacks the tensor {_some(missing)}. {advice}")
    for name, shape in shapes.items():
        if (found := tensors[name]).shape != shape or not jnp.issubdtype(found.dtype, jnp.floating):
            raise CheckpointError(
                f"In {source}, {name} has shape {found.shape} and type {found.dtype}, but the "
                f"config implies floats of shape {shape}. {advice}"
            )
    # Skipping a bias or a layer would give a model that runs and is wrong. AutoGPTQ gives every
    # layer a bias, though, if only of zeros.
    unused = sorted(tensors.keys() - shapes.keys())
    if unused := [n for n in unused if not n.endswith(".bias") or np.asarray(tensors[n]).any()]:
        raise CheckpointError(
            f"{source} has the tensor {_some(unused)}, for which its config leaves no place. "
            f"{advice}"
        )


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
