"""Groups the dimensions of activations that are split together or not at all.

An MLP's hidden features are one group, from its first matrix to its last. So are attention's
heads, and the features of the residual stream.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from autoshard.ir.graph import Value
from autoshard.passes.analysis.dimensions import Direction, Visit, walk
from autoshard.passes.analysis.flow import Flow, Node, NodeKind, constrained_dims
from autoshard.rules.rule import dim_of


@dataclass(eq=False)
class DimensionGroup:
    """Linked dimensions, and the values that would travel if they were split.

    Attributes:
        gathered: Values that some node needs whole.
        sliced: Values that are made whole, so that their cotangents are gathered.
        summed: Results that sum over the group.
        broadcast: Operands that lack it, so that their cotangents sum over it.
    """

    gathered: list[Value] = field(default_factory=list)
    sliced: list[Value] = field(default_factory=list)
    summed: list[Value] = field(default_factory=list)
    broadcast: list[Value] = field(default_factory=list)


class DimensionGroups:
    """Follows only the groups that are asked for.

    Attributes:
        crossing: The groups that pass through each node, which can split only one of them.
    """

    def __init__(self, flow: Flow, nodes: Collection[Node], axis: str, devices: int) -> None:
        self._flow, self._nodes, self._axis, self._devices = flow, nodes, axis, devices
        self._of_value: dict[Value, dict[int, DimensionGroup]] = defaultdict(dict)
        self.crossing: dict[Node, dict[int, DimensionGroup]] = defaultdict(dict)

    def known(self, value: Value) -> dict[int, DimensionGroup]:
        """The groups found so far among the dimensions of `value`."""
        return self._of_value.get(value, {})

    def through(self, value: Value, dim: int) -> DimensionGroup:
        """The group of one dimension."""
        if dim not in self._of_value[value]:
            group = self._of_value[value][dim] = DimensionGroup()
            for visit in walk(
                self._flow, value, [dim], self._can_split, Direction.BOTH, self._devices
            ):
                if visit.dims:
                    self._add(group, visit, dim)
        return self._of_value[value][dim]

    def _add(self, group: DimensionGroup, visit: Visit, own: int) -> None:
        node = visit.node
        self._of_value[visit.value][visit.dims[own]] = group
        if node not in self._nodes or node.kind is NodeKind.INPUT:
            return
        if not self._can_split(visit):
            (group.sliced if visit.operand is None else group.gathered).append(visit.value)
        elif (factor := visit.factors[own]) not in self.crossing[node]:
            self.crossing[node][factor] = group
            for side, (value, dims) in enumerate(node.sides()):
                if dim_of(dims, factor) is None:
                    (group.broadcast if side < len(node.inputs) else group.summed).append(value)

    def _can_split(self, visit: Visit) -> bool:
        node = visit.node
        if not visit.factors or node not in self._nodes or node.is_closed_to(self._axis):
            return False
        if node.constraint is None:
            return True
        dim = dim_of(constrained_dims(node.rule), *visit.factors.values())
        return dim is None or node.constraint.allows(self._axis, dim)
