"""Proves that a scan's results don't depend on which of its tiles a token is in."""

from collections.abc import Iterable

from autoshard.ir.graph import Op, Value
from autoshard.ir.loops import scanned_operands
from autoshard.ir.operations import CAST, RESHAPES, VIEWS
from autoshard.passes.analysis.dependence import descendants
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.forms.dimensions import Dimensions
from autoshard.passes.forms.positions import INDEXING, looked_up_factors
from autoshard.rules.gather_scatter import read_indexing

_MAKE_INDICES = frozenset({*RESHAPES, CAST, "lt", "add", "select_n", "optimization_barrier"})
_IGNORE_POSITIONS = frozenset({*VIEWS, *INDEXING, "dynamic_slice", "argmax", "argmin", "iota"})
"""Of the operations that compute on shards in a way of their own."""


class TileLoop:
    """A scan whose operand `first` has tiles along dimension 0, and tokens along 1."""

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

    def _only_name_own_rows(self, sources: Iterable[Value]) -> bool:
        """Whether arrays that depend on a token's place only serve as in `x[arange(n), i]`."""
        # For an index vector that holds one of them, which of its components that is.
        component: dict[Value, int | None] = dict.fromkeys(sources)
        for node in self._nodes:
            if not (used := [i for i, value in enumerate(node.inputs) if value in component]):
                continue
            assert node.op is not None
            first, known = node.inputs[used[0]], component[node.inputs[used[0]]]
            is_single = known is None and first.shape[-1] == 1
            if node.name in INDEXING:
                if used != [1] or read_indexing(node.op).own_rows != [0 if is_single else known]:
                    return False
                self._given_own_rows.add(node)
            elif node.name == "concatenate":
                if used[1:] or not is_single or node.op.params["dimension"] < len(first.shape) - 1:
                    return False
                component[node.outputs[0]] = sum(v.shape[-1] for v in node.inputs[: used[0]])
            elif node.name in _MAKE_INDICES and all(
                not value.shape or component.get(value, 0) is None for value in node.inputs
            ):
                component[node.outputs[0]] = None
            else:
                return False
        return component.keys().isdisjoint(self._body.outputs)

    def _treats_tokens_alike(self) -> bool:
        inside, tokens = set(self._nodes), self._tokens
        if any(side.node in inside for side in (*tokens.whole_at, *tokens.merged)):
            return False
        passing = [node for node, _ in tokens.factors if node in inside]
        if len(set(passing)) < len(passing):  # It pairs tokens with each other.
            return False
        fixed = [v for v in self._body.inputs[: self._start] if self.token_dims(v)]
        for node in self._nodes:
            if node.name in ("iota", "random_bits") and self.token_dims(node.outputs[0]):
                fixed.append(node.outputs[0])
        pairs = zip(scanned_operands(self._scan), self._body.inputs[self._end :], strict=True)
        return (
            self._only_name_own_rows(value for value in fixed if not self._is_uniform(value))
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
        """Whether it treats each token alike, and only sums over them."""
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
