"""Products on the XLA back end, against one device's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxquant as jq
from tests.sharding.common import (
    CHANNELS,
    GROUPS,
    MESHES,
    TOKENS,
    WAYS,
    P,
    assert_close,
    both_meshes,
    is_split,
    normal,
    output,
    put,
    run,
    slow,
)

X, W = normal(16, 256), normal(256, 128)
Q = jq.quantize(W, GROUPS)
EXPLICIT = MESHES["explicit"]


def with_gradient(multiply):
    def both(x, q):
        y, pull = jax.vjp(lambda x: multiply(x, q), x)
        return y, pull(y)[0]

    return both


@both_meshes
@pytest.mark.parametrize("way", WAYS)
def test_a_product_and_its_gradient(mesh, way):
    of_x, of_weight, of_y = WAYS[way]
    both = with_gradient(lambda x, q: jq.matmul(x, q, out_sharding=output(of_y, mesh)))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (of_y, of_x))
    found, moved = run(both, put(X, of_x, mesh), put(Q, of_weight, mesh), out_shardings=shardings)
    assert_close(found, jax.jit(with_gradient(jq.matmul))(X, Q))
    if way == "sequence":
        assert set(moved) == {("f32", X.size)}
    elif way != "fsdp":
        assert not moved
    elif mesh is EXPLICIT:  # The weight is gathered over "data" alone, and as packed codes.
        assert max(moved, key=lambda array: array[1]) == ("u8", Q.packed.size // 4)


@pytest.mark.parametrize("way", ["row", "fsdp"])
def test_an_eager_result_is_sharded_as_a_float_one(way):
    of_x, of_weight, of_y = WAYS[way]
    y = put(X, of_x, EXPLICIT) @ put(Q, of_weight, EXPLICIT)
    assert is_split(y, of_y, EXPLICIT)
    assert_close(y, X @ Q)


@both_meshes
@pytest.mark.parametrize(
    "schemes",
    [
        (TOKENS, CHANNELS),
        pytest.param((jq.Scheme("uint8", (32,)), jq.Scheme("uint8", (32, 32))), marks=slow),
        pytest.param((jq.Scheme("float8_e4m3fn"), jq.Scheme("float8_e4m3fn")), marks=slow),
    ],
    ids=["channels", "tiles", "fp8"],
)
def test_two_quantized_operands_by_row(mesh, schemes):
    def multiply(x, q):
        return jq.quantize(x, schemes[0]) @ q

    q = jq.quantize(W, schemes[1])
    y, moved = run(multiply, put(X, P(None, "model"), mesh), put(q, P("model"), mesh))
    assert_close(y, jax.jit(multiply)(X, q))
    assert not moved


@both_meshes
@pytest.mark.parametrize(
    "scheme",
    [
        jq.Scheme("uint4", (96, 1)),
        *(
            pytest.param(scheme, marks=slow)
            for scheme in (
                jq.Scheme("int3", (128, 1)),
                jq.Scheme("int8", (7, 48)),
                jq.Scheme("nf4", (512, 1)),
                jq.Scheme("float4_e2m1fn", (16, 1), scale_dtype="float8_e4m3fn"),
            )
        ),
    ],
    ids=str,
)
def test_shards_that_cut_blocks_and_the_gradient_of_scales(mesh, scheme):
    q = jq.quantize(W, scheme)
    q = dataclasses.replace(q, scale=q.scale.astype(jnp.float32))

    def both(x, q):
        y, pull = jax.vjp(lambda scale: x @ dataclasses.replace(q, scale=scale), q.scale)
        return y, pull(y)[0]

    found, moved = run(both, put(X, P(None, "model"), mesh), put(q, P("model", "data"), mesh))
    assert_close(found, jax.jit(both)(X, q))
    assert not [dtype for dtype, _ in moved if dtype in ("u8", "s8")]


def test_shards_that_cut_packed_codes_are_refused_or_gathered():
    x, q = X[:, :64], jq.quantize(W[:64], jq.Scheme("int4", (None, 1)))
    with pytest.raises(ValueError, match="16 codes each, and these codes are packed 32 at a time"):
        q.partition_specs(P("model"), EXPLICIT)
    specs = q.partition_specs(P("model"))
    placed = jax.device_put(q, jax.tree.map(lambda s: jax.NamedSharding(EXPLICIT, s), specs))
    with pytest.warns(UserWarning, match="gathered on each use"):
        assert_close(put(x, P(None, "model"), EXPLICIT) @ placed, x @ q)
    np.testing.assert_array_equal(jq.dequantize(placed), jq.dequantize(q))


@pytest.mark.parametrize(
    ("length", "scheme"),
    [
        (64, ("int4", (None,))),
        (15, ("int4", (None,))),
        (32, ("int8", (16,))),
        (10, ("int3", (None,))),
    ],
)
def test_shard_map_refuses_a_cut_block_byte_or_span(length, scheme):
    q = jq.quantize(W[:2, :length], jq.Scheme(*scheme))
    spec = P(None, "model")
    mapped = jax.shard_map(
        jq.dequantize,
        mesh=MESHES["auto"],
        in_specs=(q.partition_specs(spec, MESHES["auto"] if length == 32 else None),),
        out_specs=spec,
    )
    with pytest.raises(ValueError, match="cut inside"):
        jax.eval_shape(mapped, q)


@slow
@both_meshes
def test_an_einsum_over_sharded_experts_and_heads(mesh):
    x, q = normal(4, 8, 4, 32), jq.quantize(normal(4, 4, 32, 16), jq.Scheme("int4", (32, 1)))
    sharding = output(P(None, "data"), mesh)
    y, moved = run(
        lambda x, q: jq.einsum("ethd,ehdn->ten", x, q, out_sharding=sharding),
        put(x, P("data", None, "model"), mesh),
        put(q, P("data", "model"), mesh),
    )
    assert_close(y, jq.einsum("ethd,ehdn->ten", x, q))
    assert is_split(y, P(None, "data"), mesh)
    assert not moved


@slow
@both_meshes
def test_vmap_over_a_sharded_batch(mesh):
    x = X.reshape(4, 4, 256)
    mapped = jax.vmap(jq.matmul, (0, None))
    y, moved = run(mapped, put(x, P("data"), mesh), put(Q, P(None, "model"), mesh))
    assert_close(y, x @ Q)
    assert not moved

    def mapped(x, q):
        return jax.vmap(lambda x: with_gradient(jq.matmul)(x, q))(x)

    found, _ = run(mapped, put(X, P(("data", "model")), mesh), put(Q, P("data", "model"), mesh))
    assert_close(found, jax.jit(mapped)(X, Q))


@slow
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        *((kind, spec) for kind in MESHES for spec in (P("model"), P(None, "model"))),
        ("manual", P(None, None, "model")),
    ],
    ids=str,
)
def test_ragged_dot(kind, spec):
    q, sizes = jq.quantize(normal(4, 256, 128), GROUPS), np.array([5, 0, 3, 7])
    mesh, multiply = MESHES.get(kind, EXPLICIT), lambda x, q: jq.ragged_dot(x, q, sizes)
    expected = jax.jit(with_gradient(multiply))(X, q)
    if kind == "manual":
        specs = P(), q.partition_specs(spec)
        multiply = jax.shard_map(multiply, mesh=mesh, in_specs=specs, out_specs=P(None, "model"))
    found, moved = run(with_gradient(multiply), put(X, P(), mesh), put(q, spec, mesh))
    assert_close(found, expected)
    assert all(dtype != "u8" and size <= 4 * X.size for dtype, size in moved)


@slow
def test_a_mesh_with_both_kinds_of_axis():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Auto, AxisType.Explicit))
    args = put(X, P("data", "model"), mesh), put(Q, P("model"), mesh)
    found, moved = run(with_gradient(jq.matmul), *args)
    assert_close(found, jax.jit(with_gradient(jq.matmul))(X, Q))
    assert not moved
    with pytest.raises(ValueError, match=r"automatic axes \('data',\) beside"):
        jq.matmul(*args, implementation="pallas")


@slow
def test_a_large_weight_is_multiplied_tile_by_tile_on_each_device():
    q = jq.quantize(normal(256, 8192), GROUPS)
    args = put(X, P(), EXPLICIT), put(q, P(None, "model"), EXPLICIT)
    assert "dynamic_update_slice" in jax.jit(jq.matmul).lower(*args).as_text()
    assert_close(jq.matmul(*args), X @ q)


@slow
@both_meshes
@pytest.mark.parametrize("way", ["column", "row"])
def test_input_transforms(mesh, way):
    order = np.random.default_rng(0).permutation(256)
    transform = jq.InputTransform(0, scale=2 + X[0] ** 2, permutation=order, rotation=128)
    q = jq.QTensor.from_codes(
        Q.unpack(), Q.scale, Q.offset, scheme=GROUPS, input_transform=transform
    )
    x, placed = put(X, WAYS[way][0], mesh), put(q, WAYS[way][1], mesh)
    found, moved = run(with_gradient(jq.matmul), x, placed)
    assert_close(found, jax.jit(with_gradient(jq.matmul))(X, q))
    assert all(dtype != "u8" and size <= X.size for dtype, size in moved)
    assert_close(jq.dequantize(placed), jq.dequantize(q))


def test_a_rotation_over_several_axes_is_split_along_the_first_only():
    transform = jq.InputTransform((0, 1), rotation=8)
    codes = np.zeros((4, 8, 2), np.int8)
    q = jq.QTensor.from_codes(codes, 1.0, scheme="int8", input_transform=transform)
    assert q.partition_specs(P("model")).packed == P("model", None, None)
    with pytest.raises(ValueError, match="only the first can be split"):
        q.partition_specs(P(None, "model"))


@slow
@both_meshes
def test_codes_that_are_held_as_floats(mesh):
    def loss(w, x):
        return ((x @ jq.quantize(w, GROUPS, differentiable=True)) ** 2).sum()

    found, _ = run(jax.grad(loss), put(W, P("model"), mesh), put(X, P("data", "model"), mesh))
    assert_close(found, jax.jit(jax.grad(loss))(W, X))


@slow
@both_meshes
def test_a_convolution(mesh):
    def convolve(x, q):
        return jq.conv_general_dilated(x, q, (1,), "SAME")

    x, q = normal(4, 8, 16), jq.quantize(normal(8, 8, 3), jq.Scheme("int8", (None, None)))
    y, moved = run(convolve, put(x, P("data"), mesh), put(q, P("model"), mesh))
    assert_close(y, convolve(x, q))
    assert is_split(y, P("data", "model"), mesh)
    assert not moved
