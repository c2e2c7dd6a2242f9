"""What FSDP's choice of storage leaves for its later passes and for the plan."""

from collections.abc import Collection
from dataclasses import dataclass, field

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op, Value
from autoshard.ir.placement import Axes
from autoshard.passes.analysis.flow import Node
from autoshard.strategies import FSDP


@dataclass(frozen=True)
class Owner:
    """The unit of the parameter that a value is, or is a gradient or update of."""

    unit: str
    trainable: bool


@dataclass
class ShardedState:
    """What the later FSDP passes need to know.

    Attributes:
        weights: The values that are shards of parameters, cast or sliced perhaps.
        updates: Gradients, and the values between them and the new parameters.
        serving: The nodes that need weights whole.
        gathering_loops: Those that take no gradient, and gather weights in each iteration.
        left_whole: For each weight that could not be split, why not.
    """

    strategy: FSDP
    axes: Axes
    weights: dict[Value, Owner] = field(default_factory=dict)
    updates: dict[Value, Owner] = field(default_factory=dict)
    serving: Collection[Node] = ()
    gathering_loops: list[Op] = field(default_factory=list)
    left_whole: dict[int, str] = field(default_factory=dict)

    def gathered_by(self, op: Op) -> Owner | None:
        """The owner of the weight that a per-device operation gathers, if it gathers one."""
        change = op.attributes.change
        return self.weights.get(change.value) if change and op.name == Move.ALL_GATHER else None
