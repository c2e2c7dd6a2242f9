"""From annotations to a layout: propagation over the mesh and over time, then FSDP's storage."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.placement import Axes, AxisSizes, Constraint, Placement, group_size
from autoshard.ir.time_axis import TIME
from autoshard.passes.annotate import Annotations
from autoshard.passes.defer_sums import defer_sums, without_axis
from autoshard.passes.find_batch import count_rows, find_batch, likely_data
from autoshard.passes.flow import Flow, Node, build_flow
from autoshard.passes.frozen import with_frozen_weights
from autoshard.passes.fsdp.storage import Sharding, shard_state
from autoshard.passes.layout import Layout, lay_out
from autoshard.passes.lineage import Lineage
from autoshard.passes.microbatch.rounds import with_fewest_rounds
from autoshard.passes.propagate import Splits
from autoshard.passes.readable import small_results
from autoshard.passes.request import Request
from autoshard.passes.shard_maps import follow_edges_order
from autoshard.passes.spread import Spreader


@dataclass(frozen=True)
class Placed:
    """A layout, and which inputs are what.

    Attributes:
        weights: Parameters, and the other float arrays outside the batch and optimizer state.
        annotations: The constraint that each annotated input was given. One with no label says
            where an earlier plan keeps the input.
        tensor_dims: For the axes of each `TensorParallel` with no names, the dimension that it
            split in each large weight, by the leaf's name, which is also a pattern for it.
        sequence_axes: The tensor axes that split tokens between layers.
        settled: The inputs outside the batch that the step reads or that something placed.
    """

    layout: Layout
    sharding: Sharding | None
    batch: Mapping[int, int]
    weights: Sequence[int]
    settled: Sequence[int]
    notes: list[str]
    annotations: Mapping[int, Constraint]
    tensor_dims: Mapping[Axes, Mapping[str, int]]
    sequence_axes: Axes


def with_inner_constraints(flow: Flow, given: Mapping[Node, Constraint]) -> dict[Node, Constraint]:
    return {**given, **{node: node.constraint for node in flow.nodes if node.constraint}}


def _still_fits(annotation: Constraint, kept: Placement, request: Request) -> bool:
    """FSDP may add its axes to whatever an annotation says."""
    added = set(request.fsdp.axes if request.fsdp else ()) - set(Placement(annotation.dims).axes)
    dims = tuple(tuple(axis for axis in axes if axis not in added) for axes in kept.dims)
    return annotation.is_met_by(Placement(dims))


def _kept(
    graph: Graph,
    leaves: Sequence[Leaf],
    batch: Collection[int],
    given: Mapping[int, Constraint],
    request: Request,
) -> dict[int, Constraint]:
    """Where earlier plans keep inputs, unless an annotation now says otherwise."""
    kept = {}
    for index in set(range(len(leaves))).difference(batch):
        stored = request.stored(leaves[index], graph.inputs[index].shape)
        if stored is not None and (
            index not in given or _still_fits(given[index], stored, request)
        ):
            kept[index] = Constraint.exactly(stored)
    return kept


def _annotate(
    graph: Graph, leaves: Sequence[Leaf], flow: Flow, sizes: AxisSizes, request: Request
) -> tuple[Spreader, dict[int, int], dict[int, Constraint]]:
    """The annotated step, the batch's inputs, and what earlier plans have settled."""
    batch = find_batch(leaves, graph.inputs, request) if request.has_batch else {}
    data = batch or likely_data(leaves, graph.inputs, request.arguments)
    lineage = Lineage(flow, (graph.inputs[index] for index in data))
    annotations = Annotations(lineage, leaves, graph.inputs, sizes)
    annotations.split_batch(batch, request.batch_axes)
    if request.context:
        annotations.split_sequences(request.context)
    for strategy in request.strategies:
        annotations.apply(strategy)
    for strategy in request.inherited:
        annotations.apply(strategy, only_what_matches=True)
    annotations.apply_metadata()
    axes = [axis for strategy in request.unnamed_tensor for axis in strategy.axes]
    given = annotations.open_to(tuple(axes)) if axes else annotations.constraints
    kept = _kept(graph, leaves, batch, given, request)
    spreader = Spreader(graph, leaves, lineage, annotations, request)
    spreader.choose_tensor_splits(sizes, kept)
    return spreader, batch, kept


def _with_time(axes: Axes, request: Request) -> Axes:
    """Time is minor to the axes that stay on the rows, and major to those that leave them."""
    leaving = (*request.expert_axes, *request.context_axes)
    return tuple(sorted((TIME, *axes), key=lambda axis: (axis in leaving, axis == TIME)))


