import jax.numpy as jnp
import pytest
import qlora_llama
from flax import nnx
from llama_checkpoint import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")

# Weights of one shape share their compilations.
SQUARE = {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 16}


def check(result):
    assert result.after.training < result.before.training
    assert result.after.held_out < result.before.held_out
    assert result.codes_unchanged
    assert result.residuals.float_weight_bytes == 0 < result.residuals.nbytes
    assert result.merged.logit_error < 1e-5


@pytest.mark.slow
def test_end_to_end(checkpoint, tmp_path):
    folder, text = checkpoint(**SQUARE), tmp_path / "numbers.txt"
    text.write_text(" ".join(map(str, range(200))))
    options = ["--model", str(folder), "--text", str(text), "--recipe", "w8a16"]
    options += ["--steps", "10", "--length", "24", "--rank", "3"]
    result = qlora_llama.fine_tune(qlora_llama.parse_arguments(options))
    check(result)
    assert "unchanged" in qlora_llama.report(result)


def test_the_residuals_of_a_float_model_do_hold_its_weights(checkpoint):
    model = load_model(checkpoint(**SQUARE), scan=True)
    qlora_llama.add_adapters(model, 3, nnx.Rngs(0))
    weight = model.layers.mlp.down_proj.base_module.kernel
    kept = qlora_llama.residuals(model, jnp.zeros((1, 10), jnp.int32), [weight.shape])
    assert kept.float_weight_bytes >= weight.nbytes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Hello", ["--length", "8"], "it has 5 of the 64 tokens"),
        ("ab" * 99, ["--length", "8"], "repeats itself"),
        ("Hello", [], "takes 64 tokens at most"),
    ],
    ids=["short", "repetitive", "long_windows"],
)
def test_bad_text_stops_before_the_weights(checkpoint, tmp_path, text, options, message):
    folder, file = checkpoint(), tmp_path / "text.txt"
    (folder / "model.safetensors").unlink()
    file.write_text(text)
    with pytest.raises(SystemExit, match=message):
        qlora_llama.main(["--model", str(folder), "--text", str(file), *options])


@pytest.mark.models
def test_smollm2():
    check(result := qlora_llama.fine_tune(qlora_llama.parse_arguments([])))
    gained = result.before.held_out - result.after.held_out
    assert result.before.held_out - result.merged.held_out > 0.9 * gained
