"""A sink as three operations: start a buffer, add each micro-batch to it, and finish."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op, Value
from autoshard.ir.time_axis import microbatch_index


class Accumulator(NamedTuple):
    """`add` takes the result of `start`, and `finish` that of `add`."""

    start: Op
    add: Op
    finish: Op


def _add(sink: Op, total: Any, x: Any) -> Any:
    if sink.name == Move.ALL_GATHER:
        dim = sink.params["dim"]
        return lax.dynamic_update_slice_in_dim(total, x, microbatch_index() * x.shape[dim], dim)
    match sink.params["reduction"]:
        case "sum" | "mean":
            return total + x.astype(total.dtype)
        case "last":
            return x
        case extreme:
            combined = jnp.maximum(total, x) if extreme == "max" else jnp.minimum(total, x)
            return jnp.where(microbatch_index() == 0, x, combined)


def accumulator(sink: Op, count: int) -> Accumulator:
    """Floats are summed in float32 at least."""
    (result,), reduction = sink.outputs, sink.params.get("reduction")
    widens = (
        reduction in ("sum", "mean")
        and jnp.issubdtype(result.dtype, jnp.floating)
        and result.dtype.itemsize < 4
    )
    dtype = jnp.dtype("float32") if widens else result.dtype
    before, after = Value(result.shape, dtype), Value(result.shape, dtype)

    def finish(total: Any) -> Any:
        total = total / count if reduction == "mean" else total
        return total.astype(result.dtype) if widens else total

    return Accumulator(
        Op("start", (), (before,), origin=sink.origin, run=lambda: jnp.zeros(result.shape, dtype)),
        Op(
            "accumulate",
            (before, *sink.inputs),
            (after,),
            origin=sink.origin,
            run=functools.partial(_add, sink),
        ),
        Op("finish", (after,), (result,), origin=sink.origin, run=finish),
    )
