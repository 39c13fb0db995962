"""Importing and exporting the quantized checkpoints of other tools, with their codes and scales.

This folder may import `_files` and what lies below that.
"""

from jaxquant.interop._gguf.reader import gguf_metadata, load_gguf
from jaxquant.interop._gguf.writer import save_gguf
from jaxquant.interop._hf.hub import checkpoint_folder
from jaxquant.interop._hf.reader import load_huggingface
from jaxquant.interop._hf.writer import save_huggingface
from jaxquant.interop._state_dict import state_dict

__all__ = [
    "checkpoint_folder",
    "gguf_metadata",
    "load_gguf",
    "load_huggingface",
    "save_gguf",
    "save_huggingface",
    "state_dict",
]
