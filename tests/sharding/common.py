"""Meshes of 8 devices, and what a compiled program moves between them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxquant as jq

MESHES = {
    kind: jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)
    for kind, axis_type in (("explicit", AxisType.Explicit), ("auto", AxisType.Auto))
}
both_meshes = pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
slow = pytest.mark.slow

P = jax.P
# The specs of x, of the weight and of their product.
WAYS = {
    "column": (P(), P(None, "model"), P(None, "model")),
    "row": (P(None, "model"), P("model", None), P()),
    "data": (P(("data", "model")), P(), P(("data", "model"))),
    "fsdp": (P("data"), P("data", "model"), P("data", "model")),
    "sequence": (P("model"), P(None, "model"), P(None, "model")),
}
GROUPS = jq.Scheme("uint4", (64, 1))
CHANNELS, TOKENS = jq.Scheme("int8", (None, 1)), jq.Scheme("int8", (None,))


def normal(*shape, dtype=jnp.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def put(value, spec, mesh):
    specs = value.partition_specs(spec, mesh) if isinstance(value, jq.QTensor) else spec
    return jax.device_put(value, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))


def output(spec, mesh):
    """An `out_sharding`, which only explicit axes take."""
    return jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None


def is_split(array, spec, mesh):
    return array.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), array.ndim)


def moved(compiled):
    """The dtype and size of every array that is gathered or exchanged. Sums are left out."""
    results = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute)", compiled.as_text()
    )
    arrays = [array for result in results for array in re.findall(r"(\w+)\[([\d,]*)\]", result)]
    return [
        (dtype, int(np.prod([int(n) for n in shape.split(",") if n]))) for dtype, shape in arrays
    ]


def run(fn, *args, **options):
    """The result of `jit(fn)`, and what it moves."""
    compiled = jax.jit(fn, **options).lower(*args).compile()
    return jax.block_until_ready(compiled(*args)), moved(compiled)


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64))
