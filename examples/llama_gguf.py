"""A Llama's GGUF file in Hugging Face's terms: its config, its tensors and its tokenizer."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from llama_files import CheckpointError, reading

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
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Kinds of token.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# What cuts a text up before GPT-2's own rule does, or for Llama 3 in its place.
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [],
    "smollm": [{"type": "Digits", "individual_digits": True}],
    "llama-bpe": [
        {
            "type": "Split",
            "pattern": {"Regex": _LLAMA3_WORDS},
            "behavior": "Isolated",
            "invert": False,
        }
    ],
}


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


def read_tokenizer(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """The JSON files that the tokenizer would have in a folder."""
    with reading():
        metadata = jq.interop.gguf_metadata(path)
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, kind = keys.get("tokens"), (keys.get("model"), keys.get("pre"))
    if tokens and kind[0] == "llama":
        description = _sentencepiece(keys)
    elif tokens and kind[0] == "gpt2" and kind[1] in _SPLITTERS:
        description = _byte_level(keys)
    else:
        raise CheckpointError(
            f"{path} has a tokenizer of the kind {kind}, which this example cannot rebuild. "
            "Give the float checkpoint as --model, and this file as --load."
        )
    description["model"] |= {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description["added_tokens"] = [
        {"id": index, "content": tokens[index], "special": role != _USER_DEFINED, **flags}
        for index, role in enumerate(keys.get("token_type", ()))
        if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    ids = {end: keys[key] for end in ("bos", "eos", "eot") if (key := f"{end}_token_id") in keys}
    settings = {f"{end}_token": tokens[index] for end, index in ids.items()}
    if "bos" in ids and keys.get("add_bos_token", kind[0] == "llama" or kind[1] == "llama-bpe"):
        description["post_processor"] = _beginning_with(tokens[ids["bos"]], ids["bos"])
    return {
        "tokenizer.json": {"version": "1.0", **description},
        "tokenizer_config.json": settings | {"chat_template": keys.get("tokenizer.chat_template")},
        "config.json": {
            "vocab_size": len(tokens),
            "bos_token_id": ids.get("bos"),
            "eos_token_id": [index for end, index in ids.items() if end != "bos"],
        },
    }


def _byte_level(keys: Mapping[str, Any]) -> dict[str, Any]:
    llama3 = keys["pre"] == "llama-bpe"
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    to_bytes["use_regex"] = not llama3
    merges = [merge.split(" ") for merge in keys.get("merges", ())]
    return {
        "model": {"merges": merges, "ignore_merges": llama3},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*_SPLITTERS[keys["pre"]], to_bytes],
        },
        "decoder": to_bytes,
    }


def _sentencepiece(keys: Mapping[str, Any]) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the token with the best score."""
    tokens = keys["tokens"]
    scores = dict(zip(tokens, keys.get("scores", [0] * len(tokens)), strict=False))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    prefixed = keys.get("add_space_prefix", True)
    normalizers = [{"type": "Prepend", "prepend": "▁"}] * prefixed + [_replacing(" ", "▁")]
    decoders = [_replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    return {
        "model": {"merges": merges, "byte_fallback": "<0x00>" in scores},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _beginning_with(token: str, index: int) -> dict[str, Any]:
    begin = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [begin, first],
        "pair": [begin, first, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
