"""Chooses the dimension that each parameter is stored split on, and spreads that to the update.

This runs after the batch and tensor axes have been propagated. At stages 1 and 2 the update is
split just as at stage 3, but the parameters themselves end up whole.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp

from autoshard.ir.graph import Op, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Axes, AxisSizes, Placement, group_size
from autoshard.ir.time_axis import TIME
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.passes.fsdp.roles import find_parameters, nodes_serving, shard_path, surviving_dims
from autoshard.passes.fsdp.units import find_units
from autoshard.passes.layout import Layout
from autoshard.passes.propagate import AxisPropagation, Constraints, Splits, axis_order
from autoshard.passes.weight_dims import WeightDims
from autoshard.strategies import FSDP


@dataclass(frozen=True)
class Owner:
    """The unit of the parameter that a value is, or is a gradient or update of."""

    unit: str
    trainable: bool


@dataclass
class Sharding:
    """What the later FSDP passes need to know.

    Attributes:
        weights: The values that are shards of parameters, cast or sliced perhaps.
        updates: Gradients, and the values between them and the new parameters.
        serving: The nodes that need weights whole.
        gathering_loops: Those that take no gradient, and gather weights in each iteration.
        notes: For the plan.
    """

    strategy: FSDP
    axes: Axes
    weights: dict[Value, Owner] = field(default_factory=dict)
    updates: dict[Value, Owner] = field(default_factory=dict)
    serving: Collection[Node] = ()
    gathering_loops: list[Op] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def round_gathers(self, layout: Layout) -> None:
        """Applies `gather_dtype`, to the model's uses only: the update sees exact weights."""
        if (narrow := self.strategy.gather_dtype) is None:
            return
        for node in self.serving:
            for value, use in zip(node.operands, node.uses, strict=True):
                if value in self.weights and isinstance(use[0], Op):
                    lost = set(layout.of(value).axes).difference(layout.needed[use].axes)
                    is_wider = (
                        jnp.issubdtype(value.dtype, jnp.floating)
                        and value.dtype.itemsize > narrow.itemsize
                    )
                    if is_wider and lost.intersection(self.axes):
                        layout.travels_as[use] = narrow


