"""Writes the per-device program: local shapes, and a collective for each change of placement.

Equal operations on equal operands are merged and dead ones dropped, as XLA would do, so that the
collectives left here are those that run.
"""

import functools
from collections.abc import Hashable
from typing import Any

from autoshard.ir.collectives import COLLECTIVES, Move
from autoshard.ir.graph import Graph, Op, Value, cast, without_dead_ops, work_key
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Placement
from autoshard.ir.time_axis import TIME
from autoshard.passes.layout import Layout
from autoshard.passes.reasons import Change
from autoshard.passes.routes import Route, find_route
from autoshard.rules.manual import EDGES
from autoshard.rules.rule import LocalView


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
        self.timed: set[Value] = set()

    def run(self, graph: Graph, owner: Op | None) -> Graph:
        inputs = tuple(self._local(value, self._layout.of(value)) for value in graph.inputs)
        self._define(graph.inputs, inputs)
        for op in graph.ops:
            self._partition(op)
        needed = self._layout.needed
        outputs = [
            self._fetch(value, needed[graph, i], owner, i) for i, value in enumerate(graph.outputs)
        ]
        return without_dead_ops(Graph(inputs, tuple(self._ops), tuple(outputs)))

    def _local(self, value: Value, placement: Placement) -> Value:
        return Value(placement.local_shape(value.shape, self._layout.sizes), value.dtype)

    def _define(self, values: tuple[Value, ...], locals_: tuple[Value, ...]) -> None:
        for value, local in zip(values, locals_, strict=True):
            self._versions[value] = {self._layout.of(value): local}
            self._note_time(local, self._layout.of(value))

    def _note_time(self, local: Value, placement: Placement) -> None:
        if TIME in self._layout.sizes and (TIME in placement.partial or TIME in placement.axes):
            self.timed.add(local)

    def _partition(self, op: Op) -> None:
        layout = self._layout
        needed = tuple([layout.needed[op, i] for i in range(len(op.inputs))])
        inputs = tuple([self._operand(op, i, placement) for i, placement in enumerate(needed)])
        self._producers.update(dict.fromkeys(op.outputs, op))
        if op.name == "constraint" or op.name in EDGES:
            self._define(op.outputs, inputs)
            return
        made = tuple([layout.of(value) for value in op.outputs])
        regions = op.regions
        if op.name != "shard_map":
            regions = tuple(
                _Partitioner(layout, self._routes, op.origin).run(r, op) for r in regions
            )
        local = op.rewired(inputs, tuple(map(self._local, op.outputs, made)), regions)
        if (rule := layout.rules.get(op)) is not None and rule.local is not None:
            local.run = functools.partial(rule.local, LocalView(op, needed, made, layout.sizes))
        key = work_key(local)
        outputs = self._emit(local, None if key is None else (key, needed, made))
        self._define(op.outputs, outputs)
        if op.name == "broadcast_in_dim" and self._is_zero(inputs[0]):
            self._zeros.update(outputs)

    def _operand(self, op: Op, index: int, goal: Placement) -> Value:
        value, narrow = op.inputs[index], self._layout.travels_as.get((op, index))
        if narrow is None:
            return self._fetch(value, goal, op, index)
        stored = self._layout.of(value)
        shard = self._cast(self._versions[value][stored], narrow, op.origin)
        return self._cast(
            self._travel(value, {stored: shard}, goal, op, index), value.dtype, op.origin
        )

    def _cast(self, local: Value, dtype: Any, origin: Origin) -> Value:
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

    def _fetch(self, value: Value, goal: Placement, user: Op | None, index: int) -> Value:
        if value.literal is not None:
            self._versions.setdefault(value, {Placement(()): value})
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
                change = Change(value, producer, user, index, now, to, self._layout.rules.get(user))  # type: ignore[arg-type]
                local = self._move(local, move, params, change)
                self._note_time(local, to)
            now, versions[to] = to, local
        return local

    def _move(self, local: Value, move: Move, params: dict[str, Any], change: Change) -> Value:
        blamed = change.blamed(move)
        origin = blamed.origin if blamed else self._default_origin
        result = Value(
            change.after.local_shape(change.value.shape, self._layout.sizes), local.dtype
        )
        op = Op(
            move, (local,), (result,), params, origin, facts=change if move in COLLECTIVES else None
        )
        return self._emit(op, (move, local, tuple(params.values())))[0]


def partition(graph: Graph, layout: Layout, origin: Origin) -> tuple[Graph, set[Value]]:
    """A graph that takes and returns shards, and its values that differ between micro-batches.

    Each collective's `facts` is the `Change` that it is part of.
    """
    partitioner = _Partitioner(layout, {}, origin)
    return partitioner.run(graph, None), partitioner.timed
