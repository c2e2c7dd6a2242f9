"""Sorts a per-device graph's operations by how they relate to time."""

from collections.abc import Collection, Iterable

from autoshard.errors import CouplingError
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.time_axis import TIME


def is_sink(op: Op) -> bool:
    """Whether it sums or joins a value over all micro-batches."""
    return op.name in (Move.ALL_REDUCE, Move.ALL_GATHER) and op.params["axes"] == (TIME,)


def ancestors(graph: Graph, ops: Iterable[Op]) -> set[Op]:
    """`ops`, and every operation that leads to one."""
    found = set(ops)
    needed: set[Value] = set()
    for op in reversed(graph.ops):
        if op in found or not needed.isdisjoint(op.outputs):
            found.add(op)
            needed.update(op.inputs)
    return found


class Timeline:
    """Every operation is a sink, runs for each micro-batch, or runs once.

    Attributes:
        repeated: The operations that run for each micro-batch.
        learned: The values that depend on weights.
        late: The values that wait for a sink of something learned.
        serving: The repeated operations, and those that they wait for.
        couplings: The sinks of something learned that repeated operations wait for.
    """

    def __init__(self, graph: Graph, timed: Collection[Value], weights: Collection[Value]) -> None:
        self.graph = graph
        self.producers = {value: op for op in graph.ops for value in op.outputs}
        self.sinks = [op for op in graph.ops if is_sink(op)]
        self.repeated: set[Op] = set()
        self.learned = set(weights)
        self.late: set[Value] = set()
        varying: set[Value] = set()
        for op in graph.ops:
            if not self.learned.isdisjoint(op.inputs):
                self.learned.update(op.outputs)
                if is_sink(op) or not self.late.isdisjoint(op.inputs):
                    self.late.update(op.outputs)
            if not is_sink(op) and (
                not varying.isdisjoint(op.inputs) or any(v in timed for v in op.outputs)
            ):
                self.repeated.add(op)
                varying.update(op.outputs)
        self.serving = ancestors(graph, self.repeated)
        self.couplings = [
            op for op in self.sinks if op in self.serving and op.outputs[0] in self.late
        ]

    def source_of(self, sink: Op) -> Op:
        return self.producers.get(sink.inputs[0], sink)

    def check_one_round(self) -> None:
        """Placement misses some rounds: a scan, say, can chain sums that look unrelated."""
        for sink in self.couplings:
            if sink.inputs[0] in self.late:
                raise CouplingError(
                    f"{sink.origin.source}: this value of the whole batch waits for another, and "
                    "work on single examples follows, so two passes cannot be exact. Move that "
                    "work to a step of its own, or do without micro-batches."
                )
