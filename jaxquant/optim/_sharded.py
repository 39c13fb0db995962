"""Running a step of one parameter's moments on each device's shard, on any kind of mesh."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant._backends import moments
from jaxquant._backends.moments import Place
from jaxquant._backends.xla import moments as xla
from jaxquant._core.types import PyTree, Shape
from jaxquant._ops.autodiff import varying_together
from jaxquant._ops.sharding import meshes, partitioning
from jaxquant._ops.sharding.meshes import PerShard, Sizes, Split
from jaxquant._ops.sharding.sharded_products import warn_of_gathering
from jaxquant._ops.sharding.shards import Shards
from jaxquant._tensor.layout import Layout, why_not_split
from jaxquant._tensor.parts import Parts


class Leaf(NamedTuple):
    """What a step takes and gives: float arrays and moments, all of one parameter's shape."""

    floats: tuple[PyTree, ...]  # Arrays, or their specs.
    state: tuple[Parts, ...]


# A step takes the tensor's shards, this device's part of the leaf, and replicated scalars.
type Step = Callable[[Shards, Leaf, PyTree], Leaf]


def place_of(shards: Shards) -> Place:
    """Where this device's shard lies, so that its rounding is the same on every mesh."""
    whole = Place(jnp.uint32(0), moments.strides_of(shards.shape))
    starts = [
        (lax.axis_index(names) if names else jnp.int32(0)).astype(jnp.uint32) * np.uint32(length)
        for names, length in zip(shards.split, shards.local_shape, strict=True)
    ]
    return whole._replace(origin=whole.position(starts))


def on_xla(
    rewrite: xla.Rewrite, shards: Shards, state: xla.State, x: jax.Array, place: Place
) -> xla.State:
    """Rewrite one shard's moments. A block that lies on several devices has one scale on all."""
    # A loop would make the compiler gather what it has split.
    if not shards.cut and not meshes.is_automatic(meshes.mesh_of(x)):
        return xla.in_pieces(rewrite, state, x, place)
    local = xla.blocks_of(state[0])
    own = local._replace(largest=lambda x: shards.select(shards.combine(local.largest(x), "max")))
    return xla.at_once(rewrite, state, x, place, own)


def shards_of(shape: Shape, layout: Layout, split: Split, sizes: Sizes) -> Shards:
    """Follow `split`, except along an axis that it would cut unevenly or inside packed codes."""
    kept = list(split)
    for axis, names in enumerate(split):
        if reason := why_not_split(shape, layout, axis, meshes.pieces(names, sizes)):
            warn_of_gathering(reason)
            kept[axis] = ()
    return Shards.of(shape, layout, tuple(kept), sizes)


def _refuse_gradient(*_: PyTree) -> NoReturn:
    raise TypeError(
        "A step with quantized state has no gradient, because its codes are integers. Use the "
        "float optimizer to differentiate through steps, or pass jax.lax.stop_gradient(gradients)."
    )


_refusing_gradients: jax.custom_jvp[PyTree] = jax.custom_jvp(lambda tree: tree)
_refusing_gradients.defjvp(_refuse_gradient)


def run(step: Step, description: str, leaf: Leaf, scalars: PyTree, gives: tuple[int, int]) -> Leaf:
    """Run `step` on shards. It `gives` that many float arrays and moments.

    `description` spells all that decides the step's result, besides its arguments.
    """
    leaf, scalars = _refusing_gradients((leaf, scalars))
    mesh, like = meshes.mesh_of(leaf), meshes.shapes_of(leaf)
    shape, layout = like.state[0].shape, like.state[0].layout
    scalar_specs = jax.tree.map(lambda _: PartitionSpec(), scalars)

    def per_shard(shards: Shards) -> PerShard:
        def function(leaf: Leaf, scalars: PyTree) -> Leaf:
            own = (dataclasses.replace(shards, layout=p.layout).local(p) for p in leaf.state)
            local = Leaf(leaf.floats, tuple(own))
            floats, state = step(shards, *varying_together(local, scalars))
            whole = [
                dataclasses.replace(old, packed=new.packed, scale=shards.combine(new.scale, "max"))
                for old, new in zip(leaf.state, state, strict=False)
            ]
            return Leaf(floats, tuple(whole))

        state = tuple(map(shards.specs, like.state))
        inputs = Leaf((shards.values,) * len(like.floats), state), scalar_specs
        return PerShard(function, inputs, Leaf((shards.values,) * gives[0], state[: gives[1]]))

    whole = per_shard(Shards.of(shape, layout, ((),) * len(shape), {})).function
    if mesh.explicit_axes:
        split = meshes.free_split_of(leaf.state[0], meshes.free_axes(mesh))
        return meshes.run(
            per_shard(shards_of(shape, layout, split, mesh.shape)), mesh, leaf, scalars
        )
    if not (meshes.is_automatic(mesh) and mesh.are_all_axes_auto):
        return whole(leaf, scalars)

    def plan(sizes: Sizes, inputs: PyTree, _: PyTree) -> PerShard:
        # State may be split more finely than its parameter. State that is not split at all follows
        # the float array.
        splits = [meshes.split_of(like.state[0], inputs[0].state[0])]
        splits += [meshes.as_split(spec, len(shape)) for spec in inputs[0].floats]
        return per_shard(shards_of(shape, layout, next(filter(any, splits), splits[0]), sizes))

    # Scales have labels of their own, or shards that cut blocks would not pass between the others.
    values = PartitionSpec(*(f"axis{a}" for a in range(len(shape))))
    codes: PyTree = PartitionSpec(*(values[a] for a in layout.order(len(shape))))
    scales: PyTree = PartitionSpec(
        *(n if b == 1 else f"of_{n}" for n, b in zip(values, like.state[0].block, strict=True))
    )
    state = tuple(dataclasses.replace(p, packed=codes, scale=scales) for p in like.state)
    inputs = Leaf((values,) * len(like.floats), state), scalar_specs
    labels = inputs, Leaf((values,) * gives[0], state[: gives[1]])
    return partitioning.run(partitioning.Operation(whole, plan, labels, description), leaf, scalars)
