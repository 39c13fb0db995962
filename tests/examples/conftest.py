"""Tiny random checkpoints in Hugging Face's layout, written without the code under test."""

import itertools
import json
import string

import numpy as np
import pytest
from safetensors.numpy import save_file

SPECIAL = ["<unk>", "<s>", "</s>"]
VOCABULARY = [*SPECIAL, *string.printable]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_tensors(config):
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    biased = {"self_attn": config.get("attention_bias"), "mlp": config.get("mlp_bias")}
    for index in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if biased.get(name.split(".")[0]):
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    # RandomState's stream never changes, and a test pins logits that depend on it.
    random = np.random.RandomState(0)
    return {
        name: random.normal("norm" in name, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def character_tokenizer():
    """One token a character, after a begin-of-text token."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    begin = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(SPECIAL)
        ],
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
            "merges": [],
            "unk_token": "<unk>",
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, first],
            "pair": [begin, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Fuse"},
    }


def write_checkpoint(folder, *, shards=1, edit=None, **settings):
    """`settings` go into config.json. `edit` changes the dict of tensors before it is saved."""
    folder.mkdir(parents=True)
    config = CONFIG | settings
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(character_tokenizer()))
    tensors = random_tensors(config)
    if edit:
        edit(tensors)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    places = dict(zip(tensors, itertools.cycle(files)))
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a checkpoint to a new folder on each call, and returns the folder."""
    count = itertools.count()
    return lambda **options: write_checkpoint(tmp_path / f"tiny lláma {next(count)}", **options)


@pytest.fixture(autouse=True)
def no_downloads(request, monkeypatch):
    if not request.node.get_closest_marker("models"):
        monkeypatch.setattr(
            "huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("tried to download")
        )
