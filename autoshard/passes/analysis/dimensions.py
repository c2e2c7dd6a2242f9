"""Follows dimensions of a value through the rules of the nodes around it."""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from autoshard.ir.graph import Value
from autoshard.ir.placement import divides
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.rules.rule import Dims, dim_of


class Direction(enum.Flag):
    DOWN = enum.auto()  # To the nodes that read a value, and on to their outputs.
    UP = enum.auto()  # To the node that makes it, and on to its inputs.
    BOTH = DOWN | UP


class Visit(NamedTuple):
    """A walk's arrival at a node, by way of `value`.

    Attributes:
        operand: Which of the node's inputs the value is; None if the node makes it.
        dims: Where each of the followed dimensions lies in the value, if it came this far.
        factors: The node's factor for each of those that it could keep split.
    """

    node: Node
    value: Value
    operand: int | None
    dims: Mapping[int, int]
    factors: Mapping[int, int]


def _ends(
    flow: Flow, value: Value, direction: Direction
) -> Iterator[tuple[Node, int | None, Dims]]:
    if direction is not Direction.DOWN and (maker := flow.producers.get(value)):
        yield maker, None, maker.rule.results[maker.outputs.index(value)]
    if direction is not Direction.UP:
        for node, index in flow.consumers.get(value, ()):
            yield node, index, node.rule.operands[index]


def _exits(node: Node, direction: Direction) -> Iterable[tuple[Value, Dims]]:
    if direction is Direction.DOWN:
        return zip(node.outputs, node.rule.results, strict=True)
    if direction is Direction.UP:
        return zip(node.inputs, node.rule.operands, strict=True)
    return node.sides()


def walk(
    flow: Flow,
    start: Value,
    dims: Iterable[int],
    crosses: Callable[[Visit], object],
    direction: Direction = Direction.DOWN,
    parts: int = 1,
) -> Iterator[Visit]:
    """Each node that the `dims` of `start` reach, where a split of them would be passed on.

    Args:
        crosses: Says whether to go on through a node. No walk goes through the step's inputs.
        parts: A factor carries a dimension only if it divides into so many.
    """
    pending = [(start, {dim: dim for dim in dims})]
    seen: set[Hashable] = {(start, *pending[0][1].items())}
    while pending:
        value, lying = pending.pop()
        for node, operand, held in _ends(flow, value, direction):
            factors = {
                own: held[dim][0]
                for own, dim in lying.items()
                if held[dim] and divides(node.rule.sizes[held[dim][0]], parts)
            }
            yield (visit := Visit(node, value, operand, lying, factors))
            crossing = node, *factors.items()
            if node.kind is NodeKind.INPUT or crossing in seen or not crosses(visit):
                continue
            seen.add(crossing)
            for other, theirs in _exits(node, direction):
                onward = {
                    own: d for own, f in factors.items() if (d := dim_of(theirs, f)) is not None
                }
                if (key := (other, *onward.items())) not in seen:
                    seen.add(key)
                    pending.append((other, onward))
