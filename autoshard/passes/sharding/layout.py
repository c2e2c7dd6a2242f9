"""The outcome of propagation: where each value is made, and where each use needs it."""

import functools
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autoshard.ir.graph import Op, Use, Value
from autoshard.ir.placement import Axes, AxisSizes, Placement
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.flow import Flow, Node, NodeKind
from autoshard.passes.sharding.defer_sums import Deferred
from autoshard.passes.sharding.propagation import Splits
from autoshard.rules.rule import Rule

_SCALAR = Placement(())


class Routing(NamedTuple):
    """One way to sort each device's rows.

    Attributes:
        groups: Stands for the rows' groups, of which there are `group_count`.
        rows: The axes that split the rows.
        apart: Those that split the groups, and not the rows.
        exchanged: Those that split both, and so along which rows are sent to their groups.
    """

    groups: Hashable
    group_count: int
    rows: Axes
    apart: Axes
    exchanged: Axes


class Sorted(NamedTuple):
    """An array's dimension that holds sorted rows.

    Attributes:
        reduction: Of a use that reduces over them. Spare rows must then hold its identity.
    """

    routing: Routing
    dim: int
    reduction: str | None = None


@dataclass(eq=False)
class Layout:
    """Placements by value and by use.

    Attributes:
        travels_as: The uses whose value is rounded to a narrower dtype on its way.
        scattered_early: The axes over which each micro-batch scatters its own part of a sum.
        groups: The values that hold the groups of some routing.
        made_sorted: The values whose rows are made in a routing's order. `needed_sorted` has the
            uses that take them so.
    """

    sizes: AxisSizes
    rules: dict[Op, Rule]
    made: dict[Value, Placement]
    needed: dict[Use, Placement]
    travels_as: dict[Use, np.dtype] = field(default_factory=dict)
    scattered_early: Axes = ()
    groups: dict[Value, Hashable] = field(default_factory=dict)
    made_sorted: dict[Value, Sorted] = field(default_factory=dict)
    needed_sorted: dict[Use, Sorted] = field(default_factory=dict)

    def of(self, value: Value) -> Placement:
        return self.made.get(value, _SCALAR)

    def at(self, node: Node) -> list[Placement]:
        """How a node needs each operand, and then how it makes each result."""
        return [*(self.needed[use] for use in node.uses), *map(self.of, node.outputs)]


def _also_partial(placement: Placement, axes: list[str]) -> Placement:
    return placement._replace(partial=tuple(sorted([*placement.partial, *axes])))


def layout_of(
    flow: Flow,
    splits: Splits,
    deferred: Deferred,
    sizes: AxisSizes,
    gathered_in_loops: Collection[Value] = (),
) -> Layout:
    """Placements from splits. `gathered_in_loops` are weights that enter a loop as stored."""
    layout = Layout(sizes, flow.rules, {}, {})
    placements_of = functools.cache(Rule.placements)
    for node in flow.nodes:
        operands, results = placements_of(node.rule, splits[node])
        if groups := deferred.get(node):
            operands = tuple(
                _also_partial(placement, [axis for axis, group in groups.items() if i in group])
                for i, placement in enumerate(operands)
            )
            results = tuple(_also_partial(placement, list(groups)) for placement in results)
        if node.rule.runs_once:
            everywhere = [axis for axis, size in sizes.items() if size > 1 and axis != TIME]
            results = tuple(_also_partial(placement, everywhere) for placement in results)
        layout.needed.update(zip(node.uses, operands, strict=True))
        layout.made.update(zip(node.outputs, results, strict=True))
    _move_invariants_once(flow, layout, gathered_in_loops)
    return layout


def _move_invariants_once(flow: Flow, layout: Layout, exempt: Collection[Value]) -> None:
    """What a loop's body would move in each iteration is moved before the loop instead."""
    for node in reversed(flow.nodes):
        if node.kind is NodeKind.INVARIANT and node.outputs[0] not in exempt:
            uses = (use for value in node.outputs for use in flow.consumers.get(value, ()))
            wanted = [Placement(layout.needed[user.uses[index]].dims) for user, index in uses]
            if TIME in layout.of(node.outputs[0]).axes:
                wanted = [placement for placement in wanted if TIME in placement.axes]
            if wanted and layout.needed[node.uses[0]] not in wanted:
                layout.needed[node.uses[0]] = wanted[0]
                layout.made.update(dict.fromkeys(node.outputs, wanted[0]))
