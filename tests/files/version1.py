"""What is in version1.safetensors. `python -m tests.files.version1 PATH` writes such a file.

The committed one is never written again: it stands for the files that users have.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxquant as jq

FILE = Path(__file__).with_suffix(".safetensors")
TOKENS = np.array([[1, 5, 7]])
X = np.cos(np.arange(64, dtype=np.float32)).reshape(2, 32)
STATIC = jq.Recipe.named("w8a8", static=True)
PLAIN = {"step": 12, "name": "été", "limit": float("inf"), "nothing": None}


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(8, 32, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(32, 32, use_bias=False, rngs=rngs)])
        self.mix = nnx.Param(jnp.asarray(np.sin(np.arange(1024.0)).reshape(32, 32)))
        self.fake = jq.nnx.FakeQuantize("int16")
        self.head = nnx.Embed(8, 32, rngs=rngs)
        self.head.embedding = self.embed.embedding

    def __call__(self, tokens):
        return self.head.attend(self.fake(self.layers[0](self.embed(tokens) @ self.mix)))


def linear():
    return nnx.Linear(32, 4, rngs=nnx.Rngs(0))


def product(params, x):
    return x @ params["w"]


def formats():
    w = np.sin(np.arange(64 * 3, dtype=np.float32) ** 2).reshape(64, 3)
    codes = np.arange(64 * 3).reshape(64, 3) * 7 % 13
    transform = jq.InputTransform(
        0, scale=1 + np.arange(64) / 64, permutation=np.arange(64) * 5 % 64, rotation=16
    )
    return {
        "int4": jq.quantize(w, jq.Scheme("int4", (32, 1), symmetric=False, scale_dtype="bfloat16")),
        "int3": jq.quantize(w[:21], jq.Scheme("int3", (8, 1), narrow=True, calibration=99.0)),
        "nf4": jq.quantize(w.reshape(2, 32, 3), jq.Scheme("nf4", (16, 1))),
        "nvfp4": jq.quantize(w, jq.Scheme("float4_e2m1fn", (16, 1), scale_dtype="float8_e4m3fn")),
        "mxfp8": jq.quantize(w.T, jq.Scheme("float8_e4m3fn", (32,), scale_dtype="float8_e8m0fnu")),
        "codebook": jq.quantize(w, jq.Scheme((-1.0, 0.1, 0.7), (None, 2))),
        "differentiable": jq.quantize(w[:4], "int8", differentiable=True),
        "transformed": jq.QTensor.from_codes(
            codes, -0.5, 2.25, scheme=jq.Scheme("uint4", (None, 1)), input_transform=transform
        ),
    }


def outputs(tree):
    fused = jq.fuse(product)
    return {
        **{name: jq.dequantize(q) for name, q in tree["formats"].items()},
        "model": tree["model"](TOKENS),
        "training": tree["training"](X),
        "served": fused(tree["served"], X),
        "prepared": fused(tree["prepared"], X),
    }


def build():
    rules = {"layers/*": STATIC, "embed/*": jq.Recipe.named("w4a16", group=16), "mix": STATIC}
    model = jq.nnx.prepare(Model(), rules, data=[TOKENS])
    model(TOKENS)
    recipe = jq.Recipe.named("w8a8", static=True, learn_scale=True)
    training = jq.nnx.prepare(linear(), recipe, data=[X])
    training.eval()
    params = {"w": jnp.asarray(X.T)}
    tree = {
        "formats": formats(),
        "model": jq.nnx.convert(model),
        "training": training,
        "served": jq.quantize_params(product, params, STATIC, data=[X]),
        "prepared": jq.prepare_params(product, params, recipe, data=[X]),
        "key": jax.random.key(7),
        "rate": jnp.asarray(0.5),
        "plain": PLAIN,
    }
    return tree | {"outputs": outputs(tree)}


def like():
    """Float and abstract."""

    def shapes(tree):
        return {name: jax.ShapeDtypeStruct(x.shape, np.float32) for name, x in tree.items()}

    saved = jq.load(FILE)
    return {
        **saved,
        **{name: shapes(saved[name]) for name in ("formats", "served", "prepared")},
        "model": nnx.eval_shape(Model),
        "training": nnx.eval_shape(linear),
    }


if __name__ == "__main__":
    jq.save(sys.argv[1], build())
