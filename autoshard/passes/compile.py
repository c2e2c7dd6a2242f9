"""Runs the passes in order, from a captured step to its per-device program or programs."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autoshard.capture.step import Captured
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Role
from autoshard.ir.placement import AxisSizes, Constraint, Placement, group_size
from autoshard.ir.time_axis import TIME
from autoshard.passes.defer_sums import defer_sums
from autoshard.passes.find_batch import count_rows, find_batch
from autoshard.passes.flow import build_flow
from autoshard.passes.fsdp.buckets import Bucketing, fusion_limit
from autoshard.passes.fsdp.release import release_weights
from autoshard.passes.fsdp.schedule import schedule
from autoshard.passes.layout import Layout, lay_out
from autoshard.passes.microbatch.exposure import with_couplings_exposed
from autoshard.passes.microbatch.loops import main_passes, prologue_passes, roll
from autoshard.passes.microbatch.settle import settle
from autoshard.passes.microbatch.ties import with_effects_in_order, without_barrier_ties
from autoshard.passes.microbatch.timeline import Timeline
from autoshard.passes.partition import partition
from autoshard.passes.pipeline.branches import open_model_wrappers, open_update_branches
from autoshard.passes.pipeline.manual_axes import within_stages
from autoshard.passes.pipeline.options import chunks_for_each_stage
from autoshard.passes.pipeline.remat import WideRemat, merge_reruns
from autoshard.passes.pipeline.shapes import model_weights, shape_pipeline
from autoshard.passes.pipeline.stages import Staged, make_stages
from autoshard.passes.place import Placed, place, with_inner_constraints
from autoshard.passes.prepare import prepare
from autoshard.passes.propagate import propagate
from autoshard.passes.reasons import Change
from autoshard.passes.request import Request, Target
from autoshard.passes.shard_maps import open_shard_maps
from autoshard.passes.track_indices import track_indices
from autoshard.passes.verification import (
    check_layout,
    check_programs,
    check_runnable,
    check_shards,
    checked,
)


@dataclass(frozen=True)
class Partitioned:
    """A step ready to lower.

    Attributes:
        whole: The graph at global shapes, which `layout` describes.
        local: The per-device graph, with the same inputs and outputs.
        batch: The inputs that were split as the batch, each with the dimension of its rows.
        settled: The other inputs that the step reads or that something placed.
        staged: Under a pipeline, the programs that run in place of `local`.
        placed: What led to the layout. A graph that builds state has none.
    """

    whole: Graph
    layout: Layout
    local: Graph
    batch: Mapping[int, int] = dataclasses.field(default_factory=dict)
    settled: Sequence[int] = ()
    notes: Sequence[str] = ()
    staged: Staged | None = None
    placed: Placed | None = None

    @property
    def input_placements(self) -> list[Placement]:
        return [self.layout.of(value) for value in self.whole.inputs]

    @property
    def output_placements(self) -> list[Placement]:
        return [self.layout.needed[self.whole, i] for i in range(len(self.whole.outputs))]


def _prepared(captured: Captured, target: Target, request: Request) -> tuple[Graph, list[str]]:
    """The step after the rewrites that need no placements, and notes on them."""
    sizes, pipeline, notes = target.sizes, request.pipeline, list[str]()
    outputs = (*captured.graph.outputs, *captured.losses)
    graph = checked("capture", Graph(captured.graph.inputs, captured.graph.ops, outputs), sizes)
    if pipeline:
        stages = {axis: sizes[axis] for axis in pipeline.axes if sizes[axis] > 1}
        graph = checked("within_stages", within_stages(graph, stages), sizes)
    if target.lowering == "shard_map":
        graph = checked("open_shard_maps", open_shard_maps(graph), sizes)
    graph = checked("track_indices", track_indices(graph), sizes)
    if pipeline:
        batch = find_batch(captured.leaves, graph.inputs, request)
        count = group_size(pipeline.axes, sizes)
        count *= chunks_for_each_stage(pipeline, count)
        graph = checked("open_update_branches", open_update_branches(graph), sizes)
        graph, notes = open_model_wrappers(graph, model_weights(captured.leaves, batch), count)
        checked("open_model_wrappers", graph, sizes)
        graph = checked("merge_reruns", merge_reruns(graph), sizes)
    elif request.microbatch:
        graph = checked("without_barrier_ties", without_barrier_ties(graph), sizes)
    if request.fsdp and request.fsdp.stage == 3:
        pairs = zip(graph.inputs, captured.leaves, strict=True)
        weights = {v for v, leaf in pairs if leaf.role is not Role.STATE or len(v.shape) > 1}
        graph = release_weights(graph, weights, stay_listed=pipeline is not None)
        checked("release_weights", graph, sizes)
    return graph, notes


def _partitioned(graph: Graph, layout: Layout, captured: Captured) -> tuple[Graph, set[Value]]:
    check_layout(graph, layout)
    local, timed = partition(graph, layout, captured.definition)
    check_shards(graph, layout, local)
    return local, timed


def _settled(local: Graph, timed: set[Value], placed: Placed, request: Request) -> Graph:
    sizes, weights = placed.layout.sizes, {local.inputs[index] for index in placed.weights}
    local = checked("with_effects_in_order", with_effects_in_order(local), sizes)
    settled = settle(local, timed, weights, sizes[TIME], request.has_local_statistics)
    return checked("settle", settled, sizes)


def _with_fsdp_order(graph: Graph, placed: Placed, target: Target, request: Request) -> Graph:
    if placed.sharding is None or target.lowering != "shard_map":
        return graph
    fsdp = placed.sharding.strategy
    limit = fusion_limit(fsdp.fuse, target.platform, target.processes)
    return schedule(
        graph,
        placed.sharding,
        Bucketing(target.sizes, limit, fsdp.reduce_dtype),
        request.data_axes,
    )


def _partition_unstaged(captured: Captured, target: Target, request: Request) -> Partitioned:
    graph, _ = _prepared(captured, target, request)
    count = request.microbatch.count if request.microbatch else 1

    def place_step(graph: Graph) -> Placed:
        checked("prepare", graph, target.sizes)
        return place(graph, captured.leaves, captured.carried, target.sizes, request, count)

    graph, placed = with_couplings_exposed(prepare(graph), place_step)
    local, timed = _partitioned(graph, placed.layout, captured)
    if count > 1:
        weights = {local.inputs[index] for index in placed.weights}
        local = _settled(local, timed, placed, request)
        timeline = Timeline(local, timed, weights)
        shards = placed.sharding.weights if placed.sharding else ()

        def gathers_weight(op: Op) -> bool:
            return (
                op.name == Move.ALL_GATHER
                and isinstance(op.facts, Change)
                and op.facts.value in shards
            )

        local = roll(
            timeline, [*prologue_passes(timeline), *main_passes(timeline)], count, gathers_weight
        )
        passes = (
            "twice, since later work needs a value of the whole batch"
            if timeline.couplings
            else "once"
        )
        placed.notes.append(f"The model runs over {count} micro-batches {passes}")
        checked("roll", local, placed.layout.sizes)
    local = _with_fsdp_order(local, placed, target, request)
    check_runnable(local, placed.layout.sizes)
    return Partitioned(
        graph, placed.layout, local, placed.batch, placed.settled, placed.notes, None, placed
    )


def _partition_staged(
    captured: Captured, graph: Graph, target: Target, request: Request, bypassed: Collection[int]
) -> Partitioned:
    pipeline, leaves = request.pipeline, captured.leaves
    assert pipeline is not None
    stages, sizes = (
        group_size(pipeline.axes, target.sizes),
        {**target.sizes, **dict.fromkeys(pipeline.axes, 1)},
    )
    batch = find_batch(leaves, graph.inputs, request)
    rows = count_rows(graph.inputs, batch) // group_size(request.batch_axes, sizes)
    shape, stacked = shape_pipeline(
        graph, leaves, captured.carried, batch, pipeline, stages, rows or 1, sizes
    )
    checked("cut_stack", stacked.graph, sizes)

    def place_step(graph: Graph) -> Placed:
        checked("prepare", graph, sizes)
        leaves, carried, count = stacked.leaves, stacked.carried, shape.microbatches
        return place(graph, leaves, carried, sizes, request, count, stacked.inputs)

    graph, placed = with_couplings_exposed(prepare(without_barrier_ties(stacked.graph)), place_step)
    local, timed = _partitioned(graph, placed.layout, captured)
    local = _settled(local, timed, placed, request)
    kept_on = {
        i: stage
        for i in placed.settled
        if (stage := request.stage_of(stacked.leaves[i])) is not None
    }
    unwanted = (*bypassed, *range(len(captured.graph.outputs), len(stacked.outputs)))
    skipped = {part for position in unwanted for part in stacked.outputs[position]}
    staged = make_stages(local, timed, stacked, placed.weights, pipeline, shape, kept_on, skipped)
    for program in staged.programs:
        if program.work is None:
            program.graph = _with_fsdp_order(program.graph, placed, target, request)
    check_programs(staged.programs, set(staged.inputs), placed.layout.sizes)
    return Partitioned(
        graph,
        placed.layout,
        local,
        placed.batch,
        placed.settled,
        [*placed.notes, *staged.notes],
        staged,
        placed,
    )


def partition_step(
    captured: Captured, target: Target, request: Request, bypassed: Collection[int]
) -> Partitioned:
    """Places and partitions a step. No program need make the `bypassed` outputs."""
    if not request.pipeline:
        return _partition_unstaged(captured, target, request)
    graph, notes = _prepared(captured, target, request)
    while True:
        try:
            partitioned = _partition_staged(captured, graph, target, request, bypassed)
        except WideRemat as wide:
            graph = checked("dropping a remat", wide.removed_from(graph), target.sizes)
            notes.append(str(wide))
        else:
            return dataclasses.replace(partitioned, notes=[*partitioned.notes, *notes])


def without_constraints(graph: Graph) -> Graph:
    def unconstrained(op: Op) -> Op:
        if op.name == "constraint":
            return dataclasses.replace(op, params={"constraint": None})
        if op.regions and op.name != "shard_map":
            return op.rewired(op.inputs, regions=tuple(map(without_constraints, op.regions)))
        return op

    return Graph(graph.inputs, tuple(map(unconstrained, graph.ops)), graph.outputs)


def partition_initialiser(
    captured: Captured, graph: Graph, sizes: AxisSizes, wanted: Sequence[Placement]
) -> Partitioned:
    """Partitions a graph that builds state, backwards from where the step wants that state.

    Flax constrains each new parameter by its metadata alone, which `wanted` already refines.
    """
    graph = prepare(track_indices(without_constraints(graph)))
    flow, outputs = build_flow(graph, {})
    given = {outputs[position]: Constraint.exactly(p) for position, p in enumerate(wanted)}
    splits = propagate(flow, with_inner_constraints(flow, given), {}, (), sizes)
    layout = lay_out(flow, *defer_sums(flow, splits, sizes), sizes)
    return Partitioned(graph, layout, _partitioned(graph, layout, captured)[0])
