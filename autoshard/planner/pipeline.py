"""A pipeline's cost: its schedule simulated in seconds, and what each stage holds meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Value
from autoshard.passes.pipeline.programs import FINISH, FIRST_PASS, StageProgram
from autoshard.passes.pipeline.schedules import Timed, simulate
from autoshard.passes.pipeline.script import Run, Script, Send
from autoshard.passes.pipeline.stages import Staged
from autoshard.planner.kernels import Fused
from autoshard.planner.kinds import Kinds
from autoshard.planner.links import Links
from autoshard.planner.memory import Memory, Tally, heap, into_donated
from autoshard.planner.timing import Timing, time_program

DISPATCH_SECONDS = 1.2e-4
"""What the host takes to start one program or transfer."""
SHARED_CORES_SLOWDOWN = 1.3
"""Of stages that take turns on a CPU's cores: each program finds cold caches and fresh buffers."""


def stage_memory(
    staged: Staged,
    script: Script,
    fused: Mapping[StageProgram, Fused],
    kinds: Kinds,
    donated: Collection[Value],
) -> tuple[Memory, ...]:
    """The step's inputs stay throughout, and what a program exports until its last use."""
    tallies = [Tally(kinds) for _ in range(staged.shape.stages)]
    for value, stage in zip(staged.inputs, staged.input_stages, strict=True):
        tallies[stage].add([value])
    needs, in_place = {}, {}
    for program, kernels in fused.items():
        needs[program] = heap(kernels, kinds)
        given = [value for value in program.graph.inputs if value in donated]
        results = program.graph.outputs[len(program.exports) :]
        in_place[program] = into_donated(results, given) if program.part == FINISH else set()
    held: dict[int, tuple[Tally, Value]] = {}
    for step in script.steps:
        tally = tallies[step.program.stage if isinstance(step, Run) else step.target]
        values = step.program.graph.outputs if isinstance(step, Run) else step.values
        reused = in_place[step.program] if isinstance(step, Run) else ()
        made = {
            slot: (tally, value)
            for slot, value in zip(step.writes, values, strict=True)
            if slot not in held and value not in reused
        }
        held |= made
        tally.add(value for _, value in made.values())
        tally.look(needs[step.program] if isinstance(step, Run) else None)
        for slot in step.frees:
            if slot in held:
                owner, value = held.pop(slot)
                owner.add([value], -1)
    return tuple(tally.peak for tally in tallies)


def _program_timings(
    staged: Staged, script: Script, fused: Mapping[StageProgram, Fused], links: Links
) -> dict[StageProgram, Timing]:
    """A stage that waits for a transfer has seldom other work, so transfers count as exposed."""
    timings = {program: time_program(kernels, links) for program, kernels in fused.items()}
    sends = {(s.sender, s.target): s for s in script.steps if isinstance(s, Send) and s.sender}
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
    once: dict[tuple[int, int], float] = defaultdict(float)  # A wave waits for its slowest stage.
    for program, timing in timings.items():
        by_stage[program.stage] += timing * (shape.microbatches if program.work else 1)
        if program.work is None:
            wave = program.part, program.wave
            once[wave] = max(once[wave], timing.seconds)
    before = sum(seconds for (part, _), seconds in once.items() if part < FIRST_PASS)
    alone = sum(once.values()) + max((timed.end for timed in timeline), default=0.0)
    calls = Counter(s.program.stage if isinstance(s, Run) else s.source for s in script.steps)
    stages_on_a_host = (
        links.devices_in_node(staged.axes) if links.hardware.torus_dims is None else 1
    )
    dispatch = DISPATCH_SECONDS * max(calls.values()) * stages_on_a_host
    seconds = max(alone, dispatch)
    if cores := links.hardware.cores:
        busy = sum(timing.seconds for timing in by_stage.values()) / shape.stages
        sharing = links.devices_in_node(links.sizes) / (cores * links.crowding)
        seconds = max(alone, busy * sharing * SHARED_CORES_SLOWDOWN) + dispatch
    stretch = seconds / alone if alone else 1.0
    return (
        seconds,
        max(by_stage.values(), key=lambda timing: timing.seconds),
        tuple(
            Timed(task, stretch * (before + a), stretch * (before + b)) for task, a, b in timeline
        ),
    )
