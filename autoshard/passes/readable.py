"""Chooses the outputs that every process can read, when a mesh spans several."""

import dataclasses
import itertools
from collections.abc import Collection

from autoshard.capture.step import Captured
from autoshard.ir.graph import Graph
from autoshard.passes.find_batch import find_batch
from autoshard.passes.request import Request

READABLE_BYTES = 1 << 20


def small_results(graph: Graph, carried: Collection[int]) -> set[int]:
    """The smallest outputs that are not state, up to a total that costs a step next to nothing."""
    sizes = sorted((v.nbytes, i) for i, v in enumerate(graph.outputs) if i not in carried)
    totals = itertools.accumulate(size for size, _ in sizes)
    return {i for (_, i), total in zip(sizes, totals, strict=True) if total <= READABLE_BYTES}


def without_carried_batch(captured: Captured, request: Request) -> Captured:
    """A result that is shaped like the batch would otherwise pass for state, and stay split."""
    if not (request.spans_processes and request.has_batch):
        return captured
    batch = find_batch(captured.leaves, captured.graph.inputs, request)
    carried = {position: i for position, i in captured.carried.items() if i not in batch}
    return dataclasses.replace(captured, carried=carried)
