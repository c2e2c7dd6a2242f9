"""`TensorParallel(axis)` with no names: splits the large weights that annotations leave open."""

from collections.abc import Sequence

from autoshard.errors import ShardingError
from autoshard.ir.placement import (
    Axes,
    AxisSizes,
    Constraint,
    Placement,
    Shape,
    divides,
    group_size,
)
from autoshard.passes.analysis.dimensions import Visit
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.propagation import Guide
from autoshard.passes.sharding.tensor.choose import Chooser, LargeWeight
from autoshard.passes.sharding.tensor.weights import large_weights


def _open_dims(shape: Shape, given: Constraint | None, axes: Axes, sizes: AxisSizes) -> list[int]:
    """Those that divide and that `given` allows. One with other axes on it is a last resort."""
    given = given or Constraint(Placement.whole(len(shape)).dims)
    dims = [
        dim
        for dim, length in enumerate(shape)
        if divides(length, group_size({*axes, *given.dims[dim]}, sizes))
        and all(given.allows(axis, dim) for axis in axes)
    ]
    return [dim for dim in dims if not given.dims[dim]] or dims


def _staying_split(dims: list[int], applied: Sequence[Visit]) -> list[int]:
    """Those that reach the weight's uses split. Another, like a scan's own, would split no work."""
    uses = [visit.factors for visit in applied]
    in_all = [dim for dim in dims if all(dim in factors for factors in uses)]
    return in_all or [dim for dim in dims if any(dim in factors for factors in uses)] or dims


def _choose(step: Compilation, axes: Axes, label: str) -> None:
    """Weights that have a split keep it, and the others are chosen to suit them."""
    annotations, sizes = step.annotations, step.mesh_sizes
    given, devices = annotations.open_to(axes) | annotations.kept, group_size(axes, sizes)
    weights, indivisible = {}, []
    for index, visits in large_weights(step, devices).items():
        name, value = step.inputs.leaves[index].name, step.graph.inputs[index]
        uses = list(filter(step.lineage.meets_data, visits))
        if dims := _open_dims(value.shape, given.get(index), axes, sizes):
            weights[index] = LargeWeight(name, value, _staying_split(dims, uses), visits, uses)
        elif index not in step.inputs.split_inside and not _open_dims(
            value.shape, None, axes, sizes
        ):
            indivisible.append(f"no dimension of {name}, {value.shape}, divides by {devices}")
    if indivisible and not (weights or step.inputs.split_inside):
        raise ShardingError(
            f"{label} can split no weight: {indivisible[0]}. Give the axis a size that divides "
            "the model's widths."
        )
    step.placement_notes += [f"{label} leaves a weight whole: {cause}" for cause in indivisible]
    chosen, guide = Chooser(step, [*weights.values()], axes).run() if weights else ([], Guide())
    step.guides |= dict.fromkeys(axes, guide)
    if not (weights or step.inputs.split_inside):
        step.placement_notes.append(f"{label} finds no weight matrix that it may split")
    for index, dim in zip(weights, chosen, strict=True):
        if index not in annotations.kept:
            annotations.add_chosen(index, dim, axes, label)


def choose_tensor_splits(step: Compilation) -> None:
    """Picks a dimension of each large weight for each `TensorParallel` that has no names.

    Input: `step.annotations`, and the target's rates of arithmetic and of sending.
    Output: constraints on those weights, and a guide for each axis.
    Example: in `relu(x @ up) @ down`, `up` becomes `[-, tp]` and `down` becomes `[tp, -]`.
    """
    for named in dict.fromkeys(strategy.axes for strategy in step.request.unnamed_tensor):
        if axes := step.spanning(named):
            _choose(step, axes, f"TensorParallel({named[0] if len(named) == 1 else named!r})")
    step.constraints = step.annotations.on_nodes()
