"""The strategy that stands for all those that the user leaves open."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoshard.errors import ShardingError
from autoshard.planner.hardware import Hardware, as_hardware
from autoshard.planner.sizes import parse_bytes
from autoshard.strategies import Strategy

USABLE_SHARE = 0.9
"""Of a device's memory. The rest is for the runtime, and for the estimate's error."""


@dataclass(frozen=True, kw_only=True)
class Auto(Strategy):
    """Decides whatever the other strategies leave open, for the least estimated step time.

    Attributes:
        memory_limit: The most that a device may hold, in bytes or as text like "80GB". By
            default, nine tenths of its memory.
        hardware: A chip's name or a `Hardware`, if not the mesh's own kind of device.
    """

    memory_limit: int | str | None = None
    hardware: Hardware | str | None = None

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", parse_bytes(self.memory_limit, "memory_limit"))
        if self.hardware is not None:
            as_hardware(self.hardware)


def take_auto(
    strategies: Sequence[Strategy], hardware: Hardware | str | None
) -> tuple[tuple[Strategy, ...], Auto | None, Hardware | None]:
    """The other strategies, the `Auto` among them, and the hardware that it or the step names."""
    autos = [strategy for strategy in strategies if isinstance(strategy, Auto)]
    if len(autos) > 1:
        raise ShardingError("Auto is given twice. One decides for all the open axes.")
    chips = {as_hardware(h) for h in (hardware, *(a.hardware for a in autos)) if h is not None}
    if len(chips) > 1:
        raise ShardingError("Auto and parallelize name different hardware. Give it to one of them.")
    others = tuple(strategy for strategy in strategies if not isinstance(strategy, Auto))
    return others, next(iter(autos), None), next(iter(chips), None)


def limit_of(auto: Auto, hardware: Hardware) -> int:
    return int(auto.memory_limit or USABLE_SHARE * hardware.memory_bytes)
