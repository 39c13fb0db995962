"""GGUF's K types keep their two levels of scale and their exact values, in every operation."""

import os
import pickle
import subprocess
import sys

import chex
import gguf
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxquant as jq
from jaxquant import testing
from jaxquant._backends.gpu.portable import planning
from jaxquant._backends.gpu.portable.planning import Plan
from tests.backends.modes import every_mode, exercise, lowered
from tests.interop.files import TYPES, random_blocks, write_gguf

KINDS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
SHAPE = (2, 22, 768)
slow = pytest.mark.slow


def load(path, kind, shape=SHAPE):
    data = random_blocks(kind, shape)
    q = jq.interop.load_gguf(write_gguf(path, {"w": (kind, data)}))["w"]
    return q, gguf.dequantize(data, TYPES[kind]), data.nbytes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {kind: load(tmp_path_factory.mktemp("gguf") / "m.gguf", kind) for kind in KINDS}


def inputs(rows, dtype=jnp.float32):
    return np.random.default_rng(1).normal(size=(rows, SHAPE[-1])).astype(dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_an_import_is_exact_and_hardly_larger_than_its_file(files, kind):
    q, expected, size = files[kind]
    assert q.nbytes <= 1.04 * size
    np.testing.assert_array_equal(jq.dequantize(q), expected)
    np.testing.assert_array_equal(testing.oracle.dequantize(q), expected)


def test_scale_and_offset_read_as_those_of_any_tensor(files):
    q, expected, _ = files["Q4_K"]
    plain = jq.QTensor.from_codes(q.unpack(), q.scale, q.offset, scheme=q.scheme)
    np.testing.assert_allclose(jq.dequantize(plain), expected, atol=1e-6 * np.abs(expected).max())
    abstract = jax.eval_shape(lambda: q)
    assert abstract.scale.shape == (2, 22, 24) and repr(abstract) == repr(q)
    assert "affine" in repr(q.partition_specs(jax.P()))


MOVES = {
    "transpose": (lambda a: a.transpose(0, 2, 1), True),
    "rows": (lambda a: a[1, np.array([3, 0])], True),
    "heads": (lambda a: a.reshape(44, 6, 128), True),
    "super-blocks": (lambda a: a[..., 256:], True),
    "inside one": (lambda a: a[..., 32:96], False),
    "across two": (lambda a: a[..., 128:512], False),
    "short end": (lambda a: a[..., :384], False),
    "uneven heads": (lambda a: a.reshape(44, 8, 96), False),
    "columns": (lambda a: a[..., np.array([700, 5])], False),
    "nothing": (lambda a: a[:0], False),
}


@pytest.mark.parametrize("kind", ["Q2_K", pytest.param("Q5_K", marks=slow)])
def test_shape_operations_change_no_value(files, kind):
    q, expected, _ = files[kind]
    results = jax.jit(lambda q: {name: fn(q) for name, (fn, _) in MOVES.items()})(q)
    values = jax.jit(lambda qs: {name: jq.dequantize(q) for name, q in qs.items()})(results)
    for name, (fn, stays_small) in MOVES.items():
        np.testing.assert_array_equal(values[name], fn(expected), err_msg=name)
        assert not stays_small or results[name].nbytes * q.size == q.nbytes * results[name].size


def test_joining_writing_and_scanning(files):
    q, expected, _ = files["Q4_K"]

    @jax.jit
    def run(q):
        joined = jq.concatenate([q[..., :256], q], -1)
        written = jq.dequantize(q.at[1].set(0.0))
        return joined, jq.dequantize(joined), written, jax.lax.map(jq.dequantize, q)

    joined, values, written, scanned = run(q)
    assert 3 * joined.nbytes == 4 * q.nbytes
    np.testing.assert_array_equal(values, np.concatenate([expected[..., :256], expected], -1))
    np.testing.assert_array_equal(scanned, expected)
    kept = np.stack([expected[0], 0 * expected[1]])
    np.testing.assert_allclose(written, kept, atol=1e-6 * np.abs(expected).max())


def test_leaves_that_were_cut_inside_a_super_block_are_refused(files):
    def half(leaf):  # 24 blocks are halved, and their 3 factors stay.
        return leaf if leaf.shape[-1] == 3 else leaf[..., : leaf.shape[-1] // 2]

    with pytest.raises(ValueError, match="only between whole super-blocks"):
        jq.dequantize(jax.tree.map(half, files["Q4_K"][0]))


def test_products_and_their_gradients(files):
    q, expected, _ = files["Q4_K"]
    x, sizes = inputs(3), jnp.array([1, 2])

    def loss(x, q):
        return (x @ q[0].T).sum()

    @jax.jit
    def run(x, q):
        rounded = jq.quantize(x, jq.Scheme("int8", (None,)))
        experts = jq.ragged_dot(x, q.transpose(0, 2, 1), sizes)
        return rounded, rounded @ q[0].T, experts, jax.grad(loss, (0, 1), allow_int=True)(x, q)

    rounded, y, experts, (dx, dq) = run(x, q)
    testing.assert_product(y, testing.oracle.values(rounded) @ expected[0].T)
    testing.assert_product(experts, np.vstack([x[:1] @ expected[0].T, x[1:] @ expected[1].T]))
    testing.assert_product(dx, np.ones((3, 22)) @ expected[0])
    steps = np.repeat(q.levels.minimum_steps[0], 32, 1)
    of_minimums = -(steps * x.sum(0)).reshape(22, 3, 256).sum(2)
    live = np.asarray(q.levels.minimum_factor[0] != 0)  # A group of zeros passes no gradient.
    testing.assert_product(dq.levels.minimum_factor[0][live], of_minimums[live])


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K"])
def test_files_keep_both_levels(files, tmp_path, kind):
    tree = {"w": files[kind][0]}
    jq.save(tmp_path / "w.safetensors", tree)
    for restored in (
        jq.load(tmp_path / "w.safetensors"),
        jq.load(tmp_path / "w.safetensors", like=jax.eval_shape(lambda: tree)),
        serialization.from_bytes(tree, serialization.to_bytes(tree)),
        pickle.loads(pickle.dumps(tree)),
    ):
        chex.assert_trees_all_equal(restored, tree)


def test_orbax_keeps_both_levels(files, tmp_path):
    tree = {kind: files[kind][0] for kind in ("Q2_K", "Q6_K")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "standard", tree)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "standard", tree), tree)
    with ocp.Checkpointer(jq.checkpoint.Handler()) as checkpointer:
        checkpointer.save(tmp_path / "own", args=jq.checkpoint.Save(tree))
        restored = checkpointer.restore(tmp_path / "own", args=jq.checkpoint.Restore())
        chex.assert_trees_all_equal(restored, tree)


