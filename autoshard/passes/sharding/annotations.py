"""The constraints on a step's inputs, which strategies and Flax metadata add to."""

import dataclasses
import enum
import functools
from collections import defaultdict

from autoshard.capture.primitives import rank_needed, to_constraint
from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Role, covered_leaves, near_matches
from autoshard.ir.placement import Axes, AxisSizes, Constraint, Placement
from autoshard.passes.analysis.flow import Node
from autoshard.passes.analysis.inputs import Inputs
from autoshard.passes.analysis.weight_dims import WeightDims
from autoshard.strategies import UserPlacement


class Annotator(enum.Enum):
    """What asked for a split."""

    BATCH = enum.auto()
    USER = enum.auto()  # By naming the leaf.
    METADATA = enum.auto()
    STRATEGY = enum.auto()  # One that goes on to choose splits inside the step.


def _combined(first: Constraint, second: Constraint) -> Constraint | None:
    """A constraint that meets both, if there is one."""
    for one, other in ((first, second), (second, first)):
        if not all(other.allows(axis, dim) for dim, axes in enumerate(one.dims) for axis in axes):
            return None
    dims = []
    for mine, theirs in zip(first.dims, second.dims, strict=True):
        if [axis for axis in mine if axis in theirs] != [axis for axis in theirs if axis in mine]:
            return None
        dims.append(theirs if set(mine) <= set(theirs) else tuple(dict.fromkeys(mine + theirs)))
    label = first.label if first == second else f"{first.label} with {second.label}"
    return Constraint(
        tuple(dims), first.replicated | second.replicated, first.closed | second.closed, label
    )


