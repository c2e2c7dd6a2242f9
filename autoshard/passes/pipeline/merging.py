"""Merges work that is done twice, scans included.

A recomputed scan carries what the first one did, and stacks more besides. The two become one scan
whose body holds both, and the duplicates inside that are merged in turn.
"""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.rewriting import in_running_order, substitute, work_key
from autoshard.passes.analysis.dependence import descendants


def _sections(scan: Op) -> tuple[list[tuple[Value, Value]], ...]:
    """Its constants, carries and stacked operands, each with its value inside."""
    start, end = scan.params["constants"], scan.params["constants"] + scan.params["carried"]
    pairs = list(zip(scan.inputs, scan.regions[0].inputs, strict=True))
    return pairs[:start], pairs[start:end], pairs[end:]


def _is_same(one: Value, other: Value) -> bool:
    if one.literal is None or other.literal is None:
        return one is other
    return one.dtype == other.dtype and one.literal.tobytes() == other.literal.tobytes()


def _matches(
    first: Sequence[tuple[Value, Value]], second: Sequence[tuple[Value, Value]]
) -> dict[int, int]:
    """For each of `second`'s operands that `first` has too, its position there."""
    found: dict[int, int] = {}
    for position, (operand, _) in enumerate(second):
        equal = [i for i, (theirs, _) in enumerate(first) if _is_same(operand, theirs)]
        if equal:
            found[position] = next((i for i in equal if i not in found.values()), equal[0])
    return found


def _fused(
    first: Op, second: Op, carries: Mapping[int, int]
) -> tuple[Op, dict[Value, Value]] | None:
    """One scan for both, and the results of `second` that are now `first`'s.

    Args:
        carries: The carries that start alike. Those that turn out to differ stay apart.
    """
    if not carries:
        return None
    operands, counts = [], []
    inside: dict[Value, Value] = {}
    for section, (ours, theirs) in enumerate(zip(_sections(first), _sections(second), strict=True)):
        same = carries if section == 1 else _matches(ours, theirs)
        inside |= {theirs[j][1]: ours[i][1] for j, i in same.items()}
        operands += [*ours, *(pair for j, pair in enumerate(theirs) if j not in same)]
        counts.append(len(ours) + len(theirs) - len(same))
    (one,), other = first.regions, substitute(second.regions[0], inside)
    both = Graph(tuple(v for _, v in operands), (*one.ops, *other.ops), one.outputs + other.outputs)
    body = merge_into_earlier(both, set(other.ops))
    results = list(zip(first.outputs + second.outputs, body.outputs, strict=True))
    offset = len(first.outputs)
    agreeing = {j: i for j, i in carries.items() if results[offset + j][1] is results[i][1]}
    if agreeing != carries:
        return _fused(first, second, agreeing)
    own, others = first.params["carried"], second.params["carried"]
    kept = [
        *results[:own],
        *(results[offset + j] for j in range(others) if j not in carries),
        *results[own:offset],
        *results[offset + others :],
    ]
    scan = dataclasses.replace(
        first,
        inputs=tuple(value for value, _ in operands),
        outputs=tuple(value for value, _ in kept),
        params={**first.params, "constants": counts[0], "carried": counts[1]},
        regions=(Graph(body.inputs, body.ops, tuple(value for _, value in kept)),),
    )
    return scan, {second.outputs[j]: first.outputs[i] for j, i in carries.items()}


def _fuse_with_any(scan: Op, ops: list[Op]) -> dict[Value, Value] | None:
    """Replaces one of `ops` with a scan that does the work of `scan` too, if one repeats it."""
    for position, earlier in enumerate(ops):
        is_alike = earlier.name == "scan" and all(
            earlier.params[key] == scan.params[key] for key in ("length", "reverse")
        )
        if (
            is_alike
            and not earlier.effectful
            and descendants(ops, earlier.outputs).isdisjoint(scan.inputs)
        ):
            carries = _matches(_sections(earlier)[1], _sections(scan)[1])
            if fused := _fused(earlier, scan, carries):
                ops[position] = fused[0]
                return fused[1]
    return None


def merge_into_earlier(graph: Graph, repeats: Collection[Op]) -> Graph:
    """Drops each of `repeats` whose results an earlier operation gives."""
    same: dict[Value, Value] = {}
    made: dict[Hashable, tuple[Value, ...]] = {}
    ops: list[Op] = []
    may_reorder = not any(op.effectful for op in graph.ops)
    for original in graph.ops:
        op = original.rewired(tuple(same.get(value, value) for value in original.inputs))
        key = work_key(op)
        earlier = op.outputs if key is None else made.setdefault(key, op.outputs)
        if original not in repeats:
            ops.append(op)
        elif earlier is not op.outputs:
            same.update(zip(op.outputs, earlier, strict=True))
        elif op.name == "scan" and may_reorder and (merged := _fuse_with_any(op, ops)):
            same |= merged
        else:
            ops.append(op)
    outputs = tuple(same.get(value, value) for value in graph.outputs)
    return in_running_order(Graph(graph.inputs, tuple(ops), outputs))
