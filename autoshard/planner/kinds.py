"""Tells what each array of a per-device program is, by what flows where."""

import enum
from collections.abc import Iterable, Sequence

from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase

_SUMS_EXAMPLES = frozenset({*PRODUCTS, "reduce_sum"})


class Kind(enum.IntEnum):
    """In the order of `Memory`'s fields."""

    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER = 2
    ACTIVATION = 3
    GATHERED = 4


def region_operands(op: Op) -> Sequence[Value]:
    """What each region of `op` takes, before a scan slices it."""
    return op.inputs[1:] if op.name == "cond" else op.inputs


def mark_weights(graph: Graph, kinds: dict[Value, Kind]) -> None:
    """Adds what follows from weights and optimizer state alone. The rest are activations."""
    for op in graph.ops:
        for region in op.regions:
            pairs = zip(region.inputs, region_operands(op), strict=False)
            kinds.update({inner: kinds[outer] for inner, outer in pairs if outer in kinds})
            mark_weights(region, kinds)
        if op.name == "optimization_barrier" or op.regions:
            sources = op.regions[-1].outputs if op.regions else op.inputs
            pairs = zip(op.outputs, sources, strict=False)
            kinds.update({new: kinds[old] for new, old in pairs if old in kinds})
        elif found := [kinds[value] for value in op.inputs if value in kinds and value.shape]:
            kind = max(found, key=lambda kind: (kind is Kind.ACTIVATION, kind))
            if op.name == Move.ALL_GATHER and kind is Kind.PARAMETER:
                kind = Kind.GATHERED
            kinds.update(dict.fromkeys(op.outputs, kind))


def mark_gradients(graph: Graph, outputs: Iterable[Value], kinds: dict[Value, Kind]) -> None:
    """Walks back from `outputs` to the operations that sum over the examples."""

    def mark(values: Iterable[Value]) -> None:
        for value in values:
            if value.shape and kinds.get(value, Kind.ACTIVATION) is Kind.ACTIVATION:
                kinds[value] = Kind.GRADIENT

    mark(outputs)
    for op in reversed(graph.ops):
        marked = [i for i, value in enumerate(op.outputs) if kinds.get(value) is Kind.GRADIENT]
        phase = op.origin.phase
        if not marked:
            continue
        if op.regions:
            body = op.regions[-1]
            mark_gradients(body, [body.outputs[i] for i in marked], kinds)
            pairs = zip(body.inputs, region_operands(op), strict=False)
            mark(outer for inner, outer in pairs if kinds.get(inner) is Kind.GRADIENT)
        elif op.name == "optimization_barrier":
            mark(op.inputs[i] for i in marked)
        elif op.name.startswith("scatter"):
            mark(op.inputs[:1])
        elif phase is Phase.OUTSIDE or op.name not in _SUMS_EXAMPLES:
            mark(op.inputs)
