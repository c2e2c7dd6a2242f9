"""A schedule's idle share when every chunk costs the same."""

from autoshard.passes.pipeline.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHT_GRADIENTS,
    idle_share,
    make_orders,
    simulate,
)


def idle_share_of_equal_stages(name: str, stages: int, chunks: int, count: int) -> float:
    """A backward pass costs two forward passes, half of that for the weights' gradients."""
    last = stages * chunks - 1
    kinds = (
        {FORWARD: 1.0, BACKWARD: 1.0, WEIGHT_GRADIENTS: 1.0}
        if name == "zero-bubble"
        else {FORWARD: 1.0, BACKWARD: 2.0}
    )
    costs = {(kind, chunk): cost for kind, cost in kinds.items() for chunk in range(last + 1)}
    needs = {(FORWARD, chunk): [(FORWARD, chunk - 1)] for chunk in range(1, last + 1)}
    needs |= {(BACKWARD, chunk): [(BACKWARD, chunk + 1)] for chunk in range(last)}
    needs |= {(WEIGHT_GRADIENTS, chunk): [(BACKWARD, chunk)] for chunk in range(last + 1)}
    needs[BACKWARD, last] = [(FORWARD, last)]
    return idle_share(
        simulate(make_orders(name, stages, chunks, count), costs, needs, count), stages
    )
