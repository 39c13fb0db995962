"""Quantizes a pretrained Llama, and compares its size, accuracy and speed with the original's.

python examples/quantize_llama.py
python examples/quantize_llama.py --model path/to/checkpoint --recipe w4a16 nf4 --text book.txt
python examples/quantize_llama.py --recipe w4a16 --method search auto
python examples/quantize_llama.py --recipe w4a16 --cache int8
python examples/quantize_llama.py --recipe w4a16 --save small
python examples/quantize_llama.py --load small/w4a16.safetensors model-Q4_0.gguf path/to/gptq
python examples/quantize_llama.py --model model-Q4_0.gguf --tokenizer path/to/checkpoint
"""

import argparse
import dataclasses
import itertools
import os
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama_command as command
from evaluation_text import TextError
from llama import Generator, Llama
from llama_checkpoint import abstract_model, is_quantized, load_config, load_model
from llama_command import progress
from llama_files import CheckpointError, chat_prompt, reading, stop_tokens
from llama_metrics import Score, Scorer, tokens_per_second, true_bytes, weight_count
from tokenizers import CompiledTokenizer

import jaxquant as jq

DEFAULT_RECIPES = ["w8a16", "w4a16"]
DEFAULT_PROMPT = "What is the capital of France, and what is it known for?"
METHODS_WITHOUT_DATA = {None, "rtn", "search", "hqq"}  # None stands for the recipe's own.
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
    """Measures the model, then each recipe and each file to load, printing samples as they come."""
    # Whatever can be refused is read before the weights, which are slow to download.
    text, text_name = command.text_of(args)
    config = load_config(args.model)
    for source in args.load:
        check_loadable(source, config.vocab_size)
    if args.save is not None:
        with reading():
            args.save.mkdir(parents=True, exist_ok=True)
    tokenizer = command.tokenizer_of(args, config.vocab_size)
    start = tokenizer.encode("").ids[:1]  # The begin-of-text token, if the model has one.
    calibration = 0 if set(args.method) <= METHODS_WITHOUT_DATA else args.calibration
    tokens = first_tokens(tokenizer, text, args.tokens + calibration, text_name)
    tokens, rest = tokens[: args.tokens], tokens[args.tokens :]
    window = min(WINDOW, config.max_position_embeddings)
    data = calibration_batches(rest, window, start, text_name) if calibration else None
    prompt = chat_prompt(args.tokenizer or args.model, args.prompt)
    stop = stop_tokens(args.tokenizer or args.model)
    if not 0 < len(prompt) <= config.max_position_embeddings - args.new_tokens:
        raise TextError(
            f"The prompt has {len(prompt)} tokens and --new-tokens is {args.new_tokens}. The model "
            f"needs a prompt, and takes {config.max_position_embeddings} tokens in all."
        )

    dtype = args.dtype or command.default_dtype()
    progress(f"Loading {args.model}")
    model = load_model(args.model, dtype=dtype, scan=args.scan)
    if imported := is_quantized(model):
        command.refuse_recipe(args)
        if args.method != [None]:
            raise CheckpointError(f"{args.model} is quantized already. Leave --method out.")
    weights = weight_count(model)
    print(f"{args.model}: {weights:,} weights, {dtype} on {jax.devices()[0].device_kind}")
    print(f"Text: {len(tokens):,} tokens of {text_name}")
    print(f"Prompt: {args.prompt}\n", flush=True)

    progress(f"Running the {dtype} model over the text")
    scorer = Scorer(model, tokens, window=window, start=start)

    def measure(name: str, model: Llama) -> Result:
        if is_quantized(model):
            # One token, because that is the shape whose speed is measured.
            paths = jq.explain(lambda m, t: m(t), model, jnp.zeros((1, 1), jnp.int32))
            show(f"Paths that the {name} weights take", paths.summary())
        progress(f"Scoring {name}")
        score = scorer(model)
        progress(f"Generating with {name}")
        generator = Generator(model, max_length=len(prompt) + args.new_tokens + 1, cache=args.cache)
        new_tokens = generator.continuation(prompt, args.new_tokens, stop)
        sample = show_as_it_comes(f"Sample from {name}", tokenizer, new_tokens)
        speed = tokens_per_second(generator, prompt, args.new_tokens)
        nbytes = true_bytes(model)
        return Result(name, nbytes, 8 * nbytes / weights, score, speed, sample)

    def load(source: str | Path) -> Llama:
        progress(f"Loading {source}")
        if not is_saved(source):
            return load_model(source, dtype=dtype, scan=args.scan)
        with reading():  # No recipe and no float weights: the file says what its layers are.
            return jq.load(source, like=abstract_model(config, dtype, args.scan))

    def reloaded(name: str, small: Llama) -> Llama:
        """Saves the model, so that what is measured is what the file holds."""
        with tempfile.TemporaryDirectory() as scratch, reading():
            path = Path(args.save or scratch, f"{name}.safetensors")
            jq.save(path, small)
            del small  # Or two quantized copies would exist.
            place = path if args.save else "a temporary file (--save keeps it)"
            print(f"Saved {name} in {path.stat().st_size:,} bytes to {place}\n", flush=True)
            return load(path)

    if imported:
        name = short_name(args.model)
        results = [measure(name, model if args.save is None else reloaded(name, model))]
    else:
        results = [measure(dtype, model)]
    recipes = args.recipe or ([] if imported or args.load else DEFAULT_RECIPES)
    for recipe, method in itertools.product(recipes, args.method):
        name = recipe if method is None else f"{recipe}-{method}"
        progress(f"Quantizing to {name}")
        rule = recipe if method is None else jq.Recipe.named(recipe, method=method)
        results.append(measure(name, reloaded(name, jq.nnx.quantize_model(model, rule, data=data))))
    return results + [measure(short_name(source), load(source)) for source in args.load]


