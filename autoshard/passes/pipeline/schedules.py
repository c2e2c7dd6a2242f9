"""A schedule is data: each stage's tasks in order. One simulation checks and times them all."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from autoshard.errors import ShardingError

FORWARD, BACKWARD, WEIGHT_GRADIENTS = "forward", "backward", "weight gradients"


class Task(NamedTuple):
    """Chunk `c` runs on stage `c % stages`."""

    kind: str
    chunk: int
    microbatch: int


Orders = list[list[Task]]


def sweep_kind(sweep: int) -> str:
    """A micro-batch's even sweeps run from the first chunk to the last, and odd ones back."""
    kind = BACKWARD if sweep % 2 else FORWARD
    return kind if sweep < 2 else f"{kind} #{sweep // 2 + 1}"


def _gpipe(stage: int, stages: int, chunks: int, count: int, sweeps: int = 2) -> list[Task]:
    own = range(stage, stages * chunks, stages)
    return [
        Task(sweep_kind(sweep), chunk, i)
        for sweep in range(sweeps)
        for chunk in (own[::-1] if sweep % 2 else own)
        for i in range(count)
    ]


def _alternate(forwards: list[Task], backwards: list[Task], ahead: int) -> list[Task]:
    steady = [task for pair in zip(forwards[ahead:], backwards, strict=False) for task in pair]
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def _one_forward_one_backward(stage: int, stages: int, chunks: int, count: int) -> list[Task]:
    forwards, backwards = (
        [Task(kind, stage, i) for i in range(count)] for kind in (FORWARD, BACKWARD)
    )
    return _alternate(forwards, backwards, stages - stage - 1)


def _interleaved(stage: int, stages: int, chunks: int, count: int) -> list[Task]:
    """Micro-batches go round the stages in groups of as many as there are stages."""
    own = range(stage, stages * chunks, stages)
    forwards, backwards = (
        [
            Task(kind, c, first + i)
            for first in range(0, count, stages)
            for c in order
            for i in range(stages)
        ]
        for kind, order in ((FORWARD, own), (BACKWARD, own[::-1]))
    )
    return _alternate(forwards, backwards, 2 * (stages - stage - 1) + (chunks - 1) * stages)


def _zero_bubble(stage: int, stages: int, chunks: int, count: int) -> list[Task]:
    """1F1B in which later stages put off weight gradients, within the first stage's memory."""
    order = []
    for task in _one_forward_one_backward(stage, stages, chunks, count):
        order.append(task)
        if task.kind == BACKWARD and task.microbatch >= stage:
            order.append(Task(WEIGHT_GRADIENTS, stage, task.microbatch - stage))
    return order + [Task(WEIGHT_GRADIENTS, stage, i) for i in range(max(count - stage, 0), count)]


SCHEDULES: dict[str, Callable[[int, int, int, int], list[Task]]] = {
    "gpipe": _gpipe,
    "1f1b": _one_forward_one_backward,
    "interleaved": _interleaved,
    "zero-bubble": _zero_bubble,
}


def make_orders(name: str, stages: int, chunks: int, count: int, sweeps: int = 2) -> Orders:
    """Only gpipe can make more than two sweeps."""
    if sweeps > 2:
        return [_gpipe(stage, stages, chunks, count, sweeps) for stage in range(stages)]
    return [SCHEDULES[name](stage, stages, chunks, count) for stage in range(stages)]


class Timed(NamedTuple):
    task: Task
    start: float
    end: float


def simulate(
    orders: Orders,
    costs: Mapping[tuple[str, int], float],
    needs: Mapping[tuple[str, int], Collection[tuple[str, int]]],
    count: int,
) -> list[Timed]:
    """Every task by its start, with each after those that it needs. Refuses a faulty schedule.

    Args:
        costs: The time for each kind and chunk that has any work. Other tasks are skipped.
        needs: For each of those, the ones of the same micro-batch that must come first.
    """
    queues = [[task for task in reversed(order) if task[:2] in costs] for order in orders]
    listed = sorted(task for queue in queues for task in queue)
    on_own_stage = all(
        task.chunk % len(orders) == s for s, queue in enumerate(queues) for task in queue
    )
    if not on_own_stage or listed != sorted(Task(*work, i) for work in costs for i in range(count)):
        raise ShardingError("The schedule must list each task once, on its own stage.")
    done: dict[Task, Timed] = {}
    free_at = [0.0] * len(orders)
    while any(queues):
        before = len(done)
        for stage, queue in enumerate(queues):
            while queue:
                task = queue[-1]
                awaited = [Task(*work, task.microbatch) for work in needs.get(task[:2], ())]
                if not all(other in done for other in awaited):
                    break
                start = max([free_at[stage], *(done[other].end for other in awaited)])
                free_at[stage] = start + costs[task[:2]]
                done[queue.pop()] = Timed(task, start, free_at[stage])
        if len(done) == before:
            stuck = [queue[-1] for queue in queues if queue]
            raise ShardingError(f"The schedule deadlocks: {stuck} wait for each other.")
    return sorted(done.values(), key=lambda timed: timed.start)


def idle_share(timeline: Sequence[Timed], stages: int) -> float:
    """The part of the stages' time in which they wait."""
    busy = sum(timed.end - timed.start for timed in timeline)
    return 1 - busy / (stages * max(timed.end for timed in timeline))
