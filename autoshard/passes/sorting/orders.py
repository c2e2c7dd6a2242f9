"""Rewrites a graph as if each sort's permutation were the identity, and checks that it may.

The step's own array is then the rewritten one with its rows permuted. Work on each row keeps that
so. Undoing the sort ends it, and so does a sum over the rows. Anything else would show the order.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Graph, Obstacle, Op, OrderMatters, Value
from autoshard.ir.grouped import RAGGED_DOT, arrays_of, grouped_kind
from autoshard.ir.operations import RESHAPES, Intrinsic, apply
from autoshard.ir.origin import Origin
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.counts import Counts, never_falls
from autoshard.passes.sorting.facts import Fact, Facts, Order, Permuted
from autoshard.passes.sorting.row_wise import is_row_factor
from autoshard.passes.sorting.terms import COUNTING, Term
from autoshard.rules import RuleCache
from autoshard.rules.rule import dim_of


class Sighting(NamedTuple):
    """A place where orders would show, unless `results` are dead. None stands for an effect."""

    orders: Collection[Order]
    why: OrderMatters
    results: Sequence[Value] | None


def is_candidate(op: Op) -> bool:
    """Whether it sorts by one row of integers, and isn't one device's own already."""
    if op.name != "sort" or op.origin.manual:
        return False
    keys = op.inputs[0]
    return len(keys.shape) == 1 and keys.size > 1 and jnp.issubdtype(keys.dtype, jnp.integer)


def _stride(value: Value, dim: int) -> int:
    return math.prod(value.shape[dim + 1 :])


def _permuted_dim(value: Value, permuted: Permuted) -> int | None:
    wanted = permuted.order.rows, permuted.stride
    dims = (dim for dim, n in enumerate(value.shape) if (n, _stride(value, dim)) == wanted)
    return next(dims, None)


def _is_one_number(value: Value, fact: Fact) -> bool:
    return all(length == 1 or dim in fact.uniform for dim, length in enumerate(value.shape))


def _takes_whole_rows(op: Op, rows: int) -> bool:
    """Whether a gather or scatter is `x[indices]`, on an `x` with so many rows."""
    windows, collapsed, targets, batch = op.params["dimension_numbers"][:4]
    operand, indices = op.inputs[0].shape, op.inputs[1].shape
    slices = (op.outputs[0] if op.name == "gather" else op.inputs[2]).shape
    return (
        (tuple(collapsed), tuple(targets), tuple(batch), operand[0]) == ((0,), (0,), (), rows)
        and slices == (*indices[:-1], *operand[1:])
        and tuple(windows) == tuple(range(len(indices) - 1, len(slices)))
    )


class Unsorter(Counts):
    """One attempt, on all sorts but the `kept`.

    Attributes:
        sorts: Those that it took out.
        copies: The operations that stand where nothing is left to do.
    """

    def __init__(self, kept: Collection[Op]) -> None:
        super().__init__()
        self._kept, self._rule_of = kept, RuleCache()
        self.sorts: dict[Order, list[Op]] = defaultdict(list)
        self.sightings: list[Sighting] = []
        self.copies: set[Op] = set()
        self._repeated: dict[Term, tuple[Order, Value]] = {}
        self._totals: dict[Term, Value] = {}

    def run(self, graph: Graph) -> Graph:
        outside, self._repeated, self._totals = (self._repeated, self._totals), {}, {}
        graph = super().run(graph)
        self._repeated, self._totals = outside
        return graph

    def lose_track(self, op: Op, values: Sequence[Value]) -> None:
        for value in values:
            self.see(OrderMatters(Obstacle.USE, op.name, op.origin), [value], None)

    def see(self, why: OrderMatters, values: Sequence[Value], op: Op | None) -> None:
        """Notes that the orders of `values` show in the results of `op`, or for good."""
        if orders := {order for value in values for order in self.of(value).orders}:
            results = op.outputs if op and not op.effectful else None
            self.sightings.append(Sighting(orders, why, results))

    def _shown(self, op: Op, obstacle: Obstacle = Obstacle.USE) -> list[Op]:
        """Notes a sighting. Its results differ from the step's, so their terms prove nothing."""
        if any(self.of(value).orders for value in op.inputs):
            self.see(OrderMatters(obstacle, op.name, op.origin), op.inputs, op)
            self.known.update((value, Fact(self.terms.unknown(value))) for value in op.outputs)
        return [op]

    def _copy(self, op: Op, value: Value, result: Value, fact: Fact) -> Op:
        copy = apply(lax.copy_p, [value], result, op.origin)
        self.known[result] = fact
        self.copies.add(copy)
        return copy

    def _rewritten(
        self,
        op: Op,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        order: Order,
        power: int,
    ) -> list[Op]:
        """Stands `function` for `op`, whose result has its rows first and permuted so."""
        ops, (made,) = traced_ops(function, inputs, op.origin)
        for new in ops:
            Facts.visit_plain(self, new)
            self._note_uniform(new)
        (result,) = op.outputs
        permuted = Permuted(order, power, result.size // order.rows) if power else None
        fact = Fact(self.of(made).term, self.of(made).uniform, permuted)
        return [*ops, self._copy(op, made, result, fact)]

    def _power(self, value: Value, order: Order, wanted: int) -> int | None:
        """How often its leading rows are permuted by `order`. Equal rows are so as `wanted`."""
        fact = self.of(value)
        is_leading = value.shape[:1] == (order.rows,)
        if fact.term.number is not None or (is_leading and 0 in fact.uniform):
            return wanted if not fact.orders else None
        if fact.permuted is None:
            return None if fact.orders else 0
        fits = fact.permuted.order == order and fact.permuted.stride == value.size // order.rows
        return fact.permuted.power if fits else None

    def _permutation(self, indices: Value) -> Permuted | None:
        """Of indices that are a sort's permutation or its inverse, and so now count up."""
        fact = self.of(indices)
        is_whole = fact.permuted is not None and fact.permuted.order.rows == indices.size
        return fact.permuted if is_whole and fact.term.name == COUNTING else None

    def _sort(self, op: Op) -> list[Op] | None:
        facts, rows = list(map(self.of, op.inputs)), op.inputs[0].size
        if undone := self._permutation(op.inputs[0]):
            order, change = undone.order, -undone.power
        elif op in self._kept or facts[0].term.name == "sort":
            return None
        elif facts[0].term.bounds == bounds.of_dtype(jnp.uint32):
            return None  # A shuffle sorts random bits, and is the user's to keep.
        else:
            keys = tuple(fact.term for fact in facts[: op.params["num_keys"]])
            is_settled = op.params["is_stable"] or len(keys) == len(facts)
            order, change = Order(keys, rows, None if is_settled else op), 1
        powers = [self._power(value, order, 0) for value in op.inputs]
        if None in powers or (not undone and any(powers[: len(order.keys)])):
            return None
        if not undone:
            self.sorts[order].append(op)
            if facts[0].term.name == "transpose":
                self.transposed_keys[facts[0].term.operands[0]] = op.inputs[0]
        copies = []
        for value, result, fact, power in zip(op.inputs, op.outputs, facts, powers, strict=True):
            total = (power or 0) + change
            permuted = Permuted(order, total, 1) if total else None
            copies.append(self._copy(op, value, result, Fact(fact.term, permuted=permuted)))
        return copies

    def _by_permutation(self, op: Op) -> list[Op] | None:
        """A gather or scatter that moves each row once now moves none."""
        moved, operand, shape = self._permutation(op.inputs[1]), op.inputs[0], op.outputs[0].shape
        if moved is None or not _takes_whole_rows(op, moved.order.rows):
            return None
        order = moved.order
        if op.name == "gather":
            if (power := self._power(operand, order, -moved.power)) is None:
                return None
            return self._rewritten(
                op, lambda x: x.reshape(shape), [operand], order, power + moved.power
            )
        updates = op.inputs[2]
        if (power := self._power(updates, order, moved.power)) is None:
            return None
        power -= moved.power
        replaces = op.name == "scatter" and op.params["update_jaxpr"] is None
        if replaces or (op.name == "scatter-add" and self.of(operand).term.number == 0):
            return self._rewritten(op, lambda x: x.reshape(shape), [updates], order, power)
        if op.name == "scatter-add" and self._power(operand, order, power) == power:
            inputs = [operand, updates]
            return self._rewritten(op, lambda x, y: x + y.reshape(shape), inputs, order, power)
        return None

    def _grouping(self, counts: Value, orders: Collection[Order]) -> Order | Obstacle:
        """The order, among `orders`, whose consecutive rows these counts put into groups."""
        tally, groups = self.of(counts).tally, self.groups_of.get(counts)
        if tally is None or groups is None or len(counts.shape) != 1:
            return Obstacle.COUNTS
        for order in orders:
            if order.rows == groups.size and never_falls(tally.groups, order.keys[0]):
                limits = tally.groups.bounds
                return order if limits and limits[0] >= 0 else Obstacle.NEGATIVE_KEYS
        return Obstacle.COUNTS

    def _ragged_dot(self, op: Op) -> list[Op]:
        if grouped_kind(op) is None:
            return self._shown(op)
        own = {order for value in op.inputs for order in self.of(value).orders}
        order = self._grouping(op.inputs[2], own or self.sorts)
        if isinstance(order, Obstacle):
            return self._shown(op, order)
        with_rows, (result,) = arrays_of(op).with_rows, op.outputs
        for position, value in enumerate(op.inputs):
            is_sorted = value.shape[0] == order.rows and self._power(value, order, 1) == 1
            if position in with_rows and not is_sorted:
                return self._shown(op, Obstacle.UNSORTED)
            if position not in with_rows and self.of(value).orders:
                return self._shown(op)
        routed = op.rewired((*op.inputs[:2], self.groups_of[op.inputs[2]]))
        routed.name = Intrinsic.ROUTED_DOT
        Facts.visit_plain(self, routed)
        if len(op.inputs) in with_rows:
            permuted = Permuted(order, 1, _stride(result, 0))
            self.known[result] = self.of(result)._replace(permuted=permuted)
        return [routed]

    def _expect_repeat(self, counts: Value) -> None:
        """Works out the term by which `jnp.repeat` would number the sorted rows' groups from 1."""
        order, tally = self._grouping(counts, self.sorts), self.of(counts).tally
        if isinstance(order, Obstacle) or tally is None or bounds.of_dtype(counts.dtype) is None:
            return
        if bounds.contains((0, counts.size - 1), tally.groups.bounds):
            repeat = functools.partial(jnp.repeat, total_repeat_length=order.rows)
            ops, _ = traced_ops(lambda n: repeat(n, n), [counts], Origin())
            for op in ops:
                self._number(op)
            numbers = [op for op in ops if op.name == "cumsum"][-1].outputs[0]
            self._repeated[self.of(numbers).term] = order, self.groups_of[counts]

    def _in_some_group(self, op: Op) -> list[Op] | None:
        """`arange(rows) < counts.sum()` marks the sorted rows that the counts include."""
        positions, total = map(self.of, op.inputs)
        counts, (result,) = self._totals.get(total.term), op.outputs
        if counts is None or positions.term.name != COUNTING or positions.orders or total.orders:
            return None
        order = self._grouping(counts, self.sorts)
        if isinstance(order, Obstacle) or not order.rows == op.inputs[0].size == result.size:
            return None
        if not bounds.contains(bounds.of_dtype(counts.dtype), (0, order.rows)):
            return None

        def is_counted(groups: Any) -> Any:
            return (groups < counts.size).reshape(result.shape)

        return self._rewritten(op, is_counted, [self.groups_of[counts]], order, 1)

    def _number(self, op: Op) -> Value | None:
        """Gives the results their terms. Returns the case that a select is known to pick."""
        Facts.visit_plain(self, op)
        choice = self.of(op.inputs[0]).term.number if op.name == "select_n" else None
        if choice is None or not 0 <= choice < len(op.inputs) - 1:
            return None
        chosen = op.inputs[1 + int(choice)]
        self.known[op.outputs[0]] = Fact(self.of(chosen).term)
        return chosen

    def _note_uniform(self, op: Op) -> None:
        facts = list(map(self.of, op.inputs))
        if op.name != "broadcast_in_dim" and not any(fact.uniform for fact in facts):
            return
        if op.name in RESHAPES and _is_one_number(op.inputs[0], facts[0]):
            (result,) = op.outputs
            self.known[result] = self.of(result)._replace(
                uniform=frozenset(range(len(result.shape)))
            )
            return
        rule = self._rule_of(op)
        varying = {
            factor
            for fact, dims in zip(facts, rule.operands, strict=True)
            for dim, factors in enumerate(dims)
            if dim not in fact.uniform
            for factor in factors
        }
        for result, dims in zip(op.outputs, rule.results, strict=True):
            uniform = frozenset(
                dim
                for dim, factors in enumerate(dims)
                if factors and factors[0] not in varying and is_row_factor(op, rule, factors[0])
            )
            self.known[result] = self.of(result)._replace(uniform=uniform)

    def _row_wise(self, op: Op) -> list[Op]:
        """Passes the order on, if all operands that differ between the rows have it."""
        facts, rule = list(map(self.of, op.inputs)), self._rule_of(op)
        first = next(index for index, fact in enumerate(facts) if fact.orders)
        permuted = facts[first].permuted
        dim = _permuted_dim(op.inputs[first], permuted) if permuted else None
        factors = () if dim is None else rule.operands[first][dim]
        if permuted is None or not factors or not is_row_factor(op, rule, factors[0]):
            return self._shown(op)
        for value, fact, dims in zip(op.inputs, facts, rule.operands, strict=True):
            dim = dim_of(dims, factors[0])
            is_same_for_all = dim is None or dim in fact.uniform or fact.term.number is not None
            if is_same_for_all and not fact.orders:
                continue
            if dim is None or fact.permuted != permuted._replace(stride=_stride(value, dim)):
                return self._shown(op, Obstacle.UNSORTED)
        for result, dims in zip(op.outputs, rule.results, strict=True):
            if (dim := dim_of(dims, factors[0])) is not None:
                moved = permuted._replace(stride=_stride(result, dim))
                self.known[result] = self.of(result)._replace(permuted=moved)
        if op.params.get("indices_are_sorted") and facts[1].permuted:
            return [dataclasses.replace(op, params={**op.params, "indices_are_sorted": False})]
        return [op]

    def _in_order(self, op: Op) -> list[Op]:
        """For an operation whose results have their terms, and that is no special case."""
        if not any(self.of(value).orders for value in op.inputs):
            return [op]
        if len(op.outputs) == 1:
            result, fact = op.outputs[0], self.of(op.outputs[0])
            sources = [value for value in op.inputs if self.of(value).orders]
            is_same = self.of(sources[0]).term is fact.term and sources[0].size == result.size
            if is_same and len(sources) == 1 and (permuted := self.of(sources[0]).permuted):
                self.known[result] = fact._replace(permuted=permuted)
                return [op]
            if self._is_decided_by_bounds(op):
                return [op]
        return self._row_wise(op)

    def _is_decided_by_bounds(self, op: Op) -> bool:
        known = [self.of(value).term.bounds for value in op.inputs]
        found = bounds.infer(op, 0, known)
        return found is not None and found[0] == found[1]

    def visit_plain(self, op: Op) -> list[Op]:
        if chosen := self._number(op):
            return [self._copy(op, chosen, op.outputs[0], self.of(chosen))]
        self._note_uniform(op)
        if op.name == RAGGED_DOT:
            return self._ragged_dot(op)
        if is_candidate(op) and (ops := self._sort(op)):
            return ops
        if op.name in ("gather", "scatter", "scatter-add") and (ops := self._by_permutation(op)):
            return ops
        if op.name == "cumsum" and (found := self._repeated.get(self.of(op.outputs[0]).term)):
            order, groups = found
            dtype = op.outputs[0].dtype
            return self._rewritten(op, lambda x: x.astype(dtype) + 1, [groups], order, 1)
        if op.name == "lt" and (ops := self._in_some_group(op)):
            return ops
        if op.name == "reduce_sum" and op.inputs[0] in self.groups_of and not op.outputs[0].shape:
            self._totals[self.of(op.outputs[0]).term] = op.inputs[0]
        if op.name == "slice" and op.inputs[0] in self.groups_of:
            self._expect_repeat(op.inputs[0])
        return [*self._in_order(op), *self.note_tally(op)]
