import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxquant as jq
from tests.files import version1
from tests.files.models import (
    TOKENS,
    Tiny,
    X,
    abstract,
    assert_identical,
    assert_same_model,
    codes,
    linear,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")
KEYS = {
    "int4": ("int4 in blocks (32, 1), bfloat16 scales, last axes (-2,), interleaved"),
    "codebook": ("codebook3 14eb5293 in blocks (None, 2), float32 scales, last axes (-2, -1)"),
    "differentiable": (
        "int8 in blocks (None, None), float32 scales, last axes (-2, -1), differentiable"
    ),
    "transformed": (
        "uint4 in blocks (None, 1), float32 scales, last axes (-2,), interleaved rotation 16"
    ),
}
ADAM = optax.adam(1e-2)


def start(**changes):
    recipe = jq.Recipe.named("w8a8", **{"static": True, "learn_scale": True} | changes)
    model = jq.nnx.prepare(linear(), recipe)
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}


@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum())(model))


@pytest.mark.slow
def test_training_goes_on_as_if_it_had_not_stopped(tmp_path):
    state = start()
    step(**state, x=X)
    with ocp.CheckpointManager(tmp_path) as manager:
        extra = ocp.args.JsonSave({"epoch": 2})
        manager.save(1, args=ocp.args.Composite(state=jq.checkpoint.Save(state), data=extra))
    jq.save(tmp_path / "file", state)
    with ocp.CheckpointManager(tmp_path) as manager:

        def restore(like):
            return manager.restore(1, args=ocp.args.Composite(state=jq.checkpoint.Restore(like)))

        copies = restore(abstract(start)).state, jq.load(tmp_path / "file", abstract(start))
        with pytest.raises(ValueError, match=r"state: model/kernel: .*like has .*group=32"):
            restore(abstract(lambda: start(group=32)))
    for each in (state, *copies):
        step(**each, x=2 * X)
    for copy in copies:
        assert_same_model(copy["model"], state["model"])
        assert_identical(nnx.state(copy["optimizer"]), nnx.state(state["optimizer"]))


def test_schemes_are_recorded_and_checked(small, tmp_path):
    tree = {"model": small, "w": codes(), "a.b/c": X, "rest": jq.load(version1.FILE)}
    checkpointer, folder = ocp.Checkpointer(jq.checkpoint.Handler()), tmp_path / "été 1"
    checkpointer.save(folder, tree)
    like = tree | {"model": abstract(Tiny)}
    restored = checkpointer.restore(folder, like)
    np.testing.assert_array_equal(restored.pop("model")(TOKENS), tree.pop("model")(TOKENS))
    assert_identical(restored, tree)
    assert_identical(checkpointer.restore(folder)["w"], tree["w"])
    # The arrays of these have the very shapes and dtypes of those that were saved.
    for scheme in (jq.Scheme("int4", (33, 1)), jq.Scheme("nf4", (32, 1))):
        other = jax.eval_shape(lambda q: q, codes(scheme))
        with pytest.raises(ValueError, match=r"été 1: w: .*'int4', \(32, 1\)"):
            checkpointer.restore(folder, like | {"w": other})


def test_standard_arguments_refuse_another_scheme_too(tmp_path):
    checkpointer, folder = ocp.Checkpointer(ocp.StandardCheckpointHandler()), tmp_path / "plain"
    checkpointer.save(folder, tree := {"w": codes()})
    assert_identical(checkpointer.restore(folder, tree), tree)
    rotated = codes(input_transform=jq.InputTransform(0, rotation=32))
    for other in (codes(jq.Scheme("int4", (33, 1))), codes(jq.Scheme("nf4", (32, 1))), rotated):
        with pytest.raises(ValueError, match=r"w\._record\.int4 in blocks \(32, 1\)"):
            checkpointer.restore(folder, {"w": other})


def test_the_keys_that_standard_checkpoints_hold_never_change():
    formats = jq.load(version1.FILE)["formats"]
    keys = {name: next(iter(formats[name]._record)) for name in KEYS}
    assert keys == KEYS


def test_a_checkpoint_without_a_record_is_refused(tmp_path):
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(tmp_path / "plain", {"w": X})
    with pytest.raises(ValueError, match=r"plain was not saved with jq\.checkpoint\.Save"):
        ocp.Checkpointer(jq.checkpoint.Handler()).restore(tmp_path / "plain", {"w": X})


@pytest.mark.slow
def test_two_processes_with_two_devices_each(tmp_path):
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.files.on_devices", tmp_path, str(port)]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    running = [subprocess.Popen([*command, str(i)], **options) for i in range(2)]
    try:
        assert [process.wait(300) for process in running] == [0, 0]
    finally:
        for process in running:
            process.kill()
