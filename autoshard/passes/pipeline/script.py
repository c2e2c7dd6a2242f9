"""One global list of runs and transfers for a pipelined step.

The list depends on the plan alone, so that every process can walk the same one: transfers that
are issued in different orders deadlock, or swap their data. A transfer comes right after the run
that makes its values.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from autoshard.ir.graph import Value
from autoshard.passes.pipeline.programs import (
    BETWEEN,
    FINISH,
    FIRST_PASS,
    SECOND_PASS,
    SHARE,
    START,
    StageProgram,
)
from autoshard.passes.pipeline.stages import Staged


@dataclass(eq=False)
class Run:
    """Reads and writes numbered slots. Afterwards, nothing needs the slots in `frees`."""

    program: StageProgram
    microbatch: int
    reads: list[int]
    writes: list[int]
    frees: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Send:
    """Copies `values` to the stage `target`. `sender` is None for the step's own inputs."""

    sender: StageProgram | None
    source: int
    target: int
    values: list[Value]
    reads: list[int]
    writes: list[int]
    frees: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Script:
    """The step's inputs start in the first slots. `outputs` gives the slot of each one made."""

    steps: list[Run | Send]
    slots: int
    outputs: dict[int, int]


def _in_order(staged: Staged) -> Iterator[tuple[StageProgram, int]]:
    def once(*parts: int) -> list[tuple[StageProgram, int]]:
        return [(program, 0) for program in staged.programs if program.part in parts]

    by_work = {program.work: program for program in staged.programs}
    tasks = [(by_work[timed.task[:2]], timed.task.microbatch) for timed in staged.timeline]
    yield from once(SHARE, START)
    if between := once(BETWEEN):
        tasks = [
            *(t for t in tasks if t[0].part == FIRST_PASS),
            *between,
            *(t for t in tasks if t[0].part == SECOND_PASS),
        ]
    yield from tasks
    yield from once(FINISH)


def write_script(staged: Staged) -> Script:
    slots: dict[Hashable, int] = defaultdict(lambda: len(slots))
    homes = dict(zip(staged.inputs, staged.input_stages, strict=True))
    for value, stage in homes.items():
        slots[value, None, stage, 0]
    wanted: dict[StageProgram | None, dict[tuple[int, int], dict[Value, None]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for program in staged.programs:
        for value in program.graph.inputs:
            sender = program.sources.get(value)
            if (source := sender.stage if sender else homes[value]) != program.stage:
                wanted[sender][source, program.stage][value] = None

    def slot(value: Value, maker: StageProgram | None, stage: int, microbatch: int) -> int:
        if maker is not None and maker.work is not None:
            # An accumulator keeps the slot that it started in.
            if (start := starts.get(value)) is None:
                return slots[value, maker, stage, microbatch]
            value, maker = start, maker.sources[start]
        return slots[value, maker, stage, 0]

    def sends(sender: StageProgram | None, microbatch: int) -> Iterator[Send]:
        for (source, target), values in wanted[sender].items():
            reads, writes = (
                [slot(v, sender, stage, microbatch) for v in values] for stage in (source, target)
            )
            yield Send(sender, source, target, list(values), reads, writes)

    starts = {
        after: before
        for program in staged.programs
        for before, after in program.accumulators.items()
    }
    steps: list[Run | Send] = list(sends(None, 0))
    outputs: dict[int, int] = {}
    for program, microbatch in _in_order(staged):
        reads = [
            slot(v, program.sources.get(v), program.stage, microbatch) for v in program.graph.inputs
        ]
        writes = [slot(value, program, program.stage, microbatch) for value in program.exports]
        made = {position: slots["output", position] for position in program.results}
        steps += [
            Run(program, microbatch, reads, [*writes, *made.values()]),
            *sends(program, microbatch),
        ]
        outputs |= made
    last_uses = {number: step for step in steps for number in (*step.reads, *step.writes)}
    for number in last_uses.keys() - outputs.values():
        last_uses[number].frees.append(number)
    return Script(steps, len(slots), outputs)
