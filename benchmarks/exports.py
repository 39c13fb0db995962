"""How close SmolLM2's exports come, in Transformers and in llama.cpp, to the model that was saved.

python benchmarks/exports.py --python path/to/python --llama-results path/to/llama-results

That Python needs PyTorch, Transformers and compressed-tensors. conda-forge has llama.cpp.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxquant as jq

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import export_llama
from evaluation_text import default_text
from llama import Llama
from llama_command import DEFAULT_MODEL
from llama_files import load_tokenizer

TOKENS = 1024  # These start the text, and the example calibrates on its end.
CASES = {"w4a16": "gptq", "w8a8": "rtn", "fp8": "rtn", "Q4_0": "gptq", "Q8_0": "rtn"}


@jax.jit
def logits_of(model: Llama, tokens: jax.Array) -> jax.Array:
    return model(tokens)


@jax.jit
def kl(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    """KL(ours || theirs), in nats a token."""
    log_p, log_q = jax.nn.log_softmax(ours), jax.nn.log_softmax(theirs)
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1).mean()


def nudged(model: Llama) -> Llama:
    """A copy whose norms' scales differ in their last bit, as sums do between libraries."""
    graph, norms, rest = nnx.split(model, nnx.PathContains("scale"), ...)
    return nnx.merge(graph, jax.tree.map(lambda s: jnp.nextafter(s, jnp.inf), norms), rest)


def in_transformers(python: str, folder: Path, tokens: np.ndarray, *flags: str) -> np.ndarray:
    given, result = folder.with_name("tokens.npy"), folder.with_name("logits.npy")
    np.save(given, tokens)
    script = Path(__file__).with_name("transformers_logits.py")
    _run([python, script, folder, given, result, *flags])
    return np.load(result)


def in_llama_cpp(program: str, file: Path, tokens: np.ndarray) -> np.ndarray:
    """llama.cpp reads the text itself, which checks the exported tokenizer too."""
    text, result = file.with_name("text.txt"), file.with_name("logits.gguf")
    text.write_text(load_tokenizer(DEFAULT_MODEL).decode(tokens[0].tolist()), "utf-8")
    _run([program, "-m", file, "-f", text, "--no-escape", "-o", result, "-c", "2048", "-t", "1"])
    found = jq.interop.load_gguf(result)
    np.testing.assert_array_equal(found["tokens"], tokens[0])
    return np.asarray(found["logits"]).reshape(1, tokens.size, -1)  # It names its axes in reverse.


def _run(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-4000:]}")


def row(args: argparse.Namespace, recipe: str, tokens: np.ndarray, folder: Path) -> list[str]:
    is_gguf = recipe in export_llama.GGUF_BITS
    output = folder / ("model.gguf" if is_gguf else "model")
    flags = [str(output), "--recipe", recipe, "--method", CASES[recipe]]
    model = export_llama.export(export_llama.parse_arguments(flags))
    ours = logits_of(model, tokens)
    if is_gguf:
        theirs = in_llama_cpp(args.llama_results, output, tokens)
    else:
        theirs = in_transformers(args.python, output, tokens)
    figures = [f"{kl(ours, other):.1e}" for other in (theirs, logits_of(nudged(model), tokens))]
    if is_gguf or jq.Recipe.named(recipe).activations is None:
        figures.append("")
    else:
        theirs = in_transformers(args.python, output, tokens, "--float-activations")
        figures.append(f"{kl(logits_of(jq.dequantize_params(model), tokens), theirs):.1e}")
    return [recipe, CASES[recipe], "llama.cpp" if is_gguf else "Transformers", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--llama-results", default="llama-results")
    parser.add_argument("--recipes", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    tokens = np.array([load_tokenizer(DEFAULT_MODEL).encode(default_text()).ids[:TOKENS]], np.int32)
    print("| Recipe | Method | Reader | KL | Ours, after a last bit | With float activations |")
    print("|---|---|---|--:|--:|--:|")
    for recipe in args.recipes:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(row(args, recipe, tokens, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
