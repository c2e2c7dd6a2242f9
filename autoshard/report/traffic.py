"""Reads the collectives and fallbacks off a partitioned program."""

import math
from collections import defaultdict
from dataclasses import dataclass

import jax.numpy as jnp

from autoshard.ir.collectives import Move, collective_kind, named_axes, ring_traffic
from autoshard.ir.graph import Graph, Op
from autoshard.ir.loops import runs
from autoshard.ir.placement import Axes, AxisSizes, group_size
from autoshard.passes.compile import Partitioned
from autoshard.passes.reasons import Change
from autoshard.report.wording import on_mesh


@dataclass(frozen=True)
class Collective:
    """One collective of the program.

    Attributes:
        kind: "all-gather", "reduce-scatter", "all-reduce", "all-to-all" or "collective-permute".
        bytes: The size of one result on one device.
        count: How often a step runs it.
        sent_bytes: What one device sends for it in a step, by the ring model.
        source: The user's `file:line`.
        predicted: Whether XLA partitions the program, and so may choose otherwise.
        stage: In a pipeline, the stage that runs or sends it.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: int
    sent_bytes: int
    source: str
    module: str
    reason: str
    predicted: bool
    stage: int | None = None


@dataclass(frozen=True)
class Fallback:
    """An operation that every device runs whole, for want of a rule.

    Attributes:
        bytes: The size of its whole operands and results.
        sent_bytes: What one device sends in a step to gather its operands.
    """

    operation: str
    source: str
    module: str
    reason: str
    bytes: int
    sent_bytes: int


def _wire_bytes(op: Op, kind: Move, platform: str) -> int:
    total = 0
    for value in op.outputs:
        keeps_width = isinstance(op.name, Move) and kind not in (
            Move.ALL_REDUCE,
            Move.REDUCE_SCATTER,
        )
        keeps_width |= op.params.get("reduction", "sum") != "sum"
        widened = platform == "cpu" and value.dtype == jnp.bfloat16 and not keeps_width
        total += 4 * math.prod(value.shape) if widened else value.nbytes
    return total


def _axes(op: Op, sizes: AxisSizes) -> Axes:
    return tuple(axis for axis in named_axes(op) if axis in sizes)


def read_traffic(
    partitioned: Partitioned, platform: str, predicted: bool
) -> tuple[list[Collective], list[Op], list[Fallback]]:
    """The collectives, the operation that each one is, and the fallbacks."""
    layout = partitioned.layout
    collectives, movers = [], []
    gathered_for: dict[Op | None, int] = defaultdict(int)
    graphs: list[tuple[Graph, int, int | None]] = [(partitioned.local, 1, None)]
    if staged := partitioned.staged:
        graphs = [
            (p.graph, staged.shape.microbatches if p.work else 1, p.stage) for p in staged.programs
        ]
    for op, count, note, stage in (
        (*run, stage) for graph, times, stage in graphs for run in runs(graph, times)
    ):
        kind = collective_kind(op)
        if kind is None or not count:
            continue
        axes, size = _axes(op, layout.sizes), _wire_bytes(op, kind, platform)
        sent = round(count * ring_traffic(kind, size, group_size(axes, layout.sizes)))
        reason = op.facts if isinstance(op.facts, str) else f"{op.name} in the step's own shard_map"
        if isinstance(op.facts, Change):
            reason = on_mesh(op.facts.explain(kind, axes))
            gathered_for[op.facts.user] += sent if kind is not Move.ALL_REDUCE else 0
        source, module = op.origin.source, op.origin.module
        movers.append(op)
        collectives.append(
            Collective(
                kind.value, axes, size, count, sent, source, module, reason + note, predicted, stage
            )
        )
    fallbacks = []
    on_one_device = group_size(layout.sizes, layout.sizes) == 1
    for op, rule in layout.rules.items():
        arrays = [value for value in (*op.inputs, *op.outputs) if value.shape]
        if rule.fallback and arrays and not (on_one_device or op.origin.manual):
            size = sum(value.nbytes for value in arrays)
            fallbacks.append(
                Fallback(
                    op.name,
                    op.origin.source,
                    op.origin.module,
                    rule.fallback,
                    size,
                    gathered_for[op],
                )
            )
    return collectives, movers, fallbacks
