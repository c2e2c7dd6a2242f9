"""Finds a weight's input and output features from the product that first uses it.

Shapes alone cannot tell: kernels come as (in, out), (out, in), (in, 3, heads, depth), with a
window in front, or stacked by layer or expert.
"""

from collections.abc import Collection

from autoshard.ir.graph import Value
from autoshard.ir.grouped import GROUPED_PRODUCTS
from autoshard.ir.operations import CAST, RESHAPES
from autoshard.ir.origin import Phase
from autoshard.passes.analysis.dimensions import Visit, walk
from autoshard.passes.analysis.flow import Flow, Node
from autoshard.passes.analysis.lineage import grows, is_lookup, is_product


def _looks_up(visit: Visit) -> bool:
    return is_lookup(visit.node) and visit.operand == 0


def _applies(visit: Visit) -> bool:
    return is_product(visit.node) or _looks_up(visit)


def _stays_the_array(visit: Visit) -> bool:
    return bool(visit.factors) and not _applies(visit) and not grows(visit.node, visit.value)


class WeightDims:
    """Answers for the weights of one flow."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._order = {node: position for position, node in enumerate(flow.nodes)}

    def _is_cut_soon(self, product: Node, factor: int) -> bool:
        """Whether the features are sliced apart before the next product, as q, k and v are."""
        dim = next(d for d, factors in enumerate(product.rule.results[0]) if factor in factors)
        return any(
            visit.dims and not visit.factors and visit.node.name in ("slice", "split", "unstack")
            for visit in walk(self._flow, product.outputs[0], [dim], _stays_the_array)
        )

    def _is_one_hot(self, value: Value) -> bool:
        node = self._flow.producers.get(value)
        while node and node.name in (*RESHAPES, CAST, "constraint"):
            node = self._flow.producers.get(node.inputs[0])
        return node is not None and node.name == "eq"

    def _first_product(self, weight: Value) -> Visit | None:
        visits = walk(self._flow, weight, range(len(weight.shape)), _stays_the_array)
        # A bias can reach a product too, but only with one dimension.
        uses = [visit for visit in visits if _applies(visit) and len(visit.dims) > 1]
        return min(uses, key=lambda use: self._order[use.node], default=None)

    def inner_factors(self, weights: Collection[Value], style: str) -> set[Value]:
        """Of a chain of products, as in LoRA's `x @ a @ b`, the weights on the rank's side."""
        products = {use.node: weight for weight in weights if (use := self._first_product(weight))}
        return {
            products[user] if style == "row" else weight
            for product, weight in products.items()
            for user, _ in self._flow.consumers.get(product.outputs[0], ())
            if user in products
        }

    def stacks_experts(self, weight: Value) -> bool:
        """Whether the weight is a stack of matrices, each applied to rows of its own."""
        if len(weight.shape) < 3 or (use := self._first_product(weight)) is None:
            return False
        op = use.node.op
        assert op is not None
        has_batch = op.name == "dot_general" and bool(op.params["dimension_numbers"][1][0])
        return has_batch or op.name in GROUPED_PRODUCTS

    def candidates(self, weight: Value, style: str) -> list[int]:
        """The dimensions that "column", "row" or "vocab" could split, best first."""
        if (use := self._first_product(weight)) is None:
            return []
        node, factors, other = use.node, use.factors, 0 if use.operand else 1
        is_table = _looks_up(use) or self._is_one_hot(node.inputs[other])
        shared = {factor for held in node.rule.operands[other] for factor in held}
        summed = [dim for dim, factor in factors.items() if factor in node.rule.reductions]
        # A ragged product sums over its groups too, but they are no features.
        inputs = [dim for dim in summed if factors[dim] in shared or _looks_up(use)]
        outputs = [dim for dim, f in factors.items() if f not in shared and dim not in summed]
        if node.phase is Phase.BACKWARD:
            # The forward product was dead, and this one maps outputs back to inputs.
            return outputs if style == "row" else inputs
        if style == "row" or (style == "vocab" and is_table):
            return inputs
        if len(outputs) > 1:
            outputs.sort(key=lambda dim: self._is_cut_soon(node, factors[dim]))
        return outputs
