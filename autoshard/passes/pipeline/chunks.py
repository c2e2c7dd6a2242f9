"""Gives each operation that runs for every micro-batch its chunk.

Forward operations go by position. A backward operation goes with the forward values and weights
that it reads. Cheap operations on the batch alone, like masks, get no chunk: they float, and each
task that needs one recomputes it.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from autoshard.ir.collectives import collective_kind
from autoshard.ir.flops import PRODUCTS, VIEWS, flops
from autoshard.ir.graph import Op, Value
from autoshard.ir.leaves import Leaf
from autoshard.ir.origin import Origin, Phase
from autoshard.passes.microbatch.timeline import Timeline, is_sink
from autoshard.passes.pipeline.positions import Weight, line_up
from autoshard.passes.pipeline.stacks import cuts_off_a_chunk

_ALWAYS_CHEAP_BYTES = 16 * 1024


def _is_second_order(origin: Origin | None) -> bool:
    """The backward pass of a backward pass, as in a gradient penalty, runs forwards."""
    while origin is not None:
        scopes = origin.name_stack.stack if origin.name_stack else ()
        if sum(scope.name == "transpose" for scope in scopes) > 1:
            return True
        origin = origin.caller
    return False


def differentiates_a_gradient(ops: Collection[Op]) -> bool:
    """If not, a second transpose is only a custom_vjp that calls `jax.vjp` itself."""
    stacks = (op.origin.derivatives for op in ops if op.origin.phase is Phase.BACKWARD)
    return any(stack[:1] == ["jvp"] and "transpose" in stack for stack in stacks)


class Chunks:
    """Assigns in two steps, since the cuts are chosen from `forward`.

    Attributes:
        weights_read: For values that follow from inputs without per-example work, the weights.
        chunk_of: The assignment. Floating operations are absent.
        users: For each weight, and each forward value, the chunks whose forward pass has it.
    """

    def __init__(
        self, timeline: Timeline, weights: Mapping[Value, Leaf], trained: Collection[Value]
    ) -> None:
        self._timeline, self._graph = timeline, timeline.graph
        self.weights_read: dict[Value, tuple[Value, ...]] = {value: (value,) for value in weights}
        self.weight_of: dict[Value, Value] = {value: value for value in weights}
        self.chunk_of: dict[Op, int] = {}
        self.users: dict[Value, set[int]] = defaultdict(set)
        self._from_batch: dict[Value, int] = {}  # The bytes that it takes to recompute each.
        self._pinned = self._find_pinned()
        self._made = {value for op in self._pinned for value in op.outputs}
        parts = self._describe(weights)
        reads = {op: [parts[weight] for weight in self._weights_of(op)] for op in self._pinned}
        values = {leaf.name: value for value, leaf in weights.items()}
        self.forward, self._positions = line_up(reads, self._costs(trained), values)

    def _describe(self, weights: Mapping[Value, Leaf]) -> dict[Value, Weight]:
        """Numbers the pieces of each stacked leaf in the order of its layers."""
        pieces: dict[str, list[Value]] = defaultdict(list)
        cut = {whole for part, whole in self.weight_of.items() if part is not whole}
        for part, whole in self.weight_of.items():
            if part not in cut:
                pieces[weights[whole].name].append(part)
        numbers = {
            part: number
            for parts in pieces.values()
            for number, part in enumerate(parts, len(parts) > 1)
        }
        return {
            part: Weight(weights[whole], numbers.get(part, 0))
            for part, whole in self.weight_of.items()
        }

    def _weights_of(self, op: Op) -> list[Value]:
        return list(
            dict.fromkeys(w for value in op.inputs for w in self.weights_read.get(value, ()))
        )

    def _find_pinned(self) -> list[Op]:
        timeline, pinned, made = self._timeline, [], set[Value]()
        from_batch, gradients = self._from_batch, set[Value]()
        for op in self._graph.ops:
            if is_sink(op) or (
                op not in timeline.repeated and not timeline.late.isdisjoint(op.inputs)
            ):
                self._note_update(op, gradients)
                continue
            is_cheap = made.isdisjoint(op.inputs) and not (
                op.regions or op.name in PRODUCTS or collective_kind(op)
            )
            if op not in timeline.repeated or (
                is_cheap and op.name in VIEWS and self._weights_of(op)
            ):
                if cuts_off_a_chunk(op) and op.inputs[0] in self.weight_of:
                    self.weight_of[op.outputs[0]] = op.inputs[0]
                    self.weights_read[op.outputs[0]] = op.outputs
                elif read := self._weights_of(op):
                    # A number that sums weights up ties its users to none of them.
                    is_summary = any(value.shape for value in op.inputs)
                    kept = [value for value in op.outputs if value.shape or not is_summary]
                    self.weights_read |= dict.fromkeys(kept, tuple(read))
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

    def _note_update(self, op: Op, gradients: set[Value]) -> None:
        """An updated weight that the model runs on again stands for the old one."""
        if gradients.isdisjoint(op.inputs) and not (
            is_sink(op) and op.origin.phase is Phase.BACKWARD
        ):
            return
        gradients.update(op.outputs)
        if len(read := self._weights_of(op)) == 1:
            self.weights_read |= {value: tuple(read) for value in op.outputs if value.shape}

    def _costs(self, trained: Collection[Value]) -> dict[Op, float]:
        """What follows a trained weight costs about twice as much again in the backward pass."""
        moving: set[Value] = set()
        costs = {}
        for op in self._pinned:
            if op.origin.phase is Phase.FORWARD and (
                not moving.isdisjoint(op.inputs)
                or any(self.weight_of[w] in trained for w in self._weights_of(op))
            ):
                moving.update(op.outputs)
            costs[op] = flops(op) * (1.0 if moving.isdisjoint(op.outputs) else 3.0)
        return costs

    def assign(self, cuts: Sequence[int], gradient_of: Mapping[Op, Value]) -> None:
        """Fills in `chunk_of`. `gradient_of` gives the sinks of gradients their weight."""
        modules = self._assign_forward(cuts)
        self._assign_backward(len(cuts), modules, self._only_serving(gradient_of))

    def first_readers(self) -> dict[Value, int]:
        """The first chunk that needs each value, itself or through floating operations."""
        readers: dict[Value, int] = {}
        for op in reversed(self._graph.ops):
            later = [readers[value] for value in op.outputs if value in readers]
            if (chunk := self.chunk_of.get(op, min(later, default=None))) is not None:
                readers |= {value: min(chunk, readers.get(value, chunk)) for value in op.inputs}
        return readers

    def _made_in(self, value: Value) -> int:
        return self.chunk_of[self._timeline.producers[value]]

    def _assign_forward(self, cuts: Sequence[int]) -> dict[str, set[int]]:
        modules: dict[str, set[int]] = defaultdict(set)
        forward: set[Value] = set()
        for op, position in self._positions.items():
            chunk = self.chunk_of[op] = bisect.bisect_right(cuts, position)
            if op.origin.module:
                modules[op.origin.module].add(chunk)
            forward.update(op.outputs)
            operands = (v for v in op.inputs if v in forward or self._from_batch.get(v))
            for value in (*operands, *self._weights_of(op), *op.outputs):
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
        second_order: set[Value] = set()
        has_second_order = differentiates_a_gradient(self._pinned)
        for op in self._pinned:
            if op in self.chunk_of:
                continue
            flowing = [v for v in op.inputs if v in self._made and not self.users.get(v)]
            anchors = [*self._anchors(op), modules.get(op.origin.module, set())]
            if op.origin.phase is not Phase.BACKWARD:  # It works on per-example gradients.
                chunk = self._made_in(max(flowing, key=lambda v: (v.nbytes, -self._made_in(v))))
            elif has_second_order and _is_second_order(op.origin):
                floor = max((self._made_in(v) for v in flowing if v in second_order), default=0)
                anchors += [{self._made_in(v)} for v in flowing if v not in second_order]
                chunk = max(min((c for c in each if c >= floor), default=floor) for each in anchors)
                second_order.update(op.outputs)
            else:
                limit = min(map(self._made_in, flowing), default=last)
                anchors.append(homes[serving[op]] if op in serving else set())
                chunk = min(max((c for c in each if c <= limit), default=limit) for each in anchors)
            self.chunk_of[op] = chunk
