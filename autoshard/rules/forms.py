"""The operations that change how a dimension is held."""

import math
from collections.abc import Hashable

from autoshard.ir.graph import Op
from autoshard.ir.operations import Intrinsic
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Rule, all_but, jointly, rule_from_labels

_BLOCKS = "blocks"


@rule_for(Intrinsic.TAKE)
def _take(op: Op) -> Rule:
    """Its dimension may be split in the arrays that `in_blocks` marks, operands first.

    The partitioner then has the devices exchange what they lack. A result that stays whole is the
    sum of what each device has of it.
    """
    dim, arrays = op.params["dim"], (*op.inputs, *op.outputs)
    marked = list(zip(arrays, op.params["in_blocks"], strict=True))
    lengths = [value.shape[dim] for value, is_split in marked if is_split]
    blocks = op.params["local_blocks"] or math.gcd(*lengths)
    labels: list[list[Hashable | list[Hashable]]] = []
    for value, is_split in marked:
        labels.append([*all_but(len(value.shape), [dim])])
        if is_split:
            labels[-1][dim] = [_BLOCKS]
    return rule_from_labels(
        op,
        labels[:-1],
        labels[-1:],
        reduce=None if marked[-1][1] else {_BLOCKS: "sum"},
        lengths={_BLOCKS: blocks} if lengths else None,
        linear=jointly(op),
    )


@rule_for(Intrinsic.TURN)
def _turn(op: Op) -> Rule:
    """The axes on the operand's dimension `dim` lie on the result's `to_dim`."""
    dim, to_dim, shape = op.params["dim"], op.params["to_dim"], op.inputs[0].shape
    operand: list[Hashable | list[Hashable]] = [*all_but(len(shape), [dim, to_dim])]
    result = list(operand)
    operand[dim] = result[to_dim] = [_BLOCKS]
    blocks = math.gcd(shape[dim], shape[to_dim])
    return rule_from_labels(op, [operand], [result], lengths={_BLOCKS: blocks})
