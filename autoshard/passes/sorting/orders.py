"""Rewrites what makes, applies and undoes a sort's permutation, as if that were the identity."""

import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import lax

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Graph, Obstacle, Op, Value
from autoshard.ir.grouped import RAGGED_DOT, arrays_of, grouped_kind
from autoshard.ir.operations import Intrinsic
from autoshard.ir.origin import Origin
from autoshard.ir.placement import divides
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.counts import never_falls
from autoshard.passes.sorting.facts import Fact, Facts, Order, Permuted
from autoshard.passes.sorting.permutations import Permutations
from autoshard.passes.sorting.terms import COUNTING, Term


def is_candidate(op: Op) -> bool:
    """Whether it sorts by one row of integers, and isn't one device's own already."""
    if op.name != "sort" or op.origin.manual:
        return False
    keys = op.inputs[0]
    return len(keys.shape) == 1 and keys.size > 1 and jnp.issubdtype(keys.dtype, jnp.integer)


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


class Unsorter(Permutations):
    """One attempt, on all sorts but the `kept`.

    Attributes:
        sorts: Those that it took out.
    """

    def __init__(self, kept: Collection[Op]) -> None:
        super().__init__()
        self._kept = kept
        self.sorts: dict[Order, list[Op]] = defaultdict(list)
        self._repeated: dict[Term, tuple[Order, Value]] = {}
        self._totals: dict[Term, Value] = {}
        self._repeating_terms = functools.cache(self._find_repeating_terms)

    def run(self, graph: Graph) -> Graph:
        outside, self._repeated, self._totals = (self._repeated, self._totals), {}, {}
        graph = super().run(graph)
        self._repeated, self._totals = outside
        return graph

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
        powers = [self.power_of(value, order, 0) for value in op.inputs]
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
            copies.append(self.copy(op, value, result, Fact(fact.term, permuted=permuted)))
        return copies

    def _by_permutation(self, op: Op) -> list[Op] | None:
        """A gather or scatter that moves each row once now moves none."""
        moved, operand, shape = self._permutation(op.inputs[1]), op.inputs[0], op.outputs[0].shape
        if moved is None or not _takes_whole_rows(op, moved.order.rows):
            return None
        order = moved.order
        if op.name == "gather":
            if (power := self.power_of(operand, order, -moved.power)) is None:
                return None
            return self.rewritten(
                op, lambda x: x.reshape(shape), [operand], order, power + moved.power
            )
        updates = op.inputs[2]
        if (power := self.power_of(updates, order, moved.power)) is None:
            return None
        power -= moved.power
        replaces = op.name == "scatter" and op.params["update_jaxpr"] is None
        if replaces or (op.name == "scatter-add" and self.of(operand).term.number == 0):
            return self.rewritten(op, lambda x: x.reshape(shape), [updates], order, power)
        if op.name == "scatter-add" and self.power_of(operand, order, power) == power:
            inputs = [operand, updates]
            return self.rewritten(op, lambda x, y: x + y.reshape(shape), inputs, order, power)
        return None

    def _copies_dim(self, indices: Term, rows: int, copies: int) -> int | None:
        """0 if the indices go through all rows `copies` times, and 1 if each repeats in turn."""
        if indices.name == "rem":
            counting, divisor = indices.operands
            return 0 if counting.name == COUNTING and divisor.number == rows else None
        if indices.name not in ("broadcast_in_dim", "select_n"):
            return None
        return 1 if indices in self._repeating_terms(rows, copies) else None

    def _find_repeating_terms(self, rows: int, copies: int) -> set[Term]:
        """Those of `repeat` and of `//`, as given and as jax.numpy's indexing wraps them around."""

        def spellings() -> list[Any]:
            divided = jnp.arange(rows * copies) // copies
            return [jnp.repeat(jnp.arange(rows), copies), divided, jnp.zeros(rows)[divided]]

        ops, (repeated, divided, _) = traced_ops(spellings, [], Origin())
        for op in ops:
            self.number(op)
        wrapped = [op.inputs[1] for op in ops if op.name == "gather"]
        return {self.of(value).term for value in (repeated, divided, *wrapped)}

    def _of_copies(self, op: Op) -> list[Op] | None:
        """A gather that now only copies each row is a broadcast, and its transpose a sum."""
        fact, operand, shape = self.of(op.inputs[1]), op.inputs[0], op.outputs[0].shape
        if fact.permuted is None or self.of(operand).orders or not operand.size:
            return None
        (order, power, _), rows = fact.permuted, operand.shape[0]
        is_whole = order.rows == op.inputs[1].size and divides(order.rows, rows)
        if not (is_whole and _takes_whole_rows(op, rows)):
            return None
        if (dim := self._copies_dim(fact.term, rows, order.rows // rows)) is None:
            return None
        spread = (*operand.shape[:dim], order.rows // rows, *operand.shape[dim:])

        def copied(x: Any) -> Any:
            return jnp.broadcast_to(jnp.expand_dims(x, dim), spread).reshape(shape)

        def summed(x: Any, updates: Any) -> Any:
            return x + lax.reduce_sum(updates.reshape(spread), (dim,))

        if op.name == "gather":
            return self.rewritten(op, copied, [operand], order, power)
        if op.name == "scatter-add" and self.power_of(op.inputs[2], order, power) == power:
            return self.rewritten(op, summed, op.inputs[::2], order, 0)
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
            return self.shown(op)
        own = {order for value in op.inputs for order in self.of(value).orders}
        order = self._grouping(op.inputs[2], own or self.sorts)
        if isinstance(order, Obstacle):
            return self.shown(op, order)
        with_rows, (result,) = arrays_of(op).with_rows, op.outputs
        for position, value in enumerate(op.inputs):
            is_sorted = value.shape[0] == order.rows and self.power_of(value, order, 1) == 1
            if position in with_rows and not is_sorted:
                return self.shown(op, Obstacle.UNSORTED)
            if position not in with_rows and self.of(value).orders:
                return self.shown(op)
        routed = op.rewired((*op.inputs[:2], self.groups_of[op.inputs[2]]))
        routed.name = Intrinsic.ROUTED_DOT
        Facts.visit_plain(self, routed)
        if len(op.inputs) in with_rows:
            permuted = Permuted(order, 1, result.size // order.rows)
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
                self.number(op)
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

        return self.rewritten(op, is_counted, [self.groups_of[counts]], order, 1)

    def visit_plain(self, op: Op) -> list[Op]:
        if chosen := self.number(op):
            return [self.copy(op, chosen, op.outputs[0], self.of(chosen))]
        self.note_uniform(op)
        if op.name == RAGGED_DOT:
            return self._ragged_dot(op)
        if is_candidate(op) and (ops := self._sort(op)):
            return ops
        is_indexing = op.name in ("gather", "scatter", "scatter-add")
        if is_indexing and (ops := self._by_permutation(op) or self._of_copies(op)):
            return ops
        if op.name == "cumsum" and (found := self._repeated.get(self.of(op.outputs[0]).term)):
            order, groups = found
            dtype = op.outputs[0].dtype
            return self.rewritten(op, lambda x: x.astype(dtype) + 1, [groups], order, 1)
        if op.name == "lt" and (ops := self._in_some_group(op)):
            return ops
        if op.name == "reduce_sum" and op.inputs[0] in self.groups_of and not op.outputs[0].shape:
            self._totals[self.of(op.outputs[0]).term] = op.inputs[0]
        if op.name == "slice" and op.inputs[0] in self.groups_of:
            self._expect_repeat(op.inputs[0])
        return [*self.in_order(op), *self.note_tally(op)]
