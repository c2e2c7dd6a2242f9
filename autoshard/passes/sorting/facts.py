"""Carries what is known of each value through a graph, into its regions and out of them.

A residual leaves a scan stacked, and the backward scan takes it a slice at a time. Slice `i` is
what iteration `i` made, so what held there holds again. Likewise for two conds with one index.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autoshard.ir.graph import Graph, Op, Value
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.terms import Term, Terms

_PASS_THROUGH = ("optimization_barrier", "constraint")


class Order(NamedTuple):
    """A sort's permutation. `ties` tells apart sorts that may break them differently."""

    keys: tuple[Term, ...]
    rows: int
    ties: Op | None


class Permuted(NamedTuple):
    """Says that the step's own array is the rewritten one with its rows permuted.

    Attributes:
        power: How often by `order`: 1 for sorted rows, and -1 for the inverse.
        stride: The number of elements from one row to the next.
    """

    order: Order
    power: int
    stride: int


class Tally(NamedTuple):
    """Says that an array, summed over all dimensions but `dim`, counts the rows of each group.

    Attributes:
        groups: Each row's group.
        most: No element is larger.
    """

    groups: Term
    dim: int
    most: int


class Fact(NamedTuple):
    """What is known of a value.

    Attributes:
        uniform: The dimensions along which it doesn't change.
        parts: Of a scan's stacked result, what holds of each slice. Of a cond's result, what holds
            after each branch. Only control flow with the same `key` may rely on them.
    """

    term: Term
    uniform: frozenset[int] = frozenset()
    permuted: Permuted | None = None
    tally: Tally | None = None
    parts: tuple["Fact", ...] = ()
    key: Hashable = None

    @property
    def orders(self) -> set[Order]:
        """Those that it, or a part of it, is permuted by."""
        own = {self.permuted.order} if self.permuted else set()
        return own.union(*(part.orders for part in self.parts))


class Facts:
    """Finds each value's term. Subclasses find more, and may rewrite operations on the way."""

    def __init__(self) -> None:
        self.terms, self._depth = Terms(), 0
        self.known: dict[Value, Fact] = {}

    def of(self, value: Value) -> Fact:
        if value not in self.known:
            self.known[value] = Fact(self.terms.unknown(value))
        return self.known[value]

    def run(self, graph: Graph) -> Graph:
        return graph.with_ops([new for op in graph.ops for new in self.visit(op)])

    def visit(self, op: Op) -> list[Op]:
        """Notes the facts of an operation's results, and returns what stands for it."""
        if op.name in ("scan", "while"):
            return [self._loop(op)]
        if op.name == "cond":
            return [self._cond(op)]
        if op.name in _PASS_THROUGH:
            self.known.update(zip(op.outputs, map(self.of, op.inputs), strict=True))
        elif op.regions:
            self.lose_track(op, op.inputs)
        else:
            return self.visit_plain(op)
        return [op]

    def visit_plain(self, op: Op) -> list[Op]:
        """The same for an operation that computes."""
        terms = self.terms.of_results(op, [self.of(value).term for value in op.inputs])
        self.known.update(zip(op.outputs, map(Fact, terms), strict=True))
        return [op]

    def lose_track(self, op: Op, values: Sequence[Value]) -> None:
        """Called for the values whose facts `op` doesn't pass on."""

    def _joined(self, parts: Sequence[Fact], key: Hashable, result: Value) -> Fact:
        operands, limits = [part.term for part in parts], bounds.of_dtype(result.dtype)
        term = self.terms.make("joined", operands, (key, result.shape), limits)
        return Fact(term, parts=tuple(parts), key=key)

    def _slice_of(self, scan: Op, stack: Value) -> Fact:
        fact = self.of(stack)
        if fact.parts and fact.key == self._depth:
            return fact.parts[0]
        self.lose_track(scan, [stack])
        details = self._depth, stack.shape[0]
        return Fact(self.terms.make("slice of", [fact.term], details, fact.term.bounds))

    def _loop(self, op: Op) -> Op:
        start, carried = op.params["constants"], op.params["carried"]
        self._depth += 1
        slices = [self._slice_of(op, stack) for stack in op.inputs[start + carried :]]
        for region in op.regions:
            self.known.update(zip(region.inputs, map(self.of, op.inputs[:start]), strict=False))
            self.known.update(zip(region.inputs[start + carried :], slices, strict=True))
        regions = tuple(map(self.run, op.regions))
        results = regions[-1].outputs
        self.lose_track(op, [*op.inputs[start : start + carried], *results[:carried]])
        for inside, stack in zip(results[carried:], op.outputs[carried:], strict=True):
            self.known[stack] = self._joined([self.of(inside)], self._depth, stack)
        self._depth -= 1
        return op.rewired(op.inputs, regions=regions)

    def _cond(self, op: Op) -> Op:
        key = self.of(op.inputs[0]).term, len(op.regions)
        for branch, region in enumerate(op.regions):
            for inside, fact in zip(region.inputs, map(self.of, op.region_operands), strict=True):
                self.known[inside] = fact.parts[branch] if fact.key == key else fact
        regions = tuple(map(self.run, op.regions))
        for position, result in enumerate(op.outputs):
            parts = [self.of(region.outputs[position]) for region in regions]
            self.known[result] = self._joined(parts, key, result)
        return op.rewired(op.inputs, regions=regions)
