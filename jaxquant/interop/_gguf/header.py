"""The header of a GGUF file, with every size checked against the file's own.

The types and their sizes are the `gguf` library's. Its reader is not used: that trusts every
length, so a damaged one keeps it looping for good, and it takes seconds over a vocabulary.
"""

import dataclasses
import itertools
import math
import mmap
import re
import struct
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._core import extras
from jaxquant._core.types import Shape
from jaxquant._files.tensor_file import AGAIN

_VERSIONS = (2, 3)
_MOST_AXES = 4
_LONGEST_LIST = 2**22  # The largest vocabularies are far shorter.
_LONGEST_TEXT = 2**26
_LONGEST_NAME = 2**16 - 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a tensor lies. `shape` is in NumPy's order, and `size` in bytes."""

    path: Path
    name: str
    kind: str
    shape: Shape
    start: int
    size: int


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.gguf = extras.require("gguf", "Reading a GGUF file")
        self.path, self.data, self.at = path, data, 4
        self.inside = "its header"  # Errors name this as the part that is damaged.

    def damaged(self, fault: str) -> ValueError:
        return ValueError(f"{self.path} is truncated or damaged: {self.inside} {fault}. {AGAIN}")

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.damaged(f"ends {self.at - len(self.data)} bytes past the end of the file")
        return self.data[start : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, of: str, most: int = _LONGEST_LIST) -> int:
        if (count := self.integer(8)) > min(most, len(self.data) - self.at):
            raise self.damaged(f"claims {count} {of}")
        return count

    def text(self, most: int = _LONGEST_TEXT) -> str:
        # Some vocabularies hold parts of characters.
        return self.take(self.count("bytes of text", most)).decode(errors="surrogateescape")

    def name(self, taken: Container[str]) -> str:
        if not (name := self.text(_LONGEST_NAME)) or name in taken:
            raise self.damaged(f"is followed by the empty or repeated name {name!r}")
        return name

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        kinds = self.gguf.GGUFValueType
        if kind == kinds.STRING:
            return [self.text() for _ in range(count)]
        if kind == kinds.ARRAY and depth < _MOST_AXES:
            return [
                self.values(self.integer(4), self.count("items"), depth + 1) for _ in range(count)
            ]
        if kind not in set(kinds) or kind == kinds.ARRAY:
            raise self.damaged(f"has the unknown or too deeply nested type {kind}")
        dtype = np.dtype(kinds(kind).name.lower())
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def entry(self, name: str) -> Entry:
        if (rank := self.integer(4)) > _MOST_AXES:
            raise self.damaged(f"claims {rank} axes")
        *lengths, number, start = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        shape = tuple(reversed(lengths))
        if number not in self.gguf.GGML_QUANT_SIZES:
            raise ValueError(
                f"{self.path}: tensor {name!r} has the unsupported type {number}, which the gguf "
                "package does not know. Upgrade that package, as MXFP4 and NVFP4 need, or choose "
                "another quantization of the model, such as Q4_K_M."
            )
        kind = self.gguf.GGMLQuantizationType(number)
        block, size = self.gguf.GGML_QUANT_SIZES[kind]
        if (shape or (1,))[-1] % block or (block > 1 and 0 in shape):
            raise self.damaged(f"claims shape {shape}, whose rows are not {kind.name} blocks")
        if math.prod(filter(None, shape)) >= 2**56:
            raise self.damaged(f"claims shape {shape}")
        return Entry(self.path, name, kind.name, shape, start, math.prod(shape) // block * size)


def _parse(cursor: _Cursor) -> Header:
    version = cursor.integer(4)
    if version not in _VERSIONS:
        raise ValueError(
            f"{cursor.path} has GGUF version {version}, and jaxquant reads little-endian files of "
            f"versions {_VERSIONS}. Upgrade jaxquant for a newer file, and convert any other again."
        )
    tensors, keys = cursor.count("tensors"), cursor.count("metadata keys")
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = cursor.name(metadata)
        cursor.inside = f"the metadata key {key!r}"
        [metadata[key]] = cursor.values(cursor.integer(4), 1)
    entries: dict[str, Entry] = {}
    for _ in range(tensors):
        name = cursor.name(entries)
        cursor.inside = f"tensor {name!r}"
        entries[name] = cursor.entry(name)

    cursor.inside = "its header"
    alignment = metadata.get("general.alignment", cursor.gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"has the alignment {alignment!r}, which is no power of two")
    first = cursor.at + -cursor.at % alignment
    placed = [dataclasses.replace(e, start=first + e.start) for e in entries.values()]
    _check_places(cursor, sorted(placed, key=lambda e: (e.start, e.size)), first, alignment)
    return Header(metadata, placed)


def _check_places(cursor: _Cursor, entries: list[Entry], first: int, alignment: int) -> None:
    """Tensors lie end to end, so a wrong shape or type shows as an overlap or a gap."""
    for entry, after in itertools.zip_longest(entries, entries[1:]):
        cursor.inside = f"tensor {entry.name!r}, of type {entry.kind} and shape {entry.shape},"
        if (beyond := entry.start + entry.size - len(cursor.data)) > 0:
            raise cursor.damaged(f"ends {beyond} bytes past the end of the file")
        room = (after.start if after else len(cursor.data)) - entry.start
        if (entry.start - first) % alignment:
            raise cursor.damaged(f"does not start at a multiple of {alignment} bytes")
        if not 0 <= room - entry.size < alignment:
            raise cursor.damaged(f"needs {entry.size} bytes, and has {room}")


def read(path: Path) -> Header:
    with open(path, "rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file. Check the path, or download it again.")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(path, data))


def read_all(path: Path) -> Header:
    """Read the header of a file, or merge those of all its shards if it is one of several."""
    header = read(path)
    count = header.metadata.get("split.count", 0)
    if count in (0, 1):
        return header
    match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE)
    if match is None or int(match[2]) != count:
        raise ValueError(
            f"{path} is one of {count!r} shards, whose names must end like -00001-of-00002.gguf. "
            "Give each its original name."
        )
    shards, entries = [], dict[str, Entry]()
    for index in range(int(match[2])):
        file = path.with_name(f"{match[1]}-{index + 1:05}-of-{match[2]}{match[3]}")
        if not file.exists():
            raise FileNotFoundError(f"{path} needs the shard {file.name} beside it. Download it.")
        shards.append(shard := header if file == path else read(file))
        if shard.metadata.get("split.no") != index:
            raise ValueError(f"{file} is not shard {index + 1}. Give each its original name.")
        for entry in shard.entries:
            if (other := entries.setdefault(entry.name, entry)) is not entry:
                raise ValueError(
                    f"{other.path} and {file} both hold tensor {entry.name!r}. {AGAIN}"
                )
    if (total := header.metadata.get("split.tensors.count", len(entries))) != len(entries):
        raise ValueError(f"{path} and its shards hold {len(entries)} of {total} tensors. {AGAIN}")
    return Header(shards[0].metadata, list(entries.values()))
