"""Keeps track, for the partitioner, of the arrays that one graph holds with sorted rows."""

from collections.abc import Callable, Hashable

from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.placement import AxisSizes, Placement, group_size
from autoshard.passes.partition.routing import RowSorter
from autoshard.passes.partition.writer import LocalWriter
from autoshard.passes.sharding.layout import Layout, Routing, Sorted

Fetch = Callable[[Value, Placement, Op | None, int], Value]
"""Gives a value with plain rows, placed as one of an operation's operands needs."""


def with_room(value: Value, held: Sorted | None, sizes: AxisSizes) -> Value:
    """An array like `value`, in which one device could receive the rows of all."""
    if held is None or not held.routing.exchanged:
        return value
    shape = list(value.shape)
    shape[held.dim] *= group_size(held.routing.exchanged, sizes)
    return value.like(tuple(shape))


class SortedVersions:
    """Sorts and unsorts values where their uses need it.

    Attributes:
        made: One device's part of each value that is made with sorted rows.
    """

    def __init__(
        self, layout: Layout, writer: Callable[[Origin], LocalWriter], plain: Fetch
    ) -> None:
        self._layout, self._writer, self._plain = layout, writer, plain
        self.made: dict[Value, Value] = {}
        self._groups: dict[Hashable, tuple[Value, bool]] = {}
        self._sorters: dict[tuple[Routing, Value], RowSorter] = {}

    def note_groups(self, value: Value, maker: Op | None) -> None:
        """Groups that the backward pass computes again replace the first, as in the step."""
        if (groups := self._layout.groups.get(value)) is not None:
            is_backward = maker is not None and maker.phase is Phase.BACKWARD
            if groups not in self._groups or is_backward > self._groups[groups][1]:
                self._groups[groups] = value, is_backward

    def _sorter(self, routing: Routing, user: Op) -> RowSorter:
        groups, _ = self._groups[routing.groups]
        if (routing, groups) not in self._sorters:
            local = self._plain(groups, Placement((routing.rows,)), user, 0)
            out, sizes = self._writer(user.origin), self._layout.sizes
            self._sorters[routing, groups] = RowSorter(out, routing, local, sizes)
        return self._sorters[routing, groups]

    def unsorted(self, value: Value, user: Op) -> Value:
        routing, dim, _ = self._layout.made_sorted[value]
        return self._sorter(routing, user).unsort(self._writer(user.origin), self.made[value], dim)

    def fetch(self, value: Value, goal: Placement, held: Sorted, user: Op, index: int) -> Value:
        routing, dim, reduction = held
        out, made = self._writer(user.origin), self._layout.made_sorted.get(value)
        if made == Sorted(routing, dim) and goal == self._layout.of(value):
            local = self.made[value]
        else:
            local = self._sorter(routing, user).sort(
                out, self._plain(value, goal, user, index), dim
            )
        if reduction:
            local = self._sorter(routing, user).without_spare_rows(out, local, dim, reduction)
        return local

    def multiply(self, routed: Op, local: Op) -> Value:
        """The result of a routed product, given as `local` on one device's operands."""
        sorter = self._sorter(self._layout.needed_sorted[routed, 0].routing, routed)
        return sorter.multiply(self._writer(routed.origin), local)

    def as_held(self, op: Op) -> Op:
        """The whole operation that the devices run between them, spare rows included."""
        layout, sizes = self._layout, self._layout.sizes
        if not layout.made_sorted and not layout.needed_sorted:
            return op
        inputs = tuple(
            with_room(value, layout.needed_sorted.get((op, index)), sizes)
            for index, value in enumerate(op.inputs)
        )
        outputs = tuple(with_room(v, layout.made_sorted.get(v), sizes) for v in op.outputs)
        if (inputs, outputs) == (op.inputs, op.outputs):
            return op
        grown = op.rewired(inputs, outputs)
        layout.rules[grown] = layout.rules[op]
        return grown
