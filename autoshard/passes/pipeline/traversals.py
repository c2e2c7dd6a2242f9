"""Gives each operation with a chunk its kind of task.

A micro-batch goes through the chunks forwards and then backwards. Some steps need more traversals:
a gradient penalty, or a second run of the model on updated weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from autoshard.ir.graph import Op, Value
from autoshard.ir.origin import Phase
from autoshard.ir.schedules import BACKWARD, WEIGHT_GRADIENTS, traversal_kind
from autoshard.passes.microbatch.repetition import MicrobatchLoop

Work = tuple[str, int]
"""A kind of task, and a chunk."""


@dataclass
class Traversals:
    """The tasks of the operations and of the accumulations.

    Attributes:
        first_pass: The kinds of task that end before couplings are finished.
        turn: The first operation that needs a third traversal.
    """

    work: dict[Op, Work]
    count: int
    first_pass: list[str]
    turn: Op | None

    def put_off_weight_gradients(self, loop: MicrobatchLoop) -> None:
        """Makes tasks of their own of the backward operations that no other chunk waits for."""
        awaited: set[Value] = set()
        chunk_of = {value: chunk for op, (_, chunk) in self.work.items() for value in op.outputs}
        accumulations = set(loop.accumulations)
        for op, (kind, chunk) in reversed(self.work.items()):
            if kind != BACKWARD or op in accumulations:
                continue
            operands = [value for value in op.inputs if value in chunk_of]
            if awaited.isdisjoint(op.outputs):
                self.work[op] = WEIGHT_GRADIENTS, chunk
                operands = [value for value in operands if chunk_of[value] != chunk]
            awaited.update(operands)
        for accumulation in loop.accumulations:
            self.work[accumulation] = self.work.get(
                loop.source_of(accumulation), self.work[accumulation]
            )


def find_traversals(loop: MicrobatchLoop, chunks: Mapping[Op, int], last: int) -> Traversals:
    """Each operation runs in the first traversal that has its operands.

    An accumulation goes beside its operand; a floating operand is computed in the `last` chunk.
    """
    accumulations = {
        accumulation: chunks.get(loop.source_of(accumulation), last)
        for accumulation in loop.accumulations
    }
    chunks = {**chunks, **accumulations}
    traversals: dict[Op, int] = {}

    def assign(op: Op, earliest: int) -> None:
        traversal = max(earliest, int(op.phase is Phase.BACKWARD and op not in accumulations))
        sources = [
            source
            for value in op.inputs
            if (source := loop.producers.get(value)) in traversals and source not in accumulations
        ]
        traversal = max([traversal, *(traversals[source] for source in sources)])
        direction = -1 if traversal % 2 else 1
        traversals[op] = traversal + any(
            traversals[source] == traversal and direction * (chunks[source] - chunks[op]) > 0
            for source in sources
        )

    ops = [op for op in loop.graph.ops if op in chunks]
    for op in ops:
        if loop.late.isdisjoint(op.inputs):
            assign(op, 0)
    second_pass = 1 + max((traversals[accumulation] for accumulation in loop.couplings), default=0)
    for op in ops:
        if op not in traversals:
            assign(op, second_pass)
    return Traversals(
        {op: (traversal_kind(traversals[op]), chunks[op]) for op in ops},
        max(1, *traversals.values()) + 1,
        [traversal_kind(traversal) for traversal in range(second_pass)],
        next((op for op in ops if traversals[op] > 1), None),
    )
