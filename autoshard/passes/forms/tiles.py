"""Deals tokens anew among a loop's tiles, so that each tile has some from every device.

A loss that is computed in tiles scans over consecutive rows, and so would visit one device or one
micro-batch after the other. If it treats each token alike and only sums over them, it makes no
difference which tile a token is in.
"""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.loops import scanned_operands
from autoshard.ir.operations import CAST, RESHAPES, VIEWS
from autoshard.ir.placement import divides, group_size
from autoshard.ir.rewriting import without_dead_ops
from autoshard.passes.analysis.dependence import descendants
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.dimensions import Dimension, Dimensions
from autoshard.passes.forms.positions import INDEXING, looked_up_factors
from autoshard.passes.forms.writer import Writer

_MAKE_INDICES = frozenset(
    {*RESHAPES, CAST, "lt", "add", "select_n", "concatenate", "optimization_barrier"}
)
_IGNORE_POSITIONS = frozenset({*VIEWS, *INDEXING, "dynamic_slice", "argmax", "argmin", "iota"})
"""Of the operations that compute on shards in a way of their own."""


class _Loop:
    """Proves that one scan's results don't depend on which tile a token is in."""

    def __init__(self, dimensions: Dimensions, scan: Op, first: Value) -> None:
        self._dimensions, self._flow, self._scan = dimensions, dimensions.flow, scan
        (self._body,), self._start = scan.regions, scan.params["constants"]
        self._end = self._start + scan.params["carried"]
        inside = {self._flow.producers[value] for op in self._body.ops for value in op.outputs}
        self._nodes = [node for node in self._flow.nodes if node in inside]
        self._tokens = dimensions.of(
            self._body.inputs[scan.inputs.index(first, self._end)], 0, True
        )
        self._given_own_rows: set[Node] = set()

    def token_dims(self, value: Value) -> list[int]:
        found = (self._dimensions.of_values.get((value, d)) for d in range(len(value.shape)))
        return [dim for dim, dimension in enumerate(found) if dimension is self._tokens]

    def _is_uniform(self, value: Value) -> bool:
        if not value.shape:
            return True
        node = self._flow.producers[value]
        passes = node.name == "broadcast_in_dim" or node.kind is NodeKind.INVARIANT
        return passes and self._is_uniform(node.inputs[0])

    def _only_names_own_rows(self, count: Value) -> bool:
        """Whether an array that depends on positions alone only serves as in `x[arange(n), i]`."""
        counts = {count}
        for node in self._nodes:
            if not (used := [i for i, value in enumerate(node.inputs) if value in counts]):
                continue
            assert node.op is not None
            if node.name in INDEXING:
                if used != [1] or sum(map(bool, node.op.attributes.own_rows or ())) != 1:
                    return False
                self._given_own_rows.add(node)
            elif node.name not in _MAKE_INDICES or (node.name == "concatenate" and used[1:]):
                return False
            elif node.name == "concatenate" or all(v in counts or not v.shape for v in node.inputs):
                counts.update(node.outputs)
            else:
                return False
        return counts.isdisjoint(self._body.outputs)

    def _treats_tokens_alike(self) -> bool:
        inside, tokens = set(self._nodes), self._tokens
        if any(side.node in inside for side in (*tokens.whole_at, *tokens.merged)):
            return False
        fixed = [v for v in self._body.inputs[: self._start] if self.token_dims(v)]
        for node in self._nodes:
            if node.name in ("iota", "random_bits") and self.token_dims(node.outputs[0]):
                fixed.append(node.outputs[0])
        pairs = zip(scanned_operands(self._scan), self._body.inputs[self._end :], strict=True)
        return (
            all(self._is_uniform(value) or self._only_names_own_rows(value) for value in fixed)
            and all(len(self.token_dims(v)) == 1 or self._is_uniform(outer) for outer, v in pairs)
            and all(
                self._ignores_positions(n, factor) for n, factor in tokens.factors if n in inside
            )
        )

    def _ignores_positions(self, node: Node, factor: int) -> bool:
        assert node.op is not None
        if node.name not in INDEXING:
            return node.rule.local is None or node.name in _IGNORE_POSITIONS
        names_rows = any(node.op.attributes.own_rows or ()) and node not in self._given_own_rows
        return not names_rows and factor not in looked_up_factors(node)

    def _copies(self, value: Value) -> set[Value]:
        """The value, and what barriers and changes of weak type make of it."""
        found = {value}
        for node in self._nodes:
            is_copy = node.name == CAST and node.inputs[0].dtype == node.outputs[0].dtype
            if (is_copy or node.kind is NodeKind.LINK) and node.inputs[0] in found:
                found.update(node.outputs)
        return found

    def _totals(self) -> list[Value] | None:
        """The carries that change, if each is only added to."""
        found, results = [], self._body.outputs
        for before, after in zip(self._body.inputs[self._start : self._end], results, strict=False):
            if self.token_dims(before):
                return None
            if after in (copies := self._copies(before)):
                continue
            readers = (node for node in self._nodes if not copies.issuperset(node.outputs))
            uses = [node for node in readers for value in node.inputs if value in copies]
            if [(node.name in ("add", "add_any"), node.outputs) for node in uses] != [
                (True, (after,))
            ]:
                return None
            if len(self._flow.consumers[after]) > 1 or not copies.isdisjoint(results):
                return None
            found.append(before)
        return found

    def _sums(self, totals: Iterable[Value]) -> set[Value] | None:
        """The sums over a tile's tokens and what follows from them, if that is linear."""
        sums, tokens = set(totals), self._tokens
        sliced = (value for value in self._body.inputs[self._end :] if self.token_dims(value))
        varying = descendants(self._nodes, sliced)
        reducing = {n: n.rule.reductions[f] for n, f in tokens.factors if f in n.rule.reductions}
        for node in self._nodes:
            if summed := {i for i, value in enumerate(node.inputs) if value in sums}:
                group = next((g for g in node.rule.linear if summed <= {*g}), None)
                others = [v for i, v in enumerate(node.inputs) if i not in summed]
                if group is None or node in reducing or not varying.isdisjoint(others):
                    return None
                if any(map(self.token_dims, node.outputs)):
                    return None
                sums.update(node.outputs)
            elif node in reducing:
                if reducing[node] != "sum":
                    return None
                sums.update(node.outputs)
        return sums

    def is_indifferent(self) -> bool:
        if self._scan.effectful or any(op.regions for op in self._body.ops):
            return False
        if not self._treats_tokens_alike() or (totals := self._totals()) is None:
            return False
        if (sums := self._sums(totals)) is None:
            return False
        count = self._scan.params["carried"]
        stacked = zip(self._scan.outputs[count:], self._body.outputs[count:], strict=True)
        return all(
            len(self.token_dims(inner)) < 2 and (inner not in sums or self._is_summed(outer))
            for outer, inner in stacked
        )

    def _is_summed(self, stacked: Value) -> bool:
        users: list[Node] = [node for node, _ in self._flow.consumers.get(stacked, ())]
        return all(n.op and n.name == "reduce_sum" and 0 in n.op.params["axes"] for n in users)


