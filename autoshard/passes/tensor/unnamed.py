"""`TensorParallel(axis)` with no names: splits the large weights that annotations leave open."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Shape
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.placement import Axes, AxisSizes, Constraint, Placement, group_size
from autoshard.passes.lineage import Lineage, Visit
from autoshard.passes.propagate import Guide
from autoshard.passes.tensor.choose import Weight, choose_dims
from autoshard.passes.tensor.weights import large_weights
from autoshard.strategies import Place, Shard


@dataclass
class TensorChoice:
    """The dimension that `axes` split in each input that they were chosen for."""

    axes: Axes
    dims: dict[int, int] = field(default_factory=dict)
    guide: Guide = field(default_factory=Guide)
    notes: list[str] = field(default_factory=list)


def _open_dims(shape: Shape, given: Constraint | None, axes: Axes, sizes: AxisSizes) -> list[int]:
    """Those that divide and that `given` allows. One with other axes on it is a last resort."""
    given = given or Constraint(Placement.whole(len(shape)).dims)
    dims = [
        dim
        for dim, length in enumerate(shape)
        if length % group_size({*axes, *given.dims[dim]}, sizes) == 0
        and all(given.allows(axis, dim) for axis in axes)
    ]
    return [dim for dim in dims if not given.dims[dim]] or dims


def _staying_split(dims: list[int], visits: Sequence[Visit]) -> list[int]:
    """A weight that is gathered for its use, as on the dimension of a scan, would split no work."""
    uses = [visit.factors for visit in visits if visit.meets_data]
    in_all = [dim for dim in dims if all(dim in factors for factors in uses)]
    return in_all or [dim for dim in dims if any(dim in factors for factors in uses)] or dims


def choose_tensor_split(
    graph: Graph,
    lineage: Lineage,
    leaves: Sequence[Leaf],
    given: Mapping[int, Constraint],
    axes: Axes,
    sizes: AxisSizes,
    data_devices: int,
    splits_tokens: bool,
    label: str,
) -> TensorChoice:
    """Weights that are `given` a split keep it, and the others are chosen to suit them."""
    devices, choice = group_size(axes, sizes), TensorChoice(axes)
    weights, indivisible = {}, []
    for index, visits in large_weights(lineage, leaves, devices).items():
        name, value = leaves[index].name, graph.inputs[index]
        if dims := _open_dims(value.shape, given.get(index), axes, sizes):
            weights[index] = Weight(name, value, _staying_split(dims, visits), visits)
        elif not _open_dims(value.shape, None, axes, sizes):
            indivisible.append(f"no dimension of {name}, {value.shape}, divides by {devices}")
    if indivisible and not weights:
        raise ShardingError(
            f"{label} can split no weight: {indivisible[0]}. Give the axis a size that divides "
            "the model's widths."
        )
    choice.notes = [f"{label} leaves a weight whole: {cause}" for cause in indivisible]
    if weights:
        choice.dims, choice.guide = choose_dims(
            graph, lineage, weights, axes[0], devices, data_devices, splits_tokens
        )
    else:
        choice.notes.append(f"{label} finds no weight matrix that it may split")
    return choice


def as_place(axes: Axes, dims: Mapping[str, int], leaves: Sequence[Leaf]) -> Place:
    """A choice, by leaf name, as an annotation. Numbered layers that agree share one pattern."""
    alike: dict[str, list[str]] = defaultdict(list)
    for leaf in (leaf for leaf in leaves if leaf.role is not Role.CLOSURE):
        path = ("*" if part.isdigit() else part for part in leaf.path)
        alike[".".join((leaf.argument, *path))].append(leaf.name)
    placements = {}
    for pattern, names in alike.items():
        agree = len({dims.get(name) for name in names}) == 1
        for name in (name for name in names if name in dims):
            placements[pattern if agree else name] = dict.fromkeys(axes, Shard(dims[name]))
    return Place(placements)
