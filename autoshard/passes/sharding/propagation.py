"""Spreads placements from the annotations to every node, one mesh axis at a time.

For an axis, each node either splits one factor or runs whole on every device. A forward sweep
follows operands that are already split. A backward sweep splits what is wanted split, unless some
other use would then have to gather it: so going backwards never adds a large collective, whereas
slicing a whole value is free. Sweeps alternate until nothing changes.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.ir.graph import Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.origin import Phase
from autoshard.ir.placement import AxisSizes, Constraint, divides
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.flow import Flow, Node, NodeKind, constrained_dims
from autoshard.passes.sharding.options import Options, find_options
from autoshard.rules.manual import EDGES, LEAVE, edge_split
from autoshard.rules.rule import Rule, Split

Splits = dict[Node, Split]
Constraints = Mapping[Node, Constraint]
Arriving = Sequence[tuple[int, int]]
"""The operands of a node that come split, each with its dimension."""

_EVERY_DIM = -1
"""Sets of dimensions are bit masks."""


@dataclass
class Guide:
    """What a strategy settles about an axis before it spreads.

    Attributes:
        factors: The factor that the axis splits at a node, or None if the node runs whole.
        seen_as: The dimension that a value's users take it to be split on, or None for whole,
            whichever way it is made.
        sliced_late: Values that are not made split on this dimension for a user's sake.
    """

    factors: dict[Node, int | None] = field(default_factory=dict)
    seen_as: dict[Value, int | None] = field(default_factory=dict)
    sliced_late: dict[Value, int] = field(default_factory=dict)


def initial_splits(flow: Flow, constraints: Constraints) -> Splits:
    splits: Splits = {node: ((),) * len(node.rule.sizes) for node in flow.nodes}
    for node in flow.nodes:
        if node.op and node.name in EDGES:
            splits[node] = edge_split(node.op, node.rule)
    for node, constraint in constraints.items():
        pairs = zip(constrained_dims(node.rule), constraint.dims, strict=True)
        fixed = {factors[0]: axes for factors, axes in pairs if factors}
        splits[node] = tuple(fixed.get(factor, ()) for factor in range(len(node.rule.sizes)))
    return splits


def _first_open_factor(node: Node, axis: str) -> int:
    if node.is_closed_to(axis):
        return len(node.rule.sizes)
    if axis == TIME and node.op and node.op.params.get("crosses"):
        # Micro-batches have no neighbours to exchange with. A take's blocks are its first factor.
        return int(any(dims[node.op.params["dim"]] for dims in node.rule.operands if dims))
    if axis == TIME and node.op and node.op.attributes.in_ring:
        return 1  # Nor have they a ring.
    is_edge = node.name in EDGES
    return sum(map(bool, node.op.params["dims"])) if node.op and is_edge else 0


def _leaves_shard_map(node: Node) -> bool:
    """Whether it is such an exit. Its rows may be the batch's, though nothing inside was split."""
    return node.name in (LEAVE, "shard_map") and bool(node.outputs)


