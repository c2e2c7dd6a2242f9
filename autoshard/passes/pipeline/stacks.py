"""Cuts a scan over stacked layers into a scan for each chunk, and its update likewise.

Each operation that the layers' axis splits is written once for each piece. A result with that axis
is then the pieces joined, one that sums over it is their sum, and a scan's carry passes from piece
to piece. A stacked leaf becomes one input for each stage.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jax import lax

from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Op, Value, copied, without_dead_ops
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin
from autoshard.ir.placement import AxisSizes, group_size
from autoshard.ir.resizing import resized, resized_graph, shortened
from autoshard.passes.layout import Layout
from autoshard.passes.pipeline.layer_axis import (
    LAYER_STACK,
    LAYERS,
    layers_dim,
    spread_layers,
)

PIECE = "piece"
"""The `facts` of a scan over one chunk's layers, and of a slice that cuts a chunk off a stage's."""

_JOINS = {"sum": lax.add_p, "max": lax.max_p, "min": lax.min_p}


def cuts_off_a_chunk(op: Op) -> bool:
    return op.name == "slice" and op.facts == PIECE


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


class _Unroller:
    def __init__(self, layout: Layout, sizes: AxisSizes) -> None:
        self._layout, self._sizes, self._count = layout, sizes, layout.sizes[LAYERS]
        self.ops: list[Op] = []
        self.pieces: dict[tuple[Value, int], list[Value]] = {}
        self._unjoined: dict[Value, int] = {}

    def cut(
        self, value: Value, dim: int, count: int, origin: Origin, facts: str | None = None
    ) -> list[Value]:
        pieces = [shortened(value, dim, count) for _ in range(count)] if count > 1 else [value]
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

    def _new_piece(self, value: Value) -> Value:
        dim = layers_dim(self._layout.of(value))
        return (
            Value(value.shape, value.dtype) if dim is None else shortened(value, dim, self._count)
        )

    def _on_pieces(self, op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        copy = resized(op, inputs, outputs)
        if op.name == "constraint":  # A piece may have fewer layers than the axes on them.
            constraint = op.params["constraint"]
            pairs = zip(inputs[0].shape, constraint.dims, strict=True)
            uneven = [a for n, axes in pairs if n % group_size(axes, self._sizes) for a in axes]
            copy.params = {"constraint": constraint.without(uneven)}
        return copy

    def _barrier(self, op: Op, dims: Sequence[int | None]) -> None:
        """It stays one operation, since each of its results is just its operand."""
        inputs: list[Value] = []
        outputs: list[Value] = []
        for before, after, dim in zip(op.inputs, op.outputs, dims, strict=True):
            if dim is None:
                inputs.append(self.whole(before, op.origin))
                outputs.append(after)
            else:
                inputs += self.parts(before, dim, op.origin)
                self.define(after, dim, [self._new_piece(after) for _ in range(self._count)])
                outputs += self.pieces[after, dim]
        self.ops.append(op.rewired(tuple(inputs), tuple(outputs)))

    def add(self, seen: Op, op: Op) -> None:
        """Writes `op`, which propagation saw as `seen`."""
        taken = [layers_dim(self._layout.needed[seen, i]) for i in range(len(op.inputs))]
        given = [layers_dim(self._layout.of(value)) for value in op.outputs]
        if op.name == "optimization_barrier":
            self._barrier(op, given)
            return
        operands = [self.parts(v, dim, op.origin) for v, dim in zip(op.inputs, taken, strict=True)]
        if all(dim is None for dim in (*taken, *given)):
            self.ops.append(op)
            return
        results = [[self._new_piece(value) for _ in range(self._count)] for value in op.outputs]
        copies = [
            self._on_pieces(op, [p[i] for p in operands], [p[i] for p in results])
            for i in range(self._count)
        ]
        is_chained = seen.name == LAYER_STACK
        for copy in () if is_chained else copies:
            copy.regions = tuple(resized_graph(r, self._new_piece) for r in op.regions)
        self.ops += self._chained(op, copies) if is_chained else copies
        for value, dim, pieces in zip(op.outputs, given, results, strict=True):
            if dim is not None:
                self.define(value, dim, pieces)
            elif not is_chained:
                self._combine(value, pieces, op)

    def _combine(self, value: Value, pieces: list[Value], op: Op) -> None:
        """Makes a result that lacks the layers' dimension from what each piece gave for it."""
        if LAYERS in self._layout.of(value).partial:
            self._reduce(value, pieces, op)
        elif op.regions:  # Nothing inside mixes layers, so the result follows from none of them.
            self.ops.append(Op("copy", (pieces[0],), (value,), {}, op.origin, lax.copy_p))
        else:
            raise ShardingError(
                f"{op.origin.source}: Pipeline cannot tell how {op.name} combines the layers of a "
                "stack. Apply it to each layer inside the scan, or give it a rule."
            )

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


def cut_stack(
    graph: Graph,
    leaves: Sequence[Leaf],
    carried: dict[int, int],
    stack: Sequence[int],
    stages: int,
    chunks: int,
    sizes: AxisSizes,
) -> Stacked:
    """Cuts the `stack` inputs, and all that goes with them, into `stages * chunks` pieces."""
    count, layers = stages * chunks, graph.inputs[stack[0]].shape[0]
    if layers % count:
        raise ShardingError(
            f"{leaves[stack[0]].name} stacks {layers} layers, which do not divide into {stages} "
            f"stages of {chunks} chunk(s) each. Change the axis's size or the number of layers."
        )
    seen, layout = spread_layers(graph, carried, stack, count)
    unroller, origin = _Unroller(layout, sizes), Origin()
    inputs: list[list[Value]] = []
    for value in graph.inputs:
        is_stacked = layers_dim(layout.of(value)) == 0
        inputs.append(
            [shortened(value, 0, stages) for _ in range(stages)] if is_stacked else [value]
        )
        if is_stacked:
            unroller.define(
                value,
                0,
                [p for part in inputs[-1] for p in unroller.cut(part, 0, chunks, origin, PIECE)],
            )
    for seen_op, op in zip(seen, graph.ops, strict=True):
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
                g[0] if chunks == 1 else unroller.join(g, 0, shortened(value, 0, stages), origin)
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
