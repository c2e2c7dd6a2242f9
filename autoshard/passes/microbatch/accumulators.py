"""An accumulation as three operations: start a total, add each micro-batch to it, and finish."""

from typing import NamedTuple

import jax.numpy as jnp

from autoshard.ir.graph import Op, Value
from autoshard.ir.operations import Intrinsic


class Accumulator(NamedTuple):
    """`add` takes the result of `start`, and `finish` that of `add`."""

    start: Op
    add: Op
    finish: Op


def accumulator(accumulation: Op, count: int) -> Accumulator:
    """The operations that replace a collective over time. Floats are summed in float32 at least."""
    (result,), reduction, origin = (
        accumulation.outputs,
        accumulation.params.get("reduction"),
        accumulation.origin,
    )
    is_narrow = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize < 4
    dtype = jnp.dtype("float32") if is_narrow and reduction in ("sum", "mean") else result.dtype
    before, after = Value(result.shape, dtype), Value(result.shape, dtype)
    how = {"reduction": reduction, "dim": accumulation.params.get("dim")}
    divisor = count if reduction == "mean" else 1
    return Accumulator(
        Op(Intrinsic.START_TOTAL, (), (before,), {}, origin),
        Op(Intrinsic.ACCUMULATE, (before, *accumulation.inputs), (after,), how, origin),
        Op(Intrinsic.FINISH_TOTAL, (after,), (result,), {"divisor": divisor}, origin),
    )
