"""What each value derives from, and where a weight's dimensions meet the data."""

import functools
from collections.abc import Iterable, Iterator

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.operations import Intrinsic
from autoshard.passes.analysis.dependence import Gradients, ancestors
from autoshard.passes.analysis.dimensions import Direction, Visit, walk
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.rules.manual import ENTER, LEAVE

_JOINS = frozenset({"concatenate", "stack", "pad", LEAVE})


def is_product(node: Node) -> bool:
    return node.name in PRODUCTS


def is_lookup(node: Node) -> bool:
    return node.name == "gather"


def is_split_by_hand(node: Node) -> bool:
    """Whether it takes an array into a shard_map whose spec says how to split it."""
    if node.op and node.name == ENTER:
        return any(node.op.params["dims"])
    return node.name == "shard_map"


def grows(node: Node, value: Value) -> bool:
    """Whether the node gives an array larger than its input `value`, padding aside."""
    return node.name != Intrinsic.TAKE and any(result.size > value.size for result in node.outputs)


def spreads(node: Node, value: Value) -> bool:
    """Whether it repeats `value` over a larger array, rather than joining it to others."""
    return node.kind is NodeKind.OP and node.name not in _JOINS and grows(node, value)


class Lineage:
    """Sorts a step's values and nodes by their ancestors, when first asked."""

    def __init__(self, flow: Flow, data: Iterable[Value]) -> None:
        self.flow, self._data = flow, list(data)

    @functools.cached_property
    def gradients(self) -> Gradients[Node]:
        return Gradients(self.flow.body)

    @functools.cached_property
    def forward(self) -> set[Node]:
        """The nodes that are neither in the backward pass nor follow from it."""
        return set(self.flow.nodes) - self.gradients.vertices

    def is_update(self, node: Node) -> bool:
        return node in self.gradients.updates

    def serving(self, work: Iterable[Node]) -> set[Node]:
        """`work`, and the nodes that lead to it other than through an update."""
        return ancestors(self.flow.body, work, self.gradients.updates)

    @functools.cached_property
    def from_data(self) -> set[Value]:
        return self.reached_from(self._data)

    def reached_from(self, sources: Iterable[Value]) -> set[Value]:
        """What follows from `sources`, round loops too. Updated weights start afresh there."""
        found = set(sources)
        pending = list(found)
        while pending:
            value = pending.pop()
            for node, _ in self.flow.consumers.get(value, ()):
                is_renewed = node.kind is NodeKind.CARRY and self.is_update(
                    self.flow.producers[value]
                )
                if node.kind is NodeKind.INPUT or is_renewed:
                    continue
                # No link passes through a shard_map that stayed closed.
                for result in (node.op if node.op and node.name == "shard_map" else node).outputs:
                    if result not in found:
                        found.add(result)
                        pending.append(result)
        return found

    def meets_data(self, visit: Visit) -> bool:
        """Whether the node applies the weight that reaches it, so that it gives activations."""
        node = visit.node
        if is_product(node) or is_lookup(node) or not self.from_data.isdisjoint(node.inputs):
            return True
        return spreads(node, visit.value)

    def visits(self, weight: Value, parts: int = 1, forward_only: bool = True) -> list[Visit]:
        """The nodes from a weight, by its casts, slices and views, up to those that apply it."""

        def counts(node: Node) -> bool:
            return node.kind is not NodeKind.INPUT and (not forward_only or node in self.forward)

        def crosses(visit: Visit) -> bool:
            is_summary = bool(visit.node.rule.reductions)  # A norm of the weight is not the weight.
            ends = is_summary or is_split_by_hand(visit.node) or self.meets_data(visit)
            return counts(visit.node) and not ends

        found = walk(self.flow, weight, range(len(weight.shape)), crosses, parts=parts)
        return [visit for visit in found if counts(visit.node)]

    def gradient_path(self, weight: Value, dim: int) -> Iterator[tuple[Node, int, bool]]:
        """The nodes from a weight's new value back to those that sum its gradient over examples.

        Each comes with the factor of `dim` there, and with whether it is one of the latter.
        """

        def is_on_path(visit: Visit) -> bool:
            return bool(visit.factors) and visit.node not in self.forward

        def crosses(visit: Visit) -> bool:
            return is_on_path(visit) and not visit.node.rule.reductions

        for new in self.flow.producers[weight].inputs:
            for visit in filter(is_on_path, walk(self.flow, new, [dim], crosses, Direction.UP)):
                is_sum = bool(visit.node.rule.reductions)
                if not (is_sum and self.is_update(visit.node)):
                    yield visit.node, visit.factors[dim], is_sum
