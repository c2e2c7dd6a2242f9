"""Decides how attention, the work on pairs of positions, is split along a sequence.

Either each device keeps its queries and gathers the keys and values, or the sequence is exchanged
for heads on the way in and back on the way out. Both move keys and values before they are
repeated for groups of heads.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autoshard.ir.graph import Value
from autoshard.ir.operations import CAST, RESHAPES, Intrinsic
from autoshard.ir.placement import AxisSizes, divides, group_size
from autoshard.passes.analysis.dimensions import Direction, Visit, walk
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.analysis.lineage import Lineage, is_product
from autoshard.passes.sharding.propagation import Guide, Splits
from autoshard.rules.rule import dim_of, major_factor

Factors = Mapping[Node, tuple[int, ...]]

_REARRANGES = RESHAPES | {CAST, Intrinsic.TAKE, "reduce_sum"}
"""The sum is the transpose of repeating keys for their group of heads."""


def _flood(flow: Flow, scores: Node, factors: tuple[int, ...]) -> dict[Node, tuple[int, ...]]:
    """The nodes that are joined to a product by values with all of `factors`, with theirs."""
    dims = [dim for dim in (dim_of(scores.rule.results[0], f) for f in factors) if dim is not None]

    def has_all(visit: Visit) -> bool:
        return len(visit.factors) == len(factors)

    found = {scores: factors}
    for visit in filter(has_all, walk(flow, scores.outputs[0], dims, has_all, Direction.BOTH)):
        found.setdefault(visit.node, tuple(visit.factors.values()))
    return found


def _queries_first(pairs: Factors, order: Mapping[Node, int]) -> Factors:
    """Orders each pair. Keys are what a softmax sums over or, without one, the first product."""
    sums = [
        (is_product(node), order[node], first in node.rule.reductions)
        for node, (first, second) in pairs.items()
        if (first in node.rule.reductions) != (second in node.rule.reductions)
    ]
    keys_are_first = bool(sums) and min(sums)[2]
    return {node: pair[::-1] if keys_are_first else pair for node, pair in pairs.items()}


class _End(NamedTuple):
    """Where queries, keys, values or a result enter or leave, at their smallest.

    Attributes:
        between: The nodes from there to the product, with the factor that was followed.
    """

    value: Value
    sequence_dim: int
    between: dict[Node, int]
    is_keys: bool
    is_result: bool


class _Attention:
    def __init__(self, lineage: Lineage, splits: Splits, sizes: AxisSizes, devices: int) -> None:
        self._lineage, self._flow = lineage, lineage.flow
        self._splits, self._sizes, self._devices = splits, sizes, devices

    def _has_room(self, node: Node, factor: int) -> bool:
        parts = group_size(self._splits[node][factor], self._sizes) * self._devices
        return divides(node.rule.sizes[factor], parts)

    def _heads(self, scores: Node) -> int | None:
        """What the product maps over, apart from the rows of the batch."""
        assert scores.op is not None
        _, (mapped, _) = scores.op.params["dimension_numbers"]
        factors = (major_factor(scores.rule.operands[0], dim) for dim in mapped if dim)
        return next((f for f in factors if f is not None and self._has_room(scores, f)), None)

    def _narrowest(self, end: _End, dim: int, must_divide: bool) -> _End:
        """Moves away from the product for as long as `dim` and the sequence survive."""
        sequence, between = end.sequence_dim, dict[Node, int]()
        direction = Direction.DOWN if end.is_result else Direction.UP
        for visit in walk(self._flow, end.value, (dim, sequence), lambda _: True, direction):
            node, value, factor = visit.node, visit.value, visit.factors.get(dim)
            if dim not in visit.dims or sequence not in visit.dims:
                break
            if value.nbytes < end.value.nbytes:
                end = end._replace(
                    value=value, sequence_dim=visit.dims[sequence], between=dict(between)
                )
            forks = end.is_result and len(self._flow.consumers[value]) > 1
            if forks or node.name not in _REARRANGES or factor is None:
                break
            if must_divide and not self._has_room(node, factor):
                break
            between[node] = factor
        return end

    def _ends(self, region: Factors) -> Iterator[tuple[Node, _End]]:
        """Each product's ends. With a factor for heads, they go only as far as those divide."""
        for node, (queries, keys, *heads) in region.items():
            for side, (value, dims) in enumerate(node.sides() if is_product(node) else ()):
                query_dim, key_dim = dim_of(dims, queries), dim_of(dims, keys)
                sequence = key_dim if query_dim is None else query_dim
                followed = dim_of(dims, heads[0]) if heads else sequence
                if sequence is not None and followed is not None and None in (query_dim, key_dim):
                    end = _End(value, sequence, {}, query_dim is None, side >= len(node.inputs))
                    yield node, self._narrowest(end, followed, bool(heads))

    def _forward_bytes(self, ends: Sequence[tuple[Node, _End]]) -> int:
        return sum(v.nbytes for v in {end.value for n, end in ends if n in self._lineage.forward})

    def _by_heads(self, pairs: Factors, scores: Sequence[Node]) -> Factors | None:
        region: dict[Node, tuple[int, ...]] = {}
        for node in scores:
            if node not in region:
                if (heads := self._heads(node)) is None:
                    return None
                region |= _flood(self._flow, node, (*pairs[node], heads))
        return region

    def settle(self, pairs: Factors, scores: Sequence[Node], guide: Guide) -> None:
        gathered = [(node, end) for node, end in self._ends(pairs) if end.is_keys]
        if (region := self._by_heads(pairs, scores)) is not None:
            exchanged = list(self._ends(region))
            # Masks have no heads, so one that comes with the batch would be gathered.
            masks = sum(
                node.outputs[0].nbytes
                for node in pairs
                if node.kind is NodeKind.INPUT and node.outputs[0] in self._lineage.from_data
            )
            sent = self._forward_bytes(exchanged) / self._devices + masks / 2
            if sent < self._forward_bytes(gathered):
                guide.factors |= {n: region[n][2] if n in region else None for n in pairs}
                for _, end in exchanged:
                    guide.factors |= end.between
                    if end.is_result:
                        guide.seen_as[end.value] = end.sequence_dim
                return
        guide.factors |= {node: queries for node, (queries, _) in pairs.items()}
        for _, end in gathered:
            guide.factors |= {} if end.is_result else dict.fromkeys(end.between)


def guide_attention(
    lineage: Lineage, scores: Factors, splits: Splits, sizes: AxisSizes, devices: int
) -> Guide:
    """Settles each product in `scores`, given with its two sequence factors, and all around it.

    Layers that share a mask decide together.
    """
    attention, guide = _Attention(lineage, splits, sizes, devices), Guide()
    order = {node: position for position, node in enumerate(lineage.flow.nodes)}
    for node, factors in scores.items():
        if node not in guide.factors:
            pairs = _queries_first(_flood(lineage.flow, node, factors), order)
            attention.settle(pairs, [other for other in pairs if other in scores], guide)
    return guide
