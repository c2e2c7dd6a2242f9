"""Refuses strategies that contradict each other or the mesh."""

from collections import defaultdict
from collections.abc import Sequence

from jax.sharding import Mesh

from autoshard.capture.primitives import rank_needed, to_constraint
from autoshard.errors import ShardingError
from autoshard.ir.placement import Placement, check_axes
from autoshard.strategies import (
    FSDP,
    AxisStrategy,
    ContextParallel,
    ExpertParallel,
    Microbatch,
    Pipeline,
    Place,
    Strategy,
)

_MAY_SHARE_AN_AXIS = ({"TensorParallel"}, {"FSDP", "ExpertParallel"}, {"FSDP", "ContextParallel"})


def check_strategies(mesh: Mesh, strategies: Sequence[Strategy], lowering: str) -> None:
    sharded = [strategy for strategy in strategies if isinstance(strategy, FSDP)]
    for kind in (FSDP, ExpertParallel, ContextParallel):
        if sum(isinstance(strategy, kind) for strategy in strategies) > 1:
            name = kind.__name__
            raise ShardingError(
                f"{name} is given twice. Give one {name} all its axes, as in {name}(('a', 'b'))."
            )
    if sharded and sharded[0].reduce_dtype is not None and lowering == "jit":
        raise ShardingError(
            "With lowering='jit' XLA writes the reductions, so FSDP's reduce_dtype cannot apply. "
            "Remove one of the two."
        )
    if sum(isinstance(strategy, Microbatch | Pipeline) for strategy in strategies) > 1:
        raise ShardingError(
            "Give only one Microbatch or Pipeline. A pipeline accumulates gradients itself: set "
            "its microbatches=."
        )
    roles: dict[str, list[str]] = defaultdict(list)
    for strategy in strategies:
        if not isinstance(strategy, Strategy):
            raise ShardingError(
                f"{strategy!r} is not a strategy. After the mesh, parallelize takes the likes of "
                "DataParallel('dp'), each as an argument of its own, and returns a decorator."
            )
        name = type(strategy).__name__
        if isinstance(strategy, AxisStrategy):
            check_axes(strategy.axes, mesh.shape, name)
            for axis in strategy.axes:
                for other in roles[axis]:
                    if {other, name} not in _MAY_SHARE_AN_AXIS:
                        raise ShardingError(
                            f"Axis {axis!r} has two conflicting roles, {other} and {name}. "
                            "Give each its own mesh axis."
                        )
                roles[axis].append(name)
        elif isinstance(strategy, Place):
            for path, placement in (
                *strategy.placements.items(),
                *(strategy.outputs or {}).items(),
            ):
                constraint = to_constraint(placement, rank_needed(placement), name)
                named = [*Placement(constraint.dims).axes, *constraint.replicated]
                check_axes(named, mesh.shape, f"Place({path!r})")
