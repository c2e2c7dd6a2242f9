"""Reduces each unit's gradients together, as soon as the last of them is complete.

The partitioner leaves each reduction just before its first use, in the update. The gathers of new
parameters at stages 1 and 2 are grouped in the same way.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.passes.fsdp.buckets import Bucketing, Member
from autoshard.passes.fsdp.storage import Sharding
from autoshard.passes.reasons import Change

_REASONS = {
    Move.REDUCE_SCATTER: "FSDP sums and shards the gradients of",
    Move.ALL_REDUCE: "FSDP sums replicas' gradients of",
    Move.ALL_GATHER: "FSDP gathers the update of",
}


def _in_time(members: Sequence[tuple[int, int]]) -> Iterator[tuple[int, list[int]]]:
    """Groups (ready, due) positions so that each group is ready before any member is due."""
    group: list[int] = []
    last = 0
    for ready, due in sorted(members):
        if group and ready >= min(group):
            yield last, group
            group = []
        group.append(due)
        last = ready
    yield last, group


def _regroup(
    graph: Graph, kind: Move, sharding: Sharding, bucketing: Bucketing, axes: set[str]
) -> Graph:
    made_at = {value: position for position, op in enumerate(graph.ops) for value in op.outputs}
    by_unit = defaultdict(list)
    for position, op in enumerate(graph.ops):
        if (
            op.name != kind
            or not isinstance(op.facts, Change)
            or op.params.get("reduction", "sum") != "sum"
        ):
            continue
        value = op.facts.value
        if (
            value in sharding.updates
            and value not in sharding.weights
            and axes.intersection(op.params["axes"])
        ):
            by_unit[sharding.updates[value].unit].append((made_at.get(op.inputs[0], -1), position))
    after = defaultdict(list)
    for unit, members in by_unit.items():
        for ready, group in _in_time(members):
            after[ready].append((unit, [graph.ops[position] for position in group]))
    moved = {op for groups in after.values() for _, group in groups for op in group}
    ops: list[Op] = []
    renamed: dict[Value, Value] = {}

    def current(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple([renamed.get(value, value) for value in values])

    for position in range(-1, len(graph.ops)):
        if position >= 0 and (op := graph.ops[position]) not in moved:
            ops.append(op.rewired(current(op.inputs)))
        for unit, group in after.get(position, ()):
            bucket = [Member(op, *current(op.inputs), trainable=True) for op in group]
            written, results = bucketing.write(bucket, unit, _REASONS[kind])
            ops += written
            renamed.update(zip((op.outputs[0] for op in group), results, strict=True))
    return Graph(graph.inputs, tuple(ops), current(graph.outputs))


def reduce_early(
    graph: Graph, sharding: Sharding, bucketing: Bucketing, batch_axes: Sequence[str]
) -> Graph:
    """Rewrites one graph, and not its regions."""
    for kind in _REASONS:
        graph = _regroup(graph, kind, sharding, bucketing, set(batch_axes))
    return graph
