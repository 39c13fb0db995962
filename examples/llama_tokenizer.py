"""A checkpoint's tokenizer, with its chat template and stop tokens."""

import datetime
import json
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import llama_gguf
import tokenizers
from llama_files import CheckpointError, fetch, read_json

_REQUIRED = ("tokenizer.json", "config.json")
_OPTIONAL = ("tokenizer_config.json", "generation_config.json")
_TEMPLATE = "chat_template.jinja"


class Tokenizer:
    """Text to tokens and back, for the checkpoint in a folder, on the hub or in a GGUF file.

    Attributes:
        start: what the model expects before any text: its begin-of-text token, or nothing.
        stop: the tokens that end an answer.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source = source
        if llama_gguf.is_gguf(source):
            files, place = llama_gguf.read_tokenizer(source), f"the tokenizer in {source}"
        else:
            files, place = _read(source), f"{source}/tokenizer.json"
        self._backend = _load_backend(files["tokenizer.json"], place)
        self._settings = files["tokenizer_config.json"]
        self._template = _chat_template(self._settings)

        config, generation = files["config.json"], files.get("generation_config.json", {})
        self._vocab_size = config.get("vocab_size")
        self.stop = frozenset(_ids(config, "eos_token_id") + _ids(generation, "eos_token_id"))
        added = self._backend.encode("", add_special_tokens=True).ids
        begin = _ids(config, "bos_token_id")
        self.start = [int(token) for token in added[:1] if token in begin or token not in self.stop]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone, without `start`."""
        tokens = [int(token) for token in self._backend.encode(text, add_special_tokens=False).ids]
        # An embedding lookup out of range gives NaN, not an error.
        if self._vocab_size and max(tokens, default=0) >= self._vocab_size:
            raise CheckpointError(
                f"The tokenizer of {self._source} gave token {max(tokens)}, but the model has only "
                f"{self._vocab_size}. Check that they come from the same checkpoint."
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, less the special ones."""
        return self._backend.decode(list(tokens), skip_special_tokens=True)

    def prompt(self, text: str) -> list[int]:
        """`text` as a user's turn for a chat model, or else as a text to continue."""
        if self._template is None:
            return self.start + self.encode(text)
        # A template is downloaded code, hence the sandbox. The options are transformers' own.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and value is not None
        }
        try:
            chat = environment.from_string(self._template).render(
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                tools=None,
                raise_exception=_raise_from_template,
                strftime_now=datetime.datetime.now().strftime,
                **special,
            )
        except jinja2.TemplateError as error:
            raise CheckpointError(
                f"The chat template of {self._source} failed ({error}). Remove it from a copy "
                "of the checkpoint to prompt the model with plain text."
            ) from error
        return self.encode(chat)


def _read(source: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    folder = fetch(source, [*_REQUIRED, *_OPTIONAL, _TEMPLATE])
    files = {n: read_json(folder / n, optional=n in _OPTIONAL) for n in _REQUIRED + _OPTIONAL}
    if (path := folder / _TEMPLATE).is_file():
        files["tokenizer_config.json"]["chat_template"] = path.read_text(encoding="utf-8-sig")
    return files


def _load_backend(description: dict[str, Any], place: str) -> Any:
    # A saved truncation would silently cut the text to be scored.
    description = description | {"truncation": None, "padding": None}
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        # tokenizers 1.0 moved encoding to a compiled object; transformers pins earlier versions.
        return backend.compile() if hasattr(backend, "compile") else backend
    except Exception as error:  # Before 1.0, tokenizers raises nothing narrower.
        raise CheckpointError(
            f"Cannot load {place} ({error}). Download it again, or upgrade tokenizers."
        ) from error


def _chat_template(settings: dict[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template or None


def _ids(config: dict[str, Any], key: str) -> list[int]:
    value = config.get(key)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
