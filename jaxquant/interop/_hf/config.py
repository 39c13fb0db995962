"""A checkpoint's JSON settings, which tools spell in several ways."""

import dataclasses
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from jaxquant._core import usage
from jaxquant._files import fields
from jaxquant._files.tensor_file import AGAIN

_REQUIRED = object()


@dataclasses.dataclass(frozen=True)
class Config:
    """A JSON object. `where` names it in errors, and a key whose value is null counts as absent."""

    where: str
    values: fields.Record

    @classmethod
    def parse(cls, where: str, data: bytes) -> Self:
        try:
            values = json.loads(data)  # From bytes, it detects the encoding and a byte-order mark.
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON ({error}). {AGAIN}") from None
        fields.require_type(where, values, dict)
        return cls(where, values)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(str(path), path.read_bytes())

    def get(self, keys: str, kind: type, default: object = _REQUIRED) -> Any:
        """Return the value of the first of the space-separated `keys` that is present."""
        for key in keys.split():
            if (value := self.values.get(key)) is None:
                continue
            is_whole = type(value) in (int, float) and value.is_integer()
            if is_whole and (kind in (int, float) or (kind is bool and value in (0, 1))):
                return value if kind is float else kind(value)
            fields.require_type(f"{self.where}: {key}", value, kind)
            return value
        if default is _REQUIRED:
            raise ValueError(f"{self.where} lacks {keys.split()[0]!r}. Add it.")
        return default

    def choice(self, keys: str, known: Collection[str | int], default: object = _REQUIRED) -> Any:
        """Return a value that is in `known`. A string may be in capitals, and have _ for -."""
        kind = type(next(iter(known)))
        value = self.get(keys, kind, default)
        plain = value.strip().lower().replace("_", "-") if isinstance(value, str) else value
        if plain not in known and value is not default:
            key = next(key for key in keys.split() if self.values.get(key) is not None)
            raise ValueError(
                f"{self.where} has the unsupported {key} {value!r}. Choose a checkpoint with one "
                f"of {', '.join(map(str, known))}."
            )
        return plain

    def size(self, keys: str, default: object = _REQUIRED) -> Any:
        """Return a positive number, or None for the -1 that stands for a whole axis."""
        value = self.get(keys, int, default)
        if value is not default and not (value == -1 or 0 < value < 2**31):
            raise self.error(keys.split()[0], "a positive size, or -1")
        return None if value == -1 else value

    def sizes(self, key: str, count: int | None = None) -> tuple[int, ...]:
        """Return a list of `count` positive numbers, or by default of two or more."""
        values = self.get(key, list)
        if len(values) != (count := count or max(len(values), 2)):
            raise self.error(key, f"{count} positive sizes")
        with usage.named(f"{self.where}: {key}"):
            return fields.read_integers(values, 1, 2**31)

    def part(self, key: str) -> Self:
        """Return the object under `key`, or an empty one."""
        values = self.get(key, dict) if self.values.get(key) else {}
        return type(self)(f"{self.where}, {key}", values)

    def anywhere(self, key: str) -> list[Any]:
        """Return the values of `key` here and in each part, since a captioner, say, has several."""
        parts = [self.values, *(part for part in self.values.values() if isinstance(part, dict))]
        return [part[key] for part in parts if part.get(key) is not None]

    def matches(self, pattern: str, name: str) -> bool:
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise ValueError(f"{self.where} has the bad pattern {pattern!r}: {error}.") from None

    def error(self, key: str, expected: str) -> ValueError:
        return ValueError(
            f"{self.where}: {key} must be {expected}, not {self.values.get(key)!r:.80}. Repair it."
        )
