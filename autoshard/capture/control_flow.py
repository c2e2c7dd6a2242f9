"""Gives loops and branches one calling convention, whatever JAX's is.

A loop takes its constants, then its carry, then a scan's stacked inputs, and each of its regions
takes the same. A cond takes the branch's index, and then what every branch takes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from autoshard import compat
from autoshard.capture.context import Context
from autoshard.errors import ShardingError
from autoshard.ir.graph import Graph, Value
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Constraint

Values = Sequence[Value]
Converted = tuple[Values, tuple[Graph, ...], dict[str, Any]]
"""An operation's operands, regions and parameters."""


class Builder(Protocol):
    context: Context

    def regions(
        self,
        bodies: Sequence[tuple[Any, Sequence[int]]],
        types: Values,
        origin: Origin,
        invariant: int = 0,
    ) -> tuple[Values, tuple[Graph, ...]]: ...


def _scan(builder: Builder, equation: Any, inputs: Values, origin: Origin) -> Converted:
    params = equation.params
    constants, carried = compat.scan_counts(params)
    slices = [value.like(value.shape[1:]) for value in inputs[constants + carried :]]
    types = [*inputs[: constants + carried], *slices]
    body = params["jaxpr"], range(len(types))
    lifted, regions = builder.regions([body], types, origin, constants)
    kept = {name: params[name] for name in ("length", "reverse", "unroll")}
    return (
        [*lifted, *inputs],
        regions,
        {"constants": len(lifted) + constants, "carried": carried, **kept},
    )


def _scalar_while(condition: Any, body: Any, counts: tuple[int, int]) -> tuple[Any, Any]:
    """A vmapped loop runs until no element wants to go on, and finished ones stand still."""
    test, advance = (jaxpr_as_fun(jaxpr) for jaxpr in (condition, body))
    first_body, first_carry = counts[0], sum(counts)

    def going(*args: Any) -> Any:
        return test(*args[:first_body], *args[first_carry:])[0]

    def step(*args: Any) -> list[Any]:
        mask = going(*args)
        pairs = zip(advance(*args[first_body:]), args[first_carry:], strict=True)
        return [
            lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)
            for new, old in pairs
        ]

    avals = [*condition.in_avals[:first_body], *body.in_avals]
    return jax.make_jaxpr(lambda *args: jnp.any(going(*args)))(*avals), jax.make_jaxpr(step)(*avals)


def _while(builder: Builder, equation: Any, inputs: Values, origin: Origin) -> Converted:
    params, everything = equation.params, range(len(inputs))
    counts = params["cond_nconsts"], params["body_nconsts"]
    condition, body = params["cond_jaxpr"], params["body_jaxpr"]
    bodies: list[tuple[Any, Sequence[int]]]
    if condition.out_avals[0].shape:
        bodies = [(jaxpr, everything) for jaxpr in _scalar_while(condition, body, counts)]
    else:
        tested = [*everything[: counts[0]], *everything[sum(counts) :]]
        bodies = [(condition, tested), (body, everything[counts[0] :])]
    lifted, regions = builder.regions(bodies, inputs, origin, sum(counts))
    constants, carried = len(lifted) + sum(counts), len(inputs) - sum(counts)
    return [*lifted, *inputs], regions, {"constants": constants, "carried": carried}


def _cond(builder: Builder, equation: Any, inputs: Values, origin: Origin) -> Converted:
    index, *operands = inputs
    bodies = [(branch, range(len(operands))) for branch in equation.params["branches"]]
    lifted, regions = builder.regions(bodies, operands, origin, len(operands))
    return [index, *lifted, *operands], regions, {}


def _shard_map(builder: Builder, equation: Any, inputs: Values, origin: Origin) -> Converted:
    """The body is per-device code already, at local shapes."""
    params, context = equation.params, builder.context
    theirs = {axis: params["mesh"].shape[axis] for axis in sorted(params["newly_manual_axes"])}
    if any(context.sizes.get(axis, 1) != size for axis, size in theirs.items()):
        raise ShardingError(
            f"{origin.source}: this shard_map runs over {theirs}, but the step's mesh is "
            f"{context.sizes}. Give it the step's mesh, or no mesh."
        )
    if origin.manual:
        raise ShardingError(
            f"{origin.source}: a parallel step cannot hold one shard_map inside another. "
            "Make the outer one manual over all the axes that either needs."
        )

    def constraints(specs: Any, variables: Any) -> tuple[Constraint, ...]:
        pairs = ((spec, var.aval.shape) for spec, var in zip(specs, variables, strict=True))
        return tuple(
            context.known(Constraint.from_spec(spec, len(shape), "shard_map"), origin).checked(
                "its array", shape, context.sizes
            )
            for spec, shape in pairs
        )

    jaxpr, _ = compat.opened(params["jaxpr"])
    types = [Value(var.aval.shape, var.aval.dtype) for var in jaxpr.invars]
    body = params["jaxpr"], range(len(types))
    inside = dataclasses.replace(origin, manual=tuple(theirs))
    _, regions = builder.regions([body], types, inside)
    edges = {
        "takes": constraints(params["in_specs"], equation.invars),
        "gives": constraints(params["out_specs"], equation.outvars),
        "manual": inside.manual,
    }
    return inputs, regions, edges


CONTROL_FLOW: dict[str, Callable[[Builder, Any, Values, Origin], Converted]] = {
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
