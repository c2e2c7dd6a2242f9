"""Guesses which kernels XLA makes of a per-device graph, and which arrays they keep in memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from autoshard.ir.collectives import COLLECTIVES
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value

_ALIASES = frozenset({"reshape", "squeeze", "name", "copy", "optimization_barrier", "transpose"})
_UNFUSED = frozenset({*PRODUCTS, *COLLECTIVES, "optimization_barrier", "sort"})


@dataclass(slots=True)
class Kernel:
    """`op` with whatever is fused into it. It reads and writes arrays in memory."""

    op: Op
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]


@dataclass(frozen=True)
class Fused:
    """A graph as kernels. `outputs` has the array that holds each of the graph's outputs."""

    graph: Graph
    kernels: list[Kernel]
    outputs: list[Value]


def fuse(graph: Graph) -> Fused:
    users = Counter(value for op in graph.ops for value in set(op.inputs))
    stored = set(graph.outputs)
    for op in reversed(graph.ops):
        if op.regions or op.name in _UNFUSED or (op.name in _ALIASES and op.outputs[0] in stored):
            stored.update(op.inputs)
    roots: dict[Value, tuple[Value, ...]] = {}

    def sources(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple({r: None for v in values if v.literal is None for r in roots.get(v, (v,))})

    kernels = []
    for op in graph.ops:
        if op.name in _ALIASES:
            roots.update({b: sources([a]) for a, b in zip(op.inputs, op.outputs, strict=False)})
            continue
        reads = sources(op.inputs)
        if len(op.outputs) == 1 and not op.regions and op.name not in _UNFUSED:
            (result,) = op.outputs
            count, size = users[result], sum(value.nbytes for value in reads)
            is_cheaper = (count - 1) * size <= (count + 1) * result.nbytes and len(reads) < 16
            if result not in stored and is_cheaper and not op.name.startswith("reduce_"):
                roots[result] = reads
                continue
        kernels.append(Kernel(op, reads, op.outputs))
    return Fused(graph, kernels, [next(iter(sources([v])), v) for v in graph.outputs])
