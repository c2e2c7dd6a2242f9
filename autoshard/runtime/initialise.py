"""Builds a step's state directly in its shards."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from autoshard.capture.arguments import Arguments, Parameters, Selection
from autoshard.capture.nnx_objects import FlatteningCache
from autoshard.capture.step import capture
from autoshard.errors import ShardingError
from autoshard.ir.placement import Placement
from autoshard.passes.compile import partition_initialiser
from autoshard.runtime.executable import Executable

Planner = Callable[[tuple[Any, ...]], tuple[Arguments, Executable]]


def initialise(
    make_state: Callable[[], Sequence[Any]],
    plan_step: Planner,
    static_among: Callable[[int], set[int]],
    mesh: Mesh,
) -> tuple[Any, ...]:
    """Traces `make_state` once, so that the state has the very structure that was planned for.

    Args:
        plan_step: Plans the step for abstract state.
        static_among: The positions that the step takes as static, given the state's length.
    """
    if not callable(make_state):
        raise ShardingError(
            f"step.init takes a function that builds the state, not a {type(make_state).__name__}. "
            "Pass it uncalled, as in step.init(lambda: (model, optimizer), batch)."
        )

    statics: dict[int, Any] = {}

    def checked() -> tuple[Any, ...]:
        try:
            state = make_state()
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise ShardingError(
                "step.init traces make_state, so it cannot read the value of a JAX array, as the "
                "error above shows it doing. Compute that value with NumPy, or under "
                "jax.ensure_compile_time_eval()."
            ) from error
        if type(state) not in (tuple, list):
            raise ShardingError(
                f"make_state returned a {type(state).__name__}, but step.init needs a tuple of "
                "the step's leading arguments. For one argument, return (state,)."
            )
        statics.update((i, part) for i, part in enumerate(state) if i in static_among(len(state)))
        return tuple(None if i in statics else part for i, part in enumerate(state))

    def state_of(arrays: Sequence[Any]) -> tuple[Any, ...]:
        parts = captured.result.deliver(arrays, nothing, is_tracing=False)
        return tuple(statics.get(i, part) for i, part in enumerate(parts))

    nothing = Arguments.of((), {}, Selection(), FlatteningCache())
    captured = capture(checked, nothing, Parameters(checked), mesh, lift_bytes=0)
    stand_ins = [
        jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=weak)
        for value, weak in zip(captured.graph.outputs, captured.weak_outputs, strict=True)
    ]
    arguments, step = plan_step(state_of(stand_ins))
    planned = dict(zip(map(id, arguments.leaves), step.partitioned.input_placements, strict=False))
    wanted = [planned.get(id(leaf), Placement.whole(leaf.ndim)) for leaf in stand_ins]
    partitioned = partition_initialiser(captured, dict(mesh.shape), wanted)
    outputs = Executable(captured, partitioned, nothing, mesh, "shard_map").run([])
    return state_of(outputs)
