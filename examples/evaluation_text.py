"""The text that a model is scored on."""

import codecs
import os
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


class TextError(ValueError):
    """A text cannot be used. The message says why, and what to do."""


def default_text() -> str:
    """The topics of Python's `help()`: English and code that need no download.

    They change a little between Python versions, and scores change with them.
    """
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(file: str | os.PathLike[str]) -> str:
    """A file's text, the same whichever Unicode encoding and line ending it was saved with."""
    path = Path(os.path.expanduser(file))
    if path.is_dir():
        raise TextError(f"{path} is a folder. Give a text file.")
    try:
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise TextError(f"There is no file {path}. Check the spelling.") from error
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.") from error

    marked = (name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark))
    encoding = next(marked, "UTF-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        # Legacy encodings cannot be told apart, and a wrong guess would change the score unseen.
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise TextError(
            f"{path} is not {encoding} text: line {line} has the byte 0x{data[error.start]:02x}. "
            "Save it as plain text in UTF-8."
        ) from error
    if "\0" in text:
        raise TextError(
            f"{path} has NUL bytes, so it is binary, or UTF-16 without a byte-order mark. "
            "Save it as plain text in UTF-8."
        )
    if not text.strip():
        raise TextError(f"{path} is empty. Give a file with some text in it.")
    # An accent stored apart from its letter looks the same, but gives other tokens.
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
