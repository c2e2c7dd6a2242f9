"""Reshapes between forms in which the blocks of a minor factor come first."""

from collections.abc import Callable
from typing import Any

from autoshard.ir.forms import held_shape
from autoshard.passes.analysis.flow import Node
from autoshard.passes.forms.dimensions import Side
from autoshard.passes.forms.holding import Holding

_BLOCK, _INSIDE = "block", "inside a block"


def reordering_reshape(holding: Holding, node: Node) -> Callable[[Any], Any]:
    """The node as a transpose between two plain reshapes, each of which splits a major factor.

    Fused qkv lies as `[block][3][inside]`, for example, and becomes `[3], [block][inside]`.
    """
    (operand,), (result,) = node.inputs, node.outputs
    before = [Side(node, 0, dim) for dim in range(len(operand.shape))]
    after = [Side(node, 1, dim) for dim in range(len(result.shape))]
    leading = {
        side: {side.factors[place]: blocks for place, blocks in holding.forms.leading(side)}
        for side in (*before, *after)
    }
    blocks_of = {factor: blocks for own in leading.values() for factor, blocks in own.items()}
    lengths: dict[tuple[int, str], int] = {}
    for factor, form in enumerate(holding.factor_forms(node)):
        size, blocks = form.size if form else node.rule.sizes[factor], blocks_of.get(factor, 1)
        lengths |= {(factor, _BLOCK): blocks, (factor, _INSIDE): size // blocks}

    def in_order(sides: list[Side]) -> list[tuple[int, str]]:
        parts = []
        for side in sides:
            parts += [(factor, _BLOCK) for factor in leading[side]]
            parts += [(factor, half) for factor in side.factors for half in (_BLOCK, _INSIDE)]
        return [part for part in dict.fromkeys(parts) if lengths[part] > 1]

    given, wanted = in_order(before), in_order(after)
    shape = held_shape(result.shape, holding.made_in(result))

    def reshape(x: Any) -> Any:
        parts = x.reshape([lengths[part] for part in given])
        return parts.transpose([given.index(part) for part in wanted]).reshape(shape)

    return reshape
