"""Fine-tunes a 4-bit Llama on a text with QLoRA: frozen codes under Flax's own LoRA adapters.

It then folds the adapters in, and quantizes the result to 8 bits. An update is mostly smaller than
half a 4-bit step, so rounding back to the old grid erases most of it, as `--serve nf4` shows.

python examples/qlora_llama.py
python examples/qlora_llama.py --model path/to/checkpoint --recipe w4a16 --text book.txt
"""

import argparse
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama_command as command
import numpy as np
import optax
from evaluation_text import TextError
from flax import nnx
from llama import Llama
from llama_checkpoint import is_quantized, load_config, load_model
from llama_command import progress
from llama_metrics import true_bytes
from tokenizers import CompiledTokenizer

import jaxquant as jq

DEFAULT_RECIPE = "nf4"
SERVED_RECIPE = "w8a16"
HELD_OUT_WINDOWS = 4
LEARNING_RATE = 1e-3


class Losses(NamedTuple):
    """In nats per token, on windows that training reads and on windows that it never does."""

    training: float
    held_out: float


class Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    nbytes: int
    float_weight_bytes: int


class Merged(NamedTuple):
    """The model with its adapters folded in."""

    logit_error: float  # Its logits' relative distance from the adapted model's.
    recipe: str
    held_out: float  # Its loss once it is quantized by `recipe`.


class Result(NamedTuple):
    before: Losses
    after: Losses
    codes_unchanged: bool
    residuals: Residuals
    merged: Merged


def add_adapters(model: Llama, rank: int, rngs: nnx.Rngs) -> None:
    """Wraps each Linear of the stacked decoder layers in an `nnx.LoRA`."""

    def adapter(base: nnx.Linear, key: jax.Array) -> nnx.LoRA:
        sizes = (base.in_features, rank, base.out_features)
        return nnx.LoRA(*sizes, base_module=base, dtype=model.dtype, rngs=nnx.Rngs(key))

    for _, module in list(nnx.iter_modules(model.layers)):
        for name, child in list(nnx.iter_children(module)):
            if isinstance(child, nnx.Linear):
                keys = jax.random.split(rngs.params(), model.config.num_hidden_layers)
                setattr(module, str(name), nnx.vmap(adapter)(child, keys))


