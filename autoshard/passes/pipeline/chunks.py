"""Gives each operation that runs for every micro-batch its chunk and its kind of task.

Forward operations go by position. A backward operation goes with the forward values and weights
that it reads. Cheap operations on the batch alone, like masks, get no chunk: they float, and each
task that needs one recomputes it.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autoshard.errors import CouplingError
from autoshard.ir.collectives import COLLECTIVES
from autoshard.ir.flops import PRODUCTS, VIEWS, flops
from autoshard.ir.graph import Op, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.timeline import Timeline, is_sink
from autoshard.passes.pipeline.cuts import Forward
from autoshard.passes.pipeline.schedules import BACKWARD, FORWARD, WEIGHT_GRADIENTS
from autoshard.passes.pipeline.stacks import PIECE

Work = tuple[str, int]
"""A kind of task, and a chunk."""

_ALWAYS_CHEAP_BYTES = 16 * 1024


class Chunks:
    """Assigns in two steps, since the cuts are chosen from `forward`.

    Attributes:
        weights_read: For values that follow from inputs without per-example work, the weights.
        work: The assignment. Floating operations are absent.
        users: For each weight, and each forward value, the chunks whose forward pass has it.
    """

    def __init__(
        self, timeline: Timeline, weights: Mapping[Value, Leaf], trained: Collection[Value]
    ) -> None:
        self._timeline, self._graph = timeline, timeline.graph
        self.weights_read: dict[Value, tuple[Value, ...]] = {value: (value,) for value in weights}
        self.weight_of: dict[Value, Value] = {value: value for value in weights}
        self.work: dict[Op, Work] = {}
        self.users: dict[Value, set[int]] = defaultdict(set)
        self._from_batch: dict[Value, int] = {}  # The bytes that it takes to recompute each.
        self._pinned = self._find_pinned()
        self._made = {value for op in self._pinned for value in op.outputs}
        ops = [op for op in self._pinned if op.origin.phase is not Phase.BACKWARD]
        reads = [[weights[self.weight_of[w]] for w in self._weights_of(op)] for op in ops]
        self.forward = Forward(ops, reads, self._costs(ops, trained))

    def _weights_of(self, op: Op) -> list[Value]:
        return list(
            dict.fromkeys(w for value in op.inputs for w in self.weights_read.get(value, ()))
        )

    def _find_pinned(self) -> list[Op]:
        timeline, pinned, made = self._timeline, [], set[Value]()
        from_batch = self._from_batch
        for op in self._graph.ops:
            if is_sink(op) or (
                op not in timeline.repeated and not timeline.late.isdisjoint(op.inputs)
            ):
                continue
            is_cheap = made.isdisjoint(op.inputs) and not (
                op.regions or op.name in PRODUCTS or op.name in COLLECTIVES
            )
            if op not in timeline.repeated or (
                is_cheap and op.name in VIEWS and self._weights_of(op)
            ):
                if op.facts == PIECE and op.inputs[0] in self.weight_of:
                    self.weight_of[op.outputs[0]] = op.inputs[0]
                    self.weights_read[op.outputs[0]] = op.outputs
                elif read := self._weights_of(op):
                    self.weights_read |= dict.fromkeys(op.outputs, tuple(read))
                continue
            size = sum(value.nbytes for value in op.outputs)
            needs = max((from_batch.get(value, 0) for value in op.inputs), default=0) or size * (
                op.name == "keep-shard"
            )
            is_light = timeline.learned.isdisjoint(op.inputs) and needs <= max(
                4 * size, _ALWAYS_CHEAP_BYTES
            )
            is_seed = op.origin.phase is Phase.BACKWARD and not self._weights_of(op)
            if is_cheap and (is_light or is_seed):
                from_batch |= dict.fromkeys(op.outputs, needs)
            else:
                pinned.append(op)
                made.update(op.outputs)
        return pinned

    def _costs(self, ops: Sequence[Op], trained: Collection[Value]) -> list[float]:
        """What follows a trained weight costs about twice as much again in the backward pass."""
        moving: set[Value] = set()
        costs = []
        for op in ops:
            if not moving.isdisjoint(op.inputs) or any(
                self.weight_of[w] in trained for w in self._weights_of(op)
            ):
                moving.update(op.outputs)
            costs.append(flops(op) * (3.0 if op.outputs[0] in moving else 1.0))
        return costs

    def assign(
        self, cuts: Sequence[int], gradient_of: Mapping[Op, Value], splits_backward: bool
    ) -> None:
        """Fills in `work`.

        Args:
            gradient_of: For the sinks of gradients, their weight.
            splits_backward: Whether weight gradients are tasks of their own.
        """
        modules = self._assign_forward(cuts)
        self._assign_backward(len(cuts), modules, self._only_serving(gradient_of))
        self._check_directions()
        if splits_backward:
            self._put_off_weight_gradients()

    def _chunk_of(self, value: Value) -> int:
        return self.work[self._timeline.producers[value]][1]

    def _assign_forward(self, cuts: Sequence[int]) -> dict[str, set[int]]:
        modules: dict[str, set[int]] = defaultdict(set)
        rerun: set[Value] = (
            set()
        )  # Of a second run of the model, which goes through the stages anew.
        for position, op in enumerate(self.forward.ops):
            chunk, weights = bisect.bisect_right(cuts, position), self._weights_of(op)
            operands = [value for value in op.inputs if value in self._made]
            earlier = [min(self.users[weight]) for weight in weights if self.users[weight]]
            if (
                all(value in rerun for value in operands)
                and (operands or earlier)
                and len(earlier) == len(weights)
            ):
                in_module = [min(modules[op.origin.module])] if op.origin.module in modules else []
                chunk = max([*earlier, *in_module, *map(self._chunk_of, operands)])
                rerun.update(op.outputs)
            is_after_coupling = not self._timeline.late.isdisjoint(op.inputs)
            self.work[op] = BACKWARD if is_after_coupling else FORWARD, chunk
            if op.origin.module:
                modules[op.origin.module].add(chunk)
            floating = (value for value in op.inputs if self._from_batch.get(value))
            for value in (*operands, *weights, *floating, *op.outputs):
                self.users[value].add(chunk)
        return modules

    def _anchors(self, op: Op) -> list[set[int]]:
        """For each weight and forward value that `op` reads, the chunks that have it."""
        return [self.users[v] for v in (*op.inputs, *self._weights_of(op)) if self.users.get(v)]

    def _only_serving(self, gradient_of: Mapping[Op, Value]) -> dict[Op, Value]:
        """The last steps towards one weight's gradient, which serve nothing else."""
        served: dict[Value, set[Value | None]] = defaultdict(set)
        found = {}
        for op in reversed(self._graph.ops):
            ends = (
                {gradient_of.get(op)}
                if is_sink(op)
                else set().union(*(served[v] for v in op.outputs))
            )
            if (
                len(ends) == 1
                and not self._weights_of(op)
                and (weight := next(iter(ends))) is not None
            ):
                found[op] = weight
            is_anchored = bool(self._anchors(op))
            for value in op.inputs:
                served[value] |= ends if len(ends) == 1 and not is_anchored else {None}
        return found

    def _assign_backward(
        self, last: int, modules: Mapping[str, set[int]], serving: Mapping[Op, Value]
    ) -> None:
        homes: dict[Value, set[int]] = defaultdict(set)
        for part, weight in self.weight_of.items():
            homes[weight] |= self.users[part]
        for op in self._pinned:
            if op in self.work:
                continue
            anchors = self._anchors(op)
            flowing = [
                self._chunk_of(v) for v in op.inputs if v in self._made and not self.users.get(v)
            ]
            anchors += [
                modules.get(op.origin.module, set()),
                homes[serving[op]] if op in serving else set(),
            ]
            limit = min(flowing, default=last)
            chunk = min(max((c for c in anchor if c <= limit), default=limit) for anchor in anchors)
            self.work[op] = BACKWARD, chunk

    def _check_directions(self) -> None:
        """The second pass runs from the last chunk to the first."""
        for op, (_, chunk) in self.work.items():
            for producer in (self._timeline.producers[v] for v in op.inputs if v in self._made):
                if self.work[producer][0] == BACKWARD and self.work[producer][1] < chunk:
                    raise CouplingError(
                        f"{producer.origin.source}: {producer.name} needs a value of the whole "
                        "batch, and later stages need its result, so a pipeline cannot be exact. "
                        "Pass coupling='local' to use each micro-batch's own statistics, which "
                        "changes results."
                    )

    def _put_off_weight_gradients(self) -> None:
        """No other chunk waits for them."""
        awaited: set[Value] = set()
        for op in reversed(self._pinned):
            kind, chunk = self.work[op]
            if kind != BACKWARD:
                continue
            operands = [value for value in op.inputs if value in self._made]
            if awaited.isdisjoint(op.outputs):
                self.work[op] = WEIGHT_GRADIENTS, chunk
                operands = [value for value in operands if self._chunk_of(value) != chunk]
            awaited.update(operands)
