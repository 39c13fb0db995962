"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message says why, and what to do."""


class _PassingBar(tqdm):
    """A progress bar that leaves no line behind, since most fetches find their files cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # Some hub versions pass this option of their own bar.
        super().__init__(*args, **options | {"leave": False, "disable": None})


def fetch(source: str | os.PathLike[str], files: Sequence[str]) -> Path:
    """The folder that holds those of `files` that the checkpoint has.

    `source` is a folder or a hub name. Only `files` are downloaded, so that a caller can refuse
    a model by its config before fetching gigabytes of weights.
    """
    if source == "":  # Path would read it as the current folder.
        raise CheckpointError("There is no folder or hub name: the name given is empty.")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file. Give the folder that holds config.json.")
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII):
        raise CheckpointError(
            f"There is no folder '{source}', and a hub name looks like 'owner/model'. "
            "Check the spelling."
        )
    try:
        folder = huggingface_hub.snapshot_download(
            source, allow_patterns=list(files), tqdm_class=_PassingBar
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{source} is gated. Ask for access at https://huggingface.co/{source}, "
            "then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"'{source}' is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling, or run `hf auth login` if the model is private."
        ) from error
    except (OSError, errors.HTTPError) as error:
        raise CheckpointError(
            f"'{source}' is not a folder, and downloading it failed. Check the spelling and the "
            f"connection, or give a folder. The cause: {error}"
        ) from error
    return Path(folder)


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
