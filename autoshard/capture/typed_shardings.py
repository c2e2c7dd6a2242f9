"""Reads the placements that JAX's Explicit axes and memory kinds leave in a jaxpr.

JAX writes such shardings on operations of its own too, and the step's inputs are typed as whole.
So only the axes that a sharding names count: its silence on others is no request to gather.
"""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from autoshard.ir.origin import Phase
from autoshard.ir.placement import Constraint, Placement


def _named_dims(spec: PartitionSpec, rank: int) -> Placement:
    return Placement(Constraint.from_spec(spec, rank, "").dims)


def take_from(params: dict[str, Any]) -> tuple[dict[str, Any], PartitionSpec | None]:
    """An equation's parameters without its result's sharding, and that if it names an axis."""
    for name in ("out_sharding", "sharding"):
        if isinstance(sharding := params.get(name), jax.NamedSharding):
            return {**params, name: None}, sharding.spec if any(sharding.spec) else None
    return params, None


def of_result(spec: PartitionSpec, rank: int) -> Constraint:
    return Constraint(_named_dims(spec, rank).dims, label="out_sharding")


def of_reshard(equation: Any, phase: Phase) -> Constraint | None:
    """Axes that the user's `reshard` takes off an array count as replicated."""
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    had, has = (_named_dims(aval.sharding.spec, aval.ndim) for aval in (before, after))
    dropped = set(had.axes) - set(has.axes) if phase is not Phase.BACKWARD else set()
    replicated = frozenset(dropped.intersection(after.sharding.mesh.explicit_axes))
    if not has.axes and not replicated:
        return None
    return Constraint(has.dims, replicated, label="jax.sharding.reshard")


def memory_space(target: Any, is_transfer: bool) -> Any:
    """The memory that `target` moves an array to. Only a transfer can bring one back."""
    if isinstance(target, jax.memory.Space):
        return target
    kind = getattr(target, "memory_kind", None)
    if kind is not None and "host" in kind:
        return jax.memory.Space.Host
    return jax.memory.Space.Device if kind is not None and is_transfer else None
