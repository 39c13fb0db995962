"""What the weight-only kernels share: which products they suit, and their operands as matrices."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends import batching
from jaxquant._backends.gpu.mosaic import arithmetic, decoding
from jaxquant._backends.kernel import EXPERT_AXES, FLOAT_ACTIVATIONS, QUANTIZED, Product
from jaxquant._backends.xla import elementwise, integer_products
from jaxquant._core import codec, exact
from jaxquant._core.contraction import Side
from jaxquant._tensor.packed_rows import Rows, rows_of, run_block
from jaxquant._tensor.parts import Parts

ACTIVATIONS = (*FLOAT_ACTIVATIONS, QUANTIZED)

# A weight's rows, and a factor on all of its scales if it has one.
type Weight = tuple[Rows, jax.Array | None]
# Takes `groups_first`, the result's dtype and `interpret`, and then x and the weight as matrices.
type MatrixProduct = Callable[[bool, np.dtype, bool, jax.Array | Rows, Weight], jax.Array]


def suits(product: Product) -> bool:
    """Whether the weight is not packed along its outputs, and is best multiplied as floats.

    Two operands of 8-bit integers without groups belong on the integer tensor cores.
    """
    x, weight, axes = product.x, product.weight, product.axes
    if isinstance(x, Parts) and integer_products.applies(x, weight, axes):
        are_bytes = x.layout.format.bits == weight.layout.format.bits == 8
        if are_bytes and not integer_products.has_groups(x, weight, axes):
            return False
    return not product.is_across_rows


def why_not_along_rows(product: Product) -> str | None:
    """The reason that the weight's stored rows are not the ones that the product sums over."""
    weight, side = product.weight, product.axes.right
    if side.order != weight.order or not side.contracted:
        return (
            f"the weight is stored along axes {weight.minor}, and contracted along "
            f"{side.contracted}; give it blocks along the contracted axes alone"
        )
    return None


def multiply(of_matrices: MatrixProduct, product: Product, interpret: bool) -> jax.Array:
    """Run a product of any rank as products of matrices."""
    axes, groups_first = product.axes, decoding.groups_come_first(product.axes.right)
    one = functools.partial(of_matrices, groups_first, product.dtype, interpret)
    y = batching.over_batch(one, activations_of(product), weight_of(product.weight, axes.right))
    return axes.unflatten(y, product.x.shape, product.weight.shape)


@dataclasses.dataclass(frozen=True)
class ExpertTiles[Plan]:
    """The `TileProduct` of a kernel whose `MatrixProduct` also takes the experts and a plan."""

    of_matrices: Callable[[bool, np.dtype, bool, jax.Array, Weight, jax.Array, Plan], jax.Array]
    plan: Plan
    height: int
    dtype: np.dtype

    def __call__(
        self, tiles: jax.Array, weight: Parts, experts: jax.Array, interpret: bool
    ) -> jax.Array:
        x, stack = tiles.reshape(-1, tiles.shape[2]), weight_of(weight, EXPERT_AXES.right)
        y = self.of_matrices(True, self.dtype, interpret, x, stack, experts, self.plan)
        return y.reshape(*tiles.shape[:2], -1)


def activations_of(product: Product) -> jax.Array | Rows:
    """The activations as (batch, tokens, inputs): floats, or codes with one scale for each token.

    Codes are kept only where a result with more bits than bfloat16 shows that their sums are exact.
    """
    x, side = product.x, product.axes.left
    if not isinstance(x, Parts):
        return side.flatten(x)
    if product.dtype == jnp.bfloat16:
        return side.flatten(elementwise.dequantize(x, product.dtype))
    fmt, by_token = x.layout.format, run_block(x, side)[1] >= side.sizes(x.shape)[2]
    fit_float16 = fmt.kind != "codebook" and fmt.bits <= 8
    if by_token and fit_float16 and (x.offset is None or x.offset.dtype == fmt.code_dtype):
        return rows_of(x, side)
    return side.flatten(elementwise.dequantize(x, np.dtype(np.float32)))


def weight_of(weight: Parts, side: Side) -> Weight:
    """The weight's rows, and for each batch entry a factor on all of its scales, if it has one."""
    factor = None
    tensor_scale = weight.tensor_scale
    if tensor_scale is not None and side.sizes(tensor_scale.shape)[1:] == (1, 1):
        # A kernel applies this itself, and so reads the 8-bit scales as they are.
        batch = [n if axis in side.batch else 1 for axis, n in enumerate(weight.shape)]
        factor = side.flatten(jnp.broadcast_to(tensor_scale, batch))[:, 0]
        weight = dataclasses.replace(weight, tensor_scale=None)
    return decoding.regrouped(rows_of(weight, side)), factor


def in_16_bits(x: jax.Array | Rows) -> tuple[jax.Array, jax.Array | None]:
    """`x` as a tensor core takes it, and any float32 factors of shape (tokens, 1) that undo that.

    A float32 row is scaled to the top of float16's range. That keeps 11 bits, as the TF32 of JAX's
    default precision does, down to 2 ** -28 of the row's largest element.
    """
    if isinstance(x, Rows):
        steps = codec.decode(x.codes(), x.format).astype(jnp.float16)
        steps = steps if x.offset is None else steps - x.offset.astype(jnp.float16)
        return steps, x.scale.astype(jnp.float32)
    if x.dtype != jnp.float32:
        return x, None
    largest = jnp.max(jnp.abs(x), axis=1, keepdims=True)
    exponent = jnp.clip((exact.to_bits(largest) >> 23) - 14, 1, 253)
    up, down = arithmetic.power_and_inverse(exponent)
    return (x * down).astype(jnp.float16), up