def _over_time(
    constraint: Constraint, leaf: Leaf, dim: int, rows: int, sizes: AxisSizes, request: Request
) -> Constraint:
    """Each device cuts its own rows, so micro-batches move no data."""
    devices, count = group_size(constraint.dims[dim], sizes), sizes[TIME]
    if rows % (devices * count):
        raise ShardingError(
            f"The batch does not divide: {leaf.name} has {rows} rows, {rows // devices} for each "
            f"device, which do not make {count} micro-batches. Use a number that divides "
            f"{rows // devices}, or a batch that is a multiple of {devices * count}."
        )
    timed = Placement(constraint.dims).with_dim(dim, _with_time(constraint.dims[dim], request))
    return dataclasses.replace(constraint, dims=timed.dims)


def _make_pieces_alike(
    layout: Layout, graph: Graph, carried: Mapping[int, int], pieces: Sequence[Sequence[int]]
) -> None:
    """The stages' parts of a stacked leaf are one array, so they must lie alike."""
    first = {index: parts[0] for parts in pieces for index in parts[1:]}
    layout.made.update(
        {graph.inputs[i]: layout.of(graph.inputs[model]) for i, model in first.items()}
    )
    layout.needed.update(
        {(graph, out): layout.of(graph.inputs[i]) for out, i in carried.items() if i in first}
    )


def place(
    graph: Graph,
    leaves: Sequence[Leaf],
    carried: Mapping[int, int],
    sizes: AxisSizes,
    request: Request,
    microbatches: int,
    pieces: Sequence[Sequence[int]] = (),
) -> Placed:
    flow, outputs = build_flow(graph, carried)
    spreader, batch, kept = _annotate(graph, leaves, flow, sizes, request)
    leaves = with_frozen_weights(spreader.lineage, leaves)
    given = spreader.annotations.constraints | kept
    batch_axes, fsdp, is_staged = request.batch_axes, request.fsdp, request.pipeline is not None
    has_time = is_staged or microbatches > 1
    if has_time:
        batch_axes, sizes = _with_time(batch_axes, request), {**sizes, TIME: microbatches}
        rows = count_rows(graph.inputs, batch)
        for index, dim in batch.items():
            given[index] = _over_time(given[index], leaves[index], dim, rows, sizes, request)
    constraints = with_inner_constraints(flow, {flow.nodes[i]: c for i, c in given.items()})
    splits = spreader.spread(constraints, batch, batch_axes, sizes)
    follow_edges_order(flow, splits)
    sharding = None
    if fsdp:
        once_a_step = is_staged or (has_time and fsdp.stage == 1)
        data_axes, experts = (*batch_axes, *request.context_axes), spreader.annotations.experts
        per_example = spreader.per_example(splits, data_axes)
        splits, sharding = shard_state(
            flow,
            splits,
            constraints,
            sizes,
            leaves,
            fsdp,
            batch,
            data_axes,
            per_example,
            once_a_step,
            experts,
        )
    # The step's own inputs and outputs hold all micro-batches.
    for node in (*flow.nodes[: len(leaves)], *outputs.values()) if has_time else ():
        splits[node] = without_axis(splits[node], TIME)
    for position in small_results(graph, carried) if request.spans_processes else ():
        splits[outputs[position]] = ((),) * len(splits[outputs[position]])

    def layout_of(splits: Splits) -> Layout:
        layout = lay_out(
            flow,
            *defer_sums(flow, splits, sizes, is_staged),
            sizes,
            sharding.weights if sharding else (),
        )
        _make_pieces_alike(layout, graph, carried, pieces)
        if sharding and sharding.strategy.stage > 1 and not is_staged:
            layout = dataclasses.replace(layout, scattered_early=sharding.axes)
        return layout

    others = sorted(set(range(len(leaves))).difference(batch))
    weights = [
        i
        for i in others
        if leaves[i].role is Role.PARAMETER
        or (
            leaves[i].role is not Role.OPTIMIZER
            and graph.inputs[i].shape
            and jnp.issubdtype(graph.inputs[i].dtype, jnp.inexact)
        )
    ]
    if has_time:
        learned, local = {graph.inputs[index] for index in weights}, request.has_local_statistics
        layout = with_fewest_rounds(flow, splits, layout_of, learned, leaves, local, is_staged)
    else:
        layout = layout_of(splits)
    if sharding:
        sharding.round_gathers(layout)
    read = {value for op in graph.ops for value in op.inputs}
    settled = [i for i in others if i in given or graph.inputs[i] in read]
    return Placed(
        layout,
        sharding,
        batch,
        weights,
        settled,
        list(dict.fromkeys([*spreader.notes, *(sharding.notes if sharding else ())])),
        kept | spreader.annotations.constraints,
        {
            choice.axes: {leaves[index].name: dim for index, dim in choice.dims.items()}
            for choice in spreader.tensor_choices
        },
        request.sequence_axes,
    )
