"""Takes the mesh axes through propagation in turn, each as its strategy requires.

Batch and tensor axes go first. A sequence is split after them, so that attention's heads can take
the context axis as their minor one. Last, `sequence=True` splits what is still whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.placement import Axes, AxisSizes, Constraint, group_size
from autoshard.passes.annotate import Annotations
from autoshard.passes.context.spread import split_context
from autoshard.passes.experts import gathering_sources, guide_to_experts, work_on_weights
from autoshard.passes.flow import Kind, Node
from autoshard.passes.lineage import Lineage
from autoshard.passes.propagate import Constraints, Guide, Splits, axis_order, propagate
from autoshard.passes.request import Request
from autoshard.passes.tensor.sequence import split_sequence
from autoshard.passes.tensor.unnamed import TensorChoice, choose_tensor_split


@dataclass
class Spreader:
    """Holds what the strategies find out about a step, between annotation and propagation."""

    graph: Graph
    leaves: Sequence[Leaf]
    lineage: Lineage
    annotations: Annotations
    request: Request
    tensor_choices: list[TensorChoice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def choose_tensor_splits(self, sizes: AxisSizes, kept: Mapping[int, Constraint]) -> None:
        """Annotates the large weights, but for those that an earlier plan has `kept` in place."""
        request, annotations = self.request, self.annotations
        for named_axes in dict.fromkeys(strategy.axes for strategy in request.unnamed_tensor):
            if not (axes := _with_several_devices(named_axes, sizes)):
                continue
            label = f"TensorParallel({named_axes[0] if len(named_axes) == 1 else named_axes!r})"
            given = annotations.open_to(axes) | dict(kept)
            data_devices = group_size(request.data_axes, sizes)
            choice = choose_tensor_split(
                self.graph,
                self.lineage,
                self.leaves,
                given,
                axes,
                sizes,
                data_devices,
                axes[0] in request.sequence_axes,
                label,
            )
            for index, dim in choice.dims.items():
                if index not in kept:
                    annotations.add_chosen(index, dim, axes, label)
            self.tensor_choices.append(choice)
            self.notes += choice.notes

    def _experts(self, axis: str) -> dict[Value, int]:
        return {self.graph.inputs[i]: dim for i, dim in self.annotations.experts[axis].items()}

    def _guides(self, sizes: AxisSizes) -> dict[str, Guide]:
        guides = {axis: choice.guide for choice in self.tensor_choices for axis in choice.axes}
        for axis in self.annotations.experts:
            guides[axis] = guide_to_experts(self.lineage, self._experts(axis), sizes[axis])
        return guides

    def spread(
        self, constraints: Constraints, batch: Mapping[int, int], batch_axes: Axes, sizes: AxisSizes
    ) -> Splits:
        request, flow = self.request, self.lineage.flow
        storage, guides = request.fsdp.axes if request.fsdp else (), self._guides(sizes)
        context = _with_several_devices(request.context_axes, sizes)
        rows = {flow.nodes[index]: dim for index, dim in batch.items()}
        splits = propagate(flow, constraints, rows, batch_axes, sizes, storage, guides, context)
        order = [*(a for a in axis_order(constraints, batch_axes, sizes) if a not in context)]
        order += context
        if context:
            seeds = {flow.nodes[index]: dim for index, dim in self.annotations.sequences.items()}
            weights = {
                flow.nodes[index]
                for index, leaf in enumerate(self.leaves)
                if leaf.role not in (Role.STATE, Role.OPTIMIZER) and index not in batch
            }
            label = f"ContextParallel({request.context.axis!r})" if request.context else ""
            self.notes += split_context(
                self.lineage,
                splits,
                constraints,
                seeds,
                weights,
                context,
                order,
                sizes,
                storage,
                label,
            )
        for axis in _with_several_devices(request.sequence_axes, sizes):
            order = [*(other for other in order if other != axis), axis]
            guide = guides.get(axis, Guide())
            split_sequence(self.lineage, splits, constraints, axis, order, sizes, guide)
        for axis in self.annotations.experts:
            self.notes += [
                f"ExpertParallel gathers experts over {axis}, since {source} picks them out of "
                "their stack. Apply them all at once, by einsum, vmap or ragged_dot"
                for source in gathering_sources(self.lineage, self._experts(axis), splits, axis)
            ]
        return splits

    def per_example(self, splits: Splits, data_axes: Axes) -> set[Node]:
        """The operations that `data_axes` split by examples, and not just by experts."""
        experts = self.annotations.experts
        weights = {value: dim for axis in experts for value, dim in self._experts(axis).items()}
        on_weights = work_on_weights(self.lineage, weights) if weights else ()

        def is_per_example(node: Node) -> bool:
            axes = [axis for held in splits[node] for axis in held]
            if node.op and node.op.origin.manual:
                if self.lineage.from_data.isdisjoint(node.operands):
                    return False
                axes += node.op.origin.manual
            return any(a in data_axes and not (a in experts and node in on_weights) for a in axes)

        nodes = self.lineage.flow.nodes
        return {node for node in nodes if node.kind is Kind.OP and is_per_example(node)}


def _with_several_devices(axes: Axes, sizes: AxisSizes) -> Axes:
    return tuple(axis for axis in axes if sizes[axis] > 1)
