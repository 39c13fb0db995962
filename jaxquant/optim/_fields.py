"""What the fields of Optax's own states hold, which decides how `quantize_state` rounds them.

An entry names a field, a class of state, or both as "Class.field".
"""

from collections.abc import Collection

import jax

from jaxquant._core.types import PyTree

# These are never negative.
MAGNITUDES = (
    *("nu", "nu_max", "sum_of_squares", "e_g", "e_x", "exp_avg_sq", "grad_sum_sq"),
    *("FactoredState", "ScaleByAdanState.n", "ScaleBySimplifiedAdEMAMixState.n"),
)
# No update is divided by these, so a small value may round to zero.
MEANS = (
    *("mu", "trace", "ema", "exp_avg", "m", "m1", "m2", "grad_sum", "acc_grads"),
    *("ScaleByAdanState.v", "ScaleByAdanState.g", "previous_gradient", "prev_updates"),
)
# These are subtracted from nearly equal values, such as the weights, which rounding would ruin.
EXACT = (
    *("ScaleByRStdDevState", "ScaleByRStdDevWithCountState", "ScaleByLBFGSState"),
    *("ScaleByBacktrackingLinesearchState", "ScaleByZoomLinesearchState"),
    *("init_params", "init_particles", "params0", "x0"),
)


def paths_in(state: PyTree, entries: Collection[str]) -> list[jax.tree_util.KeyPath]:
    """The paths of the fields within `state` that `entries` name."""

    def named_fields(node: object) -> list[str]:
        if type(node).__module__.partition(".")[0] != "optax":
            return []
        kind, fields = type(node).__name__, getattr(node, "_fields", ())
        return [name for name in fields if {kind, name, f"{kind}.{name}"} & {*entries}]

    return [
        (*path, jax.tree_util.GetAttrKey(name))
        for path, node in jax.tree.leaves_with_path(state, lambda node: bool(named_fields(node)))
        for name in named_fields(node)
    ]


def lies_in(path: jax.tree_util.KeyPath, fields: Collection[jax.tree_util.KeyPath]) -> bool:
    return any(path[: len(field)] == field for field in fields)
