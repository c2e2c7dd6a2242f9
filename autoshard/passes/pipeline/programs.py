"""Cuts the per-device graph into the programs that the stages run."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoshard.ir.flops import VIEWS
from autoshard.ir.graph import Graph, Op, Value, in_running_order
from autoshard.passes.microbatch.accumulators import Accumulator
from autoshard.passes.microbatch.timeline import Timeline
from autoshard.passes.pipeline.stacks import cuts_off_a_chunk
from autoshard.passes.pipeline.sweeps import Work
from autoshard.passes.pipeline.waves import count_waves

# The parts of a step, in order. Without a coupling, the two passes overlap.
SHARE, START, FIRST_PASS, BETWEEN, SECOND_PASS, FINISH = range(6)


@dataclass(eq=False)
class StageProgram:
    """Per-device code for one stage.

    Attributes:
        wave: How many waves of the same part follow it.
        work: The task that it is, if it runs for each micro-batch.
        exports: What other programs take from it.
        results: The step's outputs that it makes, by position.
        accumulators: For each input that it adds to, the export that replaces it.
        sources: The program that makes each input; the others are the step's own inputs.
        graph: Returns `exports`, and then `results`.
    """

    stage: int
    part: int
    wave: int = 0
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


class _Splitter:
    def __init__(
        self, timeline: Timeline, ops: Sequence[Op], homes: Mapping[Value, int], stages: int
    ) -> None:
        self._timeline, self._homes, self._stages = timeline, homes, stages
        self._order = {op: position for position, op in enumerate(ops)}
        self._producers = {value: op for op in ops for value in op.outputs}
        self._programs: dict[Any, StageProgram] = {}
        self._pinned: dict[Op, StageProgram] = {}

    def program(
        self, stage: int, part: int, wave: int = 0, work: Work | None = None
    ) -> StageProgram:
        key = stage, part, wave, work
        return self._programs.setdefault(key, StageProgram(*key))

    def task(self, work: Work, first_pass: Collection[str]) -> StageProgram:
        part = FIRST_PASS if work[0] in first_pass else SECOND_PASS
        return self.program(work[1] % self._stages, part, 0, work)

    def pin(self, op: Op, program: StageProgram) -> None:
        self._pinned[op] = program
        program.ops.append(op)

    def _source(self, op: Op, program: StageProgram) -> StageProgram:
        """Where `program` gets the results of `op`: perhaps from a copy of its own."""
        if op in self._pinned:
            return self._pinned[op]
        if (
            cuts_off_a_chunk(op)
            and (home := self._homes.get(op.inputs[0], program.stage)) != program.stage
        ):
            return self.program(home, SHARE)
        if program.work is None or op in self._timeline.repeated or op.name in VIEWS:
            return program
        is_late = not self._timeline.late.isdisjoint(op.outputs)
        return self.program(program.stage, BETWEEN if is_late else START)

    def close(self, program: StageProgram) -> None:
        """Copies in the floating operations that it needs, and asks others for the rest."""
        ops = dict.fromkeys(program.ops)
        pending = [
            *program.exports,
            *program.results.values(),
            *(v for op in ops for v in op.inputs),
        ]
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
        return sorted(found, key=lambda program: (program.part, -program.wave, program.stage))


def _pack_scalars(programs: Sequence[StageProgram]) -> None:
    """A global norm has a scalar for each leaf, and sending each alone would swamp the host."""
    for program in programs:
        by_dtype = defaultdict(list)
        for value in program.exports if program.part in (BETWEEN, FINISH) else ():
            if not value.shape and isinstance(value.dtype, np.dtype):
                by_dtype[value.dtype].append(value)
        for dtype, scalars in by_dtype.items():
            packed = Value((len(scalars),), dtype)
            program.ops.append(Op("pack", tuple(scalars), (packed,), run=lambda *xs: jnp.stack(xs)))
            program.exports = {v: None for v in (*program.exports, packed) if v not in scalars}
            for user in programs:
                taken = {value for value in scalars if user.sources.get(value) is program}
                if taken:
                    outputs = tuple(v if v in taken else Value((), dtype) for v in scalars)
                    user.ops.insert(0, Op("unpack", (packed,), outputs, run=jnp.unstack))
                    user.sources = {v: s for v, s in user.sources.items() if v not in taken} | {
                        packed: program
                    }


def _write_graph(program: StageProgram) -> None:
    outputs = (*program.exports, *program.results.values())
    made = {value for op in program.ops for value in op.outputs}
    used = (*(value for op in program.ops for value in op.inputs), *outputs)
    inputs = dict.fromkeys(value for value in used if value.literal is None and value not in made)
    program.graph = in_running_order(Graph(tuple(inputs), tuple(program.ops), outputs))


def early_effects(timeline: Timeline) -> list[Op]:
    """The effects that the micro-batches wait for from the start. One program has them all."""
    return [
        op
        for op in timeline.graph.ops
        if op.effectful and op in timeline.serving and timeline.late.isdisjoint(op.inputs)
    ]


def split_programs(
    timeline: Timeline,
    ops: Sequence[Op],
    work: Mapping[Op, Work],
    accumulators: Mapping[Accumulator, Work],
    first_pass: Collection[str],
    late_stages: Mapping[Op, int],
    homes: Mapping[Value, int],
    output_stages: Sequence[int | None],
    stages: int,
) -> list[StageProgram]:
    """The programs, those that run once in their order of execution.

    Args:
        ops: The graph's operations, with accumulators in place of its sinks.
        first_pass: The kinds of task that couplings wait for.
        homes: The stage of each input that has one.
        output_stages: Where each output is wanted, or None if it is not.
    """
    splitter = _Splitter(timeline, ops, homes, stages)
    for op in early_effects(timeline):
        splitter.pin(op, splitter.program(0, START, wave=1))
    for op, task in work.items():
        splitter.pin(op, splitter.task(task, first_pass))
    for each, task in accumulators.items():
        program = splitter.task(task, first_pass)
        splitter.pin(each.start, splitter.program(program.stage, START))
        splitter.pin(each.add, program)
        program.accumulators[each.start.outputs[0]] = each.add.outputs[0]
        program.exports[each.add.outputs[0]] = None
    for program in splitter.programs(FIRST_PASS, SECOND_PASS):
        splitter.close(program)
    awaited = [(value, p.stage) for p in splitter.programs(BETWEEN) for value in p.exports]
    may_couple = {op for op in late_stages if not op.effectful or op in timeline.serving}
    between = count_waves(ops, {op: late_stages[op] for op in may_couple}, awaited)
    outputs = {
        i: (timeline.graph.outputs[i], stage)
        for i, stage in enumerate(output_stages)
        if stage is not None
    }
    rest = {op: stage for op, stage in late_stages.items() if op not in between}
    for part, waves in ((BETWEEN, between), (FINISH, count_waves(ops, rest, outputs.values()))):
        for op, wave in waves.items():
            splitter.pin(op, splitter.program(late_stages[op], part, wave))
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
