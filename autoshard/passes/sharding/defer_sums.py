"""Decides which nodes work on partial sums, so that several sums share one reduction.

The cotangents of q, k and v are each a partial sum over the tensor axis. Adding them first and
reducing once sends a third of the bytes. A sum is put off only along a chain of linear nodes that
is its only use, and only if the chain gains something: it meets another partial sum, shrinks,
leaves a loop, or can end in a reduce-scatter.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

from autoshard.ir.graph import Value
from autoshard.ir.placement import AxisSizes
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.analysis.scaling import scales_each_term_alike
from autoshard.passes.sharding.propagation import Splits
from autoshard.rules.manual import EDGES
from autoshard.rules.rule import Split

Deferred = Mapping[Node, Mapping[str, tuple[int, ...]]]
"""For a node and an axis, the operands that it takes as partial sums."""

_ADDITIONS = ("add", "add_any")
_PADDING = {"pad": 0, "dynamic_update_slice": 1}
"""With the operand that each puts into a larger array."""


def without_axis(split: Split, axis: str) -> Split:
    return tuple(tuple(other for other in axes if other != axis) for axes in split)


class _AxisSums:
    def __init__(
        self, flow: Flow, splits: Splits, axis: str, sizes: AxisSizes, is_staged: bool
    ) -> None:
        self._flow, self._splits = flow, splits
        self._axis, self._sizes, self._is_staged = axis, sizes, is_staged
        self._arrivals: dict[Node, set[int]] = defaultdict(set)

    def _factor(self, node: Node) -> int | None:
        """None too where the axis is on two, and so exchanges a routed product's rows."""
        factors = [f for f, axes in enumerate(self._splits[node]) if self._axis in axes]
        return factors[0] if len(factors) == 1 else None

    def _is_split(self, value: Value) -> bool:
        producer = self._flow.producers.get(value)
        if producer is None or self._arrivals.get(producer):
            return False
        split, dims = self._splits[producer], producer.rule.results[producer.outputs.index(value)]
        return any(self._axis in split[factor] for factors in dims for factor in factors)

    def _only_linear_use(self, value: Value) -> tuple[Node, int] | None:
        """The node that could take `value` as a partial sum, and which operand it is there."""
        uses = self._flow.consumers.get(value, ())
        if len(uses) != 1:
            return None
        node, index = uses[0]
        if node.is_closed_to(self._axis) or not any(index in g for g in node.rule.linear):
            return None
        is_exchange = node.op is not None and node.op.params.get("crosses")
        if is_exchange and self._axis == TIME and not node.in_region:
            return None  # It would send for each micro-batch.
        result, name = node.outputs[0], node.name
        joined = node.inputs if name in ("concatenate", "stack") else [value]
        grows = result.size > sum(part.size for part in joined)
        if name in EDGES:  # Only the array's description changes.
            grows = False
        is_tile = grows and node in self._tiles
        changes_dtype = result.dtype != value.dtype and name != "convert_element_type"
        if changes_dtype or (grows and node.kind is not NodeKind.STACKED and not is_tile):
            return None
        if not scales_each_term_alike(self._flow, node, index):
            return None
        if self._factor(node) is None:
            return node, index
        # It was split for the sake of a later use, which can scatter the merged sum as well.
        unsplit = without_axis(self._splits[node], self._axis)
        if node.kind is not NodeKind.OP or not node.rule.fits(unsplit, self._sizes):
            return None
        return node, index

    @functools.cached_property
    def _tiles(self) -> set[Node]:
        """The nodes that pad a part of an array, where the padded parts add up to fill it.

        That is the gradient of a stack that is read one `w[i]` at a time.
        """
        parts: dict[Node, dict[Node, int]] = defaultdict(dict)
        for node in self._flow.nodes:
            if node.name not in _PADDING or self._axis == TIME:
                continue
            size, total = math.prod(node.inputs[_PADDING[node.name]].shape), node
            while len(uses := self._flow.consumers.get(total.outputs[-1], [])) == 1:
                user = uses[0][0]
                if user.op is None or not (
                    user.kind is NodeKind.CARRY or user.op.name in _ADDITIONS
                ):
                    break
                size, total = size * user.op.params.get("length", 1), user
                if user.kind is NodeKind.CARRY:
                    break
            parts[total][node] = size
        return {
            node
            for total, sizes in parts.items()
            if sum(sizes.values()) >= total.outputs[0].size
            for node in sizes
        }

    def _group(self, node: Node, index: int) -> tuple[int, ...]:
        return next(group for group in node.rule.linear if index in group)

    def _accumulation(self, carry: Node) -> list[tuple[Node, int]] | None:
        """The chain from a carry's input to its output, if the loop only adds to it."""
        value, *others, _ = carry.outputs
        if any(self._flow.consumers.get(other) for other in others):
            return None
        chain: list[tuple[Node, int]] = []
        while (use := self._only_linear_use(value)) is not None:
            chain.append(use)
            if use[0] is carry:
                return chain if use[1] == 1 else None
            if use[0].kind is NodeKind.CARRY:
                if use[1] != 0 or (inner := self._accumulation(use[0])) is None:
                    return None
                chain += inner
            value = use[0].outputs[-1]
        return None

    def _follow(self, value: Value) -> None:
        """Notes how far a partial sum could travel."""
        dtype, source = value.dtype, self._flow.producers[value]
        is_repeated = self._sizes.get(TIME, 1) > 1 and any(
            TIME in self._splits[source][factor] for factor in source.rule.reductions
        )
        while (use := self._only_linear_use(value)) is not None:
            node, index = use
            is_widened = value.dtype != dtype and self._axis != TIME
            if node.kind is NodeKind.STACKED and is_widened and not is_repeated:
                return  # It would only send more for leaving the loop.
            if node.kind is NodeKind.CARRY:
                chain = self._accumulation(node) if index == 1 else None
                if chain is None:
                    return
                for link, operand in chain:
                    self._arrivals[link].add(operand)
            else:
                was_reached = bool(self._arrivals[node])
                self._arrivals[node].add(index)
                if was_reached:
                    return
            value = node.outputs[-1]

    def _partial_operands(self, node: Node) -> list[int]:
        arrived = sorted(self._arrivals.get(node, ()))
        return [i for i in arrived if i in self._group(node, arrived[0])]

    def choose(self) -> dict[Node, tuple[int, ...]]:
        sources: set[Node] = set()
        for node in self._flow.nodes:
            if node.rule.reductions and node.rule.reductions.get(self._factor(node)) == "sum":  # type: ignore[arg-type]
                sources.add(node)
                for value in node.outputs:
                    if not self._is_split(value):
                        self._follow(value)
        usable: set[Node] = set()
        for node in self._flow.nodes:
            if self._arrivals.get(node) and node not in sources:
                if any(map(self._is_split, node.inputs)) or self._would_wait(node):
                    self._retract(node)
                else:
                    usable.add(node)
        pending = [node for node in usable if self._gains(node)]
        chosen: dict[Node, tuple[int, ...]] = {}
        while pending:
            node = pending.pop()
            if node in usable and node not in chosen and (operands := self._partial_operands(node)):
                chosen[node] = self._group(node, operands[0])
                pending += [self._flow.producers[node.inputs[i]] for i in operands]
        return chosen

    def _would_wait(self, node: Node) -> bool:
        """Whether a sum that passed through the node might wait for another.

        Over time, a sum is not put off past an operand that may need a finished sum itself.
        """
        if self._axis != TIME or node.in_region or node.kind is not NodeKind.OP:
            return False
        partial = self._partial_operands(node)
        return any(value.literal is None for i, value in enumerate(node.inputs) if i not in partial)

    def _retract(self, node: Node) -> None:
        """Takes back the partial sums that were to pass through a node with a split operand."""
        self._arrivals[node].clear()
        for consumer, index in self._flow.consumers.get(node.outputs[-1], ()):
            if index in self._arrivals[consumer]:
                self._arrivals[consumer].remove(index)
                if not self._arrivals[consumer]:
                    self._retract(consumer)

    def _gains(self, node: Node) -> bool:
        operands = self._partial_operands(node)
        if not operands:
            return False
        if self._axis == TIME and node.op is not None and node.op.regions:
            return True
        if self._axis == TIME and self._is_staged:
            return False  # Each stage accumulates its own part of a tied gradient.
        shrinks = node.outputs[0].size < math.prod(node.inputs[operands[0]].shape)
        if len(operands) > 1 or shrinks or node.kind in (NodeKind.CARRY, NodeKind.STACKED):
            return True
        return self._axis != TIME and self._allows_scatter(node, operands[0])

    def _takes_split(self, node: Node, index: int) -> bool:
        factor = self._factor(node)
        return any(factor in factors for factors in node.rule.operands[index])

    def _allows_scatter(self, node: Node, index: int) -> bool:
        """Whether the node needs its operand whole, though all users want its result in shards."""
        uses = self._flow.consumers.get(node.outputs[0], ())
        if node.name in _PADDING or self._takes_split(node, index):
            return False
        return all(self._takes_split(*use) for use in uses)


def defer_sums(
    flow: Flow, splits: Splits, sizes: AxisSizes, is_staged: bool = False
) -> tuple[Splits, Deferred]:
    """The splits, less the axes along which a node now works on partial sums, and those nodes."""
    splits = dict(splits)
    deferred: dict[Node, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for axis in (axis for axis, size in sizes.items() if size > 1 or axis == TIME):
        for node, group in _AxisSums(flow, splits, axis, sizes, is_staged).choose().items():
            deferred[node][axis] = group
            splits[node] = without_axis(splits[node], axis)
    return splits, deferred
