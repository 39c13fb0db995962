import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

X = jnp.asarray(np.linspace(-3, 3, 256, dtype=np.float32).reshape(4, 64))

ON_TWO_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, jaxquant as jq
from jax import P
from jax.sharding import AxisType

auto, explicit = (jax.make_mesh((2,), ("d",), (t,)) for t in (AxisType.Auto, AxisType.Explicit))
x = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
q = jq.quantize(x.T, jq.Scheme("int8", (32, 1)))

def same_gradient(f, specs, *args):
    total = jax.shard_map(
        lambda *a: jax.lax.psum(f(*a).sum(), "d"), mesh=auto, in_specs=specs, out_specs=P()
    )
    found, expected = (jax.jit(jax.grad(g))(*args) for g in (total, lambda *a: f(*a).sum()))
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)

same_gradient(lambda s, x: jq.fake_quantize(x, "int4", scale=s), (P(), P("d")), 0.3, x)
same_gradient(lambda x, q: x @ q, (P(), q.partition_specs(P(None, "d"))), x, q)

def integers(x):
    return jq.quantize(x, jq.Scheme("int8", (None,))) @ q

def large(x):
    return x @ jq.quantize(jnp.ones((64, 8192)), jq.Scheme("int8", (None, 1)))

for f in (integers, large):
    jax.jit(jax.shard_map(f, mesh=auto, in_specs=P("d"), out_specs=P("d"))).lower(x)
    with jax.set_mesh(explicit):
        jax.jit(f).lower(jax.device_put(x, P("d")))
"""


@pytest.mark.slow
def test_gradients_and_products_on_a_mesh():
    flags = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=os.environ | flags, check=True)


def test_a_symbolic_batch_exports():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), jnp.float32)
    scheme = jq.Scheme("int8", (None,))
    jax.export.export(jax.jit(lambda x: jq.fake_quantize(x, scheme)))(like)
    jax.export.export(jax.jit(lambda x: jq.dequantize(jq.quantize(x, scheme))))(like)


def test_a_scale_for_each_element_has_no_kernel():
    with pytest.raises(ValueError, match="each element has a scale of its own"):
        jq.fake_quantize(X, jq.Scheme("int8", (1,)), implementation="pallas")


@pytest.mark.parametrize("held", [False, True])
def test_second_order_gradients_lower_with_the_kernels(held):
    def loss(x):
        options = {"scale": 0.3, "implementation": "pallas"}
        if held:
            q = jq.quantize(x, "int4", differentiable=True, **options)
            return (jq.dequantize(q, implementation="pallas") ** 2).sum()
        return (jq.fake_quantize(x, "int4", **options) ** 2).sum()

    traced = jax.jit(jax.grad(lambda x: jax.grad(loss)(x).sum())).trace(X)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_key_must_be_one_key():
    for key in (0, np.int32(0), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match="one PRNG key"):
            jq.fake_quantize(X, "int4", key=key)
    jax.eval_shape(lambda key: jq.fake_quantize(X, "int4", key=key), jax.random.PRNGKey(0))
