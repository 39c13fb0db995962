import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")
X = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)


def start(key, shape, dtype):
    """Small values from NumPy, which cost no compilation."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.1, shape), dtype)


def linear(cls=nnx.Linear, **options):
    return cls(64, 64, kernel_init=start, bias_init=start, rngs=nnx.Rngs(0), **options)


def adapted(base, cls=nnx.LoRA):
    starts = {"a_initializer": start, "b_initializer": start}
    return cls(64, 2, 64, base_module=base, rngs=nnx.Rngs(0), **starts)


def test_every_kind_of_adapter_is_folded_into_a_plain_float_layer():
    shared = linear()
    own = linear(nnx.LoRALinear, lora_rank=2, a_initializer=start, b_initializer=start)
    layers = shared, adapted(shared), adapted(adapted(shared)), own, adapted(None)
    model = jq.nnx.quantize_model(nnx.Sequential(*layers), "nf4")
    model.stored = (lambda layer: lambda x: layer(x))(model.layers[1])
    expected = model(X)
    merged = jq.nnx.merge_lora(model)
    assert [type(layer) for layer in merged.layers] == [nnx.Linear] * 5
    assert {type(v) for _, v in nnx.to_flat_state(nnx.state(merged))} == {nnx.Param}
    np.testing.assert_allclose(merged(X), expected, atol=1e-5)
    np.testing.assert_array_equal(merged.stored(X), merged.layers[1](X))
    np.testing.assert_array_equal(model(X), expected)
    assert len(set(map(id, leaves := jax.tree.leaves(merged)))) == len(leaves)
    assert isinstance(jq.nnx.quantize_model(merged, "nf4").layers[3].kernel, jq.nnx.Quantized)


def test_a_narrow_kernel_keeps_the_whole_update_and_its_metadata():
    base = linear(param_dtype=jnp.bfloat16, kernel_metadata={"tag": "kept"})
    model = adapted(base)
    kernel = jq.nnx.merge_lora(model).kernel
    expected = np.float32(base.kernel[...]) + np.array(model.lora_a) @ np.array(model.lora_b)
    np.testing.assert_allclose(np.float32(kernel[...]), expected, rtol=1e-5, atol=1e-6)
    assert (kernel.dtype, kernel.tag) == (jnp.float32, "kept")


class Scaled(nnx.LoRA):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Homemade(nnx.Module):
    def __init__(self):
        self.a = nnx.LoRAParam(jnp.ones(2))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: adapted(linear(), Scaled), "layers/0: its Scaled does not compute as nnx.LoRA"),
        (lambda: adapted(nnx.Sequential(linear())), "its Sequential does not compute as nnx.Lin"),
        (lambda: adapted(linear(dot_general=lambda *_, **__: 0)), "a dot_general of its own"),
        (lambda: adapted(linear(nnx.LinearGeneral, axis=0)), "on the input's last axis"),
        (Homemade, "layers/0/a is a LoRAParam outside"),
    ],
)
def test_what_cannot_be_folded_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        jq.nnx.merge_lora(nnx.Sequential(layer()))
