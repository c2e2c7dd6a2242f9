"""Moves arguments to where a program takes them."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from autoshard.errors import ShardingError


def _is_placed(x: Any, wanted: NamedSharding, name: str) -> bool:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise ShardingError(
            f"{name} is only a shape, with no data. Abstract arguments are for step.plan; "
            "step.init builds real state."
        )
    if not isinstance(x, jax.Array):
        return False
    if "host" in (x.sharding.memory_kind or "") and x.sharding.memory_kind != wanted.memory_kind:
        raise ShardingError(
            f"{name} lies in {x.sharding.memory_kind} memory, and autoshard keeps state on the "
            "devices. Move it there with jax.device_put before the call."
        )
    return getattr(x.sharding, "mesh", None) == wanted.mesh and x.sharding.is_equivalent_to(
        wanted, x.ndim
    )


def place(
    arrays: Sequence[Any],
    shardings: Sequence[NamedSharding],
    names: Sequence[str],
    donated: Collection[int] = (),
) -> list[Any]:
    """`arrays`, with those that lie elsewhere moved. Host arrays go straight to their shards."""
    placed = list(arrays)
    moving = [
        i
        for i, (x, wanted) in enumerate(zip(arrays, shardings, strict=True))
        if (held := getattr(x, "sharding", None)) is not wanted
        and held != wanted
        and not _is_placed(x, wanted, names[i])
    ]
    if moving:
        # A moved array may share memory with its original, which donating it would destroy.
        may_alias = [False if i in donated else None for i in moving]
        moved = jax.device_put(
            [arrays[i] for i in moving], [shardings[i] for i in moving], may_alias=may_alias
        )
        for i, array in zip(moving, moved, strict=True):
            placed[i] = array
    return placed
