"""Finds the branch that a cond takes, if that is settled before the step runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from autoshard.ir.graph import Op, Value
from autoshard.ir.operations import VIEWS
from autoshard.rules.elementwise import ELEMENTWISE

_FOLDED = ELEMENTWISE | VIEWS | {"constant", "iota", "reduce_sum", "reduce_or", "reduce_and"}
# Guesses at what is quick to compute while tracing.
_MOST_ELEMENTS = 1024
_MOST_OPERATIONS = 64


def lowering_platform(mesh: Mesh) -> str:
    """The platform as `lax.platform_dependent` names it."""
    device = mesh.devices.flat[0]
    if device.platform != "gpu":
        return device.platform
    version = getattr(getattr(device, "client", None), "platform_version", "")
    return "rocm" if "rocm" in version.lower() else "cuda"


def branch_for(platform: str, branches: Sequence[Sequence[str] | None]) -> int:
    """The index of the first branch that lists `platform`, or of the default, which lists none."""
    for index, platforms in enumerate(branches):
        if platforms is None or platform in platforms:
            return index
    raise NotImplementedError(f"lax.platform_dependent has no branch for {platform}.")


def constant_value(value: Value, sources: Mapping[Value, Op | Value]) -> np.ndarray | None:
    """What `value` is, if a few small operations make it from constants.

    Args:
        sources: For each value, its operation, or the same value outside its region.
    """
    pending, steps = [value], 0
    while pending:
        if (operand := pending.pop()).literal is not None:
            continue
        source, steps = sources.get(operand), steps + 1
        if source is None or steps > _MOST_OPERATIONS or math.prod(operand.shape) > _MOST_ELEMENTS:
            return None
        if isinstance(source, Op) and source.name not in _FOLDED:
            return None
        pending += source.inputs if isinstance(source, Op) else [source]

    def evaluate(value: Value) -> Any:
        if value.literal is not None:
            return value.literal
        if isinstance(source := sources[value], Value):
            return evaluate(source)
        if source.name == "constant":
            return source.params["array"]
        assert source.primitive is not None
        return source.primitive.bind(*map(evaluate, source.inputs), **source.params)

    with jax.core.eval_context():
        return np.asarray(evaluate(value))
