"""Keeping the batches' activations between two stages: in the host's memory, and then on disk."""

import itertools
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import numpy as np

from jaxquant._core.types import AnyArray

_MOST_BYTES = 2**32  # What would take more of the host's memory than this goes to files.

type Kept = Callable[[], AnyArray]  # It gives the array back. Dropping it frees the array's room.


class Shelf:
    """Holds arrays away from the device. Use it in a `with` block, whose end deletes any files."""

    def __init__(self) -> None:
        self._held, self._numbers = 0, itertools.count()
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def keep(self, array: AnyArray) -> Kept:
        """Take the values of `array`. An iterator may then reuse its NumPy buffer."""
        sharding = None
        if isinstance(array, jax.Array):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            if is_key or not array.is_fully_addressable:
                return lambda: array  # NumPy can hold neither other hosts' shards nor a key.
            sharding = array.sharding if array.committed else None
        values = np.asarray(array) if isinstance(array, jax.Array) else np.array(array)
        fits = self._held + values.nbytes <= _MOST_BYTES
        read = self._in_memory(values) if fits else self._on_disk(values)
        return lambda: jax.device_put(read(), sharding)

    def _in_memory(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        def read() -> np.ndarray:
            return values

        self._count(values.nbytes)
        weakref.finalize(read, self._count, -values.nbytes)
        return read

    def _count(self, size: int) -> None:
        self._held += size

    def _on_disk(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        shape, dtype = values.shape, values.dtype
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="jaxquant-")
            path = Path(self._folder.name, str(next(self._numbers)))
            path.write_bytes(values.tobytes())
        except OSError as error:
            raise OSError(
                f"The activations of data take more than {_MOST_BYTES / 2**30:g} GiB, and the rest "
                f"could not be written to {tempfile.gettempdir()}: {error.strerror}. Pass fewer "
                "batches, or set TMPDIR to a folder with more room."
            ) from error

        def read() -> np.ndarray:
            return np.frombuffer(path.read_bytes(), dtype).reshape(shape)

        weakref.finalize(read, path.unlink, missing_ok=True)
        return read