def short_name(source: str) -> str:
    return os.path.basename(os.path.abspath(source))


def is_saved(source: str | Path) -> bool:
    """Whether it is a file of `jq.save`, rather than another tool's checkpoint."""
    return Path(source).suffix.lower() == ".safetensors"


def check_loadable(source: str, vocab_size: int) -> None:
    if is_saved(source):
        if not os.path.isfile(os.path.expanduser(source)):
            raise CheckpointError(f"There is no file {source}. Check the spelling.")
    elif (own := load_config(source).vocab_size) != vocab_size:
        raise CheckpointError(
            f"{source} has {own} tokens and --model has {vocab_size}, so they cannot be compared. "
            "Give the checkpoint that it was made from as --model."
        )


def first_tokens(tokenizer: CompiledTokenizer, text: str, count: int, name: str) -> list[int]:
    """The first `count` tokens of the text called `name`, or all of them if it has fewer."""
    # Tokens average about four characters, so this spares only the unused bulk of a large file.
    tokens = tokenizer.encode(text[: 256 * count], add_special_tokens=False).ids[:count]
    if len(tokens) < MIN_TOKENS:
        raise TextError(
            f"{name} is too short: it has {len(tokens)} of the {MIN_TOKENS} tokens needed. "
            "Give a longer text."
        )
    return tokens


def calibration_batches(
    tokens: list[int], window: int, start: list[int], name: str
) -> list[jax.Array]:
    """Windows of one length, so that one compilation serves them all."""
    if len(tokens) < MIN_TOKENS:
        raise TextError(
            f"{name} leaves {len(tokens)} tokens to calibrate on after those that are scored, and "
            f"{MIN_TOKENS} are needed. Give a longer text, or lower --tokens."
        )
    size = min(window - len(start), len(tokens))
    firsts = range(0, len(tokens) - size + 1, size)
    return [jnp.array([start + tokens[first : first + size]]) for first in firsts]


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


def show_as_it_comes(title: str, tokenizer: CompiledTokenizer, tokens: Iterable[int]) -> str:
    """Prints the text of `tokens` as `show` does, but token by token, and returns it."""
    print(f"{title}:", flush=True)
    so_far: list[int] = []
    text = printed = ""
    for token in tokens:
        so_far.append(token)
        text = tokenizer.decode(so_far, skip_special_tokens=True)
        # A character may take several tokens, and until its last it reads as U+FFFD.
        whole = textwrap.indent(text.rstrip("\ufffd").strip(), "    ")
        print(whole[len(printed) :], end="", flush=True)
        printed = whole
    print(textwrap.indent(text.strip(), "    ")[len(printed) :], end="\n\n", flush=True)
    return text


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = command.new_parser(__doc__, "score")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--recipe",
        type=command.recipe_name,
        metavar="NAME",
        help=f"named recipes for a float model (default: {' '.join(DEFAULT_RECIPES)}, or none "
        "beside --load)",
        **several,
    )
    parser.add_argument(
        "--method",
        type=command.method_name,
        metavar="NAME",
        help="how each recipe's codes are chosen, such as gptq or auto: see docs/recipes.md "
        "(default: the recipe's own, which needs no data)",
        **several,
    )
    meaning = "a method reads this many tokens, which follow those that are scored"
    command.add_count(parser, "--calibration", meaning, 4096, MIN_TOKENS)
    parser.add_argument(
        "--save",
        type=lambda folder: Path(os.path.expanduser(folder)),
        metavar="FOLDER",
        help="keep each quantized model there, as NAME.safetensors",
    )
    parser.add_argument(
        "--load",
        metavar="PATH",
        help="other forms of the model to measure: .gguf files; GPTQ, AWQ, compressed-tensors and "
        "bitsandbytes checkpoints; or files that --save wrote under the same --dtype and --scan",
        **several,
    )
    command.add_count(parser, "--tokens", "score at most this many tokens", 2048, MIN_TOKENS)
    parser.add_argument(
        "--prompt", default=DEFAULT_PROMPT, help="what the sample answers (default: %(default)s)"
    )
    command.add_count(parser, "--new-tokens", "how many tokens to generate and to time", 40)
    parser.add_argument(
        "--cache",
        choices=["int8", "fp8", "int4"],
        help="the format of the keys and values while generating (default: that of --dtype)",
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
    args.recipe = list(dict.fromkeys(args.recipe))
    if args.method and args.load and not args.recipe:
        parser.error("--method chooses the codes of a --recipe, and --load has its own. Add one.")
    args.method = list(dict.fromkeys(args.method or [None]))
    return args


def main(argv: Sequence[str] | None = None) -> None:
    command.run(lambda: table(compare(parse_arguments(argv))))


if __name__ == "__main__":
    main()
