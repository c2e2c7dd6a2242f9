"""Chooses the dimension that each parameter is stored split on, and spreads that to the update.

This runs after the batch and tensor axes have been propagated. At stages 1 and 2 the update is
split just as at stage 3, but the parameters themselves end up whole.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from autoshard.ir.graph import Op, Value
from autoshard.ir.leaves import Role
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Axes, Placement, divides, group_size
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.sharding.fsdp.paths import per_example_nodes, shard_path, surviving_dims
from autoshard.passes.sharding.fsdp.state import Owner, ShardedState
from autoshard.passes.sharding.fsdp.units import find_units
from autoshard.passes.sharding.propagation import AxisPropagation, axis_order
from autoshard.strategies import FSDP


class _StateSharder:
    def __init__(self, step: Compilation, fsdp: FSDP) -> None:
        self._step, self._fsdp, self._notes = step, fsdp, step.placement_notes
        self._flow, self._splits, self._constraints = step.flow, step.splits, step.constraints
        self._sizes, self._leaves = step.sizes, step.inputs.leaves
        self._data_axes = (*step.batch_axes, *step.request.context_axes)
        self._axes = step.spanning(fsdp.axes)
        if set(self._axes) <= set(self._data_axes):
            self._axes = tuple(sorted(self._axes, key=self._data_axes.index))
        self._sharding = ShardedState(fsdp, self._axes)

    def _value(self, index: int) -> Value:
        return self._flow.nodes[index].outputs[0]

    def _placement(self, index: int) -> Placement:
        node = self._flow.nodes[index]
        return node.rule.placements(self._splits[node])[1][0]

    def _axes_for(self, index: int) -> Axes:
        """FSDP's axes for an input. Experts are split over their own, and never gathered there."""
        experts, value = self._step.annotations.experts, self._value(index)
        return tuple(axis for axis in self._axes if value not in experts.get(axis, ()))

    def _missing_axes(self, index: int) -> Axes:
        """Those of FSDP's axes that an input isn't split over yet, and that it may take."""
        constraint, held = self._constraints.get(self._flow.nodes[index]), self._placement(index)
        refused = (*held.axes, *(constraint.replicated if constraint else ()))
        return tuple(axis for axis in self._axes_for(index) if axis not in refused)

    def _is_stored_split(self, index: int) -> bool:
        return not set(self._axes_for(index)).isdisjoint(self._placement(index).axes)

    def _pin(self, index: int, dim: int) -> None:
        node = self._flow.nodes[index]
        (factor,), split = node.rule.results[0][dim], list(self._splits[node])
        wanted = {*split[factor], *self._missing_axes(index)}
        others = [axis for axis in split[factor] if axis not in self._axes]
        split[factor] = (*others, *(axis for axis in self._axes if axis in wanted))
        self._splits[node] = tuple(split)

    def _choose_dim(self, index: int, path: Collection[Node]) -> int | None:
        """The first free dimension that divides, since leading ones gather without a copy.

        One that an annotation split over some of FSDP's axes comes first: one gather then serves.
        One that other axes split comes last, and takes FSDP's as its minor axes.
        """
        if not (own := self._missing_axes(index)):
            return None
        value, taken = self._value(index), self._placement(index).dims
        parts, usable = group_size(own, self._sizes), surviving_dims(self._flow, value, path)
        begun = [d for d, axes in enumerate(taken) if axes and {*axes} <= {*self._axes_for(index)}]
        shared = [d for d in usable if taken[d] and set(taken[d]).isdisjoint(self._data_axes)]
        for dim in (*begun, *(d for d in usable if not taken[d]), *shared):
            length = value.shape[dim] // group_size(taken[dim], self._sizes)
            if divides(length, parts) and value.size:
                return dim
        if value.shape:
            cause = f"no dimension of {value.shape} that it could take divides by {parts} more"
            cause = (
                cause if any(taken) else f"no free dimension of {value.shape} divides by {parts}"
            )
            name, axes = self._leaves[index].name, "*".join(own)
            self._sharding.left_whole[index] = cause
            self._notes.append(f"{name} stays replicated over {axes}: {cause}")
        return None

    def _spread(self, whole: Collection[Node]) -> None:
        # An annotation inside the model says where a weight is used, not where it is stored.
        on_inputs = {
            n: c
            for n, c in self._constraints.items()
            if n.kind is NodeKind.INPUT or not (n.inputs and n.outputs)
        }
        order = axis_order(self._constraints, self._data_axes, self._sizes)
        order.sort(key=lambda axis: axis in (*self._data_axes, *self._axes))
        for axis in self._axes:
            spread = AxisPropagation(self._flow, self._splits, on_inputs, axis, order, self._sizes)
            spread.spread_storage(whole)

    def _find_units(self, paths: dict[int, list[Node]]) -> dict[int, str]:
        stacks = defaultdict(list)
        for index, path in paths.items():
            if scan := next((node.op for node in path if node.kind is NodeKind.SLICED), None):
                stacks[scan].append(index)
        dims = self._step.annotations.weight_dims
        return find_units(
            {index: self._leaves[index] for index in paths},
            self._step.graph.inputs,
            self._fsdp.units,  # type: ignore[arg-type]
            list(stacks.values()),
            lambda index: dims.stacks_experts(self._value(index)),
        )

    def _cut_at_narrow_loops(
        self, paths: dict[int, list[Node]], units: dict[int, str]
    ) -> set[Node]:
        """Ends the weights' paths at the loops that take them whole.

        A recurrent cell is gathered before its loop; a loop around a whole model gathers inside.

        Without `reshard_after_forward`, whatever a loop only reads is gathered before it.

        Returns the links of the former. Its carries accumulate whole gradients, reduced once.
        """
        entering = defaultdict(set)
        for index, path in paths.items():
            for node in path:
                if node.kind in (NodeKind.INVARIANT, NodeKind.CARRY):
                    entering[node.op].add(units[index])

        def is_narrow(node: Node) -> bool:
            if node.kind is NodeKind.INVARIANT and not self._fsdp.reshard_after_forward:
                return True
            return len(entering.get(node.op, ())) <= 1 or node.phase is not Phase.OUTSIDE

        links = (n for n in self._flow.nodes if n.kind in (NodeKind.INVARIANT, NodeKind.CARRY))
        cut = set(filter(is_narrow, links))
        for index in paths:
            paths[index] = list(shard_path(self._flow, self._value(index), cut))
        return cut

    def _note_gathering_loops(self, paths: Collection[Sequence[Node]]) -> None:
        entered = {n.op: None for path in paths for n in path if n.kind is NodeKind.INVARIANT}
        for loop in filter(None, entered):
            if all(op.phase is Phase.OUTSIDE for op in loop.regions[-1].walk()):
                self._sharding.gathering_loops.append(loop)
                self._notes.append(
                    f"The {loop.name} at {loop.origin.source} gathers weights in each iteration. "
                    "With reshard_after_forward=False, FSDP gathers them once and keeps them"
                )

    def _label_updates(self, owners: dict[int, Owner], per_example: Collection[Node]) -> None:
        """Walks back from each new parameter. Scalars, like a global norm, belong to no one."""
        updates = self._sharding.updates
        for index, owner in owners.items():
            pending = list(self._flow.nodes[index].inputs) if owner.trainable else []
            while pending:
                value = pending.pop()
                if value.shape and value not in updates:
                    updates[value] = owner
                    producer = self._flow.producers[value]
                    if producer not in per_example and producer.kind is not NodeKind.INPUT:
                        pending += producer.inputs

    def _pin_leftover_state(self, chosen: dict[int, int]) -> bool:
        """Splits the optimizer state that the spread missed, and says whether there was any."""
        dims = {self._value(index).shape: dim for index, dim in chosen.items()}
        batch, found = self._step.inputs.batch, False
        for index, leaf in enumerate(self._leaves):
            node, dim = self._flow.nodes[index], dims.get(self._value(index).shape)
            is_slot = leaf.role is Role.OPTIMIZER or (leaf.role is Role.PLAIN and node.inputs)
            if not is_slot or dim is None or index in batch or node in self._constraints:
                continue
            if not self._is_stored_split(index) and not self._placement(index).dims[dim]:
                self._pin(index, dim)
                found = True
        return found

    def _keep_whole_over_time(self, paths: dict[int, list[Node]]) -> set[Node]:
        """Makes scans take whole weights and give whole gradients. Returns the links for that."""
        links = {node for node in self._flow.nodes if node.op is not None and node.op.regions}
        for index in paths:
            paths[index] = list(shard_path(self._flow, self._value(index), links))
        self._sharding.strategy = dataclasses.replace(self._fsdp, reshard_after_forward=False)
        return {n for n in links if n.phase is not Phase.OUTSIDE and not n.is_closed_to(TIME)}

    def _note_idle_options(self, paths: Collection[Sequence[Node]]) -> None:
        if self._fsdp.gather_dtype is not None and self._fsdp.stage < 3:
            self._notes.append("FSDP's gather_dtype has no effect below stage 3")
        is_scanned = any(node.kind is NodeKind.SLICED for path in paths for node in path)
        if is_scanned and not self._fsdp.reshard_after_forward:
            self._notes.append(
                "Scanned layers are gathered again for the backward pass, one at a time"
            )

    def run(self) -> ShardedState:
        step, flow, sharding, stage = self._step, self._flow, self._sharding, self._fsdp.stage
        per_example, weights = per_example_nodes(step), step.inputs.weights
        sharding.serving = step.lineage.serving(per_example)
        paths = {index: list(shard_path(flow, self._value(index))) for index in weights}
        units = self._find_units(paths) if self._axes or weights else {}
        if not self._axes:
            return sharding
        whole = {*sharding.serving, *self._cut_at_narrow_loops(paths, units)}
        chosen = {
            i: dim for i in weights if (dim := self._choose_dim(i, set(paths[i]))) is not None
        }
        if step.request.pipeline or (step.microbatches and stage == 1):
            whole |= self._keep_whole_over_time(paths)
        annotated = set(filter(self._is_stored_split, weights))
        before = {flow.nodes[index]: self._splits[flow.nodes[index]] for index in weights}
        owners = {index: Owner(units[index], flow.nodes[index].is_replaced) for index in weights}
        self._note_idle_options(paths.values())
        if stage == 3:
            self._note_gathering_loops([paths[index] for index in {*chosen, *annotated}])
        for index, dim in chosen.items():
            self._pin(index, dim)
        for index, path in paths.items():
            if stage == 3 or index not in chosen or index in annotated:
                whole.difference_update(path)
                values = [self._value(index), *(value for node in path for value in node.outputs)]
                sharding.weights |= dict.fromkeys(values, owners[index])
            else:
                whole.update(path)
        self._spread(whole)
        if self._pin_leftover_state(chosen):
            self._spread(whole)
        if stage < 3:
            self._splits.update(before)
        self._label_updates(owners, per_example)
        return sharding


