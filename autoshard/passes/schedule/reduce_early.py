"""Reduces each unit's gradients together, as soon as the last of them is complete.

The partitioner leaves each reduction just before its first use, in the update. The gathers of new
parameters at stages 1 and 2 are grouped in the same way.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Cargo, Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.ir.rewriting import in_running_order, substitute
from autoshard.passes.compilation import Compilation
from autoshard.passes.schedule.buckets import Bucketing, Member
from autoshard.passes.schedule.programs import rewrite_programs
from autoshard.passes.sharding.fsdp.state import ShardedState

_CARGOES = {
    Move.REDUCE_SCATTER: Cargo.GRADIENTS,
    Move.ALL_REDUCE: Cargo.GRADIENTS,
    Move.ALL_GATHER: Cargo.UPDATES,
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
        elif is_small and op.phase is Phase.BACKWARD:
            needed = min(due[value] for value in op.outputs)
        else:
            needed = position
        for value in op.inputs:
            due[value] = min(due[value], needed)
    return due


def _regroup(
    graph: Graph, kind: Move, sharding: ShardedState, bucketing: Bucketing, axes: set[str]
) -> Graph:
    def unit_of(op: Op) -> str | None:
        change = op.attributes.change
        if op.name != kind or change is None or change.value in sharding.weights:
            return None
        owner = sharding.updates.get(change.value)
        is_extreme = op.params.get("reduction", "sum") != "sum"
        return None if not owner or is_extreme or axes.isdisjoint(op.params["axes"]) else owner.unit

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
            written, results = bucketing.write(bucket, unit, _CARGOES[kind])
            ops += written
            renamed.update(zip((op.outputs[0] for op in group), results, strict=True))
    return in_running_order(substitute(graph.with_ops(ops), renamed))


def reduce_early(step: Compilation) -> None:
    """Moves a unit's reductions up to its last gradient, so that whole gradients don't pile up.

    Input: per-device programs that reduce each gradient just before the update reads it.
    Output: reductions with the attribute `bucket`, small leaves in one buffer.
    Example: `g2 = ...; g1 = ...; reduce-scatter(g1); reduce-scatter(g2)` becomes
    `g2 = ...; reduce-scatter(g2); g1 = ...; reduce-scatter(g1)`.
    """

    def rewrite(graph: Graph, sharding: ShardedState, bucketing: Bucketing) -> Graph:
        for kind in _CARGOES:
            graph = _regroup(graph, kind, sharding, bucketing, set(step.request.data_axes))
        return graph

    rewrite_programs(step, rewrite)
