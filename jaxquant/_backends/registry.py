"""Every kernel, in the order in which they are tried. A new kernel is one more line here."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.attention import Attention, AttentionKernel
from jaxquant._backends.gpu import device
from jaxquant._backends.gpu.elementwise import operations as elementwise
from jaxquant._backends.gpu.portable import entry as portable
from jaxquant._backends.gpu.portable import integer_product, row_writing, siblings
from jaxquant._backends.gpu.portable.attention import entry as attention
from jaxquant._backends.gpu.sm90.eight_bit import entry as eight_bit
from jaxquant._backends.gpu.sm90.eight_bit import narrow_weights
from jaxquant._backends.gpu.sm90.transposed import entry as transposed
from jaxquant._backends.gpu.sm90.weight_only import entry as weight_only
from jaxquant._backends.gpu.sm90.weight_only import ragged
from jaxquant._backends.kernel import (
    QUANTIZED,
    Absence,
    Kernel,
    MatrixKernel,
    Product,
    ProductKernel,
    RaggedKernel,
)
from jaxquant._tensor.parts import Parts
from jaxquant._tensor.regions import RowWrite

PRODUCTS: tuple[ProductKernel, ...] = (
    integer_product.KERNEL,
    narrow_weights.KERNEL,
    eight_bit.KERNEL,
    weight_only.KERNEL,
    transposed.KERNEL,
    portable.KERNEL,
    portable.TRANSPOSED_KERNEL,
)
RAGGED: tuple[RaggedKernel, ...] = (ragged.KERNEL, portable.RAGGED_KERNEL)
ROUNDING: Kernel = elementwise.KERNEL
ATTENTION: AttentionKernel = attention.KERNEL
WRITING: Kernel = row_writing.KERNEL
write_rows = row_writing.write
multiply_siblings = siblings.multiply


def find[K: MatrixKernel](
    kernels: Sequence[K], product: Product, precision: lax.PrecisionLike, wanted: str
) -> K | str:
    """The first of `kernels` that takes `product`, or the reason that none does.

    `wanted` is the user's `implementation`. Without a GPU, the answer is that for an H100.
    """
    x, weight, card = product.x, product.weight, device.target()
    if np.float64 in (product.dtype, *(leaf.dtype for leaf in jax.tree.leaves((x, weight)))):
        return "the kernels have no float64"
    if not all(isinstance(size, int) for size in x.shape):
        return "the kernels need concrete sizes"
    of_rules = of_format = absence = None
    for kernel in kernels:
        if not kernel.suits(product):
            continue
        if reason := kernel.why_not_on(card, wanted):
            absence = absence or Absence(reason)
        elif reason := kernel.why_not_format(weight.layout.format):
            of_format = reason
        elif reason := _why_not(kernel, product, precision):
            of_rules = reason
        else:
            return kernel
    # The kernel that came closest gives the reason. Of equals that is the last, which takes most.
    return of_rules or of_format or absence or "no kernel is meant for a product of this kind"


def kind_of_siblings(product: Product, precision: lax.PrecisionLike, wanted: str) -> Hashable:
    """What `multiply_siblings` needs its products to have in common, or None if it refuses this."""
    kernel = portable.KERNEL
    refusal = kernel.why_not_on(device.target(), wanted) or _why_not(kernel, product, precision)
    if refusal or kernel.why_not_format(product.weight.layout.format):
        return None
    alone = find(PRODUCTS, product, precision, wanted)
    return siblings.kind_of(product, has_faster=not (isinstance(alone, str) or alone.is_portable))


def why_not_attention(call: Attention, wanted: str) -> str | None:
    """The reason that `ATTENTION` does not take `call`, or None if it does."""
    leaves = jax.tree.leaves(call)
    if np.float64 in (leaf.dtype for leaf in leaves):
        return "the kernels have no float64"
    if not all(isinstance(size, int) and size for leaf in leaves for size in leaf.shape):
        return Absence("the kernels need concrete sizes that are not zero")
    if reason := ATTENTION.why_not_on(device.target(), wanted):
        return Absence(reason)
    if call.query.dtype.name not in ATTENTION.activations:
        return f"the {ATTENTION.name} takes queries of {', '.join(ATTENTION.activations)}"
    return ATTENTION.why_not(call)


def attend(interpret: bool, call: Attention) -> jax.Array:
    return ATTENTION.attend(call, interpret)


def takes_rows(rows: RowWrite, wanted: str) -> bool:
    """Whether `write_rows` takes this write."""
    return not WRITING.why_not_on(device.target(), wanted) and row_writing.takes(rows)


def _why_not(kernel: MatrixKernel, product: Product, precision: lax.PrecisionLike) -> str | None:
    x = product.x
    name = x.layout.format.name if isinstance(x, Parts) else x.dtype.name
    takes_any = isinstance(x, Parts) and QUANTIZED in kernel.activations
    if name not in kernel.activations and not takes_any:
        return f"the {kernel.name} takes activations of {', '.join(kernel.activations)}, not {name}"
    if reason := kernel.why_not(product):
        return reason
    if (takes_any or getattr(x, "dtype", None) == jnp.float32) and _is_raised(precision):
        return "the precision asks for more of float32's bits than the tensor core's 11"
    return None


def _is_raised(precision: lax.PrecisionLike) -> bool:
    """Whether `precision`, or JAX's default if that is None, asks for more than TF32."""
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    ordinary = (None, "default", "fastest", "bfloat16", "high", "tensorfloat32")
    each = precision if isinstance(precision, tuple | list) else (precision,)
    return any((p and str(getattr(p, "name", p)).lower()) not in ordinary for p in each)
