"""Decoding at several contexts by the wall clock, at Llama-3-8B's sizes with random weights."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import float_decoder
import jax
import jax.numpy as jnp
import models
import runner
from flax import nnx
from runner import Timers, normal
from timing import wall_seconds

import jaxquant as jq
from jaxquant import testing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import Cache, Generator, Llama, next_tokens

type Context = tuple[int, int]  # The sequences, and the tokens of each.
type Step = Callable[[Any, jax.Array, Cache], tuple[jax.Array, Cache]]

CONFIG = models.CONFIG
CONTEXTS = (1, 512), (1, 32768), (32, 4096)
TOKENS_A_CALL = 16
OURS = "jaxquant"


@functools.partial(jax.jit, static_argnums=(0, 1))
def full_layer(context: Context, cache: str | None, seed: int) -> tuple[Any, Any]:
    """One layer's random keys and values."""
    shape = *context, CONFIG.num_key_value_heads, CONFIG.head_dim
    floats = normal(shape, 2 * seed), normal(shape, 2 * seed + 1)
    if cache is None:
        return floats
    keys, values = jq.kv_cache(shape, cache, jnp.bfloat16)
    return keys.at[:].set(floats[0]), values.at[:].set(floats[1])


def attend_to_codes(q: jax.Array, keys: Any, values: Any, lengths: jax.Array) -> jax.Array:
    return jq.dot_product_attention(q, keys, values, key_value_seq_lengths=lengths)


def prepare_attention(context: Context, name: str) -> Timers:
    """Chain many calls over caches that together miss the L2 cache."""
    attend: Any = attend_to_codes if name == OURS else float_decoder.ATTENTION[name]
    copies, calls = (128 if context == CONTEXTS[0] else 4), 128
    layers = [full_layer(context, "int8" if name == OURS else None, i) for i in range(copies)]
    query = normal((context[0], 1, CONFIG.num_attention_heads, CONFIG.head_dim), 9999)
    lengths = jnp.full(context[0], context[1])

    @jax.jit
    def check(query: jax.Array, layer: Any) -> tuple[jax.Array, jax.Array]:
        first = (jq.dequantize(a[:1], jnp.float32) if name == OURS else a[:1] for a in layer)
        floats = (array.astype(jnp.float32) for array in (query[:1], *first))
        return attend(query, *layer, lengths)[:1], jax.nn.dot_product_attention(*floats)

    testing.assert_product(*check(query, layers[0]))

    @jax.jit
    def chain(query: jax.Array, layers: Any, lengths: jax.Array) -> jax.Array:
        for layer in itertools.islice(itertools.cycle(layers), calls):
            query = attend(query, *layer, lengths)
        return query

    call = functools.partial(chain.lower(query, layers, lengths).compile(), query, layers, lengths)
    return {
        "time": lambda: 1e6 * wall_seconds([lambda: [call() for _ in range(4)]], 5)[0] / 4 / calls
    }


def full_cache(context: Context, cache: str | None) -> Cache:
    layers = (full_layer(context, cache, i) for i in range(CONFIG.num_hidden_layers))
    keys, values = zip(*layers, strict=True)
    return Cache(keys, values, jnp.int32(0))


def prepare_loops(steps: list[Step], weights: Any, cache: str | None) -> Timers:
    """For each context, a program that decodes its last tokens in a loop."""

    def compiled(step: Step, context: Context) -> Any:
        def loop(weights: Any, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            start = tokens, cache._replace(length=jnp.int32(context[1] - TOKENS_A_CALL))
            return jax.lax.fori_loop(0, TOKENS_A_CALL, lambda _, s: step(weights, *s), start)

        like = jax.eval_shape(lambda: full_cache(context, cache))
        tokens = jnp.ones((context[0], 1), jnp.int32)
        return jax.jit(loop, donate_argnums=2).lower(weights, tokens, like).compile()

    def milliseconds(program: Any, context: Context) -> float:
        state = jnp.ones((context[0], 1), jnp.int32), full_cache(context, cache)

        def calls() -> jax.Array:
            nonlocal state
            for _ in range(4):
                state = program(weights, *state)
            return state[0]

        return 1e3 * wall_seconds([calls], 3)[0] / 4 / TOKENS_A_CALL

    def extra_megabytes(program: Any) -> float:
        use = program.memory_analysis()
        return (use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes) / 1e6

    # XLA times its own products while it compiles, which other compilations would disturb.
    with ThreadPoolExecutor(len(CONTEXTS) if cache else 1) as pool:
        programs = list(pool.map(compiled, steps, CONTEXTS))
    timers: Timers = {}
    for program, context in zip(programs, CONTEXTS, strict=True):
        timers[f"{context}"] = functools.partial(milliseconds, program, context)
        timers[f"{context} extra"] = functools.partial(extra_megabytes, program)
    return timers


def prepare_float(attention: list[str]) -> Timers:
    attends = (float_decoder.ATTENTION[name] for name in attention)
    steps: list[Step] = [functools.partial(float_decoder.next_tokens, CONFIG, a) for a in attends]
    return prepare_loops(steps, float_decoder.random_weights(CONFIG), None)


def prepare_quantized() -> Timers:
    model = jq.nnx.quantize_model(models.random_model(CONFIG, scan=False), "w4a16")
    with ThreadPoolExecutor(2) as pool:
        streams = pool.map(prepare_stream, (model, stacked(model)))
        loops = prepare_loops([jq.fuse(next_tokens)] * len(CONTEXTS), model, "int8")
        return loops | dict(zip(("unrolled", "scanned"), streams, strict=True))


def stacked(model: Llama) -> Llama:
    """The same model, with its layers in one stack."""
    twin: Any = nnx.clone(model)
    twin.layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *twin.layers)
    return twin


