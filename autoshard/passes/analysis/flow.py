"""The network that placements spread through: a flat list of nodes, each with a rule.

An operation is a node. So is every link that makes two values lie alike: a loop's carry, a
region's inputs and outputs, and state that one call hands to the next. Passes then need no case
for control flow.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from autoshard.ir.graph import Graph, Op, Use, Value
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Constraint, Shape
from autoshard.ir.time_axis import TIME
from autoshard.rules import RuleCache
from autoshard.rules.rule import Dims, Rule, rule_from_labels


class NodeKind(enum.Enum):
    OP = enum.auto()
    LINK = enum.auto()
    INPUT = enum.auto()  # Its operand, if it has one, is the output that replaces it.
    INVARIANT = enum.auto()  # Enters a loop whole, to be read in every iteration.
    SLICED = enum.auto()  # Enters a scan one slice at a time.
    STACKED = enum.auto()  # Leaves a scan one slice at a time.
    CARRY = enum.auto()  # Its operands are the initial value and the body's output.


@dataclass(eq=False, slots=True)
class Node:
    kind: NodeKind
    rule: Rule
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    uses: Sequence[Use]
    op: Op | None = None
    constraint: Constraint | None = None
    in_region: bool = False

    @property
    def name(self) -> str:
        """Of its operation, or of the one that it is a link of. Inputs and outputs have none."""
        return self.op.name if self.op else ""

    @property
    def phase(self) -> Phase:
        return self.op.origin.phase if self.op else Phase.OUTSIDE

    @property
    def is_replaced(self) -> bool:
        """Of an input: whether the step gives it a new value for the next call."""
        return self.inputs not in ((), self.outputs)

    def sides(self) -> Iterator[tuple[Value, Dims]]:
        """Each input and then each output, with the factors of its dimensions."""
        return zip(
            (*self.inputs, *self.outputs), (*self.rule.operands, *self.rule.results), strict=True
        )

    def is_closed_to(self, axis: str) -> bool:
        """Whether the axis may split nothing more here: a shard_map's own, or time in a loop or
        branch that runs once.
        """
        if self.op is None:
            return False
        return axis in self.op.origin.manual or (axis == TIME and self.op.attributes.runs_once)


@functools.lru_cache(maxsize=4096)
def _link_rule(operands: tuple[Shape, ...], results: tuple[Shape, ...], is_linear: bool) -> Rule:
    """The rule of a link. It aligns dimensions from the last, so a scan's own stays whole."""
    rank = min(map(len, (*operands, *results)))
    labels = [
        [[*[None] * (len(s) - rank), *range(rank)] for s in side] for side in (operands, results)
    ]
    linear = (tuple(range(len(operands))),) if is_linear else ()
    return rule_from_labels((operands, results), labels[0], labels[1], linear=linear)


@dataclass
class Flow:
    """A graph as nodes.

    Attributes:
        nodes: In program order, the graph's inputs first and in their own order.
        outputs: The node of each of the graph's outputs that replaces no input.
    """

    nodes: list[Node] = field(default_factory=list)
    rules: dict[Op, Rule] = field(default_factory=dict)
    outputs: dict[int, Node] = field(default_factory=dict)

    @functools.cached_property
    def body(self) -> list[Node]:
        """The nodes without the inputs, so that no walk over them leaves the call."""
        return [node for node in self.nodes if node.kind is not NodeKind.INPUT]

    @functools.cached_property
    def consumers(self) -> Mapping[Value, list[tuple[Node, int]]]:
        found = defaultdict(list)
        for node in self.nodes:
            for index, value in enumerate(node.inputs):
                found[value].append((node, index))
        return found

    @functools.cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}


class _FlowBuilder:
    def __init__(self) -> None:
        self.flow = Flow()
        self._rule_of = RuleCache()

    def link(
        self,
        kind: NodeKind,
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
                    self.link(
                        NodeKind.LINK, [(op, i)], [result], op, op.params.get("constraint"), True
                    )
            else:
                rule = self.flow.rules[op] = self._rule_of(op)
                uses = [(op, i) for i in range(len(op.inputs))]
                self.flow.nodes.append(Node(NodeKind.OP, rule, op.inputs, op.outputs, uses, op))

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
                self.link(NodeKind.INVARIANT, [(op, i)], inside, op)
            elif (slot := i - constants) < carried:
                uses: list[Use] = [(op, i), (body, slot)]
                self.link(NodeKind.CARRY, uses, [*inside, op.outputs[slot]], op, is_linear=True)
            else:
                self.link(NodeKind.SLICED, [(op, i)], inside, op)
        for region in op.regions:
            self._add_region(region)
        if op.name == "while":
            self.link(NodeKind.LINK, [(op.regions[0], 0)], [], op)
        for i in range(carried, len(op.outputs)):
            self.link(NodeKind.STACKED, [(body, i)], [op.outputs[i]], op, is_linear=True)

    def _add_branches(self, op: Op) -> None:
        self.link(NodeKind.LINK, [(op, 0)], [], op)
        for i in range(1, len(op.inputs)):
            self.link(NodeKind.LINK, [(op, i)], [region.inputs[i - 1] for region in op.regions], op)
        for region in op.regions:
            self._add_region(region)
        for i, result in enumerate(op.outputs):
            uses = [(region, i) for region in op.regions]
            self.link(NodeKind.LINK, uses, [result], op, is_linear=True)

    def _add_manual(self, op: Op) -> None:
        for i, constraint in enumerate(op.params["takes"]):
            self.link(NodeKind.LINK, [(op, i)], [], op, constraint)
        for result, constraint in zip(op.outputs, op.params["gives"], strict=True):
            self.link(NodeKind.LINK, [], [result], op, constraint)


def build_flow(graph: Graph, carried: Mapping[int, int]) -> Flow:
    """The graph's network. `carried` has the input that each of some outputs replaces."""
    builder = _FlowBuilder()
    replaced_by = {source: position for position, source in carried.items()}
    for index, value in enumerate(graph.inputs):
        uses = [(graph, replaced_by[index])] if index in replaced_by else []
        builder.link(NodeKind.INPUT, uses, [value])
    builder.add(graph)
    for position in range(len(graph.outputs)):
        if position not in carried:
            builder.link(NodeKind.LINK, [(graph, position)], [])
            builder.flow.outputs[position] = builder.flow.nodes[-1]
    return builder.flow


def constrained_dims(rule: Rule) -> Dims:
    """The factors of the one array that a constraint on a link describes."""
    return (*rule.results, *rule.operands)[0]