def test_a_model_keeps_both_levels(files):
    q, expected, _ = files["Q4_K"]
    model = nnx.eval_shape(
        lambda: nnx.LinearGeneral((6, 128), 22, axis=(1, 2), use_bias=False, rngs=nnx.Rngs(0))
    )
    model = jq.nnx.load_weights(model, {"kernel": q[0].T.reshape(6, 128, 22)})
    assert 2 * model.kernel.nbytes == q.nbytes
    testing.assert_product(model(inputs(2).reshape(2, 6, 128)), inputs(2) @ expected[0].T)


def check_kernel(mode, x, q, expected):
    """The weight lies as a layer's does, and then as the file's does."""

    def multiply(x, q, transposed):
        return x @ transposed, jq.einsum("mk,nk->mn", x, q)

    def check(results):
        for y in results:
            testing.assert_product(y, np.float64(x) @ expected.T)

    exercise(mode, check, multiply, x, q, q.T)


@every_mode
@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    [
        ("Q2_K", 1, jnp.bfloat16),
        ("Q4_K", 5, jnp.bfloat16),
        pytest.param("Q6_K", 3, jnp.float32, marks=slow),
        pytest.param("Q2_K", 3, jnp.bfloat16, marks=slow),
        pytest.param("Q5_K", 2, jnp.float16, marks=slow),
        pytest.param("IQ4_XS", 9, jnp.bfloat16, marks=slow),
        pytest.param("Q3_K", 400, jnp.bfloat16, marks=slow),
    ],
)
def test_the_kernels(files, mode, kind, rows, dtype):
    q, expected, _ = files[kind]
    check_kernel(mode, inputs(rows, dtype), q[0].astype(dtype), expected[0])


@slow
@every_mode
@pytest.mark.parametrize("plan", [Plan(8, 16, 4, 1, 3), Plan(8, 16, 1, 4, 2, split=2)])
def test_stages_that_are_shorter_or_longer_than_a_super_block(files, monkeypatch, mode, plan):
    monkeypatch.setattr(planning, "plan", lambda problem: plan)
    q, expected, _ = files["Q4_K"]
    check_kernel(mode, inputs(2, jnp.bfloat16), q[0].astype(jnp.bfloat16), expected[0])


@slow
@every_mode
def test_experts_on_the_kernel(files, mode):
    q, expected, _ = files["Q4_K"]
    x = inputs(3)

    def check(y):
        testing.assert_product(y, np.vstack([x[:1] @ expected[0].T, x[1:] @ expected[1].T]))

    exercise(mode, check, jq.ragged_dot, x, q.transpose(0, 2, 1), jnp.array([1, 2]))


def test_a_few_tokens_need_no_float32_scales(files):
    text = lowered(jq.matmul, inputs(1, jnp.bfloat16), files["Q4_K"][0][0].T.astype(jnp.bfloat16))
    [call] = [line for line in text.splitlines() if "mosaic_gpu" in line and "custom_call" in line]
    assert "xf16>" in call and "xf32>" not in call


SHARDED = """
import sys, jax, numpy as np, jaxquant as jq
from jax.sharding import AxisType
from tests.interop.test_two_levels import load

for length in (512, 768):  # Two shards cut one of three super-blocks.
    q, expected, _ = load(sys.argv[1], "Q4_K", (8, length))
    x = np.ones((2, length), np.float32)
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))
        specs = q.partition_specs(jax.P(None, "x"), mesh)
        split = jax.device_put(q, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
        np.testing.assert_array_equal(jq.dequantize(split), expected)
        with jax.set_mesh(mesh):
            y = jax.jit(lambda q: x @ q.T)(split)
        jq.testing.assert_product(y, x @ expected.T)
"""


@slow
def test_on_two_devices(request, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SHARDED, tmp_path / "m.gguf"]
    subprocess.run(command, cwd=request.config.rootpath, env=environment, check=True)


def test_one_level_on_request_has_the_leaves_that_the_release_stored(tmp_path):
    q, expected, _ = load(tmp_path / "m.gguf", "Q4_K", (2, 256))
    plain = jq.interop.load_gguf(tmp_path / "m.gguf", two_levels=False)["w"]
    stored = jq.QTensor.from_codes(q.unpack(), q.scale, q.offset, scheme=q.scheme)
    chex.assert_trees_all_equal(plain, stored)
    np.testing.assert_allclose(jq.dequantize(plain), expected, atol=1e-6 * np.abs(expected).max())
