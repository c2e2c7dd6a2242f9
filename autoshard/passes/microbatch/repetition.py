"""Sorts a per-device graph's operations by how they relate to time."""

from collections.abc import Collection, Iterable

from autoshard.errors import CouplingError
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.dependence import ancestors, descendants


def is_accumulation(op: Op) -> bool:
    """Whether it sums or joins a value over all micro-batches."""
    return op.name in (Move.ALL_REDUCE, Move.ALL_GATHER) and op.params["axes"] == (TIME,)


class MicrobatchLoop:
    """Every operation is an accumulation, runs for each micro-batch, or runs once.

    Attributes:
        repeated: The operations that run for each micro-batch.
        learned: The values that depend on weights.
        late: The values that wait for an accumulation of something learned.
        serving: The repeated operations, and those that they wait for.
        couplings: Such accumulations that repeated operations wait for.
    """

    def __init__(self, graph: Graph, timed: Collection[Value], model: Iterable[int]) -> None:
        self.graph = graph
        self.producers = {value: op for op in graph.ops for value in op.outputs}
        self.accumulations = [op for op in graph.ops if is_accumulation(op)]
        self.learned = descendants(graph.ops, (graph.inputs[i] for i in model))
        self.late = descendants(
            graph.ops, self.learned.intersection(op.outputs[0] for op in self.accumulations)
        )
        others = [op for op in graph.ops if not is_accumulation(op)]
        # All results of a cond are made again, even if only one has rows and no operand has any.
        starts = [op for op in others if any(value in timed for value in op.outputs)]
        varying = descendants(others, [*timed, *(value for op in starts for value in op.outputs)])
        self.repeated = {op for op in others if not varying.isdisjoint((*op.inputs, *op.outputs))}
        self.serving = ancestors(graph.ops, self.repeated)
        self.couplings = [
            op for op in self.accumulations if op in self.serving and op.outputs[0] in self.late
        ]

    def source_of(self, accumulation: Op) -> Op:
        return self.producers.get(accumulation.inputs[0], accumulation)

    def check_depth(self) -> None:
        """Refuses couplings in a row that placement missed, as where a scan chains its sums."""
        for accumulation in self.couplings:
            if accumulation.inputs[0] in self.late:
                raise CouplingError(
                    f"{accumulation.origin.source}: this value of the whole batch waits for "
                    "another, and work on single examples follows, so two passes cannot be exact. "
                    "Move that work to a step of its own, or do without micro-batches."
                )
