"""Takes a pipeline's axes out of the user's shard_maps.

A shard_map over the whole mesh takes the devices along those axes for copies of each other, and
its derivative sums over them and saves a residual for each. A stage is one such copy.
"""

import dataclasses

from jax import lax

from autoshard.errors import ShardingError
from autoshard.ir.collectives import OWN_COLLECTIVES, named_axes
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import apply
from autoshard.ir.placement import AxisSizes, Constraint, group_size
from autoshard.ir.resizing import resized_graph, shortened
from autoshard.passes.analysis.flow import Flow, Node, NodeKind, build_flow
from autoshard.passes.compilation import Compilation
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
    """A collective without the stages' axes. A sum of copies is a multiple."""
    theirs = [axis for axis in named_axes(op) if axis in stages]
    if not theirs:
        return [op]
    if op.name not in _REDUCTIONS or op.params.get("axis_index_groups") is not None:
        raise _refusal(op, f"has {op.name}", stages)
    (value,), (result,) = op.inputs, op.outputs
    scaled = value.like()
    scale = apply(lax.copy_p, [value], scaled, op.origin)
    if op.name.startswith("psum"):
        copies = Value.scalar(group_size(theirs, stages), value.dtype)
        scale = apply(lax.mul_p, [value, copies], scaled, op.origin)
    if not (left := tuple(axis for axis in named_axes(op) if axis not in stages)):
        return [scale.rewired(scale.inputs, (result,))]
    return [scale, dataclasses.replace(op, inputs=(scaled,), params={**op.params, "axes": left})]


def _copies_in(node: Node, stages: AxisSizes) -> list[Copies]:
    is_edge = node.name == "shard_map"
    dims = node.constraint.dims if node.constraint and is_edge else ()
    return [(d - len(dims), axes) for d, axes in enumerate(dims) if stages.keys() & set(axes)]


def _keeps_copies_alike(node: Node, dim: int) -> bool:
    if node.op is None:
        return False
    if node.op.name in ("broadcast_in_dim", "empty"):
        return not any(value.shape for value in node.inputs)
    arrays = [value for value in (*node.inputs, *node.outputs) if value.shape]
    has_dim = all(len(value.shape) >= -dim for value in arrays)
    is_link = node.kind is not NodeKind.OP and node.constraint is None
    return (is_link or node.op.name in ELEMENTWISE) and has_dim


def _find_residuals(flow: Flow, stages: AxisSizes) -> dict[Value, Copies]:
    """The arrays that hold a copy for each stage. They may only pass between shard_maps."""
    found: dict[Value, Copies] = {}
    for edge in flow.nodes:
        if not (copies := _copies_in(edge, stages)):
            continue
        assert edge.op is not None
        pending = [*edge.inputs, *edge.outputs]
        while pending:
            if (value := pending.pop()) in found or not value.shape:
                continue
            found[value] = copies[0]
            for node in (flow.producers[value], *(n for n, _ in flow.consumers.get(value, ()))):
                if copies[1:] or not (
                    _copies_in(node, stages) == copies or _keeps_copies_alike(node, copies[0][0])
                ):
                    raise _refusal(edge.op, "splits an array", stages)
                pending += (*node.inputs, *node.outputs)
    return found


def _without_axes(graph: Graph, stages: AxisSizes) -> Graph:
    def narrowed(constraints: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
        dims = (constraint.without(stages).dims for constraint in constraints)
        return tuple(dataclasses.replace(c, dims=d) for c, d in zip(constraints, dims, strict=True))

    ops: list[Op] = []
    for op in graph.ops:
        op = op.map_regions(lambda region: _without_axes(region, stages))
        if op.name == "shard_map":
            edges = {side: narrowed(op.params[side]) for side in ("takes", "gives")}
            op = dataclasses.replace(op, params={**op.params, **edges})
        is_collective = op.name in OWN_COLLECTIVES or op.name == "axis_index"
        ops += _on_one_stage(op, stages) if is_collective else [op]
    return graph.with_ops(ops)


def narrow_shard_maps(step: Compilation) -> None:
    """Rewrites shard_maps for one stage's devices, or refuses one that tells the stages apart.

    Input: the whole graph.
    Output: the same, in which no shard_map names a pipeline's axis.
    Example: on two stages, `psum(x, ("pp", "dp"))` becomes `psum(x * 2, "dp")`.
    """
    graph, stages = step.graph, {a: size for a, size in step.stage_sizes.items() if size > 1}
    if not any(op.name == "shard_map" for op in graph.walk()):
        return
    residuals = _find_residuals(build_flow(graph, {}), stages)

    def one_copy(value: Value) -> Value:
        if value not in residuals:
            return value.like()
        dim, axes = residuals[value]
        return shortened(value, dim, group_size(stages.keys() & set(axes), stages))

    step.graph = _without_axes(resized_graph(graph, one_copy), stages)
