"""Tells whether an operation treats all positions along a dimension alike."""

from autoshard.ir.graph import Op
from autoshard.ir.operations import VIEWS, Intrinsic
from autoshard.rules.elementwise import ELEMENTWISE
from autoshard.rules.gather_scatter import SCATTERS
from autoshard.rules.rule import Rule, dim_of

_REDUCING = frozenset(
    {"dot_general", "reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and", *SCATTERS}
)
"""In any order of the rows, these give the same but for rounding."""
_MAPPING = frozenset(
    {*ELEMENTWISE, *VIEWS, *_REDUCING, "gather", "dynamic_slice", "bitcast_convert_type"}
    | {Intrinsic.TAKE}
    | {"split", "concatenate", "stack", "unstack", "pad", "rev", "tile", "reduce_prod"}
    | {"top_k", "sort", "argmax", "argmin", "cumsum", "cumprod", "cummax", "cummin"}
)
"""These don't look at a position along a factor that their results keep."""


def is_row_factor(op: Op, rule: Rule, factor: int) -> bool:
    """Whether permuting the operands along `factor` permutes the results, or leaves them alone."""
    if op.name not in _MAPPING or any(op.attributes.own_rows or ()):
        return False
    arrays = zip((*op.inputs, *op.outputs), (*rule.operands, *rule.results), strict=True)
    if any(
        factor in factors and (len(factors) > 1 or length != rule.sizes[factor])
        for value, dims in arrays
        for length, factors in zip(value.shape, dims, strict=True)
    ):
        return False
    if op.name in SCATTERS and dim_of(rule.operands[2], factor) is None:
        return False  # The indices name positions along it.
    if op.name == Intrinsic.TAKE and dim_of(rule.results[0], factor) == op.params["dim"]:
        return False
    return op.name in _REDUCING or all(dim_of(dims, factor) is not None for dims in rule.results)
