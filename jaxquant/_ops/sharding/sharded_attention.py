"""Dividing attention among devices, by sequences and by heads."""

import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from jaxquant._backends.attention import Attention
from jaxquant._core.types import PyTree
from jaxquant._ops.sharding import meshes, partitioning
from jaxquant._ops.sharding.meshes import Names, PerShard, Sizes, Split
from jaxquant._ops.sharding.sharded_products import warn_of_gathering
from jaxquant._ops.sharding.shards import Shards, layout_of
from jaxquant._tensor.layout import why_not_split
from jaxquant._tensor.parts import Stored

type Attend = Callable[[Attention], jax.Array]


@dataclasses.dataclass(frozen=True)
class Division:
    """The mesh axes that split the sequences and the heads, and the sizes of all mesh axes."""

    batch: Names
    heads: Names
    sizes: Sizes

    def _shards(self, operand: Stored) -> Shards:
        # Every device keeps a single key head, which all heads share.
        heads = self.heads if operand.shape[2] > 1 else ()
        return Shards.of(operand.shape, layout_of(operand), (self.batch, (), heads, ()), self.sizes)

    def _map(
        self, call: Attention, tensor: Callable[[Shards, Stored], PyTree], other: meshes.Function
    ) -> Attention:
        """Apply `tensor` to the queries, keys and values, and `other` to the rest of the arrays."""
        tensors = (tensor(self._shards(own), own) for own in (call.query, call.key, call.value))
        rest = jax.tree.map(other, (call.bias, call.mask, call.query_lengths, call.key_lengths))
        return Attention(*tensors, *rest, call.scale, call.window, call.rotation)  # type: ignore[call-arg]

    def abstract(self, call: Attention) -> Attention:
        """A stand-in for one device's call that is good enough to choose a kernel by."""
        return self._map(call, Shards.abstract, lambda array: array)

    def per_shard(self, attend: Attend, call: Attention) -> PerShard:
        def spec(array: jax.Array) -> PartitionSpec:
            pairs = zip((self.batch, self.heads), array.shape, strict=False)
            split = tuple(names if length > 1 else () for names, length in pairs)
            return meshes.as_spec(split + ((),) * (array.ndim - len(split)))

        keys, values = self._shards(call.key), self._shards(call.value)

        def of_shard(own: Attention) -> jax.Array:
            key, value = keys.local(own.key), values.local(own.value)
            return attend(dataclasses.replace(own, key=key, value=value))

        inputs = self._map(call, Shards.specs, spec)
        return PerShard(of_shard, (inputs,), self._shards(call.query).values)


def divide(call: Attention, sizes: Sizes, keys: Split, queries: Split) -> Division:
    """Divide a call as its keys are split now, or else as its queries are."""
    if keys[1] or keys[3]:
        warn_of_gathering("attention is divided only by sequences and heads")

    def choose(axis: int, taken: Names) -> Names:
        cache = (call.key, call.value) if call.key.shape[axis] > 1 else ()
        for proposed in (keys[axis], queries[axis]):
            names = tuple(name for name in proposed if name not in taken)
            pieces = meshes.pieces(names, sizes)
            operands = (call.query, *cache)
            if names and not any(
                why_not_split(o.shape, layout_of(o), axis, pieces) for o in operands
            ):
                return names
        return ()

    batch = choose(0, keys[2])
    return Division(batch, choose(2, batch), sizes)


def on_explicit_axes(call: Attention) -> Division | None:
    """The call's division, if the mesh has explicit axes."""
    mesh = meshes.mesh_of(call)
    if not mesh.explicit_axes:
        return None
    splits = (meshes.free_split_of(own, meshes.free_axes(mesh)) for own in (call.key, call.query))
    return divide(call, mesh.shape, *splits)


def partitioned(attend: Attend, description: str, call: Attention) -> jax.Array:
    """`attend(call)` on an automatic mesh, where each device attends to its own shard."""
    mesh, like = meshes.mesh_of(call), meshes.shapes_of(call)

    def plan(sizes: Sizes, inputs: PyTree, output: PartitionSpec) -> PerShard:
        keys = meshes.split_of(like.key, inputs[0].key)
        queries = meshes.split_of(like.query, inputs[0].query)
        return divide(like, sizes, keys, queries).per_shard(attend, like)

    batch, _, key_heads, _ = like.key.shape
    lengths = {"batch": batch, "heads": key_heads if key_heads > 1 else like.query.shape[2]}
    sizes = {name: partitioning.finest(length, mesh) for name, length in lengths.items()}
    labels = Division(("batch",), ("heads",), sizes).per_shard(attend, like)[1:]
    return partitioning.run(partitioning.Operation(attend, plan, labels, description), call)
