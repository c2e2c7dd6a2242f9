"""What the passes are asked to do, and for which devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from autoshard.ir.graph import Shape
from autoshard.ir.leaves import Leaf
from autoshard.ir.placement import Axes, AxisSizes, Placement
from autoshard.passes.find_batch import Selectors
from autoshard.strategies import FSDP, DataParallel, Microbatch, Pipeline, Strategy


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
        stored: Where an earlier plan keeps an input. It stays there unless it is annotated.
        stage_of: The stage that an earlier plan keeps an input on.
        inherited: The strategies of the step named by `like=`, for the inputs that they match.
    """

    strategies: Sequence[Strategy]
    arguments: Sequence[str]
    batch: Selectors | None
    stored: Callable[[Leaf, Shape], Placement | None]
    stage_of: Callable[[Leaf], int | None]
    inherited: Sequence[Strategy] = ()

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
        return bool(self.batch_axes or self.pipeline or self.microbatch) or self.batch is not None

    @property
    def fsdp(self) -> FSDP | None:
        return next((s for s in (*self.strategies, *self.inherited) if isinstance(s, FSDP)), None)

    @property
    def batch_axes(self) -> Axes:
        """Replicas first, so that the order of the strategies does not matter."""
        kinds = DataParallel, FSDP
        return tuple(
            axis
            for kind in kinds
            for s in self.strategies
            if isinstance(s, kind)
            for axis in s.axes
        )
