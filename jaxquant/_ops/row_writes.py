"""The kernel's path for a write of whole rows, which is how a cache is filled."""

import functools
from collections.abc import Callable, Hashable

import jax

from jaxquant._backends.batching import unless_mapped
from jaxquant._backends.gpu import device
from jaxquant._ops import kernel_choice, siblings
from jaxquant._ops.autodiff import differentiated_as, varying_together
from jaxquant._ops.kernel_choice import Implementation
from jaxquant._ops.sharding import meshes
from jaxquant._tensor.parts import Parts
from jaxquant._tensor.regions import RowWrite

type _Settings = tuple[Implementation, Callable[[RowWrite], Parts]]


def write(on_xla: Callable[[RowWrite], Parts], rows: RowWrite) -> Parts:
    """`on_xla(rows)`, in one launch where the kernel applies. Elsewhere nothing is refused."""
    wanted, mesh = kernel_choice.resolve(None), meshes.mesh_of(rows)
    is_divided = mesh.explicit_axes or meshes.is_automatic(mesh)
    if wanted == "xla" or is_divided or (wanted == "auto" and not device.has_kernels()):
        return on_xla(rows)
    from jaxquant._backends import registry  # It imports Pallas, which is slow.

    if not registry.takes_rows(rows, wanted):
        return on_xla(rows)
    settings: Hashable = wanted, on_xla
    [rows] = varying_together(rows)
    if siblings.is_offering():
        return siblings.run(_alone, _together, settings, settings, rows)
    return _alone(settings, rows)


@functools.partial(jax.jit, static_argnums=0)
def _alone(settings: _Settings, rows: RowWrite) -> Parts:
    on_xla = settings[1]
    fast = unless_mapped(lambda rows: _together((settings,), [rows])[0], on_xla)
    return differentiated_as(on_xla, fast, rows)


def _together(settings: tuple[_Settings, ...], writes: list[RowWrite]) -> list[Parts]:
    from jaxquant._backends import registry

    path, on_xla = settings[0]
    return kernel_choice.run(path, lambda each: [*map(on_xla, each)], registry.write_rows, writes)
