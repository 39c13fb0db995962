"""Putting a loaded value on the devices where its stand-in lies."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxquant._qtensor import QTensor


def place(value: Any, like: Any) -> Any:
    """`value`, an array or a QTensor, sharded as `like`, which may be real, abstract or None."""
    return jax.tree.map(_put, value, shardings(value, like))


def shardings(value: Any, like: Any) -> Any:
    """A sharding, or None for the default device, in place of each array of `value`."""
    if not isinstance(value, QTensor):
        return _sharding_of(like)
    if isinstance(like, QTensor):
        if jax.tree.structure(like) == jax.tree.structure(value):
            return jax.tree.map(_sharding_of, like)
        sharding = _sharding_of(like.packed)
        if isinstance(sharding, NamedSharding):
            names = dict(zip(like._layout.order(like.ndim), sharding.spec, strict=False))
            sharding = sharding.update(spec=PartitionSpec(*map(names.get, range(like.ndim))))
    else:
        sharding = _sharding_of(like)
    if not isinstance(sharding, NamedSharding):
        return jax.tree.map(lambda _: sharding, value)

    def of_leaf(leaf: Any, spec: PartitionSpec) -> NamedSharding:
        """Axes that the devices do not divide, such as three groups over two, stay whole."""
        names = [
            name if size % _devices(sharding, name) == 0 else None
            for name, size in zip(spec, leaf.shape, strict=False)
        ]
        return sharding.update(spec=PartitionSpec(*names))

    return jax.tree.map(of_leaf, value, value.partition_specs(sharding.spec))


def _devices(sharding: NamedSharding, name: Any) -> int:
    names = name if isinstance(name, tuple) else () if name is None else (name,)
    return math.prod(sharding.mesh.shape[axis] for axis in names)


def _sharding_of(like: Any) -> Any:
    if isinstance(like, jax.Array) and not like.committed:
        return None
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    mesh = jax.sharding.get_mesh()
    if sharding.mesh.empty or (mesh.empty and not any(sharding.spec)):
        return None
    if mesh.shape != sharding.mesh.shape:
        raise ValueError(
            f"it is sharded over {sharding.mesh}, which names no devices. Load it inside the "
            "`with jax.set_mesh(mesh):` that the model was made in."
        )
    return sharding.update(mesh=mesh)


def _put(array: Any, sharding: Any) -> Any:
    if sharding is None:
        fits = jax.dtypes.canonicalize_dtype(array.dtype, True) == array.dtype
        if isinstance(array, jax.Array) or not fits:  # JAX would cut 64 bits down to 32.
            return array
    elif isinstance(array, np.ndarray) and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    # Transfers that lag behind reading would keep all of their sources in host memory.
    return jax.block_until_ready(jax.device_put(array, sharding))
