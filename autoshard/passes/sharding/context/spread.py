"""`ContextParallel`: spreads the sequence's split as a batch's is spread, except in attention.

A first, trial spread finds the products of the sequence with itself. The second one starts from
what `attention` decides about them.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from autoshard.errors import ShardingError
from autoshard.ir.flops import ATTENTION
from autoshard.ir.graph import Value
from autoshard.ir.placement import Shape, divides, group_size
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.context.attention import guide_attention
from autoshard.passes.sharding.context.fused import guide_kernels, reshaped_kernels
from autoshard.passes.sharding.propagate import later_order
from autoshard.passes.sharding.propagation import Arriving, AxisPropagation, Guide, Splits
from autoshard.rules.rule import dim_of, major_factor


def _attended_shapes(kernel: Node) -> tuple[Shape, ...]:
    return tuple(value.shape for value in kernel.inputs[:10])


class _ContextSpread(AxisPropagation):
    """Here `split_dim` also follows a sequence whose length doesn't divide: a slice of it may.

    Attributes:
        scores: The products of two sequences, with their factors.
        kernels: Fused attention that would need whole sequences.
    """

    def __init__(self, step: Compilation, splits: Splits, axis: str, guide: Guide) -> None:
        """Spreads `axis` from the batch's sequences, into `splits`."""
        super().__init__(step.flow, splits, step.constraints, axis, later_order(step), step.sizes)
        self.scores: dict[Node, tuple[int, ...]] = {}
        self._across: set[tuple[Shape, ...]] = set()
        self.is_divisible = False
        nodes = step.flow.nodes
        weights = (nodes[index] for index in step.inputs.weights if nodes[index] in self._options)
        whole = {node: None for node in weights if self._options[node].fixed is None}
        chosen = {node: f for node, f in guide.factors.items() if node.kind is not NodeKind.INPUT}
        self.follow(Guide(chosen | whole, guide.seen_as))
        seeds = {nodes[index]: dim for index, dim in step.annotations.sequences.items()}
        for node, dim in seeds.items():
            self._mark(node.outputs[0], dim)
        self.spread_batch(seeds, {}, ())
        # A backward kernel is split as its forward one, though its residuals arrive otherwise.
        reached = (node for node in nodes if node.name in ATTENTION and node in self._decided)
        self.kernels = [node for node in reached if _attended_shapes(node) in self._across]

    def _mark(self, value: Value, dim: int) -> None:
        self.split_dim[value] = dim
        self.is_divisible |= divides(value.shape[dim], self._devices)

    def _follow(self, node: Node, arriving: Arriving, candidates: Sequence[int]) -> None:
        name = node.op.name if node.op and node.kind is NodeKind.OP else None
        if name is None or not self._follows_batch:
            super()._follow(node, arriving, candidates)
        elif not candidates and not (name == "reshape" and self._is_even(node, *arriving[0])):
            self._work_across(node, arriving)
        else:
            super()._follow(node, arriving, candidates)
            are_free = len(candidates) == 2 and node.rule.reductions.keys().isdisjoint(candidates)
            if name == "dot_general" and are_free:
                self.scores[node] = tuple(candidates)

    def _is_even(self, node: Node, index: int, dim: int) -> bool:
        return divides(node.inputs[index].shape[dim], self._devices)

    def _work_across(self, node: Node, arriving: Arriving) -> None:
        """Decides a node that cannot keep the sequence split.

        A kernel, a sort or a pooling needs whole sequences, and may split something else.
        """
        if node.name in ATTENTION and not node.rule.fallback:
            self._across.add(_attended_shapes(node))
        index, lost = max(arriving, key=lambda each: self._is_even(node, *each))
        operand, is_even = node.inputs[index], self._is_even(node, index, lost)
        factors = self._options[node].operand_factors[index][: None if is_even else 1]
        is_activation = jnp.issubdtype(operand.dtype, jnp.inexact) and len(operand.shape) > 2
        options = [*(f for f in factors if f is not None and is_activation), None]
        factor = min(options, key=lambda f: self._traffic(node, f, arriving))
        if is_even or factor is not None:  # Else its users may yet want it split otherwise.
            self._decide(node, factor)
        along = major_factor(node.rule.operands[index], lost)
        for value, dims in zip(node.outputs, node.rule.results, strict=True):
            keeps_place = along is None and len(value.shape) >= len(operand.shape)
            dim = lost if keeps_place else dim_of(dims, along)
            if dim is None or value.shape[dim] == 1 or (keeps_place and dims[dim]):
                continue
            if factor is None or divides(value.shape[dim], self._devices):
                self._mark(value, dim)


def split_context(step: Compilation) -> bool:
    """Spreads the context axes from the batch's sequences, and decides how attention is split.

    Input: `step.splits`, and `step.annotations.sequences`.
    Output: `step.splits` with those axes. Or, if fused attention needs repeated heads or a ring, a
    graph that has them, and True.
    Example: with `x [-, cp, -]`, the scores `x @ x.mT` keep their queries split, as `[-, cp, -]`.
    """
    assert step.request.context is not None
    label, axes = (
        f"ContextParallel({step.request.context.axis!r})",
        step.spanning(step.request.context_axes),
    )
    devices = group_size(axes, step.sizes)
    trial = _ContextSpread(step, dict(step.splits), axes[0], Guide())
    if not trial.is_divisible:
        sequences = step.annotations.sequences.items()
        length = max(step.graph.inputs[index].shape[dim] for index, dim in sequences)
        raise ShardingError(
            f"{label} cannot split a sequence of length {length} over {devices} devices, since the "
            "step only takes short slices of it. Change the axis's size, or pass dim=."
        )
    if graph := reshaped_kernels(step, trial.kernels, devices):
        step.start_over(graph)
        return True
    guide = guide_attention(step.lineage, trial.scores, step.splits, step.sizes, devices)
    fused = guide_kernels(step, trial.kernels, devices)
    guide.factors |= fused.factors
    guide.seen_as |= fused.seen_as
    for axis in axes:
        spread = _ContextSpread(step, step.splits, axis, guide)
        if axis not in step.request.storage_axes:
            spread.spread_annotations()
    return False
