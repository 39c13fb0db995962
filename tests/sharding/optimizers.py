"""An optimizer's quantized state on a mesh."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxquant as jq
from tests.backends.modes import needs_interpreter
from tests.sharding.common import (
    MESHES,
    P,
    assert_close,
    assert_same,
    both_meshes,
    is_split,
    moved,
    normal,
    put,
    run,
    slow,
)

ADAM, ADAM4 = jq.optim.adam(1.0), jq.optim.adam(1.0, bits=4)
LION = jq.optim.quantize_state(optax.lion(1.0))


def check(mesh, optimizer, shape, spec):
    """Take a step on the mesh and on one device. The result is the compiled step and its state."""
    gradient = normal(*shape)
    placed = put(gradient, spec, mesh)
    start = optimizer.init(placed)
    compiled = jax.jit(optimizer.update).lower(placed, start, placed).compile()
    updates, state = compiled(placed, compiled(placed, start, placed)[1], placed)
    assert not moved(compiled)
    assert is_split(updates, spec, mesh)
    for old, new in zip(*map(jax.tree.leaves, (start, state)), strict=True):
        assert new.ndim == 0 or new.sharding.is_equivalent_to(old.sharding, new.ndim)
    with jq.implementation("xla"):
        alone = jax.jit(optimizer.update)
        expected = alone(gradient, alone(gradient, jax.device_get(start), gradient)[1], gradient)
    assert_close(updates, expected[0])
    assert_same(state, expected[1])
    return compiled, state


@both_meshes
def test_whole_blocks_move_nothing_and_have_the_codes_of_one_device(mesh):
    compiled, (state, _) = check(mesh, ADAM, (16, 512), P("data", "model"))
    assert "all-reduce" not in compiled.as_text()
    assert is_split(state.mu.packed, P("data", "model"), mesh)
    assert is_split(state.nu.scale, P("data", "model"), mesh)


@slow
@both_meshes
@pytest.mark.parametrize("optimizer", [ADAM4, LION], ids=["adam4", "lion"])
def test_shards_that_cut_blocks_and_spans_share_only_their_maxima(mesh, optimizer):
    compiled, _ = check(mesh, optimizer, (64, 64), P(None, "model"))
    sums = re.findall(r"= (.*?) all-reduce", compiled.as_text())
    assert set(re.findall(r"\[([\d,]+)\]", " ".join(sums))) == {"64,1"}


@slow
@both_meshes
def test_a_traced_init_follows_the_parameter(mesh):
    (state, _), gathered = run(ADAM.init, put(normal(16, 512), P("data", "model"), mesh))
    assert not gathered
    assert all(is_split(leaf, P("data", "model"), mesh) for leaf in jax.tree.leaves(state.nu))


@slow
@both_meshes
def test_nnx_optimizer_names_the_axes_of_codes_and_scales(mesh):
    with jax.set_mesh(mesh):
        named = {"out_sharding": ("data", "model")}
        model = nnx.Linear(32, 128, kernel_metadata=named, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        before = np.array(model.kernel[...])
        nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, m)))(model, optimizer)
        specs = nnx.get_partition_spec(nnx.state(optimizer))["opt_state"][0]["mu"]["kernel"]
    np.testing.assert_allclose(model.kernel[...], before - 1, atol=1e-4)
    assert (specs["packed"].get_value(), specs["scale"].get_value()) == (
        P("data", "model"),
        P("data", None),
    )
    assert is_split(optimizer.opt_state[0].mu["kernel"].packed[...], P("data", "model"), mesh)


@slow
@both_meshes
def test_each_device_gets_a_kernel_for_its_shard(mesh):
    placed = put(normal(64, 512), P("data", "model"), mesh)
    with jq.implementation("pallas"):
        traced = jax.jit(ADAM.update).trace(placed, ADAM.init(placed))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("mosaic_gpu" if mesh.explicit_axes else "CustomSPMDPartitioning") in text


@pytest.mark.interpreted
@needs_interpreter
def test_the_kernel_rounds_a_shard_as_xla_rounds_the_whole():
    with jq.implementation("interpret"):
        check(MESHES["explicit"], ADAM, (34, 512), P("data", "model"))
