"""Writes the per-device program: local shapes, and a collective for each change of placement.

Equal operations on equal operands are merged and dead ones dropped, as XLA would do, so that the
collectives left here are those that run.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from autoshard.ir.collectives import COLLECTIVES, SUMS, Move
from autoshard.ir.graph import Attributes, Change, Graph, Op, ShardOf, Use, Value
from autoshard.ir.operations import Intrinsic, cast
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Placement
from autoshard.ir.rewriting import without_dead_ops, work_key
from autoshard.ir.time_axis import TIME
from autoshard.passes.compilation import Compilation
from autoshard.passes.partition.exchange import write_take
from autoshard.passes.partition.ring import write_ring
from autoshard.passes.partition.routes import Route, find_route
from autoshard.passes.partition.sorted_versions import SortedVersions, with_room
from autoshard.passes.partition.writer import LocalWriter
from autoshard.passes.sharding.layout import Layout
from autoshard.rules.manual import EDGES


class _Partitioner:
    """Partitions one graph or region."""

    def __init__(
        self, layout: Layout, routes: dict[Hashable, Route], default_origin: Origin
    ) -> None:
        self._layout, self._routes, self._default_origin = layout, routes, default_origin
        self._ops: list[Op] = []
        self._versions: dict[Value, dict[Placement, Value]] = {}
        self._producers: dict[Value, Op] = {}
        self._emitted: dict[Hashable, tuple[Value, ...]] = {}
        self._zeros: set[Value] = set()
        self._sorted = SortedVersions(layout, self._writer, self._plain)
        self.timed: dict[Value, Placement] = {}

    def run(self, graph: Graph, owner: Op | None) -> Graph:
        inputs = tuple(self._local(value, self._layout.of(value)) for value in graph.inputs)
        self._define(graph.inputs, inputs)
        for op in graph.ops:
            self._partition(op)
        needed = self._layout.needed
        outputs = [
            self._fetch((graph, i), value, needed[graph, i], owner)
            for i, value in enumerate(graph.outputs)
        ]
        return without_dead_ops(Graph(inputs, tuple(self._ops), tuple(outputs)))

    def _local(self, value: Value, placement: Placement) -> Value:
        whole = with_room(value, self._layout.made_sorted.get(value), self._layout.sizes)
        return value.like(placement.local_shape(whole.shape, self._layout.sizes))

    def _writer(self, origin: Origin) -> LocalWriter:
        return LocalWriter(lambda op: self._emit(op, work_key(op)), origin)

    def _define(self, values: tuple[Value, ...], locals_: tuple[Value, ...]) -> None:
        for value, local in zip(values, locals_, strict=True):
            if value in self._layout.made_sorted:
                self._sorted.made[value] = local
            else:
                self._versions[value] = {self._layout.of(value): local}
                self._sorted.note_groups(value, self._producers.get(value))
            self._note_time(local, self._layout.of(value))

    def _note_time(self, local: Value, placement: Placement) -> None:
        if TIME in self._layout.sizes and (TIME in placement.partial or TIME in placement.axes):
            self.timed[local] = placement

    def _partition(self, op: Op) -> None:
        layout = self._layout
        needed = tuple([layout.needed[op, i] for i in range(len(op.inputs))])
        if op.name == Intrinsic.TURN:
            needed = (layout.of(op.outputs[0]),)
        elif op.name == Intrinsic.TAKE:
            self._take(op, needed)
            return
        inputs = tuple([self._operand(op, i, placement) for i, placement in enumerate(needed)])
        self._producers.update(dict.fromkeys(op.outputs, op))
        if op.name in ("constraint", Intrinsic.TURN, *EDGES):
            self._define(op.outputs, inputs)
            return
        made = tuple([layout.of(value) for value in op.outputs])
        regions = op.regions
        if op.name != "shard_map":
            regions = tuple(
                _Partitioner(layout, self._routes, op.origin).run(r, op) for r in regions
            )
        local = op.rewired(inputs, tuple(map(self._local, op.outputs, made)), regions)
        if op.name == Intrinsic.ROUTED_DOT:
            self._define(op.outputs, (self._sorted.multiply(op, local),))
            return
        if op.attributes.in_ring:
            out = self._writer(op.origin)
            self._define(op.outputs, tuple(write_ring(out, local, needed[0], layout.sizes)))
            return
        key = work_key(local)
        if (rule := layout.rules.get(op)) is not None and rule.local is not None:
            whole = self._sorted.as_held(op)
            local.attributes = op.attributes._replace(shard_of=ShardOf(whole, needed, made))
        outputs = self._emit(local, None if key is None else (key, needed, made))
        self._define(op.outputs, outputs)
        if op.name == "broadcast_in_dim" and self._is_zero(inputs[0]):
            self._zeros.update(outputs)

    def _take(self, op: Op, needed: tuple[Placement, ...]) -> None:
        """Writes a `take` as what each device sends, the exchanges, and what it keeps."""
        layout, dim, (result,) = self._layout, op.params["dim"], op.outputs
        made, lying = layout.of(result), list(needed)
        for index, value in enumerate(op.inputs):
            is_everywhere = value.shape and layout.of(value) == Placement.whole(len(value.shape))
            if is_everywhere and op.params["crosses"] and made.dims[dim]:
                lying[index] = needed[index].with_dim(dim, ())
        inputs = [self._operand(op, index, placement) for index, placement in enumerate(lying)]
        change = Change(op.inputs[0], self._producers.get(op.inputs[0]), op, 0, lying[0], made)
        self._producers[result] = op

        def emit(local: Op) -> Value:
            local = local.marked(change=change) if local.name == Move.PERMUTE else local
            (output,) = self._emit(local, work_key(local.marked(change=None)))
            self._note_time(output, made)
            return output

        self._define(op.outputs, (write_take(op, inputs, lying, made, layout.sizes, emit),))

    def _operand(self, op: Op, index: int, goal: Placement) -> Value:
        value, narrow = op.inputs[index], self._layout.travels_as.get((op, index))
        if narrow is None:
            return self._fetch((op, index), value, goal, op)
        stored = self._layout.of(value)
        shard = self._cast(self._versions[value][stored], narrow, op.origin)
        arrived = self._travel(value, {stored: shard}, goal, op, index)
        return self._cast(arrived, value.dtype, op.origin)

    def _cast(self, local: Value, dtype: np.dtype, origin: Origin) -> Value:
        return self._emit(cast(local, dtype, origin), ("cast", local, dtype))[0]

    def _emit(self, op: Op, key: Hashable | None) -> tuple[Value, ...]:
        outputs = op.outputs if key is None else self._emitted.setdefault(key, op.outputs)
        if outputs is op.outputs:
            self._ops.append(op)
        return outputs

    def _is_zero(self, local: Value) -> bool:
        return local in self._zeros or (local.literal is not None and not local.literal.any())

    def _route(self, value: Value, start: Placement, goal: Placement) -> Route:
        key = value.shape, start, goal
        if key not in self._routes:
            self._routes[key] = find_route(*key, self._layout.sizes, self._layout.scattered_early)
        return self._routes[key]

    def _fetch(self, use: Use, value: Value, goal: Placement, user: Op | None) -> Value:
        if user is not None and (held := self._layout.needed_sorted.get(use)):
            return self._sorted.fetch(value, goal, held, user, use[1])
        return self._plain(value, goal, user, use[1])

    def _plain(self, value: Value, goal: Placement, user: Op | None, index: int) -> Value:
        """`value` placed as `goal`, with its rows in their own order."""
        if value.literal is not None:
            self._versions.setdefault(value, {Placement(()): value})
        elif value not in self._versions:
            local = self._sorted.unsorted(value, user or self._producers[value])
            self._versions[value] = {self._layout.of(value): local}
            self._note_time(local, self._layout.of(value))
        versions = self._versions[value]
        return versions.get(goal) or self._travel(value, versions, goal, user, index)

    def _travel(
        self,
        value: Value,
        versions: dict[Placement, Value],
        goal: Placement,
        user: Op | None,
        index: int,
    ) -> Value:
        """`value` placed as `goal`, from whichever of its versions is nearest."""
        now = min(versions, key=lambda start: self._route(value, start, goal).cost)
        local, producer = versions[now], self._producers.get(value)
        for move, params, to in self._route(value, now, goal).hops:
            if not (move is Move.KEEP_ON_FIRST and self._is_zero(local)):
                change = Change(value, producer, user, index, now, to)
                local = self._move(local, move, params, change)
                self._note_time(local, to)
            now, versions[to] = to, local
        return local

    def _move(self, local: Value, move: Move, params: dict[str, Any], change: Change) -> Value:
        # A reduction belongs to what left it due, and any other move to what needs it.
        blamed = (
            (change.producer or change.user) if move in SUMS else (change.user or change.producer)
        )
        origin = blamed.origin if blamed else self._default_origin
        result = local.like(change.after.local_shape(change.value.shape, self._layout.sizes))
        attributes = Attributes(change=change if move in COLLECTIVES else None)
        op = Op(move, (local,), (result,), params, origin, attributes=attributes)
        return self._emit(op, (move, local, tuple(params.values())))[0]


def partition(step: Compilation) -> None:
    """Writes one device's program, with a route of collectives wherever a placement changes.

    Input: `step.graph` and `step.layout`.
    Output: `step.local`, whose collectives have the attribute `change`, and `step.timed`.
    Example: `sum(x)` of `x: f32[8] [dp]` on two devices becomes `all-reduce(sum(x))` of `f32[4]`.
    """
    partitioner = _Partitioner(step.layout, {}, step.definition)
    step.local, step.timed = partitioner.run(step.graph, None), partitioner.timed
