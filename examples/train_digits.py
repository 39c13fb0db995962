"""Trains a small CNN on handwritten digits, and wins back by training what rounding loses.

python examples/train_digits.py
python examples/train_digits.py --bits 3 --seeds 5 --learn-scale
"""

import argparse
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxquant as jq

BATCH = 64
LEARNING_RATE = 5e-3


class Digits(NamedTuple):
    images: jax.Array  # (count, 8, 8, 1), from 0 to 1
    labels: jax.Array


class Result(NamedTuple):
    """Held-out accuracies for one width and one seed."""

    bits: int
    seed: int
    original: float
    rounded: float
    trained: float


class CNN(nnx.Module):
    """Flax's own layers. Nothing here knows of quantization."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(8, 16, (3, 3), strides=2, rngs=rngs)
        self.out = nnx.Linear(4 * 4 * 16, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.conv2(nnx.relu(self.conv1(images))))
        return self.out(features.reshape(len(images), -1))


def load() -> tuple[Digits, Digits]:
    """The images to train on, and the quarter that is held out."""
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    parts = train_test_split(images, digits.target, stratify=digits.target, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)
    return Digits(train_images, train_labels), Digits(test_images, test_labels)


def loss(model: CNN, batch: Digits) -> jax.Array:
    logits = model(batch.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


@nnx.jit
def step(model: CNN, optimizer: nnx.Optimizer[CNN], data: Digits, rows: np.ndarray) -> None:
    batch = Digits(data.images[rows], data.labels[rows])
    optimizer.update(model, nnx.grad(loss)(model, batch))


def train(
    model: CNN, adam: optax.GradientTransformation, data: Digits, steps: int, seed: int
) -> None:
    """The same loop serves the float model and the prepared one."""
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for rows in np.random.default_rng(seed).integers(len(data.labels), size=(steps, BATCH)):
        step(model, optimizer, data, rows)


@nnx.jit
def predict(model: CNN, images: jax.Array) -> jax.Array:
    return jnp.argmax(model(images), axis=-1)


def accuracy(model: CNN, data: Digits) -> float:
    return float(np.mean(predict(model, data.images) == data.labels))


def compare(args: argparse.Namespace) -> list[Result]:
    """For each seed, trains a float model, and then both rounds it and trains it at each width."""
    data, held_out = load()
    print(f"{len(data.labels)} images to train on, {len(held_out.labels)} held out", flush=True)
    # Made once, because jit compiles again for each new optimizer. The rate decays to zero so
    # that weights stop crossing between codes before the end.
    adam = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, args.steps))
    results = []
    for seed in range(args.seeds):
        model = CNN(nnx.Rngs(seed))
        train(model, adam, data, args.steps, seed)
        for bits in args.bits:
            recipe = jq.Recipe(f"int{bits}", learn_scale=args.learn_scale)
            rounded = jq.nnx.quantize_model(model, recipe)

            prepared = jq.nnx.prepare(model, recipe)
            train(prepared, adam, data, args.steps, seed)
            trained = jq.nnx.convert(prepared)

            result = Result(bits, seed, *(accuracy(m, held_out) for m in (model, rounded, trained)))
            print(f"int{bits}, seed {seed}: {describe([result])}", flush=True)
            results.append(result)
    return results


def means(results: Sequence[Result]) -> tuple[float, float, float]:
    """The mean accuracy of the original, the rounded and the trained models."""
    return (
        statistics.fmean(result.original for result in results),
        statistics.fmean(result.rounded for result in results),
        statistics.fmean(result.trained for result in results),
    )


def describe(results: Sequence[Result]) -> str:
    return "float {:.1%}, rounded {:.1%}, trained {:.1%}".format(*means(results))


def verdict(results: Sequence[Result]) -> str:
    original, rounded, trained = means(results)
    # A point is under five images, and a share of so few would be noise.
    if original - rounded < 0.01:
        return "Rounding loses less than a point."
    return f"Training recovers {(trained - rounded) / (original - rounded):.0%} of the loss."


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--bits",
        type=int,
        nargs="+",
        choices=range(2, 9),
        default=[4, 2],
        metavar="N",
        help="the widths of the weights, from 2 to 8 (default: 4 2)",
    )
    parser.add_argument(
        "--seeds", type=int, default=3, metavar="N", help="runs to average (default: %(default)s)"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=500,
        metavar="N",
        help="training steps in float, and again at each width (default: %(default)s)",
    )
    parser.add_argument(
        "--learn-scale", action="store_true", help="train the scales along with the weights"
    )
    args = parser.parse_args(argv)
    for name in ("seeds", "steps"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1, not {getattr(args, name)}")
    args.bits = list(dict.fromkeys(args.bits))
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    results = compare(args)
    print()
    for bits in args.bits:
        runs = [result for result in results if result.bits == bits]
        print(f"int{bits}, mean: {describe(runs)}. {verdict(runs)}")


if __name__ == "__main__":
    main()
