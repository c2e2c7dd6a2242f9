"""Finds where examples affect each other through the weights, and whether that can be exact.

A coupling is a value of the whole batch that depends on weights and feeds per-example work. Each
round of couplings costs one more pass over the micro-batches, and two passes are the most.
"""

import functools
from collections.abc import Collection, Sequence

from autoshard.errors import CouplingError
from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.time_axis import TIME
from autoshard.passes.defer_sums import without_axis
from autoshard.passes.flow import Flow, Kind, Node
from autoshard.passes.layout import Layout
from autoshard.passes.propagate import Splits
from autoshard.passes.routes import find_route


class Couplings:
    """The couplings of one layout.

    Attributes:
        rounds: How many couplings lie in a row before some per-example work.
    """

    def __init__(
        self,
        flow: Flow,
        layout: Layout,
        weights: Collection[Value],
        leaves: Sequence[Leaf],
        local: bool,
    ) -> None:
        self._flow, self._layout, self._leaves, self._local = flow, layout, leaves, local
        self._route = functools.cache(functools.partial(find_route, sizes=layout.sizes))
        self._learned = set(weights)
        self._from_batch: set[Value] = set()
        self._round: dict[Node, int] = {}
        self._crossings: list[tuple[Node, Value]] = []
        self._per_example = {node for node in flow.nodes if self._spans_time(node)}
        updated: set[Value] = set()
        for node in flow.nodes:
            if node.kind is not Kind.INPUT:
                self._visit(node, updated)
        self.rounds = max((self._round[node] for node in self._per_example), default=0)

    def _spans_time(self, node: Node) -> bool:
        placements = [
            *map(self._layout.of, node.results),
            *(self._layout.needed[use] for use in node.uses),
        ]
        return any(TIME in placement.axes or TIME in placement.partial for placement in placements)

    def _crossing(self, node: Node, index: int) -> str | None:
        """The collective over time that an operand needs, if any."""
        value = node.operands[index]
        made, needed = self._layout.of(value), self._layout.needed[node.uses[index]]
        if made == needed or not (TIME in made.axes or TIME in made.partial):
            return None
        hops = self._route(value.shape, made, needed).hops
        moves = (hop.move for hop in hops if TIME in hop.params["axes"])
        return next((move for move in moves if move in (Move.ALL_REDUCE, Move.ALL_GATHER)), None)

    def _visit(self, node: Node, gradients: set[Value]) -> None:
        phase, depth = node.op.origin.phase if node.op else Phase.OUTSIDE, 0
        for index, value in enumerate(node.operands):
            move = self._crossing(node, index)
            is_local = (
                self._local
                and move == Move.ALL_REDUCE
                and not (value in gradients and phase is Phase.OUTSIDE)
            )
            is_inside = node.in_region or (
                node.kind is not Kind.OP
                and isinstance(node.uses[index][0], Graph)
                and node.op is not None
            )
            if move and is_inside and not is_local:
                raise self.error(
                    node, value, "inside a loop or branch, which cannot be split in two passes"
                )
            is_coupling = move is not None and value in self._learned and not is_local
            if is_coupling:
                self._crossings.append((node, value))
            depth = max(
                depth, self._round.get(self._flow.producers.get(value, node), 0) + is_coupling
            )
        self._round[node] = depth
        for known in (self._learned, self._from_batch, gradients):
            if not known.isdisjoint(node.operands):
                known.update(node.results)
        if node in self._per_example:
            self._from_batch.update(node.results)
        if phase is Phase.BACKWARD:
            gradients.update(node.results)

    def _ancestors(self, nodes: Collection[Node]) -> set[Node]:
        found, pending = set(nodes), list(nodes)
        while pending:
            node = pending.pop()
            for value in node.operands if node.kind is not Kind.INPUT else ():
                if (
                    producer := self._flow.producers.get(value)
                ) is not None and producer not in found:
                    found.add(producer)
                    pending.append(producer)
        return found

    @functools.cached_property
    def _couplings(self) -> list[tuple[Node, Value]]:
        serving = self._ancestors(self._per_example)
        return [(node, value) for node, value in self._crossings if node in serving]

    def whole_between_rounds(self, splits: Splits) -> Splits:
        """Runs what lies between couplings on the whole batch, as the head of a contrastive loss.

        That is refused if weight matrices lie there, since it would undo micro-batching.
        """
        before = self._ancestors([self._flow.producers[value] for _, value in self._couplings])
        between = [node for node in before & self._per_example if self._round[node]]
        splits = dict(splits)
        for node in between:
            splits[node] = without_axis(splits[node], TIME)
            has_weights = any(
                v in self._learned and v not in self._from_batch for v in node.operands
            )
            is_layer = has_weights and node.op is not None and node.op.name in PRODUCTS
            if is_layer or not node.rule.fits(splits[node], self._layout.sizes):
                raise self.too_many_rounds()
        return splits

    def too_many_rounds(self) -> CouplingError:
        return self.error(
            *self._couplings[0], "and more such values follow, so two passes cannot be exact"
        )

    def error(self, node: Node, value: Value, obstacle: str) -> CouplingError:
        is_sum = TIME in self._layout.of(value).partial
        op = self._flow.producers[value].op if is_sum else node.op
        origin = op.origin if op else Origin()
        remedy = (
            "Pass coupling='local' to use each micro-batch's own statistics, which changes results"
            if is_sum and not self._local
            else "Make it work row by row (see local_map), or do without micro-batches"
        )
        return CouplingError(
            f"{origin.source}: {op.name if op else 'the step'}{self._in_module(origin.module)} "
            f"needs the whole batch, {obstacle}. {remedy}."
        )

    def _in_module(self, module: str) -> str:
        for leaf in self._leaves if module else ():
            for depth, cls in leaf.owners:
                if ".".join(leaf.path[leaf.model_depth : depth]) == module:
                    return f" in {cls.__name__} {module!r}"
        return f" in {module!r}" if module else ""
