"""Finds a weight's input and output features from the product that first uses it.

Shapes alone cannot tell: kernels come as (in, out), (out, in), (in, 3, heads, depth), with a
window in front, or stacked by layer or expert.
"""

import math
from collections.abc import Collection, Iterator

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.origin import Phase
from autoshard.passes.flow import Flow, Kind, Node


def _multiplies(node: Node) -> bool:
    return node.kind is Kind.OP and node.op is not None and node.op.name in PRODUCTS


def _looks_up(node: Node, index: int) -> bool:
    return node.op is not None and node.op.name == "gather" and index == 0


class WeightDims:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._order = {node: place for place, node in enumerate(flow.nodes)}

    def _trace(self, start: Value, dim: int) -> Iterator[tuple[Node, int, int | None]]:
        """Where a dimension goes while no value grows: each node, operand and factor it meets."""
        pending, seen = [(start, dim)], {start}
        while pending:
            value, dim = pending.pop()
            for node, index in self._flow.consumers.get(value, ()):
                factor = next(iter(node.rule.operands[index][dim]), None)
                yield node, index, factor
                if node.kind is Kind.INPUT or _multiplies(node) or _looks_up(node, index):
                    continue
                for result, dims in zip(node.results, node.rule.results, strict=True):
                    onward = [d for d, factors in enumerate(dims) if factors[:1] == (factor,)]
                    if (
                        onward
                        and result not in seen
                        and math.prod(result.shape) <= math.prod(value.shape)
                    ):
                        seen.add(result)
                        pending.append((result, onward[0]))

    def _is_cut_soon(self, product: Node, factor: int) -> bool:
        """Whether the features are sliced apart before the next product, as q, k and v are."""
        dim = next(d for d, factors in enumerate(product.rule.results[0]) if factor in factors)
        return any(
            onward is None and node.op is not None and node.op.name in ("slice", "split", "unstack")
            for node, _, onward in self._trace(product.results[0], dim)
        )

    def _is_one_hot(self, value: Value) -> bool:
        node = self._flow.producers.get(value)
        while (
            node and node.op and node.op.name in ("convert_element_type", "reshape", "constraint")
        ):
            node = self._flow.producers.get(node.operands[0])
        return bool(node and node.op and node.op.name == "eq")

    def _first_product(self, weight: Value) -> tuple[Node, int, dict[int, int | None]] | None:
        """The node, the weight's place among its operands, and the factor of each dimension."""
        meetings: dict[tuple[Node, int], dict[int, int | None]] = {}
        for dim in range(len(weight.shape)):
            for node, index, factor in self._trace(weight, dim):
                if _multiplies(node) or _looks_up(node, index):
                    meetings.setdefault((node, index), {})[dim] = factor
        # A bias can reach a product too, but only with one dimension.
        uses = [(*use, factors) for use, factors in meetings.items() if len(factors) > 1]
        return min(uses, key=lambda use: self._order[use[0]], default=None)

    def inner_factors(self, weights: Collection[Value], style: str) -> set[Value]:
        """Of a chain of products, as in LoRA's `x @ a @ b`, the weights on the rank's side."""
        products = {use[0]: weight for weight in weights if (use := self._first_product(weight))}
        return {
            products[user] if style == "row" else weight
            for product, weight in products.items()
            for user, _ in self._flow.consumers.get(product.results[0], ())
            if user in products
        }

    def stacks_experts(self, weight: Value) -> bool:
        """Whether the weight is a stack of matrices, each applied to rows of its own."""
        if len(weight.shape) < 3 or (use := self._first_product(weight)) is None:
            return False
        op = use[0].op
        assert op is not None
        has_batch = op.name == "dot_general" and bool(op.params["dimension_numbers"][1][0])
        return has_batch or op.name == "ragged_dot_general"

    def candidates(self, weight: Value, style: str) -> list[int]:
        """The dimensions that "column", "row" or "vocab" could split, best first."""
        if (use := self._first_product(weight)) is None:
            return []
        node, index, met = use
        rule, other = node.rule, 1 - index
        factors = {dim: factor for dim, factor in met.items() if factor is not None}
        is_table = _looks_up(node, index) or self._is_one_hot(node.operands[other])
        shared = {factor for factors in rule.operands[other] for factor in factors}
        summed = [dim for dim, factor in factors.items() if factor in rule.reductions]
        # A ragged product sums over its groups too, but they are no features.
        inputs = [dim for dim in summed if factors[dim] in shared or _looks_up(node, index)]
        outputs = [dim for dim, f in factors.items() if f not in shared and dim not in summed]
        if node.op is not None and node.op.origin.phase is Phase.BACKWARD:
            # The forward product was dead, and this one maps outputs back to inputs.
            return outputs if style == "row" else inputs
        if style == "row" or (style == "vocab" and is_table):
            return inputs
        if len(outputs) > 1:
            outputs.sort(key=lambda dim: self._is_cut_soon(node, factors[dim]))
        return outputs
