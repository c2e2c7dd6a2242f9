"""Cuts a scan over stacked layers into a scan for each chunk, and its update likewise.

The cut is found by propagating one more axis along the stacking dimension. Each operation that the
axis splits is then written once for each piece. A stacked leaf becomes one input for each stage.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jax import lax

from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Op, Value, without_dead_ops
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Constraint
from autoshard.passes.flow import build_flow
from autoshard.passes.layout import Layout, lay_out
from autoshard.passes.microbatch.unroll import copied
from autoshard.passes.propagate import AxisPropagation, initial_splits
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Rule, rule_from_labels

PIECE = "piece"
"""The `facts` of a scan over one chunk's layers, and of a slice that cuts a chunk off a stage's."""

_LAYERS = "<layers>"
_NEEDS_ITS_OFFSET = ("iota", "random_", "gather", "scatter", "arg", "ragged", "conv_", "local_map")
_JOINS = {"sum": lax.add_p, "max": lax.max_p, "min": lax.min_p}


@rule_for("layer_stack")
def _layer_stack(op: Op) -> Rule:
    """A scan seen from outside. Its carry passes from piece to piece, which stands as a sum."""
    constants, carried = op.params["constants"], op.params["carried"]
    operands, results = (
        [
            [_LAYERS if i >= first and not d else None for d in range(len(v.shape))]
            for i, v in enumerate(side)
        ]
        for side, first in ((op.inputs, constants + carried), (op.outputs, carried))
    )
    # An empty array, like a kernel's unused operand, would otherwise keep the scan whole.
    takes, gives = (
        [tuple(length or 1 for length in value.shape) for value in side]
        for side in (op.inputs, op.outputs)
    )
    return rule_from_labels((takes, gives), operands, results, reduce={_LAYERS: "sum"})


@dataclass(frozen=True)
class Stacked:
    """A step with its stack cut.

    Attributes:
        inputs: For each of the step's inputs, the graph's: one, or one for each stage.
        outputs: The same for its outputs.
    """

    graph: Graph
    leaves: list[Leaf]
    carried: dict[int, int]
    inputs: list[list[int]]
    outputs: list[list[int]]

    @classmethod
    def uncut(cls, graph: Graph, leaves: Sequence[Leaf], carried: dict[int, int]) -> "Stacked":
        inputs, outputs = (
            [[i] for i in range(len(side))] for side in (graph.inputs, graph.outputs)
        )
        return cls(graph, list(leaves), carried, inputs, outputs)


def _piece_of(value: Value, dim: int, count: int) -> Value:
    return Value(
        (*value.shape[:dim], value.shape[dim] // count, *value.shape[dim + 1 :]), value.dtype
    )


class _Unroller:
    def __init__(self, layout: Layout, count: int) -> None:
        self._layout, self._count = layout, count
        self.ops: list[Op] = []
        self.pieces: dict[tuple[Value, int], list[Value]] = {}
        self._unjoined: dict[Value, int] = {}

    def cut(
        self, value: Value, dim: int, count: int, origin: Origin, facts: str | None = None
    ) -> list[Value]:
        pieces = [_piece_of(value, dim, count) for _ in range(count)] if count > 1 else [value]
        for i, piece in enumerate(pieces if count > 1 else ()):
            starts = tuple(i * piece.shape[dim] * (d == dim) for d in range(len(value.shape)))
            limits = tuple(
                start + length for start, length in zip(starts, piece.shape, strict=True)
            )
            params = {"start_indices": starts, "limit_indices": limits, "strides": None}
            self.ops.append(
                Op("slice", (value,), (piece,), params, origin, lax.slice_p, facts=facts)
            )
        return pieces

    def join(self, pieces: Sequence[Value], dim: int, result: Value, origin: Origin) -> Value:
        self.ops.append(
            Op(
                "concatenate",
                tuple(pieces),
                (result,),
                {"dimension": dim},
                origin,
                lax.concatenate_p,
            )
        )
        return result

    def define(self, value: Value, dim: int, pieces: list[Value]) -> None:
        self.pieces[value, dim], self._unjoined[value] = pieces, dim

    def whole(self, value: Value, origin: Origin) -> Value:
        if (dim := self._unjoined.pop(value, None)) is not None:
            self.join(self.pieces[value, dim], dim, value, origin)
        return value

    def parts(self, value: Value, dim: int | None, origin: Origin) -> list[Value]:
        if dim is None:
            return [self.whole(value, origin)] * self._count
        if (value, dim) not in self.pieces:
            self.pieces[value, dim] = self.cut(self.whole(value, origin), dim, self._count, origin)
        return self.pieces[value, dim]

    def add(self, seen: Op, op: Op) -> None:
        """Writes `op`, which propagation saw as `seen`."""
        taken = [_split_dim(self._layout.needed[seen, i].dims) for i in range(len(op.inputs))]
        given = [_split_dim(self._layout.of(value).dims) for value in op.outputs]
        operands = [self.parts(v, dim, op.origin) for v, dim in zip(op.inputs, taken, strict=True)]
        if all(dim is None for dim in (*taken, *given)):
            self.ops.append(op)
            return
        results = [
            [
                Value(v.shape, v.dtype) if dim is None else _piece_of(v, dim, self._count)
                for _ in range(self._count)
            ]
            for v, dim in zip(op.outputs, given, strict=True)
        ]
        copies = [
            op.rewired(tuple(p[i] for p in operands), tuple(p[i] for p in results))
            for i in range(self._count)
        ]
        self.ops += self._chained(op, copies) if op.name == "scan" else copies
        for value, dim, pieces in zip(op.outputs, given, results, strict=True):
            if dim is not None:
                self.define(value, dim, pieces)
            elif op.name != "scan":
                self._reduce(value, pieces, op)

    def _chained(self, scan: Op, copies: list[Op]) -> list[Op]:
        start, carried = scan.params["constants"], scan.params["carried"]
        params, carry = (
            {**scan.params, "length": scan.params["length"] // self._count},
            scan.inputs[start : start + carried],
        )
        chain = []
        for step, copy in enumerate(copies[:: -1 if scan.params["reverse"] else 1], 1):
            inputs = (*copy.inputs[:start], *carry, *copy.inputs[start + carried :])
            carry = (scan if step == self._count else copy).outputs[:carried]
            piece = copy.rewired(
                inputs, (*carry, *copy.outputs[carried:]), tuple(map(copied, scan.regions))
            )
            chain.append(dataclasses.replace(piece, params=params, facts=PIECE))
        return chain

    def _reduce(self, value: Value, pieces: list[Value], op: Op) -> None:
        primitive, total = _JOINS[self._layout.of(value).reduction], pieces[0]
        for piece in pieces[1:]:
            result = value if piece is pieces[-1] else Value(value.shape, value.dtype)
            self.ops.append(Op(primitive.name, (total, piece), (result,), {}, op.origin, primitive))
            total = result


def _split_dim(dims: Sequence[Sequence[str]]) -> int | None:
    return next((dim for dim, axes in enumerate(dims) if axes), None)


def _spread_layers(
    graph: Graph, carried: dict[int, int], stack: Sequence[int], count: int
) -> tuple[Graph, Layout]:
    def from_outside(op: Op) -> Op:
        is_opaque = op.regions or op.name.startswith(_NEEDS_ITS_OFFSET)
        name = "layer_stack" if op.name == "scan" else "opaque" if is_opaque else op.name
        return dataclasses.replace(
            op, name=name, params={} if name in ("opaque", "constraint") else op.params, regions=()
        )

    seen = Graph(graph.inputs, tuple(map(from_outside, graph.ops)), graph.outputs)
    flow, _ = build_flow(seen, carried)
    sizes = {_LAYERS: count}
    pins = {
        flow.nodes[i]: Constraint.splitting(len(graph.inputs[i].shape), 0, (_LAYERS,), "")
        for i in stack
    }
    splits = initial_splits(flow, pins)
    AxisPropagation(flow, splits, pins, _LAYERS, [_LAYERS], sizes).spread_annotations()
    return seen, lay_out(flow, splits, {}, sizes)


def cut_stack(
    graph: Graph,
    leaves: Sequence[Leaf],
    carried: dict[int, int],
    stack: Sequence[int],
    stages: int,
    chunks: int,
) -> Stacked:
    """Cuts the `stack` inputs, and all that goes with them, into `stages * chunks` pieces."""
    count, layers = stages * chunks, graph.inputs[stack[0]].shape[0]
    if layers % count:
        raise ShardingError(
            f"{leaves[stack[0]].name} stacks {layers} layers, which do not divide into {stages} "
            f"stages of {chunks} chunk(s) each. Change the axis's size or the number of layers."
        )
    seen, layout = _spread_layers(graph, carried, stack, count)
    unroller, origin = _Unroller(layout, count), Origin()
    inputs: list[list[Value]] = []
    for value in graph.inputs:
        is_stacked = _split_dim(layout.of(value).dims) == 0
        inputs.append(
            [_piece_of(value, 0, stages) for _ in range(stages)] if is_stacked else [value]
        )
        if is_stacked:
            unroller.define(
                value,
                0,
                [p for part in inputs[-1] for p in unroller.cut(part, 0, chunks, origin, PIECE)],
            )
    for seen_op, op in zip(seen.ops, graph.ops, strict=True):
        unroller.add(seen_op, op)
    outputs: list[list[Value]] = []
    for position, value in enumerate(graph.outputs):
        if position not in carried or inputs[carried[position]] == [
            graph.inputs[carried[position]]
        ]:
            outputs.append([unroller.whole(value, origin)])
            continue
        pieces = unroller.parts(value, 0, origin)
        groups = [pieces[stage * chunks : (stage + 1) * chunks] for stage in range(stages)]
        outputs.append(
            [
                g[0] if chunks == 1 else unroller.join(g, 0, _piece_of(value, 0, stages), origin)
                for g in groups
            ]
        )
    flat_inputs, flat_outputs = (
        tuple(v for part in side for v in part) for side in (inputs, outputs)
    )
    input_places, output_places = _places(inputs), _places(outputs)
    return Stacked(
        without_dead_ops(Graph(flat_inputs, tuple(unroller.ops), flat_outputs)),
        [leaf for leaf, part in zip(leaves, inputs, strict=True) for _ in part],
        {
            o: i
            for out, source in carried.items()
            for o, i in zip(output_places[out], input_places[source], strict=True)
        },
        input_places,
        output_places,
    )


def _places(parts: Sequence[Sequence[Value]]) -> list[list[int]]:
    numbers = iter(range(sum(map(len, parts))))
    return [[next(numbers) for _ in part] for part in parts]
