"""Cuts the per-device graph into the programs that the stages run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jax import lax

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.operations import VIEWS, apply
from autoshard.ir.origin import Origin
from autoshard.ir.rewriting import in_running_order
from autoshard.passes.microbatch.accumulators import Accumulator
from autoshard.passes.microbatch.repetition import MicrobatchLoop
from autoshard.passes.pipeline.stacks import cuts_off_a_chunk
from autoshard.passes.pipeline.traversals import Work
from autoshard.passes.pipeline.updates import count_supersteps

# The parts of a step, in order. Without a coupling, the two passes overlap.
SHARE, START, FIRST_PASS, BETWEEN, SECOND_PASS, FINISH = range(6)


@dataclass(eq=False)
class StageProgram:
    """Per-device code for one stage.

    Attributes:
        superstep: How many supersteps of the same part follow it.
        work: The task that it is, if it runs for each micro-batch.
        exports: What other programs take from it.
        results: The step's outputs that it makes, by position.
        accumulators: For each input that it adds to, the export that replaces it.
        sources: The program that makes each input; the others are the step's own inputs.
        graph: Returns `exports`, and then `results`.
    """

    stage: int
    part: int
    superstep: int = 0
    work: Work | None = None
    ops: list[Op] = field(default_factory=list)
    exports: dict[Value, None] = field(default_factory=dict)
    results: dict[int, Value] = field(default_factory=dict)
    accumulators: dict[Value, Value] = field(default_factory=dict)
    sources: dict[Value, "StageProgram"] = field(default_factory=dict)
    graph: Graph = field(default_factory=lambda: Graph((), (), ()))

    @property
    def name(self) -> str:
        if self.work:
            return f"{self.work[0]} {self.work[1]}"
        names = {SHARE: "share", START: "start", BETWEEN: "couple", FINISH: "update"}
        return f"{names[self.part]} {self.stage}"


@dataclass
class Assignment:
    """Where each part of the per-device graph is to run.

    Attributes:
        ops: The graph's operations, with accumulators in place of its accumulations.
        work: The task of each operation that runs for every micro-batch, like `accumulators`.
        first_pass: The kinds of task that couplings wait for.
        stage_of: Gives a chunk's stage.
        homes: The stage of each input that has one.
        late_stages: The stage of each operation after the micro-batches that does not float.
    """

    ops: Sequence[Op]
    work: Mapping[Op, Work]
    accumulators: Mapping[Accumulator, Work]
    first_pass: Collection[str]
    stage_of: Callable[[int], int]
    homes: dict[Value, int]
    late_stages: Mapping[Op, int] = field(default_factory=dict)


class _Splitter:
    def __init__(self, loop: MicrobatchLoop, assignment: Assignment) -> None:
        self._loop, self._assignment, ops = loop, assignment, assignment.ops
        self._order = {op: position for position, op in enumerate(ops)}
        self._producers = {value: op for op in ops for value in op.outputs}
        self._programs: dict[Hashable, StageProgram] = {}
        self._pinned: dict[Op, StageProgram] = {}

    def program(
        self, stage: int, part: int, superstep: int = 0, work: Work | None = None
    ) -> StageProgram:
        key = stage, part, superstep, work
        return self._programs.setdefault(key, StageProgram(*key))

    def task(self, work: Work) -> StageProgram:
        kind, chunk = work
        part = FIRST_PASS if kind in self._assignment.first_pass else SECOND_PASS
        return self.program(self._assignment.stage_of(chunk), part, 0, work)

    def pin(self, op: Op, program: StageProgram) -> None:
        self._pinned[op] = program
        program.ops.append(op)

    def _source(self, op: Op, program: StageProgram) -> StageProgram:
        """Where `program` gets the results of `op`: perhaps from a copy of its own."""
        if op in self._pinned:
            return self._pinned[op]
        home = self._assignment.homes.get(op.inputs[0]) if cuts_off_a_chunk(op) else None
        if home is not None and home != program.stage:
            return self.program(home, SHARE)
        if program.work is None or op in self._loop.repeated or op.name in VIEWS:
            return program
        is_late = not self._loop.late.isdisjoint(op.outputs)
        return self.program(program.stage, BETWEEN if is_late else START)

    def close(self, program: StageProgram) -> None:
        """Copies in the floating operations that it needs, and asks others for the rest."""
        ops = dict.fromkeys(program.ops)
        pending = [*program.exports, *program.results.values()]
        pending += (value for op in ops for value in op.inputs)
        while pending:
            value = pending.pop()
            if (op := self._producers.get(value)) is None or op in ops:
                continue
            if (source := self._source(op, program)) is program:
                ops[op] = None
                pending += op.inputs
            else:
                program.sources[value] = source
                source.exports[value] = None
        program.ops = sorted(ops, key=self._order.__getitem__)

    def programs(self, *parts: int) -> list[StageProgram]:
        found = [program for program in self._programs.values() if program.part in parts]
        return sorted(found, key=lambda program: (program.part, -program.superstep, program.stage))


def _pack_scalars(programs: Sequence[StageProgram]) -> None:
    """Stacks the scalars that a program exports. A global norm's, sent alone, swamp the host."""
    for program in programs:
        by_dtype = defaultdict(list)
        for value in program.exports if program.part in (BETWEEN, FINISH) else ():
            if not value.shape and isinstance(value.dtype, np.dtype):
                by_dtype[value.dtype].append(value)
        for dtype, scalars in by_dtype.items():
            packed = Value((len(scalars),), dtype)
            program.ops.append(apply(lax.stack_p, scalars, packed, Origin(), axis=0))
            program.exports = {v: None for v in (*program.exports, packed) if v not in scalars}
            for user in programs:
                taken = {value for value in scalars if user.sources.get(value) is program}
                if taken:
                    outputs = tuple(v if v in taken else Value((), dtype) for v in scalars)
                    unstack = Op(
                        "unstack", (packed,), outputs, {"axis": 0}, primitive=lax.unstack_p
                    )
                    user.ops.insert(0, unstack)
                    user.sources = {v: s for v, s in user.sources.items() if v not in taken}
                    user.sources[packed] = program


