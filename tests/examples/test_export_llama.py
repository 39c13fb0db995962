import json

import export_llama
import jax
import numpy as np
import pytest
from llama_checkpoint import load_model

import jaxquant as jq

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")

TOKENS = np.arange(3, 35)[None]
# Layers of one shape share their compilations.
SQUARE = {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 16}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 16,
}


@jax.jit
def logits(model):
    return model(TOKENS)


def export(source, output, *flags):
    flags = [str(output), "--model", str(source), "--tokens", "64", *flags]
    return export_llama.export(export_llama.parse_arguments(flags))


@pytest.mark.slow
def test_a_folder_holds_the_model_that_was_quantized_and_its_tokenizer(checkpoint, tmp_path):
    source = checkpoint(tie_word_embeddings=True, mlp_bias=True, **SQUARE)
    model = export(source, output := tmp_path / "out", "--method", "rtn", "--recipe", "w8a8")
    np.testing.assert_allclose(logits(load_model(output, scan=True)), logits(model), atol=1e-5)
    assert (output / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()

    # Evening out the inputs changes the weights, and no result. It reuses the export's programs.
    model = load_model(source, scan=True)
    before, norm = logits(model), np.asarray(model.layers.input_layernorm.scale[...])
    export_llama.even_out_inputs(model, [np.tile(TOKENS, 2)])
    np.testing.assert_allclose(logits(model), before, atol=1e-4)
    assert not np.allclose(model.layers.input_layernorm.scale[...], norm, rtol=0.01)


@pytest.mark.slow
def test_a_gguf_file_holds_the_model_that_was_quantized_and_its_tokenizer(checkpoint, tmp_path):
    source = checkpoint(attention_bias=True, rope_scaling=LLAMA_3, **SQUARE)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": splitter}))
    model = export(source, output := tmp_path / "out.gguf", "--method", "rtn", "--recipe", "q8_0")
    np.testing.assert_allclose(logits(load_model(output, scan=True)), logits(model), atol=1e-5)
    keys = {
        k.removeprefix("tokenizer.ggml."): v for k, v in jq.interop.gguf_metadata(output).items()
    }
    assert (keys["pre"], keys["add_bos_token"], keys["eos_token_id"]) == ("gpt-2", True, 2)
    assert (keys["tokens"][2:4], keys["token_type"][2:4]) == (["</s>", "0"], [3, 1])
    assert len(keys["tokens"]) == model.config.vocab_size


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        (None, [], "would replace"),
        ("out.gguf", [], "not of a kind that this example writes"),
        ("out", ["--recipe", "Q4_0"], "Unknown recipe"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(checkpoint, tmp_path, output, flags, message):
    source = checkpoint()
    (source / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=message):
        export_llama.main([str(tmp_path / (output or source)), "--model", str(source), *flags])
