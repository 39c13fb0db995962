"""One of the processes of `test_two_processes_with_two_devices_each`."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxquant as jq

folder, address, index = sys.argv[1], f"localhost:{sys.argv[2]}", int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)


def make(spec=None):
    metadata = {"out_sharding": spec} if spec else {}
    return nnx.Linear(128, 8, kernel_metadata=metadata, rngs=nnx.Rngs(0))


def check(model, packed, scale):
    q = model.kernel[...]
    assert (q.packed.sharding.spec, q.scale.sharding.spec) == (packed, scale)
    assert q.packed.sharding.mesh == jax.sharding.get_mesh()
    for array, whole in zip(jax.tree.leaves(q), expected, strict=True):
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


small = jq.nnx.quantize_model(make(), jq.Recipe.named("w4a16", group=64))
expected = jax.device_get(jax.tree.leaves(small.kernel[...]))
weights = jax.device_get({"kernel": small.kernel[...], "bias": small.bias[...]})
path = f"{folder}/{index}.safetensors"
jq.save(path, small)

with jax.set_mesh(jax.make_mesh((2,), ("a",), devices=jax.local_devices())):
    model = jq.load(path, nnx.eval_shape(lambda: make(("a", None))))
    check(model, jax.P(None, "a"), jax.P("a", None))
    jq.save(path, model)

for kind in (AxisType.Auto, AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
        like = nnx.eval_shape(lambda: make(("a", "b")))
        model = jq.load(path, like)
        check(model, jax.P("b", "a"), jax.P("a", "b"))
        check(jq.load(path, model), jax.P("b", "a"), jax.P("a", "b"))
        check(jq.nnx.load_weights(like, weights), jax.P("b", "a"), jax.P("a", "b"))
        with pytest.raises(ValueError, match=r"kernel: .*jq\.checkpoint\.Save"):
            jq.save(path, model)

        with ocp.CheckpointManager(f"{folder}/{kind.name}") as manager:
            manager.save(0, args=jq.checkpoint.Save(model))
            manager.wait_until_finished()
            # Four shards cut the two groups, whose scales therefore stay whole.
            other = nnx.eval_shape(lambda: make((("a", "b"), None)))
            restored = manager.restore(0, args=jq.checkpoint.Restore(other))
            check(restored, jax.P(None, ("a", "b")), jax.P(None, None))
            kernel = manager.restore(0, args=jq.checkpoint.Restore())["kernel"]
            assert kernel.packed.sharding.spec == jax.P("b", "a")