def _by_block(shape: tuple[int, ...], dim: int, blocks: int, x: Any) -> Any:
    """From tiles with tokens along `dim` to `(blocks, tiles, tokens of a block, ...)`."""
    tiles = x.transpose(0, dim, *(d for d in range(1, len(shape)) if d != dim))
    return tiles.reshape(len(x), blocks, -1, *tiles.shape[2:]).swapaxes(0, 1)


def _dealt(shape: tuple[int, ...], dim: int, blocks: int, x: Any) -> Any:
    """The reverse, from an array with the tiles' tokens in their first order."""
    rest = [length for d, length in enumerate(shape) if d not in (0, dim)]
    tiles = x.reshape(blocks, shape[0], -1, *rest).swapaxes(0, 1).reshape(shape[0], -1, *rest)
    return _moved(tiles, 1, dim)


def _moved(x: Any, source: int, destination: int) -> Any:
    order = [dim for dim in range(x.ndim) if dim != source]
    order.insert(destination, source)
    return x.transpose(order)


def _in_first_order(shape: tuple[int, ...], dim: int, x: Any) -> Any:
    rest = [length for d, length in enumerate(shape) if d not in (0, dim)]
    return _moved(x.reshape(shape[0], shape[dim], *rest), 1, dim)


class _Dealer:
    def __init__(
        self, step: Compilation, dimensions: Dimensions, rows: Collection[Dimension]
    ) -> None:
        self._step, self._dimensions, self._rows = step, dimensions, rows
        self._out = Writer(step.definition)
        self._ordered: dict[Value, tuple[Value, int]] = {}  # Results by block, and their blocks.
        self._flat: dict[Value, Value] = {}  # Those of them that are mere reshapes of that.
        self.has_dealt = False

    def _source(self, value: Value) -> Value:
        """What `value` is a reshape of, as far back as the rows are its first dimension."""
        while (node := self._step.flow.producers[value]).op and node.name == "reshape":
            if node.op.params["dimensions"] is not None:
                break
            value = node.inputs[0]
        return value

    def _blocks(self, value: Value) -> int | None:
        """How many runs of tokens to deal from, if `value` is activations in tiles."""
        if value in self._ordered:
            return self._ordered[value][1]
        source, parts = self._source(value), group_size(self._step.batch_axes, self._step.sizes)
        is_rows = self._dimensions.of_values.get((source, 0)) in self._rows
        if len(value.shape) < 2 or not is_rows or value not in self._dimensions.learned:
            return None
        counts = (n for n in (source.shape[0], parts) if divides(value.shape[1], n))
        return next((n for n in counts if n == parts or n < math.prod(value.shape[:2])), None)

    def _deal(self, scan: Op, loop: _Loop, blocks: int) -> None:
        out, (body,), count = self._out, scan.regions, scan.params["carried"]
        operands, results = list(scan.inputs), list(scan.outputs)
        for index in range(scan.params["constants"] + count, len(operands)):
            for dim in loop.token_dims(body.inputs[index]):
                value = source = operands[index]
                if value in self._ordered:
                    source = self._ordered[value][0]
                elif dim:
                    (source,) = out.call(
                        functools.partial(_moved, source=dim + 1, destination=1), value
                    )
                else:
                    source = self._source(value)
                deal = functools.partial(_dealt, value.shape, dim + 1, blocks)
                (operands[index],) = out.call(deal, source)
        dims = {
            i: d + 1 for i in range(count, len(results)) for d in loop.token_dims(body.outputs[i])
        }
        results = [value.like() if i in dims else value for i, value in enumerate(results)]
        out.ops.append(scan.rewired(tuple(operands), tuple(results)))
        for index, dim in dims.items():
            old = scan.outputs[index]
            (ordered,) = out.call(
                functools.partial(_by_block, old.shape, dim, blocks), results[index]
            )
            self._ordered[old] = ordered, blocks
            self._define(old, functools.partial(_in_first_order, old.shape, dim), ordered)
            if dim == 1:
                self._flat[old] = ordered

    def _define(self, result: Value, function: Any, operand: Value) -> None:
        self._out.call(lambda x: function(x).copy(), operand)
        self._out.ops[-1].outputs = (result,)

    def run(self, graph: Graph) -> Graph:
        for op in graph.ops:
            self._out.origin = op.origin
            if op.name == "reshape" and op.inputs[0] in self._flat and not op.params["dimensions"]:
                source = self._flat[op.outputs[0]] = self._flat[op.inputs[0]]
                op = op.rewired((source,))
            for value in scanned_operands(op) if op.name == "scan" else ():
                if blocks := self._blocks(value):
                    if (loop := _Loop(self._dimensions, op, value)).is_indifferent():
                        self._deal(op, loop, blocks)
                        self.has_dealt = True
                    else:
                        self._out.ops.append(op)
                    break
            else:
                self._out.ops.append(op)
        return without_dead_ops(graph.with_ops(self._out.ops))


def with_tokens_dealt(
    step: Compilation, dimensions: Dimensions, rows: Collection[Dimension]
) -> Graph | None:
    """The step's graph with each such loop's tiles dealt anew, if it has any."""
    if not any(op.name == "scan" for op in step.graph.ops):
        return None
    dealer = _Dealer(step, dimensions, rows)
    graph = dealer.run(step.graph)
    return graph if dealer.has_dealt else None
