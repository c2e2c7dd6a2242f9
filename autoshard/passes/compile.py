"""Runs the passes in order, from a captured step to its per-device program."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autoshard.capture.step import Captured
from autoshard.ir.graph import Graph, Op
from autoshard.ir.leaves import Role
from autoshard.ir.placement import AxisSizes, Constraint, Placement
from autoshard.passes.annotate import Annotations
from autoshard.passes.defer_sums import defer_sums
from autoshard.passes.find_batch import find_batch
from autoshard.passes.flow import Flow, Node, build_flow
from autoshard.passes.fsdp.buckets import Bucketing, fusion_limit
from autoshard.passes.fsdp.release import release_weights
from autoshard.passes.fsdp.schedule import schedule
from autoshard.passes.fsdp.storage import shard_state
from autoshard.passes.layout import Layout, lay_out
from autoshard.passes.partition import partition
from autoshard.passes.prepare import prepare
from autoshard.passes.propagate import propagate
from autoshard.passes.request import Request, Target
from autoshard.passes.track_indices import track_indices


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
    notes: Sequence[str] = ()

    @property
    def input_placements(self) -> list[Placement]:
        return [self.layout.of(value) for value in self.whole.inputs]

    @property
    def output_placements(self) -> list[Placement]:
        return [self.layout.needed[self.whole, i] for i in range(len(self.whole.outputs))]


def _with_inner_constraints(flow: Flow, given: Mapping[Node, Constraint]) -> dict[Node, Constraint]:
    return {**given, **{node: node.constraint for node in flow.nodes if node.constraint}}


def _annotate(
    captured: Captured, flow: Flow, sizes: AxisSizes, request: Request
) -> tuple[dict[int, Constraint], list[int]]:
    """The constraint on each input that has one, and the batch's inputs."""
    leaves, values = captured.leaves, captured.graph.inputs
    annotations = Annotations(flow, leaves, values, sizes)
    has_batch = request.batch_axes or request.batch is not None
    batch = find_batch(leaves, values, request.arguments, request.batch) if has_batch else []
    annotations.split_batch(batch, request.batch_axes)
    for strategy in request.strategies:
        annotations.apply(strategy)
    for strategy in request.inherited:
        annotations.apply(strategy, only_what_matches=True)
    annotations.apply_metadata()
    given = annotations.constraints
    for index in set(range(len(leaves))).difference(batch):
        kept = request.stored(leaves[index], values[index].shape)
        if kept is not None and (index not in given or _still_fits(given[index], kept, request)):
            given[index] = Constraint.exactly(kept)
    return given, batch


def _still_fits(annotation: Constraint, kept: Placement, request: Request) -> bool:
    """FSDP may add its axes to whatever an annotation says."""
    added = set(request.fsdp.axes if request.fsdp else ()) - set(Placement(annotation.dims).axes)
    return annotation.is_met_by(
        Placement(tuple(tuple(a for a in axes if a not in added) for axes in kept.dims))
    )


def partition_step(captured: Captured, target: Target, request: Request) -> Partitioned:
    """Places and partitions a step."""
    sizes, fsdp, batch_axes, graph = target.sizes, request.fsdp, request.batch_axes, captured.graph
    if fsdp and fsdp.stage == 3:
        weights = {
            v
            for v, leaf in zip(graph.inputs, captured.leaves, strict=True)
            if leaf.role is not Role.STATE
        }
        graph = release_weights(graph, weights)
    graph = prepare(track_indices(graph))
    flow, _ = build_flow(graph, captured.carried)
    given, batch = _annotate(captured, flow, sizes, request)
    constraints = _with_inner_constraints(flow, {flow.nodes[i]: c for i, c in given.items()})
    splits = propagate(
        flow,
        constraints,
        [flow.nodes[i] for i in batch],
        batch_axes,
        sizes,
        fsdp.axes if fsdp else (),
    )
    read = {value for op in graph.ops for value in op.inputs}
    settled = [
        i
        for i, value in enumerate(graph.inputs)
        if i not in batch and (i in given or value in read)
    ]
    if fsdp is None:
        layout = lay_out(flow, *defer_sums(flow, splits, sizes), sizes)
        return Partitioned(
            graph, layout, partition(graph, layout, captured.definition), batch, settled
        )
    splits, sharding = shard_state(
        flow, splits, constraints, sizes, captured.leaves, fsdp, batch, batch_axes
    )
    layout = lay_out(flow, *defer_sums(flow, splits, sizes), sizes, sharding.weights)
    sharding.round_gathers(layout)
    local = partition(graph, layout, captured.definition)
    if target.lowering == "shard_map":
        limit = fusion_limit(fsdp.fuse, target.platform, target.processes)
        local = schedule(local, sharding, Bucketing(sizes, limit, fsdp.reduce_dtype), batch_axes)
    return Partitioned(graph, layout, local, batch, settled, sharding.notes)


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
    splits = propagate(flow, _with_inner_constraints(flow, given), (), (), sizes)
    layout = lay_out(flow, *defer_sums(flow, splits, sizes), sizes)
    return Partitioned(graph, layout, partition(graph, layout, captured.definition))
