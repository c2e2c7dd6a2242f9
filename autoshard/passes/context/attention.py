"""Decides how attention, the work on pairs of positions, is split along a sequence.

Either each device keeps its queries and gathers the keys and values, or the sequence is exchanged
for heads on the way in and back on the way out. Both move keys and values before they are
repeated for groups of heads.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autoshard.ir.graph import Value
from autoshard.ir.placement import AxisSizes, group_size
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.passes.lineage import Lineage, dim_of, is_product, major_factor
from autoshard.passes.propagate import Guide, Splits
from autoshard.rules.rule import Dims

Factors = Mapping[Node, tuple[int, ...]]

_REARRANGES = frozenset(
    {"reshape", "transpose", "broadcast_in_dim", "squeeze", "convert_element_type", "reduce_sum"}
)


def _sides(node: Node) -> Iterator[tuple[Value, Dims]]:
    yield from zip(node.operands, node.rule.operands, strict=True)
    yield from zip(node.results, node.rule.results, strict=True)


def _flood(flow: Flow, start: Node, factors: tuple[int, ...]) -> dict[Node, tuple[int, ...]]:
    """The nodes that are joined to `start` by values with all of `factors`."""
    found, pending, seen = {start: factors}, [start], set()
    while pending:
        node = pending.pop()
        for value, dims in _sides(node):
            lying = [dim for factor in found[node] if (dim := dim_of(dims, factor)) is not None]
            if len(lying) < len(factors) or value in seen:
                continue
            seen.add(value)
            for other in (flow.producers[value], *(n for n, _ in flow.consumers.get(value, ()))):
                held = next(held for v, held in _sides(other) if v is value)
                theirs = tuple(held[dim][0] for dim in lying if held[dim])
                if other not in found and len(theirs) == len(factors):
                    found[other] = theirs
                    pending += [] if other.kind is Kind.INPUT else [other]
    return found


def _queries_first(pairs: Factors, order: Mapping[Node, int]) -> Factors:
    """Keys are what a softmax sums over or, without one, the first product."""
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
        return node.rule.sizes[factor] % parts == 0

    def _heads(self, scores: Node) -> int | None:
        """What the product maps over, apart from the rows of the batch."""
        assert scores.op is not None
        _, (mapped, _) = scores.op.params["dimension_numbers"]
        factors = (major_factor(scores.rule.operands[0], dim) for dim in mapped if dim)
        return next((f for f in factors if f is not None and self._has_room(scores, f)), None)

    def _next(self, value: Value, is_result: bool) -> Node | None:
        users = [node for node, _ in self._flow.consumers.get(value, ())]
        node = (users[0] if len(users) == 1 else None) if is_result else self._flow.producers[value]
        is_view = node is not None and node.op is not None and node.op.name in _REARRANGES
        return node if is_view else None

    def _narrowest(self, end: _End, dim: int, must_divide: bool) -> _End:
        """Moves away from the product for as long as `dim` and the sequence survive."""
        value, sequence, between = end.value, end.sequence_dim, {}
        while (node := self._next(value, end.is_result)) is not None:
            (_, near), (value, far) = list(_sides(node))[:: 1 if end.is_result else -1]
            factor = major_factor(near, dim)
            onward, along = dim_of(far, factor), dim_of(far, major_factor(near, sequence))
            if factor is None or onward is None or along is None:
                break
            if must_divide and not self._has_room(node, factor):
                break
            between[node], dim, sequence = factor, onward, along
            if value.nbytes < end.value.nbytes:
                end = end._replace(value=value, sequence_dim=sequence, between=dict(between))
        return end

    def _ends(self, region: Factors) -> Iterator[tuple[Node, _End]]:
        """With a third factor for heads, ends are followed only as far as those divide."""
        for node, (queries, keys, *heads) in region.items():
            for place, (value, dims) in enumerate(_sides(node) if is_product(node) else ()):
                query_dim, key_dim = dim_of(dims, queries), dim_of(dims, keys)
                sequence = key_dim if query_dim is None else query_dim
                followed = dim_of(dims, heads[0]) if heads else sequence
                if sequence is not None and followed is not None and None in (query_dim, key_dim):
                    end = _End(value, sequence, {}, query_dim is None, place >= len(node.operands))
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
                node.results[0].nbytes
                for node in pairs
                if node.kind is Kind.INPUT and node.results[0] in self._lineage.from_data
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
    order = {node: place for place, node in enumerate(lineage.flow.nodes)}
    for node, factors in scores.items():
        if node not in guide.factors:
            pairs = _queries_first(_flood(lineage.flow, node, factors), order)
            attention.settle(pairs, [other for other in pairs if other in scores], guide)
    return guide
