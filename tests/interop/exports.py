"""What the exporters' tests share."""

import re

import jax
import numpy as np
from flax import nnx

import jaxquant as jq


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def assert_same(actual, expected):
    """The same codes, and the very same values."""
    stored = [
        (q._layout.meaning, q.packed, q.scale, q.offset, q.tensor_scale) for q in (actual, expected)
    ]
    if all(map(np.array_equal, *stored)):  # This shows both, without a compilation.
        return
    np.testing.assert_array_equal(*jax.jit(lambda *qs: [q.unpack() for q in qs])(actual, expected))
    values = jax.jit(lambda *qs: [jq.dequantize(q.astype("float32")) for q in qs])
    np.testing.assert_array_equal(*values(actual, expected))


def contents(folder):
    """Everything under `folder`, hidden or not."""
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def suggested(error):
    """The recipe that a refusal names, as a user would paste it."""
    return eval(re.search(r"jq\.Recipe\(.*?\)", str(error))[0], {"jq": jq})


def layer(inputs=128, outputs=16):
    model = nnx.eval_shape(lambda: nnx.Linear(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0)))
    return nnx.Sequential(jq.nnx.load_weights(model, {"kernel": normal((inputs, outputs))}))


def weights_under(recipe, inputs=128):
    """The weights of one quantized layer, whose inputs have some large channels."""
    data = [normal((64, inputs), 1) * np.where(np.arange(inputs) % 16, 1, 100).astype("f4")]
    reads_data = recipe.static or recipe.method in ("gptq", "awq", "auto", "smoothquant")
    model = jq.nnx.quantize_model(layer(inputs), recipe, data=data if reads_data else None)
    return jq.interop.state_dict(model)
