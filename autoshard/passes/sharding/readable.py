"""Chooses the outputs that every process can read, when a mesh spans several."""

import itertools
from collections.abc import Collection

from autoshard.ir.graph import Graph

_READABLE_BYTES = 1 << 20
"""A guess at what is too little to slow a step when it is gathered."""


def small_results(graph: Graph, carried: Collection[int]) -> set[int]:
    """The smallest outputs that are not state, up to a total that costs a step next to nothing."""
    sizes = sorted((v.nbytes, i) for i, v in enumerate(graph.outputs) if i not in carried)
    totals = itertools.accumulate(size for size, _ in sizes)
    return {i for (_, i), total in zip(sizes, totals, strict=True) if total <= _READABLE_BYTES}
