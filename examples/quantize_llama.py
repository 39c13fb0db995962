"""Quantizes a pretrained Llama, and compares its size, accuracy and speed with the original's.

python examples/quantize_llama.py
python examples/quantize_llama.py --model path/to/checkpoint --recipe w4a16 nf4 --text book.txt
"""

import argparse
import dataclasses
import io
import sys
import textwrap
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from evaluation_text import TextError, default_text, read_text
from llama import Generator, Llama
from llama_checkpoint import load_config, load_model
from llama_files import CheckpointError
from llama_metrics import Score, Scorer, tokens_per_second, true_bytes, weight_count
from llama_tokenizer import Tokenizer

import jaxquant as jq

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "What is the capital of France, and what is it known for?"
MIN_TOKENS = 16  # A mean over fewer says nothing about a model.
WINDOW = 512


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    nbytes: int
    bits: float
    score: Score
    tokens_per_second: float
    sample: str


def compare(args: argparse.Namespace) -> list[Result]:
    """Measures the float model and then each recipe, printing samples as they come."""
    # Whatever can be refused is read before the weights, which are slow to download.
    text = default_text() if args.text is None else read_text(args.text)
    config = load_config(args.model)
    tokenizer = Tokenizer(args.model)
    text_name = args.text or "Python's pydoc_data.topics"
    tokens = first_tokens(tokenizer, text, args.tokens, text_name)
    prompt = tokenizer.prompt(args.prompt)
    if not 0 < len(prompt) <= config.max_position_embeddings - args.new_tokens:
        raise TextError(
            f"The prompt has {len(prompt)} tokens and --new-tokens is {args.new_tokens}. The model "
            f"needs a prompt, and takes {config.max_position_embeddings} tokens in all."
        )

    # The GPU kernels take 16-bit activations, while a CPU is fastest in float32.
    dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    progress(f"Loading {args.model}")
    model = load_model(args.model, dtype=dtype, scan=args.scan)
    weights = weight_count(model)
    print(f"{args.model}: {weights:,} weights, {dtype} on {jax.devices()[0].device_kind}")
    print(f"Text: {len(tokens):,} tokens of {text_name}")
    print(f"Prompt: {args.prompt}\n", flush=True)

    progress(f"Running the {dtype} model over the text")
    window = min(WINDOW, config.max_position_embeddings)
    scorer = Scorer(model, tokens, window=window, start=tokenizer.start)

    def measure(name: str, model: Llama) -> Result:
        progress(f"Scoring {name}")
        score = scorer(model)
        progress(f"Generating with {name}")
        generator = Generator(model, max_length=len(prompt) + args.new_tokens + 2)
        sample = tokenizer.decode(generator.generate(prompt, args.new_tokens, tokenizer.stop))
        speed = tokens_per_second(generator, prompt, args.new_tokens)
        show(f"Sample from {name}", sample)
        nbytes = true_bytes(model)
        return Result(name, nbytes, 8 * nbytes / weights, score, speed, sample)

    results = [measure(dtype, model)]
    for name in args.recipe:
        progress(f"Quantizing to {name}")
        small = jq.nnx.quantize_model(model, name)
        # One token, because that is the shape whose speed is measured.
        paths = jq.explain(lambda m, t: m(t), small, jnp.zeros((1, 1), jnp.int32))
        show(f"Paths that the {name} weights take", paths.summary())
        results.append(measure(name, small))
        del small  # Or two quantized copies would exist while the next is made.
    return results


def first_tokens(tokenizer: Tokenizer, text: str, count: int, name: str) -> list[int]:
    """The first `count` tokens of the text called `name`, or all of them if it has fewer."""
    # Tokens average about four characters, so this spares only the unused bulk of a large file.
    tokens = tokenizer.encode(text[: 256 * count])[:count]
    if len(tokens) < MIN_TOKENS:
        raise TextError(
            f"{name} is too short: it has {len(tokens)} of the {MIN_TOKENS} tokens needed. "
            "Give a longer text."
        )
    return tokens


def table(results: Sequence[Result]) -> str:
    rows = [("", "bytes", "bits/weight", "perplexity", "KL (nats/token)", "tokens/s")]
    rows += [
        (
            result.name,
            f"{result.nbytes:,}",
            f"{result.bits:.2f}",
            f"{result.score.perplexity:.2f}",
            f"{result.score.kl:z.4f}",
            f"{result.tokens_per_second:.1f}",
        )
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def show(title: str, body: str) -> None:
    print(f"{title}:\n{textwrap.indent(body.strip(), '    ')}\n", flush=True)


def progress(message: str) -> None:
    """Goes to stderr, with the progress bars, so that stdout holds only results."""
    print(f"{message}...", file=sys.stderr, flush=True)


def recipe_name(name: str) -> str:
    try:
        jq.Recipe.named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not value.isdecimal() or int(value) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number of at least {minimum}, not {value!r}"
            )
        return int(value)

    return parse


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="a Llama checkpoint, by hub name or folder (default: %(default)s)",
    )
    parser.add_argument(
        "--recipe",
        nargs="+",
        action="extend",
        type=recipe_name,
        metavar="NAME",
        help="one or more named recipes (default: w8a16 w4a16)",
    )
    parser.add_argument(
        "--text", metavar="FILE", help="the text to score (default: Python's pydoc_data.topics)"
    )
    parser.add_argument(
        "--tokens",
        type=at_least(MIN_TOKENS),
        default=2048,
        metavar="N",
        help="score at most this many tokens of the text (default: %(default)s)",
    )
    parser.add_argument(
        "--prompt", default=DEFAULT_PROMPT, help="what the sample answers (default: %(default)s)"
    )
    parser.add_argument(
        "--new-tokens",
        type=at_least(1),
        default=40,
        metavar="N",
        help="how many tokens to generate and to time (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of activations and float weights (default: float32 on a CPU, else bfloat16)",
    )
    parser.add_argument(
        "--scan", action="store_true", help="stack the layers under nnx.scan, to compile sooner"
    )
    args = parser.parse_args(argv)
    args.recipe = list(dict.fromkeys(args.recipe or ["w8a16", "w4a16"]))
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A sample may hold any character, and a legacy console must not lose the run to it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(table(compare(args)))
    except (CheckpointError, TextError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
