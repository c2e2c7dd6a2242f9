"""What each value derives from, and where a weight's dimensions meet the data."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.origin import Phase
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.rules.manual import ENTER, LEAVE
from autoshard.rules.rule import Dims

_JOINS = frozenset({"concatenate", "stack", "pad", LEAVE})


def is_product(node: Node) -> bool:
    return node.op is not None and node.op.name in PRODUCTS


def is_lookup(node: Node) -> bool:
    return node.op is not None and node.op.name == "gather"


def is_split_by_hand(node: Node) -> bool:
    """Whether it takes an array into a shard_map whose spec says how to split it."""
    if node.op is None:
        return False
    return node.op.name == "shard_map" or (node.op.name == ENTER and any(node.op.params["dims"]))


def major_factor(dims: Dims, dim: int) -> int | None:
    """The factor that an axis on this dimension splits."""
    return dims[dim][0] if dims[dim] else None


def dim_of(dims: Dims, factor: int | None) -> int | None:
    """The dimension that an axis on this factor splits."""
    return next((dim for dim, factors in enumerate(dims) if factors[:1] == (factor,)), None)


class Visit(NamedTuple):
    """A node that takes a weight, or a cast, slice or rearrangement of it, as operand `place`.

    Attributes:
        factors: The factor there of each of the weight's dimensions that can arrive split.
        meets_data: Whether the node applies the weight, so that its results are activations.
    """

    node: Node
    place: int
    factors: Mapping[int, int]
    meets_data: bool


class Lineage:
    """Sorts a step's values and nodes by their ancestors, when first asked."""

    def __init__(self, flow: Flow, data: Iterable[Value]) -> None:
        self.flow, self._data = flow, list(data)

    @functools.cached_property
    def forward(self) -> set[Node]:
        """The nodes that are neither in the backward pass nor follow from it."""
        found: set[Node] = set()
        late: set[Value] = set()
        for node in self.flow.nodes:
            is_backward = node.op is not None and node.op.origin.phase is Phase.BACKWARD
            if node.kind is Kind.INPUT or (not is_backward and late.isdisjoint(node.operands)):
                found.add(node)
            else:
                late.update(node.results)
        return found

    def is_update(self, node: Node) -> bool:
        is_outside = node.op is not None and node.op.origin.phase is Phase.OUTSIDE
        return is_outside and node not in self.forward

    @functools.cached_property
    def from_data(self) -> set[Value]:
        return self.descendants(self._data)

    def descendants(self, sources: Iterable[Value]) -> set[Value]:
        """Within one step: updated weights that a loop or a call carries over start afresh."""
        found = set(sources)
        pending = list(found)
        while pending:
            value = pending.pop()
            for node, _ in self.flow.consumers.get(value, ()):
                is_renewed = node.kind is Kind.CARRY and self.is_update(self.flow.producers[value])
                if node.kind is Kind.INPUT or is_renewed:
                    continue
                for result in node.results:
                    if result not in found:
                        found.add(result)
                        pending.append(result)
        return found

    def _meets_data(self, node: Node, value: Value) -> bool:
        if is_product(node) or is_lookup(node) or not self.from_data.isdisjoint(node.operands):
            return True
        size = math.prod(value.shape)
        grows = any(math.prod(result.shape) > size for result in node.results)
        return grows and node.kind is Kind.OP and node.op is not None and node.op.name not in _JOINS

    def visits(
        self, weight: Value, devices: int, among: Collection[Node] | None = None
    ) -> Iterator[Visit]:
        """The nodes from a weight up to those that apply it, for a split into `devices` parts."""
        pending, seen = [(weight, {dim: dim for dim in range(len(weight.shape))})], {weight}
        while pending:
            value, dims = pending.pop()
            for node, index in self.flow.consumers.get(value, ()):
                if node.kind is Kind.INPUT or (among is not None and node not in among):
                    continue
                rule = node.rule
                factors = {
                    own: factor
                    for own, dim in dims.items()
                    if (factor := major_factor(rule.operands[index], dim)) is not None
                    and rule.sizes[factor] % devices == 0
                }
                meets_data = self._meets_data(node, value)
                yield Visit(node, index, factors, meets_data)
                if meets_data or rule.reductions:  # A norm of the weight is not the weight.
                    continue
                if is_split_by_hand(node):
                    continue
                for result, held in zip(node.results, rule.results, strict=True):
                    if result not in seen:
                        seen.add(result)
                        onward = {own: dim_of(held, factor) for own, factor in factors.items()}
                        pending.append((result, {o: d for o, d in onward.items() if d is not None}))

    def gradient_path(self, weight: Value, dim: int) -> Iterator[tuple[Node, int, bool]]:
        """The nodes from a weight's new value back to those that sum its gradient over examples.

        Each comes with the factor of `dim` there, and with whether it is one of the latter.
        """
        pending, seen = [(new, dim) for new in self.flow.producers[weight].operands], set()
        while pending:
            value, dim = pending.pop()
            node = self.flow.producers[value]
            factor = major_factor(node.rule.results[node.results.index(value)], dim)
            if factor is None or node in seen or node in self.forward:
                continue
            seen.add(node)
            if node.rule.reductions:
                if not self.is_update(node):
                    yield node, factor, True
                continue
            yield node, factor, False
            for operand, held in zip(node.operands, node.rule.operands, strict=True):
                if (before := dim_of(held, factor)) is not None:
                    pending.append((operand, before))