def shard_state(step: Compilation) -> None:
    """Puts FSDP's axes on weights, their updates and optimizer state.

    Input: `step.splits`, in which those axes split only the batch's work.
    Output: `step.splits`, and `step.sharding`.
    Example: `w: f32[8,8]` and `w - gradient` become `[dp, -]`, while `x @ w` still needs `w` whole.
    """
    assert step.request.fsdp is not None
    step.sharding = _StateSharder(step, step.request.fsdp).run()


def round_gathers(step: Compilation) -> None:
    """Applies `gather_dtype`, to the model's uses only: the update sees exact weights.

    Input: `step.layout`.
    Output: `step.layout.travels_as`, which the partitioner writes as casts around each gather.
    Example: with bfloat16, the `f32` weight of `x @ w` is gathered as `bf16`.
    """
    sharding, layout = step.sharding, step.layout
    assert sharding is not None
    narrow = sharding.strategy.gather_dtype
    for node in sharding.serving:
        for value, use in zip(node.inputs, node.uses, strict=True):
            if value in sharding.weights and isinstance(use[0], Op):
                lost = set(layout.of(value).axes).difference(layout.needed[use].axes)
                is_float = jnp.issubdtype(value.dtype, jnp.floating)
                if (
                    is_float
                    and value.dtype.itemsize > narrow.itemsize
                    and lost & set(sharding.axes)
                ):
                    layout.travels_as[use] = narrow
