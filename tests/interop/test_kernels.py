"""Imported weights of 4 and 8 bits run on the kernels as they lie."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.interop.files import FIXTURES, HALVES, random_blocks, write_gguf

TOOLS = ["compressed_tensors", "bitsandbytes", "gptq", "awq"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    blocks = {kind: (kind, random_blocks(kind, (64, 256))) for kind in HALVES}
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", blocks)
    found = jq.interop.load_gguf(path, widen=True, dtype=jnp.bfloat16)
    for tool in TOOLS:
        tensors = jq.interop.load_huggingface(FIXTURES / tool, widen=True, dtype=jnp.bfloat16)
        found |= {f"{tool}/{name.removesuffix('.weight')}": q for name, q in tensors.items()}
    del found["bitsandbytes/nf4_odd"]  # No kernel takes rows of 33.
    return {name: q for name, q in found.items() if isinstance(q, jq.QTensor)}


def layer(x, q):
    return x @ q.T


def inputs(q):
    return np.random.default_rng(0).normal(size=(8, q.shape[1])).astype(jnp.bfloat16)


def test_every_weight_takes_the_kernel(weights):
    def model(weights):
        return [layer(jnp.ones((8, q.shape[1]), q.dtype), q) for q in weights.values()]

    # Tracing a kernel's body is slow, and the choice comes before that.
    with jq.implementation("pallas"):
        uses = jq.explain(model, weights)
    assert len(uses) == len(weights) > 35
    assert {(use.path, use.reason) for use in uses} == {("pallas", "weight-only kernel")}
