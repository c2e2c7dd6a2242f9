"""Matrix products and convolutions."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, rule_from_labels

BILINEAR = ((0,), (1,))


def dot_labels(
    op: Op, numbers: Any, groups: Sequence[int] = ()
) -> tuple[list[Hashable], list[Hashable], list[Hashable], dict[Hashable, str]]:
    """Labels of both operands and the result, and the summed ones. `groups` stay whole."""
    contracting, batch = numbers
    result: list[Hashable] = [("batch", i) for i in range(len(batch[0]))]
    operands: list[list[Hashable]] = []
    for side in (0, 1):
        shared: dict[int, Hashable] = {dim: ("batch", i) for i, dim in enumerate(batch[side])}
        shared |= {dim: ("sum", i) for i, dim in enumerate(contracting[side])}
        shared |= dict.fromkeys(groups if side else ())
        dims = range(len(op.inputs[side].shape))
        operands.append([shared.get(dim, (side, dim)) for dim in dims])
        result += [(side, dim) for dim in dims if dim not in shared]
    summed: dict[Hashable, str] = {("sum", i): "sum" for i in range(len(contracting[0]))}
    return operands[0], operands[1], result, summed


@rule_for("dot_general")
def _dot(op: Op) -> Rule:
    lhs, rhs, result, summed = dot_labels(op, op.params["dimension_numbers"])
    return rule_from_labels(op, [lhs, rhs], [result], reduce=summed, linear=BILINEAR)


def _in_blocks(op: Op, numbers: Any) -> Rule:
    """A product whose operands have a scale for each block of the summed dimensions."""
    lhs, rhs, result, summed = dot_labels(op, numbers)
    lengths: dict[Hashable, int] = {}
    for labels, scales in zip((lhs, rhs), op.inputs[2:], strict=True):
        for label, blocks in zip(labels, scales.shape, strict=True):
            if label in summed:
                lengths[label] = math.gcd(lengths.get(label, blocks), blocks)
    operands = [[[label] if label in summed else label for label in side] for side in (lhs, rhs)]
    return rule_from_labels(
        op, [*operands, *operands], [result], reduce=summed, lengths=lengths, is_opaque=True
    )


@rule_for("scaled_dot")
def _scaled_dot(op: Op) -> Rule:
    return _in_blocks(op, op.params["dimension_numbers"])


@rule_for("scaled_matmul_wrapper", "scaled_matmul")
def _scaled_matmul(op: Op) -> Rule:
    return _in_blocks(op, (((2,), (2,)), ((0,), (0,))))


@rule_for("conv_general_dilated")
def _convolution(op: Op) -> Rule:
    """Splits batch and features. Gradients are convolutions too, with these roles exchanged."""
    specs = op.params["dimension_numbers"]
    counted = "batch_group_count" if op.params["batch_group_count"] > 1 else "feature_group_count"
    groups = op.params[counted]
    roles: list[tuple[Any, Any]]
    if groups == 1:
        roles = [("batch", "in"), ("out", "in"), ("batch", "out")]
    elif counted == "feature_group_count":
        roles = [("batch", ["group"]), (["group"], None), ("batch", ["group"])]
    else:
        roles = [(["group"], "in"), (["group"], "in"), (None, ["group"])]
    lhs, rhs, result = (
        [dict(zip(spec[:2], role, strict=True)).get(dim) for dim in range(len(spec))]
        for spec, role in zip(specs, roles, strict=True)
    )
    if op.attributes.in_blocks:  # Either the kernel or the result has only one.
        for labels, spec in zip((lhs, rhs, result), specs, strict=True):
            labels[spec[2]] = "block"

    def local(view: LocalView, x: Any, kernel: Any) -> Any:
        features = specs.rhs_spec[0]
        parts = view.op.inputs[1].shape[features] // kernel.shape[features]
        return view.bind(x, kernel, **{counted: groups // parts})

    return rule_from_labels(
        op,
        [lhs, rhs],
        [result],
        reduce={"in": "sum", "block": "sum"},
        lengths={"group": groups},
        linear=BILINEAR,
        local=local if groups > 1 else None,
    )
