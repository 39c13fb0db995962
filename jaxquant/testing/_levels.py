"""The values of a tensor whose scales have two levels, as GGUF's K types define them."""

from typing import Any

import numpy as np

from jaxquant.testing._blocks import spread


def in_two_levels(q: Any, entries: np.ndarray) -> np.ndarray:
    """`scale * entry - minimum`, in the dtype of the `entries` that the codes of `q` stand for."""
    levels = q.levels

    def per_element(steps: np.ndarray, factor: np.ndarray) -> np.ndarray:
        factors = spread(np.asarray(factor, entries.dtype), steps.shape, levels.ratios)
        return spread(steps * factors, entries.shape, q.scheme.block)

    scales, minimums = np.asarray(levels.scale_steps), levels.minimum_steps
    if levels.minimum_factor is None:
        return per_element(scales, levels.scale_factor) * entries
    if minimums is None:
        minimums, scales = np.divmod(scales, 16)
    lowest = per_element(np.asarray(minimums), levels.minimum_factor)
    return per_element(scales, levels.scale_factor) * entries - lowest