class AxisPropagation:
    """One axis's decisions, written into `splits`.

    Attributes:
        split_dim: The values that this axis splits, and where.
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
        self._splits, self._axis, self._devices = splits, axis, sizes[axis]
        self._options: dict[Node, Options] = {}
        cache: dict[tuple[Rule, Split, Constraint | None, int], Options] = {}
        for node in flow.nodes:
            if any(value.shape for value in node.inputs or node.outputs) or node.rule.sizes:
                first = _first_open_factor(node, axis)
                rule, split, constraint = node.rule, splits[node], constraints.get(node)
                if (key := (rule, split, constraint, first)) not in cache:
                    cache[key] = find_options(rule, split, constraint, axis, order, sizes, first)
                self._options[node] = cache[key]
        self._open = list(self._options)
        self._decided: set[Node] = set()
        self._wanted: dict[Value, int] = {}
        self._blocked: dict[Value, int] = {}
        self._needed_whole: set[Value] = set()
        self._partial: list[Value] = []
        self._follows_batch = self._follows_storage = False
        self._guide: Guide | None = None
        self.split_dim: dict[Value, int] = {}

    def follow(self, guide: Guide) -> None:
        """Takes the guide's decisions, before any spreading. Annotations win over them."""
        self._guide = guide
        self._blocked.update((value, 1 << dim) for value, dim in guide.sliced_late.items())
        for node, factor in guide.factors.items():
            if (options := self._options.get(node)) is None:
                continue
            if options.fixed is not None:
                self._decide(node, options.fixed)
            elif factor is None or factor in options.splits:
                self._decide(node, factor)

    def spread_batch(
        self, batch: Collection[Node], shuffled: Mapping[Value, int], noise: Collection[Node]
    ) -> None:
        """Spreads from the batch alone, so that weights on this axis come to the examples."""
        self._follows_batch = True
        self._spread([node for node in batch if node in self._options])
        for value, dim in shuffled.items():
            if value not in self.split_dim and divides(value.shape[dim], self._devices):
                self.split_dim[value] = dim
                self._spread(())
        if exits := list(filter(_leaves_shard_map, self._open)):
            self._spread(exits)
        for node in noise:
            if node not in self._decided:
                self._decide(node, self._options[node].result_factors[0][0])
                self._spread(())
        self._follows_batch = False

    def spread_annotations(self) -> None:
        self._spread(self._open)

    def spread_storage(self, whole: Collection[Node]) -> None:
        """Spreads from stored shards through the update. The nodes in `whole` take no part."""
        self._follows_storage = True
        for node in whole:
            if node in self._options and self._options[node].fixed is None:
                self._decide(node, None)
                # A loop's gradient is a sum still, which can be scattered as any other.
                if node.kind is NodeKind.CARRY and node.phase is Phase.BACKWARD:
                    self._partial.append(node.outputs[-1])
        self._spread(self._open)

    def _spread(self, seeds: Sequence[Node]) -> None:
        for node in seeds:
            if (fixed := self._options[node].fixed) is not None and node not in self._decided:
                self._decide(node, fixed)
        while True:
            count = len(self._decided)
            self._sweep_forward()
            self._sweep_backward()
            self._open = [node for node in self._open if node not in self._decided]
            if len(self._decided) == count:
                return

    def _decide(self, node: Node, factor: int | None) -> None:
        self._decided.add(node)
        options, blocked = self._options[node], self._blocked
        if factor is None:
            blocked.update(dict.fromkeys(node.inputs, _EVERY_DIM))
            return
        self._splits[node] = options.splits[factor]
        for value, dim in zip(node.inputs, options.operand_dims[factor], strict=True):
            if dim is None:
                blocked[value] = _EVERY_DIM
                self._needed_whole.add(value)
            else:
                self._wanted[value] = dim
                blocked[value] = blocked.get(value, 0) | ~(1 << dim)
        for value, dim in zip(node.outputs, options.result_dims[factor], strict=True):
            if self._guide and value in self._guide.seen_as:
                if (seen := self._guide.seen_as[value]) is not None:
                    self.split_dim[value] = seen
            elif dim is None:
                self._partial.append(value)
            else:
                self.split_dim[value] = dim

    def _sweep_forward(self) -> None:
        split_dim = self.split_dim
        # A sum that will be scattered for one use is at hand in shards for its other uses too.
        for value in self._partial:
            if value in self._wanted and not self._blocked[value] >> self._wanted[value] & 1:
                split_dim[value] = self._wanted[value]
        for node in self._open:
            if node in self._decided or node.kind is NodeKind.INPUT:
                continue
            arriving = [(i, split_dim[v]) for i, v in enumerate(node.inputs) if v in split_dim]
            if not arriving:
                continue
            options = self._options[node]
            factors = {options.operand_factors[i][dim] for i, dim in arriving}
            if options.fixed is not None:
                self._decide(node, options.fixed)
            else:
                self._follow(node, arriving, sorted(f for f in factors if f is not None))

    def _follow(self, node: Node, arriving: Arriving, candidates: Sequence[int]) -> None:
        """Decides a node from the factors that its split operands could keep."""
        if len(candidates) > 1:
            self._decide(node, min(candidates, key=lambda f: self._traffic(node, f, arriving)))
        elif candidates:
            self._decide(node, candidates[0])
        elif self._follows_batch and not (
            node.kind is NodeKind.LINK or node.is_closed_to(self._axis)
        ):
            self._regain_batch(node, arriving[0][1])
        else:
            self._decide(node, None)

    def _traffic(self, node: Node, factor: int | None, arriving: Arriving) -> float:
        """Relative bytes sent if `node` splits `factor`, or runs whole."""
        options, sent = self._options[node], 0.0
        for i, dim in arriving:
            needed = None if factor is None else options.operand_dims[factor][i]
            if needed != dim and not self._is_moved_anyway(node.inputs[i], needed):
                sent += node.inputs[i].nbytes / (1 if needed is None else self._devices)
        if factor is None:
            return sent
        summed = zip(node.outputs, options.result_dims[factor], strict=True)
        return sent + sum(2 * value.nbytes for value, dim in summed if dim is None)

    def _is_moved_anyway(self, value: Value, dim: int | None) -> bool:
        """Whether a node that the guide decided needs the value moved so already."""
        if self._guide is None:
            return False
        return value in self._needed_whole if dim is None else self._wanted.get(value) == dim

    def _regain_batch(self, node: Node, lost: int) -> None:
        """After an operation on all rows at once, keeps what follows from running replicated."""
        if node.kind is NodeKind.SLICED:
            factors = self._options[node].result_factors[0]
            self._decide(node, factors[0] if factors else None)
            return
        if node.name == "reshape":
            self._regain_after_reshape(node, lost)
            return
        self._decide(node, None)
        if node.name == Intrinsic.TAKE:
            return  # If it gives rows, it says so itself.
        rank = max(len(value.shape) for value in node.inputs)
        for value in node.outputs:
            keeps_rows = len(value.shape) >= max(rank, 2)
            if keeps_rows and divides(value.shape[lost], self._devices):
                self.split_dim[value] = lost

    def _regain_after_reshape(self, node: Node, lost: int) -> None:
        """Takes a dimension that the batch's was merged into or cut into, if one divides."""
        (operand,), (result,) = node.inputs, node.outputs
        start, end = math.prod(operand.shape[:lost]), math.prod(operand.shape[: lost + 1])
        for dim, length in enumerate(result.shape):
            before = math.prod(result.shape[:dim])
            if before < end and before * length > start and divides(length, self._devices):
                self._decide(node, self._options[node].result_factors[0][dim])
                self.split_dim[result] = dim
                return
        self._decide(node, None)

    def _sweep_backward(self) -> None:
        # Beside what decided nodes need whole, an open node blocks what it could not pass on.
        passed_on: dict[Value, int] = {}
        for node in reversed(self._open):
            options = self._options[node]
            if node in self._decided or options.fixed is not None:
                continue
            masks = [self._blocked.get(v, 0) | passed_on.get(v, 0) for v in node.outputs]
            free = [
                factor
                for factor, dims in options.result_dims.items()
                if all(
                    self._may_sum(node, value) if dim is None else not mask >> dim & 1
                    for value, dim, mask in zip(node.outputs, dims, masks, strict=True)
                )
            ]
            if (factor := self._wanted_factor(node, options)) in free:
                self._decide(node, factor)
            elif node.kind is not NodeKind.INPUT:
                for value, factors in zip(node.inputs, options.operand_factors, strict=True):
                    mask = sum(1 << dim for dim, factor in enumerate(factors) if factor not in free)
                    if mask:
                        passed_on[value] = passed_on.get(value, 0) | mask

    def _may_sum(self, node: Node, result: Value) -> bool:
        """Whether an all-reduce of `result` is a fair price for splitting what comes before."""
        is_statistic = self._follows_storage and node.name.startswith("reduce_")
        return self._follows_batch or is_statistic or result.size == 1

    def _wanted_factor(self, node: Node, options: Options) -> int | None:
        for value, factors in zip(node.outputs, options.result_factors, strict=True):
            if value in self._wanted:
                return factors[self._wanted[value]]
        if node.kind is NodeKind.INPUT and node.inputs and node.inputs[0] in self.split_dim:
            return options.operand_factors[0][self.split_dim[node.inputs[0]]]
        return None


def axis_order(constraints: Constraints, batch_axes: Sequence[str], sizes: AxisSizes) -> list[str]:
    """The axes, major first where several split one dimension, as the annotations have them."""
    order = list(dict.fromkeys([*batch_axes, *sizes]))
    groups = {
        axes: None
        for constraint in constraints.values()
        for axes in constraint.dims
        if len(axes) > 1
    }
    for axes in reversed(groups):
        positions = sorted(order.index(axis) for axis in axes)
        for position, axis in zip(positions, axes, strict=True):
            order[position] = axis
    return order
