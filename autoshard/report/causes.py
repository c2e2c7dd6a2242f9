"""Ties each split in a layout to the annotation or strategy behind it."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.placement import Placement
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.report.evidence import Evidence
from autoshard.report.trails import Point, Seed, Trail, Trails, Version, dim_of
from autoshard.report.wording import location

SUMS = Move.ALL_REDUCE, Move.REDUCE_SCATTER
_LAST_RESORT = 10**9
_BATCH = "the batch's split"
_STEERING = "ContextParallel(", "ExpertParallel(", "TensorParallel('", "TensorParallel(("


def axes_argument(axes: tuple[str, ...]) -> str:
    """As a strategy's first argument is written."""
    return repr(axes[0] if len(axes) == 1 else axes)


def place_of(origin: Origin) -> str:
    module = f" in {origin.module}" if origin.module else ""
    return f"{module} at {location(origin.source, short=False)}"


class Causes:
    """The trails of each axis, found when it is first asked about."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._layout = evidence, evidence.partitioned.layout
        staged, captured = evidence.partitioned.staged, evidence.captured
        self._leaves: list[Leaf] = staged.stacked.leaves if staged else captured.leaves
        self.flow: Flow = evidence.lineage.flow
        self._trails: dict[str, Trails] = {}

    @property
    def fsdp(self) -> str:
        sharding = self._evidence.placed.sharding
        assert sharding is not None
        stage = f", stage={sharding.strategy.stage}" if sharding.strategy.stage < 3 else ""
        return f"FSDP({axes_argument(sharding.strategy.axes)}{stage})"

    @functools.cached_property
    def _by_origin(self) -> dict[Origin, list[Node]]:
        found = defaultdict(list)
        for node in self.flow.nodes:
            if node.kind is Kind.OP and node.op:
                found[node.op.origin].append(node)
        return found

    def node_of(self, op: Op) -> Node | None:
        return next((node for node in self._by_origin.get(op.origin, ()) if node.op is op), None)

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.flow.nodes)}

    def first_reader(self, node: Node) -> Op | None:
        """Of an input, looking into loops and branches."""
        links, readers = [node], []
        for link in links:
            for user, _ in (use for v in link.results for use in self.flow.consumers.get(v, ())):
                if user.kind is Kind.OP or not user.results:
                    readers += [user] if user.op else []
                elif user not in links:
                    links.append(user)
        return min(readers, key=self._positions.__getitem__).op if readers else None

    def served_by(self, mover: Op, axis: str) -> Node | None:
        """The work that a collective is for, if a later pass left it only that work's origin."""
        layout = self._layout

        def is_served(node: Node) -> bool:
            if mover.name in SUMS:
                return any(axis in layout.of(value).partial for value in node.results)
            pairs = zip(node.operands, node.uses, strict=True)
            return any(
                dim_of(layout.of(v), axis) != dim_of(layout.needed[u], axis) for v, u in pairs
            )

        nodes = self._by_origin.get(mover.origin, [])
        return next(filter(is_served, nodes), nodes[0] if len(nodes) == 1 else None)

    def label(self, index: int) -> str | None:
        """Of the annotation on an input, if it has one."""
        constraint = self._evidence.placed.annotations.get(index)
        label = constraint.label if constraint else ""
        return label.replace("its Flax metadata", "Flax metadata") or None

    def is_kept(self, index: int) -> bool:
        """Whether an earlier plan settled where the input is stored."""
        return index in self._evidence.placed.annotations and self.label(index) is None

    @staticmethod
    def _label_for(label: str, axis: str) -> str:
        """Of annotations that were combined on the batch, the one that brought `axis`."""
        first, _, other = label.partition(" with ")
        is_context = other.startswith("ContextParallel")
        return (
            (other if repr(axis) in other else first) if first == _BATCH and is_context else label
        )

    def steering(self, axis: str) -> str:
        """What splits work that no trail reaches. Some strategies choose splits inside the step."""
        placed = self._evidence.placed
        if axis in placed.sequence_axes:
            return f"TensorParallel({axis!r}, sequence=True) splits tokens between the layers"
        for constraint in placed.annotations.values():
            label = self._label_for(constraint.label, axis)
            if axis in Placement(constraint.dims).axes and label.startswith(_STEERING):
                return f"{label} chooses that"
        if axis in self._evidence.batch_axes:
            return f"{axis} splits the batch"
        return "that matches what stands around it"

    def _input_seeds(self, axis: str) -> Iterator[Seed]:
        placed, is_fsdp = self._evidence.placed, axis in self._evidence.fsdp_axes
        shards = placed.sharding.weights if placed.sharding and is_fsdp else ()
        weights = set(placed.weights)
        for index, leaf in enumerate(self._leaves):
            node, constraint = self.flow.nodes[index], placed.annotations.get(index)
            label, (value,) = self.label(index), node.results
            if dim_of(self._layout.of(value), axis) is None:
                # Below stage 3 a parameter is whole, and only its update is split.
                for new in node.operands if is_fsdp and index in weights else ():
                    if (dim := dim_of(self._layout.of(new), axis)) is not None:
                        cause = f"{self.fsdp} splits the update of {leaf.name}"
                        yield Seed(Version(new, dim), cause)
            elif label and constraint and axis in Placement(constraint.dims).axes:
                label = self._label_for(label, axis)
                cause = (
                    f"{leaf.name} is the batch"
                    if label == _BATCH
                    else f"{label} splits {leaf.name}"
                )
                yield Seed(node, cause)
            elif value in shards:
                yield Seed(node, f"{self.fsdp} stores {leaf.name} in shards")
            elif self.is_kept(index):
                yield Seed(node, f"an earlier plan split {leaf.name}", _LAST_RESORT)

    def _inner_seeds(self, axis: str) -> Iterator[Seed]:
        for node in self.flow.nodes:
            if node.op and node.constraint and axis in Placement(node.constraint.dims).axes:
                is_gradient = node.op.origin.phase is Phase.BACKWARD
                label, what = node.constraint.label, "a gradient" if is_gradient else "an array"
                cause = f"{label}{place_of(node.op.origin)} splits {what}"
                # The batch spreads before any annotation inside the step is looked at.
                yield Seed(node, cause, _LAST_RESORT if axis in self._evidence.batch_axes else 0)

    def trail(self, point: Point, axis: str) -> Trail | None:
        if axis not in self._trails:
            seeds = [*self._input_seeds(axis), *self._inner_seeds(axis)]
            self._trails[axis] = Trails(self.flow, self._layout, axis, seeds)
        return self._trails[axis].to(point)
