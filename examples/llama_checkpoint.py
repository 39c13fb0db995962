"""Loads a Llama from a Hugging Face checkpoint, without PyTorch or transformers.

model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=jnp.bfloat16)
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike
from llama import Config, Llama
from llama_files import CheckpointError, fetch, read_json
from tqdm import tqdm

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def load_config(source: str | os.PathLike[str]) -> Config:
    """The sizes of the Llama that a folder or a hub name holds. Downloads no weights."""
    config = read_json(fetch(source, ["config.json"]) / "config.json")
    model_type = config.get("model_type")
    if str(model_type).lower() != "llama":
        raise CheckpointError(
            f"{source} is not a Llama: its config.json has model_type {model_type!r}. Choose a "
            "model of type 'llama', such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.get(key):
            raise CheckpointError(
                f"{source} is already quantized: its config.json has {key!r}. "
                "Give the float checkpoint that it was made from."
            )
    try:
        return Config.from_dict(config)
    except ValueError as error:
        raise CheckpointError(f"In the config.json of {source}, {error}") from error


def load_model(
    source: str | os.PathLike[str], *, dtype: DTypeLike = jnp.float32, scan: bool = False
) -> Llama:
    """The Llama that a folder or a hub name holds. `dtype` and `scan` are as for `Llama`."""
    config = load_config(source)
    # Abstract, so that no time or memory goes on random weights.
    model = nnx.eval_shape(lambda: Llama(config, dtype=dtype, scan=scan, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)
    parameters = dict(nnx.to_flat_state(state))
    names = {path: tensor_names(path, config) for path in parameters}

    shapes: dict[str, tuple[int, ...]] = {}
    for path, parameter in parameters.items():
        shape = parameter.shape[1:] if _is_stacked(path) else parameter.shape
        shapes |= dict.fromkeys(names[path], shape[::-1] if path[-1] == "kernel" else shape)

    loaded = {}
    with contextlib.ExitStack() as stack:
        tensors = _Tensors(source, stack)
        if config.tie_word_embeddings:
            tensors.tie()
        tensors.check(shapes)
        for path in tqdm(parameters, desc="loading weights", leave=False, disable=None):
            arrays = [tensors.read(name) for name in names[path]]
            if path[-1] == "kernel":  # PyTorch stores (out, in), and Flax (in, out).
                arrays = [array.T for array in arrays]
            value = np.stack(arrays) if _is_stacked(path) else arrays[0]
            loaded[path] = nnx.Param(jnp.asarray(value, dtype))
    return nnx.merge(graph, nnx.from_flat_state(loaded))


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


def _weight_files(source: str | os.PathLike[str]) -> list[Path]:
    folder = fetch(source, [_SINGLE_FILE, _INDEX])
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX).is_file():
        raise CheckpointError(
            f"{source} has neither {_SINGLE_FILE} nor {_INDEX}. If its weights are PyTorch .bin "
            "files, convert them with transformers' save_pretrained."
        )
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / _INDEX} has no weight_map. Download it again.")
    shards = sorted(set(map(str, weight_map.values())))
    folder = fetch(source, shards)
    if missing := [shard for shard in shards if not (folder / shard).is_file()]:
        raise CheckpointError(
            f"{source} lacks {_some(missing)}, which {_INDEX} lists. Download it again."
        )
    return [folder / shard for shard in shards]


class _Tensors:
    """A checkpoint's tensors across its shards, read one at a time to spare memory."""

    def __init__(self, source: str | os.PathLike[str], stack: contextlib.ExitStack) -> None:
        self._source = source
        self._places: dict[str, tuple[Any, str]] = {}  # The open file, and the name within it.
        for path in _weight_files(source):
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"Cannot read {path} ({error}). Download it again; in a git clone, "
                    "run `git lfs pull`."
                ) from error
            names = file.keys()
            # Old checkpoints also store rope's frequencies, which follow from the config.
            self._places |= {name: (file, name) for name in names if not name.endswith("inv_freq")}

    def read(self, name: str) -> np.ndarray:
        file, key = self._places[name]
        return file.get_tensor(key)

    def tie(self) -> None:
        """Leaves one embedding, which a tied checkpoint may store under either name or both."""
        if _HEAD not in self._places:
            return
        self._places.setdefault(_EMBEDDING, self._places[_HEAD])
        if not np.array_equal(self.read(_HEAD), self.read(_EMBEDDING)):
            raise CheckpointError(
                f"In {self._source}, {_HEAD} differs from {_EMBEDDING}, but config.json ties "
                "them. Set tie_word_embeddings to false."
            )
        del self._places[_HEAD]

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless the files hold exactly these float tensors. Reads only their headers."""
        advice = "Check that config.json and the weights come from the same model."
        if missing := sorted(shapes.keys() - self._places.keys()):
            raise CheckpointError(f"{self._source} lacks the tensor {_some(missing)}. {advice}")
        for name, shape in shapes.items():
            file, key = self._places[name]
            header = file.get_slice(key)
            if header.get_dtype() not in ("BF16", "F16", "F32", "F64"):
                raise CheckpointError(
                    f"{self._source} is already quantized: {name} has type {header.get_dtype()}. "
                    "Give the float checkpoint that it was made from."
                )
            if tuple(header.get_shape()) != shape:
                raise CheckpointError(
                    f"In {self._source}, {name} has shape {tuple(header.get_shape())}, but "
                    f"config.json implies {shape}. {advice}"
                )
        # Skipping a bias or a layer would give a model that runs and is wrong.
        if unused := sorted(self._places.keys() - shapes.keys()):
            raise CheckpointError(
                f"{self._source} has the tensor {_some(unused)}, for which its config.json "
                f"leaves no place. {advice}"
            )


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
