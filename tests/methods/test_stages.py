"""Layers are fitted a few at a time, on the inputs that the quantized layers before them give."""

import os
import subprocess
import sys
import tempfile

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant._methods import gptq, registry, statistics
from jaxquant._model import collect_stats, shelf
from jaxquant._tensor import calibration
from tests.methods import cases

K, DEPTH = 24, 3
RNG = np.random.default_rng(0)
STACK = (RNG.normal(size=(DEPTH, K, K)) / K**0.5).astype(np.float32)
DATA = list(RNG.normal(size=(3, 16, K)).astype(np.float32))
slow = pytest.mark.slow


@jax.jit
def rounded(layer):
    return layer.encode(layer.weight, calibration.calibrate(layer.weight, layer.scheme))


@pytest.fixture
def seen(monkeypatch):
    """The Gram matrices that the method "spy" is given, in their order."""
    grams = []

    def solve(layer):
        grams.append(np.array(layer.inputs.gram[0]))
        return rounded(layer)

    method = registry.Method(registry.each_layer(solve), statistics.with_extremes)
    monkeypatch.setitem(registry.METHODS, "spy", method)
    return grams


def spied(fn, params, data=DATA, rules=None, **options):
    rules = (rules or {}) | {"**": jq.Recipe("int3", method="spy")}
    return jq.quantize_params(fn, params, rules, data=data, **options)


def grams_through(layers, data=DATA):
    x, grams = np.concatenate(data), []
    for layer in layers:
        grams.append(x.T @ x)
        x = np.tanh(x @ np.asarray(layer))
    return grams


def step(x, w):
    return jnp.tanh(x @ w), None


def looped(layers, x):
    for w in layers:
        x = step(x, w)[0]
    return x


def scanned(w, x):
    return lax.scan(step, x, w)[0]


WAYS = {
    "scan": scanned,
    "loop": looped,
    "indices": lambda w, x: looped([w[i] for i in range(DEPTH)], x),
    "jit and remat": jax.jit(lambda w, x: lax.scan(jax.checkpoint(step), x, w)[0]),
    "frozen": lambda w, x: scanned(lax.stop_gradient(w), x),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_layer_of_a_stack_sees_the_quantized_ones_before_it(seen, way):
    small = spied(WAYS[way], STACK)
    np.testing.assert_allclose(seen, grams_through(jq.dequantize(small)), atol=1e-4)
    assert not np.allclose(seen[1], grams_through(STACK)[1], atol=0.1)


def test_a_reversed_scan_with_stacked_inputs_and_results(seen):
    def layer(x, pair):
        return (step(x * pair[1], pair[0])[0],) * 2

    def fn(p, x):
        ones = jnp.stack([1 + 0 * x] * DEPTH)
        return lax.scan(layer, x, (p["stack"], ones), reverse=True)[1][0] @ p["head"]

    exact = np.sign(STACK) / 4  # Codes hold these, so it does not matter where stages end.
    spied(fn, {"stack": exact, "head": STACK[0]})
    expected = grams_through([*exact[::-1], STACK[0]])
    np.testing.assert_allclose(*(sorted(g, key=np.sum) for g in (seen, expected)), atol=1e-3)


def test_a_stack_that_is_cast_before_its_scan(seen):
    small = spied(lambda w, x: scanned(w.astype("float16"), x.astype("float16")), STACK)
    np.testing.assert_allclose(seen, grams_through(jq.dequantize(small)), atol=0.05)


def test_layers_that_need_no_data_are_quantized_too(seen):
    small = spied(looped, list(STACK), rules={"0": jq.Recipe("int2"), "1": None})
    layers = jq.dequantize(small[0]), STACK[1], STACK[2]
    np.testing.assert_allclose(seen, grams_through(layers)[2:], atol=1e-4)


def test_a_shared_weight_waits_for_its_last_product(seen):
    small = spied(lambda p, x: looped([p[0], p[1], p[0]], x), list(STACK[:2]))
    grams = grams_through([STACK[0], jq.dequantize(small[1]), STACK[0]])
    np.testing.assert_allclose(seen, [grams[1], grams[0] + grams[2]], atol=1e-4)


def test_a_stack_that_is_used_both_whole_and_by_layers(seen):
    spied(lambda w, x: jnp.einsum("tk,lkn->ltn", step(x, w[1])[0], w), STACK)
    first, second = grams_through(STACK[1:])
    np.testing.assert_allclose(seen, [second, first + second, second], atol=1e-4)


def test_experts_that_a_batch_picks_are_still_observed(seen):
    def fn(p, x):
        experts = p["experts"][(x[:, 0] > 0).astype(int)]
        return jnp.einsum("tk,tkn->tn", looped(p["layers"], x), experts)

    small = spied(fn, {"layers": list(STACK[:2]), "experts": STACK[:2]})
    x = np.concatenate(DATA)
    layers = [*map(jq.dequantize, small["layers"]), STACK[0]]
    expected = [grams_through(layers, [x[(x[:, 0] > 0) == e]])[2] for e in (0, 1)]
    np.testing.assert_allclose(seen[2:], expected, atol=1e-4)


def test_a_model_with_effects_is_one_stage(seen):
    def fn(w, x):
        state = jax.new_ref(x)
        for layer in w:
            state[...] = step(state[...], layer)[0]
        return state[...]

    spied(fn, STACK)
    np.testing.assert_allclose(seen, grams_through(STACK), atol=1e-4)


def test_linen_scan(seen):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jnp.tanh(nn.Dense(K, use_bias=False)(x)), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=DEPTH)()
    small = spied(lambda v, x: model.apply(v, x, None), {"params": {"Dense_0": {"kernel": STACK}}})
    layers = jq.dequantize(small["params"]["Dense_0"]["kernel"])
    np.testing.assert_allclose(seen, grams_through(layers), atol=1e-4)


