"""What differs between the supported versions of JAX, and what JAX keeps private."""

from collections.abc import Hashable
from typing import Any

import jax
from jax._src import config as private_config
from jax._src.array import ArrayImpl as ArrayImpl
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `grad` or another transformation."""
    return get_opaque_trace_state() != _NOT_TRACING


def trace_settings() -> Hashable:
    """The settings that `jax.jit` keys its traces on, such as the matmul precision."""
    return private_config.trace_context()


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The equations' holder and the constants of an open or closed jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def computes_on_host(equation: Any) -> bool:
    on_host = getattr(equation.ctx, "compute_type", None) == "device_host"
    return on_host or equation.params.get("compute_type") == "device_host"


def splits_bits(equation: Any) -> bool:
    """Whether jax_threefry_partitionable was on where the equation was traced."""
    with equation.ctx.manager:
        return bool(private_config.threefry_partitionable.value)


def static_arguments(function: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names that an already jitted function takes as static."""
    info = getattr(getattr(function, "jitted_fn", function), "_jit_info", None)
    return (info.static_argnums, info.static_argnames) if info else ((), ())
