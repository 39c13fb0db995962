"""Scales in two levels, as in GGUF's K types: a small integer for each block, times a float factor
that a *super-block* of several blocks shares."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._core import blocks
from jaxquant._core.types import Shape

# A block without a scale is its minimum throughout. As an offset, that needs a scale all the same,
# and gets this share of the minimum, under which float32 loses the codes.
_NO_SCALE = 2.0**-26


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Levels:
    """An element is `scale_factor * scale_steps * code - minimum_factor * minimum_steps`.

    Attributes:
        scale_steps: an int8 or uint8 for each block.
        minimum_steps: a uint8 for each block. If it is None and there is a `minimum_factor`, each
            of `scale_steps` holds a scale's step in its low four bits, and a minimum's in the rest.
        scale_factor: a float16 for each super-block.
        minimum_factor: the same, or None if the tensor is symmetric.
        ratios: the number of blocks in a super-block along each axis, aligned to the right.
    """

    scale_steps: jax.Array
    minimum_steps: jax.Array | None
    scale_factor: jax.Array
    minimum_factor: jax.Array | None
    ratios: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        # Without its leading ones, this stays true when `vmap` and `scan` add or remove axes.
        while self.ratios[:1] == (1,):
            vars(self)["ratios"] = self.ratios[1:]

    @property
    def steps(self) -> tuple[jax.Array, jax.Array | None]:
        return self.scale_steps, self.minimum_steps

    @property
    def factors(self) -> tuple[jax.Array, jax.Array | None]:
        return self.scale_factor, self.minimum_factor

    @property
    def ratio_by_axis(self) -> tuple[int, ...]:
        return (1,) * (len(self.scale_steps.shape) - len(self.ratios)) + self.ratios

    def check(self, grid: Shape) -> None:
        """Raise unless the arrays are those of `grid` blocks, in whole super-blocks."""
        ratios, shapes = self.ratio_by_axis, [array.shape for array in jax.tree.leaves(self)]
        is_whole = len(ratios) == len(grid) and all(
            n < ratio or n % ratio == 0 for n, ratio in zip(grid, ratios, strict=True)
        )
        if not is_whole or shapes != [
            *(grid for _ in jax.tree.leaves(self.steps)),
            *(blocks.grid(grid, ratios) for _ in jax.tree.leaves(self.factors)),
        ]:
            raise ValueError(
                f"This QTensor's two levels of scale have the shapes {shapes}, which do not fit "
                f"{grid} blocks in super-blocks of {ratios}. Split its leaves only between whole "
                "super-blocks, or index the QTensor itself."
            )

    def spread(self) -> "Levels":
        """The same scales and minimums, with factors of its own for each block."""
        grid = self.scale_steps.shape

        def per_block(factor: jax.Array) -> jax.Array:
            return jnp.broadcast_to(blocks.expand(factor, grid, self.ratio_by_axis), grid)

        scale, minimum = jax.tree.map(per_block, self.factors)
        return Levels(*self.steps, scale, minimum, ())

    def products(self) -> tuple[jax.Array, jax.Array | None]:
        """Each block's scale and any minimum. In float32, these products are exact."""
        scale, minimum = self.steps
        if minimum is None and self.minimum_factor is not None:
            scale, minimum = scale & 15, scale >> 4
        return jax.tree.map(
            lambda steps, factor: steps.astype(jnp.float32) * factor.astype(jnp.float32),
            (scale, minimum),
            self.spread().factors,
        )

    @jax.jit
    def in_one_level(self) -> tuple[jax.Array, jax.Array | None]:
        """Each block's float32 scale, and the offset that stands for its minimum, rounded."""
        scale, minimum = self.products()
        if minimum is None:
            return scale, None
        scale = jnp.where(scale == 0, lax.stop_gradient(jnp.abs(minimum)) * _NO_SCALE, scale)
        return scale, minimum / jnp.where(scale == 0, 1, scale)
