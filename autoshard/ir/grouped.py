"""Products in which each row has one of several matrices, and what the passes note on them."""

import enum
from typing import NamedTuple

from autoshard.ir.graph import Op
from autoshard.ir.operations import Intrinsic

RAGGED_DOT = "ragged_dot_general"
GROUPED_PRODUCTS = (RAGGED_DOT, Intrinsic.ROUTED_DOT)


class Grouped(enum.Enum):
    """The products of `lax.ragged_dot` and of its derivatives."""

    APPLY = enum.auto()  # n i, e i o -> n o
    APPLY_TRANSPOSED = enum.auto()  # n i, e o i -> n o
    SUM_OUTER = enum.auto()  # n i, n o -> e i o


_KINDS: dict[tuple[tuple[int, ...], ...], Grouped] = {
    ((2, 3, 1), (1, 1), (0,)): Grouped.APPLY,
    ((2, 3, 1), (1, 2), (0,)): Grouped.APPLY_TRANSPOSED,
    ((2, 2, 1), (0, 0), ()): Grouped.SUM_OUTER,
}
"""By the operands' ranks, their summed dimensions, and the second's dimension of groups."""


def grouped_kind(op: Op) -> Grouped | None:
    """None for any other operation, and for other dimension numbers."""
    if op.name not in GROUPED_PRODUCTS or op.params.get("group_offset") is not None:
        return None
    numbers = op.params["ragged_dot_dimension_numbers"]
    (lhs_summed, rhs_summed), (batch, _) = numbers.dot_dimension_numbers
    if batch or tuple(numbers.lhs_ragged_dimensions) != (0,):
        return None
    ranks = tuple(len(value.shape) for value in op.inputs)
    return _KINDS.get((ranks, (*lhs_summed, *rhs_summed), tuple(numbers.rhs_group_dimensions)))


class Arrays(NamedTuple):
    """Positions among an operation's operands followed by its result."""

    with_rows: tuple[int, int]
    matrices: int


def arrays_of(op: Op) -> Arrays:
    """Which arrays of a product that has a `grouped_kind` hold rows, and which the matrices."""
    return Arrays((0, 1), 3) if grouped_kind(op) is Grouped.SUM_OUTER else Arrays((0, 3), 1)


def count_groups(op: Op) -> int:
    """The number of matrices, of a product that has a `grouped_kind`."""
    return (*op.inputs, *op.outputs)[arrays_of(op).matrices].shape[0]
