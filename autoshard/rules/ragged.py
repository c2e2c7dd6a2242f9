"""Products whose rows come in groups of unequal size, each with a matrix of its own."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from autoshard.ir.graph import Op
from autoshard.ir.grouped import RAGGED_DOT, Grouped, arrays_of, grouped_kind
from autoshard.ir.operations import Intrinsic
from autoshard.rules.contraction import dot_labels
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, major_factor, rule_from_labels

_GROUP = "group"


def _own_groups(counts: Any, first: Any, count: int) -> tuple[Any, Any]:
    """The sizes of `count` groups from `first` on, and the row that they begin at."""
    start = jnp.where(jnp.arange(len(counts)) < first, counts, 0).sum(dtype=jnp.int32)
    return lax.dynamic_slice_in_dim(counts, first, count), start


@rule_for(Intrinsic.ROUTED_DOT)
def _routed_dot(op: Op) -> Rule:
    """When the groups are split, a device takes the rows of other groups for zeros.

    The partitioner has a case for an axis that splits both: it sends the rows to their groups.
    """
    kind = grouped_kind(op)
    matrices = [_GROUP, "out", "in"] if kind is Grouped.APPLY_TRANSPOSED else [_GROUP, "in", "out"]
    if kind is Grouped.SUM_OUTER:
        second, result, summed = ["rows", "out"], matrices, ["rows"]
    else:
        second, result, summed = matrices, ["rows", "out"], ["in", _GROUP]
    operands = [["rows", "in"], second, ["rows"]]
    return rule_from_labels(op, operands, [result], reduce=dict.fromkeys(summed, "sum"))


def routed_factors(op: Op, rule: Rule) -> tuple[int | None, int | None]:
    """The factors of a routed product's rows and of its groups."""
    matrices = (*rule.operands, *rule.results)[arrays_of(op).matrices]
    return major_factor(rule.operands[2], 0), major_factor(matrices, 0)


@rule_for(RAGGED_DOT)
def _ragged_dot(op: Op) -> Rule:
    """When the ragged dimension is split, each device clips the groups to its own rows.

    When the groups are split, it computes the rows of its own and leaves the others zero.
    """
    numbers = op.params["ragged_dot_dimension_numbers"]
    (ragged,), grouped = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    (contracting, rhs_contracting), (batch, _) = numbers.dot_dimension_numbers
    lhs, rhs, result, summed = dot_labels(op, numbers.dot_dimension_numbers, grouped)
    *leading, _ = op.inputs[2].shape
    group = None if leading else _GROUP
    if ragged in contracting:
        result = [group, *result]
    elif grouped and group:
        rhs[grouped[0]], summed[group] = group, "sum"
    free = [dim for dim in range(len(lhs)) if dim not in (*batch, *contracting)]
    outer = (
        batch if ragged in batch else [*batch, *(contracting if ragged in contracting else free)]
    )
    group_sizes = [*(lhs[dim] for dim in outer[: len(leading)]), None]

    def local(view: LocalView, x: Any, y: Any, counts: Any) -> Any:
        if view.operands[0].dims[ragged]:
            ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32) - view.operand_offset(0, ragged)
            ends = jnp.clip(ends, 0, x.shape[ragged])
            counts = jnp.diff(ends, axis=-1, prepend=0).astype(counts.dtype)
        if ragged in contracting and view.results[0].dims[0]:
            counts, start = _own_groups(counts, view.result_offset(0), view.result_shape()[0])
            y = jnp.roll(y, -start, rhs_contracting[contracting.index(ragged)])
            return view.bind(jnp.roll(x, -start, ragged), y, counts)
        if grouped and view.operands[1].dims[grouped[0]]:
            first, rows = view.operand_offset(1, grouped[0]), result.index(lhs[ragged])
            counts, start = _own_groups(counts, first, y.shape[grouped[0]])
            out = view.bind(jnp.roll(x, -start, ragged), y, counts)
            is_own = lax.broadcasted_iota(jnp.int32, out.shape, rows) < counts.sum(dtype=jnp.int32)
            return jnp.roll(jnp.where(is_own, out, 0), start, rows)
        return view.bind(x, y, counts)

    return rule_from_labels(op, [lhs, rhs, group_sizes], [result], reduce=summed, local=local)
