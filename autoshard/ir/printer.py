"""A graph as text, for debugging and for tests of passes."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autoshard.ir.graph import Graph, Value


def format_type(value: Value) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def format_graph(graph: Graph) -> str:
    numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

    def uses(values: Iterable[Value]) -> str:
        return ", ".join(f"%{numbers[v]}" if v.literal is None else str(v.literal) for v in values)

    def definitions(values: Iterable[Value]) -> str:
        return ", ".join(f"%{numbers[v]}: {format_type(v)}" for v in values)

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}graph({definitions(graph.inputs)}):"
        for op in graph.ops:
            axes = f"{list(op.params['axes'])}" if "axes" in op.params else ""
            yield f"{indent}  {definitions(op.outputs)} = {op.name}{axes}({uses(op.inputs)})"
            for region in op.regions:
                yield from lines(region, indent + "    ")
        yield f"{indent}  return {uses(graph.outputs)}"

    return "\n".join(lines(graph, ""))
