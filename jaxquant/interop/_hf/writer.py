"""The public function that writes checkpoints in Hugging Face's layout.

The `safetensors` library takes a whole shard at once, so the files are written here, by pieces.
"""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxquant._core import blocks, usage
from jaxquant._core.types import Shape
from jaxquant._files.fields import Record
from jaxquant._files.tensor_file import DTYPES, PathName, as_path
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.served_qtensor import ServedQTensor
from jaxquant.interop import _drafts, _exporting
from jaxquant.interop._exporting import Exported
from jaxquant.interop._hf import config_writing, layer_writing
from jaxquant.interop._hf.config import Config
from jaxquant.interop._hf.layer_writing import Piecewise
from jaxquant.interop._hf.orientation import is_table, is_token_table, is_transposed

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Readers would take these for the settings of the new checkpoint.
_SIDE_FILES = ("quant_config.json", "quantize_config.json", "hf_quant_config.json")
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A checked weight, without its values.

    Attributes:
        name: its name in the checkpoint.
        source: its name in `weights`.
        group: the settings of its layer, if it is quantized.
        tensors: the shape and dtype of each tensor that it is stored as.
    """

    name: str
    source: str
    shape: Shape
    group: Record | None
    tensors: dict[str, tuple[Shape, np.dtype]]

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())


def save_huggingface(
    folder: PathName,
    weights: Mapping[str, Exported],
    *,
    config: Mapping[str, object],
    max_shard_bytes: int = 5 * 10**9,
) -> None:
    """Write a checkpoint in compressed-tensors' format. This is the inverse of `load_huggingface`.

    Codes and scales go out unchanged, with the activations that a weight carries. A weight that the
    format cannot hold raises before anything is written, and a failed save leaves an earlier
    checkpoint as it was. Without any QTensor, the result is a float checkpoint.

    Args:
        folder: where the config, the shards and their index go. They replace those of an earlier
            checkpoint there, and other files, such as a tokenizer's, stay.
        weights: QTensors and arrays by the checkpoint's names, as `state_dict` gives them. A
            linear weight is (out, in).
        config: the dict in the model's config.json. Its `quantization_config` is written anew.
            Transformers cannot tie a quantized table, so that is stored again as `lm_head`.
        max_shard_bytes: a file's tensors take at most this much, unless one weight is larger.

    >>> import tempfile
    >>> weights = {"up.weight": jq.quantize(jnp.ones((8, 64)), jq.Scheme("int4", (1, 32)))}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jq.interop.save_huggingface(folder, weights, config={})
    ...     jq.interop.load_huggingface(folder)["up.weight"].scheme
    Scheme('int4', (1, 32))
    """
    folder, names = as_path(folder), _exporting.names_of(weights)
    if not blocks.is_integer(max_shard_bytes) or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes must be a positive integer, got {max_shard_bytes!r}.")
    settings = config_writing.parsed(config)
    entries = _plan(weights, names, settings)
    groups = {entry.layer: entry.group for entry in entries if entry.group}
    floats = [entry.layer for entry in _matrices(entries) if not entry.group]
    has_cache_scales = any(name.endswith(".k_scale") for name in names)
    text = config_writing.encode(settings, groups, floats, has_cache_scales)
    shards = _shards(entries, max_shard_bytes)

    def pieces_of(entry: _Entry) -> Iterable[tuple[str, Iterable[np.ndarray]]]:
        # Each weight is fetched anew, since a mapping may make its tensors on demand.
        tensors, _ = _encode(entry.name, weights[entry.source])
        return [(name, tensors[name].pieces) for name in entry.tensors]

    with _drafts.draft_of_folder(folder, _earlier_files(folder).__contains__, _CONFIG) as draft:
        for file, shard in shards.items():
            _write(draft / file, shard, pieces_of)
        if len(shards) > 1:
            places = {n: file for file, shard in shards.items() for e in shard for n in e.tensors}
            total = sum(entry.size for entry in entries)
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (draft / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
        (draft / _CONFIG).write_text(text)


def _earlier_files(folder: Path) -> set[str]:
    """The files of the checkpoint in `folder`. It raises for others that an export would ruin."""
    names = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
    if weights := set(filter(_WEIGHTS.fullmatch, names)):
        shards = _json_in(folder / _INDEX).get("weight_map", {}).values()
        own = {name for name in shards if name.endswith(".safetensors")}
        return weights | own | {_CONFIG, *_SIDE_FILES}
    others = sorted(names.intersection(_SIDE_FILES))
    if _CONFIG in names and not _json_in(folder / _CONFIG).keys() & {"model_type", "architectures"}:
        others.append(_CONFIG)
    if others:
        raise FileExistsError(
            f"{folder} holds no checkpoint, but it has {', '.join(others)}, which an export would "
            "replace. Export to another folder, or move that away."
        )
    return {_CONFIG}


def _json_in(path: Path) -> Record:
    """The object in a JSON file, or an empty one if there is none to read."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _is_table(name: str, weight: QTensor) -> bool:
    """A checkpoint records no classes, so names decide. Of tables, only a tied one has inputs."""
    return is_token_table(name) or (is_table(name) and not isinstance(weight, ServedQTensor))


