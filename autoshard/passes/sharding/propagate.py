"""Takes the mesh axes through propagation in turn, and lays out the result."""

from collections.abc import Sequence

from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.batch import count_rows
from autoshard.passes.analysis.noise import noise_batches
from autoshard.passes.analysis.shuffles import shuffled_batches
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.defer_sums import defer_sums, without_axis
from autoshard.passes.sharding.layout import Layout, layout_of
from autoshard.passes.sharding.propagation import (
    AxisPropagation,
    Splits,
    axis_order,
    initial_splits,
)
from autoshard.passes.sharding.readable import small_results


def propagate(step: Compilation) -> None:
    """Spreads each annotated axis to every node that can follow it.

    Batch axes go first. On FSDP's axes only the batch spreads, as `shard_state` does the rest. A
    context axis waits for `split_context`, so that attention's heads can take it as minor.

    Input: `step.constraints` and `step.guides`.
    Output: `step.splits`.
    Example: with `x [dp, -]` and `w [-, tp]`, `x @ w` becomes `[dp, tp]`.
    """
    flow, constraints, batch_axes = step.flow, step.constraints, step.batch_axes
    splits = step.splits = initial_splits(flow, constraints)
    order = axis_order(constraints, batch_axes, step.sizes)
    batch = {flow.nodes[index]: dim for index, dim in step.inputs.batch.items()}
    noise = noise_batches(flow, count_rows(step.graph.inputs, step.inputs.batch)) if batch else []
    shuffled = shuffled_batches(flow, batch, (step.graph.inputs[i] for i in step.inputs.model))
    named = {axis for split in splits.values() for axes in split for axis in axes}
    named.update(axis for constraint in constraints.values() for axis in constraint.axes)
    named.difference_update(step.request.context_axes)
    for axis in sorted(named, key=lambda axis: (axis not in batch_axes, order.index(axis))):
        # An annotation speaks of the mesh, not of time. Only a shard_map's shapes are fixed.
        limits = {n: c for n, c in constraints.items() if axis != TIME or (n.op and n.op.regions)}
        propagation = AxisPropagation(flow, splits, limits, axis, order, step.sizes)
        if axis in step.guides:
            propagation.follow(step.guides[axis])
        if axis in batch_axes:
            propagation.spread_batch(batch, shuffled, noise)
        if axis not in step.request.storage_axes:
            propagation.spread_annotations()


def later_order(step: Compilation, last: Sequence[str] = ()) -> list[str]:
    """The axes from major to minor, with the context's and then `last` at the end."""
    late = [*step.spanning(step.request.context_axes), *last]
    order = axis_order(step.constraints, step.batch_axes, step.sizes)
    return [*(axis for axis in order if axis not in late), *late]


def _make_pieces_alike(layout: Layout, step: Compilation) -> None:
    """Makes the stages' parts of a stacked leaf lie alike, since they are one array."""
    graph, first = step.graph, {i: parts[0] for parts in step.stacked.inputs for i in parts[1:]}
    for index, model in first.items():
        layout.made[graph.inputs[index]] = layout.of(graph.inputs[model])
    for position, index in step.inputs.carried.items():
        if index in first:
            layout.needed[graph, position] = layout.of(graph.inputs[index])


def layout_under(step: Compilation, splits: Splits) -> Layout:
    """The step's layout if it had these splits."""
    sharding, is_staged = step.sharding, step.request.pipeline is not None
    splits, deferred = defer_sums(step.flow, splits, step.sizes, is_staged)
    layout = layout_of(
        step.flow, splits, deferred, step.sizes, sharding.weights if sharding else ()
    )
    if is_staged:
        _make_pieces_alike(layout, step)
    elif sharding and sharding.strategy.stage > 1:
        layout.scattered_early = sharding.axes
    return layout


def lay_out(step: Compilation) -> None:
    """Chooses where partial sums are reduced, and records how each value is made and needed.

    Input: `step.splits`.
    Output: `step.layout`.
    Example: if `a` and `b` are partial sums over `tp`, then `a + b` is one too, and only its use
    needs it whole.
    """
    flow, splits = step.flow, step.splits
    if step.microbatches:  # The step's own inputs and outputs hold all micro-batches.
        for node in (*flow.nodes[: len(step.graph.inputs)], *flow.outputs.values()):
            splits[node] = without_axis(splits[node], TIME)
    if step.request.spans_processes:
        for position in small_results(step.graph, step.inputs.carried):
            node = flow.outputs[position]
            splits[node] = ((),) * len(splits[node])
    step.layout = layout_under(step, splits)
