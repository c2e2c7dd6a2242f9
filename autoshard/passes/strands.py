"""Groups the dimensions of activations that are split together or not at all.

An MLP's hidden features are one strand, from its first matrix to its last. So are attention's
heads, and the features of the residual stream.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from autoshard.ir.graph import Value
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.passes.lineage import dim_of, major_factor
from autoshard.passes.options import constrained_dims


@dataclass(eq=False)
class Strand:
    """Linked dimensions, and the values that would travel if they were split.

    Attributes:
        gathered: Values that some node needs whole.
        sliced: Values that are made whole, so that their cotangents are gathered.
        summed: Results that sum over the strand.
        broadcast: Operands that lack it, so that their cotangents sum over it.
    """

    gathered: list[Value] = field(default_factory=list)
    sliced: list[Value] = field(default_factory=list)
    summed: list[Value] = field(default_factory=list)
    broadcast: list[Value] = field(default_factory=list)


class Strands:
    """Follows only the strands that are asked for.

    Attributes:
        crossing: The strands that pass through each node, which can split only one of them.
    """

    def __init__(self, flow: Flow, nodes: Collection[Node], axis: str, devices: int) -> None:
        self._flow, self._nodes, self._axis, self._devices = flow, nodes, axis, devices
        self._of_value: dict[Value, dict[int, Strand]] = defaultdict(dict)
        self.crossing: dict[Node, dict[int, Strand]] = defaultdict(dict)

    def known(self, value: Value) -> dict[int, Strand]:
        """The strands found so far among the dimensions of `value`."""
        return self._of_value.get(value, {})

    def through(self, value: Value, dim: int) -> Strand:
        if dim not in self._of_value[value]:
            strand = self._of_value[value][dim] = Strand()
            pending = [(value, dim)]
            while pending:
                pending += self._extend(strand, *pending.pop())
        return self._of_value[value][dim]

    def _can_split(self, node: Node, factor: int | None) -> bool:
        if factor is None or node.rule.sizes[factor] % self._devices:
            return False
        if node.is_closed_to(self._axis):
            return False
        dim = dim_of(constrained_dims(node.rule), factor) if node.constraint else None
        return dim is None or node.constraint is None or node.constraint.allows(self._axis, dim)

    def _extend(self, strand: Strand, value: Value, dim: int) -> list[tuple[Value, int]]:
        maker = self._flow.producers[value]
        ends = [(maker, maker.rule.results[maker.results.index(value)], strand.sliced)]
        ends += [
            (node, node.rule.operands[index], strand.gathered)
            for node, index in self._flow.consumers.get(value, ())
        ]
        reached = []
        for node, dims, if_cut in ends:
            if node not in self._nodes or node.kind is Kind.INPUT:
                continue
            factor = major_factor(dims, dim)
            if factor is None or not self._can_split(node, factor):
                if_cut.append(value)
            elif factor not in self.crossing[node]:
                self.crossing[node][factor] = strand
                reached += self._cross(strand, node, factor)
        return reached

    def _cross(self, strand: Strand, node: Node, factor: int) -> list[tuple[Value, int]]:
        reached = []
        for values, side, lacking in (
            (node.operands, node.rule.operands, strand.broadcast),
            (node.results, node.rule.results, strand.summed),
        ):
            for value, dims in zip(values, side, strict=True):
                if (dim := dim_of(dims, factor)) is None:
                    lacking.append(value)
                elif dim not in self._of_value[value]:
                    self._of_value[value][dim] = strand
                    reached.append((value, dim))
        return reached
