"""What follows from what. The vertices are a graph's operations or a flow's nodes, in order."""

from collections.abc import Callable, Container, Iterable
from typing import Generic, TypeVar

from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.analysis.flow import Node

Vertex = TypeVar("Vertex", Op, Node)


def descendants(vertices: Iterable[Vertex], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the values that the vertices compute from them."""
    found = set(sources)
    for vertex in vertices:
        if not found.isdisjoint(vertex.inputs):
            found.update(vertex.outputs)
    return found


def ancestors(
    vertices: Iterable[Vertex], ends: Iterable[Vertex], barred: Container[Vertex] = ()
) -> set[Vertex]:
    """`ends`, and the vertices that lead to one other than through the `barred` vertices."""
    makers = {
        value: vertex for vertex in vertices if vertex not in barred for value in vertex.outputs
    }
    found = set(ends)
    pending = list(found)
    while pending:
        for value in pending.pop().inputs:
            if (maker := makers.get(value)) is not None and maker not in found:
                found.add(maker)
                pending.append(maker)
    return found


class Gradients(Generic[Vertex]):
    """The backward pass, and all that follows from it.

    Args:
        per_example: Vertices on single examples. One that reads an update is the model running
            again, and starts afresh.
        unless: Says of a vertex, given the values found so far, that it is to be left out.

    Attributes:
        vertices: Those of the backward pass, and those that follow. They make `values`.
        updates: Of those that follow, the ones outside any derivative and not per-example.
        updated: The results of all that follow and are not per-example, such as new weights.
    """

    def __init__(
        self,
        vertices: Iterable[Vertex],
        per_example: Container[Vertex] = (),
        unless: Callable[[Vertex, set[Value]], bool] = lambda vertex, found: False,
    ) -> None:
        self.vertices: set[Vertex] = set()
        self.updates: set[Vertex] = set()
        self.values: set[Value] = set()
        self.updated: set[Value] = set()
        for vertex in vertices:
            runs_again = vertex in per_example and not self.updated.isdisjoint(vertex.inputs)
            follows = not (runs_again or self.values.isdisjoint(vertex.inputs))
            if not (follows or differentiates(vertex)) or unless(vertex, self.values):
                continue
            self.vertices.add(vertex)
            self.values.update(vertex.outputs)
            if follows and vertex not in per_example and vertex.phase is not Phase.BACKWARD:
                self.updated.update(vertex.outputs)
                if vertex.phase is Phase.OUTSIDE:
                    self.updates.add(vertex)


def differentiates(vertex: Op | Node) -> bool:
    """Whether it is, or holds, a part of a backward pass."""
    if isinstance(vertex, Op) and vertex.regions:
        return any(op.phase is Phase.BACKWARD for op in (vertex, *vertex.inner_ops()))
    return vertex.phase is Phase.BACKWARD
