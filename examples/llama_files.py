"""Reads a checkpoint's small files, in a folder or on the Hugging Face Hub."""

import contextlib
import datetime
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2.sandbox
import numpy as np
import tokenizers

import jaxquant as jq

_BESIDE_WEIGHTS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message says why, and what to do."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turns what a library says of a bad file into an error that the scripts print plainly."""
    try:
        yield
    except (ImportError, OSError, ValueError, jinja2.TemplateError) as error:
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


def load_tokenizer(source: str | os.PathLike[str]) -> tokenizers.CompiledTokenizer:
    path = fetch(source, ["tokenizer.json"]) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(read_json(path)))
    tokenizer.truncation = tokenizer.padding = None  # Either would change the text that is scored.
    return tokenizer.compile()


def stop_tokens(source: str | os.PathLike[str]) -> set[int]:
    """The tokens that end an answer."""
    folder = fetch(source, names := ["config.json", "generation_config.json"])
    found = (read_json(folder / name, optional=True).get("eos_token_id") for name in names)
    return {int(token) for ids in found if ids is not None for token in np.ravel(ids)}


def chat_settings(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The tokenizer's config, with any "chat_template", which may have a file of its own."""
    folder = fetch(source, ["tokenizer_config.json", "chat_template.jinja"])
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    file = folder / "chat_template.jinja"
    return settings | ({"chat_template": file.read_text("utf-8")} if file.is_file() else {})


def chat_prompt(source: str | os.PathLike[str], text: str) -> list[int]:
    """The tokens of `text` as a user's turn, or as a text to continue if there is no template."""
    settings = chat_settings(source)
    if template := settings.get("chat_template"):
        # A template is downloaded code, so it runs in a sandbox.
        sandbox = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        special = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
        with reading():
            text = sandbox.from_string(template).render(
                special,
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                strftime_now=datetime.datetime.now().strftime,
            )
    return load_tokenizer(source).encode(text, add_special_tokens=not template).ids


def copy_tokenizer(source: str | os.PathLike[str], folder: Path) -> None:
    """Copies the tokenizer's files and the generation settings, which no quantization changes."""
    origin = fetch(source, _BESIDE_WEIGHTS)
    with reading():
        for name in _BESIDE_WEIGHTS:
            if (origin / name).is_file():
                # The copy appears whole, so a full disk does not cut an earlier one short.
                with tempfile.TemporaryDirectory(prefix=".", dir=folder) as drafts:
                    os.replace(shutil.copyfile(origin / name, Path(drafts, name)), folder / name)
