"""Ties each split in a layout to the annotation or strategy behind it."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from autoshard.ir.collectives import SUMS
from autoshard.ir.graph import Op
from autoshard.ir.origin import Origin, Phase
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.sharding.annotations import Annotator
from autoshard.report.evidence import Evidence
from autoshard.report.provenance import Point, Provenance, Seed, SplitPath, Version, axis_dim
from autoshard.report.wording import location

_LAST_RESORT = 10**9


def axes_argument(axes: tuple[str, ...]) -> str:
    """Axes as a strategy's first argument is written."""
    return repr(axes[0] if len(axes) == 1 else axes)


def where_is(origin: Origin) -> str:
    module = f" in {origin.module}" if origin.module else ""
    return f"{module} at {location(origin.source, short=False)}"


class Causes:
    """The paths of each axis, found when it is first asked about."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._layout = evidence, evidence.compilation.layout
        self._annotations, self.flow = evidence.compilation.annotations, evidence.compilation.flow
        self._provenance: dict[str, Provenance] = {}

    @property
    def fsdp(self) -> str:
        sharding = self._evidence.compilation.sharding
        assert sharding is not None
        stage = f", stage={sharding.strategy.stage}" if sharding.strategy.stage < 3 else ""
        return f"FSDP({axes_argument(sharding.strategy.axes)}{stage})"

    @functools.cached_property
    def _by_origin(self) -> dict[Origin, list[Node]]:
        found = defaultdict(list)
        for node in self.flow.nodes:
            if node.kind is NodeKind.OP and node.op:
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
            for user, _ in (use for v in link.outputs for use in self.flow.consumers.get(v, ())):
                if user.kind is NodeKind.OP or not user.outputs:
                    readers += [user] if user.op else []
                elif user not in links:
                    links.append(user)
        return min(readers, key=self._positions.__getitem__).op if readers else None

    def served_by(self, mover: Op, axis: str) -> Node | None:
        """The work that a collective is for, if a later pass left it only that work's origin."""
        layout = self._layout

        def is_served(node: Node) -> bool:
            if mover.name in SUMS:
                return any(axis in layout.of(value).partial for value in node.outputs)
            pairs = zip(node.inputs, node.uses, strict=True)
            return any(
                axis_dim(layout.of(v), axis) != axis_dim(layout.needed[u], axis) for v, u in pairs
            )

        nodes = self._by_origin.get(mover.origin, [])
        return next(filter(is_served, nodes), nodes[0] if len(nodes) == 1 else None)

    def label(self, index: int) -> str | None:
        """Of the annotation on an input, if it has one."""
        constraint = self._annotations.constraints.get(index)
        return constraint.label if constraint else None

    def is_kept(self, index: int) -> bool:
        """Whether an earlier plan settled where the input is stored."""
        return index in self._annotations.kept and self.label(index) is None

    def steering(self, axis: str) -> str:
        """What splits work that no path reaches. Some strategies choose splits inside the step."""
        if axis in self._evidence.compilation.request.sequence_axes:
            return f"TensorParallel({axis!r}, sequence=True) splits tokens between the layers"
        for index in self._annotations.constraints:
            if (asked := self._annotations.behind(index, axis)) and asked[0] is Annotator.STRATEGY:
                return f"{asked[1].label} chooses that"
        if axis in self._evidence.batch_axes:
            return f"{axis} splits the batch"
        return "that matches what stands around it"

    def _input_seeds(self, axis: str) -> Iterator[Seed]:
        compilation, is_fsdp = self._evidence.compilation, axis in self._evidence.fsdp_axes
        shards = compilation.sharding.weights if compilation.sharding and is_fsdp else ()
        weights = set(compilation.inputs.model)
        for index, leaf in enumerate(compilation.inputs.leaves):
            node, value = self.flow.nodes[index], compilation.graph.inputs[index]
            if axis_dim(self._layout.of(value), axis) is None:
                # Below stage 3 a parameter is whole, and only its update is split.
                for new in node.inputs if is_fsdp and index in weights else ():
                    if (dim := axis_dim(self._layout.of(new), axis)) is not None:
                        cause = f"{self.fsdp} splits the update of {leaf.name}"
                        yield Seed(Version(new, dim), cause)
            elif asked := self._annotations.behind(index, axis):
                by, cause = asked[0], f"{asked[1].label} splits {leaf.name}"
                yield Seed(node, f"{leaf.name} is the batch" if by is Annotator.BATCH else cause)
            elif value in shards:
                yield Seed(node, f"{self.fsdp} stores {leaf.name} in shards")
            elif self.is_kept(index):
                yield Seed(node, f"an earlier plan split {leaf.name}", _LAST_RESORT)

    def _inner_seeds(self, axis: str) -> Iterator[Seed]:
        for node in self.flow.nodes:
            if node.op and node.constraint and axis in node.constraint.axes:
                is_gradient = node.phase is Phase.BACKWARD
                label, what = node.constraint.label, "a gradient" if is_gradient else "an array"
                cause = f"{label}{where_is(node.op.origin)} splits {what}"
                # The batch spreads before any annotation inside the step is looked at.
                yield Seed(node, cause, _LAST_RESORT if axis in self._evidence.batch_axes else 0)

    def path_to(self, point: Point, axis: str) -> SplitPath | None:
        if axis not in self._provenance:
            seeds = [*self._input_seeds(axis), *self._inner_seeds(axis)]
            self._provenance[axis] = Provenance(self.flow, self._layout, axis, seeds)
        return self._provenance[axis].to(point)
