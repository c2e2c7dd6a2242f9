"""Runs the passes in order, from a captured step to its per-device program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autoshard.capture.step import Captured
from autoshard.ir.graph import Graph, Op
from autoshard.ir.leaves import Leaf
from autoshard.ir.placement import Axes, AxisSizes, Constraint, Placement
from autoshard.passes.annotate import Annotations
from autoshard.passes.defer_sums import defer_sums
from autoshard.passes.find_batch import Selectors, find_batch
from autoshard.passes.flow import Flow, Node, build_flow
from autoshard.passes.layout import Layout, lay_out
from autoshard.passes.partition import partition
from autoshard.passes.prepare import prepare
from autoshard.passes.propagate import propagate
from autoshard.passes.track_indices import track_indices
from autoshard.strategies import DataParallel, Strategy

Stored = Callable[[Leaf, tuple[int, ...]], Placement | None]


@dataclass(frozen=True)
class Partitioned:
    """A step ready to lower.

    Attributes:
        whole: The graph at global shapes, which `layout` describes.
        local: The per-device graph, with the same inputs and outputs.
        batch: The inputs that were split as the batch.
        settled: The other inputs that the step reads or that something placed.
    """

    whole: Graph
    layout: Layout
    local: Graph
    batch: Sequence[int] = ()
    settled: Sequence[int] = ()

    @property
    def input_placements(self) -> list[Placement]:
        return [self.layout.of(value) for value in self.whole.inputs]

    @property
    def output_placements(self) -> list[Placement]:
        return [self.layout.needed[self.whole, i] for i in range(len(self.whole.outputs))]


def _solve(
    captured: Captured,
    graph: Graph,
    flow: Flow,
    given: Mapping[Node, Constraint],
    sizes: AxisSizes,
    batch: Sequence[int] = (),
    batch_axes: Axes = (),
) -> Partitioned:
    constraints = {**given, **{node: node.constraint for node in flow.nodes if node.constraint}}
    splits = propagate(flow, constraints, [flow.nodes[i] for i in batch], batch_axes, sizes)
    layout = lay_out(flow, *defer_sums(flow, splits, sizes), sizes)
    return Partitioned(graph, layout, partition(graph, layout, captured.definition), batch)


def partition_step(
    captured: Captured,
    sizes: AxisSizes,
    strategies: Sequence[Strategy],
    *,
    arguments: Sequence[str],
    batch: Selectors | None,
    stored: Stored,
    inherited: Sequence[Strategy] = (),
) -> Partitioned:
    """Places and partitions a step.

    Args:
        arguments: The names of the call's arguments, in order.
        stored: Where an earlier plan keeps an input; it stays there unless it is annotated.
        inherited: Another step's strategies, for the inputs that `stored` does not know.
    """
    graph = prepare(track_indices(captured.graph))
    flow, _ = build_flow(graph, captured.carried)
    leaves, values = captured.leaves, graph.inputs
    annotations = Annotations(flow, leaves, values, sizes)
    batch_axes = tuple(a for s in strategies if isinstance(s, DataParallel) for a in s.axes)
    rows = find_batch(leaves, values, arguments, batch) if batch_axes or batch is not None else []
    annotations.split_batch(rows, batch_axes)
    for strategy in strategies:
        annotations.apply(strategy)
    for strategy in inherited:
        annotations.apply(strategy, only_what_matches=True)
    annotations.apply_metadata()
    given = annotations.constraints
    others = sorted(set(range(len(leaves))).difference(rows))
    for index in others:
        if (kept := stored(leaves[index], values[index].shape)) is not None:
            if index not in given or given[index].is_met_by(kept):
                given[index] = Constraint.exactly(kept)
    by_node = {flow.nodes[index]: constraint for index, constraint in given.items()}
    solved = _solve(captured, graph, flow, by_node, sizes, rows, batch_axes)
    read = {value for op in graph.ops for value in op.inputs}
    return dataclasses.replace(
        solved, settled=[i for i in others if i in given or values[i] in read]
    )


def partition_initialiser(
    captured: Captured, sizes: AxisSizes, wanted: Sequence[Placement]
) -> Partitioned:
    """Partitions a function that builds state, backwards from where the step wants that state."""

    def unconstrained(op: Op) -> Op:
        if op.name == "constraint":
            return dataclasses.replace(op, params={"constraint": None})
        if op.regions and op.name != "shard_map":
            return op.rewired(op.inputs, regions=tuple(map(without_constraints, op.regions)))
        return op

    # Flax constrains each new parameter by its metadata alone, which `wanted` already refines.
    def without_constraints(graph: Graph) -> Graph:
        return Graph(graph.inputs, tuple(map(unconstrained, graph.ops)), graph.outputs)

    graph = prepare(track_indices(without_constraints(captured.graph)))
    flow, outputs = build_flow(graph, {})
    given = {outputs[position]: Constraint.exactly(p) for position, p in enumerate(wanted)}
    return _solve(captured, graph, flow, given, sizes)