def _write_graph(program: StageProgram) -> None:
    outputs = (*program.exports, *program.results.values())
    made = {value for op in program.ops for value in op.outputs}
    used = (*(value for op in program.ops for value in op.inputs), *outputs)
    inputs = dict.fromkeys(value for value in used if value.literal is None and value not in made)
    program.graph = in_running_order(Graph(tuple(inputs), tuple(program.ops), outputs))


def early_effects(loop: MicrobatchLoop) -> list[Op]:
    """The effects that the micro-batches wait for from the start. One program has them all."""
    return [
        op
        for op in loop.graph.ops
        if op.effectful and op in loop.serving and loop.late.isdisjoint(op.inputs)
    ]


def split_programs(
    loop: MicrobatchLoop, assignment: Assignment, wanted: Mapping[int, int]
) -> list[StageProgram]:
    """The programs, those that run once in order. `wanted` has the stage of each output to make."""
    splitter = _Splitter(loop, assignment)
    ops, late_stages = assignment.ops, assignment.late_stages
    for op in early_effects(loop):
        splitter.pin(op, splitter.program(0, START, superstep=1))
    for op, task in assignment.work.items():
        splitter.pin(op, splitter.task(task))
    for each, task in assignment.accumulators.items():
        program = splitter.task(task)
        splitter.pin(each.start, splitter.program(program.stage, START))
        splitter.pin(each.add, program)
        program.accumulators[each.start.outputs[0]] = each.add.outputs[0]
        program.exports[each.add.outputs[0]] = None
    for program in splitter.programs(FIRST_PASS, SECOND_PASS):
        splitter.close(program)
    awaited = [(value, p.stage) for p in splitter.programs(BETWEEN) for value in p.exports]
    may_couple = {op for op in late_stages if not op.effectful or op in loop.serving}
    between = count_supersteps(ops, {op: late_stages[op] for op in may_couple}, awaited)
    outputs = {i: (loop.graph.outputs[i], stage) for i, stage in wanted.items()}
    rest = {op: stage for op, stage in late_stages.items() if op not in between}
    for part, supersteps in (
        (BETWEEN, between),
        (FINISH, count_supersteps(ops, rest, outputs.values())),
    ):
        for op, superstep in supersteps.items():
            splitter.pin(op, splitter.program(late_stages[op], part, superstep))
    for position, (value, stage) in outputs.items():
        splitter.program(stage, FINISH).results[position] = value
    # Later programs first, since they add to what the earlier ones must give.
    for part in (FINISH, BETWEEN, START, SHARE):
        for program in reversed(splitter.programs(part)):
            splitter.close(program)
    programs = splitter.programs(*range(FINISH + 1))
    _pack_scalars(programs)
    for program in programs:
        _write_graph(program)
    return programs
