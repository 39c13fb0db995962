"""The portable kernels, compiled down to machine code for cards that need not be present.

This takes JAX's CUDA plugin and NVIDIA's assembler, which the "assembly" dependency group installs.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic

import jaxquant as jq
from jaxquant._backends.gpu import device
from jaxquant._layer import recipe as recipes
from tests.backends.modes import as_on

pytestmark = pytest.mark.assembly
K, N = 4096, 1024
# Each case has a recipe, the tokens, their dtype, and the shape of any stack of experts.
CASES = [
    (jq.Recipe.named("w4a16"), 16, "bfloat16", ()),
    (jq.Recipe.named("w4a16"), 40, "bfloat16", (8,)),
    (jq.Recipe.named("w4a8"), 16, "bfloat16", ()),
    (jq.Recipe.named("w8a16"), 1, "float32", ()),
    (jq.Recipe.named("nf4"), 100, "float16", ()),
    (jq.Recipe.named("mxfp4"), 1, "bfloat16", ()),
    (jq.Recipe.named("nvfp4"), 16, "bfloat16", ()),
    (jq.Recipe("float8_e4m3fn"), 1, "bfloat16", ()),
    (jq.Recipe("int3", group=32), 2048, "bfloat16", ()),
]


def absent_device(card):
    """A device that XLA can compile for, but not run on."""
    major, minor = card.capability
    # XLA reports these features for every real card since Hopper.
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA" device_description_str: "{card.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {card.cores} l2_cache_size: {card.cache_bytes}
            shared_memory_per_block_optin: {card.shared_bytes}
            shared_memory_per_core: {card.shared_bytes + 1024} shared_memory_per_block: 49152
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            registers_per_core_limit: 65536 registers_per_block_limit: 65536 fpus_per_core: 128
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: 1000000000000 clock_rate_ghz: 1.5 device_memory_size: 20000000000
        }}"""
    jax.devices()  # This loads the plugin.
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology="1x1x1"
    ).devices[0]


def assemble(card, recipe, tokens, dtype, experts):
    shape = *experts, K, N
    scheme = recipes.weight_scheme(recipe, shape, [len(shape) - 2], [len(shape) - 1])
    weight = jax.eval_shape(lambda: jq.quantize(jnp.zeros(shape, dtype), scheme))
    operands = [jax.ShapeDtypeStruct((tokens, K), dtype), weight]
    operands += [jax.ShapeDtypeStruct(experts, jnp.int32)] * len(experts)

    def multiply(x, weight, *sizes):
        if recipe.activations:
            x = jq.quantize(x, recipes.activation_scheme(recipe, x.shape, [1]))
        return (jq.ragged_dot if experts else jq.matmul)(x, weight, *sizes)

    compile_for(card, multiply, operands)


def assemble_decoding(card):
    """The kernels of a fused decoding step: merged products, a write, and attention."""

    def step(weights, cache, x, length):
        query, *new = ((x @ w).reshape(1, 1, -1, 128) for w in weights)
        keys, values = (q.at[:, length].set(rows[:, 0]) for q, rows in zip(cache, new, strict=True))
        return jq.dot_product_attention(query, keys, values, key_value_seq_lengths=length[None])

    def operands():
        weight = jq.quantize(jnp.zeros((K, N), jnp.bfloat16), jq.Scheme("int4", (128, 1)))
        cache = jq.kv_cache((1, 4096, N // 128, 128), "fp8", jnp.bfloat16)
        return [weight] * 3, cache, jnp.zeros((1, K), jnp.bfloat16), jnp.int32(0)

    compile_for(card, jq.fuse(step), jax.eval_shape(operands))


def compile_for(card, fn, operands):
    sharding = jax.sharding.SingleDeviceSharding(absent_device(card))
    placed = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), operands
    )
    # No implementation is named, so this is what a user of that card gets.
    with as_on(card), mosaic.artificial_shared_memory_limit(card.shared_bytes):
        jax.jit(fn).lower(*placed).compile({"xla_gpu_autotune_level": 0})


@pytest.mark.parametrize(
    "card", [card for card in device.CARDS if card != device.H100], ids=lambda card: card.name
)
def test_they_assemble_within_the_shared_memory(capfd, monkeypatch, card):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "0")
    # Assembling needs none of the CUDA libraries whose versions JAX's plugin would check.
    monkeypatch.setenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    target = "sm_{}{}".format(*card.capability)
    # Mosaic compiles for only one kind of card in a process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for case in [*CASES, ()]:
            pool.submit(assemble if case else assemble_decoding, card, *case).result()
            log = "".join(capfd.readouterr())
            assert re.search(rf"'jaxquant_\w+' for '{target}a?'", log), case
            assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}, case
