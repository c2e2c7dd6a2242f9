"""Where one more mesh axis could go at a node, as tables that propagation looks up."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoshard.ir.placement import AxisSizes, Constraint
from autoshard.passes.analysis.flow import constrained_dims
from autoshard.rules.rule import Dims, Rule, Split


@dataclass(frozen=True, slots=True)
class Options:
    """What one axis can do at a node, given the axes that it has already.

    Attributes:
        fixed: The factor that an annotation gave the axis.
        splits: For each factor that can take the axis, the node's split if it does.
        operand_factors: For each operand and dimension, the factor that would take the axis.
        operand_dims: For each factor in `splits`, its dimension in each operand.
    """

    fixed: int | None
    splits: dict[int, Split]
    operand_factors: list[list[int | None]]
    result_factors: list[list[int | None]]
    operand_dims: dict[int, list[int | None]]
    result_dims: dict[int, list[int | None]]


def find_options(
    rule: Rule,
    split: Split,
    constraint: Constraint | None,
    axis: str,
    order: Sequence[str],
    sizes: AxisSizes,
    first_open: int,
) -> Options:
    """The factors before `first_open` take no further axis."""
    fixed = next((factor for factor, axes in enumerate(split) if axis in axes), None)
    splits = {}
    if fixed is not None:
        splits[fixed] = split
    else:
        for factor, axes in enumerate(split[first_open:], first_open):
            if constraint and not constraint.allows(axis, constrained_dims(rule).index((factor,))):
                continue
            position = sum(order.index(other) < order.index(axis) for other in axes)
            tried = (
                *split[:factor],
                (*axes[:position], axis, *axes[position:]),
                *split[factor + 1 :],
            )
            if rule.fits(tried, sizes):
                splits[factor] = tried

    def factors_of(side: Sequence[Dims]) -> list[list[int | None]]:
        return [
            [next((f for f in factors if f in splits), None) for factors in dims] for dims in side
        ]

    def dims_of(side: Sequence[Dims]) -> dict[int, list[int | None]]:
        return {
            factor: [
                next((d for d, factors in enumerate(dims) if factor in factors), None)
                for dims in side
            ]
            for factor in splits
        }

    return Options(
        fixed,
        splits,
        factors_of(rule.operands),
        factors_of(rule.results),
        dims_of(rule.operands),
        dims_of(rule.results),
    )
