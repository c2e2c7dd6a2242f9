"""What a step is traced for, and what its trace has to tell the user."""

import dataclasses
from collections.abc import Iterable

from jax.sharding import AbstractMesh, Mesh

from autoshard.capture.folding import lowering_platform
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Constraint, Placement
from autoshard.mesh import with_auto_axes


class Context:
    """Shared by the builders of a graph and of its regions.

    Attributes:
        pmap_axes: The names that are bound with size 1.
        absent_axes: The axes that the model names and the mesh lacks, with what names each first.
    """

    def __init__(self, mesh: Mesh, pmap_axes: tuple[str, ...] = ()) -> None:
        self.sizes: dict[str, int] = dict(mesh.shape)
        self.abstract_mesh = with_auto_axes(mesh).abstract_mesh
        self.platform, self.pmap_axes = lowering_platform(mesh), pmap_axes
        self.absent_axes: dict[str, str] = {}
        self.notes: dict[str, None] = {}

    @classmethod
    def without_mesh(cls, platform: str) -> "Context":
        """For code that names no axis."""
        context = object.__new__(cls)
        context.abstract_mesh, context.platform = AbstractMesh((), ()), platform
        context.sizes, context.pmap_axes, context.absent_axes, context.notes = {}, (), {}, {}
        return context

    def _absent(self, axes: Iterable[str]) -> list[str]:
        return [axis for axis in axes if axis not in self.sizes]

    def known(self, constraint: Constraint, origin: Origin) -> Constraint:
        """The constraint without the axes that the mesh lacks."""
        absent = self._absent([*Placement(constraint.dims).axes, *constraint.replicated])
        for axis in absent:
            if axis not in self.absent_axes:
                self.absent_axes[axis] = f"{constraint.label} at {origin.source}"
        return constraint.without(absent) if absent else constraint

    def known_metadata(self, leaf: Leaf) -> Leaf:
        """The leaf, with no axis in its metadata that the mesh lacks."""
        if not leaf.spec:
            return leaf
        given = Constraint.from_spec(leaf.spec, 0, "")
        if not (absent := self._absent(Placement(given.dims).axes)):
            return leaf
        for axis in absent:
            self.absent_axes.setdefault(axis, f"the metadata of {leaf.name}")
        left = Placement(given.without(absent).dims)
        return dataclasses.replace(leaf, spec=left.spec if left.axes else None)

    def unit_axes(self, manual: tuple[str, ...]) -> list[str]:
        """The names that span one device, inside a shard_map over `manual`."""
        return [*(axis for axis in self.pmap_axes if axis not in manual), *self._absent(manual)]

    def all_notes(self) -> list[str]:
        ignored = [
            f"The axis {axis!r} is ignored: {namer} names it, but the mesh has no such axis"
            for axis, namer in self.absent_axes.items()
        ]
        return [*ignored, *self.notes]