@nnx.jit
def loss(model: Llama, windows: jax.Array) -> jax.Array:
    logits = model(windows[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@nnx.jit
def step(model: Llama, optimizer: nnx.Optimizer[Llama], windows: jax.Array) -> jax.Array:
    adapters = nnx.DiffState(0, nnx.LoRAParam)
    value, gradients = nnx.value_and_grad(loss, argnums=adapters)(model, windows)
    optimizer.update(model, gradients)
    return value


def quantized_weights(model: Llama) -> list[jq.QTensor]:
    variables = nnx.to_flat_state(nnx.state(model, jq.nnx.Quantized))
    return [variable.get_value() for _, variable in variables]


def fingerprint(model: Llama) -> bytes:
    """A hash of every code, scale and offset."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(quantized_weights(model)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.digest()


def residuals(model: Llama, windows: jax.Array, shapes: Sequence[tuple[int, ...]]) -> Residuals:
    """Measures the arrays that `jax.vjp` keeps, and any float copies of weights of `shapes`.

    A copy is known by its size, so it counts however it is transposed, reshaped or stacked.
    """
    graph, state = nnx.split(model)
    adapters, frozen = nnx.split_state(state, nnx.LoRAParam, ...)

    def backward_pass(adapters: Any, frozen: Any, windows: jax.Array) -> Any:
        return jax.vjp(lambda a: loss(nnx.merge(graph, a, frozen, copy=True), windows), adapters)[1]

    # The function that vjp returns is a pytree, whose leaves are all that it keeps.
    kept = jax.tree.leaves(jax.eval_shape(backward_pass, adapters, frozen, windows))
    # An activation may have a weight's size by chance, but it grows with the batch.
    doubled = jax.eval_shape(backward_pass, adapters, frozen, jnp.tile(windows, (2, 1)))
    fixed = {array.shape for array in jax.tree.leaves(doubled)}
    sizes = {math.prod(part) for shape in shapes for part in (shape, shape[-2:])}
    copies = [
        array
        for array in kept
        if jnp.issubdtype(array.dtype, jnp.floating)
        and array.size in sizes
        and array.shape in fixed
    ]
    return Residuals(_nbytes(kept), _nbytes(copies))


def _nbytes(arrays: Sequence[jax.ShapeDtypeStruct]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def mean_loss(model: Llama, windows: np.ndarray) -> float:
    return float(np.mean([loss(model, window[None]) for window in windows]))


def merge(model: Llama, recipe: str, held_out: np.ndarray) -> Merged:
    """Folds the adapters in, and scores the result under `recipe`."""
    progress("Merging")
    merged = jq.nnx.merge_lora(model)
    logits = nnx.jit(lambda model: model(held_out[:1, :-1]).astype(jnp.float32))
    expected = logits(model)
    error = jnp.linalg.norm(logits(merged) - expected) / jnp.linalg.norm(expected)
    progress(f"Quantizing the merged model to {recipe}")
    return Merged(float(error), recipe, mean_loss(jq.nnx.quantize_model(merged, recipe), held_out))


def cut(
    tokenizer: CompiledTokenizer, text: str, length: int, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled windows of `length` tokens that do not overlap: to train on, and to hold out."""
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    start = tokenizer.encode("").ids[:1]  # The begin-of-text token, if the model has one.
    count = len(tokens) // length
    if count < 2 * HELD_OUT_WINDOWS:
        raise TextError(
            f"{name} is too short: it has {len(tokens)} of the {2 * HELD_OUT_WINDOWS * length} "
            "tokens needed. Give a longer text, or a smaller --length."
        )
    rows = [start + tokens[i * length : (i + 1) * length] for i in range(count)]
    # A text may repeat itself, and a held-out window must not turn up in training.
    windows = np.random.default_rng(0).permutation(np.unique(np.array(rows, np.int32), axis=0))
    if len(windows) <= HELD_OUT_WINDOWS:
        raise TextError(f"{name} repeats itself, so none of it can be held out. Give another text.")
    return windows[HELD_OUT_WINDOWS:], windows[:HELD_OUT_WINDOWS]


def fine_tune(args: argparse.Namespace) -> Result:
    """Quantizes the model, trains adapters on it, and measures what changed."""
    # Whatever can be refused is read before the weights, which are slow to download.
    text, text_name = command.text_of(args)
    config = load_config(args.model)
    if args.length > (limit := config.max_position_embeddings):
        raise TextError(f"--length is {args.length}, and the model takes {limit} tokens at most.")
    training, held_out = cut(
        command.tokenizer_of(args, config.vocab_size), text, args.length, text_name
    )

    progress(f"Loading {args.model}")
    model = load_model(args.model, dtype=command.default_dtype(), scan=True)
    if is_quantized(model):
        command.refuse_recipe(args)
        recipe = "its own codes"
    else:
        recipe = args.recipe or DEFAULT_RECIPE
        progress(f"Quantizing to {recipe}")
        model = jq.nnx.quantize_model(model, recipe)
    frozen_bytes = true_bytes(model)
    add_adapters(model, args.rank, nnx.Rngs(0))
    print(f"{args.model}: {frozen_bytes:,} bytes in {recipe}")
    print(f"Adapters of rank {args.rank}: {true_bytes(model) - frozen_bytes:,} bytes")
    print(f"Text: {text_name}, in windows of {args.length} tokens\n", flush=True)

    def measure() -> Losses:
        progress("Scoring")
        seen = training[: min(args.steps, HELD_OUT_WINDOWS)]
        return Losses(mean_loss(model, seen), mean_loss(model, held_out))

    before, codes = measure(), fingerprint(model)
    optimizer = nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.LoRAParam)
    for index in range(args.steps):
        value = step(model, optimizer, training[index % len(training)][None])
        progress(f"Step {index + 1} of {args.steps} had a loss of {value:.3f}")

    shapes = [q.shape for q in quantized_weights(model)]
    kept = residuals(model, jnp.asarray(training[:1]), shapes)
    after, unchanged = measure(), fingerprint(model) == codes
    return Result(before, after, unchanged, kept, merge(model, args.serve, held_out))


def report(result: Result) -> str:
    before, after, codes_unchanged, kept, merged = result
    gained, left = before.held_out - after.held_out, before.held_out - merged.held_out
    share = f", which keeps {left / gained:.1%} of the gain" if gained > 0 else ""
    return (
        f"Training loss: {before.training:.3f} -> {after.training:.3f}\n"
        f"Held-out loss: {before.held_out:.3f} -> {after.held_out:.3f}\n"
        f"Codes, scales and offsets: {'unchanged' if codes_unchanged else 'CHANGED'}\n"
        f"Kept for the backward pass: {kept.nbytes:,} bytes, of which "
        f"{kept.float_weight_bytes:,} are float copies of weights\n"
        f"Merging changes the logits by {merged.logit_error:.1e}\n"
        f"Held-out loss, merged and in {merged.recipe}: {merged.held_out:.3f}{share}"
    )


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = command.new_parser(__doc__, "learn")
    parser.add_argument(
        "--recipe",
        type=command.recipe_name,
        metavar="NAME",
        help=f"a named recipe for a float model's frozen weights (default: {DEFAULT_RECIPE})",
    )
    parser.add_argument(
        "--serve",
        type=command.recipe_name,
        default=SERVED_RECIPE,
        metavar="NAME",
        help=f"a named recipe for the merged model (default: {SERVED_RECIPE})",
    )
    command.add_count(parser, "--rank", "the rank of the adapters", 8)
    command.add_count(parser, "--steps", "training steps, of one window each", 24)
    command.add_count(parser, "--length", "tokens in a window", 128, minimum=2)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(lambda: report(fine_tune(parse_arguments(argv))))


if __name__ == "__main__":
    main()
