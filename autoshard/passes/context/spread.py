"""`ContextParallel`: spreads the sequence's split as a batch's is spread, except in attention.

A first, trial spread finds the products of the sequence with itself. The second one starts from
what `attention` decides about them.
"""

from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.graph import Shape, Value
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Axes, AxisSizes, group_size
from autoshard.passes.context.attention import guide_attention
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.passes.lineage import Lineage, dim_of, is_product, major_factor
from autoshard.passes.propagate import Arriving, AxisPropagation, Constraints, Guide, Splits


class _ContextSpread(AxisPropagation):
    """Here `split_dim` also follows a sequence whose length doesn't divide: a slice of it may.

    Attributes:
        scores: The products of two sequences, with their factors.
        uneven: For each length that doesn't divide, the first product of that length.
    """

    def __init__(
        self,
        flow: Flow,
        splits: Splits,
        constraints: Constraints,
        axis: str,
        order: Sequence[str],
        sizes: AxisSizes,
    ) -> None:
        super().__init__(flow, splits, constraints, axis, order, sizes)
        self._inputs = [node for node in self._options if node.kind is Kind.INPUT]
        self._shortened: dict[Shape, int] = {}
        self._diverted: dict[Value, int] = {}  # Split otherwise, for the sequence's length.
        self.scores: dict[Node, tuple[int, ...]] = {}
        self.uneven: dict[int, Node] = {}
        self.divides = False

    def run(self, seeds: Mapping[Node, int], weights: Collection[Node], guide: Guide) -> None:
        stored = {node for node in self._inputs if self._options[node].fixed is not None}
        whole = {node: None for node in self._inputs if node in weights and node not in stored}
        chosen = {node: f for node, f in guide.factors.items() if node.kind is not Kind.INPUT}
        self.follow(Guide(chosen | whole, guide.seen_as))
        for node, dim in seeds.items():
            self._mark(node.results[0], dim)
        self.spread_batch(seeds, {}, ())

    def _mark(self, value: Value, dim: int) -> None:
        self.split_dim[value] = dim
        self._diverted.pop(value, None)
        self.divides |= value.shape[dim] % self._devices == 0

    def _follow(self, node: Node, arriving: Arriving, candidates: Sequence[int]) -> None:
        name = node.op.name if node.op and node.kind is Kind.OP else None
        if length := next((self._diverted[v] for v in node.operands if v in self._diverted), None):
            self._diverted |= dict.fromkeys(node.results, length)
            self._note_uneven(node, length)
        if name is None or not self._follows_batch:
            super()._follow(node, arriving, candidates)
        elif not candidates and not (name == "reshape" and self._is_even(node, *arriving[0])):
            self._work_across(node, arriving)
        else:
            super()._follow(node, arriving, candidates)
            are_free = len(candidates) == 2 and node.rule.reductions.keys().isdisjoint(candidates)
            if name == "dot_general" and are_free:
                self.scores[node] = tuple(candidates)
            elif name == "pad" and node.results[0].shape in self._shortened:
                self._mark(node.results[0], self._shortened[node.results[0].shape])

    def _note_uneven(self, node: Node, length: int) -> None:
        if is_product(node) and node.op and node.op.origin.phase is not Phase.BACKWARD:
            self.uneven.setdefault(length, node)

    def _is_even(self, node: Node, index: int, dim: int) -> bool:
        return node.operands[index].shape[dim] % self._devices == 0

    def _work_across(self, node: Node, arriving: Arriving) -> None:
        """A shift, convolution or kernel needs whole sequences, and may split something else."""
        index, lost = max(arriving, key=lambda each: self._is_even(node, *each))
        operand, is_even = node.operands[index], self._is_even(node, index, lost)
        factors = self._options[node].operand_factors[index][: None if is_even else 1]
        is_activation = jnp.issubdtype(operand.dtype, jnp.inexact) and len(operand.shape) > 2
        options = [*(f for f in factors if f is not None and is_activation), None]
        factor = min(options, key=lambda f: self._traffic(node, f, arriving))
        if is_even or factor is not None:  # Else its users may yet want it split otherwise.
            self._decide(node, factor)
        if not is_even:
            self._note_uneven(node, operand.shape[lost])
        along = major_factor(node.rule.operands[index], lost)
        for value, dims in zip(node.results, node.rule.results, strict=True):
            keeps_place = along is None and len(value.shape) >= len(operand.shape)
            dim = lost if keeps_place else dim_of(dims, along)
            if dim is None or value.shape[dim] == 1 or (keeps_place and dims[dim]):
                continue
            if factor is None or value.shape[dim] % self._devices == 0:
                self._mark(value, dim)
            else:
                self._diverted[value] = value.shape[dim]
                if is_even:
                    self._shortened[operand.shape] = lost  # Its cotangent is padded back to this.


def split_context(
    lineage: Lineage,
    splits: Splits,
    constraints: Constraints,
    seeds: Mapping[Node, int],
    weights: Collection[Node],
    axes: Axes,
    order: Sequence[str],
    sizes: AxisSizes,
    storage_axes: Collection[str],
    label: str,
) -> list[str]:
    """Adds `axes` to `splits`, from the sequence dimension of each seed, and returns notes."""
    flow, devices = lineage.flow, group_size(axes, sizes)
    trial = _ContextSpread(flow, dict(splits), constraints, axes[0], order, sizes)
    trial.run(seeds, weights, Guide())
    if not trial.divides:
        length = max(node.results[0].shape[dim] for node, dim in seeds.items())
        raise ShardingError(
            f"{label} cannot split a sequence of length {length} over {devices} devices. Pad it "
            f"to {-(-length // devices) * devices} and mask the padding, or change the axis's size."
        )
    guide = guide_attention(lineage, trial.scores, splits, sizes, devices)
    notes = []
    for axis in axes:
        spread = _ContextSpread(flow, splits, constraints, axis, order, sizes)
        spread.run(seeds, weights, guide)
        if axis not in storage_axes:
            spread.spread_annotations()
        notes += [
            f"{label} cannot split the sequence at {node.op.origin.source}: its length there, "
            f"{length}, does not divide by {devices}"
            for length, node in spread.uneven.items()
            if node.op is not None
        ]
    return notes
