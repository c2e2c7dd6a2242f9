"""Decides how fused attention is split along a sequence.

Its kernel takes whole sequences. Exchanging the sequence for heads or rows sends least, and gives
each device the same work under any mask. Too few key-value heads are repeated first. Where that
can't be done, or the copies would take much memory, keys and values go round a ring. The last
resort is to pad the query heads.
"""

import math
from collections.abc import Collection

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.placement import divides, group_size, padded
from autoshard.ir.rewriting import substitute
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.context.heads import with_more_heads
from autoshard.passes.sharding.propagation import Guide
from autoshard.rules.attention import FORWARD, heads_dim, ring_blocks, sequence_dim
from autoshard.rules.rule import dim_of, major_factor

_MOST_FOR_COPIES = 0.1
"""A guess: the share of a device's memory that repeated keys and values may take."""
_RESIDUALS = (NodeKind.SLICED, NodeKind.STACKED)


def _parts(step: Compilation, node: Node, operand: int, dim: int) -> int:
    """Into how many parts other axes have split a dimension of an operand."""
    factors = node.rule.operands[operand][dim]
    return math.prod(group_size(step.splits[node][factor], step.sizes) for factor in factors)


def _exchanged_factor(step: Compilation, node: Node, devices: int) -> int | None:
    """The key-value heads or the rows, if the devices can share those out."""
    assert node.op is not None
    for dim in (heads_dim(node.op), 0):
        if divides(node.inputs[1].shape[dim], devices * _parts(step, node, 0, dim)):
            return major_factor(node.rule.operands[1], dim)
    return None


def _copies(step: Compilation, node: Node, devices: int) -> int:
    """How many of each key-value head give every device whole ones."""
    assert node.op is not None
    dim = heads_dim(node.op)
    kv_heads = node.inputs[1].shape[dim]
    return math.lcm(kv_heads, devices * _parts(step, node, 0, dim)) // kv_heads


def _group(node: Node) -> int:
    """How many query heads share a key-value head."""
    assert node.op is not None
    heads, kv_heads = (value.shape[heads_dim(node.op)] for value in node.inputs[:2])
    return heads // kv_heads


def _may_pad(node: Node, copies: int, devices: int) -> bool:
    """Whether spare query heads leave a device less than all the work, and need no bias."""
    bias = node.inputs[3].shape
    is_less = padded(_group(node), copies) < _group(node) * devices
    return is_less and (len(bias) < 4 or bias[1] == 1)


def _held_bytes(step: Compilation, copies: dict[Node, int], devices: int) -> int:
    """Of the repeated keys and values on one device, at most. The backward pass keeps some."""
    kept = {node.inputs[1] for node in copies if node.name != FORWARD}
    sizes = {}
    for node, count in copies.items():
        parts = devices * math.prod(_parts(step, node, 1, dim) for dim in range(4))
        sizes[node] = count * (node.inputs[1].nbytes + node.inputs[2].nbytes) // parts
    saved = (size for n, size in sizes.items() if n.name == FORWARD and n.inputs[1] in kept)
    return max(sum(saved), *sizes.values())


def _rewritten(graph: Graph, copies: dict[Op | None, int], rings: Collection[Op | None]) -> Graph:
    ops: list[Op] = []
    same: dict[Value, Value] = {}
    for op in graph.ops:
        if op in rings:
            ops.append(op.marked(in_ring=True))
        elif op in copies:
            ops += with_more_heads(op, copies[op], same)
        else:
            ops.append(op.map_regions(lambda region: _rewritten(region, copies, rings)))
    return substitute(graph.with_ops(ops), same)


def reshaped_kernels(step: Compilation, kernels: Collection[Node], devices: int) -> Graph | None:
    """The graph with repeated heads or rings for the `kernels` that need them, if any does."""
    kernels = [node for node in kernels if node.op and not node.op.attributes.in_ring]
    uneven = [node for node in kernels if _exchanged_factor(step, node, devices) is None]
    wanted = {node: _copies(step, node, devices) for node in uneven}
    copies = {node: count for node, count in wanted.items() if divides(_group(node), count)}
    room = _MOST_FOR_COPIES * step.target.links.hardware.memory_bytes
    are_large = bool(copies) and _held_bytes(step, copies, devices) > room
    rings = {
        node.op
        for node in uneven
        if node.op and step.target.lowering == "shard_map" and (are_large or node not in copies)
        if divides(ring_blocks(node.op), devices)
    }
    repeated = {
        node.op: count
        for node, count in wanted.items()
        if count > 1 and (node in copies or _may_pad(node, count, devices))
    }
    return _rewritten(step.graph, repeated, rings) if rings or repeated else None


def _keep_residual_exchanged(flow: Flow, value: Value, dim: int, guide: Guide) -> None:
    """A scan stacks the operand as the kernels take it, so that it is exchanged only once."""
    while (maker := flow.producers.get(value)) and maker.kind in _RESIDUALS:
        guide.factors[maker] = factor = major_factor(maker.rule.results[0], dim)
        if (found := dim_of(maker.rule.operands[0], factor)) is None:
            return
        value, dim = maker.inputs[0], found


def guide_kernels(step: Compilation, kernels: Collection[Node], devices: int) -> Guide:
    """Splits each kernel by heads or rows, and what follows it by the sequence again."""
    guide = Guide()
    for node in kernels:
        if node.op is None or (factor := _exchanged_factor(step, node, devices)) is None:
            continue
        guide.factors[node] = factor
        for position, (value, dims) in enumerate(node.sides()):
            if (dim := dim_of(dims, factor)) is None or len(value.shape) not in (3, 4):
                continue
            maker = step.flow.producers[value]
            if position >= len(node.inputs) or maker.kind is NodeKind.SLICED:
                guide.seen_as[value] = sequence_dim(node.op, len(value.shape))
            if position < len(node.inputs):
                _keep_residual_exchanged(step.flow, value, dim, guide)
    return guide
