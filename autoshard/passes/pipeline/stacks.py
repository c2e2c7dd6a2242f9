"""Cuts a scan over stacked layers into a scan for each chunk, and its update likewise.

Each operation that the layers' axis splits is written once for each piece. A result with that axis
is then the pieces joined, one that sums over it is their sum, and a scan's carry passes from piece
to piece. A stacked leaf becomes one input for each stage.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from autoshard.errors import ShardingError
from autoshard.ir.forms import PADDING, Form, unless_plain
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import apply, slice_along
from autoshard.ir.origin import Origin
from autoshard.ir.placement import AxisSizes, divides
from autoshard.ir.resizing import resized, resized_graph
from autoshard.ir.rewriting import copied, without_dead_ops
from autoshard.passes.analysis.inputs import Inputs
from autoshard.passes.pipeline.layer_axis import LAYER_STACK, LAYERS, layers_dim, spread_layers
from autoshard.passes.sharding.layout import Layout

_JOINS = {"sum": lax.add_p, "max": lax.max_p, "min": lax.min_p}


def cuts_off_a_chunk(op: Op) -> bool:
    return op.name == "slice" and op.attributes.is_chunk


@dataclass(frozen=True)
class Stacked:
    """A step with its stacks cut.

    Attributes:
        inputs: For each of the step's inputs, the graph's: one, or one for each stage.
        outputs: The same for its outputs.
        chunks: How many each stage runs.
        rows: For each stacked input whose layers the stages don't divide, the layer in each row of
            its parts, one part after the other. Parts are padded to one length.
    """

    graph: Graph
    carried: Mapping[int, int]
    inputs: list[list[int]]
    outputs: list[list[int]]
    chunks: int
    rows: Mapping[int, Form] = dataclasses.field(default_factory=dict)

    @classmethod
    def uncut(cls, graph: Graph, given: Inputs, chunks: int) -> "Stacked":
        inputs, outputs = (
            [[i] for i in range(len(side))] for side in (graph.inputs, graph.outputs)
        )
        return cls(graph, given.carried, inputs, outputs, chunks)

    def renumbered(self, old: Inputs) -> Inputs:
        """What is known of each input, said of each of its parts."""

        def parts(indices: Iterable[int]) -> list[int]:
            return [part for index in indices for part in self.inputs[index]]

        leaves = [leaf for leaf, own in zip(old.leaves, self.inputs, strict=True) for _ in own]
        batch = {part: dim for index, dim in old.batch.items() for part in self.inputs[index]}
        return Inputs(
            leaves, self.carried, batch, parts(old.data), parts(old.weights), parts(old.buffers)
        )


def piece_lengths(layers: int, count: int) -> list[int]:
    """How many layers each piece gets. The first and the last do more besides, and get fewest."""
    lengths = [-(-layers // count)] * count
    from_the_ends = sorted(range(count), key=lambda piece: (min(piece, count - 1 - piece), -piece))
    for piece in from_the_ends[: sum(lengths) - layers]:
        lengths[piece] -= 1
    return lengths


class _Unroller:
    """`shares` are the pieces' lengths, in units of which the layers' axis has their sum."""

    def __init__(
        self, layout: Layout, sizes: AxisSizes, shares: Sequence[int], stages: int
    ) -> None:
        self._layout, self._sizes, self._count = layout, sizes, len(shares)
        self._shares, chunks = shares, len(shares) // stages
        self._by_stage = [shares[first : first + chunks] for first in range(0, len(shares), chunks)]
        self._longest = max(map(sum, self._by_stage))
        self.ops: list[Op] = []
        self.pieces: dict[tuple[Value, int], list[Value]] = {}
        self._unjoined: dict[Value, int] = {}

    def _shortened(self, value: Value, dim: int, share: int) -> Value:
        shape = list(value.shape)
        shape[dim] = shape[dim] * share // sum(self._shares)
        return value.like(tuple(shape))

    def _cut(
        self, value: Value, dim: int, pieces: list[Value], origin: Origin, is_chunk: bool = False
    ) -> list[Value]:
        if pieces[0].shape == value.shape:
            return [value]
        start = 0
        for piece in pieces:
            self.ops.append(slice_along(value, dim, start, piece, origin).marked(is_chunk=is_chunk))
            start += piece.shape[dim]
        return pieces

    def rows_of(self, value: Value) -> Form | None:
        """Where the stages' parts hold the rows of a stacked input, if they are padded."""
        unit, held = value.shape[0] // sum(self._shares), np.array(list(map(sum, self._by_stage)))
        is_layer = (np.arange(self._longest * unit) < unit * held[:, None]).ravel()
        rows = np.where(is_layer, np.cumsum(is_layer) - 1, PADDING)
        return unless_plain(Form.of(value.shape[0], rows))

    def join(self, pieces: Sequence[Value], dim: int, result: Value, origin: Origin) -> Value:
        self.ops.append(apply(lax.concatenate_p, pieces, result, origin, dimension=dim))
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
            pieces = [self._shortened(value, dim, share) for share in self._shares]
            self.pieces[value, dim] = self._cut(self.whole(value, origin), dim, pieces, origin)
        return self.pieces[value, dim]

    def by_stage_in(self, value: Value) -> list[Value]:
        """Each stage's part of a stacked input, from which the input's pieces are cut."""
        parts, pieces = [self._shortened(value, 0, self._longest) for _ in self._by_stage], []
        for part, shares in zip(parts, self._by_stage, strict=True):
            own = [self._shortened(value, 0, share) for share in shares]
            pieces += self._cut(part, 0, own, Origin(), is_chunk=True)
        self.define(value, 0, pieces)
        return parts

    def by_stage_out(self, value: Value) -> list[Value]:
        """Each stage's part of a stacked output."""
        pieces, parts = iter(self.parts(value, 0, Origin())), []
        for shares in self._by_stage:
            own = [next(pieces) for _ in shares]
            for piece in own[: self._longest - sum(shares)]:  # Any layer will do as padding.
                own += self._cut(piece, 0, [self._shortened(value, 0, 1)], Origin())
            part = self._shortened(value, 0, self._longest)
            parts.append(self.join(own, 0, part, Origin()) if own[1:] else own[0])
        return parts

    def _new_piece(self, share: int, value: Value) -> Value:
        dim = layers_dim(self._layout.of(value))
        return value.like() if dim is None else self._shortened(value, dim, share)

    def _new_pieces(self, value: Value) -> list[Value]:
        return [self._new_piece(share, value) for share in self._shares]

    def _on_pieces(self, op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        copy = resized(op, inputs, outputs)
        if op.name == "constraint":  # A piece may have fewer layers than the axes on them.
            constraint = op.params["constraint"].where_even(inputs[0].shape, self._sizes)
            copy.params = {"constraint": constraint}
        return copy

    def _barrier(self, op: Op, dims: Sequence[int | None]) -> None:
        """Writes one barrier for all the pieces, since each result is just its operand."""
        inputs: list[Value] = []
        outputs: list[Value] = []
        for before, after, dim in zip(op.inputs, op.outputs, dims, strict=True):
            if dim is None:
                inputs.append(self.whole(before, op.origin))
                outputs.append(after)
            else:
                inputs += self.parts(before, dim, op.origin)
                self.define(after, dim, self._new_pieces(after))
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
        results = [self._new_pieces(value) for value in op.outputs]
        copies = [
            self._on_pieces(op, [p[i] for p in operands], [p[i] for p in results])
            for i in range(self._count)
        ]
        is_chained = seen.name == LAYER_STACK
        for copy, share in zip(() if is_chained else copies, self._shares, strict=False):
            resize = functools.partial(self._new_piece, share)
            copy.regions = tuple(resized_graph(region, resize) for region in op.regions)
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
            self.ops.append(apply(lax.copy_p, pieces[:1], value, op.origin))
        else:
            raise ShardingError(
                f"{op.origin.source}: Pipeline cannot tell how {op.name} combines the layers of a "
                "stack. Apply it to each layer inside the scan, or give it a rule."
            )

    def _chained(self, scan: Op, copies: list[Op]) -> list[Op]:
        start, carried = scan.params["constants"], scan.params["carried"]
        unit = scan.params["length"] // sum(self._shares)
        in_order = list(zip(copies, self._shares, strict=True))[
            :: -1 if scan.params["reverse"] else 1
        ]
        carry, chain = scan.inputs[start : start + carried], []
        for step, (copy, share) in enumerate(in_order, 1):
            params = {**scan.params, "length": unit * share}
            inputs = (*copy.inputs[:start], *carry, *copy.inputs[start + carried :])
            carry = (scan if step == self._count else copy).outputs[:carried]
            piece = copy.rewired(
                inputs, (*carry, *copy.outputs[carried:]), tuple(map(copied, scan.regions))
            )
            chain.append(dataclasses.replace(piece, params=params).marked(is_chunk=True))
        return chain

    def _reduce(self, value: Value, pieces: list[Value], op: Op) -> None:
        primitive, total = _JOINS[self._layout.of(value).reduction], pieces[0]
        for piece in pieces[1:]:
            result = value if piece is pieces[-1] else value.like()
            self.ops.append(apply(primitive, [total, piece], result, op.origin))
            total = result


def cut_stack(
    graph: Graph, given: Inputs, stack: Sequence[int], stages: int, chunks: int, sizes: AxisSizes
) -> Stacked:
    """Cuts the `stack` inputs, and all that goes with them, into `stages * chunks` pieces."""
    count, layers = stages * chunks, graph.inputs[stack[0]].shape[0]
    if layers < count:
        raise ShardingError(
            f"{given.leaves[stack[0]].name} stacks {layers} layers, too few for {stages} stages of "
            f"{chunks} chunk(s) each: a stage would be empty. Use fewer stages or chunks."
        )
    shares = [1] * count if divides(layers, count) else piece_lengths(layers, count)
    seen, layout = spread_layers(graph, given.carried, stack, sum(shares))
    unroller = _Unroller(layout, sizes, shares, stages)
    is_stacked = [layers_dim(layout.of(value)) == 0 for value in graph.inputs]
    inputs = [
        unroller.by_stage_in(value) if is_cut else [value]
        for value, is_cut in zip(graph.inputs, is_stacked, strict=True)
    ]
    for seen_op, op in zip(seen, graph.ops, strict=True):
        unroller.add(seen_op, op)
    outputs: list[list[Value]] = []
    for position, value in enumerate(graph.outputs):
        if position in given.carried and is_stacked[given.carried[position]]:
            outputs.append(unroller.by_stage_out(value))
        else:
            outputs.append([unroller.whole(value, Origin())])
    input_parts, output_parts = _numbered(inputs), _numbered(outputs)
    carried: dict[int, int] = {}
    for position, index in given.carried.items():
        carried.update(zip(output_parts[position], input_parts[index], strict=True))
    cut = Graph(
        tuple(itertools.chain(*inputs)), tuple(unroller.ops), tuple(itertools.chain(*outputs))
    )
    forms = {i: unroller.rows_of(value) for i, value in enumerate(graph.inputs) if is_stacked[i]}
    rows = {index: form for index, form in forms.items() if form is not None}
    return Stacked(without_dead_ops(cut), carried, input_parts, output_parts, chunks, rows)


def _numbered(parts: Sequence[Sequence[Value]]) -> list[list[int]]:
    numbers = iter(range(sum(map(len, parts))))
    return [[next(numbers) for _ in part] for part in parts]
