"""Finds the outputs that are the next call's inputs, so that both are placed alike.

A wrong guess costs traffic, never correctness.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Leaf

_NEW_ARRAYS = PRODUCTS | {"gather"}


def is_update_of(output: Value, source: Value, producers: dict[Value, Op]) -> bool:
    """Whether a chain of operations that keep the shape, and mix no rows, joins the two."""
    pending, seen = [output], set()
    while pending:
        value = pending.pop()
        if value is source:
            return True
        op = producers.get(value)
        if op is not None and op not in seen and op.name not in _NEW_ARRAYS:
            seen.add(op)
            pending += [operand for operand in op.inputs if operand.shape == value.shape]
    return False


def find_carried(graph: Graph, inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> dict[int, int]:
    """For each carried output, its input.

    State in an NNX argument keeps its name. Other outputs go to a free input of their type whose
    path in its argument ends theirs: one that they update if any, and a bare array only then.
    """
    by_name: dict[tuple[Any, ...], int] = {}
    by_path: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, (leaf, value) in enumerate(zip(inputs, graph.inputs, strict=True)):
        by_name[leaf.name, value.shape, value.dtype] = index
        by_path[leaf.path, value.shape, value.dtype].append(index)
    carried = {}
    for position, (leaf, value) in enumerate(zip(outputs, graph.outputs, strict=True)):
        if leaf.argument and (key := (leaf.name, value.shape, value.dtype)) in by_name:
            carried[position] = by_name[key]
    taken = set(carried.values())
    producers = {value: op for op in graph.ops for value in op.outputs}
    for position, (leaf, value) in enumerate(zip(outputs, graph.outputs, strict=True)):
        if leaf.argument:
            continue
        candidates = [
            index
            for start in range(len(leaf.path) + 1)
            for index in by_path.get((leaf.path[start:], value.shape, value.dtype), ())
            if index not in taken
        ]
        named = [index for index in candidates if inputs[index].path]
        doubtful = candidates if len(candidates) > 1 or not named else ()
        updated = (i for i in doubtful if is_update_of(value, graph.inputs[i], producers))
        if (found := next(updated, named[0] if named else None)) is not None:
            carried[position] = found
            taken.add(found)
    return carried
