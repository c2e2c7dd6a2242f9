"""Finds where examples affect each other through the weights, and whether that can be exact.

A coupling is a value of the whole batch that depends on weights and feeds per-example work. Each
coupling in a chain costs one more pass over the micro-batches, and two passes are the most.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from autoshard.errors import CouplingError
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Use, Value
from autoshard.ir.origin import Origin, Phase
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.dependence import ancestors, descendants
from autoshard.passes.analysis.flow import Node
from autoshard.passes.analysis.lineage import is_product
from autoshard.passes.compilation import Compilation
from autoshard.passes.microbatch.gradients import batch_gradients
from autoshard.passes.microbatch.recomputed import is_recomputation
from autoshard.passes.partition.routes import find_route
from autoshard.passes.sharding.defer_sums import without_axis
from autoshard.passes.sharding.layout import Layout
from autoshard.passes.sharding.propagation import Splits
from autoshard.rules.manual import EDGES

_CAN_SPLIT = ("scan", "cond", "optimization_barrier")


@dataclass(frozen=True)
class HiddenCouplings:
    """What must run once but lies inside per-example work, so that the step needs a rewrite.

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
    return op in ops or not ops.isdisjoint(op.inner_ops())


class Couplings:
    """The couplings of one layout.

    Attributes:
        layout: As given.
        depth: How many couplings lie in a row before some per-example work.
        hidden: What must be brought into the open first, if anything.
    """

    def __init__(self, step: Compilation, layout: Layout) -> None:
        flow = self._flow = step.flow
        self.layout, self._leaves = layout, step.inputs.leaves
        self._local = step.request.has_local_statistics
        self._route = functools.cache(functools.partial(find_route, sizes=layout.sizes))
        self._per_example = {node for node in flow.body if self._spans_time(node)}
        self._gradients = batch_gradients(
            step, step.graph, flow.body, self._per_example, layout.made
        )
        self._learned = step.lineage.reached_from(step.graph.inputs[i] for i in step.inputs.model)
        self._from_batch = descendants(flow.body, (v for n in self._per_example for v in n.outputs))
        self._depths: dict[Node, int] = {}
        self._crossings: list[tuple[Node, Value]] = []
        self._enclosed: dict[Use, Callable[[str], CouplingError]] = {}
        self._recomputed: set[tuple[Op, int]] = set()
        for node in flow.body:
            self._depths[node] = max(
                (self._visit(node, i) for i in range(len(node.inputs))), default=0
            )
        self.depth = max((self._depths[node] for node in self._per_example), default=0)
        self.hidden = self._find_hidden()

    def _find_hidden(self) -> HiddenCouplings | None:
        loops = {node.op for node in self._flow.nodes if node.op and node.op.regions}
        if not (loops or self._recomputed or self._crossings):
            return None
        split = [n for n in self._per_example if any(TIME in p.axes for p in self.layout.at(n))]
        timed, on_rows = ({n.op for n in nodes if n.op} for nodes in (self._per_example, split))
        timed.update([op for op in loops if _holds_any(op, timed)])
        on_rows.update([op for op in loops if _holds_any(op, on_rows)])
        serving = ancestors(self._flow.body, split)
        effects = {op for op in loops & timed if op.effectful}
        may_split = {op for op in on_rows if op.name in _CAN_SPLIT and not op.attributes.may_wait}
        waiting = {
            node.uses[0]
            for node in self._flow.nodes
            if node.op in may_split and node.outputs and node.uses[0][0] is node.op
            if self._depths[node] and node not in serving
        }
        if not (self._enclosed or self._recomputed or effects or waiting):
            return None
        served = {node.op for node in serving if node.op}
        return HiddenCouplings(self._enclosed, self._recomputed, waiting, effects, on_rows, served)

    def _spans_time(self, node: Node) -> bool:
        return any(TIME in lies.axes or TIME in lies.partial for lies in self.layout.at(node))

    def _crossing(self, node: Node, index: int) -> str | None:
        """The collective over time that an operand needs, if any."""
        value = node.inputs[index]
        made, needed = self.layout.of(value), self.layout.needed[node.uses[index]]
        if made == needed or not (TIME in made.axes or TIME in made.partial):
            return None
        hops = self._route(value.shape, made, needed).hops
        moves = (hop.move for hop in hops if TIME in hop.params["axes"])
        return next((move for move in moves if move in (Move.ALL_REDUCE, Move.ALL_GATHER)), None)

    def _visit(self, node: Node, index: int) -> int:
        """Notes what an operand needs over time, and gives the number of couplings behind it."""
        value, (user, _) = node.inputs[index], node.uses[index]
        maker = self._flow.producers.get(value, node)
        depth = self._depths.get(maker, 0)
        if (move := self._crossing(node, index)) is None:
            return depth
        # What a loop carries round comes from a later node, and is no finished gradient.
        is_gradient = value in self._gradients.values and maker in self._depths
        is_for_update = is_gradient and node.phase is Phase.OUTSIDE
        is_local = self._local and move == Move.ALL_REDUCE and not is_for_update
        is_inside = node.in_region or (node.op is not None and isinstance(user, Graph))
        if is_inside and not is_local:
            self._enclosed[node.uses[index]] = functools.partial(self.error, node, value)
        elif not is_inside and not (is_local and value in self._learned):
            self._note_if_recomputed(node, index)
        if is_local or value not in self._learned:
            return depth
        self._crossings.append((node, value))
        return depth + 1

    def _note_if_recomputed(self, node: Node, index: int) -> None:
        (user, operand), maker = node.uses[index], self._flow.producers[node.inputs[index]].op
        if isinstance(user, Op) and maker is not None and is_recomputation(maker):
            self._recomputed.add((user, operand))

    def _is_layer(self, node: Node) -> bool:
        return is_product(node) and any(
            v in self._gradients.updated or (v in self._learned and v not in self._from_batch)
            for v in node.inputs
        )

    @functools.cached_property
    def _couplings(self) -> list[tuple[Node, Value]]:
        serving = ancestors(self._flow.body, self._per_example)
        return [(node, value) for node, value in self._crossings if node in serving]

    def whole_between_couplings(self, splits: Splits) -> Splits:
        """Runs what lies between couplings on the whole batch, as the head of a contrastive loss.

        That is refused if weight matrices lie there, since it would undo micro-batching.
        """
        before = ancestors(
            self._flow.body, [self._flow.producers[value] for _, value in self._couplings]
        )
        between = [node for node in before & self._per_example if self._depths[node]]
        splits = dict(splits)
        for node in between:
            splits[node] = without_axis(splits[node], TIME)
            if self._is_layer(node) or not node.rule.fits(splits[node], self.layout.sizes):
                raise self.too_deep()
        return splits

    def whole_metrics(self, splits: Splits, is_staged: bool) -> Splits | None:
        """Runs what follows the couplings on the whole batch, if that is only a metric.

        This saves the second pass. A loop does without it if the whole arrays would outweigh one
        micro-batch's; a pipeline would have to keep every micro-batch's anyway.
        """
        after = {node for node in self._per_example if self._depths[node]}
        whole = {node: without_axis(splits[node], TIME) for node in after}
        for node in after:
            is_metric = not (node.in_region or self._is_layer(node) or node.phase is Phase.BACKWARD)
            if not (is_metric and node.rule.fits(whole[node], self.layout.sizes)):
                return None
        largest = max((v.size for node in after for v in node.inputs), default=0)
        made = sum(v.size for node in self._per_example - after for v in node.outputs)
        return splits | whole if is_staged or largest * self.layout.sizes[TIME] <= made else None

    def too_deep(self) -> CouplingError:
        obstacle = "and more such values follow, so two passes cannot be exact"
        return self.error(*self._couplings[0], obstacle)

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
