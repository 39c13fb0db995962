"""Attention over a cache that is split by sequences and by heads."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends import registry
from jaxquant._backends.gpu import device
from jaxquant._backends.xla import attention as xla
from tests.ops.attention_cases import expected_attention, filled, normal
from tests.sharding.common import MESHES, P, both_meshes, is_split, moved, put

SPEC, LENGTHS = P("data", None, "model"), jnp.array([20, 7])


def operands(mesh, key_heads):
    cache = filled((2, 20, key_heads, 64), "int4")
    query = normal((2, 1, 8, 64), seed=3)
    spec = SPEC if key_heads > 1 else P("data")
    placed = put(query, SPEC, mesh), *(put(q, spec, mesh) for q in cache)
    return (*placed, put(LENGTHS, P("data"), mesh)), expected_attention(query, *cache, LENGTHS)


def attend(query, keys, values, lengths):
    return jq.dot_product_attention(query, keys, values, key_value_seq_lengths=lengths)


@both_meshes
@pytest.mark.parametrize("key_heads", [4, 1])
def test_nothing_is_gathered(mesh, key_heads):
    arguments, expected = operands(mesh, key_heads)
    compiled = jax.jit(attend).lower(*arguments).compile()
    y = compiled(*arguments)
    testing.assert_product(y, expected)
    assert is_split(y, SPEC, mesh)
    assert not moved(compiled)


@pytest.mark.interpreted
def test_the_kernel_runs_on_each_shard():
    arguments, expected = operands(MESHES["explicit"], 4)
    with jq.implementation("interpret"):
        testing.assert_product(jax.jit(attend)(*arguments), expected)


@pytest.mark.parametrize("key_heads", [4, 1])
def test_an_automatic_mesh_hands_the_kernel_its_shards(monkeypatch, key_heads):
    shapes = []

    def stand_in(call, interpret):
        shapes.append(call.key.shape)
        return xla.attend(call)

    kernel = dataclasses.replace(registry.ATTENTION, attend=stand_in)
    monkeypatch.setattr(registry, "ATTENTION", kernel)
    monkeypatch.setattr(device, "require_cuda", lambda x, on_mesh: x)
    arguments, expected = operands(MESHES["auto"], key_heads)
    with jq.implementation("pallas"):
        compiled = jax.jit(attend).lower(*arguments).compile()
    testing.assert_product(compiled(*arguments), expected)
    assert shapes[-1] == (1, 20, 1, 64)
    assert not moved(compiled)
