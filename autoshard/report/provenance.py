"""Finds the way that a mesh axis took from an annotation to a value.

Propagation keeps no history. But it only ever splits a node to match a neighbour, so what one
annotation split is connected: by values that are made and used split on the same dimension. The
shortest such path from any annotation is the explanation.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Placement
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.sharding.layout import Layout

PARTIAL = -1

# A weight is best explained by the forward pass, and optimizer state by its own parameter.
_LENGTHS = {Phase.OUTSIDE: 1, Phase.FORWARD: 8, Phase.BACKWARD: 64}


class Version(NamedTuple):
    """A value split on `dim`, or `PARTIAL`."""

    value: Value
    dim: int


Point = Node | Version


@dataclass(frozen=True)
class Seed:
    """Where an axis enters the program.

    Attributes:
        cause: A clause, like "Place('up') splits model.up.kernel".
        handicap: Makes it the explanation only of what others do not reach.
    """

    point: Point
    cause: str
    handicap: int = 0


class SplitPath(NamedTuple):
    seed: Seed
    ops: list[Op]


def axis_dim(placement: Placement, axis: str) -> int | None:
    if axis in placement.partial:
        return PARTIAL
    return next((dim for dim, axes in enumerate(placement.dims) if axis in axes), None)


class Provenance:
    """The shortest paths from the seeds of one axis."""

    def __init__(self, flow: Flow, layout: Layout, axis: str, seeds: Iterable[Seed]) -> None:
        self._flow, self._layout, self._axis = flow, layout, axis
        self._came_from: dict[Point, Point | Seed] = {}
        order = itertools.count()
        queue: list[tuple[int, int, Point, Point | Seed]] = sorted(
            (seed.handicap, next(order), seed.point, seed) for seed in seeds
        )
        while queue:
            distance, _, point, previous = heapq.heappop(queue)
            if point in self._came_from:
                continue
            self._came_from[point] = previous
            if isinstance(point, Node) and point.op:
                distance += _LENGTHS[point.op.phase]
            for neighbour in self._neighbours(point):
                if neighbour not in self._came_from:
                    heapq.heappush(queue, (distance, next(order), neighbour, point))

    def _taken(self, node: Node, index: int) -> int | None:
        """How `node` takes an operand, if it comes so or is a sum that is scattered so."""
        needed = axis_dim(self._layout.needed[node.uses[index]], self._axis)
        made = axis_dim(self._layout.of(node.inputs[index]), self._axis)
        return needed if made in (needed, PARTIAL) else None

    def _neighbours(self, point: Point) -> Iterator[Point]:
        """The points that the axis could have spread to.

        A partial sum is an effect and never a cause, so it is followed forwards only.
        """
        if isinstance(point, Node):
            for value in point.outputs:
                if (dim := axis_dim(self._layout.of(value), self._axis)) is not None:
                    yield Version(value, dim)
            for index, value in enumerate(point.inputs):
                if (dim := self._taken(point, index)) is not None and dim != PARTIAL:
                    yield Version(value, dim)
            return
        value, dim = point
        if dim != PARTIAL and axis_dim(self._layout.of(value), self._axis) == dim:
            yield self._flow.producers[value]
        for node, index in self._flow.consumers.get(value, ()):
            if self._taken(node, index) == dim:
                yield node

    def to(self, point: Point) -> SplitPath | None:
        """The operations from the nearest seed to `point`, in that order."""
        if point not in self._came_from:
            return None
        ops = []
        now: Point | Seed = point
        while not isinstance(now, Seed):
            if isinstance(now, Node) and now.op and now.kind is NodeKind.OP:
                ops.append(now.op)
            now = self._came_from[now]
        return SplitPath(now, ops[::-1])
