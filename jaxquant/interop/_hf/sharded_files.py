"""The tensors of a checkpoint in Hugging Face's layout, across its safetensors files."""

import contextlib
import dataclasses
import glob
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxquant._core import path_names
from jaxquant._core.types import Shape
from jaxquant._files import manifest
from jaxquant._files.tensor_file import TensorFile
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop._building import Builder
from jaxquant.interop._hf.activations import FloatInputs, Inputs
from jaxquant.interop._hf.config import Config

type Fetch = Callable[[Sequence[str]], Path]

FLOATS = ("float16", "bfloat16", "float32")
ADVICE = "Check that the config and the weights come from the same checkpoint."
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards:
    """The open safetensors files of a checkpoint, which close with `stack`.

    Attributes:
        files: the file that holds each tensor.
        claimed: the tensors that `expect` has found to be parts of quantized weights.
    """

    def __init__(self, fetch: Fetch, stack: contextlib.ExitStack) -> None:
        self.files: dict[str, TensorFile] = {}
        self.claimed: set[str] = set()
        paths, listed = _find(fetch)
        for path in paths:
            file = stack.enter_context(TensorFile(path))
            if manifest.KEY in file.metadata:
                raise ValueError(f"{path} was written by jq.save. Open it with jq.load.")
            for name in file.names:
                if (other := self.files.setdefault(name, file)) is not file:
                    raise ValueError(f"{other.path} and {path} both hold tensor {name!r}. {ADVICE}")
        for name, path in listed.items():
            if name not in self.files:
                raise ValueError(
                    f"{path} lacks tensor {name!r}, which the index lists. Download both again."
                )
        self._where = paths[0] if len(paths) == 1 else paths[0].parent

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def prefixes_of(self, suffix: str) -> list[str]:
        """Return the part before `suffix`, which may be empty, of each name that ends in it."""
        return [n.removesuffix(suffix) for n in self.files if f".{n}".endswith(f".{suffix}")]

    def describe(self, name: str) -> jax.ShapeDtypeStruct:
        if name not in self:
            raise ValueError(f"{self._where} lacks tensor {name!r}. {ADVICE}")
        return self.files[name].describe(name)

    def matrix(self, name: str) -> Shape:
        """Return the shape of a tensor that must be a matrix."""
        if len(shape := self.describe(name).shape) != 2 or 0 in shape:
            raise self.error(name, f"has shape {shape}, and only matrices are supported")
        return shape

    def expect(self, name: str, dtypes: Collection[str], *shapes: Shape) -> None:
        """Claim a part of a quantized weight, which must have one of `dtypes` and any `shapes`."""
        found = self.describe(name)
        if found.dtype.name not in dtypes:
            raise self.error(name, f"has type {found.dtype}, and should have {' or '.join(dtypes)}")
        if shapes and found.shape not in shapes:
            implied = f"the config and the layer's other tensors imply {shapes[0]}"
            raise self.error(name, f"has shape {found.shape}, and {implied}")
        self.claimed.add(name)

    def read(self, name: str) -> np.ndarray:
        return self.files[name].read(name)

    def optional(self, name: str) -> np.ndarray | None:
        return self.read(name) if name in self else None

    def place(self, name: str) -> str:
        return f"{self.files[name].path}: tensor {name!r}"

    def error(self, name: str, fault: str) -> ValueError:
        return ValueError(f"{self.place(name)} {fault}. {ADVICE}")


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A quantized weight whose tensors have the right shapes, and have yet to be read.

    Attributes:
        name: the weight's name in the float checkpoint.
        codes: the name of the tensor that holds its codes.
        inputs: how its layer quantizes its inputs, if it does.
    """

    name: str
    codes: str
    build: Callable[[Builder], QTensor]
    inputs: Inputs | FloatInputs | None = None


def _find(fetch: Fetch) -> tuple[list[Path], dict[str, Path]]:
    """Find the safetensors files, and the file that any index lists for each tensor."""
    folder = fetch([_SINGLE, "*.safetensors.index.json"])
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE], {}
    indexes = _named(folder, "*.safetensors.index.json")
    if (folder / _INDEX) in indexes or len(indexes) == 1:
        index = Config.read(indexes[0] if len(indexes) == 1 else folder / _INDEX)
        places = index.get("weight_map", dict, None)
        if not places or not all(map(_is_inside, places.values())):
            raise index.error("weight_map", "an object that gives each tensor a file in its folder")
        shards = sorted(set(places.values()))
        folder = fetch([glob.escape(shard) for shard in shards])
        if missing := [shard for shard in shards if not (folder / shard).is_file()]:
            name = next(name for name, shard in places.items() if shard in missing)
            raise FileNotFoundError(
                f"{folder} lacks {path_names.listed(missing)}, so that tensors such as {name!r} "
                f"are missing. Download all {len(shards)} shards that its index lists."
            )
        return [folder / shard for shard in shards], {n: folder / s for n, s in places.items()}

    # AutoGPTQ names its one file after the scheme.
    folder = fetch(["*.safetensors"])
    files = _named(folder, "*.safetensors")
    if len(files) == 1 and not re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.", files[0].name):
        return files, {}
    raise FileNotFoundError(
        f"{folder} has neither {_SINGLE} nor {_INDEX}. Download the index of any shards, or "
        "convert weights of another format with save_pretrained."
    )


def _named(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden "._" file beside each one that it copies.
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _is_inside(shard: object) -> bool:
    return (
        isinstance(shard, str) and not Path(shard).is_absolute() and ".." not in Path(shard).parts
    )
