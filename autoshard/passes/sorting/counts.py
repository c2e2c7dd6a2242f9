"""Recognises arrays that count the rows of each group, and keeps the rows' groups beside them.

A product that no longer gets its rows sorted needs each row's group. So wherever the counts enter
or leave a region, the groups go with them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import CAST, fill_zeros
from autoshard.passes.sorting import bounds
from autoshard.passes.sorting.facts import Facts, Tally
from autoshard.passes.sorting.terms import COUNTING, Term
from autoshard.rules.gather_scatter import as_signed


def never_falls(groups: Term, keys: Term) -> bool:
    """Whether rows that are sorted by `keys` are sorted by `groups` too."""
    if groups is keys:
        return True
    varying = [operand for operand in groups.operands if operand.number is None]
    is_clipped = groups.name in ("max", "min", "clamp") and len(varying) == 1
    return is_clipped and never_falls(varying[0], keys)


def _counts_exactly(dtype: Any, most: int) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return bool(most <= 2 ** (jnp.finfo(dtype).nmant + 1))
    return bounds.contains(bounds.of_dtype(dtype), (0, most))


def _flattened(groups: Any) -> Any:
    return as_signed(groups).ravel()


def _passed_on(op: Op, tally: Tally) -> Tally | None:
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if op.name in (CAST, "copy"):
        return tally
    if op.name == "reduce_sum" and tally.dim not in (axes := op.params["axes"]):
        dim = tally.dim - sum(axis < tally.dim for axis in axes)
        return Tally(tally.groups, dim, tally.most * math.prod(before[axis] for axis in axes))
    if op.name == "slice" and len(before) == 1 and op.params["start_indices"] == (0,):
        return tally if op.params["limit_indices"] == after else None  # Later groups are left out.
    is_last = tally.dim == len(before) - 1 and before[-1:] == after[-1:]
    if op.name == "reshape" and op.params["dimensions"] is None and is_last:
        return tally._replace(dim=len(after) - 1)
    return None


class Counts(Facts):
    """Adds `Fact.tally`.

    Attributes:
        groups_of: For a tally, or what holds one in its parts, the rows' groups in the same graph.
        transposed_keys: A sort's keys in this graph, by the term that they are a transpose of.
            Counting either gives the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self.groups_of: dict[Value, Value] = {}
        self.transposed_keys: dict[Term, Value] = {}

    def run(self, graph: Graph) -> Graph:
        outside, self.transposed_keys = self.transposed_keys, {}
        graph = super().run(graph)
        self.transposed_keys = outside
        return graph

    def _one_hot(self, op: Op) -> tuple[Value, Tally] | None:
        for groups, numbers in (op.inputs, op.inputs[::-1]):
            counts_up = self.of(numbers).term.name == COUNTING and not self.of(numbers).orders
            if counts_up and numbers.size in numbers.shape:
                dim = numbers.shape.index(numbers.size)
                if groups.shape[dim : dim + 1] == (1,):
                    return groups, Tally(self.of(groups).term, dim, 1)
        return None

    def _scattered_ones(self, op: Op) -> tuple[Value, Tally] | None:
        total, groups, ones = op.inputs
        start, named, added = (self.of(value).term for value in op.inputs)
        if len(total.shape) != 1 or op.params["dimension_numbers"].inserted_window_dims != (0,):
            return None
        is_inside = bounds.contains((0, total.size - 1), named.bounds)
        drops = op.params["mode"] == GatherScatterMode.FILL_OR_DROP
        is_count = start.number == 0 and added.number == 1 and (drops or is_inside)
        return (groups, Tally(named, 0, ones.size)) if is_count else None

    def note_tally(self, op: Op) -> list[Op]:
        """Notes whether the result is one. Returns what flattens a new tally's groups."""
        found = None
        if op.name == "eq":
            found = self._one_hot(op)
        elif op.name == "scatter-add":
            found = self._scattered_ones(op)
        elif op.outputs and op.inputs and op.inputs[0] in self.groups_of:
            tally = self.of(op.inputs[0]).tally
            passed = _passed_on(op, tally) if tally else None
            found = (self.groups_of[op.inputs[0]], passed) if passed else None
        if found is None or not _counts_exactly(op.outputs[0].dtype, found[1].most):
            return []
        (result,), (groups, tally) = op.outputs, found
        if (keys := self.transposed_keys.get(tally.groups)) is not None:
            groups, tally = keys, tally._replace(groups=self.of(keys).term)
        ops, (self.groups_of[result],) = traced_ops(_flattened, [groups], op.origin)
        self.known[result] = self.of(result)._replace(tally=tally)
        return ops

    def _passed_in(self, op: Op, operands: Sequence[int], at_end: bool) -> Op:
        """Gives the regions the groups of these operands, counted among the regions' inputs."""
        operands = [i for i in operands if op.region_operands[i] in self.groups_of]
        extra = tuple(self.groups_of[op.region_operands[i]] for i in operands)
        is_sliced, regions = at_end and op.name == "scan", []
        for region in op.regions:
            new = tuple(value.like(value.shape[is_sliced:]) for value in extra)
            self.groups_of.update(zip((region.inputs[i] for i in operands), new, strict=True))
            inputs = (*region.inputs, *new) if at_end else (*new, *region.inputs)
            regions.append(Graph(inputs, region.ops, region.outputs))
        if at_end:
            return op.rewired((*op.inputs, *extra), regions=tuple(regions))
        params = {**op.params, "constants": op.params["constants"] + len(extra)}
        new_op = op.rewired((*extra, *op.inputs), regions=tuple(regions))
        return dataclasses.replace(new_op, params=params)

    def _passed_out(self, op: Op) -> Op:
        regions, outputs = list(op.regions), list(op.outputs)
        for position in range(op.params.get("carried", 0), len(op.outputs)):
            inside = [self.groups_of.get(region.outputs[position]) for region in regions]
            given = [groups for groups in inside if groups is not None]
            if len({(groups.shape, groups.dtype) for groups in given}) != 1:
                continue
            for number, (region, groups) in enumerate(zip(regions, inside, strict=True)):
                made = [] if groups else [fill_zeros(given[0].like(), op.origin)]
                results = (*region.outputs, groups or made[0].outputs[0])
                regions[number] = Graph(region.inputs, (*region.ops, *made), results)
            stacked = [op.params["length"]] if op.name == "scan" else []
            outputs.append(given[0].like((*stacked, *given[0].shape)))
            self.groups_of[op.outputs[position]] = outputs[-1]
        return op.rewired(op.inputs, tuple(outputs), tuple(regions))

    def visit(self, op: Op) -> list[Op]:
        if op.name in ("optimization_barrier", "constraint"):
            pairs = zip(op.inputs, op.outputs, strict=True)
            self.groups_of |= {b: self.groups_of[a] for a, b in pairs if a in self.groups_of}
        if op.name not in ("scan", "cond"):
            return super().visit(op)
        constants = op.params.get("constants", 0)
        stacks = range(constants + op.params.get("carried", 0), len(op.region_operands))
        op = self._passed_in(op, stacks, at_end=True)
        if constants:
            op = self._passed_in(op, range(constants), at_end=False)
        return [self._passed_out(new) for new in super().visit(op)]
