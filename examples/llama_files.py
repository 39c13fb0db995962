"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxquant as jq


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message says why, and what to do."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turns what jaxquant says of a bad file into an error that the scripts print plainly."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        raise CheckpointError(str(error)) from error


def fetch(source: str | os.PathLike[str], files: Sequence[str]) -> Path:
    """The folder that holds those of `files` that the checkpoint has.

    `source` is a folder or a hub name. Only `files` are downloaded, so that a caller can refuse
    a model by its config before fetching gigabytes of weights.
    """
    with reading():
        return jq.interop.checkpoint_folder(source, files)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if an `optional` file is absent."""
    try:
        # Given bytes, json detects the encoding and skips a byte-order mark.
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        if optional:
            return {}
        raise CheckpointError(
            f"{path.parent} has no {path.name}. Give a whole checkpoint in Hugging Face's "
            "format, with config.json, tokenizer.json and safetensors weights."
        ) from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Repair it or download it again."
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content
