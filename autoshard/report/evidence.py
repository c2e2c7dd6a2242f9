"""What the compiler left behind for a plan to be read from. Costly readings wait until asked."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh, NamedSharding

from autoshard.capture.step import Captured
from autoshard.ir.graph import Op
from autoshard.ir.placement import Axes, Placement
from autoshard.ir.time_axis import TIME
from autoshard.passes.compile import Partitioned
from autoshard.passes.flow import build_flow
from autoshard.passes.lineage import Lineage, is_product
from autoshard.passes.place import Placed
from autoshard.planner.estimate import Estimate, estimate
from autoshard.report.inputs import Family, Input, fold_inputs, read_inputs


@dataclass(frozen=True, eq=False)
class Evidence:
    """One planned step.

    Attributes:
        donated: Numbers the step's inputs, and `returned` the outputs that its programs make.
        movers: The operation of each of the plan's collectives; None for a transfer between stages.
    """

    captured: Captured
    partitioned: Partitioned
    mesh: Mesh
    hardware: Any
    donated: Collection[int]
    returned: Sequence[int]
    shardings: Sequence[NamedSharding]
    movers: Sequence[Op | None]

    @property
    def placed(self) -> Placed:
        assert self.partitioned.placed is not None
        return self.partitioned.placed

    def estimate_donating(self, donated: Collection[int]) -> Estimate:
        return estimate(
            self.partitioned,
            self.mesh,
            self.hardware,
            leaves=self.captured.leaves,
            carried=self.captured.carried,
            donated=donated,
            returned=self.returned,
        )

    @functools.cached_property
    def estimate(self) -> Estimate:
        return self.estimate_donating(self.donated)

    @functools.cached_property
    def inputs(self) -> list[Input]:
        return read_inputs(self.captured, self.partitioned, self.shardings)

    @functools.cached_property
    def families(self) -> list[Family]:
        return fold_inputs(self.inputs)

    @property
    def stage_axes(self) -> Axes:
        return self.partitioned.staged.axes if self.partitioned.staged else ()

    @property
    def fsdp_axes(self) -> Axes:
        return self.placed.sharding.axes if self.placed.sharding else ()

    @functools.cached_property
    def batch_axes(self) -> Axes:
        """Those that split any dimension of the batch."""
        annotated = (self.placed.annotations[index] for index in self.partitioned.batch)
        named = {axis for constraint in annotated for axis in Placement(constraint.dims).axes}
        return tuple(axis for axis in self.mesh.shape if axis in named)

    @functools.cached_property
    def row_axes(self) -> Axes:
        """Those that split its rows."""
        rows = (self.placed.annotations[i].dims[dim] for i, dim in self.partitioned.batch.items())
        return next(rows, ())

    @functools.cached_property
    def lineage(self) -> Lineage:
        whole, staged = self.partitioned.whole, self.partitioned.staged
        flow, _ = build_flow(whole, staged.stacked.carried if staged else self.captured.carried)
        return Lineage(flow, (whole.inputs[index] for index in self.partitioned.batch))

    def appliers(self, index: int) -> list[Op]:
        """The products that apply an input in the forward pass."""
        visits = self.lineage.visits(self.partitioned.whole.inputs[index], 1, self.lineage.forward)
        return [visit.node.op for visit in visits if visit.node.op and is_product(visit.node)]

    @property
    def rows_at_a_time(self) -> int:
        """On one device, in one micro-batch."""
        layout, whole = self.partitioned.layout, self.partitioned.whole
        batch = ((whole.inputs[index], dim) for index, dim in self.partitioned.batch.items())
        rows = next((layout.of(v).local_shape(v.shape, layout.sizes)[d] for v, d in batch), 0)
        return rows // layout.sizes.get(TIME, 1)

    @functools.cached_property
    def idle_axes(self) -> Axes:
        """Those along which the devices all do the same work."""
        placements = set(self.partitioned.layout.made.values())
        used = {*self.stage_axes, *(axis for placement in placements for axis in placement.axes)}
        is_manual = any(op.origin.manual for op in self.partitioned.whole.walk())
        sizes = self.mesh.shape.items()
        return () if is_manual else tuple(a for a, size in sizes if size > 1 and a not in used)