def _encode(name: str, value: object) -> tuple[dict[str, Piecewise], Record | None]:
    """Check a weight. Return its tensors by name, and its layer's settings if it is quantized."""
    with usage.named(name):
        weight = _exporting.checked(value)
        if not isinstance(weight, QTensor):
            if weight.dtype.name not in _KINDS:
                raise TypeError(f"safetensors has no {weight.dtype}. Cast it to a wider type.")
            return {name: Piecewise.of(weight)}, None
        if not name.endswith(".weight"):
            raise ValueError(
                'compressed-tensors quantizes only tensors that are named "<layer>.weight". Rename '
                "it, as jq.interop.state_dict does, or keep it float."
            )
        layer = layer_writing.encode(weight, is_table=_is_table(name, weight))
    return {name.removesuffix("weight") + end: t for end, t in layer.tensors.items()}, layer.group


def _plan(weights: Mapping[str, Exported], names: Sequence[str], config: Record) -> list[_Entry]:
    """Check every weight, and say how it is stored. This clears a tie that `config` cannot keep."""

    def entry_of(name: str, source: str) -> _Entry:
        tensors, group = _encode(name, value := weights[source])
        if group and is_transposed(Config("config", config), None, name, value.shape):
            raise ValueError(
                f"{name}: its layer is a Conv1D, which compressed-tensors does not quantize. Pass "
                "jq.dequantize of it."
            )
        # An imported weight has the file's own input scale beside it, which is then written.
        own = name.removesuffix("weight") + "input_scale"
        if group and own in tensors and own in names_set:
            _require_same_scale(own, weights[own], tensors.pop(own))
        shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        return _Entry(name, source, value.shape, group, shapes)

    names_set = set(names)
    entries = [entry_of(name, name) for name in names]
    matrices = {entry.layer: entry.shape for entry in _matrices(entries)}
    quantized = [entry.layer for entry in entries if entry.group]
    if table := config_writing.untie(config, matrices, quantized):
        entries.append(entry_of(f"{config_writing.HEAD}.weight", f"{table}.weight"))
    owners: dict[str, str] = {"__metadata__": "safetensors' header"}
    for entry in entries:
        for name in entry.tensors:
            if (other := owners.setdefault(name, entry.name)) != entry.name:
                raise ValueError(f"{other} and {entry.name} both need the name {name!r}. Drop one.")
    return entries


def _require_same_scale(name: str, given: object, carried: Piecewise) -> None:
    with usage.named(name):
        scale = np.asarray(_exporting.checked(given), np.float32)
    [own] = carried.pieces
    if scale.size != 1 or not np.allclose(scale, own, rtol=1e-6, atol=0):
        raise ValueError(f"{name} differs from the scale {own} that its weight carries. Drop it.")


def _matrices(entries: Iterable[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if len(entry.shape) == 2 and entry.name != entry.layer]


def _shards(entries: Iterable[_Entry], most: int) -> dict[str, list[_Entry]]:
    """Fill one file after another. A weight's codes and scales stay together."""
    shards: list[list[_Entry]] = []
    room = -1
    for entry in entries:
        if entry.size > room:
            shards.append([])
            room = most
        shards[-1].append(entry)
        room -= entry.size
    if len(shards) == 1:
        return {_SINGLE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}


def _write(
    path: Path,
    entries: Sequence[_Entry],
    pieces_of: Callable[[_Entry], Iterable[tuple[str, Iterable[np.ndarray]]]],
) -> None:
    """Write one safetensors file."""
    tensors = [(name, *like) for entry in entries for name, like in entry.tensors.items()]
    header: Record = {"__metadata__": {"format": "pt"}}
    end = 0
    # The widest dtypes come first, so that each tensor is aligned for a memory map.
    for name, shape, dtype in sorted(tensors, key=lambda tensor: -tensor[2].itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _KINDS[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as stream:
        first = stream.write(len(text).to_bytes(8, "little") + text)
        for entry in _exporting.progress(entries):
            for name, pieces in pieces_of(entry):
                stream.seek(first + header[name]["data_offsets"][0])
                for piece in pieces:
                    stream.write(_exporting.as_bytes(piece))
