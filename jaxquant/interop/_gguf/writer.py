"""The public function that writes GGUF files."""

import collections
import math
from collections.abc import Iterable, Mapping

import numpy as np

from jaxquant._core import extras, usage
from jaxquant._files.tensor_file import DTYPES, PathName, as_path
from jaxquant._ops.qtensor import QTensor
from jaxquant.interop import _drafts, _exporting
from jaxquant.interop._exporting import Exported
from jaxquant.interop._gguf import block_writing, header_writing
from jaxquant.interop._gguf.header_writing import PURPOSE, Place

_PLAIN = {DTYPES[kind]: kind for kind in ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")}
_MOST_AXES = 4
_LONGEST_NAME = 63  # llama.cpp refuses a file with a longer one.


def save_gguf(
    path: PathName, weights: Mapping[str, Exported], *, metadata: Mapping[str, object]
) -> None:
    """Write a GGUF file, for llama.cpp. This is the inverse of `load_gguf` and `gguf_metadata`.

    Codes and scales go out unchanged. A weight that matches none of GGUF's types raises before
    anything is written, and a failed save leaves an earlier file as it was.

    Args:
        path: the file to write or replace.
        weights: QTensors and arrays by the file's names. A linear weight is (out, in).
        metadata: the number, string, bool or list under each key. Python's numbers get the 32-bit
            types that llama.cpp expects, and NumPy's keep their own.

    >>> import tempfile
    >>> q4_0 = jq.Scheme("int4", (32,), scale_dtype="float16")
    >>> weights = {"blk.0.ffn_up.weight": jq.quantize(jnp.ones((8, 64)), q4_0)}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/model.gguf"
    ...     jq.interop.save_gguf(path, weights, metadata={"general.architecture": "llama"})
    ...     jq.interop.load_gguf(path)["blk.0.ffn_up.weight"].scheme == q4_0
    True
    """
    path, names = as_path(path), _exporting.names_of(weights)
    pairs = header_writing.encode_metadata(metadata)
    alignment = header_writing.alignment_of(metadata)
    # The two ternary types have one scheme, and so the file's own type decides.
    dense = extras.require("gguf", PURPOSE).LlamaFileType.MOSTLY_TQ1_0
    preferred = "TQ1_0" if metadata.get("general.file_type") == dense else "TQ2_0"
    places = [place for name in names for place, _ in _encode(name, weights[name], preferred)]
    for name, count in collections.Counter(place.name for place in places).items():
        if count > 1:
            raise ValueError(f"An NVFP4 weight needs the name {name!r} for its tensor scale.")
    with _drafts.draft_of_file(path) as draft, open(draft, "wb") as stream:
        stream.write(header_writing.encode(pairs, places, alignment))
        # Each weight is fetched anew, since a mapping may make its tensors on demand.
        for name in _exporting.progress(names):
            for place, pieces in _encode(name, weights[name], preferred):
                for piece in pieces:
                    stream.write(_exporting.as_bytes(piece))
                stream.write(bytes(-place.size % alignment))


def _encode(name: str, value: object, preferred: str) -> list[tuple[Place, Iterable[np.ndarray]]]:
    """Check a weight. Return the place and the pieces of each tensor that it is stored as."""
    with usage.named(name):
        weight = _exporting.checked(value)
        if len(name.encode()) > _LONGEST_NAME:
            raise ValueError(f"llama.cpp takes names of up to {_LONGEST_NAME} bytes. Shorten it.")
        if weight.ndim > _MOST_AXES:
            raise ValueError(f"it has {weight.ndim} axes. Reshape it to {_MOST_AXES} or fewer.")
        if isinstance(weight, QTensor):
            kind, pieces, factor = block_writing.encode(weight, preferred)
        elif weight.dtype.name in _PLAIN:
            kind, pieces, factor = (
                _PLAIN[weight.dtype.name],
                map(_exporting.on_host, [weight]),
                None,
            )
        else:
            raise TypeError(f"GGUF has no {weight.dtype}. Cast it to one of {', '.join(_PLAIN)}.")
    length, size = header_writing.block_of(kind)
    own = Place(name, kind, weight.shape, math.prod(weight.shape) // length * size), pieces
    if factor is None:
        return [own]
    return [own, *_encode(name.removesuffix(".weight") + ".scale", factor, preferred)]
