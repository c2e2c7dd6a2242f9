"""A schedule's idle share when every chunk costs the same."""

from autoshard.ir.schedules import (
    BACKWARD,
    FORWARD,
    SCHEDULES,
    WEIGHT_GRADIENTS,
    PipelineShape,
    idle_share,
    simulate,
)


def idle_share_of_equal_stages(name: str, stages: int, chunks: int, count: int) -> float:
    """A backward pass costs two forward passes, half of that for the weights' gradients."""
    last = stages * chunks - 1
    kinds = (
        {FORWARD: 1.0, BACKWARD: 1.0, WEIGHT_GRADIENTS: 1.0}
        if SCHEDULES[name].splits_backward
        else {FORWARD: 1.0, BACKWARD: 2.0}
    )
    costs = {(kind, chunk): cost for kind, cost in kinds.items() for chunk in range(last + 1)}
    needs = {(FORWARD, chunk): [(FORWARD, chunk - 1)] for chunk in range(1, last + 1)}
    needs |= {(BACKWARD, chunk): [(BACKWARD, chunk + 1)] for chunk in range(last)}
    needs |= {(WEIGHT_GRADIENTS, chunk): [(BACKWARD, chunk)] for chunk in range(last + 1)}
    needs[BACKWARD, last] = [(FORWARD, last)]
    orders = SCHEDULES[name].orders(PipelineShape(stages, chunks, count))
    return idle_share(simulate(orders, costs, needs, count), stages)
