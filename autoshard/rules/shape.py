"""Operations that rearrange elements without computing."""

import math
from collections.abc import Hashable
from typing import Any

from autoshard.ir.graph import Op
from autoshard.ir.placement import Shape
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, all_but, along, jointly, rule_from_labels

FIRST = ((0,),)


def _common_factors(
    before: Shape, after: Shape
) -> tuple[list[list[Hashable]], list[list[Hashable]], dict[Hashable, int]]:
    """The factors that two shapes of one size share, in row-major order.

    (6, 4) and (2, 12) share 2, 3 and 4, as ([a, b], [c]) and ([a], [b, c]). (6, 4) and (4, 6)
    share only a leading 2; factors start again where both shapes begin a new dimension.
    """
    labels: tuple[list[list[Hashable]], ...] = ([[] for _ in before], [[] for _ in after])
    lengths: dict[Hashable, int] = {}
    i = j = -1
    left = right = 1
    while 0 not in before:
        if left == 1 and i + 1 < len(before):
            i, left = i + 1, before[i + 1]
        elif right == 1 and j + 1 < len(after):
            j, right = j + 1, after[j + 1]
        elif left == right == 1:
            break
        elif (shared := math.gcd(left, right)) > 1:
            labels[0][i].append(len(lengths))
            labels[1][j].append(len(lengths))
            lengths[len(lengths)] = shared
            left, right = left // shared, right // shared
        else:
            while left != right:
                if left < right:
                    i, left = i + 1, left * before[i + 1]
                else:
                    j, right = j + 1, right * after[j + 1]
            left = right = 1
    return labels[0], labels[1], lengths


@rule_for("reshape")
def _reshape(op: Op) -> Rule:
    shape = op.inputs[0].shape
    order = list(op.params["dimensions"] or range(len(shape)))
    permuted, result, lengths = _common_factors(tuple(shape[d] for d in order), op.outputs[0].shape)
    operand = [permuted[order.index(dim)] for dim in range(len(shape))]

    def local(view: LocalView, x: Any) -> Any:
        return view.bind(x, new_sizes=view.result_shape())

    return rule_from_labels(op, [operand], [result], lengths=lengths, linear=FIRST, local=local)


@rule_for("broadcast_in_dim")
def _broadcast(op: Op) -> Rule:
    def local(view: LocalView, x: Any) -> Any:
        return view.bind(x, shape=view.result_shape())

    result = range(len(op.outputs[0].shape))
    kept = [int(dim) for dim in op.params["broadcast_dimensions"]]
    return rule_from_labels(op, [kept], [result], linear=FIRST, local=local)


@rule_for("transpose")
def _transpose(op: Op) -> Rule:
    order = op.params["permutation"]
    return rule_from_labels(op, [range(len(order))], [order], linear=FIRST)


@rule_for("squeeze")
def _squeeze(op: Op) -> Rule:
    dims = range(len(op.inputs[0].shape))
    kept = [dim for dim in dims if dim not in op.params["dimensions"]]
    return rule_from_labels(op, [dims], [kept], linear=FIRST)


@rule_for("stack", "unstack")
def _stack(op: Op) -> Rule:
    stacks = op.name == "stack"
    stacked = all_but(len((op.outputs if stacks else op.inputs)[0].shape), [op.params["axis"]])
    part = [label for label in stacked if label is not None]
    if stacks:
        return rule_from_labels(op, [part] * len(op.inputs), [stacked], linear=jointly(op))
    return rule_from_labels(op, [stacked], [part] * len(op.outputs))


@rule_for("concatenate")
def _concatenate(op: Op) -> Rule:
    return along(op, [op.params["dimension"]], linear=jointly(op))


@rule_for("split")
def _split(op: Op) -> Rule:
    return along(op, [op.params["axis"]])


@rule_for("rev")
def _reverse(op: Op) -> Rule:
    return along(op, op.params["dimensions"], linear=FIRST)


@rule_for("tile")
def _tile(op: Op) -> Rule:
    return along(op, [dim for dim, copies in enumerate(op.params["reps"]) if copies != 1])


@rule_for("pad")
def _pad(op: Op) -> Rule:
    padded = [dim for dim, amounts in enumerate(op.params["padding_config"]) if any(amounts)]
    return along(op, padded, linear=jointly(op))


def _shortened(whole: Shape, part: Shape) -> list[int]:
    return [dim for dim, length in enumerate(whole) if part[dim] != length]


@rule_for("slice")
def _slice(op: Op) -> Rule:
    cut = _shortened(op.inputs[0].shape, op.outputs[0].shape)

    def local(view: LocalView, x: Any) -> Any:
        limits = enumerate(view.op.params["limit_indices"])
        return view.bind(x, limit_indices=tuple(n if d in cut else x.shape[d] for d, n in limits))

    return along(op, cut, linear=FIRST, local=local)


@rule_for("dynamic_slice")
def _dynamic_slice(op: Op) -> Rule:
    """A start in a dimension that is taken in full is clamped to 0, on a shard too."""

    def local(view: LocalView, *args: Any) -> Any:
        return view.bind(*args, slice_sizes=view.result_shape())

    return along(op, _shortened(op.inputs[0].shape, op.outputs[0].shape), linear=FIRST, local=local)


@rule_for("dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Rule:
    return along(op, _shortened(op.inputs[0].shape, op.inputs[1].shape), linear=((0, 1),))
