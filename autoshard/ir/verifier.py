"""Checks what every pass may assume of a graph."""

from collections.abc import Iterable

from autoshard.ir.graph import Graph, Value
from autoshard.ir.printer import format_type


def verify(graph: Graph) -> None:
    """Raises if a value is defined twice, or used before its definition or outside its region."""
    defined: set[Value] = set()

    def define(values: Iterable[Value], where: str) -> None:
        for value in values:
            if value in defined:
                raise AssertionError(f"{where} defines a {format_type(value)} a second time")
            defined.add(value)

    def use(values: Iterable[Value], where: str) -> None:
        for value in values:
            if value.literal is None and value not in defined:
                raise AssertionError(f"{where} uses a {format_type(value)} that is not defined")

    define(graph.inputs, "the graph")
    for op in graph.ops:
        use(op.inputs, op.name)
        define(op.outputs, op.name)
        for region in op.regions:
            verify(region)
    use(graph.outputs, "the graph's result")
