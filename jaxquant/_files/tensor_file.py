"""Reading and writing safetensors files, in any dtype, with errors that name file and tensor.

The `safetensors` library writes files and judges their headers. The bytes are read here: its NumPy
reader has no 8-bit floats, and JAX would copy its arrays once more, since they are not aligned.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

type PathName = str | os.PathLike[str]

DTYPES = {
    "BOOL": "bool",
    **{f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_ALIGNMENT = 64
_OF_BAD_HEADERS = ValueError, LookupError, TypeError, AttributeError, RecursionError
_LONGEST_HEADER = 10**8  # The format's own limit, in bytes.
AGAIN = "Copy or download it again."


def as_path(path: PathName) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"The path must be a str or a Path, got {type(path).__name__}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an array to fill, which JAX then takes over without a copy on a CPU."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class TensorFile:
    """An open safetensors file whose header is sound. Use it in a `with` statement.

    Attributes:
        path: the file's path, with `~` expanded.
        metadata: the header's texts.
        names: the tensors, in the order that they are stored.
    """

    def __init__(self, path: PathName) -> None:
        self.path = as_path(path)
        self._stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        try:
            self._header, self._start = self._checked_header()
        except BaseException:
            self._stream.close()
            raise
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.names = sorted(self._header, key=lambda name: self._header[name]["data_offsets"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def describe(self, name: str) -> jax.ShapeDtypeStruct:
        """Return a tensor's shape and dtype, without reading it."""
        if name not in self:
            raise ValueError(f"{self.path} has no tensor {name!r}.")
        info = self._header[name]
        if info["dtype"] not in DTYPES:
            raise ValueError(
                f"{self.path}: tensor {name!r} has the unsupported type {info['dtype']}. Convert "
                f"it to one of {', '.join(DTYPES)}."
            )
        if math.prod(filter(None, info["shape"])) >= 2**56 or len(info["shape"]) > 32:
            raise ValueError(f"{self.path}: tensor {name!r} claims shape {info['shape']}. {AGAIN}")
        return jax.ShapeDtypeStruct(info["shape"], jnp.dtype(DTYPES[info["dtype"]]))

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Read a tensor, or a run of its rows, into a new array. Nothing else stays in memory."""
        like = self.describe(name)
        shape, skipped = like.shape, 0
        if rows is not None:
            run = range(shape[0])[rows]
            shape, skipped = (len(run), *shape[1:]), run.start * math.prod(shape[1:])
        array = aligned_empty(shape, like.dtype)
        rest = array.reshape(-1).view(np.uint8)
        self._stream.seek(
            self._start + self._header[name]["data_offsets"][0] + skipped * array.itemsize
        )
        while rest.size:
            if not (count := self._stream.readinto(rest.data)):
                raise ValueError(f"{self.path} was cut short while {name!r} was read. {AGAIN}")
            rest = rest[count:]
        return array

    def _checked_header(self) -> tuple[dict[str, Any], int]:
        """Return the header once the library accepts it, and the place where the tensors start."""
        try:
            with safetensors.safe_open(self.path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            fault = f"truncated, damaged or not a safetensors file ({error}). {AGAIN}"
            raise ValueError(f"{self.path} is {self._known_fault() or fault}") from None
        if not os.path.samestat(os.fstat(self._stream.fileno()), self.path.stat()):
            # A save replaced the file, so the library may have judged the new one.
            self._stream.close()
            self._stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
            return self._checked_header()
        length = int.from_bytes(self._stream.read(8), "little")
        return json.loads(self._stream.read(length)), 8 + length

    def _known_fault(self) -> str | None:
        """Describe a file that the library refuses, if an unfinished download left it."""
        start, size = self._stream.read(64), os.fstat(self._stream.fileno()).st_size
        if start.startswith(b"version https://git-lfs"):
            return "not a safetensors file, but a pointer of Git LFS. Run `git lfs pull`."
        length = int.from_bytes(start[:8], "little")
        with contextlib.suppress(*_OF_BAD_HEADERS):
            self._stream.seek(8)
            header = json.loads(self._stream.read(min(length, _LONGEST_HEADER)))
            header.pop("__metadata__", None)
            needed = 8 + length + max(info["data_offsets"][1] for info in header.values())
            if size < needed:
                return f"truncated or damaged: it has {size:,} of its {needed:,} bytes. {AGAIN}"
        return None


def write(path: PathName, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace the file at `path` in one step, or leave it as it was."""
    path = as_path(path)
    target = Path(os.path.realpath(path))  # A link stays a link.
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot save to {path}, which is not a file. Give a file's name.")
    # The library writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jaxquant-", dir=target.parent) as folder:
            draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
            safetensors.numpy.save_file(arrays, draft, metadata)
            with open(draft, "r+b") as stream:
                os.fsync(stream.fileno())
            ordinary.touch()  # The library's file is private, whatever the umask says.
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(target if target.exists() else ordinary, draft)
            os.replace(draft, target)
    except (OSError, safetensors.SafetensorError) as error:
        message = f"Cannot save {path}: {error}. Any earlier file there is as it was."
        number = getattr(error, "errno", None)
        raise OSError(message) if number is None else OSError(number, message) from error
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
