"""How an array lies on a mesh."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.sharding import PartitionSpec

from autoshard.errors import ShardingError, did_you_mean

Shape = tuple[int, ...]
Axes = tuple[str, ...]
AxisSizes = Mapping[str, int]


def group_size(axes: Iterable[str], sizes: AxisSizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def divides(length: int, parts: int) -> bool:
    """Whether a dimension of this length may be split into so many parts. All passes ask here."""
    return length % parts == 0


def padded(length: int, parts: int) -> int:
    """The least length from `length` on that may be split into so many parts."""
    return -(-length // parts) * parts


class Placement(NamedTuple):
    """The axes that split each dimension, major first, and those with a reduction still due."""

    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduction: str = "sum"

    @classmethod
    def whole(cls, rank: int) -> "Placement":
        return cls(((),) * rank)

    @property
    def axes(self) -> Axes:
        return tuple(axis for axes in self.dims for axis in axes)

    @property
    def spec(self) -> PartitionSpec:
        """In the form that people write: P() if whole, else an entry for each dimension."""
        if not any(self.dims):
            return PartitionSpec()
        return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in self.dims))

    def local_shape(self, shape: Shape, sizes: AxisSizes) -> Shape:
        return tuple(
            length // group_size(axes, sizes) if axes else length
            for length, axes in zip(shape, self.dims, strict=True)
        )

    def fits(self, shape: Shape, sizes: AxisSizes) -> bool:
        """Whether an array of this shape can lie so."""
        pairs = zip(shape, self.dims, strict=True)
        return all(divides(length, group_size(axes, sizes)) for length, axes in pairs)

    def without(self, axis: str) -> "Placement":
        dims = tuple(tuple(other for other in axes if other != axis) for axes in self.dims)
        return self._replace(dims=dims, partial=tuple(a for a in self.partial if a != axis))

    def with_dim(self, dim: int, axes: Axes) -> "Placement":
        return self._replace(dims=(*self.dims[:dim], axes, *self.dims[dim + 1 :]))

    def __str__(self) -> str:
        text = f"[{', '.join('*'.join(axes) or '-' for axes in self.dims)}]"
        return (
            f"{text} Partial({self.reduction} over {'*'.join(self.partial)})"
            if self.partial
            else text
        )


@dataclass(frozen=True)
class Constraint:
    """What an annotation fixes of a placement; propagation may fill in the rest.

    Attributes:
        dims: The axes that must split each dimension.
        replicated: Axes that must split nothing.
        closed: Dimensions that take no further axes.
        label: Names the annotation in errors and explanations.
    """

    dims: tuple[Axes, ...]
    replicated: frozenset[str] = frozenset()
    closed: frozenset[int] = frozenset()
    label: str = field(default="", compare=False)

    @classmethod
    def exactly(cls, placement: Placement, label: str = "") -> "Constraint":
        return cls(placement.dims, closed=frozenset(range(len(placement.dims))), label=label)

    @classmethod
    def splitting(cls, rank: int, dim: int, axes: Axes, label: str) -> "Constraint":
        return cls(Placement.whole(rank).with_dim(dim, axes).dims, label=label)

    @classmethod
    def from_spec(cls, spec: PartitionSpec, rank: int, label: str) -> "Constraint":
        """Reads a spec as JAX does: only UNCONSTRAINED dimensions stay open."""
        entries = [*spec, *[None] * (rank - len(spec))]
        is_open = [entry is PartitionSpec.UNCONSTRAINED for entry in entries]
        dims = tuple(
            () if free or entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
            for entry, free in zip(entries, is_open, strict=True)
        )
        return cls(
            dims, closed=frozenset(d for d, free in enumerate(is_open) if not free), label=label
        )

    @property
    def axes(self) -> Axes:
        return Placement(self.dims).axes

    def without(self, axes: Collection[str]) -> "Constraint":
        """As if it had never named `axes`. The dimensions that they split are left open."""
        dims = tuple(tuple(axis for axis in held if axis not in axes) for held in self.dims)
        freed = {dim for dim, held in enumerate(self.dims) if held and not dims[dim]}
        return Constraint(dims, self.replicated.difference(axes), self.closed - freed, self.label)

    def allows(self, axis: str, dim: int) -> bool:
        """Whether `axis` may split `dim`."""
        if any(axis in axes for axes in self.dims):
            return axis in self.dims[dim]
        return axis not in self.replicated and dim not in self.closed

    def is_met_by(self, placement: Placement) -> bool:
        pairs = enumerate(zip(self.dims, placement.dims, strict=True))
        return all(
            set(fixed) <= set(axes) and all(self.allows(a, dim) for a in axes)
            for dim, (fixed, axes) in pairs
        )

    def fits(self, shape: Shape, sizes: AxisSizes) -> bool:
        return Placement(self.dims).fits(shape, sizes)

    def where_even(self, shape: Shape, sizes: AxisSizes) -> "Constraint":
        """Itself without the axes of the dimensions that they don't divide."""
        pairs = zip(shape, self.dims, strict=True)
        uneven = [axes for length, axes in pairs if not divides(length, group_size(axes, sizes))]
        return self.without(sum(uneven, ())) if uneven else self

    def checked(
        self, what: str, shape: Shape, sizes: AxisSizes, may_pad: bool = False
    ) -> "Constraint":
        """Itself without axes of one device, or an error if `what` cannot be placed so.

        Args:
            may_pad: Whether the array is the compiler's to pad, unlike the step's state.
        """
        named = self.axes
        check_axes([*named, *self.replicated], sizes, self.label)
        if len(self.dims) != len(shape):
            raise ShardingError(
                f"{self.label} describes {len(self.dims)} dimensions, but {what} has shape "
                f"{shape}. Give at most one entry for each dimension."
            )
        if len(set(named)) < len(named):
            raise ShardingError(
                f"{self.label} uses a mesh axis twice for {what}: {Placement(self.dims)}. An axis "
                "can split only one dimension."
            )
        for dim, (length, axes) in enumerate(zip(shape, self.dims, strict=True)):
            if not (divides(length, parts := group_size(axes, sizes)) or may_pad):
                raise ShardingError(
                    f"Dimension {dim} of {what} has size {length} (shape {shape}), which does not "
                    f"divide by the {parts} devices of axis {' x '.join(map(repr, axes))}, as "
                    f"{self.label} requires. Pad it to {padded(length, parts)}, split "
                    f"another dimension, or give the axis a size that divides {length}."
                )
        dims = tuple(tuple(axis for axis in axes if sizes[axis] > 1) for axes in self.dims)
        return Constraint(dims, self.replicated, self.closed, self.label)


def check_axes(axes: Iterable[str], sizes: AxisSizes, label: str) -> None:
    for axis in axes:
        if axis not in sizes:
            raise ShardingError(
                f"{label} names the axis {axis!r}, but the mesh has only {dict(sizes)}."
                f"{did_you_mean(str(axis), sizes)} Use one of its axes, or add this one to it."
            )
