"""The public functions that read GGUF files."""

import dataclasses
import math
from collections.abc import Callable
from io import BufferedReader
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._core import checks, extras, usage
from jaxquant._files.tensor_file import AGAIN, DTYPES, PathName, aligned_empty, as_path
from jaxquant._ops.qtensor import QTensor, TwoLevelQTensor
from jaxquant._tensor.parts import per_matrix
from jaxquant.interop._building import Builder, Tensor, progress
from jaxquant.interop._gguf import header
from jaxquant.interop._gguf.block_types import QUANTIZED, REFUSED
from jaxquant.interop._gguf.header import Entry


def load_gguf(
    path: PathName,
    *,
    dtype: DTypeLike | None = None,
    widen: bool = False,
    keep: Callable[[str], bool] | None = None,
    two_levels: bool = True,
) -> dict[str, Tensor]:
    """Read the tensors of a GGUF file.

    Args:
        path: the file, or any one of a model's shards.
        dtype: what QTensors dequantize to, and float arrays are cast to. By default QTensors give
            float32, and arrays stay as they are.
        widen: store codes of 2 or 3 bits in 4, and of 5 to 7 bits in 8. The values are the same,
            and Hopper's own kernel takes them, which is faster for hundreds of tokens.
        keep: says of each name whether to read that tensor. By default all are read.
        two_levels: False gives the K types a float32 scale and offset for each block, as any other
            QTensor has. That takes up to 2.3 times the memory, and can be written to in a loop.

    Returns:
        The tensors by the file's names, in the shapes that `gguf.dequantize` gives. Quantized
        types are QTensors with the file's codes, and plain types are arrays. The tensor
        "<name>.scale" of an NVFP4 "<name>.weight" becomes that weight's `tensor_scale`.

    >>> weights = jq.interop.load_gguf("model-Q4_0.gguf")  # doctest: +SKIP
    >>> y = x @ weights["blk.0.ffn_up.weight"].T  # doctest: +SKIP
    """
    builder = Builder(dtype, widen)
    entries = header.read_all(as_path(path)).entries
    factors = _factors_of_weights(entries)
    absorbed = set(factors.values())
    entries = [e for e in entries if e not in absorbed and (keep is None or keep(e.name))]
    for entry in entries:
        if entry.kind not in QUANTIZED and entry.kind not in DTYPES:
            kind = f"{entry.kind}, {REFUSED[entry.kind]}" if entry.kind in REFUSED else entry.kind
            raise ValueError(
                f"{entry.path}: tensor {entry.name!r} has the unsupported type {kind}. "
                f"Choose a quantization of the model that has only {', '.join(QUANTIZED)}."
            )
    tensors = {}
    for entry in progress(entries):
        with open(entry.path, "rb") as stream, usage.named(f"{entry.path}: tensor {entry.name!r}"):
            stream.seek(entry.start)
            tensor = _tensor(builder, entry, stream)
            if isinstance(tensor, QTensor) and entry.name in factors:
                tensor = _with_factor(tensor, factors[entry.name])
            if isinstance(tensor, TwoLevelQTensor) and not two_levels:
                tensor = tensor._in_one_level()
            tensors[entry.name] = tensor
    return tensors


def gguf_metadata(path: PathName) -> dict[str, Any]:
    """Read a GGUF file's metadata, such as its model's sizes and its vocabulary.

    Args:
        path: the file, or any one of a model's shards.

    Returns:
        The number, string, bool or list under each key.

    >>> jq.interop.gguf_metadata("model-Q4_0.gguf")["general.architecture"]  # doctest: +SKIP
    'llama'
    """
    return header.read_all(as_path(path)).metadata


def _factors_of_weights(entries: list[Entry]) -> dict[str, Entry]:
    """Find the tensors by which llama.cpp multiplies the products of NVFP4 weights."""
    by_name = {entry.name: entry for entry in entries}
    names = {
        e.name: e.name.removesuffix(".weight") + ".scale" for e in entries if e.kind == "NVFP4"
    }
    return {weight: by_name[factor] for weight, factor in names.items() if factor in by_name}


def _with_factor(q: QTensor, entry: Entry) -> QTensor:
    """`q` with the tensor scale in `entry`, which has one number, or one for each expert."""
    if entry.kind != "F32" or entry.shape not in ((), (1,), q.shape[:-2]):
        raise ValueError(
            f"its factor {entry.name!r} must be one float32 number, or one for each expert, and "
            f"is {entry.kind} of shape {entry.shape}. Convert the model again."
        )
    factor = np.fromfile(entry.path, "<f4", math.prod(entry.shape), offset=entry.start)
    checks.require(entry.name, factor, np.isfinite, "must be finite: the file is damaged")
    factor = factor.reshape(entry.shape + (1,) * (q.ndim - len(entry.shape)))
    tensor_scale = per_matrix(jnp.asarray(factor), q._layout, q.scale.shape)
    return dataclasses.replace(q, tensor_scale=tensor_scale)


def _tensor(builder: Builder, entry: Entry, stream: BufferedReader) -> Tensor:
    if entry.kind in DTYPES:  # GGUF and safetensors have the same names for plain types.
        data = _fill(aligned_empty((entry.size,), np.uint8), stream)
        return builder.array(data.view(jnp.dtype(DTYPES[entry.kind])).reshape(entry.shape))
    gguf = extras.require("gguf", "Reading a GGUF file")
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.kind]]
    row_bytes = entry.size // math.prod(entry.shape[:-1])
    scheme, decode = QUANTIZED[entry.kind]

    def read(rows: slice) -> list[np.ndarray]:
        count = rows.stop - rows.start
        blocks = _fill(np.empty(count * row_bytes, np.uint8), stream).reshape(-1, block_bytes)
        with np.errstate(invalid="ignore"):  # The builder refuses scales that are not finite.
            return [array.reshape(count, -1) for array in decode(blocks)]

    return builder.quantized(scheme, entry.shape, np.float32, read)


def _fill(data: np.ndarray, stream: BufferedReader) -> np.ndarray:
    # A memory map would leave its pages in the process beside the result.
    if stream.readinto(data) != data.size:
        raise ValueError(f"the file was cut short while it was read. {AGAIN}")
    return data
