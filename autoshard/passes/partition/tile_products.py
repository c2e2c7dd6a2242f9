"""Chooses how to run each ragged product where XLA has no kernel for it."""

import dataclasses

from autoshard.capture.jaxprs import traced_ops
from autoshard.cost.grouped import work_of
from autoshard.cost.timing import unfused_seconds
from autoshard.errors import ShardingError
from autoshard.hardware.chips import Hardware
from autoshard.ir.graph import Graph, Op, Tiling
from autoshard.ir.grouped import RAGGED_DOT, grouped_kind
from autoshard.passes.compilation import Compilation
from autoshard.passes.request import Target
from autoshard.rules.callbacks import CALLBACKS

_TILE_ROWS = {"gpu": [2**power for power in range(6, 14)], "cpu": [2**p for p in range(3, 11)]}
_OWN_CODE = frozenset({*CALLBACKS, "local_map", "shard_map", "constraint"})
"""Inside a `local_map`, only JAX's own lowering runs these as they are written."""
_MOST_SCRATCH = 2
"""A guess: what a product may hold meanwhile, as a multiple of its operands and result."""


def fastest_tiling(op: Op, hardware: Hardware) -> Op:
    """The ragged product with the `tiling` that takes least time, or as it is."""
    lengths = [n for n in _TILE_ROWS.get(hardware.platform, ()) if n <= op.inputs[0].shape[0]]
    tiled = [op.marked(tiling=Tiling(n, in_loop)) for n in lengths for in_loop in (True, False)]
    room = _MOST_SCRATCH * sum(value.nbytes for value in (*op.inputs, *op.outputs))
    fitting = [each for each in (op, *tiled) if work_of(each, hardware.platform).scratch <= room]
    return min(fitting or [op], key=lambda each: unfused_seconds(each, hardware))


def _opened(op: Op, platform: str) -> Op:
    """A `local_map` with its function as a region, so that its products are priced and tiled."""
    function, inputs = op.params["function"], tuple(value.like() for value in op.inputs)
    try:
        ops, outputs = traced_ops(
            function, inputs, op.origin, "cuda" if platform == "gpu" else platform
        )
    except ShardingError:  # It does what only a device's own code may, like use a Ref.
        return op
    body = Graph(inputs, tuple(ops), tuple(outputs))
    types = [[(value.shape, value.dtype) for value in side] for side in (outputs, op.outputs)]
    if types[0] != types[1]:
        return op  # The lowering says what is wrong.
    is_plain = not any(inner.effectful or inner.name in _OWN_CODE for inner in body.walk())
    return dataclasses.replace(op, regions=(body,)) if is_plain else op


def _tiled(graph: Graph, target: Target) -> Graph:
    ops = []
    for op in graph.ops:
        if op.name == "local_map" and op.params.get("has_ragged_dot"):
            op = _opened(op, target.platform)
        if grouped_kind(op) and all(value.size for value in (*op.inputs, *op.outputs)):
            op = fastest_tiling(op, target.links.hardware)
        ops.append(op.map_regions(lambda region: _tiled(region, target)))
    return graph.with_ops(ops)


def has_ragged_products(step: Compilation) -> bool:
    return any(op.name == RAGGED_DOT or op.params.get("has_ragged_dot") for op in step.local.walk())


def tile_products(step: Compilation) -> None:
    """Picks the fastest of XLA's masked product, a loop over tiles, and a batch of tiles.

    Input: `step.local`.
    Output: the same, with the attribute `tiling` on ragged products, also inside a `local_map`.
    Example: on an H100, 32,768 rows and eight large matrices run in a loop over tiles of 1,024.
    """
    step.local = _tiled(step.local, step.target)
