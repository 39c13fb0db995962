"""The GPU that kernels will run on."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_H100_CORES = 132


def current() -> Any:
    device = jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def generation() -> int | None:
    """The major compute capability of an NVIDIA GPU."""
    major, dot, _ = str(getattr(current(), "compute_capability", "")).partition(".")
    return int(major) if dot else None


def is_hopper() -> bool:
    return generation() == 9


def why_not_hopper() -> str:
    return f"the kernels need a Hopper GPU (H100, H200), and the device is {current().device_kind}"


def why_not_on_mesh(*operands: Any) -> str | None:
    if any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in jax.tree.leaves(operands)):
        return "the operands are on a mesh of several devices, and the kernel runs on one"
    return None


def cores() -> int:
    """The number of multiprocessors. Without a Hopper GPU, kernels are planned for an H100."""
    return current().core_count if is_hopper() else _H100_CORES


def require_cuda(x: jax.Array) -> jax.Array:
    """`x`, in a computation that only lowers for CUDA.

    The platform is not known until then: a CPU host may export a program for a GPU, and a GPU host
    may be handed CPU arrays.
    """
    return _require_cuda.bind(x)


def _refuse(ctx: Any, x: Any) -> Sequence[Any]:
    raise ValueError(
        'implementation="pallas" needs a Hopper GPU (H100, H200), but this call runs on '
        f'{", ".join(ctx.module_context.platforms)}. Use "auto", or "interpret" to run the '
        "kernel's body there."
    )


_require_cuda = Primitive("require_cuda")
_require_cuda.def_impl(lambda x: jax.jit(require_cuda)(x))
_require_cuda.def_abstract_eval(lambda x: x)
batching.defvectorized(_require_cuda)
mlir.register_lowering(_require_cuda, _refuse)
mlir.register_lowering(_require_cuda, lambda ctx, x: [x], platform="cuda")
