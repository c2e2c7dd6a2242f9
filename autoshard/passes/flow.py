"""The network that placements spread through: a flat list of nodes, each with a rule.

An operation is a node. So is every link that makes two values lie alike: a loop's carry, a
region's inputs and outputs, and state that one call hands to the next. Passes then need no case
for control flow.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.ir.graph import Graph, Op, Shape, Value
from autoshard.ir.placement import Constraint
from autoshard.ir.time_axis import TIME
from autoshard.rules import RuleCache
from autoshard.rules.rule import Rule, rule_from_labels

Use = tuple[Op | Graph, int]
"""An operand of an operation, or an output of a graph."""


class Kind(enum.Enum):
    OP = enum.auto()
    LINK = enum.auto()
    INPUT = enum.auto()  # Its operand, if it has one, is the output that replaces it.
    INVARIANT = enum.auto()  # Enters a loop whole, to be read in every iteration.
    SLICED = enum.auto()  # Enters a scan one slice at a time.
    STACKED = enum.auto()  # Leaves a scan one slice at a time.
    CARRY = enum.auto()  # Its operands are the initial value and the body's output.


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    rule: Rule
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    uses: Sequence[Use]
    op: Op | None = None
    constraint: Constraint | None = None
    in_region: bool = False

    def is_closed_to(self, axis: str) -> bool:
        """Whether the axis may split nothing more here: a shard_map's own, or time in a loop or
        branch that runs once.
        """
        if self.op is None:
            return False
        return axis in self.op.origin.manual or (axis == TIME and "once" in self.op.params)


@functools.lru_cache(maxsize=4096)
def _link_rule(operands: tuple[Shape, ...], results: tuple[Shape, ...], is_linear: bool) -> Rule:
    """Aligns dimensions from the last, so the one that a scan runs over stays whole."""
    rank = min(map(len, (*operands, *results)))
    labels = [
        [[*[None] * (len(s) - rank), *range(rank)] for s in side] for side in (operands, results)
    ]
    linear = (tuple(range(len(operands))),) if is_linear else ()
    return rule_from_labels((operands, results), labels[0], labels[1], linear=linear)


@dataclass
class Flow:
    """Nodes in program order, the graph's inputs first and in their own order."""

    nodes: list[Node] = field(default_factory=list)
    rules: dict[Op, Rule] = field(default_factory=dict)

    @functools.cached_property
    def consumers(self) -> Mapping[Value, list[tuple[Node, int]]]:
        found = defaultdict(list)
        for node in self.nodes:
            for index, value in enumerate(node.operands):
                found[value].append((node, index))
        return found

    @functools.cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}


class _FlowBuilder:
    def __init__(self) -> None:
        self.flow = Flow()
        self._rule_of = RuleCache()

    def link(
        self,
        kind: Kind,
        uses: Sequence[Use],
        results: Sequence[Value],
        op: Op | None = None,
        constraint: Constraint | None = None,
        is_linear: bool = False,
    ) -> None:
        operands = tuple(
            (user.inputs if isinstance(user, Op) else user.outputs)[i] for user, i in uses
        )
        rule = _link_rule(
            tuple(v.shape for v in operands), tuple(v.shape for v in results), is_linear
        )
        self.flow.nodes.append(Node(kind, rule, operands, tuple(results), uses, op, constraint))

    def add(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.name in ("scan", "while"):
                self._add_loop(op)
            elif op.name == "cond":
                self._add_branches(op)
            elif op.name == "shard_map":
                self._add_manual(op)
            elif op.name in ("constraint", "optimization_barrier"):
                for i, result in enumerate(op.outputs):
                    self.link(Kind.LINK, [(op, i)], [result], op, op.params.get("constraint"), True)
            else:
                rule = self.flow.rules[op] = self._rule_of(op)
                uses = [(op, i) for i in range(len(op.inputs))]
                self.flow.nodes.append(Node(Kind.OP, rule, op.inputs, op.outputs, uses, op))

    def _add_region(self, region: Graph) -> None:
        first = len(self.flow.nodes)
        self.add(region)
        for node in self.flow.nodes[first:]:
            node.in_region = True

    def _add_loop(self, op: Op) -> None:
        constants, carried, body = op.params["constants"], op.params["carried"], op.regions[-1]
        for i in range(len(op.inputs)):
            inside = [region.inputs[i] for region in reversed(op.regions)]
            if i < constants:
                self.link(Kind.INVARIANT, [(op, i)], inside, op)
            elif (slot := i - constants) < carried:
                self.link(
                    Kind.CARRY,
                    [(op, i), (body, slot)],
                    [*inside, op.outputs[slot]],
                    op,
                    is_linear=True,
                )
            else:
                self.link(Kind.SLICED, [(op, i)], inside, op)
        for region in op.regions:
            self._add_region(region)
        if op.name == "while":
            self.link(Kind.LINK, [(op.regions[0], 0)], [], op)
        for i in range(carried, len(op.outputs)):
            self.link(Kind.STACKED, [(body, i)], [op.outputs[i]], op, is_linear=True)

    def _add_branches(self, op: Op) -> None:
        self.link(Kind.LINK, [(op, 0)], [], op)
        for i in range(1, len(op.inputs)):
            self.link(Kind.LINK, [(op, i)], [region.inputs[i - 1] for region in op.regions], op)
        for region in op.regions:
            self._add_region(region)
        for i, result in enumerate(op.outputs):
            self.link(
                Kind.LINK, [(region, i) for region in op.regions], [result], op, is_linear=True
            )

    def _add_manual(self, op: Op) -> None:
        for i, constraint in enumerate(op.params["takes"]):
            self.link(Kind.LINK, [(op, i)], [], op, constraint)
        for result, constraint in zip(op.outputs, op.params["gives"], strict=True):
            self.link(Kind.LINK, [], [result], op, constraint)


def build_flow(graph: Graph, carried: Mapping[int, int]) -> tuple[Flow, dict[int, Node]]:
    """The graph's network, and the node of each output that is not `carried` to an input."""
    builder = _FlowBuilder()
    replaced_by = {source: position for position, source in carried.items()}
    for index, value in enumerate(graph.inputs):
        builder.link(
            Kind.INPUT, [(graph, replaced_by[index])] if index in replaced_by else [], [value]
        )
    builder.add(graph)
    outputs = {}
    for position in range(len(graph.outputs)):
        if position not in carried:
            builder.link(Kind.LINK, [(graph, position)], [])
            outputs[position] = builder.flow.nodes[-1]
    return builder.flow, outputs
