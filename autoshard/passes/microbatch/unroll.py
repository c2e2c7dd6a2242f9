"""Writes out the scans and conds that hold a value of the whole batch.

A loop over micro-batches cannot stop inside a scan over layers to wait for a sum. Written out,
each layer's sum is an ordinary coupling.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jax import lax

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import apply, fill_zeros, slice_along
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.rewriting import copied, without_dead_ops
from autoshard.rules.callbacks import CALLBACKS

MOST_ITERATIONS = 256
"""A guess at the longest scan that still compiles in fair time when it is written out."""


@dataclass(frozen=True, slots=True, eq=False)
class Unrolled(Origin):
    """The origin of an operation that stood in the scan `loop`."""

    loop: Op | None = None


def can_unroll(op: Op) -> bool:
    """Whether it can be written out. Each branch of a cond then runs, so each must end."""
    if op.attributes.runs_once:
        return False
    if op.name == "scan":
        return bool(0 < op.params["length"] <= MOST_ITERATIONS)
    has_while = any(inner.name == "while" for inner in op.inner_ops())
    return op.name == "cond" and not has_while


def is_derivative(backward: Op, forward: Op) -> bool:
    """Whether a loop or cond of the backward pass is like a forward one, and reads its values."""
    is_as_long = backward.params.get("length") == forward.params.get("length")
    is_alike = backward.name == forward.name and is_as_long
    shared = {*forward.inputs, *forward.outputs}.intersection(backward.inputs)
    is_backward = backward.origin.phase is Phase.BACKWARD and backward is not forward
    return is_alike and is_backward and any(value.literal is None for value in shared)


class _Writer:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._same: dict[Value, Value] = {}
        self._rows: dict[tuple[Value, int], Value] = {}

    def current(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._same.get(value, value) for value in values)

    def _row(self, stacked: Value, index: int, origin: Origin) -> Value:
        """One slice of a stack. A backward scan reads the very values that the forward one made."""
        if (stacked, index) not in self._rows:
            row = self._rows[stacked, index] = stacked.like(stacked.shape[1:])
            cut = stacked.like((1, *row.shape))
            self.ops.append(slice_along(stacked, 0, index, cut, origin))
            self.ops.append(apply(lax.squeeze_p, [cut], row, origin, dimensions=(0,)))
        return self._rows[stacked, index]

    def _inline(self, region: Graph, operands: Sequence[Value], holder: Op) -> list[Value]:
        body, branch = copied(region), holder.regions.index(region) if holder.name == "cond" else 0
        self._same.update(zip(body.inputs, operands, strict=True))
        for op in body.ops:
            op = op.rewired(self.current(op.inputs))
            if holder.name == "scan":
                op.origin = _inside(op.origin, holder)
            else:
                op.origin = dataclasses.replace(op.origin, branch=(holder.origin, branch))
            if holder.name == "cond" and _leaves_a_trace(op):
                op = _guarded(op, holder.inputs[0], branch, len(holder.regions))
            self.ops.append(op)
        return list(self.current(body.outputs))

    def scan(self, op: Op) -> None:
        start, carried, inputs = op.params["constants"], op.params["carried"], op.inputs
        loop = op.origin.loop if isinstance(op.origin, Unrolled) and op.origin.loop else op
        carry, indices = list(inputs[start : start + carried]), range(op.params["length"])
        origin = _inside(op.origin, loop)
        for index in reversed(indices) if op.params["reverse"] else indices:
            rows = [self._row(value, index, origin) for value in inputs[start + carried :]]
            results = self._inline(op.regions[0], [*inputs[:start], *carry, *rows], loop)
            carry = results[:carried]
            for stacked, row in zip(op.outputs[carried:], results[carried:], strict=True):
                self._rows[stacked, index] = row
        self._same.update(zip(op.outputs, carry, strict=False))
        for stacked in op.outputs[carried:]:
            parts = tuple(self._rows[stacked, index] for index in indices)
            self.ops.append(apply(lax.stack_p, parts, stacked, origin, axis=0))

    def cond(self, op: Op) -> None:
        results = [self._inline(region, op.inputs[1:], op) for region in op.regions]
        undefined: set[Value] = set()  # What a branch gives for the residuals of another.
        for made in self.ops:
            is_spread = made.name == "broadcast_in_dim" and made.inputs[0] in undefined
            undefined.update(made.outputs if is_spread or made.name in ("empty", "empty2") else ())
        for result, cases in zip(op.outputs, zip(*results, strict=True), strict=True):
            if len(defined := [case for case in cases if case not in undefined]) == 1:
                self._same[result] = defined[0]
            else:
                self.ops.append(apply(lax.select_n_p, (op.inputs[0], *cases), result, op.origin))


def _inside(origin: Origin, loop: Op) -> Unrolled:
    fields = {field.name: getattr(origin, field.name) for field in dataclasses.fields(Origin)}
    return Unrolled(**fields, loop=loop)


def _leaves_a_trace(op: Op) -> bool:
    """Whether running it shows. Even a pure callback may raise, as `eqx.error_if`'s does."""
    return op.effectful or any(each.name in CALLBACKS for each in (op, *op.inner_ops()))


def _guarded(op: Op, index: Value, branch: int, branches: int) -> Op:
    """`op` with each of its effects in a cond, which has it only if `index` is `branch`."""
    if op.name not in ("scan", "cond"):
        inputs = tuple(value.like() for value in op.inputs)
        skipped = tuple(fill_zeros(value, op.origin) for value in op.outputs)
        regions = tuple(
            copied(Graph(inputs, (op.rewired(inputs),) if i == branch else skipped, op.outputs))
            for i in range(branches)
        )
        guard = Op("cond", (index, *op.inputs), op.outputs, {}, op.origin, None, regions)
        guard.effectful = op.effectful
        return guard.marked(runs_once=True)

    def with_guards(region: Graph) -> Graph:
        inside = index.like()
        ops = (
            _guarded(o, inside, branch, branches) if _leaves_a_trace(o) else o for o in region.ops
        )
        return Graph((inside, *region.inputs), tuple(ops), region.outputs)

    guarded = op.map_regions(with_guards)
    if op.name == "cond":
        return guarded.rewired((op.inputs[0], index, *op.inputs[1:]))
    params = {**op.params, "constants": op.params["constants"] + 1}
    return dataclasses.replace(guarded, inputs=(index, *op.inputs), params=params)


def unroll(graph: Graph, chosen: Collection[Op]) -> Graph:
    """Replaces the `chosen` scans with their iterations, and conds with selects."""
    writer = _Writer()
    for op in graph.ops:
        current = op.rewired(writer.current(op.inputs))
        if op not in chosen:
            writer.ops.append(current)
        elif op.name == "scan":
            writer.scan(current)
        else:
            writer.cond(current)
    return without_dead_ops(Graph(graph.inputs, tuple(writer.ops), writer.current(graph.outputs)))
