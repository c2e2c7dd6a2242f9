"""What the passes are asked to do, and for which devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from autoshard.ir.graph import Shape
from autoshard.ir.leaves import Leaf
from autoshard.ir.placement import Axes, AxisSizes, Placement
from autoshard.strategies import (
    FSDP,
    ContextParallel,
    DataParallel,
    ExpertParallel,
    Microbatch,
    Pipeline,
    Strategy,
    TensorParallel,
)


@dataclass(frozen=True)
class Target:
    sizes: AxisSizes
    platform: str
    processes: int
    lowering: str

    @classmethod
    def of(cls, mesh: Mesh, lowering: str) -> "Target":
        processes = {device.process_index for device in mesh.devices.flat}
        return cls(dict(mesh.shape), mesh.devices.flat[0].platform, len(processes), lowering)


@dataclass(frozen=True)
class Request:
    """The user's wishes for one signature.

    Attributes:
        arguments: The names of the call's arguments, in order.
        batch: Names, positions or paths of the batch, if the user gave any.
        stored: Where an earlier plan keeps an input. It stays there unless it is annotated.
        stage_of: The stage that an earlier plan keeps an input on.
        inherited: The strategies of the step named by `like=`, for the inputs that they match.
    """

    strategies: Sequence[Strategy]
    arguments: Sequence[str]
    batch: Sequence[int | str] | None
    stored: Callable[[Leaf, Shape], Placement | None] = lambda leaf, shape: None
    stage_of: Callable[[Leaf], int | None] = lambda leaf: None
    inherited: Sequence[Strategy] = ()
    spans_processes: bool = False

    @property
    def pipeline(self) -> Pipeline | None:
        return next(
            (s for s in (*self.strategies, *self.inherited) if isinstance(s, Pipeline)), None
        )

    @property
    def microbatch(self) -> Microbatch | None:
        return next((s for s in self.strategies if isinstance(s, Microbatch)), None)

    @property
    def has_local_statistics(self) -> bool:
        over_time = self.pipeline or self.microbatch
        return over_time is not None and over_time.coupling == "local"

    @property
    def has_batch(self) -> bool:
        return bool(self.data_axes or self.pipeline or self.microbatch) or self.batch is not None

    @property
    def fsdp(self) -> FSDP | None:
        return next((s for s in (*self.strategies, *self.inherited) if isinstance(s, FSDP)), None)

    @property
    def context(self) -> ContextParallel | None:
        return next((s for s in self.strategies if isinstance(s, ContextParallel)), None)

    @property
    def context_axes(self) -> Axes:
        return self.context.axes if self.context else ()

    @property
    def expert_axes(self) -> Axes:
        wishes = (*self.strategies, *self.inherited)
        return next((s.axes for s in wishes if isinstance(s, ExpertParallel)), ())

    @property
    def unnamed_tensor(self) -> list[TensorParallel]:
        wishes = (*self.strategies, *self.inherited)
        return [s for s in wishes if isinstance(s, TensorParallel) and not s.has_names]

    @property
    def sequence_axes(self) -> Axes:
        """The tensor axes that split tokens between layers."""
        tensor = [s for s in (*self.strategies, *self.inherited) if isinstance(s, TensorParallel)]
        return tuple(dict.fromkeys(axis for s in tensor if s.sequence for axis in s.axes))

    @property
    def batch_axes(self) -> Axes:
        """The axes on the batch's rows, in an order that does not depend on the strategies'.

        Replicas come first. Experts' axes come last, as only minor axes can leave a dimension.
        """
        axes = dict.fromkeys(
            axis
            for kind in (ExpertParallel, DataParallel, FSDP)
            for s in self.strategies
            if isinstance(s, kind)
            for axis in s.axes
            if axis not in self.context_axes
        )
        return tuple(sorted(axes, key=self.expert_axes.__contains__))

    @property
    def data_axes(self) -> Axes:
        """All axes that split the batch, by rows or along the sequence."""
        return (*self.batch_axes, *self.context_axes)
