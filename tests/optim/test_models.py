"""Training models, and resuming from a checkpoint."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxquant as jq
from tests.optim.runs import assert_same, normal

X = normal(8, 64)


def loss(model):
    return ((model(X) - X) ** 2).mean()


@nnx.jit
def step(model, optimizer):
    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def through_a_file(folder, tree, like):
    jq.save(folder / "run.safetensors", tree)
    return jq.load(folder / "run.safetensors", like=like)


def through_orbax(folder, tree, like):
    with ocp.CheckpointManager(folder / "ours") as manager:
        manager.save(0, args=jq.checkpoint.Save(tree))
        manager.wait_until_finished()
        return manager.restore(0, args=jq.checkpoint.Restore(like))


def through_standard_orbax(folder, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "standard", nnx.state(tree))
        checkpointer.wait_until_finished()
        nnx.update(like, checkpointer.restore(folder / "standard", nnx.state(like)))
    return like


@pytest.mark.parametrize(
    "tx",
    [
        pytest.param(jq.optim.adamw(1e-2, bits=4), id="adamw"),
        pytest.param(jq.optim.quantize_state(optax.lion(1e-2)), id="lion", marks=pytest.mark.slow),
    ],
)
def test_a_prepared_model_learns_and_resumes_bit_for_bit(tmp_path, tx):
    def start():
        model = jq.nnx.prepare(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), "w8a16")
        return [model, nnx.Optimizer(model, tx, wrt=nnx.Param)]

    unbroken = start()
    losses = [step(*unbroken) for _ in range(3)]
    resumed = [
        through_a_file(tmp_path, unbroken, nnx.eval_shape(start)),
        through_orbax(tmp_path, unbroken, start()),
        through_standard_orbax(tmp_path, unbroken, start()),
    ]
    for each in unbroken, *resumed:
        last = [step(*each) for _ in range(3)][-1]
        assert last < 0.7 * losses[0]
        assert_same(nnx.state(each), nnx.state(unbroken))


@pytest.mark.slow
def test_prepared_parameters_resume_too(tmp_path):
    def forward(params, x):
        return x @ params["w"]

    optimizer = jq.optim.adam(1e-2)

    @jax.jit
    def advance(params, state):
        gradients = jax.grad(lambda p: loss(lambda x: jq.fuse(forward)(p, x)))(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = jq.prepare_params(forward, {"w": jnp.array(normal(64, 64))}, "w8a16", data=[X])
    start = params, optimizer.init(params)
    saved = advance(*start)
    assert isinstance(saved[1][0].mu["w"].array, jq.QTensor)
    assert_same(advance(*through_a_file(tmp_path, saved, start)), advance(*saved))


@pytest.mark.parametrize("tx", [jq.optim.adam(1e-2), jq.optim.quantize_state(optax.lion(1e-2))])
def test_a_tree_of_variables_keeps_its_structure_outside_nnx_optimizer(tx):
    params = {"w": nnx.Param(jnp.ones((64, 64)), tag="a")}
    state = jax.eval_shape(tx.init, params)
    updates, new = jax.eval_shape(tx.update, params, state, params)
    assert jax.tree.structure((updates, new)) == jax.tree.structure((params, state))