def prepare_stream(model: Llama) -> Callable[[], float]:
    """One Python call a token, each of which is read on the host, at the shortest context."""
    (_, length), count = CONTEXTS[0], 32
    generator = Generator(model, max_length=length, cache="int8")
    generator.generate([1], 1)

    def milliseconds() -> float:
        tokens = generator.continuation([1], length - 1)
        list(itertools.islice(tokens, length - 1 - 4 * count))
        return 1e3 * wall_seconds([lambda: [*itertools.islice(tokens, count)]], 3)[0] / count

    return milliseconds


def prepare_check(context: Context) -> Timers:
    """Two layers at the same sizes give on the kernels what they give on XLA."""
    config = dataclasses.replace(CONFIG, num_hidden_layers=2, vocab_size=1024)
    model = jq.nnx.quantize_model(models.random_model(config, scan=False), "w4a16")
    keys, values = zip(*(full_layer(context, "int8", i) for i in range(2)), strict=True)
    cache = Cache(keys, values, jnp.int32(context[1] - 1))
    logits = jax.jit(jq.fuse(lambda model, *args: model.extend(*args)[0]))
    arguments = model, jnp.arange(context[0])[:, None], cache
    with jq.implementation("xla"):
        expected = logits(*arguments)
    testing.assert_product(logits(*arguments), expected, tolerance=models.TOLERANCE["w4a16"])
    return {"passed": lambda: True}


def main() -> None:
    options = runner.options(__doc__)
    cases = list(itertools.product(CONTEXTS, [OURS, *float_decoder.ATTENTION]))
    jobs = [functools.partial(prepare_attention, *case) for case in cases]
    jobs += [functools.partial(prepare_check, context) for context in CONTEXTS]
    results = runner.run(jobs, options.workers)
    if not all(results[len(cases) :]):
        sys.exit("The kernels and XLA disagree, so the model is not timed.")
    times = {case: found.get("time") for case, found in zip(cases, results, strict=False)}
    best = [min(float_decoder.ATTENTION, key=lambda n: times[c, n] or 1e9) for c in CONTEXTS]
    floats, ours = runner.run([functools.partial(prepare_float, best), prepare_quantized], 2)

    def row(context: Context, float_time: Any, own_time: Any, *rest: Any) -> list[Any]:
        figures = float_time, own_time, float_time / own_time
        return ["{} x {}".format(*context), *(f"{figure:.2f}" for figure in figures), *rest]

    header = ["Sequences x context", "bfloat16", "jaxquant", "Speed-up"]
    attention = [
        row(c, times[c, n], times[c, OURS], n) for c, n in zip(CONTEXTS, best, strict=True)
    ][1:]  # At the shortest context, the host's time for a launch hides the kernels'.
    whole = [row(c, floats[f"{c}"], ours[f"{c}"], ours[f"{c} extra"]) for c in CONTEXTS]
    runner.write(
        options.out / "decoding.md",
        ours,
        "One layer's attention over an int8 cache, with 32 heads and 8 key heads of 128, in "
        "microseconds:",
        runner.table([*header, "bfloat16's fastest"], attention),
        f'The 8B Llama under "w4a16" with an int8 cache, in ms a token, {TOKENS_A_CALL} tokens a '
        "call:",
        runner.table([*header, "Memory beyond weights and cache, MB"], whole),
        f"With one Python call a token, which is read on the host, {whole[0][0]} takes "
        f"{ours['scanned']:.2f} ms a token with the layers under `nnx.scan`, and "
        f"{ours['unrolled']:.2f} ms with a list of layers.",
    )


if __name__ == "__main__":
    main()
