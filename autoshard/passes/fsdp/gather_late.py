"""Gathers each unit shortly before it is used, and again when it is used after a long gap.

The partitioner gathers a weight once and keeps it. Here a unit's uses are cut into visits, and
each visit gets its own gather. A gather passes through a barrier with an activation of the visit
`prefetch` places earlier. So XLA can neither merge it with an earlier gather nor start it sooner,
which bounds how many units are whole at once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from autoshard.ir.collectives import COLLECTIVES, OWN_COLLECTIVES, Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.fsdp.buckets import Bucketing, Member
from autoshard.passes.fsdp.storage import Owner, Sharding
from autoshard.passes.reasons import Change

_COSTLY = frozenset({*PRODUCTS, "optimization_barrier", *COLLECTIVES, *OWN_COLLECTIVES})


@dataclass(eq=False)
class _Visit:
    """A run of uses of one unit. `start` is the position of the first."""

    unit: str
    start: int
    gathers: dict[Op, None] = field(default_factory=dict)


class _Gatherer:
    def __init__(self, graph: Graph, sharding: Sharding, bucketing: Bucketing) -> None:
        self._graph, self._strategy, self._bucketing = graph, sharding.strategy, bucketing
        self._made_at = {value: place for place, op in enumerate(graph.ops) for value in op.outputs}
        self._owners: dict[Op, Owner] = {}
        # Gathered weights and what follows from them alone, with the gathers that they rest on.
        self._sources: dict[Value, tuple[Op, ...]] = {}
        for op in graph.ops:
            change = (
                op.facts if op.name == Move.ALL_GATHER and isinstance(op.facts, Change) else None
            )
            variables = [value for value in op.inputs if value.literal is None]
            if (
                change
                and change.value in sharding.weights
                and set(op.params["axes"]) <= set(sharding.axes)
                and variables[0] not in self._sources
            ):
                self._owners[op] = sharding.weights[change.value]
                self._sources[op.outputs[0]] = (op,)
            elif (
                variables
                and self._is_cheap(op)
                and all(value in self._sources for value in variables)
            ):
                sources = tuple(
                    dict.fromkeys(g for value in variables for g in self._sources[value])
                )
                self._sources.update(dict.fromkeys(op.outputs, sources))
        self._users = [*graph.ops, Op("return", graph.outputs, ())]
        self._ops: list[Op] = []
        self._renamed: dict[Value, Value] = {}
        self._hoisted: set[Op] = set()
        self._copies: dict[tuple[Value, tuple[_Visit, ...]], Value] = {}
        self._reduced: list[list[Value]] = [[], []]

    @staticmethod
    def _is_cheap(op: Op) -> bool:
        return not (op.regions or op.effectful or op.name in _COSTLY)

    def _is_sunk(self, op: Op) -> bool:
        return bool(op.outputs) and op.outputs[0] in self._sources

    def _find_visits(self) -> tuple[list[_Visit], dict[tuple[int, Op], _Visit]]:
        """A unit stays whole across a gap only if what is used in the gap is smaller than it."""
        sizes: dict[str, int] = defaultdict(int)
        for gather, owner in self._owners.items():
            sizes[owner.unit] += gather.outputs[0].nbytes
        visits: list[_Visit] = []
        visit_of: dict[tuple[int, Op], _Visit] = {}
        recent: dict[str, _Visit] = {}  # Least recently used first.
        for position, op in enumerate(self._users):
            for gather in (
                ()
                if self._is_sunk(op)
                else (g for v in op.inputs for g in self._sources.get(v, ()))
            ):
                unit, gap = (
                    self._owners[gather].unit,
                    0.0 if self._strategy.reshard_after_forward else -math.inf,
                )
                for other in reversed(recent) if unit in recent else ():
                    if other == unit or gap >= sizes[unit]:
                        break
                    gap += sizes[other]
                visit = recent.pop(unit, None)
                if visit is None or gap >= sizes[unit]:
                    visits.append(visit := _Visit(unit, position))
                recent[unit] = visit_of[position, gather] = visit
                visit.gathers[gather] = None
        return visits, visit_of

    def _ready_at(self, shard: Value) -> int:
        """A cast or slice of an input can be made at any time."""
        if (position := self._made_at.get(shard)) is None:
            return 0
        op = self._graph.ops[position]
        variables = [value for value in op.inputs if value.literal is None]
        can_move = self._is_cheap(op) and len(variables) == 1 and variables[0] not in self._sources
        return self._ready_at(variables[0]) if can_move else position + 1

    def _current(self, value: Value) -> Value:
        while value in self._renamed:
            value = self._renamed[value]
        return value

    def _shard(self, value: Value, now: int) -> Value:
        position = self._made_at.get(value, -1)
        if position >= now and (op := self._graph.ops[position]) not in self._hoisted:
            self._hoisted.add(op)
            self._ops.append(op.rewired(tuple(self._shard(v, now) for v in op.inputs)))
        return self._current(value)

    def _issue(self, visit: _Visit, gathers: Sequence[Op], now: int) -> None:
        user = self._users[now]
        shards = [self._shard(gather.inputs[0], now) for gather in gathers]
        activations = [v for v in user.inputs if v in self._made_at and v not in self._sources]
        if activations:
            # Earlier gradients are held too, or XLA could leave them whole until the update.
            latest = max(activations, key=self._made_at.__getitem__)
            held = list(dict.fromkeys(map(self._current, [latest, *self._reduced[0]])))
            self._reduced = [self._reduced[1], []]
            before = (*held, *shards)
            after = tuple(Value(value.shape, value.dtype) for value in before)
            self._ops.append(Op("optimization_barrier", before, after, origin=user.origin))
            self._renamed.update(zip(held, after, strict=False))
            shards = list(after[len(held) :])
        members = [
            Member(g, shard, self._owners[g].trainable)
            for g, shard in zip(gathers, shards, strict=True)
        ]
        is_backward = self._users[visit.start].origin.phase is Phase.BACKWARD
        reason = "FSDP gathers, for the backward pass," if is_backward else "FSDP gathers"
        written, results = self._bucketing.write(members, visit.unit, reason)
        self._ops += written
        for gather, result in zip(gathers, results, strict=True):
            self._copies[gather.outputs[0], (visit,)] = result

    def _whole(self, value: Value, visits: dict[Op, _Visit]) -> Value:
        """`value`, recomputed from this visit's gathers if it follows from weights alone."""
        if value not in self._sources:
            return self._current(value)
        key = tuple(visits[gather] for gather in self._sources[value])
        if (value, key) not in self._copies:
            op = self._graph.ops[self._made_at[value]]
            inputs = tuple(self._whole(operand, visits) for operand in op.inputs)
            self._ops.append(op.rewired(inputs, tuple(Value(v.shape, v.dtype) for v in op.outputs)))
            self._copies.update(
                zip(((v, key) for v in op.outputs), self._ops[-1].outputs, strict=True)
            )
        return self._copies[value, key]

    def run(self) -> Graph:
        visits, visit_of = self._find_visits()
        issued_at: dict[int, dict[_Visit, list[Op]]] = defaultdict(lambda: defaultdict(list))
        for number, visit in enumerate(visits):
            earliest = visits[max(number - self._strategy.prefetch, 0)].start
            for gather in visit.gathers:
                issued_at[max(earliest, self._ready_at(gather.inputs[0]))][visit].append(gather)
        for position, op in enumerate(self._users):
            for visit, gathers in issued_at.get(position, {}).items():
                self._issue(visit, gathers, position)
            if self._is_sunk(op) or op in self._hoisted:
                continue
            used = {
                g: visit_of[position, g]
                for value in op.inputs
                for g in self._sources.get(value, ())
            }
            self._ops.append(op.rewired(tuple([self._whole(value, used) for value in op.inputs])))
            if op.name == Move.REDUCE_SCATTER and isinstance(op.facts, str):
                self._reduced[1] += op.outputs
        *ops, returned = self._ops
        return Graph(self._graph.inputs, tuple(ops), returned.inputs)


def gather_late(graph: Graph, sharding: Sharding, bucketing: Bucketing) -> Graph:
    """Rewrites one graph, and not its regions."""
    return _Gatherer(graph, sharding, bucketing).run()
