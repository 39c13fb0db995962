"""The bytes of a GGUF header, which are all known before a file is opened.

The `gguf` library's writer is not used: it has no empty lists, and it loses a full disk's errno.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._core import extras, usage
from jaxquant._core.types import Shape

type _Values = Sequence[Any] | np.ndarray  # These are what a user gave, and are yet to be checked.

PURPOSE = "Writing a GGUF file"
_VERSION = 3
# These describe the shards that a model was read from, and the export is one file.
_OF_SHARDS = ("split.no", "split.count", "split.tensors.count")
# llama.cpp checks each key's type. Its single integers are unsigned and its lists are signed.
_INTEGERS = ("uint32", "int32", "uint64", "int64")
_LISTED_INTEGERS = ("int32", "uint32", "int64", "uint64")
_SIGNED_KEYS = "general.sampling."


class Place(NamedTuple):
    """A tensor's name, type and shape in NumPy's order, and its size in bytes."""

    name: str
    kind: str
    shape: Shape
    size: int


def block_of(kind: str) -> tuple[int, int]:
    """Return the number of elements in one block of the type `kind`, and that of its bytes."""
    gguf = extras.require("gguf", PURPOSE)
    if kind not in gguf.GGMLQuantizationType.__members__:
        raise ValueError(f"this release of the gguf package does not know {kind}. Upgrade it.")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def alignment_of(metadata: Mapping[str, object]) -> int:
    """Return the number of bytes at a multiple of which each tensor starts."""
    default = extras.require("gguf", PURPOSE).GGUF_DEFAULT_ALIGNMENT
    value = metadata.get("general.alignment", default)
    if not isinstance(value, int | np.uint32) or not 8 <= value < 2**32 or value.bit_count() != 1:
        raise ValueError(f"general.alignment must be a power of two from 8 up, got {value!r}.")
    return int(value)


def encode_metadata(metadata: Mapping[str, object]) -> list[bytes]:
    """Return each key with its type and value."""
    if not isinstance(metadata, Mapping):
        raise TypeError(
            f"metadata must be a dict, as gguf_metadata returns, got {type(metadata).__name__}."
        )
    pairs = []
    for key, value in metadata.items():
        if not isinstance(key, str) or not key:
            raise TypeError(f"Each key of metadata must be a name, got {key!r}.")
        if key not in _OF_SHARDS:
            integers = _LISTED_INTEGERS if key.startswith(_SIGNED_KEYS) else _INTEGERS
            with usage.named(f"The metadata key {key!r}"):
                pairs.append(_text(key) + b"".join(_values([value], integers)))
    return pairs


def encode(pairs: Sequence[bytes], places: Sequence[Place], alignment: int) -> bytes:
    """Return the header of a file with the metadata `pairs`, up to its first tensor."""
    kinds = extras.require("gguf", PURPOSE).GGMLQuantizationType
    pieces, start = [b"GGUF", struct.pack("<IQQ", _VERSION, len(places), len(pairs)), *pairs], 0
    for name, kind, shape, size in places:
        numbers = len(shape), *reversed(shape), kinds[kind], start
        pieces += [_text(name), struct.pack(f"<I{len(shape)}QIQ", *numbers)]
        start += size + -size % alignment
    header = b"".join(pieces)
    return header + bytes(-len(header) % alignment)


def _text(text: str | bytes) -> bytes:
    # Some vocabularies hold parts of characters.
    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _values(values: _Values, integers: Sequence[str]) -> tuple[bytes, bytes]:
    """Return the type that `values` share, and their bytes. `integers` has the types to try."""
    if all(isinstance(value, str | bytes) for value in values):
        name, data = "string", b"".join(map(_text, values))
    elif all(isinstance(value, list | tuple) or np.ndim(value) for value in values):
        name, data = "array", b"".join(map(_list, values))
    else:
        numbers = _numbers(values, integers)
        name, data = numbers.dtype.name, numbers.astype(numbers.dtype.name).tobytes()
    kinds = extras.require("gguf", PURPOSE).GGUFValueType
    if name.upper() not in kinds.__members__:
        raise TypeError(f"GGUF's metadata has no {name}. Cast it to float32.")
    return struct.pack("<I", kinds[name.upper()]), data


def _list(values: _Values) -> bytes:
    kind, data = _values(values, _LISTED_INTEGERS)
    return kind + struct.pack("<Q", len(values)) + data


def _numbers(values: _Values, integers: Sequence[str]) -> np.ndarray:
    """Return `values` in one dtype. NumPy's numbers keep theirs, and Python's get llama.cpp's."""
    types = set(map(type, values))
    if all(issubclass(kind, np.generic) for kind in types) or types == {bool}:
        return np.array(values)
    if bool not in types and all(issubclass(kind, int | np.integer) for kind in types):
        low, high = (int(end(values)) for end in (min, max))
        for dtype in integers:
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(values, dtype)
    elif all(issubclass(kind, int | float) for kind in types):
        with np.errstate(over="ignore"):
            narrow = np.array(values, np.float32)
        return (
            narrow if np.isfinite(narrow).sum() == np.isfinite(values).sum() else np.array(values)
        )
    shown = values[0] if len(values) == 1 else values
    raise TypeError(
        f"it holds {shown!r:.80}, and GGUF takes a number of up to 64 bits, a string, a bool, or "
        "a list of one of those. Convert it, or leave it out."
    )
