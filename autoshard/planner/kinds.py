"""Tells what each array of a per-device program is, by what flows where."""

import enum
from collections.abc import Iterable, Mapping, Sequence

from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.origin import Phase
from autoshard.passes.compile import Partitioned
from autoshard.passes.pipeline.stages import Staged

_SUMS_EXAMPLES = frozenset({*PRODUCTS, "reduce_sum"})


class Kind(enum.IntEnum):
    """In the order of `Memory`'s fields."""

    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER = 2
    ACTIVATION = 3
    GATHERED = 4


Kinds = dict[Value, Kind]
"""Values that it lacks are activations."""

_PRECEDENCE = [Kind.PARAMETER, Kind.OPTIMIZER, Kind.GATHERED, Kind.ACTIVATION].index


def _region_inputs(op: Op, region: Graph) -> Iterable[tuple[Value, Value]]:
    """Each input of `region`, with the operand that it is, or is a slice of."""
    return zip(region.inputs, op.inputs[1:] if op.name == "cond" else op.inputs, strict=False)


def _pass_on(pairs: Iterable[tuple[Value, Value]], kinds: Kinds) -> None:
    kinds.update({new: kinds[old] for new, old in pairs if old in kinds})


def _mark_forwards(graph: Graph, kinds: Kinds, from_backward: set[Value]) -> None:
    """What follows from weights alone is a weight. Also finds what follows from a backward pass."""
    for op in graph.ops:
        is_late = op.origin.phase is Phase.BACKWARD or not from_backward.isdisjoint(op.inputs)
        for region in op.regions:
            _pass_on(_region_inputs(op, region), kinds)
            from_backward.update(region.inputs if is_late else ())
            _mark_forwards(region, kinds, from_backward)
            is_late = is_late or not from_backward.isdisjoint(region.outputs)
        if is_late:
            from_backward.update(op.outputs)
        if op.regions or op.name == "optimization_barrier":
            sources = op.regions[-1].outputs if op.regions else op.inputs
            _pass_on(zip(op.outputs, sources, strict=False), kinds)
        elif found := [kinds[value] for value in op.inputs if value.shape and value in kinds]:
            kind = max(found, key=_PRECEDENCE)
            if op.name == Move.ALL_GATHER and kind is Kind.PARAMETER:
                kind = Kind.GATHERED
            kinds.update(dict.fromkeys(op.outputs, kind))


def _mark_gradients(graph: Graph, outputs: Iterable[Value], kinds: Kinds) -> None:
    """Walks back from `outputs` to the operations that sum over the examples."""

    def mark(values: Iterable[Value]) -> None:
        for value in values:
            if value.shape and kinds.get(value, Kind.ACTIVATION) is Kind.ACTIVATION:
                kinds[value] = Kind.GRADIENT

    mark(outputs)
    for op in reversed(graph.ops):
        marked = [i for i, value in enumerate(op.outputs) if kinds.get(value) is Kind.GRADIENT]
        if not marked:
            continue
        if op.regions:
            body = op.regions[-1]
            _mark_gradients(body, [body.outputs[i] for i in marked], kinds)
            pairs = _region_inputs(op, body)
            mark(outer for inner, outer in pairs if kinds.get(inner) is Kind.GRADIENT)
        elif op.name == "optimization_barrier":
            mark(op.inputs[i] for i in marked)
        elif op.name.startswith("scatter"):
            mark(op.inputs[:1])
        elif op.origin.phase is Phase.OUTSIDE or op.name not in _SUMS_EXAMPLES:
            mark(op.inputs)


def _as_one_graph(staged: Staged) -> Graph:
    """The programs in the order of their first runs. Some operations are in several."""
    first = {timed.task[:2]: timed.start for timed in reversed(staged.timeline)}
    ops: list[Op] = []
    results: list[Value] = []
    for program in sorted(staged.programs, key=lambda p: (p.part, first[p.work] if p.work else 0)):
        graph, count = program.graph, len(program.exports)
        # FSDP renames a program's outputs, but the other programs know them by their old names.
        ops += [*graph.ops, Op("optimization_barrier", graph.outputs[:count], (*program.exports,))]
        results += graph.outputs[count:]
    return Graph(tuple(staged.inputs), tuple(ops), tuple(results))


def _results(partitioned: Partitioned) -> Iterable[tuple[int, Value]]:
    if partitioned.staged is None:
        return enumerate(partitioned.local.outputs)
    return (
        pair
        for p in partitioned.staged.programs
        for pair in zip(p.results, p.graph.outputs[len(p.exports) :], strict=True)
    )


def find_kinds(
    partitioned: Partitioned, leaves: Sequence[Leaf], carried: Mapping[int, int]
) -> Kinds:
    staged = partitioned.staged
    graph = _as_one_graph(staged) if staged else partitioned.local
    weights = set(partitioned.placed.weights if partitioned.placed else ())
    kinds = dict.fromkeys(graph.inputs, Kind.ACTIVATION)
    for index, (value, leaf) in enumerate(zip(graph.inputs, leaves, strict=True)):
        if leaf.role is Role.OPTIMIZER:
            kinds[value] = Kind.OPTIMIZER
        elif index in weights and leaf.role is not Role.STATE:
            kinds[value] = Kind.PARAMETER
    from_backward: set[Value] = set()
    _mark_forwards(graph, kinds, from_backward)
    _mark_gradients(graph, from_backward.intersection(graph.outputs), kinds)
    # An updated weight or moment is no gradient, though it follows from one.
    for position, value in _results(partitioned):
        if position in carried:
            kinds[value] = kinds[graph.inputs[carried[position]]]
    return kinds
