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
CASES = {  # These are the example's flags.
    "w4a16": "--recipe w4a16",
    "w8a8": "--recipe w8a8 --method rtn",
    "w8a8-plain": "--recipe w8a8 --method rtn --no-smoothing",
    "Q4_0": "--recipe Q4_0",
    "Q8_0": "--recipe Q8_0 --method rtn",
}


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
    graph, state = nnx.split(model)
    norms, rest = nnx.split_state(state, nnx.PathContains("scale"), ...)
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
    # From 32 tokens at once, it would hand dequantized weights to BLAS in place of its own kernels.
    options = "--no-escape", "--ctx-size", "2048", "--ubatch-size", "16", "--threads", "1"
    _run([program, "--model", file, "--file", text, "--output", result, *options])
    found = jq.interop.load_gguf(result)
    np.testing.assert_array_equal(found["tokens"], tokens[0])
    return np.asarray(found["logits"]).reshape(1, tokens.size, -1)  # It names its axes in reverse.


def _run(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-4000:]}")


def row(args: argparse.Namespace, flags: str, tokens: np.ndarray, folder: Path) -> list[str]:
    recipe = flags.split()[1]
    is_gguf = recipe in export_llama.GGUF_BITS
    output = folder / ("model.gguf" if is_gguf else "model")
    model = export_llama.export(export_llama.parse_arguments([str(output), *flags.split()]))
    ours = logits_of(model, tokens)
    if is_gguf:
        theirs = in_llama_cpp(args.llama_results, output, tokens)
    else:
        theirs = in_transformers(args.python, output, tokens)
    figures = [f"{kl(ours, theirs):.1e}", "", ""]
    if not is_gguf and jq.Recipe.named(recipe).activations:
        figures[1] = f"{kl(ours, logits_of(nudged(model), tokens)):.1e}"
        theirs = in_transformers(args.python, output, tokens, "--float-activations")
        figures[2] = f"{kl(logits_of(jq.dequantize_params(model), tokens), theirs):.1e}"
    return [f"`{flags}`", "llama.cpp" if is_gguf else "Transformers", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--llama-results", default="llama-results")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    tokens = np.array([load_tokenizer(DEFAULT_MODEL).encode(default_text()).ids[:TOKENS]], np.int32)
    print("| Flags | Reader | KL | Ours, after a last bit | With float activations |")
    print("|---|---|--:|--:|--:|")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(row(args, CASES[case], tokens, Path(folder))), "|", flush=True)


if __name__ == "__main__":
    main()
