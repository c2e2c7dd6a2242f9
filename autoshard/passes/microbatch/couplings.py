"""Finds where examples affect each other through the weights, and whether that can be exact.

A coupling is a value of the whole batch that depends on weights and feeds per-example work. Each
round of couplings costs one more pass over the micro-batches, and two passes are the most.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from autoshard.errors import CouplingError
from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.placement import Placement
from autoshard.ir.time_axis import TIME
from autoshard.passes.defer_sums import without_axis
from autoshard.passes.flow import Flow, Kind, Node, Use
from autoshard.passes.layout import Layout
from autoshard.passes.microbatch.recomputed import is_recomputation
from autoshard.passes.propagate import Splits
from autoshard.passes.routes import find_route
from autoshard.rules.manual import EDGES

_CAN_SPLIT = ("scan", "cond", "optimization_barrier")


@dataclass(eq=False)
class HiddenCouplings(Exception):
    """Asks for the step to be rewritten, so that what must run once lies in the open.

    Attributes:
        enclosed: The uses inside control flow that need a value of the whole batch, each with a
            function from an obstacle to the error.
        recomputed: The operands that a remat computes again.
        waiting: The operands that hold up per-example control flow or a barrier until a sum is
            finished, though nothing per-example needs them, as with a running auxiliary loss.
        repeating_effects: The loops and branches that have both effects and per-example work.
        on_rows: The operations that time splits, or that hold one.
        serving: The operations that per-example work waits for.
    """

    enclosed: Mapping[Use, Callable[[str], CouplingError]]
    recomputed: Collection[tuple[Op, int]]
    waiting: Collection[Use]
    repeating_effects: Collection[Op]
    on_rows: set[Op]
    serving: set[Op]


def _holds_any(op: Op, ops: set[Op]) -> bool:
    return op in ops or any(inner in ops for region in op.regions for inner in region.walk())


class Couplings:
    """The couplings of one layout.

    Attributes:
        layout: As given.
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
        self._flow, self.layout, self._leaves, self._local = flow, layout, leaves, local
        self._route = functools.cache(functools.partial(find_route, sizes=layout.sizes))
        self._learned = set(weights)
        self._from_batch: set[Value] = set()
        self._round: dict[Node, int] = {}
        self._crossings: list[tuple[Node, Value]] = []
        self._per_example = {node for node in flow.nodes if self._spans_time(node)}
        self._enclosed: dict[Use, Callable[[str], CouplingError]] = {}
        self._recomputed: set[tuple[Op, int]] = set()
        self._updated: set[Value] = set()
        gradients: set[Value] = set()
        for node in flow.nodes:
            if node.kind is not Kind.INPUT:
                self._visit(node, gradients)
        self._check_nothing_is_hidden()
        self.rounds = max((self._round[node] for node in self._per_example), default=0)

    def _check_nothing_is_hidden(self) -> None:
        loops = {node.op for node in self._flow.nodes if node.op and node.op.regions}
        if not (loops or self._recomputed or self._crossings):
            return
        split = [n for n in self._per_example if any(TIME in p.axes for p in self._lies(n))]
        timed, on_rows = ({n.op for n in nodes if n.op} for nodes in (self._per_example, split))
        timed.update([op for op in loops if _holds_any(op, timed)])
        on_rows.update([op for op in loops if _holds_any(op, on_rows)])
        serving = self._ancestors(split)
        effects = {op for op in loops & timed if op.effectful}
        may_split = {op for op in on_rows if op.name in _CAN_SPLIT and "may_wait" not in op.params}
        waiting = {
            node.uses[0]
            for node in self._flow.nodes
            if node.op in may_split and node.results and node.uses[0][0] is node.op
            if self._round[node] and node not in serving
        }
        if self._enclosed or self._recomputed or effects or waiting:
            served = {node.op for node in serving if node.op}
            raise HiddenCouplings(
                self._enclosed, self._recomputed, waiting, effects, on_rows, served
            )

    def _lies(self, node: Node) -> list[Placement]:
        return [*map(self.layout.of, node.results), *(self.layout.needed[u] for u in node.uses)]

    def _spans_time(self, node: Node) -> bool:
        return any(TIME in lies.axes or TIME in lies.partial for lies in self._lies(node))

    def _crossing(self, node: Node, index: int) -> str | None:
        """The collective over time that an operand needs, if any."""
        value = node.operands[index]
        made, needed = self.layout.of(value), self.layout.needed[node.uses[index]]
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
                self._enclosed[node.uses[index]] = functools.partial(self.error, node, value)
            elif move and not is_inside and not (is_local and value in self._learned):
                self._note_if_recomputed(node, index)
            is_coupling = move is not None and value in self._learned and not is_local
            if is_coupling:
                self._crossings.append((node, value))
            depth = max(
                depth, self._round.get(self._flow.producers.get(value, node), 0) + is_coupling
            )
        self._round[node] = depth
        runs_again = node in self._per_example and not self._updated.isdisjoint(node.operands)
        for known in (self._learned, self._from_batch, *([] if runs_again else [gradients])):
            if not known.isdisjoint(node.operands):
                known.update(node.results)
        if node in self._per_example:
            self._from_batch.update(node.results)
        if phase is Phase.BACKWARD:
            gradients.update(node.results)
        elif node not in self._per_example:
            self._updated.update(gradients.intersection(node.results))

    def _note_if_recomputed(self, node: Node, index: int) -> None:
        (user, operand), maker = node.uses[index], self._flow.producers[node.operands[index]].op
        if isinstance(user, Op) and maker is not None and is_recomputation(maker):
            self._recomputed.add((user, operand))

    def _is_layer(self, node: Node) -> bool:
        has_weights = any(
            v in self._updated or (v in self._learned and v not in self._from_batch)
            for v in node.operands
        )
        return has_weights and node.op is not None and node.op.name in PRODUCTS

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
            if self._is_layer(node) or not node.rule.fits(splits[node], self.layout.sizes):
                raise self.too_many_rounds()
        return splits

    def whole_metrics(self, splits: Splits, is_staged: bool) -> Splits | None:
        """Runs what follows the couplings on the whole batch, if that is only a metric.

        This saves the second pass. A loop does without it if the whole arrays would outweigh one
        micro-batch's; a pipeline would have to keep every micro-batch's anyway.
        """
        after = {node for node in self._per_example if self._round[node]}
        whole = {node: without_axis(splits[node], TIME) for node in after}
        if any(
            node.in_region
            or self._is_layer(node)
            or (node.op is not None and node.op.origin.phase is Phase.BACKWARD)
            or not node.rule.fits(whole[node], self.layout.sizes)
            for node in after
        ):
            return None
        largest = max((math.prod(v.shape) for node in after for v in node.operands), default=0)
        made = sum(math.prod(v.shape) for node in self._per_example - after for v in node.results)
        return splits | whole if is_staged or largest * self.layout.sizes[TIME] <= made else None

    def too_many_rounds(self) -> CouplingError:
        return self.error(
            *self._couplings[0], "and more such values follow, so two passes cannot be exact"
        )

    def error(self, node: Node, value: Value, obstacle: str) -> CouplingError:
        is_sum = TIME in self.layout.of(value).partial
        op = self._flow.producers[value].op if is_sum else node.op
        origin = op.origin if op else Origin()
        remedy = (
            "Pass coupling='local' to use each micro-batch's own statistics, which changes results"
            if is_sum and not self._local
            else "Make it work row by row (see local_map), or do without micro-batches"
        )
        name = "the step" if op is None else "this shard_map" if op.name in EDGES else op.name
        return CouplingError(
            f"{origin.source}: {name}{self._in_module(origin.module)} "
            f"needs the whole batch, {obstacle}. {remedy}."
        )

    def _in_module(self, module: str) -> str:
        for leaf in self._leaves if module else ():
            for depth, cls in leaf.owners:
                if ".".join(leaf.path[leaf.model_depth : depth]) == module:
                    return f" in {cls.__name__} {module!r}"
        return f" in {module!r}" if module else ""