@pytest.mark.parametrize("way", [looped, scanned])
def test_an_iterator_with_one_buffer_two_shapes_and_padding(seen, way):
    def stream():
        buffer = np.empty((16, K), np.float32)
        for x, length in zip(DATA * 2, [16, 8, 16, 16, 8, 16], strict=True):
            buffer[:] = x
            yield {"x": buffer[:length], "attention_mask": np.arange(length) < 6}

    weights = STACK if way is scanned else list(STACK)
    small = spied(lambda w, batch: way(w, batch["x"]), weights, stream())
    expected = grams_through(jq.dequantize_params(small), [x[:6] for x in DATA * 2])
    np.testing.assert_allclose(seen, expected, atol=1e-4)


def test_depth_adds_no_statistics_in_memory_and_no_programs(monkeypatch):
    alive, programs, build = [], [], collect_stats.Observation.__init__

    def solve(layer):
        alive.append(sum(array.shape[-2:] == (40, 40) for array in jax.live_arrays()))
        return rounded(layer)

    def fn(blocks, x):
        for up, down in blocks:
            x += jax.nn.relu(x @ up) @ down
        return x

    method = registry.Method(registry.each_layer(solve), statistics.gram)
    monkeypatch.setitem(registry.METHODS, "spy", method)
    monkeypatch.setattr(
        collect_stats.Observation, "__init__", lambda *args: programs.append(build(*args))
    )
    spied(fn, [(np.full((K, 40), 0.01, "f4"), np.full((40, K), 0.01, "f4")) for _ in range(5)])
    assert len(alive) == 10 and max(alive) <= 2 and len(programs) <= 2


def test_activations_beyond_the_hosts_share_go_to_disk(seen, monkeypatch, tmp_path):
    monkeypatch.setattr(shelf, "_MOST_BYTES", DATA[0].nbytes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    small = spied(scanned, STACK)
    np.testing.assert_allclose(seen, grams_through(jq.dequantize(small)), atol=1e-4)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError, match=r"activations of data.*missing.*TMPDIR"):
        spied(scanned, STACK)


def test_a_large_layer_gets_the_same_codes_in_slabs(monkeypatch):
    expected = cases.quantized("gptq")
    monkeypatch.setattr(gptq, "_SLAB", cases.WEIGHT.size // 2)
    chex.assert_trees_all_equal(cases.quantized("gptq"), expected)


@slow
def test_auto_chooses_a_stacks_basis_by_all_of_its_layers():
    weights = np.random.default_rng(0).uniform(-1, 1, (2, 128, 64)).astype(np.float32)
    x = np.random.default_rng(1).normal(size=(2048, 128)).astype(np.float32)
    loudness = np.where(np.arange(128) % 16, 1, 30).astype(np.float32)

    def fn(w, x):
        return lax.scan(lambda x, layer: (x * loudness, x @ layer), x, w)[1]

    recipe = jq.Recipe("int4", group=64, method="auto")
    assert jq.quantize_params(fn, weights[:1], recipe, data=[x]).input_transform is None
    assert jq.quantize_params(fn, weights, recipe, data=iter([x])).input_transform is not None


SHARDED = """
import jax, numpy as np, jaxquant as jq
from jax.sharding import AxisType
from tests.methods.test_stages import DATA, STACK, lax, step

def fn(w, x):
    def layer(x, w):
        return jax.reshard(step(x, w)[0], jax.typeof(x).sharding) if is_explicit else step(x, w)[0]
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]

recipe, is_explicit = {"**": jq.Recipe("int8", method="smoothquant")}, False
expected = jq.dequantize(jq.quantize_params(fn, STACK, recipe, data=DATA))
for is_explicit in (True, False):
    kind = AxisType.Explicit if is_explicit else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))):
        data = [jax.device_put(x, jax.P("x")) for x in DATA]
        stack = jax.device_put(STACK, jax.P(None, None, "y"))
        small = jq.quantize_params(fn, stack, recipe, data=data)
        assert small.packed.addressable_shards[0].data.shape == (3, 12, 24)
    assert np.mean(np.abs(np.asarray(jq.dequantize(small)) - expected) < 1e-5) > 0.95
"""


@slow
def test_a_sharded_stack_and_sharded_batches(request):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SHARDED]
    subprocess.run(command, cwd=request.config.rootpath, env=environment, check=True)