class Annotations:
    """Collects the constraint on each input, by its index.

    Attributes:
        constraints: For each annotated input, one that meets all that was `asked` of it.
        kept: Where earlier plans keep inputs.
        experts: For each expert axis, the dimension that counts experts in their weights.
        sequences: The sequence's dimension in the batch's arrays, even where it does not divide.
        uneven: The named weights whose first choice of dimension doesn't divide, with all choices.
        is_lenient: Whether a pattern may match nothing, as another step's may.
    """

    def __init__(self, graph: Graph, inputs: Inputs, sizes: AxisSizes) -> None:
        self.inputs, self.values, self.sizes = inputs, graph.inputs, sizes
        self.lineage = inputs.lineage(graph)
        self.constraints: dict[int, Constraint] = {}
        self.asked: dict[int, list[tuple[Annotator, Constraint]]] = defaultdict(list)
        self.kept: dict[int, Constraint] = {}
        self.experts: dict[str, dict[Value, int]] = {}
        self.sequences: dict[int, int] = {}
        self.uneven: dict[int, tuple[list[int], Axes]] = {}
        self.is_lenient = False

    @functools.cached_property
    def weight_dims(self) -> WeightDims:
        return WeightDims(self.lineage.flow)

    def on(self, index: int) -> Constraint | None:
        """The input's annotation, or else where an earlier plan keeps it."""
        return self.constraints.get(index) or self.kept.get(index)

    def behind(self, index: int, axis: str) -> tuple[Annotator, Constraint] | None:
        """The first annotation that put `axis` on an input."""
        return next((each for each in self.asked[index] if axis in each[1].axes), None)

    def on_nodes(self) -> dict[Node, Constraint]:
        """The constraints on inputs and inside the step, less what is still to be padded."""
        nodes = self.lineage.flow.nodes
        given = {nodes[index]: each for index, each in (self.constraints | self.kept).items()}
        given |= {node: node.constraint for node in nodes if node.constraint}
        return {
            node: constraint.where_even((*node.outputs, *node.inputs)[0].shape, self.sizes)
            for node, constraint in given.items()
        }

    def add(self, index: int, constraint: Constraint, by: Annotator = Annotator.USER) -> None:
        """Constrains an input further, or raises if it cannot lie so."""
        name, shape = self.inputs.leaves[index].name, self.values[index].shape
        may_pad = by in (Annotator.BATCH, Annotator.STRATEGY) and index in self.inputs.batch
        new = constraint.checked(
            name, shape, self.sizes, may_pad or self._splits_rows(index, constraint)
        )
        self.asked[index].append((by, new))
        if (old := self.constraints.get(index)) is not None:
            if (both := _combined(old, new)) is None:
                raise ShardingError(
                    f"Conflicting annotations on {name}: {old.label} places it as "
                    f"{Placement(old.dims)}, but {new.label} as {Placement(new.dims)}. Remove "
                    "one, or narrow its pattern."
                )
            new = both.checked(name, shape, self.sizes, index in self.inputs.batch)
        self.constraints[index] = new

    def _splits_rows(self, index: int, constraint: Constraint) -> bool:
        """Whether all that it adds to the batch's own split divides."""
        if index not in self.inputs.batch or index not in self.constraints:
            return False
        shape, own = self.values[index].shape, self.constraints[index].axes
        added = constraint.without(own)
        return (
            len(added.dims) == len(shape)
            and {*added.axes} <= {*self.sizes}
            and added.fits(shape, self.sizes)
        )

    def split(
        self, index: int, dim: int, axes: Axes, label: str, by: Annotator = Annotator.USER
    ) -> None:
        """Puts `axes` on one dimension of an input. `label` names the cause in messages."""
        self.add(index, Constraint.splitting(len(self.values[index].shape), dim, axes, label), by)

    def split_batch(self, axes: Axes) -> None:
        """A single row stays whole. Any other number is padded if need be."""
        for index, dim in self.inputs.batch.items():
            own = axes if self.values[index].shape[dim] != 1 else ()
            self.split(index, dim, own, "the batch's split", Annotator.BATCH)

    def _has_only_metadata(self, index: int) -> bool:
        return bool(self.asked[index]) and self.asked[index][0][0] is Annotator.METADATA

    def open_to(self, axes: Axes) -> dict[int, Constraint]:
        """The constraints that a choice for `axes` must meet.

        Metadata that nowhere names those axes was written without them in mind.
        """
        specs = (Constraint.from_spec(leaf.spec, 0, "") for leaf in self.inputs.leaves if leaf.spec)
        found = dict(self.constraints)
        if not any(axis in axes for spec in specs for axis in spec.axes):
            for index in filter(self._has_only_metadata, self.constraints):
                found[index] = Constraint(found[index].dims, label=found[index].label)
        return found

    def add_chosen(self, index: int, dim: int, axes: Axes, label: str) -> None:
        """Adds a split that `open_to` allows, unless an annotation has asked for it already."""
        given = self.constraints.get(index)
        if given is not None and self._has_only_metadata(index):
            self.constraints[index] = dataclasses.replace(given, closed=given.closed - {dim})
        if given is None or not set(axes) <= set(given.dims[dim]):
            self.split(index, dim, axes, label, Annotator.STRATEGY)

    def apply_metadata(self) -> None:
        """Adds Flax's. It is silent on the axes that a strategy has used."""
        for index, leaf in enumerate(self.inputs.leaves):
            if leaf.spec is None or leaf.role is Role.OPTIMIZER:  # Optimizers copy it blindly.
                continue
            rank = len(self.values[index].shape)
            constraint = Constraint.from_spec(leaf.spec, rank, "Flax metadata")
            if index in self.constraints:
                constraint = Constraint(constraint.dims, label=constraint.label)
            self.add(index, constraint, Annotator.METADATA)

    def matching(self, pattern: str, label: str) -> list[int]:
        """Parameters if the pattern covers any; optimizer state and the batch as a last resort."""
        leaves, batch = self.inputs.leaves, self.inputs.batch
        given = {i: leaf for i, leaf in enumerate(leaves) if leaf.role is not Role.CLOSURE}
        found = covered_leaves(pattern, given)
        for roles in ((Role.PARAMETER, Role.PLAIN), (Role.STATE,)):
            if preferred := [i for i in found if given[i].role in roles and i not in batch]:
                return preferred
        if found or self.is_lenient:
            return found
        paths = (leaf.model_path for leaf in given.values() if leaf.role is not Role.OPTIMIZER)
        hint = near_matches(pattern, paths)
        if len(given) < len(leaves) or all(i in batch for i in given):
            hint += (
                " Weights that the step closes over or takes as static have no paths: "
                "pass the model as an argument."
            )
        raise ShardingError(f"{label} matches nothing in the step's arguments.{hint}")

    def place(self, pattern: str, placement: UserPlacement) -> None:
        """Applies one entry of a `Place`."""
        label = f"Place({pattern!r})"
        found = self.matching(pattern, label)
        # A module's bias has too few dimensions for its kernel's placement, and is left open.
        fitting = [i for i in found if len(self.values[i].shape) >= rank_needed(placement)]
        for index in fitting or found:
            on_leaf = label if fitting else f"{label} on {self.inputs.leaves[index].name}"
            constraint = to_constraint(placement, len(self.values[index].shape), on_leaf)
            if index in self.inputs.batch:  # The strategies may add further axes to its rows.
                rows = self.constraints[index].dims
                shared = {d for d, axes in enumerate(constraint.dims) if set(axes) & set(rows[d])}
                constraint = dataclasses.replace(constraint, closed=constraint.closed - shared)
            if constraint.closed and not any(constraint.dims):  # P() keeps a leaf out of FSDP too.
                constraint = dataclasses.replace(constraint, replicated=frozenset(self.sizes))
            self.add(index, constraint)
