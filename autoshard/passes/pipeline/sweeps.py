"""Gives each operation with a chunk its kind of task.

A micro-batch sweeps through the chunks forwards and then backwards. Some steps need more sweeps:
a gradient penalty, or a second run of the model on updated weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Phase
from autoshard.passes.microbatch.timeline import Timeline
from autoshard.passes.pipeline.schedules import BACKWARD, WEIGHT_GRADIENTS, sweep_kind

Work = tuple[str, int]
"""A kind of task, and a chunk."""


@dataclass
class Sweeps:
    """The tasks of the operations and of the sinks.

    Attributes:
        first_pass: The kinds of task that end before couplings are finished.
        turn: The first operation that needs a third sweep.
    """

    work: dict[Op, Work]
    count: int
    first_pass: list[str]
    turn: Op | None

    def put_off_weight_gradients(self, timeline: Timeline) -> None:
        """No other chunk waits for them."""
        awaited: set[Value] = set()
        chunk_of = {value: chunk for op, (_, chunk) in self.work.items() for value in op.outputs}
        sinks = set(timeline.sinks)
        for op, (kind, chunk) in reversed(self.work.items()):
            if kind != BACKWARD or op in sinks:
                continue
            operands = [value for value in op.inputs if value in chunk_of]
            if awaited.isdisjoint(op.outputs):
                self.work[op] = WEIGHT_GRADIENTS, chunk
                operands = [value for value in operands if chunk_of[value] != chunk]
            awaited.update(operands)
        for sink in timeline.sinks:
            self.work[sink] = self.work.get(timeline.source_of(sink), self.work[sink])


def find_sweeps(timeline: Timeline, chunks: Mapping[Op, int], last: int) -> Sweeps:
    """Each operation runs in the first sweep that has its operands.

    A sink goes beside its operand; a floating operand is computed in the `last` chunk.
    """
    sinks = {sink: chunks.get(timeline.source_of(sink), last) for sink in timeline.sinks}
    chunks = {**chunks, **sinks}
    sweeps: dict[Op, int] = {}

    def assign(op: Op, earliest: int) -> None:
        sweep = max(earliest, int(op.origin.phase is Phase.BACKWARD and op not in sinks))
        sources = [
            source
            for value in op.inputs
            if (source := timeline.producers.get(value)) in sweeps and source not in sinks
        ]
        sweep = max([sweep, *(sweeps[source] for source in sources)])
        direction = -1 if sweep % 2 else 1
        sweeps[op] = sweep + any(
            sweeps[source] == sweep and direction * (chunks[source] - chunks[op]) > 0
            for source in sources
        )

    ops = [op for op in timeline.graph.ops if op in chunks]
    for op in ops:
        if timeline.late.isdisjoint(op.inputs):
            assign(op, 0)
    second_pass = 1 + max((sweeps[sink] for sink in timeline.couplings), default=0)
    for op in ops:
        if op not in sweeps:
            assign(op, second_pass)
    return Sweeps(
        {op: (sweep_kind(sweeps[op]), chunks[op]) for op in ops},
        max(1, *sweeps.values()) + 1,
        [sweep_kind(sweep) for sweep in range(second_pass)],
        next((op for op in ops if sweeps[op] > 1), None),
    )
