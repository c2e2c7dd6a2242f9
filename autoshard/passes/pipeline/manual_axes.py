"""Takes a pipeline's axes out of the user's shard_maps.

A shard_map over the whole mesh takes the devices along those axes for copies of each other, and
its derivative sums over them and saves a residual for each. A stage is one such copy.
"""

import dataclasses

import numpy as np
from jax import lax

from autoshard.errors import ShardingError
from autoshard.ir.collectives import OWN_COLLECTIVES, named_axes
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.placement import AxisSizes, Constraint, group_size
from autoshard.ir.resizing import resized_graph, shortened
from autoshard.passes.flow import Flow, Kind, Node, build_flow
from autoshard.rules.elementwise import ELEMENTWISE

_REDUCTIONS = ("psum", "psum_invariant", "pmax", "pmin")

Copies = tuple[int, tuple[str, ...]]
"""A dimension, counted from the end, and all the axes that a shard_map's spec puts on it."""


def _refusal(op: Op, what: str, stages: AxisSizes) -> ShardingError:
    return ShardingError(
        f"{op.origin.source}: this shard_map {what} over {' x '.join(map(repr, stages))}, where "
        "Pipeline gives each position other layers to run. Leave that axis out of the shard_map, "
        "or give Pipeline another."
    )


def _on_one_stage(op: Op, stages: AxisSizes) -> list[Op]:
    """A sum of copies is a multiple."""
    theirs = [axis for axis in named_axes(op) if axis in stages]
    if not theirs:
        return [op]
    if op.name not in _REDUCTIONS or op.params.get("axis_index_groups") is not None:
        raise _refusal(op, f"has {op.name}", stages)
    (value,), (result,) = op.inputs, op.outputs
    scaled = Value(value.shape, value.dtype)
    scale = Op("copy", (value,), (scaled,), {}, op.origin, lax.copy_p)
    if op.name.startswith("psum"):
        copies = Value((), value.dtype, np.asarray(group_size(theirs, stages), value.dtype))
        scale = Op("mul", (value, copies), (scaled,), {}, op.origin, lax.mul_p)
    if not (left := tuple(axis for axis in named_axes(op) if axis not in stages)):
        return [scale.rewired(scale.inputs, (result,))]
    return [scale, dataclasses.replace(op, inputs=(scaled,), params={**op.params, "axes": left})]


def _copies_in(node: Node, stages: AxisSizes) -> list[Copies]:
    is_edge = node.op is not None and node.op.name == "shard_map"
    dims = node.constraint.dims if node.constraint and is_edge else ()
    return [(d - len(dims), axes) for d, axes in enumerate(dims) if stages.keys() & set(axes)]


def _keeps_copies_alike(node: Node, dim: int) -> bool:
    if node.op is None:
        return False
    if node.op.name in ("broadcast_in_dim", "empty"):
        return not any(value.shape for value in node.operands)
    arrays = [value for value in (*node.operands, *node.results) if value.shape]
    has_dim = all(len(value.shape) >= -dim for value in arrays)
    is_link = node.kind is not Kind.OP and node.constraint is None
    return (is_link or node.op.name in ELEMENTWISE) and has_dim


def _find_residuals(flow: Flow, stages: AxisSizes) -> dict[Value, Copies]:
    """The arrays that hold a copy for each stage. They may only pass between shard_maps."""
    found: dict[Value, Copies] = {}
    for edge in flow.nodes:
        if not (copies := _copies_in(edge, stages)):
            continue
        assert edge.op is not None
        pending = [*edge.operands, *edge.results]
        while pending:
            if (value := pending.pop()) in found or not value.shape:
                continue
            found[value] = copies[0]
            for node in (flow.producers[value], *(n for n, _ in flow.consumers.get(value, ()))):
                if copies[1:] or not (
                    _copies_in(node, stages) == copies or _keeps_copies_alike(node, copies[0][0])
                ):
                    raise _refusal(edge.op, "splits an array", stages)
                pending += (*node.operands, *node.results)
    return found


def _without_axes(graph: Graph, stages: AxisSizes) -> Graph:
    def narrowed(constraints: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
        dims = (constraint.without(stages).dims for constraint in constraints)
        return tuple(dataclasses.replace(c, dims=d) for c, d in zip(constraints, dims, strict=True))

    ops: list[Op] = []
    for op in graph.ops:
        op = op.rewired(op.inputs, regions=tuple(_without_axes(r, stages) for r in op.regions))
        if op.name == "shard_map":
            edges = {side: narrowed(op.params[side]) for side in ("takes", "gives")}
            op = dataclasses.replace(op, params={**op.params, **edges})
        is_collective = op.name in OWN_COLLECTIVES or op.name == "axis_index"
        ops += _on_one_stage(op, stages) if is_collective else [op]
    return Graph(graph.inputs, tuple(ops), graph.outputs)


def within_stages(graph: Graph, stages: AxisSizes) -> Graph:
    """`graph` for one stage's devices. It refuses a shard_map that tells the stages apart."""
    if not any(op.name == "shard_map" for op in graph.walk()):
        return graph
    residuals = _find_residuals(build_flow(graph, {})[0], stages)

    def one_copy(value: Value) -> Value:
        if value not in residuals:
            return Value(value.shape, value.dtype)
        dim, axes = residuals[value]
        return shortened(value, dim, group_size(stages.keys() & set(axes), stages))

    return _without_axes(resized_graph(graph, one_copy), stages)
