"""Giving a loaded value the dtype of its stand-in, and the devices where that lies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jaxquant._core import checks
from jaxquant._core.types import PyTree
from jaxquant._ops.qtensor import QTensor
from jaxquant._pytree.weight_states import Weight, main_part


def cast(array: Any, dtype: DTypeLike) -> Any:
    """`array` in `dtype`, unless a value would become infinite or wrap round."""
    dtype, advice = jnp.dtype(dtype), "Load it into a dtype of a wider range"
    if all(jnp.issubdtype(d, jnp.floating) for d in (array.dtype, dtype)):
        if jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp:

            def stays_finite(values: np.ndarray) -> np.ndarray:
                return np.isfinite(values.astype(dtype)) | ~np.isfinite(values)

            checks.require("it", array, stays_finite, f"{dtype} cannot. {advice}")
    elif array.dtype.kind in "iu" and not np.can_cast(array.dtype, dtype):
        checks.require("it", array, lambda v: v.astype(dtype) == v, f"{dtype} cannot. {advice}")
    return array if array.dtype == dtype else array.astype(dtype)


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """A context without `jax.set_mesh`, under which each result gets a copy on every device."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


@contextlib.contextmanager
def beside(value: PyTree) -> Iterator[PyTree]:
    """Yield `value`, in a context where work on it stays on its one device until it is placed."""
    main, *others = leaves = jax.tree.leaves(value)
    if not all(map(checks.is_concrete, leaves)) or _is_on_several(main):
        yield value
        return
    # Under a mesh, `.T` leaves codes where they are, and copies their scales to every device.
    others = [np.asarray(leaf) if _is_on_several(leaf) else leaf for leaf in others]
    own = jax.default_device(*main.devices()) if isinstance(main, jax.Array) else None
    with without_mesh(), own or contextlib.nullcontext():
        yield jax.tree.unflatten(jax.tree.structure(value), [main, *others])


def _is_on_several(array: object) -> bool:
    return isinstance(array, jax.Array) and len(array.devices()) > 1


def place(value: PyTree, like: PyTree) -> PyTree:
    """`value`, an array or a weight, sharded as `like`, which may be real, abstract or None."""
    leaves, structure = jax.tree.flatten(value)
    return jax.tree.unflatten(structure, map(put, leaves, shardings(value, like)))


def shardings(value: PyTree, like: PyTree) -> list[Sharding | None]:
    """For each array of `value` a sharding, or None for the default device."""
    if same_structure(like, value):
        return [_sharding_of(leaf) for leaf in jax.tree.leaves(like)]
    sharding = _logical_sharding(main_part(like))
    leaves, main = jax.tree.leaves(value), main_part(value)
    if not isinstance(sharding, NamedSharding):
        return [sharding] * len(leaves)
    specs = [sharding.spec]
    if isinstance(main, QTensor):
        specs = jax.tree.leaves(main.partition_specs(sharding.spec, sharding.mesh))
    specs += [PartitionSpec()] * (len(leaves) - len(specs))  # Ranges are replicated.
    return [sharding.update(spec=spec) for spec in specs]


def same_structure(a: PyTree, b: PyTree) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def outline(weight: Weight | jax.Array) -> jax.ShapeDtypeStruct:
    """An abstract float array with the shape, dtype and sharding of `weight`."""
    sharding = _logical_sharding(main_part(weight))
    return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding)


def _logical_sharding(like: PyTree) -> Sharding | None:
    if not isinstance(like, QTensor):
        return _sharding_of(like)
    sharding = _sharding_of(like.packed)
    if not isinstance(sharding, NamedSharding):
        return sharding
    names = dict(zip(like._layout.order(like.ndim), sharding.spec, strict=False))
    return sharding.update(spec=PartitionSpec(*map(names.get, range(like.ndim))))


def _sharding_of(like: PyTree) -> Sharding | None:
    if isinstance(like, jax.core.Tracer) or (isinstance(like, jax.Array) and not like.committed):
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


def _waits_on_host(array: object) -> bool:
    """Whether each use of `array` would first copy it from host memory to an accelerator."""
    if not isinstance(array, jax.Array) or not checks.is_concrete(array) or array.committed:
        return False
    return jax.default_backend() != "cpu" and all(d.platform == "cpu" for d in array.devices())


def put(array: Any, sharding: Sharding | None) -> Any:
    if sharding is None:
        array = np.asarray(array) if _waits_on_host(array) else array
        fits = jax.dtypes.canonicalize_dtype(array.dtype, True) == array.dtype
        if isinstance(array, jax.Array) or not fits:  # JAX would cut 64 bits down to 32.
            return array
    elif isinstance(array, np.ndarray) and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    # Transfers that lag behind reading would keep all of their sources in host memory.
    return jax.block_until_ready(jax.device_put(array, sharding))
