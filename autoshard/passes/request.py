"""What the passes are asked to do, and for which devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from autoshard.ir.graph import Shape
from autoshard.ir.leaves import Leaf
from autoshard.ir.placement import Axes, AxisSizes, Placement
from autoshard.passes.find_batch import Selectors
from autoshard.strategies import FSDP, DataParallel, Strategy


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
        inherited: The strategies of the step named by `like=`, for the inputs that they match.
    """

    strategies: Sequence[Strategy]
    arguments: Sequence[str]
    batch: Selectors | None
    stored: Callable[[Leaf, Shape], Placement | None]
    inherited: Sequence[Strategy] = ()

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
