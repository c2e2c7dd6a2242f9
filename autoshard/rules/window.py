"""Pooling and its gradients."""

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Rule, along

_EXTENTS = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")


@rule_for(
    "reduce_window",
    "reduce_window_max",
    "reduce_window_min",
    "reduce_window_sum",
    "select_and_gather_add",
    "select_and_scatter",
    "select_and_scatter_add",
)
def _pool(op: Op) -> Rule:
    extents = [op.params[name] for name in _EXTENTS if op.params.get(name)]
    pooled = [
        dim
        for dim, padding in enumerate(op.params["padding"])
        if any(padding) or any(extent[dim] != 1 for extent in extents)
    ]
    return along(op, pooled)