class _StateSharder:
    def __init__(
        self,
        flow: Flow,
        splits: Splits,
        constraints: Constraints,
        sizes: AxisSizes,
        leaves: Sequence[Leaf],
        fsdp: FSDP,
        batch_axes: Axes,
        experts: Mapping[str, Collection[int]],
    ) -> None:
        self._flow, self._splits, self._constraints = flow, splits, constraints
        self._sizes, self._leaves, self._fsdp = sizes, leaves, fsdp
        self._experts = experts
        axes = [axis for axis in fsdp.axes if sizes[axis] > 1]
        self._axes = tuple(sorted(axes, key=batch_axes.index) if {*axes} <= {*batch_axes} else axes)
        self._sharding = Sharding(fsdp, self._axes)

    def _value(self, index: int) -> Value:
        return self._flow.nodes[index].results[0]

    def _placement(self, index: int) -> Placement:
        node = self._flow.nodes[index]
        return node.rule.placements(self._splits[node])[1][0]

    def _axes_for(self, index: int) -> Axes:
        """Experts are split over their own axes already, and never gathered over those."""
        return tuple(axis for axis in self._axes if index not in self._experts.get(axis, ()))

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
        split[factor] = tuple(axis for axis in self._axes if axis in wanted)
        self._splits[node] = tuple(split)

    def _choose_dim(self, index: int, path: Collection[Node]) -> int | None:
        """The first free dimension that divides, since leading ones gather without a copy.

        One that an annotation split over some of FSDP's axes comes first: one gather then serves.
        """
        if not (own := self._missing_axes(index)):
            return None
        value, taken = self._value(index), self._placement(index).dims
        parts, usable = group_size(own, self._sizes), surviving_dims(self._flow, value, path)
        begun = [d for d, axes in enumerate(taken) if axes and {*axes} <= {*self._axes_for(index)}]
        for dim in (*begun, *(d for d in usable if not taken[d])):
            length = value.shape[dim] // group_size(taken[dim], self._sizes)
            if length % parts == 0 and 0 not in value.shape:
                return dim
        if value.shape:
            cause = (
                "other axes split every dimension that it could take"
                if all(taken[d] for d in usable) and any(taken)
                else f"no free dimension of {value.shape} divides by {parts}"
            )
            name, axes = self._leaves[index].name, "*".join(own)
            self._sharding.notes.append(f"{name} stays replicated over {axes}: {cause}")
        return None

    def _spread(self, whole: Collection[Node], batch_axes: Axes) -> None:
        # An annotation inside the model says where a weight is used, not where it is stored.
        on_inputs = {
            n: c
            for n, c in self._constraints.items()
            if n.kind is Kind.INPUT or not (n.operands and n.results)
        }
        order = axis_order(self._constraints, batch_axes, self._sizes)
        for axis in self._axes:
            AxisPropagation(
                self._flow, self._splits, on_inputs, axis, order, self._sizes
            ).spread_storage(whole)

    def _find_units(self, paths: dict[int, list[Node]]) -> dict[int, str]:
        stacks = defaultdict(list)
        for index, path in paths.items():
            if scan := next((node.op for node in path if node.kind is Kind.SLICED), None):
                stacks[scan].append(index)
        dims = WeightDims(self._flow)
        return find_units(
            {index: self._leaves[index] for index in paths},
            [self._value(index) for index in range(len(self._leaves))],
            self._fsdp.units,  # type: ignore[arg-type]
            list(stacks.values()),
            lambda index: dims.stacks_experts(self._value(index)),
        )

    def _cut_at_narrow_loops(
        self, paths: dict[int, list[Node]], units: dict[int, str]
    ) -> set[Node]:
        """A recurrent cell is gathered before its loop; a loop around a whole model gathers inside.

        Without `reshard_after_forward`, whatever a loop only reads is gathered before it.

        Returns the links of the former. Its carries accumulate whole gradients, reduced once.
        """
        entering = defaultdict(set)
        for index, path in paths.items():
            for node in path:
                if node.kind in (Kind.INVARIANT, Kind.CARRY):
                    entering[node.op].add(units[index])

        def is_narrow(node: Node) -> bool:
            assert node.op is not None
            if node.kind is Kind.INVARIANT and not self._fsdp.reshard_after_forward:
                return True
            return len(entering.get(node.op, ())) <= 1 or node.op.origin.phase is not Phase.OUTSIDE

        cut = {
            node
            for node in self._flow.nodes
            if node.kind in (Kind.INVARIANT, Kind.CARRY) and is_narrow(node)
        }
        for index in paths:
            paths[index] = list(shard_path(self._flow, self._value(index), cut))
        return cut

    def _note_gathering_loops(self, paths: Collection[Sequence[Node]]) -> None:
        entered = {n.op: None for path in paths for n in path if n.kind is Kind.INVARIANT}
        for loop in filter(None, entered):
            if all(op.origin.phase is Phase.OUTSIDE for op in loop.regions[-1].walk()):
                self._sharding.gathering_loops.append(loop)
                self._sharding.notes.append(
                    f"The {loop.name} at {loop.origin.source} gathers weights in each iteration. "
                    "With reshard_after_forward=False, FSDP gathers them once and keeps them"
                )

    def _label_updates(self, owners: dict[int, Owner], per_example: Collection[Node]) -> None:
        """Walks back from each new parameter. Scalars, like a global norm, belong to no one."""
        updates = self._sharding.updates
        for index, owner in owners.items():
            pending = list(self._flow.nodes[index].operands) if owner.trainable else []
            while pending:
                value = pending.pop()
                if value.shape and value not in updates:
                    updates[value] = owner
                    producer = self._flow.producers[value]
                    if producer not in per_example and producer.kind is not Kind.INPUT:
                        pending += producer.operands

    def _pin_leftover_state(self, chosen: dict[int, int], batch: Collection[int]) -> bool:
        """Optimizer state that the spread missed, as behind an update on whole matrices."""
        dims = {self._value(index).shape: dim for index, dim in chosen.items()}
        found = False
        for index, leaf in enumerate(self._leaves):
            node, dim = self._flow.nodes[index], dims.get(self._value(index).shape)
            is_slot = leaf.role is Role.OPTIMIZER or (leaf.role is Role.PLAIN and node.operands)
            if not is_slot or dim is None or index in batch or node in self._constraints:
                continue
            if not self._is_stored_split(index) and not self._placement(index).dims[dim]:
                self._pin(index, dim)
                found = True
        return found

    def run(
        self,
        batch: Collection[int],
        batch_axes: Axes,
        per_example: Collection[Node],
        once_a_step: bool,
    ) -> Sharding:
        flow, sharding = self._flow, self._sharding
        serving = sharding.serving = nodes_serving(flow, per_example)
        parameters = find_parameters(flow, self._leaves, serving, batch)
        paths = {index: list(shard_path(flow, self._value(index))) for index in parameters}
        if not self._axes and not parameters:
            return sharding
        units = self._find_units(paths)
        if not self._axes:
            return sharding
        whole = {
            node for node in serving if node.kind is not Kind.INPUT
        } | self._cut_at_narrow_loops(paths, units)
        chosen = {
            i: dim for i in parameters if (dim := self._choose_dim(i, set(paths[i]))) is not None
        }
        if once_a_step:
            # Scans then take whole weights and give whole gradients, which are reduced afterwards.
            edges = {node for node in flow.nodes if node.op is not None and node.op.regions}
            paths = {i: list(shard_path(flow, self._value(i), edges)) for i in paths}
            whole |= {
                node
                for node in edges
                if node.op and node.op.origin.phase is not Phase.OUTSIDE
                if not node.is_closed_to(TIME)
            }
            sharding.strategy = dataclasses.replace(self._fsdp, reshard_after_forward=False)
        annotated = set(filter(self._is_stored_split, parameters))
        before = {flow.nodes[index]: self._splits[flow.nodes[index]] for index in parameters}
        owners = {
            i: Owner(units[i], flow.nodes[i].operands not in ((), (self._value(i),)))
            for i in parameters
        }
        if self._fsdp.gather_dtype is not None and self._fsdp.stage < 3:
            sharding.notes.append("FSDP's gather_dtype has no effect below stage 3")
        if not self._fsdp.reshard_after_forward and any(
            n.kind is Kind.SLICED for path in paths.values() for n in path
        ):
            sharding.notes.append(
                "Scanned layers are gathered again for the backward pass, one at a time"
            )
        if self._fsdp.stage == 3:
            self._note_gathering_loops([paths[index] for index in {*chosen, *annotated}])
        for index, dim in chosen.items():
            self._pin(index, dim)
        for index, path in paths.items():
            if self._fsdp.stage == 3 or index not in chosen or index in annotated:
                whole.difference_update(path)
                values = [self._value(index), *(value for node in path for value in node.results)]
                sharding.weights |= dict.fromkeys(values, owners[index])
            else:
                whole.update(path)
        self._spread(whole, batch_axes)
        if self._pin_leftover_state(chosen, batch):
            self._spread(whole, batch_axes)
        if self._fsdp.stage < 3:
            self._splits.update(before)
        self._label_updates(owners, per_example)
        return sharding


def shard_state(
    flow: Flow,
    splits: Splits,
    constraints: Constraints,
    sizes: AxisSizes,
    leaves: Sequence[Leaf],
    fsdp: FSDP,
    batch: Collection[int],
    batch_axes: Axes,
    per_example: Collection[Node],
    once_a_step: bool,
    experts: Mapping[str, Collection[int]],
) -> tuple[Splits, Sharding]:
    """The splits with FSDP's axes on parameters, their updates and optimizer state.

    Args:
        once_a_step: Whether weights and gradients stay whole through all micro-batches.
        experts: For each expert axis, the inputs that it splits.
    """
    splits = dict(splits)
    sharder = _StateSharder(flow, splits, constraints, sizes, leaves, fsdp, batch_axes, experts)
    return splits, sharder.run(batch, batch_axes, per_example, once_a_step)
