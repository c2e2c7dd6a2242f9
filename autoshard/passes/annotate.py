"""Turns strategies and Flax metadata into constraints on a step's inputs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from autoshard.capture.primitives import rank_needed, to_constraint
from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Role, covered_leaves, near_matches
from autoshard.ir.placement import Axes, AxisSizes, Constraint, Placement, group_size
from autoshard.passes.context.leaves import sequence_dims
from autoshard.passes.experts import expert_dims
from autoshard.passes.lineage import Lineage
from autoshard.passes.weight_dims import WeightDims
from autoshard.strategies import (
    ContextParallel,
    ExpertParallel,
    Place,
    Strategy,
    TensorParallel,
    UserPlacement,
)


class NoMatch(ShardingError):
    """A pattern selects nothing in this step's arguments."""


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
        experts: For each expert axis, the dimension that counts experts in their weights.
        sequences: The sequence's dimension in the batch's arrays, even where it does not divide.
    """

    def __init__(
        self, lineage: Lineage, leaves: Sequence[Leaf], values: Sequence[Value], sizes: AxisSizes
    ) -> None:
        self._lineage, self._leaves, self._values, self._sizes = lineage, leaves, values, sizes
        self._batch: Sequence[int] = ()
        self._before_metadata: dict[int, Constraint] = {}
        self.experts: dict[str, dict[int, int]] = {}
        self.sequences: dict[int, int] = {}
        self.constraints: dict[int, Constraint] = {}

    @functools.cached_property
    def _weight_dims(self) -> WeightDims:
        return WeightDims(self._lineage.flow)

    def add(self, index: int, constraint: Constraint) -> None:
        name, shape = self._leaves[index].name, self._values[index].shape
        new = constraint.checked(name, shape, self._sizes)
        if (old := self.constraints.get(index)) is not None:
            if (both := _combined(old, new)) is None:
                raise ShardingError(
                    f"Conflicting annotations on {name}: {old.label} places it as "
                    f"{Placement(old.dims)}, but {new.label} as {Placement(new.dims)}. Remove "
                    "one, or narrow its pattern."
                )
            new = both.checked(name, shape, self._sizes)
        self.constraints[index] = new

    def split_batch(self, rows: Mapping[int, int], axes: Axes) -> None:
        """`rows` has the dimension of the rows in each of the batch's inputs."""
        self._batch = list(rows)
        devices = group_size(axes, self._sizes)
        for index, dim in rows.items():
            shape = self._values[index].shape
            if shape[dim] % devices:
                raise ShardingError(
                    f"The batch does not divide: dimension {dim} of {self._leaves[index].name} has "
                    f"{shape[dim]} rows, and axis {' x '.join(map(repr, axes))} has {devices} "
                    f"devices. Pad it to {-(-shape[dim] // devices) * devices} rows and mask them "
                    "in the loss, drop the remainder, or, if this is not the batch, pass batch=."
                )
            self.add(index, Constraint.splitting(len(shape), dim, axes, "the batch's split"))

    def split_sequences(self, strategy: ContextParallel) -> None:
        label = f"ContextParallel({strategy.axis!r})"
        self.sequences = sequence_dims(
            self._lineage, self._leaves, self._batch, strategy.dim, label
        )
        for index, dim in self.sequences.items():
            shape, taken = self._values[index].shape, self.constraints[index].dims[dim]
            if shape[dim] % group_size((*taken, *strategy.axes), self._sizes) == 0:
                self.add(index, Constraint.splitting(len(shape), dim, strategy.axes, label))

    def open_to(self, axes: Axes) -> dict[int, Constraint]:
        """The constraints that a choice for `axes` must meet.

        Metadata that nowhere names those axes was written without them in mind.
        """
        specs = (Constraint.from_spec(leaf.spec, 0, "") for leaf in self._leaves if leaf.spec)
        if any(axis in axes for spec in specs for axis in Placement(spec.dims).axes):
            return dict(self.constraints)
        return {
            index: given
            if index in self._before_metadata
            else Constraint(given.dims, label=given.label)
            for index, given in self.constraints.items()
        }

    def add_chosen(self, index: int, dim: int, axes: Axes, label: str) -> None:
        """Adds a split that `open_to` allows, unless an annotation has asked for it already."""
        given = self.constraints.get(index)
        if given is not None and index not in self._before_metadata:
            self.constraints[index] = dataclasses.replace(given, closed=given.closed - {dim})
        if given is None or not set(axes) <= set(given.dims[dim]):
            self.add(index, Constraint.splitting(len(self._values[index].shape), dim, axes, label))

    def apply(self, strategy: Strategy, *, only_what_matches: bool = False) -> None:
        requests: list[functools.partial[None]] = []
        if isinstance(strategy, Place):
            requests = [
                functools.partial(self._place, *item) for item in strategy.placements.items()
            ]
        elif isinstance(strategy, TensorParallel):
            requests = [
                functools.partial(self._split_weights, pattern, style, strategy.axes)
                for style in ("column", "row", "vocab")
                for pattern in getattr(strategy, style)
            ]
        elif isinstance(strategy, ExpertParallel):
            requests = [
                functools.partial(self._split_experts, pattern, strategy.axes)
                for pattern in strategy.experts
            ]
        for request in requests:
            try:
                request()
            except NoMatch:
                if not only_what_matches:
                    raise

    def apply_metadata(self) -> None:
        """Metadata is silent on the axes that a strategy has used. Optimizers copy it blindly."""
        self._before_metadata = dict(self.constraints)
        for index, leaf in enumerate(self._leaves):
            if leaf.spec is None or leaf.role is Role.OPTIMIZER:
                continue
            constraint = Constraint.from_spec(
                leaf.spec, len(self._values[index].shape), "its Flax metadata"
            )
            if index in self.constraints:
                constraint = Constraint(constraint.dims, label=constraint.label)
            self.add(index, constraint)

    def matching(self, pattern: str, label: str) -> list[int]:
        """Parameters if the pattern covers any; optimizer state and the batch as a last resort."""
        given = {i: leaf for i, leaf in enumerate(self._leaves) if leaf.role is not Role.CLOSURE}
        found = covered_leaves(pattern, given)
        for roles in ((Role.PARAMETER, Role.PLAIN), (Role.STATE,)):
            if preferred := [i for i in found if given[i].role in roles and i not in self._batch]:
                return preferred
        if found:
            return found
        paths = (leaf.model_path for leaf in given.values() if leaf.role is not Role.OPTIMIZER)
        hint = near_matches(pattern, paths)
        if len(given) < len(self._leaves) or all(i in self._batch for i in given):
            hint += (
                " Weights that the step closes over or takes as static have no paths: "
                "pass the model as an argument."
            )
        raise NoMatch(f"{label} matches nothing in the step's arguments.{hint}")

    def _place(self, pattern: str, placement: UserPlacement) -> None:
        label = f"Place({pattern!r})"
        found = self.matching(pattern, label)
        # A module's bias has too few dimensions for its kernel's placement, and is left open.
        fitting = [i for i in found if len(self._values[i].shape) >= rank_needed(placement)]
        for index in fitting or found:
            on_leaf = label if fitting else f"{label} on {self._leaves[index].name}"
            constraint = to_constraint(placement, len(self._values[index].shape), on_leaf)
            if index in self._batch:  # The strategies may add further axes to its rows.
                rows = self.constraints[index].dims
                shared = {d for d, axes in enumerate(constraint.dims) if set(axes) & set(rows[d])}
                constraint = dataclasses.replace(constraint, closed=constraint.closed - shared)
            if constraint.closed and not any(constraint.dims):  # P() keeps a leaf out of FSDP too.
                constraint = dataclasses.replace(constraint, replicated=frozenset(self._sizes))
            self.add(index, constraint)

    def _split_experts(self, pattern: str, axes: Axes) -> None:
        label = f"ExpertParallel(experts={pattern!r})"
        found = self.matching(pattern, label)
        weights = {self._leaves[index].name: self._values[index] for index in found}
        dims = expert_dims(self._lineage, weights, label)
        for index in found:
            if (dim := dims.get(self._leaves[index].name)) is not None:
                rank = len(self._values[index].shape)
                self.add(index, Constraint.splitting(rank, dim, axes, label))
                for axis in (axis for axis in axes if self._sizes[axis] > 1):
                    self.experts.setdefault(axis, {})[index] = dim

    def _split_weights(self, pattern: str, style: str, axes: Axes) -> None:
        label = f"TensorParallel({style}={pattern!r})"
        weights = {i: self._values[i] for i in self.matching(pattern, label)}
        dims = {
            i: found
            for i, w in weights.items()
            if (found := self._weight_dims.candidates(w, style))
        }
        inner = self._weight_dims.inner_factors([weights[i] for i in dims], style)
        dims = {i: found for i, found in dims.items() if weights[i] not in inner}
        if not dims:
            dims = self._conventional_dims(weights, style)
        if not dims:
            raise ShardingError(
                f"{label} covers no weight matrix, only {self._leaves[min(weights)].name} and "
                "its like. Name a linear, convolution or embedding layer, or use Place."
            )
        devices = group_size(axes, self._sizes)
        for index, candidates in dims.items():
            shape = weights[index].shape
            dim = next((d for d in candidates if shape[d] % devices == 0), candidates[0])
            self.add(index, Constraint.splitting(len(shape), dim, axes, label))

    @staticmethod
    def _conventional_dims(weights: dict[int, Value], style: str) -> dict[int, list[int]]:
        """For weights that reach no product that we can see: Flax's (in, out) and (vocab, dim)."""
        rank = max(len(weight.shape) for weight in weights.values())
        return {
            index: [rank - (1 if style == "column" else 2)]
            for index, weight in weights.items()
            if len(weight.shape) == rank > 1 and jnp.issubdtype(weight.dtype, jnp.number)
        }
