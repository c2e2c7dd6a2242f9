"""A pipeline's cost: its schedule simulated in seconds, and what each stage holds meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from autoshard.cost.kernels import Fused
from autoshard.cost.kinds import ArrayKinds
from autoshard.cost.memory import Memory, Tally, heap, into_donated
from autoshard.cost.timing import Timing, pipeline_seconds, time_program
from autoshard.hardware.links import Links
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Value
from autoshard.ir.schedules import Timed, simulate
from autoshard.passes.pipeline.programs import FINISH, FIRST_PASS, StageProgram
from autoshard.passes.pipeline.script import Run, Script, Send
from autoshard.passes.pipeline.staged import Staged


def stage_memory(
    staged: Staged,
    script: Script,
    fused: Mapping[StageProgram, Fused],
    kinds: ArrayKinds,
    donated: Collection[Value],
) -> tuple[Memory, ...]:
    """Each stage's peak. The step's inputs stay throughout, and exports until their last use.

    A stack that the stages don't divide is copied to them. Its storage stays unless it is donated.
    """
    tallies = [Tally(kinds) for _ in range(staged.shape.stages)]
    for value, stage in zip(staged.inputs, staged.input_stages, strict=True):
        tallies[stage].add([value])
    copied = [part for index in staged.stacked.rows for part in staged.stacked.inputs[index]]
    for part in copied:
        if staged.inputs[part] not in donated:
            tallies[staged.input_stages[part]].add([staged.inputs[part]])
    donated = {*donated, *(staged.inputs[part] for part in copied)}
    needs, in_place = {}, {}
    for program, kernels in fused.items():
        needs[program] = heap(kernels, kinds)
        given = [value for value in program.graph.inputs if value in donated]
        results = program.graph.outputs[len(program.exports) :]
        in_place[program] = into_donated(results, given) if program.part == FINISH else set()
    held: dict[int, tuple[Tally, Value]] = {}
    for action in script.actions:
        tally = tallies[action.program.stage if isinstance(action, Run) else action.target]
        values = action.program.graph.outputs if isinstance(action, Run) else action.values
        reused = in_place[action.program] if isinstance(action, Run) else ()
        made = {
            slot: (tally, value)
            for slot, value in zip(action.writes, values, strict=True)
            if slot not in held and value not in reused
        }
        held |= made
        tally.add(value for _, value in made.values())
        tally.look(needs[action.program] if isinstance(action, Run) else None)
        for slot in action.frees:
            if slot in held:
                owner, value = held.pop(slot)
                owner.add([value], -1)
    for part in copied:  # The new stack is stored while the stages still hold it.
        tallies[staged.input_stages[part]].add([staged.inputs[part]])
    for tally in tallies if copied else ():
        tally.look(None)
    return tuple(tally.peak for tally in tallies)


def _program_timings(
    staged: Staged, script: Script, fused: Mapping[StageProgram, Fused], links: Links
) -> dict[StageProgram, Timing]:
    """Each program's time with its transfers, as a stage that waits has seldom other work."""
    timings = {program: time_program(kernels, links) for program, kernels in fused.items()}
    sends = {(s.sender, s.target): s for s in script.actions if isinstance(s, Send) and s.sender}
    for (sender, _), send in sends.items():
        size = sum(value.nbytes for value in send.values)
        timings[sender] += Timing(0.0, links.seconds(Move.PERMUTE, size, staged.axes))
    return timings


def time_pipeline(
    staged: Staged, script: Script, fused: Mapping[StageProgram, Fused], links: Links
) -> tuple[float, Timing, tuple[Timed, ...]]:
    """The step's seconds, the busiest stage's share of them, and the tasks' times."""
    shape, timings = staged.shape, _program_timings(staged, script, fused, links)
    tasks = [program for program in staged.programs if program.work]
    timeline = simulate(
        staged.orders,
        {p.work: timings[p].seconds for p in tasks if p.work},
        {p.work: {s.work for s in p.sources.values() if s.work} for p in tasks if p.work},
        shape.microbatches,
    )
    by_stage: dict[int, Timing] = defaultdict(Timing)
    once: dict[tuple[int, int], float] = defaultdict(
        float
    )  # A superstep waits for its slowest stage.
    for program, timing in timings.items():
        by_stage[program.stage] += timing * (shape.microbatches if program.work else 1)
        if program.work is None:
            superstep = program.part, program.superstep
            once[superstep] = max(once[superstep], timing.seconds)
    before = sum(seconds for (part, _), seconds in once.items() if part < FIRST_PASS)
    alone = sum(once.values()) + max((timed.end for timed in timeline), default=0.0)
    calls = Counter(s.program.stage if isinstance(s, Run) else s.source for s in script.actions)
    busy = sum(timing.seconds for timing in by_stage.values()) / shape.stages
    seconds = pipeline_seconds(alone, busy, max(calls.values()), links, staged.axes)
    stretch = seconds / alone if alone else 1.0
    stretched = (
        Timed(task, stretch * (before + start), stretch * (before + end))
        for task, start, end in timeline
    )
    return seconds, max(by_stage.values(), key=lambda timing: timing.seconds), tuple(stretched)
