"""Operations on arrays of other lengths than they were traced with."""

import dataclasses
from collections.abc import Callable, Sequence

from autoshard.ir.graph import Graph, Op, Value

RESIZED = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "empty": "shape",
    "reshape": "new_sizes",
}
"""The operations with a parameter that is their result's shape."""


def resized(op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
    """`op` on these values, with the parameters that hold shapes to match. Regions stay."""
    params = dict(op.params)
    if op.name in RESIZED:
        params[RESIZED[op.name]] = outputs[0].shape
    elif op.name == "slice":
        ends = zip(params["limit_indices"], inputs[0].shape, strict=True)
        params["limit_indices"] = tuple(map(min, ends))
    return dataclasses.replace(op, inputs=tuple(inputs), outputs=tuple(outputs), params=params)


def resized_graph(graph: Graph, resize: Callable[[Value], Value]) -> Graph:
    """A copy in which each value, in regions too, is the new one that `resize` gives."""
    new: dict[Value, Value] = {}

    def values(old: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(v if v.literal is not None else new.setdefault(v, resize(v)) for v in old)

    ops = []
    for op in graph.ops:
        ops.append(resized(op, values(op.inputs), values(op.outputs)))
        ops[-1].regions = tuple(resized_graph(region, resize) for region in op.regions)
    return Graph(values(graph.inputs), tuple(ops), values(graph.outputs))


def shortened(value: Value, dim: int, count: int) -> Value:
    """One of `count` equal parts of `value`."""
    shape = list(value.shape)
    shape[dim] //= count
    return value.like(tuple(shape))
