"""Reduces each unit's gradients together, as soon as the last of them is complete.

The partitioner leaves each reduction just before its first use, in the update. The gathers of new
parameters at stages 1 and 2 are grouped in the same way.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value, in_running_order, substitute
from autoshard.ir.origin import Phase
from autoshard.passes.fsdp.buckets import Bucketing, Member
from autoshard.passes.fsdp.storage import Sharding
from autoshard.passes.reasons import Change

_REASONS = {
    Move.REDUCE_SCATTER: "FSDP sums and shards the gradients of",
    Move.ALL_REDUCE: "FSDP sums replicas' gradients of",
    Move.ALL_GATHER: "FSDP gathers the update of",
}


def _in_time(members: Sequence[tuple[int, int, Op]]) -> Iterator[tuple[int, list[Op]]]:
    """Groups (ready, due, collective) so that each group is ready before any member is due."""
    group: list[Op] = []
    last, first_due = 0, math.inf
    for ready, due, op in sorted(members, key=lambda member: member[0]):
        if ready >= first_due:
            yield last, group
            group, first_due = [], math.inf
        group.append(op)
        last, first_due = ready, min(first_due, due)
    yield last, group


def _due_positions(graph: Graph, kind: Move, made_at: Mapping[Value, int]) -> dict[Value, int]:
    """When each value is first needed. Small steps of the backward pass, like the transpose of a
    gradient, can wait for their operands and so do not count.
    """
    due: dict[Value, int] = defaultdict(lambda: len(graph.ops))
    for position, op in reversed(list(enumerate(graph.ops))):
        is_small = not (op.regions or op.effectful or op.name in PRODUCTS)
        if op.name == kind:  # It may move up to its operand.
            needed = made_at.get(op.inputs[0], -1)
        elif is_small and op.origin.phase is Phase.BACKWARD:
            needed = min(due[value] for value in op.outputs)
        else:
            needed = position
        for value in op.inputs:
            due[value] = min(due[value], needed)
    return due


def _regroup(
    graph: Graph, kind: Move, sharding: Sharding, bucketing: Bucketing, axes: set[str]
) -> Graph:
    def unit_of(op: Op) -> str | None:
        if (
            op.name != kind
            or not isinstance(op.facts, Change)
            or op.facts.value in sharding.weights
        ):
            return None
        owner = sharding.updates.get(op.facts.value)
        is_ours = op.params.get("reduction", "sum") == "sum" and axes.intersection(
            op.params["axes"]
        )
        return owner.unit if owner and is_ours else None

    made_at = {value: position for position, op in enumerate(graph.ops) for value in op.outputs}
    due, by_unit = _due_positions(graph, kind, made_at), defaultdict(list)
    for op in graph.ops:
        if unit := unit_of(op):
            by_unit[unit].append((made_at.get(op.inputs[0], -1), due[op.outputs[0]], op))
    after = defaultdict(list)
    for unit, members in by_unit.items():
        for ready, group in _in_time(members):
            after[ready].append((unit, group))
    moved = {op for members in by_unit.values() for _, _, op in members}
    ops: list[Op] = []
    renamed: dict[Value, Value] = {}
    for position in range(-1, len(graph.ops)):
        if position >= 0 and graph.ops[position] not in moved:
            ops.append(graph.ops[position])
        for unit, group in after.get(position, ()):
            bucket = [Member(op, op.inputs[0], trainable=True) for op in group]
            written, results = bucketing.write(bucket, unit, _REASONS[kind])
            ops += written
            renamed.update(zip((op.outputs[0] for op in group), results, strict=True))
    return in_running_order(substitute(Graph(graph.inputs, tuple(ops), graph.outputs), renamed))


def reduce_early(
    graph: Graph, sharding: Sharding, bucketing: Bucketing, batch_axes: Sequence[str]
) -> Graph:
    """Rewrites one graph, and not its regions."""
    for kind in _REASONS:
        graph = _regroup(graph, kind, sharding, bucketing, set(batch_axes))
    return graph
