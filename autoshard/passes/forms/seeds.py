"""The dimensions that strategies and annotations will split, from which claims spread."""

from collections import defaultdict
from collections.abc import Iterator

from autoshard.ir.graph import Value
from autoshard.ir.placement import Axes, divides, group_size, padded
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.batch import count_rows
from autoshard.passes.analysis.noise import noise_batches
from autoshard.passes.analysis.shuffles import shuffled_batches
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.dimensions import Dimensions
from autoshard.passes.sharding.tensor.weights import large_weights

Seed = tuple[Value, int]


def _splittable(seeds: Iterator[Seed]) -> list[Seed]:
    return [(value, dim) for value, dim in seeds if value.shape[dim] > 1]


def row_axes(step: Compilation) -> Axes:
    """The axes on the batch's rows: the strategies', time, and any that a `Place` adds."""
    constraints = step.annotations.constraints
    placed = (axis for i, dim in step.inputs.batch.items() for axis in constraints[i].dims[dim])
    return tuple(
        axis
        for axis in dict.fromkeys((*step.batch_axes, *placed))
        if step.sizes[axis] > 1 or axis == TIME
    )


def batch_rows(step: Compilation) -> list[Seed]:
    return _splittable((step.graph.inputs[i], dim) for i, dim in step.inputs.batch.items())


def other_rows(step: Compilation) -> list[Seed]:
    """Noise and shuffled rows that stand for the batch. Only padded ones need a claim."""
    flow, inputs = step.flow, step.graph.inputs
    rows = count_rows(inputs, step.inputs.batch)
    if divides(rows, group_size(step.batch_axes, step.sizes)) or rows == 1:
        return []
    batch = {flow.nodes[index]: dim for index, dim in step.inputs.batch.items()}
    shuffled = shuffled_batches(flow, batch, (inputs[index] for index in step.inputs.model))
    return [*shuffled.items(), *((node.outputs[0], 0) for node in noise_batches(flow, rows))]


def sequences(step: Compilation, dimensions: Dimensions) -> tuple[list[Seed], list[Seed]]:
    """The sequences that the model works on, and those of them that are the batch's own.

    Rows of one more token, which the step only slices, stay whole: they are small, and each device
    then has the tokens beyond its edge.
    """
    parts, seeds, given = group_size(step.request.context_axes, step.sizes), [], []
    for index, dim in step.annotations.sequences.items():
        value = step.graph.inputs[index]
        dimension = dimensions.of(value, dim)
        slices = [side for side in dimension.whole_at if side.node.name in ("slice", "split")]
        pieces = [
            (result, side.dim)
            for side in slices
            for result in side.node.outputs
            if side.array == 0 and 2 * result.shape[side.dim] > dimension.length
        ]
        is_only_cut = pieces and dimensions.learned.isdisjoint(v for v, _ in dimension.values)
        if is_only_cut and not divides(dimension.length, parts):
            seeds += pieces
        else:
            given.append((value, dim))
    return [*given, *seeds], given


def annotated_features(
    step: Compilation, dimensions: Dimensions
) -> tuple[dict[Axes, list[Seed]], set[Seed]]:
    """What annotations split beside the batch, by axes, and those of them that don't divide."""
    request, annotations = step.request, step.annotations
    others = {*request.data_axes, *request.storage_axes}
    found, uneven = defaultdict(list), set()
    for index, constraint in (annotations.constraints | annotations.kept).items():
        for dim, held in enumerate(constraint.dims):
            axes = tuple(axis for axis in held if axis not in others)
            if axes and index not in step.inputs.batch:
                found[axes].append((step.graph.inputs[index], dim))
    for index, (dims, axes) in annotations.uneven.items():
        weight, parts = step.graph.inputs[index], group_size(axes, step.sizes)
        free = [dim for dim in dims if not dimensions.is_mixed(dimensions.of(weight, dim))]
        dim = min(free or dims, key=lambda d: padded(weight.shape[d], parts) / weight.shape[d])
        found[step.spanning(axes)].append((weight, dim))
        uneven.add((weight, dim))
    for node in step.flow.nodes:
        if node.name == "constraint" and node.constraint is not None:
            (value,) = node.outputs
            for dim, axes in enumerate(node.constraint.dims):
                if not divides(value.shape[dim], group_size(axes, step.sizes)):
                    found[axes].append((value, dim))
                    uneven.add((value, dim))
    return {axes: _splittable(iter(seeds)) for axes, seeds in found.items()}, uneven


def open_features(step: Compilation, axes: Axes) -> list[Seed]:
    """The input and output features of each weight whose split `TensorParallel` chooses."""
    seeds, parts, annotations = [], group_size(axes, step.sizes), step.annotations
    for index in large_weights(step, 1):
        weight, given = step.graph.inputs[index], annotations.constraints.get(index)
        if given is None or set(axes).isdisjoint(given.axes):
            dims = (annotations.weight_dims.candidates(weight, s)[:1] for s in ("column", "row"))
            seeds += [(weight, dim) for own in dims for dim in own if weight.shape[dim] >= parts]
    return seeds
