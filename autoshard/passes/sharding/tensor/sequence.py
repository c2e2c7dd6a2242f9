"""`TensorParallel(sequence=True)`: splits by tokens what the tensor axis left whole.

A layer's partial sum is scattered along its tokens, and the split spreads through whatever
follows, up to the next layer, which gathers it. The backward pass mirrors that by the same rule.
"""

from collections.abc import Sequence

from autoshard.ir.graph import Value
from autoshard.ir.placement import AxisSizes, divides, group_size
from autoshard.passes.analysis.flow import Node
from autoshard.passes.analysis.lineage import Lineage, is_lookup, is_product
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.propagate import later_order
from autoshard.passes.sharding.propagation import Arriving, AxisPropagation, Guide


class _SequenceSpread(AxisPropagation):
    def run(self, lineage: Lineage, guide: Guide, sizes: AxisSizes) -> None:
        self._is_scattering = False
        self.follow(guide)
        self.spread_annotations()
        self._is_scattering = True
        for value in guide.seen_as:
            self._scatter(value, lineage, sizes)
        count = 0
        while True:
            sums, count = self._partial[count:], len(self._partial)
            for value in sums:
                if value not in self.split_dim:
                    self._scatter(value, lineage, sizes)
            self._spread(())
            if count == len(self._partial):
                return

    def _scatter(self, value: Value, lineage: Lineage, sizes: AxisSizes) -> None:
        """Takes the first of the rows' dimensions after the batch that divides, else the batch."""
        node = lineage.flow.producers[value]
        if not (is_product(node) or is_lookup(node)):
            return
        of_weights = [
            dims
            for operand, dims in zip(node.inputs[:2], node.rule.operands, strict=False)
            if operand not in lineage.from_data
        ]
        if len(of_weights) != 1:
            return
        features = {factor for factors in of_weights[0] for factor in factors}
        rows = [dim for dim, held in enumerate(node.rule.results[0]) if features.isdisjoint(held)]
        placement = node.rule.placements(self._splits[node])[1][0]
        for dim in (*rows[1:], *rows[:1]):
            if divides(value.shape[dim], group_size(placement.dims[dim], sizes) * self._devices):
                self.split_dim[value] = dim
                return

    def _follow(self, node: Node, arriving: Arriving, candidates: Sequence[int]) -> None:
        """Weighs running whole too: a sum over tokens may cost more than gathering them."""
        if not self._is_scattering:
            super()._follow(node, arriving, candidates)
            return
        options = [*candidates, None]
        self._decide(node, min(options, key=lambda factor: self._traffic(node, factor, arriving)))


def split_sequence(step: Compilation) -> None:
    """Splits by tokens what the tensor axes left whole between the layers.

    Input: `step.splits`, which hold the layers' own splits over those axes.
    Output: `step.splits`.
    Example: the norm after a row-split layer goes from `[-, -, -]` to `[-, tp, -]`.
    """
    axes = step.spanning(step.request.sequence_axes)
    for count, axis in enumerate(axes, 1):
        order = later_order(step, axes[:count])
        spread = _SequenceSpread(step.flow, step.splits, step.constraints, axis, order, step.sizes)
        spread.run(step.lineage, step.guides.get(axis, Guide()), step.sizes)
