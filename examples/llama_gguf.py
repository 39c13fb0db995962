"""Between a Llama's GGUF file and Hugging Face's terms: its config, tokenizer and tensors."""

import collections
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from llama import Block, Config, Llama, Rope
from llama_files import CheckpointError, chat_settings, fetch, load_tokenizer, read_json, reading

import jaxquant as jq

ROPE_FACTORS = "rope_freqs.weight"
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
}
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# llama.cpp knows each way to split a text by a name. These are the steps of some of them.
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False}
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES | {"use_regex": True}],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
    "llama-bpe": [{"pattern": {"Regex": _LLAMA_3_WORDS}}, _BYTES | {"use_regex": False}],
}
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5  # These are GGUF's kinds of token.


def is_gguf(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() == ".gguf" and not os.path.isdir(os.path.expanduser(source))


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What the model's config.json said. Some of it shows only in which tensors there are."""
    names: list[str] = []

    def note(name: str) -> bool:
        names.append(name)
        return name == ROPE_FACTORS

    with reading():
        keys, tensors = jq.interop.gguf_metadata(path), jq.interop.load_gguf(path, keep=note)
    config = {key: keys.get(f"llama.{name}") for key, name in _SIZES.items()}
    stretch = keys.get("llama.rope.scaling.type", "none")
    if stretch != "none":
        config["rope_scaling"] = {"type": stretch, "factor": keys.get("llama.rope.scaling.factor")}
    if ROPE_FACTORS in tensors:
        config["rope_factors"] = np.asarray(tensors[ROPE_FACTORS]).ravel().tolist()
    return config | {
        "model_type": keys.get("general.architecture"),
        "vocab_size": config["vocab_size"] or len(keys.get("tokenizer.ggml.tokens", ())),
        "tie_word_embeddings": "output.weight" not in names,
        "attention_bias": "blk.0.attn_q.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
    }


def read_tensors(path: str | os.PathLike[str], head_dim: int, **options: Any) -> dict[str, Any]:
    """Under the names, and with the order of rows, that the Hugging Face checkpoint had."""
    stored = jq.interop.load_gguf(path, keep=lambda name: name != ROPE_FACTORS, **options)
    tensors = {}
    for name in list(stored):
        tensor, (module, _, leaf) = stored.pop(name), name.rpartition(".")
        if layer := re.fullmatch(r"blk\.(\d+)\.(\w+)", module):
            module = f"model.layers.{layer[1]}.{_LAYER_MODULES.get(layer[2], layer[2])}"
            if layer[2] in ("attn_q", "attn_k") and len(tensor) % head_dim == 0:
                # llama.cpp turns neighbouring features, so its converter interleaves the halves
                # of each head. Whole rows move back, with their scales.
                rows = np.arange(len(tensor)).reshape(-1, head_dim // 2, 2)
                tensor = tensor[rows.swapaxes(1, 2).ravel()]
        tensors[f"{_MODULES.get(module, module)}.{leaf}"] = tensor
    return tensors


def tensors_of(model: Llama) -> Mapping[str, Any]:
    """The model's weights under the names, and with the order of rows, that llama.cpp expects."""
    config = model.config
    modules = {ours.removeprefix("model."): theirs for theirs, ours in _MODULES.items()}
    layer_modules = {ours: theirs for theirs, ours in _LAYER_MODULES.items()}

    def rename(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
            return f"blk.{layer[1]}.{layer_modules[layer[2]]}.{leaf}"
        return f"{modules[module]}.{leaf}"

    stacked = ["layers"] if isinstance(model.layers, Block) else []
    weights = jq.interop.state_dict(model, rename=rename, stacked=stacked)
    changed: dict[str, Any] = {}
    for name in weights:
        tensor = weights[name]
        if tensor.ndim == 1:  # llama.cpp takes norms and biases only in float32.
            changed[name] = tensor = tensor.astype(np.float32)
        if re.search(r"\.attn_[qk]\.", name):
            rows = np.arange(len(tensor)).reshape(-1, 2, config.head_dim // 2)
            changed[name] = tensor[rows.swapaxes(1, 2).ravel()]
    if config.rope != (plain := Rope(config.rope.theta)):
        slowing = plain.frequencies(config.head_dim) / config.rope.frequencies(config.head_dim)
        changed[ROPE_FACTORS] = slowing.astype(np.float32)
    return collections.ChainMap(changed, weights)  # type: ignore[arg-type]


def metadata_of(source: str | os.PathLike[str], config: Config) -> dict[str, Any]:
    """The sizes in `config`, and the tokenizer of the Hugging Face checkpoint `source`."""
    sizes = vars(config) | {"rope_theta": float(config.rope.theta)}
    return {
        "general.architecture": "llama",
        "general.quantization_version": 2,
        **{f"llama.{name}": sizes[key] for key, name in _SIZES.items()},
        "llama.attention.value_length": config.head_dim,
        "llama.rope.dimension_count": config.head_dim,
        **_tokenizer(source, config.vocab_size),
    }


def _tokenizer(source: str | os.PathLike[str], size: int) -> dict[str, Any]:
    folder = fetch(source, ["tokenizer.json", "config.json"])
    tokenizer, settings = read_json(folder / "tokenizer.json"), read_json(folder / "config.json")
    splitter = _splitter(source, tokenizer)
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [_UNUSED] * size
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = token, _NORMAL
    for added in tokenizer.get("added_tokens", ()):
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    merges = tokenizer["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": kinds,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
        "add_bos_token": bool(load_tokenizer(source).encode("").ids),
    }
    for name in ("bos_token_id", "eos_token_id"):
        if settings.get(name) is not None:
            keys[name] = int(np.ravel(settings[name])[0])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    template = chat_settings(source).get("chat_template")
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _splitter(source: str | os.PathLike[str], tokenizer: Mapping[str, Any]) -> str:
    """llama.cpp's name for the way that this byte-level BPE splits a text."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = [{"use_regex": True} | step for step in splitter.get("pretokenizers", [splitter])]
    if tokenizer["model"].get("type") == "BPE" and not tokenizer.get("normalizer"):
        for name, known in _SPLITTERS.items():
            if len(known) == len(steps) and all(
                k.items() <= s.items() for k, s in zip(known, steps, strict=True)
            ):
                return name
    raise CheckpointError(
        f"The tokenizer of {source} is not of a kind that this example writes to GGUF, which are "
        "those of GPT-2, SmolLM and Llama 3. Export to a folder, or call jq.interop.save_gguf with "
        "the gguf_metadata of any GGUF file of this model."
    )
