"""Tracks how each of a step's arrays is permuted, while its sorts are being taken out.

The step's own array is the rewritten one with its rows permuted. Work on each row keeps that so,
and a sum over the rows ends it. Anything else would show the order, and is a *sighting*.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jax import lax

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Obstacle, Op, OrderMatters, Value
from autoshard.ir.operations import RESHAPES, apply
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.counts import Counts
from autoshard.passes.sorting.facts import Fact, Facts, Order, Permuted
from autoshard.passes.sorting.row_wise import is_row_factor
from autoshard.rules import RuleCache
from autoshard.rules.rule import dim_of


class Sighting(NamedTuple):
    """A place where orders would show, unless `results` are dead. None stands for an effect."""

    orders: Collection[Order]
    why: OrderMatters
    results: Sequence[Value] | None


def _stride(value: Value, dim: int) -> int:
    return math.prod(value.shape[dim + 1 :])


def _permuted_dim(value: Value, permuted: Permuted) -> int | None:
    wanted = permuted.order.rows, permuted.stride
    dims = (dim for dim, n in enumerate(value.shape) if (n, _stride(value, dim)) == wanted)
    return next(dims, None)


def _is_one_number(value: Value, fact: Fact) -> bool:
    return all(length == 1 or dim in fact.uniform for dim, length in enumerate(value.shape))


class Permutations(Counts):
    """Adds `Fact.uniform` and `Fact.permuted`.

    Attributes:
        copies: The operations that stand where nothing is left to do.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rule_of = RuleCache()
        self.sightings: list[Sighting] = []
        self.copies: set[Op] = set()

    def lose_track(self, op: Op, values: Sequence[Value]) -> None:
        for value in values:
            self.see(OrderMatters(Obstacle.USE, op.name, op.origin), [value], None)

    def see(self, why: OrderMatters, values: Sequence[Value], op: Op | None) -> None:
        """Notes that the orders of `values` show in the results of `op`, or for good."""
        if orders := {order for value in values for order in self.of(value).orders}:
            results = op.outputs if op and not op.effectful else None
            self.sightings.append(Sighting(orders, why, results))

    def shown(self, op: Op, obstacle: Obstacle = Obstacle.USE) -> list[Op]:
        """Notes a sighting. Its results differ from the step's, so their terms prove nothing."""
        if any(self.of(value).orders for value in op.inputs):
            self.see(OrderMatters(obstacle, op.name, op.origin), op.inputs, op)
            self.known.update((value, Fact(self.terms.unknown(value))) for value in op.outputs)
        return [op]

    def copy(self, op: Op, value: Value, result: Value, fact: Fact) -> Op:
        copy = apply(lax.copy_p, [value], result, op.origin)
        self.known[result] = fact
        self.copies.add(copy)
        return copy

    def rewritten(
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
            self.note_uniform(new)
        (result,) = op.outputs
        permuted = Permuted(order, power, result.size // order.rows) if power else None
        fact = Fact(self.of(made).term, self.of(made).uniform, permuted)
        return [*ops, self.copy(op, made, result, fact)]

    def power_of(self, value: Value, order: Order, wanted: int) -> int | None:
        """How often its leading rows are permuted by `order`. Equal rows are so as `wanted`."""
        fact = self.of(value)
        is_leading = value.shape[:1] == (order.rows,)
        if fact.term.number is not None or (is_leading and 0 in fact.uniform):
            return wanted if not fact.orders else None
        if fact.permuted is None:
            return None if fact.orders else 0
        fits = fact.permuted.order == order and fact.permuted.stride == value.size // order.rows
        return fact.permuted.power if fits else None

    def number(self, op: Op) -> Value | None:
        """Gives the results their terms. Returns the case that a select is known to pick."""
        Facts.visit_plain(self, op)
        choice = self.of(op.inputs[0]).term.number if op.name == "select_n" else None
        if choice is None or not 0 <= choice < len(op.inputs) - 1:
            return None
        chosen = op.inputs[1 + int(choice)]
        self.known[op.outputs[0]] = Fact(self.of(chosen).term)
        return chosen

    def note_uniform(self, op: Op) -> None:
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
            return self.shown(op)
        for value, fact, dims in zip(op.inputs, facts, rule.operands, strict=True):
            dim = dim_of(dims, factors[0])
            is_same_for_all = dim is None or dim in fact.uniform or fact.term.number is not None
            if is_same_for_all and not fact.orders:
                continue
            if dim is None or fact.permuted != permuted._replace(stride=_stride(value, dim)):
                return self.shown(op, Obstacle.UNSORTED)
        for result, dims in zip(op.outputs, rule.results, strict=True):
            if (dim := dim_of(dims, factors[0])) is not None:
                moved = permuted._replace(stride=_stride(result, dim))
                self.known[result] = self.of(result)._replace(permuted=moved)
        if op.params.get("indices_are_sorted") and facts[1].permuted:
            return [dataclasses.replace(op, params={**op.params, "indices_are_sorted": False})]
        return [op]

    def in_order(self, op: Op) -> list[Op]:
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
